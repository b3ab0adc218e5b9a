"""`embed`."""

import logging
from typing import Any

import numpy as np
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import Files
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.images import Window, unreadable
from gmbm_utils.core.settings import DINOV2, RESNETS
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.models import backbones, devices
from gmbm_utils.models import precision as precisions
from gmbm_utils.models.embeddings import embed_files
from gmbm_utils.own_data.inputs.features import image_size, named_network
from gmbm_utils.own_data.inputs.held_data import image_files
from gmbm_utils.own_data.inputs.options import check_types
from gmbm_utils.own_data.inputs.survey import partly_read, survey

_log = logging.getLogger(__name__)


@precisions.as_option
def embed(
    images: Any,
    backbone: str | nn.Module = DINOV2,
    *,
    size: int | None = None,
    weights: str = "",
    window: Window = None,
    precision: str | None = None,
) -> np.ndarray:
    """One float32 vector for each image, in order. A folder stands for its images, sorted.

    Vectors are cached by image and backbone, and `fit` and `discover` share them. Pictures of over
    8 bits are scaled as `fit` scales them, by their range or from `window`'s black to its white.
    """
    check_types(locals() | {"images": ()})
    show_progress()
    network = named_network(
        f"timm/{backbone}.a1_in1k" if backbone in RESNETS else backbone, weights
    )
    if not network.embeds:
        raise InputError(f"{backbone} is not pretrained. Use {DINOV2}, timm/NAME or a module.")
    size = image_size(network, size)
    paths, _, notes = image_files(images)
    cache = Workspace.locate().cache
    seen = survey(paths, cache)
    if seen.faults:
        raise unreadable(seen.faults, len(paths))
    if seen.window():
        window = (float(window[0]), float(window[1])) if window else seen.window()
    for note in [*notes, *seen.notes(window), *partly_read(paths)]:
        _log.info("%s", note)
    vectors = np.empty((len(paths), backbones.describe(network.name).width), np.float32)
    done = 0
    for chunk in embed_files(Files(paths, size, window), network, cache, devices.pick_device()):
        vectors[done : done + len(chunk)] = chunk
        done += len(chunk)
    return vectors
