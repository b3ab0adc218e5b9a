"""What a reader needs to judge a candidate shortcut."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Files, Schema, cross_counts
from gmbm_utils.own_data.auditing import evidence
from gmbm_utils.own_data.discovery import description
from gmbm_utils.own_data.discovery.shortcuts import Candidate
from gmbm_utils.own_data.pages import discovery_words as words
from gmbm_utils.own_data.pages import web

SIDES = ("A", "B")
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
    is_leant_on: bool = False  # whether the conflicting rows do worse than chance explains

    @property
    def shares(self) -> np.ndarray:
        """Of side B, in each class."""
        return self.counts[:, 1] / self.counts.sum(1)

    @property
    def may_be_the_class(self) -> bool:
        return bool(np.maximum(self.shares, 1 - self.shares).min() >= _LIKE_THE_CLASS)

    def sentences(self) -> list[str]:
        agrees, conflicts = self.accuracy.to_dict("records")
        lines: list[str] = [
            words.shares(self.name, self.schema.classes, self.shares),
            words.plain_model(agrees, conflicts, self.is_leant_on),
        ]
        if self.resembles:
            lines.append(words.resembles(self.resembles, self.agreement))
        return lines + ([words.may_be_the_class()] if self.may_be_the_class else [])


def describe(
    name: str,
    candidate: Candidate,
    schema: Schema,
    labels: np.ndarray,
    correct: np.ndarray,
    others: pd.DataFrame,
    units: np.ndarray | None = None,
    among: int = 1,
) -> Shortcut:
    """`among` counts the candidates, which its conclusion allows for."""
    sides = candidate.sides
    counts = cross_counts(labels, sides, (len(schema.classes), 2))
    conflicts = description.conflicting(sides, labels)
    accuracy = pd.DataFrame(
        description.over_classes(
            correct[rows], labels[rows], None if units is None else units[rows]
        )
        for rows in (~conflicts, conflicts)
    )
    needed = evidence.needed(evidence.DIFFERENCES, among)
    is_leant_on = description.evidence_of_loss(correct, conflicts, labels, units, needed) >= needed
    resemblance = description.closest(sides, labels, others)
    return Shortcut(name, candidate, schema, counts, accuracy, *resemblance, is_leant_on)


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
