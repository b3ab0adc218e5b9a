"""What a reader needs to judge a candidate shortcut."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN, Files, Schema, cross_counts
from gmbm_utils.metrics import conditional_entropy, mean_with_interval
from gmbm_utils.own_data.auditing import uncertainty
from gmbm_utils.own_data.discovery.shortcuts import Candidate
from gmbm_utils.own_data.inputs import categories
from gmbm_utils.own_data.pages import web
from gmbm_utils.own_data.pages.audit_words import with_interval

SIDES = ("A", "B")
_LEAST_RESEMBLANCE = 0.15  # of a candidate's entropy, within the classes
_MOST_VALUES = 50
_LIKE_THE_CLASS = 0.85
_CLASSES_SHOWN = 4
_PICTURES = 6


@dataclass(frozen=True)
class Shortcut:
    name: str
    candidate: Candidate
    schema: Schema
    counts: np.ndarray  # [classes, sides]
    accuracy: pd.DataFrame  # held out: where it agrees with the class, then where it conflicts
    resembles: str | None  # one of the table's other columns
    agreement: float  # with that column, in percent

    @property
    def shares(self) -> np.ndarray:
        """Of side B, in each class."""
        return self.counts[:, 1] / self.counts.sum(1)

    @property
    def may_be_the_class(self) -> bool:
        return bool(np.maximum(self.shares, 1 - self.shares).min() >= _LIKE_THE_CLASS)

    def sentences(self) -> list[str]:
        classes, shares = self.schema.classes, self.shares
        agrees, conflicts = (
            f"{with_interval(row['value'], row['low'], row['high'])} (n = {row['n']:,})"
            for row in self.accuracy.to_dict("records")
        )
        lines = [
            f"{self.name}: side B holds {shares.max():.0%} of '{classes[shares.argmax()]}' and "
            f"{shares.min():.0%} of '{classes[shares.argmin()]}'.",
            f"A plain model's held-out accuracy, as a mean over the classes, is {agrees} where the "
            f"side agrees with the class, and {conflicts} where it conflicts.",
        ]
        if self.resembles:
            lines.append(
                f"It resembles your column '{self.resembles}', which gives the side of "
                f"{self.agreement:.0f}% of the images."
            )
        if self.may_be_the_class:
            lines.append(
                "It follows the class closely, so it is either a strong shortcut or the class "
                "itself. Adjusting for the class itself makes the model worse."
            )
        return lines


def describe(
    name: str,
    candidate: Candidate,
    schema: Schema,
    labels: np.ndarray,
    correct: np.ndarray,
    others: pd.DataFrame,
) -> Shortcut:
    sides = candidate.sides
    counts = cross_counts(labels, sides, (len(schema.classes), 2))
    shares = counts[:, 1] / counts.sum(1)
    usual_side = shares > shares.mean()
    conflicts = sides != usual_side[labels]
    accuracy = pd.DataFrame([_over_classes(correct[r], labels[r]) for r in (~conflicts, conflicts)])
    return Shortcut(name, candidate, schema, counts, accuracy, *_closest(sides, labels, others))


def _over_classes(correct: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The mean of the classes' accuracies, so that a large class cannot hide a small one."""
    groups = uncertainty.Groups(labels, labels.max(initial=0) + 1)
    cells = uncertainty.share(correct, groups).dropna().rename(columns={"value": "accuracy"})
    value, low, high = mean_with_interval(cells)
    return {"value": value, "low": low, "high": high, "n": len(labels)}


def _codes(column: pd.Series) -> np.ndarray | None:
    """A column's categories, with numbers in tenths. None for one that names each row."""
    if categories.looks_continuous(column):
        numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce")
        return pd.qcut(numbers, 10, labels=False, duplicates="drop").fillna(UNKNOWN).to_numpy(int)
    if column.nunique() > _MOST_VALUES:
        return None
    return categories.encode("", [column], []).codes[0]


def _closest(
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


def gallery(
    shortcut: Shortcut, labels: np.ndarray, files: Files, seed: int
) -> list[dict[str, Any]]:
    """For the classes at either extreme, images drawn at random from each side's clearer half."""
    rng = np.random.default_rng(seed)
    order = np.argsort(-shortcut.shares, kind="stable")
    if len(order) > _CLASSES_SHOWN:
        order = np.r_[order[: _CLASSES_SHOWN // 2], order[-_CLASSES_SHOWN // 2 :]]
    position, sides = shortcut.candidate.position, shortcut.candidate.sides

    def pictures(label: int, side: int) -> list[dict[str, str]]:
        rows = np.flatnonzero((labels == label) & (sides == side))
        clearer = rows[np.argsort(-np.abs(position[rows]))][: max(_PICTURES, len(rows) // 2)]
        paths = [files.paths[row] for row in rng.permutation(clearer)[:_PICTURES]]
        found = web.thumbnails(paths, files.window)
        return [{"name": path.name, **each} for path, each in zip(paths, found, strict=True)]

    return [
        {
            "label": shortcut.schema.classes[label],
            "sides": [
                {"n": shortcut.counts[label, side], "pictures": pictures(label, side)}
                for side in range(2)
            ],
        }
        for label in order
    ]
