"""Where in an image a split's direction finds what puts the image on its side."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.engine.networks.backbones import Preprocessing
from gmbm_utils.tools.discover.candidates import within_classes


def _places(output: Any) -> Tensor | None:
    """A layer's output as [n, height, width, channels], if it still has a grid of places."""
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return None
    if output.ndim == 3:  # a transformer's tokens, of which the patches come last
        side = math.isqrt(output.shape[1])
        output = output[:, -(side**2) :].unflatten(1, (side, side))
    elif output.shape[2] == output.shape[3]:
        output = output.permute(0, 2, 3, 1)
    return output if output.shape[1] == output.shape[2] > 1 else None


def contrast(places: np.ndarray, slopes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """[n, height, width]: how far each place moves its image away from the other side's usual."""
    means = np.stack([np.median(places[sides == side], axis=0) for side in (0, 1)])
    return ((places - means[1 - sides]) * slopes).sum(3) * np.where(sides, 1, -1)[:, None, None]


def as_shares(maps: np.ndarray) -> np.ndarray:
    """Scale heat maps from 0 at their medians to 1, all alike, so that noise stays faint."""
    above = (maps - np.median(maps, axis=(1, 2), keepdims=True)).clip(min=0)
    return (above / max(np.quantile(above.max((1, 2)), 0.75), 1e-12)).clip(max=1) ** 2


def direction(vectors: np.ndarray, sides: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Estimate the direction from side A to side B, for a split found in other vectors."""
    centred = within_classes(vectors, labels)
    return sides @ centred / (centred.var(0) + 1e-3 * centred.var())


def of_kind(cosines: np.ndarray) -> np.ndarray:
    """Make heat maps from each patch's cosine with a kind, [n, places]."""
    side = math.isqrt(cosines.shape[1])
    return cosines.clip(min=0).reshape(-1, side, side)


def of_thumbnails(vectors: np.ndarray, weight: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Make heat maps from thumbnails.

    `vectors` are small RGB pictures, flattened.
    """
    side = math.isqrt(len(weight) // 3)
    return contrast(vectors.reshape(-1, side, side, 3), weight.reshape(side, side, 3), sides)


def of_backbone(
    module: nn.Module,
    steps: Preprocessing,
    pixels: np.ndarray,
    weight: np.ndarray,
    sides: np.ndarray,
) -> np.ndarray | None:
    """Make heat maps from the gradient at a backbone's last layer that has places."""
    scaled = (pixels / 255 - np.array(steps.mean)) / np.array(steps.std)
    inputs = torch.from_numpy(scaled).float().permute(0, 3, 1, 2).contiguous()
    spatial: list[nn.Module] = []
    leaves: list[Tensor] = []

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        if _places(output) is not None:
            spatial.append(layer)

    def cut(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    hooks = [layer.register_forward_hook(note) for layer in module.modules()]
    try:
        module(inputs[:1])
        if not spatial:
            return None
        hooks.append(spatial[-1].register_forward_hook(cut))
        with torch.enable_grad():
            positions = module(inputs) @ torch.from_numpy(weight).float()
            if not positions.requires_grad:
                return None
            (slopes,) = torch.autograd.grad(positions.sum(), leaves[-1])
    finally:
        for hook in hooks:
            hook.remove()
    return contrast(np.asarray(_places(leaves[-1].detach())), np.asarray(_places(slopes)), sides)
