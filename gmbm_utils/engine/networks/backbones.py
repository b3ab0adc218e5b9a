"""Frozen backbones that turn an image into one vector. Each states its width and preprocessing."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import DINOV2, SIGLIP, Network
from gmbm_utils.engine.networks.siglip import Tower
from gmbm_utils.engine.networks.weights import (
    load_whole,
    read_weights,
    weights_digest,
    wrong_weights,
)
from gmbm_utils.errors import InputError, option

_PATCH = 14  # DINOv2's


@dataclass(frozen=True)
class Preprocessing:
    """How a backbone reads an image. The defaults are ImageNet's.

    The whole picture is resized to a square: a crop would hide marks along its edges.

    Parameters
    ----------
    size : int
        The square's side, in pixels.
    mean, std : tuple of float
        By channel, for pixels from 0 to 1.
    resample : str
        Pillow's filter, such as "bilinear" or "bicubic".

    Examples
    --------
    >>> Preprocessing(size=32, mean=(0.5,) * 3, std=(0.5,) * 3).resample
    'bilinear'
    """

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    resample: str = "bilinear"


IMAGENET = Preprocessing()


@dataclass(frozen=True)
class Backbone:
    """`build(size, weights)` gives a module from normalised images to vectors [n, width].

    With None for the weights, it gives the bare architecture, ready for an exported model's.
    """

    width: int
    preprocessing: Preprocessing
    build: Callable[[int, str | None], nn.Module]
    weights: str = ""  # the default: a hub name or a file
    identity: str = ""  # stands for the weights of a module that has no file


CUSTOM: dict[str, Backbone] = {}


def register_backbone(module: nn.Module, preprocessing: Preprocessing = IMAGENET) -> str:
    """Take a frozen copy of your module as a backbone, with its own preprocessing.

    Parameters
    ----------
    module : torch.nn.Module
        From normalised images to one vector each.
    preprocessing : Preprocessing
        How it reads an image.

    Returns
    -------
    str
        The name to give as `backbone`, in this process.

    Examples
    --------
    >>> import torch
    >>> from gmbm_utils import embed
    >>> name = register_backbone(torch.nn.Flatten(), Preprocessing(size=32))
    >>> embed(torch.rand(2, 3, 8, 8), name).shape
    (2, 3072)
    """
    module = copy.deepcopy(module).cpu().eval().requires_grad_(False)
    probe = torch.linspace(-2, 2, 6 * preprocessing.size**2).view(2, 3, preprocessing.size, -1)
    output = module(probe)
    if not isinstance(output, Tensor) or output.ndim != 2:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"A backbone must give one vector an image, but {type(module).__name__} gave {found}. "
            "End it with pooling and nn.Flatten()."
        )
    # The output tells apart modules with the same layers and weights but another `forward`.
    arrays = [x.float().numpy() for x in (*module.state_dict().values(), output.round(decimals=3))]
    identity = digest(repr(module), asdict(preprocessing), *arrays)
    name = f"custom/{type(module).__name__}-{identity}"
    CUSTOM[name] = Backbone(
        output.shape[1], preprocessing, lambda *_: copy.deepcopy(module), identity=identity
    )
    return name


def describe(name: str) -> Backbone:
    if name == DINOV2:
        return Backbone(768, Preprocessing(resample="bicubic"), _dinov2, DINOV2)
    if name == SIGLIP or name.startswith("siglip/"):
        tower = Tower.named(name)
        steps = Preprocessing(tower.size, (0.5,) * 3, (0.5,) * 3, tower.resample)
        return Backbone(tower.width, steps, tower.build, SIGLIP)
    if name.startswith("timm/"):
        return _describe_timm(name.removeprefix("timm/"))
    if name not in CUSTOM:
        raise InputError(
            f"{name} is not a known backbone here. Pass the module itself, from Python."
        )
    return CUSTOM[name]


def identity(network: Network) -> str:
    """What the network's embeddings depend on, wherever its weights are kept."""
    found = describe(network.name)
    return found.identity or weights_digest(network.weights or found.weights)


def load(network: Network, size: int, pretrained: bool = True) -> nn.Module:
    found = describe(network.name)
    weights = (network.weights or found.weights) if pretrained else None
    try:
        # Building it must not change the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            return found.build(size, weights).eval().requires_grad_(False)
    except InputError:
        raise
    except Exception as error:  # each format and each mismatch has its own exception
        if not weights:
            raise
        raise wrong_weights(weights, network.name, error) from error


