"""Random changes to a batch of square images [n, 3, size, size], on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.digits import resample

_LEAST_AREA, _MOST_STRETCH = 0.6, 4 / 3  # of a random crop
_RELEASE_AREA, _RELEASE_DEGREES = 0.75, 20
_CROP_ATTEMPTS = 10  # as in torchvision, which then takes the whole image


def crop(images: Tensor) -> Tensor:
    """Enlarge a random part of each square image to the whole, and mirror half of them."""
    area, stretch, across, down, side = torch.rand(5, len(images), device=images.device)
    area = _LEAST_AREA + (1 - _LEAST_AREA) * area
    stretch = _MOST_STRETCH ** (2 * stretch - 1)
    width = (area * stretch).sqrt().clamp(max=1)
    height = (area / stretch).sqrt().clamp(max=1)
    left, top = (2 * across - 1) * (1 - width), (2 * down - 1) * (1 - height)
    zero = torch.zeros_like(width)
    matrices = torch.stack([width.copysign(side - 0.5), zero, left, zero, height, top], 1)
    return resample(images, matrices)


def jitter(images: Tensor) -> Tensor:
    """Turn each image's hue by any angle, and vary its saturation, contrast and brightness.

    No method gets this but a control: on coloured digits it uses knowledge of the bias.
    """
    turn, saturation, contrast, brightness = torch.rand(
        4, len(images), 1, 1, 1, device=images.device
    )
    grey = images.mean(1, keepdim=True)
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    colour = (images - grey) * (turn * math.tau).cos() + across * (turn * math.tau).sin()
    varied = (grey + colour * (0.6 + 0.8 * saturation)) * (0.6 + 0.8 * contrast)
    return (varied + 0.8 * brightness - 0.4).contiguous(memory_format=torch.channels_last)


def as_released(images: Tensor) -> Tensor:
    """The authors' augmentation of digits: a resized crop and two turns, each for half of them.

    The corners that a turn leaves are 0, so it reads pixels that are not yet normalised.
    """
    n, size, device = len(images), images.shape[-1], images.device
    area, stretch = torch.rand(2, _CROP_ATTEMPTS, n, device=device)
    area = size**2 * (_RELEASE_AREA + (1 - _RELEASE_AREA) * area)
    stretch = _MOST_STRETCH ** (2 * stretch - 1)
    attempts = torch.stack([area * stretch, area / stretch], dim=2).sqrt().round()
    is_cropped, *are_turned = torch.rand(3, n, device=device) < 0.5
    fits = is_cropped & (attempts <= size).all(2)
    first = attempts[fits.byte().argmax(0), torch.arange(n, device=device)]
    sides = first.where(fits.any(0)[:, None], size)
    corners = (torch.rand_like(sides) * (size - sides + 1)).floor()
    images = resized_crop(images, corners, sides)
    for is_turned in are_turned:
        degrees = _RELEASE_DEGREES * (2 * torch.rand(n, device=device) - 1)
        images = rotate(images, degrees.where(is_turned, 0))
    return images


def resized_crop(images: Tensor, corners: Tensor, sides: Tensor) -> Tensor:
    """Enlarge a box of each image to the whole. Both are [n, 2] in pixels: across, then down."""
    size = images.shape[-1]
    centres = (torch.arange(size, device=images.device) + 0.5) / size
    sides = sides[..., None]
    inside = (centres * sides).clamp(min=0.5).minimum(sides - 0.5)
    across, down = (2 * (corners[..., None] + inside) / size - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), dim=3)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn each image anticlockwise, taking the nearest pixel."""
    cos, sin, zero = degrees.deg2rad().cos(), degrees.deg2rad().sin(), torch.zeros_like(degrees)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode="nearest", align_corners=False)
