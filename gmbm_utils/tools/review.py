"""A column of model-labelled values: how marks correct it, how wrong it is, and what to look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.core.words import Level, counted, quoted, worded
from gmbm_utils.engine.framework import tagging
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.metrics import UNKNOWN, wilson
from gmbm_utils.tools.audit.figures import with_interval
from gmbm_utils.tools.data.marks import COLUMNS, Marks
from gmbm_utils.tools.output import web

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
        if (marks[rows] == UNKNOWN).all():
            return cls(name, values, start, marks, first, first)
        head, held_out = tagging.correction(vectors[rows], start[rows], marks[rows])
        moved = start + vectors @ head.weight.numpy().T + head.bias.numpy()
        unseen = moved.argmax(1)
        unseen[rows[marks[rows] != UNKNOWN]] = held_out
        return cls(name, values, moved, marks, first, unseen, head)

    @property
    def is_marked(self) -> np.ndarray:
        return self.marks != UNKNOWN

    @property
    def codes(self) -> np.ndarray:
        return np.where(self.is_marked, self.marks, self.logits.argmax(1))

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
    column: Column, rows: np.ndarray, names: Sequence[str], files: Files, seed: int = 0
) -> dict[str, Any]:
    """For the page: as many unmarked pictures of each value, drawn at random from `rows`."""
    rows = np.random.default_rng(seed).permutation(rows[~column.is_marked[rows]])
    each = max(1, _PICTURES // len(column.values))
    groups = []
    for code, value in enumerate(column.values):
        drawn = rows[column.codes[rows] == code][:each]
        thumbnails = web.thumbnails([files.paths[row] for row in drawn], files.window)
        pictures = [
            {"name": names[row], "lines": _lines(names[row], column), **thumbnail}
            for row, thumbnail in zip(drawn, thumbnails, strict=True)
        ]
        groups.append({"value": value, "n": (column.codes == code).sum(), "pictures": pictures})
    return {"name": column.name, "options": column.values, "groups": groups}


def _lines(image: str, column: Column) -> list[str]:
    """The row of a marks file for each value."""
    rows = (pd.DataFrame([[image, column.name, x]], columns=COLUMNS) for x in column.values)
    return [to_csv(row).partition("\n")[2] for row in rows]


def earlier(marks: Marks | None) -> str:
    """The start of the file that the page saves, so that no mark is lost."""
    return to_csv(
        marks.cells.frame[list(COLUMNS)].astype(object) if marks else pd.DataFrame(columns=COLUMNS)
    )
