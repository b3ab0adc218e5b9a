"""Losses for a training loop of your own, as modules that hold their state.

`labels` [n] and `biases` [n] or [n, k] are whole numbers from 0. Each constructor takes those of
the whole training set, and each call those of a batch.
"""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gmbm_utils import losses, models
from gmbm_utils.digits import value_likelihoods
from gmbm_utils.errors import InputError, check_choice
from gmbm_utils.metrics import group_ids

__all__ = ["ABILLoss", "GSFTLoss", "GroupDROLoss", "LogitAdjustedLoss"]


class ABILLoss(nn.Module):
    """The loss of GMBM's first stage, with its bias encoders. Optimise its parameters too.

        CE(head(h + sum_j alpha_j b_j), y) + beta sum_j CE(bias_head_j(b_j), a_j)

    Parameters
    ----------
    width : int
        The length of your network's features, h.
    biases : array-like of shape (n,) or (n, k)
        The attributes of the whole training set, numbered from 0.
    encoders : iterable of modules, optional
        One for each attribute, from a batch's inputs to (n, width). The default is a small
        network for RGB images.
    beta : float
        The weight of the encoders' own loss.
    fusion : {"softmax", "negative", "scaled", "mean"}
        How the weights alpha are found: see `losses.attention`.

    Attributes
    ----------
    terms : dict of Tensor
        The last batch's `loss`, `main_loss` and `bias_loss`, for your log.
    attention : Tensor of shape (n, k)
        The last batch's weights, alpha.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(8, 3, 28, 28), torch.arange(8) % 2
    >>> biases = torch.arange(8) // 4
    >>> features, head = torch.rand(8, 16), torch.nn.Linear(16, 2)  # your network's
    >>> criterion = ABILLoss(16, biases)
    >>> criterion(features, head, images, labels, biases).backward()
    >>> list(criterion.terms), criterion.attention.shape
    (['loss', 'main_loss', 'bias_loss'], torch.Size([8, 1]))
    """

    def __init__(
        self,
        width: int,
        biases: ArrayLike,
        encoders: Iterable[nn.Module] | None = None,
        beta: float = losses.BETA,
        fusion: losses.Fusion = "softmax",
    ) -> None:
        super().__init__()
        check_choice("fusion", fusion, losses.FUSIONS)
        sizes = _codes("biases", biases).max(0) + 1
        if encoders is None:
            encoders = (_ImageEncoder(width) for _ in sizes)
        self.encoders = nn.ModuleList(encoders)
        if len(self.encoders) != len(sizes):
            raise InputError(f"Give one encoder for each of the {len(sizes)} attributes.")
        self.bias_heads = nn.ModuleList(nn.Linear(width, int(size)) for size in sizes)
        self.values = _values_of(_codes("biases", biases))
        self.beta = beta
        self.fusion = fusion
        self.terms: dict[str, Tensor] = {}
        self.attention: Tensor | None = None

    def forward(
        self, features: Tensor, head: Any, inputs: Tensor, labels: Tensor, biases: Tensor
    ) -> Tensor:
        """Compute a batch's loss, from your network's `features` of `inputs` and its `head`."""
        labels, biases = labels.flatten().long(), _columns(biases, len(self.encoders))
        _refuse_unseen(_are_among(biases, self.values), labels, biases)
        wide = _WideHead(head)
        h, b = features.to(wide.dtype), _encode(self.encoders, inputs).to(wide.dtype)
        weights = losses.attention(h, b, self.fusion)
        fused = losses.fuse(h, b, weights)
        bias_heads = [partial(_in_its_type, each) for each in self.bias_heads]
        terms = losses.abil(fused, wide, labels, b, bias_heads, biases, self.beta)
        self.terms = {name: term.detach() for name, term in terms.items()}
        self.attention = weights.detach()
        return terms["loss"]


