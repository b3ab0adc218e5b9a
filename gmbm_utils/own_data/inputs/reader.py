"""The one reader of users' tables: it finds the header and the columns. Cells stay text."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.table import from_spreadsheet
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.own_data.inputs import held_images, said, table_files
from gmbm_utils.own_data.inputs.table_files import Malformed, Reading, Rows

_HEADER_WITHIN = 100  # rows
_FOUND = re.compile(r"shortcut_\d")  # the columns of `discover`
MODELS_TAG = "_model_labelled"  # after a column's name, it names what `tag` itself put there

Source: TypeAlias = str | Path | pd.DataFrame


class NoSuchColumn(InputError):
    pass


@dataclass(frozen=True)
class UserTable:
    """The columns that were asked for, under the names they were asked by. The index is the row."""

    name: str
    frame: pd.DataFrame
    notes: list[str]
    dropped: dict[str, int] = field(default_factory=dict)  # rows, by the column that was blank

    def parsed(self, column: str, parse: Callable[[str], object], remedy: str) -> pd.Series:
        """The column through `parse`. The first cell for which that gives None is an error."""
        texts = self.frame[column]
        values = texts.map({text: parse(text) for text in texts.unique()})
        if values.isna().any():
            row = values.isna().idxmax()
            raise InputError(
                f"{self.name}: '{column}' in row {row} is {quoted(texts[row])}. {remedy}"
            )
        return values

    def without_blanks(self, columns: Iterable[str], drop: bool, offer: str = "") -> "UserTable":
        """The rows in which `columns` are filled. Any other row is an error unless `drop`."""
        blank = self.frame[list(dict.fromkeys(columns))] == ""
        incomplete = blank.any(axis=1)
        notes = list(self.notes)
        if incomplete.any() and not drop:
            row = incomplete.idxmax()
            raise InputError(
                f"{self.name}: column '{blank.loc[row].idxmax()}' is blank in row {row} "
                f"({incomplete.sum():,} such rows). Fill them in, or pass "
                f"{option('drop_blank', True)}{offer}."
            )
        if incomplete.all():
            raise InputError(f"{self.name} has no complete row below its header. Add some.")
        if not incomplete.any():
            return self
        notes.append(said.blank_rows_dropped(incomplete.sum()))
        return UserTable(self.name, self.frame[~incomplete], notes, blank.sum().to_dict())


def tidy(text: str) -> str:
    """Without stray or invisible spaces, and with accents stored one way."""
    return " ".join(
        unicodedata.normalize("NFC", text).translate({0x200B: None, 0xFEFF: None}).split()
    )


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def read_table(source: Source, columns: Sequence[str], drop_blank: bool = False) -> UserTable:
    """Read `columns`, none of which may be blank."""
    return read_cells(source, columns).without_blanks(columns, drop_blank)


def read_cells(
    source: Source,
    columns: Sequence[str],
    others: bool = False,
    encoding: str | None = None,
    image: str | None = None,
) -> UserTable:
    """Read `columns`, or every column. The header is the first row that names all of `columns`."""
    columns = list(dict.fromkeys(map(str, columns)))
    readings: Iterable[Reading]
    if isinstance(source, pd.DataFrame):
        name = "The data frame"
        wanted = set(map(fold, columns))
        used = [fold(str(title)).removesuffix(MODELS_TAG) in wanted for title in source.columns]
        is_narrowed = not others and sum(used) >= len(wanted)
        frame = source.loc[:, used] if is_narrowed else source
        if image in frame and frame.columns.is_unique:
            frame = frame.assign(**{str(image): frame[image].map(held_images.spooled)})
        readings = [table_files.frame_reading(frame)]
    else:
        name = str(source)
        readings = table_files.readings(Path(source).expanduser(), encoding, image)
    header, reading = _find_header(name, readings, columns)
    notes: list[str] = []
    header, body = _with_row_names(header, reading.rows, notes)
    positions, twins = _positions(name, header, columns, notes)
    titles = set(map(_title, header))
    if tags := [x for x in columns if fold(x + MODELS_TAG) in titles or _FOUND.fullmatch(fold(x))]:
        notes.append(said.model_labelled(tags))
    if others:
        taken = {*positions.values(), *(i for _, i in twins)}
        for i, title in enumerate(header):
            title = from_spreadsheet(tidy(title))
            if i not in taken and title:
                positions[f"{title} ({i + 1})" if title in positions else title] = i
        positions = dict(sorted(positions.items(), key=lambda item: item[1]))
    places: dict[Any, int] = {**positions, **{twin: twin[1] for twin in twins}}
    if (frame := _at_once(reading, header, places)) is None:
        frame = _row_by_row(name, header, body, places, notes)
    for twin in twins:
        if len(rows := frame.index[frame.pop(twin) != frame[twin[0]]]):
            raise InputError(
                f"{name} has {1 + sum(x == twin[0] for x, _ in twins)} columns called "
                f"{quoted(twin[0])}, which differ in row {rows[0]}. "
                "Rename all but one."
            )
    if frame.empty:
        raise InputError(f"{name} has no complete row below its header. Add some.")
    return UserTable(name, frame, reading.notes + notes)


def _title(cell: str) -> str:
    return fold(from_spreadsheet(cell))


def _find_header(
    name: str, readings: Iterable[Reading], columns: list[str]
) -> tuple[Sequence[str], Reading]:
    wanted = set(map(fold, columns))
    closest: Sequence[str] = ()
    best = (0, 0)
    fault = None
    for reading in readings:
        try:
            for _, row in itertools.islice(reading.rows, _HEADER_WITHIN):
                table_files.check_limit(name, len(row), table_files.MOST_COLUMNS, "columns")
                closeness = len(wanted & set(map(_title, row))), sum(map(bool, row))
                if closeness[0] == len(wanted):
                    return row, reading
                if closeness > best:
                    best, closest = closeness, row
        except Malformed as error:
            fault = fault or error
    if fault and not best[0]:
        raise fault
    if not any(closest):
        raise InputError(f"{name} is empty. It needs a header and one row per image.")
    absent = next(column for column in columns if fold(column) not in map(_title, closest))
    present = some((tidy(cell)[:40] for cell in closest if cell), 50)
    raise NoSuchColumn(f"{name} has no column {quoted(absent)}. Choose from: {present}.")


def _with_row_names(
    header: Sequence[str], body: Rows, notes: list[str]
) -> tuple[Sequence[str], Rows]:
    """R gives each row a name in a first cell, for which the header has no title."""
    start = list(itertools.islice(body, _HEADER_WITHIN))
    rows = [row for _, row in start if any(row)]
    is_longer = all(len(row) == len(header) + 1 for row in rows) and any(
        row[-1].strip() for row in rows
    )
    if is_longer and len({row[0] for row in rows}) == len(rows) > 1:
        notes.append(said.row_names())
        header = ["", *header]
    return header, itertools.chain(start, body)


def _positions(
    name: str, header: Sequence[str], columns: list[str], notes: list[str]
) -> tuple[dict[str, int], list[tuple[str, int]]]:
    """Each column's first place, and any further places under the same title."""
    positions: dict[str, int] = {}
    twins = []
    for column in columns:
        exact = [i for i, cell in enumerate(header) if cell == column]
        first, *others = exact or [
            i for i, cell in enumerate(header) if _title(cell) == fold(column)
        ]
        if first in positions.values():
            raise InputError(
                f"{name} has one column {quoted(header[first])}, but it is named for two roles."
            )
        if not exact:
            notes.append(said.column_taken(header[first], column))
        positions[column] = first
        twins += [(column, i) for i in others]
    return positions, twins


