"""Losses for a training loop of your own, as modules that hold their state.

`labels` [n] and `biases` [n] or [n, k] are whole numbers from 0. Each constructor takes those of
the whole training set, and each call those of a batch.
"""

import copy
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gmbm_utils import losses
from gmbm_utils.core.dataset import Split, cross_counts
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import check_choice
from gmbm_utils.models import cnn, devices

__all__ = ["ABILLoss", "GSFTLoss", "GroupDROLoss", "LogitAdjustedLoss"]


class _Head(Protocol):
    @property
    def weight(self) -> Tensor: ...

    def __call__(self, features: Tensor, /) -> Tensor: ...


def _codes(name: str, values: Any) -> np.ndarray:
    codes = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if (
        codes.dtype.kind not in "iub"
        or not codes.size
        or codes.ndim not in (1, 2)
        or codes.min() < 0
    ):
        raise InputError(
            f"`{name}` holds {codes.dtype} {codes.shape}, but needs whole numbers from 0, for each "
            "training row. pandas.factorize turns names into such numbers."
        )
    return codes.astype(np.int64).reshape(len(codes), -1)


def _training_rows(labels: ArrayLike, biases: ArrayLike) -> Split:
    classes, values = _codes("labels", labels), _codes("biases", biases)
    if classes.shape != (len(values), 1):
        raise InputError(
            f"`labels` has the shape {classes.shape}, and `biases` {len(values):,} rows. Give one "
            "label for each."
        )
    return Split(np.arange(len(values)), classes[:, 0], values)


def _columns(biases: Tensor, count: int) -> Tensor:
    if biases.numel() != count * len(biases):
        raise InputError(
            f"This loss was made for {count} attributes, but the batch's have the shape "
            f"{tuple(biases.shape)}."
        )
    return biases.reshape(len(biases), count).long()


def _refuse_unseen(is_known: Tensor, labels: Tensor, biases: Tensor) -> None:
    if not is_known.all():
        row = int(is_known.logical_not().nonzero()[0, 0])
        raise InputError(
            f"A row has the class {labels[row].item()} and the attributes {biases[row].tolist()}, "
            "a group that this loss was not made with. Give its constructor those of the whole "
            "training set."
        )


def _are_among(biases: Tensor, values: Tensor) -> Tensor:
    """`values` [k, most] marks those of each attribute that occur."""
    inside = biases.clamp(0, values.shape[1] - 1)
    return ((inside == biases) & values.T.gather(0, inside)).all(1)


def _values_of(biases: np.ndarray) -> Tensor:
    found = torch.tensor([np.bincount(x, minlength=biases.max() + 1).tolist() for x in biases.T])
    return nn.Buffer(found > 0, persistent=False)


class LogitAdjustedLoss(nn.Module):
    """Cross-entropy with log P(class | attributes) added, so the logits need not explain those.

    Train with a plain shuffle, and predict from the plain logits.
    """

    def __init__(self, labels: ArrayLike, biases: ArrayLike) -> None:
        super().__init__()
        rows = _training_rows(labels, biases)
        sizes = np.bincount(rows.labels)
        shape = (rows.biases.max() + 1, len(sizes))
        counts = np.stack([cross_counts(x, rows.labels, shape) for x in rows.biases.T])
        self.log_shares = nn.Buffer(torch.tensor(sizes.clip(min=0.5) / len(rows)).log().float())
        likelihoods = torch.tensor(counts.clip(min=0.5) / sizes.clip(min=1))
        self.log_likelihoods = nn.Buffer(likelihoods.log().float())
        self.values = _values_of(rows.biases)

    def forward(self, logits: Tensor, labels: Tensor, biases: Tensor) -> Tensor:
        attributes = torch.arange(len(self.log_likelihoods), device=logits.device)
        labels, biases = labels.flatten().long(), _columns(biases, len(attributes))
        is_class = (labels >= 0) & (labels < len(self.log_shares))
        _refuse_unseen(is_class & _are_among(biases, self.values), labels, biases)
        prior = self.log_shares + self.log_likelihoods[attributes, biases].sum(1)
        return losses.adjusted_cross_entropy(losses.two_or_more(logits), prior, labels)


