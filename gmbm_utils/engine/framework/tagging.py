"""A value for each image: from phrases, spread from a sample, and corrected by marks."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.framework.heads import FOLDS, Head, Objective, held_out_logits, solve_heads
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.metrics import UNKNOWN

SAMPLE = 1000
NEARLY_ALL = 0.97
_CLEAR = 4.0  # deviations between two groups of scores; one cloud cut in two gives less
_TURNS = 20
_LEAST_FIT = 0.04  # of cosine. On photographs of sports, absent things had 0.03 or less
_USUAL_SPREAD = 1.0  # of logits. Surer ones are softened, or no mark could move them
_FREEDOM = 8.0  # the variance that a correction's logits are expected to have
_INERTIA = 10
_MARK_FOLDS = 10
_L2 = (0.03, 1e-3, 3e-5)  # noisy tags need the strongest, which leans on whatever goes with them


def sample_of(files: Files, rows: np.ndarray, size: int) -> np.ndarray:
    """Sample places in `rows` by content, so that neither their order nor a seed matters."""
    assert files.digests is not None
    return np.sort(np.argsort([files.digests[row] for row in rows], kind="stable")[:size])


def seen_by(model: ImageText, files: Files, rows: np.ndarray) -> np.ndarray:
    return model.images(files.take(rows))


def scores(model: ImageText, vectors: np.ndarray, phrases: Sequence[str]) -> np.ndarray:
    """Score how well each phrase fits each image: [n, phrases]."""
    return vectors @ model.captions(phrases).T


def unfitting(model: ImageText, vectors: np.ndarray, phrases: Sequence[str]) -> list[str]:
    """List the phrases that fit their best images hardly better than empty words would."""
    blank = np.median(vectors @ model.phrases(["a photo"]).T)
    best = np.quantile(scores(model, vectors, phrases), 0.99, axis=0)
    return [
        phrase for phrase, score in zip(phrases, best, strict=True) if score < blank + _LEAST_FIT
    ]


def as_logits(scores: np.ndarray) -> np.ndarray:
    """Turn the phrases' scores into logits, by k-means from each image's best phrase.

    A score has no natural zero, so the lines between values move to where the images part.
    """
    points = scores - scores.mean(1, keepdims=True)
    first = values = points.argmax(1)
    for _ in range(_TURNS):
        taken = np.unique(values)
        centres = np.stack([points[values == value].mean(0) for value in taken])
        distances = np.square(points[:, None] - centres).sum(2)
        values = taken[distances.argmin(1)]
    variance = max(distances.min(1).mean() / (scores.shape[1] - 1), 1e-12)
    is_clear = np.square(centres - centres[0]).sum(1).max() >= _CLEAR**2 * variance
    if np.bincount(first).max() >= NEARLY_ALL * len(first) and not is_clear:
        return points / max(points.std(0).mean(), 1e-6)  # one cloud must not be cut in two
    logits = np.full_like(points, -np.inf)
    logits[:, taken] = -distances / (2 * variance)
    return logits.clip(min=logits.max(1, keepdims=True) - 30)


def spread(vectors: np.ndarray, rows: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Logits for all `vectors`, from a linear head on the `values` that are known for `rows`."""
    every, objectives, best = torch.from_numpy(vectors), list(map(Objective, _L2)), 0
    if len(rows) >= 2 * FOLDS:
        logits = held_out_logits(every[rows], values, count, objectives, seed=0)
        best = int(np.argmin([F.cross_entropy(x, torch.from_numpy(values)) for x in logits]))
    (head,) = solve_heads(every[rows], values, count, [objectives[best]])
    return head(every).numpy()


def correction(
    vectors: np.ndarray, logits: np.ndarray, marks: np.ndarray
) -> tuple[Head, np.ndarray]:
    """A head to add to `logits`, so that images move as the marked ones like them would have to.

    Then, for each mark, the value that it gets from a head that saw only the others.
    """
    is_marked, count = marks != UNKNOWN, logits.shape[1]
    scale = max(1.0, float((logits - logits.mean(1, keepdims=True)).std()) / _USUAL_SPREAD)
    prior = torch.from_numpy(logits / scale).float()
    values = np.where(is_marked, marks, logits.argmax(1))
    # Together, the unmarked rows hold the line between the values as a few marks would.
    inertia = _INERTIA / len(marks) if np.ptp(logits) else 0.0
    weights = np.full(len(marks), inertia)
    sizes = np.bincount(marks[is_marked])  # a rare value must not be outvoted
    weights[is_marked] = sizes[sizes > 0].mean() / sizes[marks[is_marked]]
    folds = np.full(len(marks), -1)
    folds[is_marked] = stratified_folds(marks[is_marked], _MARK_FOLDS, 0)
    l2 = vectors.shape[1] / _FREEDOM / float(weights.sum())
    weights /= weights.mean()
    objectives = [
        Objective(l2, prior, torch.from_numpy(weights * (folds != fold)).float())
        for fold in range(_MARK_FOLDS + 1)  # the last leaves nothing out
    ]
    every = torch.from_numpy(vectors)
    heads = solve_heads(every, values, count, objectives)
    if not inertia:  # a rare value's few marks are learnt by heart, which sets its line too far out
        heads = [Head(head.weight, head.bias - head(every).mean(0) / 2) for head in heads]
    *partial, whole = heads
    marked = every[is_marked]
    unseen = torch.stack([prior[is_marked] + head(marked) for head in partial]).argmax(2).numpy()
    head = Head(scale * whole.weight, scale * whole.bias)
    return head, unseen[folds[is_marked], np.arange(len(marked))]
