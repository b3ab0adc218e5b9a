"""A column of model-labelled values: how marks correct it, how wrong it is, and what to look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import Level, again, counted, quoted, worded
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.framework import tagging
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.metrics import UNKNOWN, wilson
from gmbm_utils.tools.audit.figures import with_interval
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.marks import COLUMNS, POSITION, Marks
from gmbm_utils.tools.output import web

_SAVED = [*COLUMNS, POSITION]
_PICTURES = 60  # of an attribute, shared among its values
_FEWEST_FOR_A_RATE = 20


@dataclass(frozen=True)
class Column:
    """Every array has one entry a row."""

    name: str
    values: Sequence[str]
    logits: np.ndarray  # [n, values], once the marks have been spread
    marks: np.ndarray  # the codes that a person gave, and UNKNOWN elsewhere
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
        marks: np.ndarray,
        is_learnt: np.ndarray,
        logits: np.ndarray | None = None,
    ) -> "Column":
        """Marks move the `logits` of similar images. With none, they are all that is known."""
        start = np.zeros((len(marks), len(values)), np.float32) if logits is None else logits
        first, rows = start.argmax(1), np.flatnonzero(is_learnt)
        leads = (start[:, -1] - start[:, 0]) / 2
        if (marks[rows] == UNKNOWN).all():
            return cls(name, values, start, marks, first, first, leads)
        head, held_out = tagging.correction(vectors[rows], start[rows], marks[rows])
        moved = start + vectors @ head.weight.numpy().T + head.bias.numpy()
        unseen = moved.argmax(1)
        unseen[rows[marks[rows] != UNKNOWN]] = held_out
        return cls(name, values, moved, marks, first, unseen, leads, head)

    @property
    def is_marked(self) -> np.ndarray:
        return self.marks != UNKNOWN

    @property
    def codes(self) -> np.ndarray:
        return np.where(self.is_marked, self.marks, self.logits.argmax(1))

    @property
    def positions(self) -> np.ndarray:
        """With two values: how far each row lies on the side of its code."""
        return np.abs(np.diff(self.logits)[:, 0] / 2) * (2 * self.codes - 1)

    @property
    def texts(self) -> np.ndarray:
        return np.array(self.values, object)[self.codes]

    def error_rate(self) -> tuple[float, float, float] | None:
        """In percent, with its interval, if the marks are a fair sample of each first value.

        Only corrections are no such sample. Each first value counts by its share of all the rows.
        """
        marks, first = self.marks[self.is_marked], self.first[self.is_marked]
        is_whole = set(first) == set(self.first) and len(marks) >= _FEWEST_FOR_A_RATE
        if not is_whole or (marks != first).all():
            return None
        weights = np.bincount(self.first)[first] / np.bincount(first)[first]
        rate = np.average(self.unseen[self.is_marked] != marks, weights=weights)
        worth = weights.sum() ** 2 / np.square(weights).sum()  # as many rows of equal weight
        worth /= 2  # the folds learn from the same marks, so their errors go together
        low, high = wilson(rate * worth, worth)
        return 100 * float(rate), float(low), float(high)


@worded(Level.FINDING)
def marked(column: Column) -> str:
    moved = ((column.codes != column.first) & ~column.is_marked).sum()
    text = f"Kept your {counted(column.is_marked.sum(), 'mark')} of {quoted(column.name)}, "
    is_new = not np.ptp(column.first)
    text += "and spread them to the rest. " if is_new else f"which moved {moved:,} more. "
    if rate := column.error_rate():
        return text + (
            f"By marks that were held out in turn, {with_interval(*rate)} percent of the other "
            "images are wrong, if you marked pictures as they came."
        )
    return text + "For an error rate, check all the pictures that the page shows for it."


def block(
    column: Column, rows: np.ndarray, data: Data, seed: int = 0, hints: Sequence[str] | None = None
) -> dict[str, Any]:
    """For the page: as many unmarked pictures of each value, drawn at random from `rows`.

    A candidate's sides come with `hints` at what they stand for.
    """
    rows = np.random.default_rng(seed).permutation(rows[~column.is_marked[rows]])
    each, names, paths = max(1, _PICTURES // len(column.values)), data.image_names, data.paths

    def lines(row: int) -> list[str]:
        """Its row of a marks file, for each value."""
        place = f"{column.leads[row]:.2f}" if hints else ""
        marks = (pd.DataFrame([[names[row], column.name, x, place]]) for x in column.values)
        return [to_csv(mark.set_axis(_SAVED, axis=1)).partition("\n")[2] for mark in marks]

    groups = []
    for code, value in enumerate(hints or column.values):
        drawn = rows[column.codes[rows] == code][:each]
        thumbnails = web.thumbnails([paths[row] for row in drawn], data.window)
        pictures = [
            {"name": names[row], "lines": lines(row), **thumbnail}
            for row, thumbnail in zip(drawn, thumbnails, strict=True)
        ]
        groups.append({"value": value, "n": (column.codes == code).sum(), "pictures": pictures})
    return {"name": column.name, "options": hints or column.values, "groups": groups}


def saving(marks: Marks | None) -> dict[str, str]:
    """The start of the file that the page saves, so that no mark is lost, and what to do next."""
    earlier = marks.cells.frame.astype(object) if marks else pd.DataFrame()
    return {
        "earlier": to_csv(earlier.reindex(columns=_SAVED, fill_value="")),
        "step": again(marks="marks.csv", overwrite=True),
    }
