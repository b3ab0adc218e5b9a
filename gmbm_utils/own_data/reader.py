"""The one reader of users' tables: CSV in any dialect, or an Excel workbook. Cells stay text."""

import codecs
import csv
import io
import itertools
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.table import from_spreadsheet

MOST_BYTES = 1 << 30
_HEADER_WITHIN = 100  # rows
_DELIMITERS = ",;\t|"

Source: TypeAlias = str | Path | pd.DataFrame
_Rows = Iterator[tuple[int, Sequence[str]]]


@dataclass(frozen=True)
class UserTable:
    """The columns that were asked for, under the names they were asked by. The index is the row."""

    name: str
    frame: pd.DataFrame
    notes: list[str]

    def parsed(self, column: str, parse: Callable[[str], object], remedy: str) -> pd.Series:
        """The column through `parse`. The first cell for which that gives None is an error."""
        texts = self.frame[column]
        values = texts.map({text: parse(text) for text in texts.unique()})
        if values.isna().any():
            row = values.isna().idxmax()
            raise InputError(f"{self.name}: '{column}' in row {row} is '{texts[row]}'. {remedy}")
        return values


def tidy(text: str) -> str:
    """Without stray or invisible spaces, and with accents stored one way."""
    return " ".join(
        unicodedata.normalize("NFC", text).translate({0x200B: None, 0xFEFF: None}).split()
    )


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def read_table(source: Source, columns: Sequence[str], drop_blank: bool = False) -> UserTable:
    """Read `columns`. The header is the first row that names them all, even below a title."""
    columns = list(dict.fromkeys(columns))
    if isinstance(source, pd.DataFrame):
        name = "The data frame"
        text = source.astype(object).where(source.notna(), "").astype(str)
        rows = itertools.chain([list(map(str, source.columns))], text.itertuples(index=False))
        readings: Iterable[_Rows] = [enumerate(rows)]
    else:
        name, readings = str(source), _readings(Path(source))
    try:
        header, body = _find_header(name, readings, columns)
        frame, notes = _collect(name, header, body, columns)
    except csv.Error as error:
        raise InputError(
            f"{name} is not a valid CSV file ({error}). Check its quotation marks."
        ) from None

    blank = frame == ""
    if blank.any(axis=None):
        incomplete = blank.any(axis=1)
        row = incomplete.idxmax()
        if not drop_blank:
            raise InputError(
                f"{name}: column '{blank.loc[row].idxmax()}' is blank in row {row} "
                f"({incomplete.sum():,} such rows). Fill them in, or pass --drop-blank."
            )
        frame = frame[~incomplete]
        notes.append(f"Dropped {incomplete.sum():,} rows with a blank cell.")
    if frame.empty:
        raise InputError(f"{name} has no complete row below its header. Add some.")
    return UserTable(name, frame, notes)


def _readings(path: Path) -> Iterator[_Rows]:
    """Each way to read the file: one per sheet, or one per delimiter."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is over the limit of 1 GiB. Keep only the columns that you need."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if content.startswith(b"PK\x03\x04"):
        yield from _sheets(path, content)
        return
    text = _decode(path, content)
    for delimiter in _DELIMITERS:
        yield _csv_rows(text, delimiter)


def _csv_rows(text: str, delimiter: str) -> _Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    for row in reader:
        # A quotation mark that is never closed would swallow the rest of the file in silence.
        if reader.line_num > first_line and text.count('"') % 2 and row[-1].endswith(text[-1:]):
            raise csv.Error(f"a quotation mark in row {first_line} is never closed")
        yield first_line, row
        first_line = reader.line_num + 1


def _decode(path: Path, content: bytes) -> str:
    start = content[:200]
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif start.count(0) > len(start) / 3:
        encodings = ["utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding).rstrip("\x1a")
        except UnicodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(f"{path} is not a text table or an .xlsx workbook. Save it as CSV in UTF-8.")


def _sheets(path: Path, content: bytes) -> Iterator[_Rows]:
    import openpyxl

    try:
        if (
            sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
            > MOST_BYTES
        ):
            raise ValueError("it unpacks to more than 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it as CSV."
        ) from None
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
        rows = sheet.iter_rows(values_only=True)
        yield enumerate((["" if cell is None else str(cell) for cell in row] for row in rows), 1)


def _find_header(
    name: str, readings: Iterable[_Rows], columns: list[str]
) -> tuple[Sequence[str], _Rows]:
    wanted = set(map(fold, columns))
    closest: Sequence[str] = ()

    def closeness(row: Sequence[str]) -> tuple[int, int]:
        return len(wanted & set(map(fold, row))), sum(map(bool, row))

    for rows in readings:
        for _, row in itertools.islice(rows, _HEADER_WITHIN):
            if closeness(row)[0] == len(wanted):
                return row, rows
            closest = max(closest, row, key=closeness)
    if not any(closest):
        raise InputError(f"{name} is empty. It needs a header and one row per image.")
    absent = next(column for column in columns if fold(column) not in map(fold, closest))
    present = ", ".join(tidy(cell)[:40] for cell in closest[:50] if cell)
    raise InputError(f"{name} has no column '{absent}'. Choose from: {present}.")


def _collect(
    name: str, header: Sequence[str], body: _Rows, columns: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    positions, notes = [], []
    for column in columns:
        exact = [i for i, cell in enumerate(header) if cell == column]
        matches = exact or [i for i, cell in enumerate(header) if fold(cell) == fold(column)]
        if len(matches) > 1:
            raise InputError(
                f"{name} has {len(matches)} columns called '{column}'. Rename all but one."
            )
        if not exact:
            notes.append(f"Took the column '{header[matches[0]]}' as '{column}'.")
        positions.append(matches[0])

    width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    titles = [header[i] for i in positions]
    numbers, cells = [], []
    for number, row in body:
        if len(row) > len(header) and any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{name}: row {number} has {len(row)} cells, but the header has {len(header)}. "
                "Put quotation marks around values that contain the delimiter."
            )
        picked = [row[i] if i < len(row) else "" for i in positions]
        if picked == titles:
            notes.append(f"Skipped the repeated header in row {number}.")
        elif picked[0].strip() or any(cell.strip() for cell in row):
            numbers.append(number)
            cells += picked
    frame = pd.DataFrame(index=numbers)
    for j, column in enumerate(columns):
        codes, spellings = pd.factorize(pd.Series(cells[j :: len(columns)], dtype=object))
        clean = pd.Index([from_spreadsheet(text.strip()) for text in spellings], dtype=object)
        if padded := sum(text != text.strip() for text in spellings):
            notes.append(f"Removed stray spaces around {padded} values of '{column}'.")
        frame[column] = pd.Series(clean[codes], numbers, dtype=object)
    return frame, notes
