"""Rows of text: a file's, before its header is known, and the cells that every source gives."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import quote
from gmbm_utils.errors import InputError

MOST_BYTES = 1 << 30
MOST_ROWS = 10_000_000
MOST_COLUMNS = 20_000
MOST_CELL_LENGTH = 1_000_000
HEADER_WITHIN = 100  # rows
HEAD = 2 * HEADER_WITHIN


@dataclass(frozen=True)
class Sheet:
    head: Callable[[], list[list[str]]]  # its first rows
    # From the header's place in `head`, the header's width and some columns' places, to the text
    # of those columns below the header.
    body: Callable[[int, int, list[int]], pd.DataFrame]
    notes: Sequence[str] = ()
    stated: Mapping[str, Sequence[str]] = field(default_factory=dict)
    holds_pictures: bool = False


class Malformed(InputError):
    """A fault of one reading, which another delimiter may not have."""


def check_limit(name: object, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{name} is over the limit of {limit:,} {things}. Keep what you need.")


@dataclass(frozen=True)
class Cells:
    """A user's table as text, with what was said of it so far.

    The frame's columns are categorical, and its index is the row's number as users count.
    """

    name: str
    frame: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    home: Path = Path()  # where relative paths start
    holds_pictures: bool = False  # its images came as pixels, so their files have no names
    stated: Mapping[str, Sequence[str]] = field(default_factory=dict)  # names of numbered values
    folders: Sequence[str] = ()  # the columns that are levels of a tree of folders

    def take(self, rows: np.ndarray) -> "Cells":
        is_all = rows.dtype == bool and rows.all()
        return self if is_all else replace(self, frame=self.frame.iloc[rows])

    def renamed(self, column: str, texts: Mapping[str, str]) -> "Cells":
        values = self.frame[column].array
        if not values.categories.isin(texts).any():
            return self
        changed = from_codes(values.codes, [texts.get(text, text) for text in values.categories])
        return replace(self, frame=self.frame.assign(**{column: changed}))

    def parsed(self, column: str, parse: Callable[[str], Any], remedy: str) -> np.ndarray:
        """The column through `parse`. The first cell for which that gives None is an error."""
        texts = self.frame[column].array
        values = np.array([parse(text) for text in texts.categories], float)[texts.codes]
        if np.isnan(values).any():
            row = np.isnan(values).argmax()
            raise InputError(
                f"{self.name}: {quote(column)} in row {self.frame.index[row]} is "
                f"{quote(texts[row])}. {remedy}"
            )
        return values


def from_codes(codes: np.ndarray, texts: Sequence[str]) -> pd.Categorical:
    """Make a categorical column from codes and their texts. Equal texts become one."""
    merged, distinct = pd.factorize(np.array(texts, object))
    codes = codes if len(distinct) == len(texts) else merged[codes]
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object), validate=False)


def as_text(values: Iterable[Any]) -> pd.Categorical:
    """Make a categorical column of text from any values, with a blank for a missing one."""
    column = values if isinstance(values, pd.Series) else pd.Series(list(values), dtype=object)
    if column.dtype == object:  # which may hold lists, or 1 beside True
        column = column.map(str).where(column.notna())
    codes, distinct = pd.factorize(column)
    return from_codes(np.where(codes < 0, len(distinct), codes), [*map(str, distinct), ""])


def counts(column: pd.Series) -> dict[str, int]:
    """Count the rows of each text that occurs."""
    texts = column.array.categories
    rows = np.bincount(column.array.codes, minlength=len(texts))
    return dict(zip(texts[rows > 0], rows[rows > 0].tolist(), strict=True))


def tidy(text: str) -> str:
    """Remove stray and invisible spaces, and store accents in one way."""
    return " ".join(
        unicodedata.normalize("NFC", text).translate({0x200B: None, 0xFEFF: None}).split()
    )


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()
