"""Pretrained weights, from a file or the model hub. Random ones never stand in for them."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gmbm_utils.engine.core.files import cached_file_digest
from gmbm_utils.engine.core.notes import cause_of, some
from gmbm_utils.errors import InputError, option, short

_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_SAFE_UNPICKLER = "2.10"  # the release that closed the last known hole in `weights_only`
_FILES = (
    "model.safetensors", "open_clip_model.safetensors",
    "pytorch_model.bin", "open_clip_pytorch_model.bin",
)  # fmt: skip
_WRAPPERS = re.compile(r"^((module|_orig_mod|dinov2|timm_model)\.)+")


def weights_file(weights: str) -> Path:
    """A local file, the one in a model's folder, or a hub model's, which is downloaded once."""
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in _FILES:
            if (path / name).is_file():
                return path / name
        raise InputError(
            f"The folder {weights} holds no model.safetensors or pytorch_model.bin. Name the file "
            f"itself with {option('weights')}."
        )
    if path.suffix in (".safetensors", *_PICKLES):
        raise InputError(f"The weights file {weights} does not exist. Check {option('weights')}.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        for name in _FILES:
            if isinstance(cached := try_to_load_from_cache(weights, name), str):
                return Path(cached)
        for name in _FILES[:-1]:
            try:
                return Path(hf_hub_download(weights, name))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the hub is out of reach
                    raise
        return Path(hf_hub_download(weights, _FILES[-1]))
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"The pretrained weights {weights} could not be fetched ({cause_of(error)}). "
            f"Download its model.safetensors elsewhere and name that file with {option('weights')}."
        ) from error


def weights_digest(weights: str) -> str:
    return cached_file_digest(weights_file(weights))


def read_weights(weights: str) -> dict[str, Tensor]:
    """The tensors, out of a checkpoint that holds more, and without a wrapper's prefix."""
    path = weights_file(weights)
    if path.suffix not in _PICKLES:
        state = load_file(path)
    elif torch.__version__ < _SAFE_UNPICKLER:
        raise InputError(
            f"Before PyTorch {_SAFE_UNPICKLER}, a file such as {path} can run code when it is "
            "read. Upgrade PyTorch, or give a .safetensors file."
        )
    else:
        state = torch.load(path, "cpu", weights_only=True)
        for inner in ("state_dict", "model_state_dict", "model"):
            state = state.get(inner, state)
    return _without_shared_prefix({_WRAPPERS.sub("", name): x for name, x in _tensors_in(state)})


def _tensors_in(saved: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in saved.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping) and "param_groups" not in value:  # as an optimiser has
            yield from _tensors_in(value, f"{prefix}{name}.")


def _without_shared_prefix(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Strip a prefix that all keys share, such as a training script's model or net."""
    while state and all("." in x for x in state) and len({x.split(".")[0] for x in state}) == 1:
        state = {_WRAPPERS.sub("", name.split(".", 1)[1]): x for name, x in state.items()}
    return state


def load_whole(module: nn.Module, state: dict[str, Tensor], spare: Container[str] = ()) -> None:
    """Load `state` into `module`, and refuse a missing tensor or a stray that is not `spare`.

    They may stand under one prefix, as a backbone does beside its head.
    """
    first = next(iter(module.state_dict()))
    if first not in state:
        prefixes = [name.removesuffix(first) for name in state if name.endswith(f".{first}")]
        prefixes = [x for x in prefixes if all(x + name in state for name in module.state_dict())]
        if len(prefixes) > 1:
            raise ValueError(f"it has several, under the prefixes {some(prefixes)}; save one alone")
        for prefix in prefixes:
            state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
    found = module.load_state_dict(state, strict=False)
    if found.missing_keys:
        raise ValueError(f"it lacks {some(found.missing_keys, 2)}")
    if strays := [name for name in found.unexpected_keys if name not in spare]:
        raise ValueError(f"that has no {some(strays, 2)}")


def wrong_weights(weights: str, network: str, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
    with suppress(Exception):  # the file may be no state dictionary at all
        prefixes = dict.fromkeys(name.partition(".")[0] for name in read_weights(weights))
        cause = f"{short(cause, 160)}; its names start with {some(prefixes, 4)}"
    return InputError(
        f"{weights_file(weights)} does not hold {network} weights ({short(cause, 260)}). Give a "
        ".safetensors or .pth state dictionary of that network, under the names of timm or "
        "torchvision; for DINOv2, of transformers."
    )
