"""`embed`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gmbm_utils.engine.core.settings import DINOV2, RESNETS, Precision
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
    precision: Precision | None = None,
    normalised: Sequence[Any] | None = None,
) -> np.ndarray:
    """Compute one vector for each image, with a frozen backbone. Vectors are cached.

    Parameters
    ----------
    images : paths, table, dataset or images
        A folder stands for its images, sorted.
    backbone : str or module
        "facebook/dinov2-small", any "timm/NAME", a ResNet's name or your own module.
    image : str
        The column of the images.
    size : int, optional
        Each whole image is resized to this square. The default is 168 for DINOv2, a timm
        model's own, 128 for a ResNet, and else 32.
    weights : str or path
        The backbone's: a hub name, a model's folder, or a .safetensors or .pth file, which may
        be a training checkpoint.
    window : (black, white), optional
        The scale of pictures of over 8 bits. The default is their range, as in `fit`.
    precision : {"auto", "float32", "fast"}, optional
        The default is float32. "fast" allows bfloat16 or int8.
    normalised : (mean, std), optional
        How a dataset's tensors were normalised, if it does not say.

    Returns
    -------
    ndarray of shape (n, d)
        In float32, and in the images' order.

    Examples
    --------
    >>> import torch
    >>> mean_colour = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    >>> embed(torch.rand(5, 3, 16, 16), mean_colour).shape
    (5, 3)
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
