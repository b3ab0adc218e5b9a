"""Text with a delimiter, through pandas' parser."""

import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.errors import InputError
from gmbm_utils.tools.data.cells import HEAD, MOST_COLUMNS, Malformed, from_codes

DELIMITERS = ",;\t|"
_SPARE = 3  # columns past the header's, which must be empty


@dataclass(frozen=True)
class Delimited:
    """A CSV-like text under one delimiter. Every line of `content` ends in a bare line feed."""

    path: Path
    content: bytes
    delimiter: str

    @cached_property
    def _first_rows(self) -> pd.DataFrame:
        widest = max(line.count(self.delimiter) for line in self._lines(HEAD))
        width = min(widest, MOST_COLUMNS) + _SPARE
        return self._parse(dict.fromkeys(range(width), object), HEAD)

    def head(self) -> list[list[str]]:
        """Parse the first rows, each at its own length."""
        rows = self._first_rows.to_numpy().tolist()
        numbers = self._line_numbers(self._first_rows)
        lines = self._lines(numbers[-1])
        for row, number in zip(rows, numbers[1:], strict=True):
            while len(row) > 1 and not row[-1]:  # the parser gives all rows one length
                row.pop()
            last = lines[number - 2]
            row += [""] * last[len(last.rstrip(f'{self.delimiter}" \n')) :].count(self.delimiter)
        return rows

    def body(self, header: int, width: int, places: list[int]) -> pd.DataFrame:
        """Parse the columns at `places`, below the header. A row that is too long is refused."""
        spare = list(range(width, width + _SPARE))
        seen = self._first_rows.reindex(columns=[*places, *spare])
        # Categories are read fastest, unless nearly every row has its own.
        kinds = {i: "category" if 2 * x.nunique() < HEAD else object for i, x in seen.items()}
        frame = self._parse(kinds)
        numbers = np.arange(1, len(frame) + 2)
        if len(frame) != self.content.count(b"\n"):
            numbers = self._line_numbers(self._parse(dict.fromkeys(range(width), object)))
            self._refuse_swallowed_rows(numbers[header + 1 :], width)
        texts = {}
        for place, column in frame.items():
            if kinds[place] is object:
                texts[place] = from_codes(*pd.factorize(column.to_numpy()))
            else:
                texts[place] = from_codes(column.array.codes, column.array.categories.tolist())
        frame = pd.DataFrame(texts, numbers[:-1])[header + 1 :]
        if (is_long := (frame[spare] != "").any(axis=1)).any():
            row = is_long.idxmax()
            cells = width + np.flatnonzero(frame.loc[row, spare] != "")[-1] + 1
            raise InputError(
                f"{self.path}: row {row} has {cells} cells or more, but the header has {width}. "
                "Put quotation marks around values that contain the delimiter."
            )
        return frame[places]

    def _parse(self, kinds: dict[int, Any], rows: int | None = None) -> pd.DataFrame:
        """The columns at the places of `kinds`. Titles of our own let the rows differ in length."""
        titles = self.delimiter.join(map(str, range(max(kinds) + 1)))
        try:
            return pd.read_csv(
                io.BytesIO(f"{titles}\n".encode() + self.content),
                sep=self.delimiter,
                usecols=list(kinds),
                dtype={str(place): kind for place, kind in kinds.items()},
                nrows=rows,
                index_col=False,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            ).rename(columns=int)
        except pd.errors.ParserError as error:
            row = re.search(r"EOF inside string starting at row (\d+)", str(error))
            fault = f"a quotation mark in row {row[1]} is never closed" if row else error
            raise Malformed(f"{self.path}: {fault}. Close it or remove it.") from None

    def _lines(self, most: int | None = None) -> list[str]:
        return [line.decode() for line in itertools.islice(io.BytesIO(self.content), most)]

    @staticmethod
    def _line_numbers(frame: pd.DataFrame) -> np.ndarray:
        """The line on which each row starts, and then the line after the last."""
        rows: Iterable[list[str]] = frame.to_numpy().tolist()
        return np.cumsum([1, *(1 + "".join(row).count("\n") for row in rows)])

    def _refuse_swallowed_rows(self, numbers: np.ndarray, width: int) -> None:
        lines = self._lines()
        for first, after in itertools.pairwise(numbers.tolist()):
            spanned = [line for line in lines[first - 1 : after - 1] if line.strip()]
            like_rows = sum(line.count(self.delimiter) == width - 1 for line in spanned)
            if width > 1 and len(spanned) > 1 and 2 * like_rows > len(spanned):
                raise InputError(
                    f"{self.path}: a quotation mark in row {first} makes one cell of "
                    f"{len(spanned):,} lines that look like rows. If they are rows, remove it. If "
                    "they are one cell, save the table as .xlsx or JSON Lines."
                )
