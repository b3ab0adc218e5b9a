"""FB-CMNIST: digits whose background and strokes each have a colour that gives the class away.

The sampler and the warp are not in the paper, but in its code. Notebook 01 builds all of this.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.metrics import cross_counts

UNBIASED_Q = 0.1  # a colour then says nothing of the digit
SAMPLER_CAP = 10.0
# fmt: off
BACKGROUNDS = np.array([
    (255, 0, 0), (0, 255, 0), (0, 0, 255), (225, 225, 0), (225, 0, 225),
    (0, 255, 255), (255, 128, 0), (255, 0, 128), (128, 0, 255), (128, 128, 128),
], np.uint8)
FOREGROUNDS = np.array([
    (50, 255, 50), (50, 50, 255), (225, 225, 50), (225, 50, 225), (50, 255, 255),
    (255, 128, 50), (255, 50, 128), (128, 50, 255), (50, 50, 50), (255, 50, 50),
], np.uint8)
# fmt: on
_MAX_ROTATION = math.radians(17)
_MAX_ZOOM = 0.15
_MAX_SHIFT = 2 / 28


def draw_attribute(labels: np.ndarray, q: float, rng: np.random.Generator) -> np.ndarray:
    """Give int(n * q) of each class its own value, and spread the rest evenly over the others."""
    values = labels.copy()
    for digit in range(10):
        members = rng.permutation(np.flatnonzero(labels == digit))
        conflicting = members[int(len(members) * q) :]
        others = rng.permutation(np.delete(np.arange(10), digit))
        values[conflicting] = np.resize(others, len(conflicting))
    return values


def paint_colours(digits: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """From grey digits [n, 28, 28] and colour numbers [n, 2] to RGB bytes [n, 28, 28, 3]."""
    background, foreground = BACKGROUNDS[biases[:, 0]], FOREGROUNDS[biases[:, 1]]
    return np.where(digits[..., None] > 0, foreground[:, None, None], background[:, None, None])


def value_likelihoods(labels: np.ndarray, biases: np.ndarray, classes: int) -> np.ndarray:
    """P(attribute j has this value | class), as [k, values, classes]."""
    shape = (biases.max() + 1, classes)
    counts = np.stack([cross_counts(values, labels, shape) for values in biases.T])
    # Half a count for a pair never seen keeps its logarithm finite.
    return counts.clip(min=0.5) / np.bincount(labels, minlength=classes).clip(min=1)


def sampler_weights(labels: np.ndarray, biases: np.ndarray, classes: int) -> np.ndarray:
    """w(y, b) = max_j 1 / P(b_j | y), capped, for each image under every label: [n, classes]."""
    likelihoods = value_likelihoods(labels, biases, classes)
    weights = 1 / likelihoods[np.arange(len(likelihoods)), biases].min(1)
    smallest = weights[np.arange(len(labels)), labels].min()
    return weights.clip(max=SAMPLER_CAP * smallest)


def draw_weights(labels: np.ndarray, biases: np.ndarray, classes: int) -> np.ndarray:
    """How often the sampler draws each image: its weight under its own label."""
    return sampler_weights(labels, biases, classes)[np.arange(len(labels)), labels]


def warp(images: Tensor) -> Tensor:
    """Rotate, zoom and shift each square image at random. No colour is changed."""
    angle, zoom, across, down = torch.rand(4, len(images), device=images.device) * 2 - 1
    angle = angle * _MAX_ROTATION
    zoom = 1 + zoom * _MAX_ZOOM
    cos, sin = angle.cos() * zoom, angle.sin() * zoom
    matrices = torch.stack([cos, -sin, across * 2 * _MAX_SHIFT, sin, cos, down * 2 * _MAX_SHIFT], 1)
    return resample(images, matrices)


def resample(images: Tensor, matrices: Tensor) -> Tensor:
    """Apply an affine map [n, 6] to each image. It is `affine_grid`'s, in one product."""
    size = images.shape[-1]
    grid = matrices.view(-1, 3) @ _unit_grid(size, images.device)
    grid = grid.view(-1, 2, size, size).permute(0, 2, 3, 1)
    warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)


@lru_cache
def _unit_grid(size: int, device: torch.device) -> Tensor:
    centres = (torch.arange(size, device=device) * 2 + 1) / size - 1
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).view(3, -1)
