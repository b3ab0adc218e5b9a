"""Linear heads on frozen vectors. Their loss is convex, so they are solved and need no recipe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.networks.classifier import Classifier, Readout

FOLDS = 3
_COLUMNS_AT_ONCE = 64
_ITERATIONS = 100
_TYPICAL_CURVATURE = 0.05  # of the cross-entropy near its minimum


@dataclass(frozen=True)
class Objective:
    """The weighted mean cross-entropy of logits + `prior`, plus an L2 penalty on the head."""

    l2: float
    prior: Tensor | None = None  # [n, classes]
    weights: Tensor | None = None  # [n]

    def on(self, rows: np.ndarray) -> "Objective":
        return Objective(
            self.l2, *(x if x is None else x[rows] for x in (self.prior, self.weights))
        )


@dataclass(frozen=True)
class Head:
    """A linear head as plain tensors."""

    weight: Tensor  # [classes, d]
    bias: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, self.weight, self.bias)

    def __add__(self, other: "Head") -> "Head":
        return Head(self.weight + other.weight, self.bias + other.bias)


def linear_classifier(network: Network, head: Head) -> Classifier:
    classifier = Classifier(network, len(head.bias), readout=Readout(linear=True))
    classifier.head.load_state_dict(vars(head))
    return classifier


def standardise(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The vectors with unit deviation about zero, then their mean and deviation."""
    mean = vectors.mean(0)
    deviation = vectors.std(0, correction=0)
    # A feature is constant if it varies by rounding alone, at its own size or at the usual one.
    usual = deviation[deviation > 0].median().nan_to_num()
    deviation = deviation.where(deviation > 1e-6 * mean.abs().clamp(min=usual), torch.inf)
    return (vectors - mean).div_(deviation), mean, deviation


def principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Variances and their axes [d, r], largest first."""
    if len(centred) < centred.shape[1]:
        _, singular, axes = torch.linalg.svd(centred, full_matrices=False)
        return singular**2 / len(centred), axes.T
    variances, axes = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
    return variances.flip(0).clamp(min=0).float(), axes.flip(1).float()


def solve_heads(
    vectors: Tensor, labels: np.ndarray, classes: int, objectives: Sequence[Objective]
) -> list[Head]:
    """One head for each objective, on standardised vectors. The heads read the raw ones."""
    scaled, mean, deviation = standardise(vectors)
    variances, axes = principal_axes(scaled)
    scaled = scaled @ axes
    heads = []
    at_once = max(1, _COLUMNS_AT_ONCE // classes)
    progress = Progress("Linear heads", len(objectives))
    for start in range(0, len(objectives), at_once):
        some = objectives[start : start + at_once]
        for weight, bias in zip(*_minimise(scaled, variances, labels, classes, some), strict=True):
            raw = weight @ axes.T / deviation
            heads.append(Head(raw, bias - raw @ mean))
        progress.update(len(some))
    return heads


def held_out_logits(
    vectors: Tensor,
    labels: np.ndarray,
    classes: int,
    objectives: Sequence[Objective],
    seed: int,
    units: np.ndarray | None = None,
) -> Tensor:
    """[objectives, n, classes]: each row's logits from heads that were solved without its fold."""
    folds = stratified_folds(labels, FOLDS, seed, units)
    logits = torch.empty(len(objectives), len(labels), classes)
    for fold in np.unique(folds):
        inside = folds != fold
        parts = [objective.on(inside) for objective in objectives]
        heads = solve_heads(vectors[inside], labels[inside], classes, parts)
        logits[:, ~inside] = torch.stack([head(vectors[~inside]) for head in heads])
    return logits


def class_mean(logits: Tensor, labels: np.ndarray) -> float:
    """The mean of the classes' accuracies, from 0 to 1."""
    sizes = np.bincount(labels)
    right = np.bincount(labels, logits.argmax(1).numpy() == labels)
    return float(np.mean(right[sizes > 0] / sizes[sizes > 0]))


def _minimise(
    rotated: Tensor,
    variances: Tensor,
    labels: np.ndarray,
    classes: int,
    objectives: Sequence[Objective],
) -> tuple[Tensor, Tensor]:
    """Minimise all the objectives at once, so that one pass over the vectors serves each."""
    n, d = rotated.shape
    l2 = torch.tensor([objective.l2 for objective in objectives])[:, None, None]
    priors = torch.stack(
        [torch.zeros(classes, n) if o.prior is None else o.prior.T for o in objectives]
    )
    weights = torch.stack([torch.ones(n) if o.weights is None else o.weights for o in objectives])
    targets = torch.from_numpy(labels).expand(len(objectives), n)
    # In these units every direction has about the same curvature, so few steps are needed.
    units = (_TYPICAL_CURVATURE * variances + l2).rsqrt()
    bias_unit = _TYPICAL_CURVATURE**-0.5
    weight = torch.zeros(len(objectives), classes, d, requires_grad=True)
    bias = torch.zeros(len(objectives), classes, 1, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias],
        max_iter=_ITERATIONS,
        tolerance_grad=2e-4,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        # The classes' weights add up to zero, so the last one's logits need no product.
        free = ((weight - weight.mean(1, keepdim=True))[:, :-1] * units).flatten(0, 1) @ rotated.T
        free = free.view(len(objectives), classes - 1, n)
        logits = torch.cat([free, -free.sum(1, keepdim=True)], dim=1) + bias * bias_unit + priors
        errors = weights * F.cross_entropy(logits, targets, reduction="none")
        total = errors.mean(1).sum() + (l2 / 2 * (weight * units).square()).sum()
        total.backward()
        return total

    optimiser.step(loss)
    return (weight * units).detach(), bias.detach()[..., 0] * bias_unit
