"""Marks: the values of attributes that a person gave for some pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import note, plural, quote, some
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data import image_paths
from gmbm_utils.tools.data.categories import encode, number, value_key
from gmbm_utils.tools.data.cells import Cells, fold, tidy
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.tables import read_table

COLUMNS = ("image", "attribute", "value")
POSITION = "position"  # of the image along its candidate, where a page wrote the mark
WEIGHT = "weight"  # how many images a picture of a sample stands for
KIND = "kind"  # blank, or one of:
SAMPLE, CORRECTION = "sample", "correction"
SAVED = (*COLUMNS, POSITION, WEIGHT, KIND)


@dataclass(frozen=True)
class Marks:
    cells: Cells

    @classmethod
    def read(cls, source: str | Path | pd.DataFrame) -> "Marks":
        cells = read_table(source, COLUMNS, lambda title, cells: title in SAVED)
        for column in COLUMNS:
            cells.parsed(column, lambda text: 0 if text else None, "Fill it in, or delete the row.")
        if KIND in cells.frame:
            remedy = f"Write {SAMPLE} or {CORRECTION}, or leave it blank."
            cells = cells.renamed(KIND, {x: fold(x) for x in cells.frame[KIND].array.categories})
            cells.parsed(KIND, {SAMPLE: 0, CORRECTION: 0, "": 0}.get, remedy)
        spellings: dict[str, str] = {}
        names = cells.frame["attribute"].array.categories
        same = {name: spellings.setdefault(fold(name), tidy(name)) for name in names}
        return cls(cells.renamed("attribute", same))

    @property
    def attributes(self) -> list[str]:
        return list(dict.fromkeys(self.cells.frame["attribute"]))

    def named(self, attribute: str) -> str | None:
        """Find the marks' own spelling of an attribute, if they have it."""
        return next((name for name in self.attributes if fold(name) == fold(attribute)), None)

    def _of(self, attribute: str) -> Cells:
        return self.cells.take((self.cells.frame["attribute"] == self.named(attribute)).to_numpy())

    def values(self, attribute: str) -> tuple[str, ...]:
        """List the values of an attribute that only the marks define."""
        names = encode(attribute, [self._of(attribute).frame["value"]], []).names
        if len(names) < 2:
            raise InputError(
                f"{self.cells.name} gives {quote(attribute)} the one value {quote(names[0])}. "
                "Mark some pictures that have another."
            )
        return names

    def codes(self, attribute: str, values: Sequence[str], data: Data) -> np.ndarray:
        """For each row of `data`, its mark's place in `values`, or UNKNOWN."""
        codes, cells = np.full(len(data), UNKNOWN), self._of(attribute)
        if cells.frame.empty:
            return codes
        places = {value_key(value): code for code, value in enumerate(values)}
        remedy = f"For {quote(attribute)}, write one of {some(map(quote, values), 10)}."
        marked = cells.parsed("value", lambda text: places.get(value_key(text)), remedy)
        found = _rows_of(cells, data)
        for line, rows, code in zip(cells.frame.index, found, marked, strict=True):
            if not np.isin(codes[rows], (UNKNOWN, code)).all():
                raise InputError(
                    f"{cells.name}: row {line} gives a picture a second value of "
                    f"{quote(attribute)}. Keep one."
                )
            codes[rows] = code
        if lost := [n for n, rows in zip(cells.frame.index, found, strict=True) if not rows]:
            if len(lost) == len(found):
                raise InputError(
                    f"{cells.name}: no picture that is marked for {quote(attribute)} is in "
                    f"{data.cells.name}. Name them as it does, such as {data.image_names[0]}."
                )
            text = (
                f"Left out {plural(len(lost), 'mark')} of pictures that are not among these rows: "
                f"rows {some(lost)} of {cells.name}."
            )
            data.notes.append(note("marks_left_out", text, attribute=attribute, rows=lost))
        return codes

    def of_kind(self, *kinds: str) -> "Marks":
        """Keep the marks of a SAMPLE, the CORRECTIONs, or with "" those written by hand."""
        kind = self.cells.frame.get(KIND, pd.Series("", self.cells.frame.index))
        return Marks(self.cells.take(kind.isin(kinds).to_numpy()))

    def positions(self, attribute: str, data: Data) -> np.ndarray:
        """For each row of `data`, where its mark says that it lay, or NaN."""
        return self._numbers(POSITION, attribute, data, None)

    def weights(self, attribute: str, data: Data) -> np.ndarray:
        """For each row of `data`, how many images its mark stands for, or 0 if it is no sample."""
        return np.nan_to_num(self._numbers(WEIGHT, attribute, data, 1)).clip(min=0)

    def _numbers(self, column: str, attribute: str, data: Data, blank: int | None) -> np.ndarray:
        cells, numbers = self._of(attribute), np.full(len(data), np.nan)
        texts = cells.frame.get(column, [""] * len(cells.frame))
        for rows, text in zip(_rows_of(cells, data), texts, strict=True):
            numbers[rows] = blank if (value := number(text)) is None else value
        return numbers


