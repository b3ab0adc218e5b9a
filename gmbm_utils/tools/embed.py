"""`embed`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gmbm_utils.engine.core.settings import DINOV2, RESNETS
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.networks.embeddings import Frozen
from gmbm_utils.errors import InputError
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.data.read import read_images
from gmbm_utils.tools.data.request import Reading
from gmbm_utils.tools.networks import image_size, named_network

_log = logging.getLogger(__name__)


@command
def embed(
    images: Any,
    backbone: str | nn.Module = DINOV2,
    *,
    image: str = "image",
    size: int | None = None,
    weights: str | Path = "",
    window: Sequence[float] | None = None,
    precision: str | None = None,
    normalised: Sequence[Any] | None = None,
) -> np.ndarray:
    """One float32 vector for each image, in order. A folder stands for its images, sorted.

    Vectors are cached by image and backbone. Pictures of over 8 bits are scaled as `fit` scales
    them, by their range or from `window`'s black to its white.
    """
    name = f"timm/{backbone}.a1_in1k" if backbone in RESNETS else backbone
    network = named_network(name, weights, precision=precision)
    if not network.embeds:
        raise InputError(f"{backbone} is not pretrained. Use {DINOV2}, timm/NAME or a module.")
    size = image_size(network, size)
    data = read_images(images, image, Reading(normalised=normalised))
    data = data.with_images((float(window[0]), float(window[1])) if window else None)
    for note in data.notes:
        _log.info("%s", note)
    frozen = Frozen.of(network, size, is_scored=True)
    vectors = np.empty((len(data), backbones.describe(network.name).width), np.float32)
    done = 0
    for chunk in frozen.arrays(data.files(size), Workspace.locate().cache, devices.pick_device()):
        vectors[done : done + len(chunk)] = chunk
        done += len(chunk)
    return vectors
