"""A column of model-labelled values: how marks correct it, how wrong it is, and what to look at."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import Level, again, as_note, plural, quote
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.framework import tagging
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.metrics import UNKNOWN, wilson
from gmbm_utils.tools.audit.figures import with_interval
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.marks import CORRECTION, SAMPLE, SAVED, Marks
from gmbm_utils.tools.output import web

_PICTURES = 60  # of an attribute, shared among its values
_FEWEST_FOR_A_RATE = 20


@dataclass(frozen=True)
class Marked:
    """What a person said of one attribute. Every array has one entry a row."""

    codes: np.ndarray  # UNKNOWN where there is no mark
    weights: np.ndarray  # how many images a mark of a confirmed sample stands for; else 0
    is_correction: np.ndarray  # a page's, outside any sample

    @classmethod
    def of(cls, marks: Marks | None, name: str, values: Sequence[str], data: Data) -> "Marked":
        if not marks or not marks.named(name):
            return cls(np.full(len(data), UNKNOWN), np.zeros(len(data)), np.zeros(len(data), bool))
        return cls(
            marks.codes(name, values, data),
            marks.of_kind(SAMPLE).weights(name, data),
            marks.of_kind(CORRECTION).weights(name, data) > 0,
        )

    def take(self, rows: np.ndarray) -> "Marked":
        return Marked(self.codes[rows], self.weights[rows], self.is_correction[rows])


@dataclass(frozen=True)
class Column:
    """An attribute's guessed values and a person's marks. Every array has one entry a row."""

    name: str
    values: Sequence[str]
    logits: np.ndarray  # [n, values], once the marks have been spread
    marks: np.ndarray  # the codes that a person gave, and UNKNOWN elsewhere
    weights: np.ndarray  # as in `Marked`
    first: np.ndarray  # the codes before any mark
    unseen: np.ndarray  # where there is a mark: the code that the other marks lead to
    leads: np.ndarray  # of the last value's logit over the first's, halved, before any mark
    correction: Head | None = None  # what the marks added to the logits

    @classmethod
    def of(
        cls,
        name: str,
        values: Sequence[str],
        vectors: np.ndarray,
        marked: Marked,
        is_learnt: np.ndarray,
        logits: np.ndarray | None = None,
    ) -> "Column":
        """Apply the marks: a confirmed sample moves similar images, and any other one cell.

        A head that learnt from corrections would see the hard cases alone, and spoil good tags.
        With no `logits`, the marks that were written by hand are spread too: they define it.
        """
        marks, weights = marked.codes, marked.weights
        start = np.zeros((len(marks), len(values)), np.float32) if logits is None else logits
        first, rows = start.argmax(1), np.flatnonzero(is_learnt)
        leads = (start[:, -1] - start[:, 0]) / 2
        spreads = ~marked.is_correction if logits is None else weights > 0
        taught = np.where(spreads, marks, UNKNOWN)[rows]
        if (taught == UNKNOWN).all():
            return cls(name, values, start, marks, weights, first, first, leads)
        head, held_out = tagging.correction(vectors[rows], start[rows], taught)
        moved = start + vectors @ head.weight.numpy().T + head.bias.numpy()
        unseen = moved.argmax(1)
        unseen[rows[taught != UNKNOWN]] = held_out
        return cls(name, values, moved, marks, weights, first, unseen, leads, head)

    @property
    def is_marked(self) -> np.ndarray:
        return self.marks != UNKNOWN

    @property
    def codes(self) -> np.ndarray:
        return np.where(self.is_marked, self.marks, self.logits.argmax(1))

    @property
    def positions(self) -> np.ndarray:
        """How far each row lies on the side of its code, if there are two values."""
        return np.abs(np.diff(self.logits)[:, 0] / 2) * (2 * self.codes - 1)

    @property
    def texts(self) -> np.ndarray:
        return np.array(self.values, object)[self.codes]

    def error_rate(self) -> tuple[float, float, float] | None:
        """Estimate the percent of wrong values and its interval, from a confirmed sample."""
        sample = self.weights > 0
        if sample.sum() < _FEWEST_FOR_A_RATE:
            return None
        weights = self.weights[sample]
        rate = np.average((self.unseen != self.marks)[sample], weights=weights)
        worth = weights.sum() ** 2 / np.square(weights).sum()  # as many rows of equal weight
        worth /= 2  # the folds learn from the same marks, so their errors go together
        low, high = wilson(rate * worth, worth)
        return 100 * float(rate), float(low), float(high)


@as_note(Level.FINDING)
def marks_kept(column: Column) -> str:
    moved = ((column.codes != column.first) & ~column.is_marked).sum()
    text = f"Kept your {plural(column.is_marked.sum(), 'mark')} of {quote(column.name)}"
    if not column.correction:
        text += ", and changed no other image. "
    elif np.ptp(column.leads):
        text += f", whose confirmed sample moved {moved:,} more. "
    else:
        text += ", and spread them to the rest. "
    if rate := column.error_rate():
        return text + f"By that sample, {with_interval(*rate)} percent of the others are wrong."
    return text + "The others are unchecked, until you confirm all the pictures on the page."


def block(
    column: Column, rows: np.ndarray, data: Data, seed: int = 0, hints: Sequence[str] | None = None
) -> dict[str, Any]:
    """Draw as many unmarked pictures of each value at random from `rows`, for the page.

    A candidate's sides come with `hints` at what they stand for.
    """
    rows = np.random.default_rng(seed).permutation(rows[~column.is_marked[rows]])
    each, names, paths = max(1, _PICTURES // len(column.values)), data.image_names, data.paths

    def lines(row: int, weight: float) -> list[str]:
        """Write a picture's row of a marks file for each value. The page adds the kind."""
        place = f"{column.leads[row]:.2f}" if hints else ""
        marks = ([names[row], column.name, x, place, f"{weight:.2f}", ""] for x in column.values)
        texts = (to_csv(pd.DataFrame([mark], columns=list(SAVED))) for mark in marks)
        return [text.partition("\n")[2].removesuffix("\n") for text in texts]

    groups = []
    for code, value in enumerate(hints or column.values):
        pool = rows[column.codes[rows] == code]
        drawn = pool[:each]
        thumbnails = web.thumbnails([paths[row] for row in drawn], data.window)
        pictures = [
            {"name": names[row], "lines": lines(row, len(pool) / len(drawn)), **thumbnail}
            for row, thumbnail in zip(drawn, thumbnails, strict=True)
        ]
        groups.append({"value": value, "n": (column.codes == code).sum(), "pictures": pictures})
    return {"name": column.name, "options": hints or _differing(column.values), "groups": groups}


def _differing(phrases: Sequence[str]) -> list[str]:
    """Drop the words that all start with, since a menu under a picture shows only a few."""
    words = [phrase.split() for phrase in phrases]
    shared = min(len(os.path.commonprefix(words)), min(map(len, words)) - 1)
    return [f"… {' '.join(each[shared:])}" for each in words] if shared else list(phrases)


def saving(marks: Marks | None) -> dict[str, str]:
    """The start of the file that the page saves, so that no mark is lost, and what to do next."""
    earlier = marks.cells.frame.astype(object) if marks else pd.DataFrame()
    return {
        "earlier": to_csv(earlier.reindex(columns=SAVED, fill_value="")),
        "step": again(marks="marks.csv", overwrite=True),
    }