def check_size(network: Network, size: int) -> None:
    """Refuse a size at which the backbone cannot run, or gives vectors of another length."""
    found = describe(network.name)
    if network.name == DINOV2:
        check_dinov2_size(size)
    elif size != found.preprocessing.size:
        try:
            fits = load(network, size, False)(torch.zeros(1, 3, size, size)).shape[1] == found.width
        except (AssertionError, RuntimeError, ValueError):
            fits = False
        if not fits:
            raise InputError(
                f"{network.name} cannot read images of {size} pixels. Its own {option('size')} is "
                f"{found.preprocessing.size}."
            )


@lru_cache
def _describe_timm(name: str) -> Backbone:
    import timm

    try:
        with torch.device("meta"):
            model = timm.create_model(name, num_classes=0)
    except RuntimeError:
        raise InputError(
            f"timm has no model {name!r}. timm.list_models(pretrained=True) gives their names."
        ) from None
    stated = dict(model.pretrained_cfg)  # type: ignore[arg-type]
    preprocessing = Preprocessing(
        stated["input_size"][-1],
        tuple(stated["mean"]),
        tuple(stated["std"]),
        stated["interpolation"],
    )
    build = partial(_timm, name, stated["fixed_input_size"])
    width = int(model.head_hidden_size)  # type: ignore[arg-type]
    return Backbone(width, preprocessing, build, stated.get("hf_hub_id") or f"timm/{name}")


def _timm(name: str, fixed_size: bool, size: int, weights: str | None) -> nn.Module:
    import timm

    model = timm.create_model(name, num_classes=0, img_size=size if fixed_size else None)
    if weights:
        # timm's own loader passes over tensors that do not fit, which leaves random ones.
        state = read_weights(weights)
        if convert := getattr(inspect.getmodule(model), "checkpoint_filter_fn", None):
            state = convert(state, model)  # which also resizes position embeddings
        with torch.device("meta"):
            with_head = timm.create_model(name, num_classes=2)
        load_whole(model, state, spare=with_head.state_dict())
    return model


class _ClassAndMeanToken(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.vit.forward_features(images).float()  # type: ignore[operator]
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


def check_dinov2_size(size: int) -> None:
    if size % _PATCH:
        raise InputError(
            f"For {DINOV2}, {option('size')} must be a multiple of {_PATCH}, such as 168."
        )


def _dinov2(size: int, weights: str | None) -> nn.Module:
    """Timm's architecture with Meta's tensors, which spares users the transformers package."""
    import timm

    check_dinov2_size(size)
    vit = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=size)
    if weights:
        vit.load_state_dict(_in_timms_names(read_weights(weights), size // _PATCH))
    return _ClassAndMeanToken(vit)


def _in_timms_names(hub: dict[str, Tensor], grid: int) -> dict[str, Tensor]:
    if "embeddings.register_tokens" in hub:
        raise ValueError("that has no register tokens")
    positions = hub["embeddings.position_embeddings"]
    side = round((positions.shape[1] - 1) ** 0.5)
    patches = F.interpolate(positions[:, 1:].mT.unflatten(2, (side, side)), grid, mode="bicubic")
    state = {
        "cls_token": hub["embeddings.cls_token"],
        "pos_embed": torch.cat([positions[:, :1], patches.flatten(2).mT], dim=1),
    }
    for kind in ("weight", "bias"):
        state[f"patch_embed.proj.{kind}"] = hub[f"embeddings.patch_embeddings.projection.{kind}"]
        state[f"norm.{kind}"] = hub[f"layernorm.{kind}"]
    for number in range(12):
        theirs, ours = f"encoder.layer.{number}", f"blocks.{number}"
        for kind in ("weight", "bias"):
            parts = [f"{theirs}.attention.attention.{p}.{kind}" for p in ("query", "key", "value")]
            state[f"{ours}.attn.qkv.{kind}"] = torch.cat([hub[part] for part in parts])
            state[f"{ours}.attn.proj.{kind}"] = hub[f"{theirs}.attention.output.dense.{kind}"]
            for layer in ("norm1", "norm2", "mlp.fc1", "mlp.fc2"):
                state[f"{ours}.{layer}.{kind}"] = hub[f"{theirs}.{layer}.{kind}"]
        for scale in (1, 2):
            state[f"{ours}.ls{scale}.gamma"] = hub[f"{theirs}.layer_scale{scale}.lambda1"]
    return state
