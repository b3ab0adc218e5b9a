"""The layer that gives a model's classes: a linear one, or a 1 × 1 convolution."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gmbm_utils.losses import two_or_more

_TINY = 1e-30

# What may follow the layer, and how to undo it.
_LINKS: list[tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = [
    (lambda z: z.softmax(1), lambda p: p.clamp(min=_TINY).log()),
    (torch.sigmoid, lambda p: p.logit(1e-7)),
    (lambda z: z.log_softmax(1), lambda z: z),
]


def may_be_last(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.kernel_size == (1, 1) and module.groups == 1
    return isinstance(module, nn.Linear)


def by_place(layer: nn.Module, values: Tensor) -> Tensor:
    """The layer's input or output as [n, places, channels]."""
    values = values.movedim(1, -1) if isinstance(layer, nn.Conv2d) else values
    return values.reshape(len(values), -1, values.shape[-1])


@dataclass(frozen=True)
class LastLayer:
    """The layer of a user's model that `repair` refits.

    The model's outputs, through `unlink`, are `gain` × the layer's mean over its places.
    """

    name: str
    module: nn.Linear | nn.Conv2d
    unlink: Callable[[Tensor], Tensor] = lambda outputs: outputs
    gain: float = 1.0
    is_rectified: bool = False  # a ReLU follows it, as in SqueezeNet

    @classmethod
    def giving(
        cls, name: str, module: nn.Linear | nn.Conv2d, own: Tensor, outputs: Tensor
    ) -> "LastLayer | None":
        """Wrap a layer, if the model's `outputs` follow from its `own`. If not, give None."""
        places = by_place(module, own).cpu().double()  # not every device has float64
        if places.shape[::2] != outputs.shape:
            return None
        logits, wanted = places.mean(1), outputs.cpu().double()
        tolerance = 100 * torch.finfo(torch.float32).eps + 4 * torch.finfo(outputs.dtype).eps

        def fits(found: Tensor) -> bool:
            return bool((found - wanted).norm() <= tolerance * wanted.norm())

        # On a few images a ReLU may change nothing, so outputs that allow one are given room.
        if fits(places.relu().mean(1)) and isinstance(module, nn.Conv2d):
            return cls(name, module, is_rectified=True)
        for link, unlink in _LINKS:
            if fits(link(logits)) and wanted.any():
                return cls(name, module, unlink)
        gain = 1.0 if fits(logits) else float((logits * wanted).sum() / logits.square().sum())
        return cls(name, module, gain=gain) if gain > 0 and fits(gain * logits) else None

    @property
    def width(self) -> int:
        return self.module.weight.shape[1]

    def read(self) -> tuple[Tensor, Tensor]:
        """The weight [classes, width] and bias from the features to the model's logits."""
        weight, bias = self.module.weight.flatten(1), self.module.bias
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return self.gain * two_or_more(weight.T).T, self.gain * two_or_more(bias[None])[0]

    def as_it_can_hold(
        self, weight: Tensor, bias: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The nearest head that needs no key which the layer lacks."""
        if self.module.bias is not None:
            return weight, bias
        # The features' own steadiest direction stands for the constant.
        vectors = features.double()
        gram = vectors.T @ vectors
        ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram))
        constant = torch.linalg.solve(gram + ridge, vectors.sum(0))
        return weight + torch.outer(bias, constant).to(weight), torch.zeros_like(bias)

    @torch.no_grad()
    def write(self, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
        """Set the layer's weights.

        So that the model's logits are those of this head. `inputs` are some of the layer's.
        """
        layer = self.module
        if len(layer.weight) == 1:
            weight, bias = weight.diff(dim=0), bias.diff(dim=0)
        else:  # the same softmax, and no row of zeros, which has no direction to normalise
            weight, bias = weight - weight.mean(0) + _TINY**0.5, bias - bias.mean()
            if self.is_rectified:
                lowest = (by_place(layer, inputs).cpu().float() @ weight.T + bias).min()
                bias = bias - 3 * lowest.clamp(max=0)
        weight = (weight / self.gain).view(layer.weight.shape).to(layer.weight)
        if parametrize.is_parametrized(layer, "weight"):
            layer.weight = weight  # type: ignore[assignment]
        elif isinstance(
            lengths := getattr(layer, "weight_g", None), Tensor
        ):  # the older weight_norm
            layer.get_parameter("weight_v").copy_(weight)
            kept = next((i for i, size in enumerate(lengths.shape) if size > 1), -1)
            lengths.copy_(torch.norm_except_dim(weight, 2, kept))
        else:
            layer.weight.copy_(weight)
        if layer.bias is not None:
            layer.bias.copy_(bias / self.gain)