def with_marks(data: Data, marks: Marks) -> Data:
    """Put a person's marks in place of their attributes' cells.

    An attribute that the table lacks is defined by its marks, and is unknown on the other rows.
    """
    schema, columns = data.schema, list(data.biases.T)
    for name, values, column in zip(schema.attributes, schema.values, columns, strict=True):
        codes = marks.codes(name, values, data)
        columns[schema.attributes.index(name)] = np.where(codes == UNKNOWN, column, codes)
    others = [x for x in marks.attributes if fold(x) not in map(fold, schema.attributes)]
    if taken := [name for name in others if fold(name) == fold(schema.target)]:
        raise InputError(f"{marks.cells.name} marks {quote(taken[0])}, which is the class.")
    new = [name for name in others if fold(name) not in map(fold, data.cells.frame)]
    for name in [name for name in others if name not in new]:
        text = (
            f"The marks also correct the column {quote(name)}, which is not adjusted for. If it "
            f"should be, add {option('bias', [name])}."
        )
        data.notes.append(note("marks_not_adjusted_for", text, attribute=name))
    # The other rows are predicted from these, and corrections alone are all hard cases.
    defining = marks.of_kind(SAMPLE, "")
    for name in filter(marks.of_kind(CORRECTION).named, new):
        text = f"{marks.cells.name} corrects {quote(name)}, which {data.cells.name} lacks."
        if not defining.named(name):
            raise InputError(f"{text} Use the table that the page was made with.")
        data.notes.append(note("corrections_left_out", f"{text} Only its other marks count."))
    more = tuple(map(defining.values, new))
    columns += [defining.codes(name, values, data) for name, values in zip(new, more, strict=True)]
    schema = replace(schema, attributes=(*schema.attributes, *new), values=schema.values + more)
    biases = np.array(columns, np.int64).reshape(-1, len(data)).T
    return replace(data, schema=schema, biases=biases)


def _rows_of(marks: Cells, data: Data) -> list[list[int]]:
    """Find each mark's rows, by the picture's name or by the end of its path."""
    named = pd.Series(range(len(data))).groupby(np.array(data.image_names)).agg(list).to_dict()
    by_file = pd.Series(range(len(data))).groupby(np.array(data.paths, object)).agg(list).to_dict()
    endings = image_paths.by_endings(by_file)
    found = []
    for line, text in marks.frame["image"].items():
        files = endings.get(image_paths.path_key(text), set())
        if text not in named and len(files) > 1:
            raise InputError(
                f"{marks.name}: {quote(text)} in row {line} could be "
                f"{some(map(str, sorted(files)), 2)}. Give its folder too."
            )
        found.append(named.get(text) or [row for file in files for row in by_file[file]])
    return found