def _at_once(
    reading: Reading, header: Sequence[str], positions: dict[Any, int]
) -> pd.DataFrame | None:
    """None also if a row may be blank or repeat the header, which only its every cell can tell."""
    if not reading.at_once or (frame := reading.at_once(header, list(positions.values()))) is None:
        return None
    first, title = frame.iloc[:, 0], header[next(iter(positions.values()))]
    if (frame == "").all(axis=1).any() or tidy(title) in map(tidy, first.unique()):
        return None
    return frame.set_axis(pd.Index(list(positions), tupleize_cols=False), axis=1)


def _row_by_row(
    name: str, header: Sequence[str], body: Rows, positions: dict[Any, int], notes: list[str]
) -> pd.DataFrame:
    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    places = list(positions.values())
    titles = [header[i] for i in places]
    numbers, cells, repeats = [], [], []
    for number, row in body:
        if len(row) > len(header) and any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{name}: row {number} has {len(row)} cells, but the header has {len(header)}. "
                "Put quotation marks around values that contain the delimiter."
            )
        picked = [row[i] if i < len(row) else "" for i in places]
        if picked[-1] == titles[-1] and list(map(tidy, picked)) == list(map(tidy, titles)):
            repeats.append(number)
        elif picked[0].strip() or any(cell.strip() for cell in row):
            numbers.append(number)
            cells += picked
    if repeats:
        notes.append(said.header_repeated(repeats))
    index = pd.Index(numbers)
    columns = {}
    for j, column in enumerate(positions):
        codes, spellings = pd.factorize(np.array(cells[j :: len(places)], dtype=object))
        clean = np.array([from_spreadsheet(text.strip()) for text in spellings], dtype=object)
        if padded := sum(text != text.strip() for text in spellings):
            notes.append(said.spaces_removed(header[places[j]], padded))
        columns[column] = pd.Series(clean[codes], index, dtype=object)
    return pd.DataFrame(columns, index)
