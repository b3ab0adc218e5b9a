"""Pretrained weights, from a file or the model hub. Random ones never stand in for them."""

from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest

_PICKLES = (".pt", ".pth", ".bin")


@lru_cache
def weights_file(weights: str) -> Path:
    """A local file as it is, or a hub model's file, downloaded once."""
    if Path(weights).is_file():
        return Path(weights)
    if Path(weights).suffix in (".safetensors", *_PICKLES):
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


@lru_cache
def weights_digest(weights: str) -> str:
    return file_digest(weights_file(weights))


def read_weights(weights: str) -> dict[str, Tensor]:
    path = weights_file(weights)
    return (
        torch.load(path, "cpu", weights_only=True) if path.suffix in _PICKLES else load_file(path)
    )


def wrong_weights(weights: str, network: str, error: Exception) -> InputError:
    return InputError(
        f"{weights_file(weights)} does not hold {network} weights ({type(error).__name__}). "
        "Give a .safetensors or .pth state dictionary of that network."
    )
