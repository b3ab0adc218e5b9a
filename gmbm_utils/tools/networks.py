"""The ways in which users name a backbone."""

import logging
from pathlib import Path

from torch import nn

from gmbm_utils.engine.core.notes import unused_option
from gmbm_utils.engine.core.settings import (
    DINOV2,
    FINE_TUNING_SIZE,
    GIVEN_EMBEDDINGS,
    Network,
    check_whole,
    chosen_precision,
)
from gmbm_utils.engine.networks import backbones, resnet
from gmbm_utils.errors import InputError, option

_log = logging.getLogger(__name__)
_DINOV2_SIZE = 168  # nearly twice as fast as its usual 224, and our benchmarks' size


def named_network(
    backbone: str | nn.Module,
    weights: str | Path = "",
    tuned_stages: int = 0,
    precision: str | None = None,
) -> Network:
    if backbone == GIVEN_EMBEDDINGS:
        raise InputError(f"To use embeddings of your own, give them as {option('embeddings')}.")
    name = backbone if isinstance(backbone, str) else backbones.register_backbone(backbone)
    if weights and name in backbones.CUSTOM:
        _log.warning("%s", unused_option("weights", "on a module of your own"))
    return Network(name, str(weights), tuned_stages, precision=chosen_precision(precision))


def image_size(network: Network, size: int | None) -> int:
    """The size asked for, once it suits the network, or else the network's own."""
    if size is None and network.name == DINOV2:
        return _DINOV2_SIZE
    if size is None and network.embeds:
        return backbones.describe(network.name).preprocessing.size
    if size is None:
        return FINE_TUNING_SIZE if network.is_fine_tuned else 128 if network.pretrained else 32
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