class GSFTLoss(nn.Module):
    """The loss of GMBM's second stage: cross-entropy, and a penalty on biased gradients.

        CE(head(h), y) + lambda sum_j (g . l_j)^2

    `losses.penalties` defines g and l_j.

    Parameters
    ----------
    encoders : iterable of modules
        The first stage's. It keeps a frozen copy.
    weight : float
        lambda.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(8, 3, 28, 28), torch.arange(8) % 2
    >>> biases = torch.arange(8) // 4
    >>> features, head = torch.rand(8, 16), torch.nn.Linear(16, 2)  # your network's
    >>> criterion = GSFTLoss(ABILLoss(16, biases).encoders)
    >>> criterion(features, head, images, labels).backward()
    """

    def __init__(self, encoders: Iterable[nn.Module], weight: float = losses.LAMBDA) -> None:
        super().__init__()
        self.encoders = copy.deepcopy(nn.ModuleList(encoders)).requires_grad_(False)
        self.weight = weight

    def forward(self, features: Tensor, head: Any, inputs: Tensor, labels: Tensor) -> Tensor:
        """Compute a batch's loss, from your network's `features` of `inputs` and its `head`."""
        wide: Any = _WideHead(head)
        h, b = features.to(wide.dtype), _encode(self.encoders.eval(), inputs).to(wide.dtype)
        return losses.gsft(h, wide, labels.flatten().long(), b, self.weight)["loss"]


