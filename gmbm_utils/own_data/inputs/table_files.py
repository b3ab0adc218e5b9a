"""From a file to rows of text: CSV in any dialect, Excel, JSON Lines or Parquet."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from gmbm_utils.core.errors import InputError

MOST_BYTES = 1 << 30
MOST_ROWS = 10_000_000
MOST_COLUMNS = 20_000
MOST_CELL_LENGTH = 1_000_000
_MOST_LINE_LENGTH = 16 * MOST_CELL_LENGTH
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_DELIMITERS = ",;\t|"

Rows = Iterator[tuple[int, Sequence[str]]]


@dataclass(frozen=True)
class Reading:
    """One way to read a file. Its notes are complete once its rows have been read."""

    rows: Rows
    notes: list[str] = field(default_factory=list)


class Malformed(InputError):
    """A fault of one reading, which another delimiter may not have."""


def check_limit(name: object, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{name} is over the limit of {limit:,} {things}. Keep what you need.")


def readings(path: Path) -> Iterator[Reading]:
    """Each way to read the file: one per sheet, or one per delimiter."""
    try:
        with path.open("rb") as stream:
            check_limit(path, path.stat().st_size, MOST_BYTES, "bytes")
            content = stream.read(MOST_BYTES)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if content.startswith(b"PK\x03\x04"):
        yield from _sheets(path, content)
        return
    if content.startswith(b"PAR1"):
        yield frame_reading(_parquet(path, content))
        return
    # A table's cells look like a mess to the library, so no text is refused for that.
    decoded = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf")).best()
    text = str(decoded).rstrip("\x1a")
    if decoded is None or "\0" in text:
        raise InputError(f"{path} is not a text table or an .xlsx workbook. Save it as UTF-8 CSV.")
    del content, decoded
    check_limit(path, max(text.count("\n"), text.count("\r")) - 1, MOST_ROWS, "lines")
    if text[:1000].lstrip().startswith('{"') or path.suffix.lower() in (".json", ".jsonl"):
        yield frame_reading(_json_lines(path, text))
        return
    for delimiter in _DELIMITERS:
        notes: list[str] = []
        yield Reading(_csv_rows(path, text, delimiter, notes), notes)


def frame_reading(frame: pd.DataFrame) -> Reading:
    def rows() -> Rows:
        yield 0, list(map(str, frame.columns))
        for start in range(0, len(frame), 10_000):
            part = frame.iloc[start : start + 10_000]
            cells = part.astype(object).where(part.notna(), "").to_numpy().tolist()
            yield from enumerate((list(map(str, row)) for row in cells), start + 1)

    return Reading(rows())


def _csv_rows(path: Path, text: str, delimiter: str, notes: list[str]) -> Rows:
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            if len(line) > _MOST_LINE_LENGTH:
                check_limit(path, len(line), _MOST_LINE_LENGTH, "characters in a line")
            spanned.append(line)
            yield line

    def parsed(source: Iterable[str], strict: bool) -> Iterator[list[str]]:
        return csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)

    csv.field_size_limit(MOST_CELL_LENGTH)
    number = 1
    try:
        for row in parsed(lines(), strict=False):
            if len(spanned) > 1:
                next(parsed(spanned, strict=True))  # a stray mark would swallow rows in silence
                if not notes and _look_like_rows(spanned, delimiter, len(row)):
                    notes.append(
                        f"Warning: a cell in row {number} spans {len(spanned)} lines that look "
                        "like rows. If they are rows, remove its stray quotation marks."
                    )
            yield number, row
            number += len(spanned)
            spanned.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise Malformed(
                f"{path}: a cell in row {number} is over the limit of {MOST_CELL_LENGTH:,} "
                "characters. Shorten it, or close its quotation mark."
            ) from None
        raise Malformed(
            f"{path}: a quotation mark in row {number} is never closed at the end of a cell. "
            "Close it or remove it."
        ) from None


def _look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    return width > 1 and all(line.count(delimiter) >= width - 1 for line in lines if line.strip())


def _json_lines(path: Path, text: str) -> pd.DataFrame:
    records = []
    names: dict[str, None] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append(json.loads(line, parse_int=str, parse_float=str))
                names |= dict.fromkeys(records[-1].keys())
        except (ValueError, AttributeError, RecursionError):
            raise InputError(
                f"{path}: line {number} is not one JSON object. Write one a line, or save as CSV."
            ) from None
        check_limit(path, len(names), MOST_COLUMNS, "columns")
    check_limit(path, len(names) * len(records), MOST_BYTES // 8, "cells")
    return pd.DataFrame(records, dtype=object)


def _parquet(path: Path, content: bytes) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        check_limit(path, file.metadata.num_rows, MOST_ROWS, "rows")
        parts = map(file.metadata.row_group, range(file.num_row_groups))
        check_limit(path, sum(part.total_byte_size for part in parts), MOST_BYTES, "bytes")
        return file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Save it again.") from None


def _sheets(path: Path, content: bytes) -> Iterator[Reading]:
    """The sheet that opens first, then the other visible ones, then the hidden ones."""
    import openpyxl

    try:
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(part.file_size for part in parts) > MOST_BYTES:
            raise ValueError("it unpacks to more than 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it as CSV."
        ) from None
    sheets = book.worksheets
    for sheet in sorted(sheets, key=lambda s: (s.sheet_state != "visible", s is not book.active)):
        sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
        rows = sheet.iter_rows(values_only=True)
        cells = (["" if cell is None else str(cell) for cell in row] for row in rows)
        notes = [f"Read the sheet '{sheet.title}' of {len(sheets)}."] if len(sheets) > 1 else []
        yield Reading(enumerate(cells, 1), notes)
