"""What a reader needs to judge a candidate shortcut."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN, Files, Schema, cross_counts
from gmbm_utils.metrics import conditional_entropy
from gmbm_utils.own_data import categories, pages, uncertainty
from gmbm_utils.own_data.audit_words import with_interval
from gmbm_utils.own_data.shortcuts import Candidate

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
            f"A plain model's held-out accuracy is {agrees} where the side agrees with the class, "
            f"and {conflicts} where it conflicts.",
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
    groups = uncertainty.Groups((sides != usual_side[labels]).astype(np.int64), 2)
    accuracy = uncertainty.share(correct, groups).assign(n=groups.sizes)
    return Shortcut(name, candidate, schema, counts, accuracy, *_closest(sides, labels, others))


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
        before = conditional_entropy(side, label)
        both = label * (value.max() + 1) + value
        # Many small cells explain something by chance: Miller and Madow's estimate of how much.
        chance = (len(np.unique(both)) - len(np.unique(label))) / (2 * len(side) * np.log(2))
        told = (before - conditional_entropy(side, both) - chance) / before if before else 0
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
        found = pages.thumbnails(paths, files.window)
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
