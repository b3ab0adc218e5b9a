"""The networks. A feature extractor is an `nn.Sequential` that ends in a flat feature."""

import copy
from collections import OrderedDict
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gmbm_utils.config import ALL_STAGES, Network
from gmbm_utils.errors import InputError

WIDTH = 128
TRUNK_VERSION = 1  # raise it when the frozen trunk computes something else, to drop cached outputs
# Each convolution as (channels, kernel, stride, padding). Without padding, a 28-pixel digit
# shrinks to one position, which halves the cost of a step.
_Layers = tuple[tuple[int, int, int, int], ...]
_SMALL: _Layers = (
    (16, 4, 2, 0), (32, 3, 2, 0), (32, 3, 1, 0), (64, 3, 1, 0), (128, 2, 1, 0), (WIDTH, 1, 1, 0),
)  # fmt: skip
_SMALL_ENCODER: _Layers = ((16, 4, 4, 0), (32, 3, 2, 0), (WIDTH, 3, 1, 0))
_RELEASE: _Layers = tuple((channels, 7, 1, 3) for channels in (16, 32, 64, WIDTH))


class _Pool(nn.Module):
    """Global average pooling, whose gradient keeps the channels-last layout."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).mean((1, 2))


class _PoolBothSides(nn.Module):
    """Pool the last stage's input and its output: frozen, the two carry more than either."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps.mean((2, 3)), self.stage(maps).mean((2, 3))], dim=1)


class Classifier(nn.Module):
    """All that inference needs: a backbone and a linear head."""

    def __init__(self, network: Network, classes: int, pretrained: bool = True) -> None:
        super().__init__()
        self.backbone = backbone(network, pretrained)
        self.head = nn.Linear(feature_width(network), classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs))


class BiasEncoders(nn.Module):
    """One encoder per attribute, giving features [n, k, d]."""

    def __init__(self, network: Network, attributes: int) -> None:
        super().__init__()
        # Above a frozen trunk, only the backbone tunes stages. The encoders share them, frozen.
        tuned = _stages(network)[_frozen_stages(network) :] if network.has_frozen_trunk else []
        self.shared = nn.Sequential(*tuned).requires_grad_(False)
        self.each = nn.ModuleList(_encoder(network) for _ in range(attributes))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.shared.eval()(inputs)
        return torch.stack([encoder(inputs) for encoder in self.each], dim=1)


def feature_width(network: Network) -> int:
    return _last_channels(network) if network.tuned_stages == ALL_STAGES else WIDTH


def backbone(network: Network, pretrained: bool = True) -> nn.Sequential:
    """The part that trains. It reads images or, above a frozen trunk, the trunk's output."""
    if not network.pretrained:
        return _cnn(_SMALL if network.name == "small" else _RELEASE)
    tuned = _stages(network, pretrained)[_frozen_stages(network) :]
    return nn.Sequential(*tuned, *(_neck(network) if network.has_frozen_trunk else [_Pool()]))


def frozen_trunk(network: Network, pretrained: bool = True) -> nn.Sequential:
    """The part that never trains, whose output is cached. Empty if every layer trains."""
    stages = _stages(network, pretrained)[: _frozen_stages(network)] if network.pretrained else []
    return nn.Sequential(*stages).requires_grad_(False).eval()


def pixel_statistics(network: Network) -> tuple[list[float], list[float]]:
    """The mean and deviation by which pixels in [0, 1] are normalised."""
    if network.pretrained:
        return [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return [0.5] * 3, [0.5] * 3


def normalise(pixels: Tensor, network: Network) -> Tensor:
    """Bytes [n, h, w, 3] to floats [n, 3, h, w], stored channels-last."""
    mean, deviation = _row_statistics(network, pixels.shape[2], pixels.device)
    rows = pixels.flatten(2).float().sub_(mean).div_(deviation)
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


@lru_cache
def _row_statistics(network: Network, width: int, device: torch.device) -> list[Tensor]:
    """Repeated along an image row: broadcasting over three channels is several times slower."""
    return [torch.tensor(x, device=device).repeat(width) * 255 for x in pixel_statistics(network)]


def _cnn(layers: _Layers) -> nn.Sequential:
    modules: list[nn.Module] = []
    previous = 3
    for channels, kernel, stride, padding in layers:
        convolution = nn.Conv2d(previous, channels, kernel, stride, padding, bias=False)
        modules += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        previous = channels
    return nn.Sequential(*modules, _Pool())


def _encoder(network: Network) -> nn.Sequential:
    if network.has_frozen_trunk:
        return nn.Sequential(*_neck(network))
    return _cnn(_SMALL_ENCODER) if network.name == "small" else backbone(network)


def _neck(network: Network) -> list[nn.Module]:
    pooled = _last_channels(network) * 3 // 2
    return [nn.Dropout(0.2), nn.Linear(pooled, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()]


def _last_channels(network: Network) -> int:
    return 2048 if network.name == "resnet50" else 512


def _frozen_stages(network: Network) -> int:
    return ALL_STAGES - network.tuned_stages


def _stages(network: Network, pretrained: bool = True) -> list[nn.Module]:
    resnet = copy.deepcopy(_resnet(network.name, network.weights if pretrained else None))
    stem = OrderedDict(
        (name, getattr(resnet, name)) for name in ("conv1", "bn1", "relu", "maxpool")
    )
    *early, last = (resnet.get_submodule(f"layer{number}") for number in range(1, 5))
    return [nn.Sequential(stem), *early, _PoolBothSides(last) if network.has_frozen_trunk else last]


@lru_cache(maxsize=1)
def _resnet(name: str, weights: str | None) -> nn.Module:
    import torchvision

    # Whether this call is cached must not change the random numbers that follow it.
    with torch.random.fork_rng(devices=[]):
        resnet = torchvision.models.get_model(name, weights=None)
    del resnet.fc
    if weights is not None:
        path = weights_file(weights)
        try:
            is_pickle = path.suffix in (".pt", ".pth", ".bin")
            state = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
            resnet.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")})
        except Exception as error:  # each format and each mismatch has its own exception
            raise InputError(
                f"{path} does not hold {name} weights ({type(error).__name__}). "
                "Give a .safetensors or .pth state dictionary from timm or torchvision."
            ) from error
    return resnet


@lru_cache
def weights_file(weights: str) -> Path:
    """A local file as it is, or a hub model's file, downloaded once."""
    if Path(weights).is_file():
        return Path(weights)
    if Path(weights).suffix in (".safetensors", ".pt", ".pth", ".bin"):
        raise InputError(f"The weights file {weights} does not exist. Check --weights.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(weights, "model.safetensors")
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(weights, "model.safetensors")
        )
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"The pretrained weights {weights} could not be fetched ({type(error).__name__}). "
            "Download its model.safetensors elsewhere and name that file with --weights."
        ) from error