class GroupDROLoss(nn.Module):
    """The groups' mean losses, under weights that move towards the worst group at each call.

    Draw the batches by `sampling_weights`. After `eval()` the weights stay as they are.
    """

    def __init__(self, labels: ArrayLike, biases: ArrayLike, step: float = 0.01) -> None:
        super().__init__()
        rows = _training_rows(labels, biases)
        groups = rows.groups()
        _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
        self.step = step
        self.checks_groups = True  # which waits for the device at each step
        self.sampling_weights = torch.from_numpy(1 / sizes[groups])
        self.groups = nn.Buffer(torch.from_numpy(np.column_stack(rows.columns()[1:])[first]))
        self.weights = nn.Buffer(torch.ones(len(first)).softmax(0))

    @losses.in_float32
    def forward(self, logits: Tensor, labels: Tensor, biases: Tensor) -> Tensor:
        labels, biases = labels.flatten().long(), _columns(biases, self.groups.shape[1] - 1)
        members = (self.groups[:, None] == torch.column_stack([labels, biases])).all(2)
        if self.checks_groups:
            _refuse_unseen(members.any(0), labels, biases)
        each = F.cross_entropy(losses.two_or_more(logits), labels, reduction="none")
        members = members.to(self.weights.dtype)
        each = each.to(members.dtype)
        if not self.training:
            return self.weights @ (members @ each / members.sum(1).clamp(min=1))
        shares = members @ each / devices.summed(members.sum(1)).clamp(min=1)
        weights = losses.reweight(self.weights, devices.summed(shares), self.step)
        self.weights.copy_(weights)
        # DDP averages the processes' gradients, and the shares must add up.
        return devices.processes() * weights @ shares


class ABILLoss(nn.Module):
    """GMBM's first stage. The head reads the features plus one learnt feature per attribute.

    `width` is that of the features. Its parameters must be optimised too. Each of `encoders` maps
    a batch's inputs to [n, width]; the default is a small network for RGB images.
    """

    def __init__(
        self,
        width: int,
        biases: ArrayLike,
        encoders: Iterable[nn.Module] | None = None,
        beta: float = 0.2,
        fusion: str = "softmax",
    ) -> None:
        super().__init__()
        check_choice("fusion", fusion, ("softmax", "negative", "scaled", "mean"))
        sizes = _codes("biases", biases).max(0) + 1
        if encoders is None:
            encoders = (
                nn.Sequential(cnn.convolutions(cnn.SMALL_ENCODER), nn.Linear(cnn.WIDTH, width))
                for _ in sizes
            )
        self.encoders = nn.ModuleList(encoders)
        if len(self.encoders) != len(sizes):
            raise InputError(f"Give one encoder for each of the {len(sizes)} attributes.")
        self.bias_heads = nn.ModuleList(nn.Linear(width, int(size)) for size in sizes)
        self.values = _values_of(_codes("biases", biases))
        self.beta = beta
        self.fusion = fusion

    def forward(
        self, features: Tensor, head: _Head, inputs: Tensor, labels: Tensor, biases: Tensor
    ) -> Tensor:
        labels, biases = labels.flatten().long(), _columns(biases, len(self.encoders))
        _refuse_unseen(_are_among(biases, self.values), labels, biases)
        added = _encoded(self.encoders, inputs)
        with torch.autocast(features.device.type, enabled=False):
            each = zip(self.bias_heads, added.unbind(1), biases.T, strict=True)
            bias_loss = sum(
                F.cross_entropy(read(_like(x, read)), values) for read, x, values in each
            )
            wide = torch.promote_types(head.weight.dtype, torch.float32)
            features, added = features.to(wide), added.to(wide)
            fused = losses.fuse(features, added, losses.attention(features, added, self.fusion))
            logits = losses.two_or_more(head(fused.to(head.weight.dtype))).to(wide)
            return F.cross_entropy(logits, labels) + self.beta * bias_loss


class GSFTLoss(nn.Module):
    """GMBM's second stage: cross-entropy, plus a penalty on gradients along the bias features.

    It keeps a frozen copy of `encoders`, which are the first stage's.
    """

    def __init__(self, encoders: Iterable[nn.Module], weight: float = 0.01) -> None:
        super().__init__()
        self.encoders = copy.deepcopy(nn.ModuleList(encoders)).requires_grad_(False)
        self.weight = weight

    def forward(self, features: Tensor, head: _Head, inputs: Tensor, labels: Tensor) -> Tensor:
        labels, added = labels.flatten().long(), _encoded(self.encoders.eval(), inputs)
        # Squared gradients underflow in half precision.
        with torch.autocast(features.device.type, enabled=False):
            wide = torch.promote_types(head.weight.dtype, torch.float32)
            logits = losses.two_or_more(head(features.to(head.weight.dtype))).to(wide)
            weight = losses.two_or_more(head.weight.T).T.to(wide)
            gradient = losses.feature_gradient(logits, labels, weight)
            penalty = losses.penalties("gradient", features.to(wide), added.to(wide), gradient)
            return F.cross_entropy(logits, labels) + self.weight * penalty.sum()


def _like(inputs: Tensor, module: nn.Module) -> Tensor:
    """In the module's own type, which need not be the model's."""
    weight = next(module.parameters(), inputs)
    return inputs.to(weight.dtype) if inputs.is_floating_point() else inputs


def _encoded(encoders: nn.ModuleList, inputs: Tensor) -> Tensor:
    return torch.stack([encoder(_like(inputs, encoder)) for encoder in encoders], dim=1)
