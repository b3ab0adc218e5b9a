"""What is known of a candidate: how a model fares on either side, and what it resembles."""

import numpy as np
import pandas as pd
import torch

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.framework.heads import Objective, held_out_logits
from gmbm_utils.engine.framework.priors import joint_posterior
from gmbm_utils.metrics import UNKNOWN, conditional_entropy, cross_counts, mean_with_interval
from gmbm_utils.tools.audit import significance, uncertainty
from gmbm_utils.tools.data import categories
from gmbm_utils.tools.data.attributes import looks_continuous

_LEAST_RESEMBLANCE = 0.15  # of a candidate's entropy, within the classes
_MOST_VALUES = 50
_L2 = 0.03


def conflicting(
    sides: np.ndarray, labels: np.ndarray, guesses: np.ndarray | None = None
) -> np.ndarray:
    """The rows on the side that is the less usual for their class, or for guesses of it."""
    classes = labels if guesses is None else guesses
    sizes = np.bincount(classes, minlength=labels.max() + 1)
    shares = np.bincount(classes, sides, len(sizes)) / sizes.clip(min=1)
    return sides != (shares > shares[sizes > 0].mean())[labels]


def z_of_loss(
    correct: np.ndarray,
    conflicts: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray | None,
    critical: float,
) -> float:
    """Test whether the conflicting rows have too many errors, as an audit would: a z-score."""
    if conflicts.all() or not conflicts.any():
        return 0.0
    counts = (np.bincount(labels, x).astype(int) for x in (conflicts, ~correct, None))
    found = significance.stratified_fisher_z((~correct & conflicts).sum(), *counts)
    if units is None or len(np.unique(units)) == len(units):
        return found
    return min(found, significance.clustered_fisher_z(~correct, conflicts, labels, units, critical))


def over_classes(
    correct: np.ndarray, labels: np.ndarray, units: np.ndarray | None
) -> dict[str, float]:
    """The mean of the classes' accuracies, so that a large class cannot hide a small one."""
    groups = uncertainty.Groups(labels, labels.max(initial=0) + 1, units)
    cells = uncertainty.share(correct, groups).dropna().rename(columns={"value": "accuracy"})
    value, low, high = mean_with_interval(cells)
    return {"value": value, "low": low, "high": high, "n": len(labels)}


def class_left(vectors: np.ndarray, rows: Split, is_deep: np.ndarray, seed: int) -> float:
    """From 0 for chance to 1: how well the class is still told, held out, once a split is no help.

    Without a shortcut the class is still there. Without the class, nothing is.
    """
    classes = int(rows.labels.max()) + 1
    prior = torch.from_numpy(np.log(joint_posterior(rows, classes))).float()
    task = torch.from_numpy(vectors), rows.labels, classes, [Objective(_L2, prior)]
    is_right = held_out_logits(*task, seed, rows.units)[0].argmax(1).numpy() == rows.labels
    conflicts = conflicting(rows.biases[:, 0], rows.labels)
    plain = is_right[conflicts & is_deep]
    accuracy = (plain.sum() / max(len(plain), 1) + is_right[~conflicts].mean()) / 2
    return float((accuracy - 1 / classes) / (1 - 1 / classes))


def _codes(column: pd.Series) -> np.ndarray | None:
    """A column's categories, with numbers in tenths. None for one that names each row."""
    if looks_continuous(column):
        numbers = pd.to_numeric(column.astype(object).str.replace(",", "."), errors="coerce")
        return pd.qcut(numbers, 10, labels=False, duplicates="drop").fillna(UNKNOWN).to_numpy(int)
    if column.nunique() > _MOST_VALUES:
        return None
    return categories.encode("", [column], []).codes[0]


def closest(
    sides: np.ndarray, labels: np.ndarray, others: pd.DataFrame
) -> tuple[str | None, float]:
    """The column that tells most of the side, given the class, and how often it is right."""
    best: tuple[float, str | None, float] = (_LEAST_RESEMBLANCE, None, np.nan)
    for name, column in others.items():
        if (codes := _codes(column)) is None or (known := codes != UNKNOWN).sum() < 20:
            continue
        side, label, value = sides[known], labels[known], codes[known]
        both = label * (value.max() + 1) + value
        # Many small cells explain something by chance, which shuffling within the classes shows.
        shuffled = np.empty_like(side)
        noise = np.random.default_rng(0).random(len(side))
        shuffled[np.lexsort([noise, label])] = side[np.argsort(label, kind="stable")]
        before = conditional_entropy(shuffled, both)
        told = 1 - conditional_entropy(side, both) / before if before else 0
        if told > best[0]:
            counts = cross_counts(value, side, (value.max() + 1, 2))
            best = told, str(name), 100 * counts.max(1).sum() / counts.sum()
    return best[1:]
