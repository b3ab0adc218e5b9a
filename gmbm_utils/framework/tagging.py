"""From phrases to a value for each image, by an image-text model that sees only a sample."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from gmbm_utils.core.dataset import Files
from gmbm_utils.framework.heads import FOLDS, Objective, held_out_logits, solve_heads
from gmbm_utils.models.image_text import ImageText

SAMPLE = 1000
NEARLY_ALL = 0.97
_CLEAR = 4.0  # deviations between two groups of scores; one cloud cut in two gives less
_TURNS = 20
_L2 = (0.03, 1e-3, 3e-5)  # noisy tags need the strongest, which leans on whatever goes with them


def sample_of(files: Files, rows: np.ndarray, size: int) -> np.ndarray:
    """Places in `rows`, chosen by content, so that neither their order nor a seed matters."""
    assert files.digests is not None
    return np.sort(np.argsort([files.digests[row] for row in rows], kind="stable")[:size])


def seen_by(model: ImageText, files: Files, rows: np.ndarray) -> np.ndarray:
    return model.images(files.take(rows))


def scores(model: ImageText, vectors: np.ndarray, phrases: Sequence[str]) -> np.ndarray:
    """[n, phrases]: how well each fits."""
    return vectors @ model.captions(phrases).T


def as_logits(scores: np.ndarray) -> np.ndarray:
    """A score has no natural zero, so the lines between values move to where the images part."""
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


def spread(
    vectors: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    count: int,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Logits for all `vectors`, from a linear head on the `values` that are known for `rows`."""
    every = torch.from_numpy(vectors)
    scaled = None if weights is None else torch.from_numpy(weights / weights.mean()).float()
    objectives = [Objective(l2, weights=scaled) for l2 in _L2]
    best = 0
    if len(rows) >= 2 * FOLDS:
        logits = held_out_logits(every[rows], values, count, objectives, seed=0)
        best = int(np.argmin([F.cross_entropy(x, torch.from_numpy(values)) for x in logits]))
    (head,) = solve_heads(every[rows], values, count, [objectives[best]])
    return head(every).numpy()
