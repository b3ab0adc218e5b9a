"""The ways in which users name a backbone, or bring embeddings of their own."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import DINOV2, GIVEN_EMBEDDINGS, Network, check_whole
from gmbm_utils.core.words import option, some
from gmbm_utils.models import backbones, resnet
from gmbm_utils.own_data.inputs import said

_log = logging.getLogger(__name__)
MOST_WIDTH = 16_384
_DINOV2_SIZE = 168  # nearly twice as fast as its usual 224, and our benchmarks' size


def named_network(backbone: str | nn.Module, weights: str = "", tuned_stages: int = 0) -> Network:
    if backbone == GIVEN_EMBEDDINGS:
        raise InputError(f"To use embeddings of your own, give them as {option('embeddings')}.")
    if not isinstance(backbone, str | nn.Module):
        raise InputError(
            f"{option('backbone')} takes a name or an nn.Module, not {type(backbone).__name__}."
        )
    name = backbone if isinstance(backbone, str) else backbones.register_backbone(backbone)
    if weights and name in backbones.CUSTOM:
        _log.warning("%s", said.unused_option("weights", "on a module of your own"))
    return Network(name, str(weights), tuned_stages)


def image_size(network: Network, size: int | None) -> int:
    """The size asked for, once it suits the network, or else the network's own."""
    if size is None and network.name == DINOV2:
        return _DINOV2_SIZE
    if size is None and network.embeds:
        return backbones.describe(network.name).preprocessing.size
    if size is None:
        return 128 if network.pretrained else 32
    check_whole("size", size, 28, 1024)
    if network.embeds:
        backbones.check_size(network, size)
    return size


def check_weights(network: Network, size: int) -> None:
    """Refuse a user's weights that do not fit, before any image is read."""
    if network.weights and Path(network.weights).expanduser().exists():
        if network.embeds:
            backbones.load(network, size)
        else:
            resnet.frozen_stages(network)


def given_embeddings(source: str | Path | ArrayLike, rows: int | None = None) -> np.ndarray:
    """The user's own [rows, width] array or .npy file, checked, in float32."""
    name = str(source) if isinstance(source, str | Path) else "The array of embeddings"
    array: np.ndarray
    try:
        if isinstance(source, str | Path):
            array = np.lib.format.open_memmap(Path(source).expanduser(), mode="r")
        else:
            array = np.asarray(source)
    except (OSError, ValueError, EOFError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be read ({error}). Save one array of numbers with numpy.save."
        ) from None
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
        raise InputError(
            f"{name} holds {array.dtype} {array.shape}. It needs numbers, one row an image."
        )
    if array.shape[1] > MOST_WIDTH:
        raise InputError(f"{name} is over the limit of {MOST_WIDTH:,} values a row. Pool them.")
    if rows is not None and len(array) != rows:
        raise InputError(
            f"{name} has {len(array):,} rows, but the table has {rows:,}. Give one for each, in "
            "the table's order."
        )
    vectors = np.array(array, np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise InputError(
            f"{name} has NaN or infinity in {len(bad):,} rows ({some(bad)}, counting from 0). "
            "Embed those images again, or drop them from both files."
        )
    return vectors