def log_shares_and_likelihoods(
    labels: np.ndarray, biases: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Log P(y) and log P(b_j | y). Their sum over j is logit adjustment's prior."""
    shares = np.bincount(labels, minlength=classes).clip(min=0.5) / len(labels)
    return np.log(shares), np.log(value_likelihoods(labels, biases, classes))


class LogitAdjustedLoss(nn.Module):
    """Cross-entropy with a prior added, so that the logits need not explain the attributes.

        CE(z + log P(y) + sum_j log P(a_j | y), y)

    The attributes are taken as independent within a class. Train with a plain shuffle, and
    predict from the plain logits.

    Parameters
    ----------
    labels : array-like of shape (n,)
        The classes of the whole training set, numbered from 0.
    biases : array-like of shape (n,) or (n, k)
        The attributes of the whole training set, numbered from 0.

    References
    ----------
    Menon et al., ICLR 2021; Hong and Yang, NeurIPS 2021.

    Examples
    --------
    >>> import torch
    >>> labels, biases = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 0, 1])
    >>> criterion = LogitAdjustedLoss(labels, biases)
    >>> criterion(torch.zeros(1, 2), labels[:1], biases[:1])  # -log(2 / 3)
    tensor(0.4055)
    """

    def __init__(self, labels: ArrayLike, biases: ArrayLike) -> None:
        super().__init__()
        classes, values = _training_rows(labels, biases)
        shares, likelihoods = log_shares_and_likelihoods(classes, values, classes.max() + 1)
        self.log_shares = nn.Buffer(torch.from_numpy(shares).float())
        self.log_likelihoods = nn.Buffer(torch.from_numpy(likelihoods).float())
        self.values = _values_of(values)

    def forward(self, logits: Tensor, labels: Tensor, biases: Tensor) -> Tensor:
        """Compute a batch's loss. A single logit stands for the second of two classes."""
        attributes = torch.arange(len(self.log_likelihoods), device=logits.device)
        labels, biases = labels.flatten().long(), _columns(biases, len(attributes))
        is_class = (labels >= 0) & (labels < len(self.log_shares))
        _refuse_unseen(is_class & _are_among(biases, self.values), labels, biases)
        prior = self.log_shares + self.log_likelihoods[attributes, biases].sum(1)
        return losses.adjusted_cross_entropy(losses.two_or_more(logits), prior, labels)


class GroupDROLoss(nn.Module):
    """The groups' mean losses, under weights that move towards the worst group at each call.

        sum_g w_g loss_g, after w = softmax(log w + step * loss)

    A group is one class with one value of each attribute. After `eval()` the weights stay as
    they are.

    Parameters
    ----------
    labels : array-like of shape (n,)
        The classes of the whole training set, numbered from 0.
    biases : array-like of shape (n,) or (n, k)
        The attributes of the whole training set, numbered from 0.
    step : float
        How fast the weights move.

    Attributes
    ----------
    sampling_weights : Tensor of shape (n,)
        Draw the batches by these, so that every group comes equally often.
    weights : Tensor of shape (groups,)
        The present weights, w.

    References
    ----------
    Sagawa et al., ICLR 2020.

    Examples
    --------
    >>> import torch
    >>> labels, biases = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    >>> GroupDROLoss(labels, biases)(torch.zeros(4, 2), labels, biases)
    tensor(0.6931)
    """

    def __init__(
        self, labels: ArrayLike, biases: ArrayLike, step: float = losses.GROUP_DRO_STEP
    ) -> None:
        super().__init__()
        rows = np.column_stack(_training_rows(labels, biases))
        groups = group_ids(rows)
        _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
        self.step = step
        self.checks_groups = True  # which waits for the device at each step
        self.processes: int | None = None  # that share each batch; None: the whole process group
        self.sampling_weights = torch.from_numpy(1 / sizes[groups])
        self.groups = nn.Buffer(torch.from_numpy(rows[first]))
        self.weights: Tensor = nn.Buffer(torch.ones(len(first)).softmax(0))

    def _apply(self, *arguments: Any, **named: Any) -> "GroupDROLoss":
        """Keep the weights wide when the module is cast: half precision loses their small steps."""
        weights = self.weights
        super()._apply(*arguments, **named)
        if self.weights.dtype in (torch.float16, torch.bfloat16):
            self.weights = weights.to(self.weights.device)
        return self

    @losses.in_float32
    def forward(self, logits: Tensor, labels: Tensor, biases: Tensor) -> Tensor:
        """Compute a batch's loss and, in training, move the weights."""
        labels, biases = labels.flatten().long(), _columns(biases, self.groups.shape[1] - 1)
        members = (self.groups[:, None] == torch.column_stack([labels, biases])).all(2)
        if self.checks_groups:
            _refuse_unseen(members.any(0), labels, biases)
        each = F.cross_entropy(losses.two_or_more(logits), labels, reduction="none")
        members = members.to(self.weights.dtype)
        each = each.to(members.dtype)
        if not self.training:
            return self.weights @ (members @ each / members.sum(1).clamp(min=1))
        processes = self.processes or (dist.get_world_size() if dist.is_initialized() else 1)
        shares = members @ each / all_reduce_sum(members.sum(1), processes).clamp(min=1)
        weights = losses.reweight(self.weights, all_reduce_sum(shares, processes), self.step)
        # A batch that overflowed gets its step skipped, and must leave no trace here either.
        self.weights.copy_(weights.where(weights.isfinite().all(), self.weights))
        # DDP averages the processes' gradients, and the shares must add up.
        return processes * weights @ shares


def all_reduce_sum(values: Tensor, processes: int) -> Tensor:
    """The sum over the processes, without a gradient."""
    total = values.detach().clone()
    if processes > 1:
        dist.all_reduce(total)
    return total


# Fitting the losses to a user's modules and arrays


class _ImageEncoder(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(models.convolutions(models.SMALL_ENCODER), nn.Linear(models.WIDTH, width))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 4 or inputs.shape[1] != 3:
            raise InputError(
                "ABILLoss's own encoders read RGB images, but these inputs have the shape "
                f"{tuple(inputs.shape)}. Give it `encoders` that read them. Inside a Method, "
                "pass `encoders=self.new_encoders()`."
            )
        return super().forward(inputs)


class _WideHead:
    """A linear head that answers in float32 at least, with a single logit read as two."""

    def __init__(self, head: Any) -> None:
        self.head = head
        self.dtype = torch.promote_types(head.weight.dtype, torch.float32)
        self.weight = losses.two_or_more(head.weight.T).T.to(self.dtype)

    def __call__(self, features: Tensor) -> Tensor:
        return losses.two_or_more(self.head(features.to(self.head.weight.dtype))).to(self.dtype)


def _in_its_type(module: nn.Module, inputs: Tensor) -> Tensor:
    """Call a module whose type need not be the model's."""
    weight = next(module.parameters(), inputs)
    return module(inputs.to(weight.dtype) if inputs.is_floating_point() else inputs)


def _encode(encoders: nn.ModuleList, inputs: Tensor) -> Tensor:
    return torch.stack([_in_its_type(encoder, inputs) for encoder in encoders], dim=1)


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


def _training_rows(labels: ArrayLike, biases: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    classes, values = _codes("labels", labels), _codes("biases", biases)
    if classes.shape != (len(values), 1):
        raise InputError(
            f"`labels` has the shape {classes.shape}, and `biases` {len(values):,} rows. Give one "
            "label for each."
        )
    return classes[:, 0], values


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
