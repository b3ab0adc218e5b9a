"""From a file to rows of text: CSV in any dialect, Excel, JSON Lines or Parquet."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from pandas.io.common import get_handle

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, short
from gmbm_utils.own_data.inputs import held_images, said

MOST_BYTES = 1 << 30
MOST_ROWS = 10_000_000
MOST_COLUMNS = 20_000
MOST_CELL_LENGTH = 1_000_000
_MOST_LINE_LENGTH = 16 * MOST_CELL_LENGTH
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_NO_WESTERN_WORD = re.compile("[À-ÿ]{4}")  # what other alphabets look like in cp1252
_MANY_LINES = 5000
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # a StringIO would copy the text, fourfold
_STRIPPED = "'" + "".join(filter(str.isspace, map(chr, range(0x3001))))
_DELIMITERS = ",;\t|"

Rows = Iterator[tuple[int, Sequence[str]]]


@dataclass(frozen=True)
class Reading:
    """One way to read a file. Its notes are complete once its rows have been read."""

    rows: Rows
    notes: list[str] = field(default_factory=list)
    # The same cells at once, from the header and some places in it. None if it is not that plain.
    at_once: Callable[[Sequence[str], list[int]], pd.DataFrame | None] | None = None


class Malformed(InputError):
    """A fault of one reading, which another delimiter may not have."""


def check_limit(name: object, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{name} is over the limit of {limit:,} {things}. Keep what you need.")


def readings(
    path: Path, encoding: str | None = None, image: str | None = None
) -> Iterator[Reading]:
    """Each way to read the file: one per sheet, or one per delimiter.

    If the column `image` holds the pictures themselves, its cells become paths in the cache.
    """
    try:
        with get_handle(str(path.absolute()), "rb", compression="infer", is_text=False) as opened:
            start = opened.handle.read(4)
            if start == b"PAR1" and not opened.compression["method"]:
                content = start  # it is read in parts, since its pictures may be many
            else:
                check_limit(path, path.stat().st_size, MOST_BYTES, "bytes")
                content = start + opened.handle.read(MOST_BYTES)
                check_limit(path, len(content), MOST_BYTES, "bytes when unpacked")
    except InputError:
        raise
    except Exception as error:  # each kind of compression has its own exceptions
        cause = getattr(error, "strerror", None) or short(" ".join(str(error).split()), 200)
        raise InputError(f"{path} cannot be read ({cause}). Check the path and the file.") from None
    unused: list[str] = [said.unused_option("encoding", f"on {path.name}")] if encoding else []
    if start == b"PK\x03\x04":
        yield from _sheets(path, content, unused)
        return
    if start == b"PAR1":
        source = path if content == start else io.BytesIO(content)
        yield replace(frame_reading(_parquet(path, source, image)), notes=unused)
        return
    text, notes = _decoded(path, content, encoding)
    del content
    check_limit(path, max(text.count("\n"), text.count("\r")) - 1, MOST_ROWS, "lines")
    if text[:1000].lstrip().startswith('{"') or {".json", ".jsonl"} & {*path.suffixes[-2:]}:
        yield replace(frame_reading(_json_lines(path, text)), notes=notes)
        return
    for delimiter in _DELIMITERS:
        own = list(notes)
        yield Reading(
            _csv_rows(path, text, delimiter, own), own, partial(_plain_columns, text, delimiter)
        )


def _decoded(path: Path, content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    notes: list[str] = []
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise InputError(
                f"{path} cannot be read as {short(encoding)} ({short(error)}). Check "
                f"{option('encoding')}."
            ) from None
    else:
        # A table's cells look like a mess to the library, so no text is refused for that.
        best = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf")).best()
        text = "\0" if best is None else str(best)
        if best is not None and best.encoding != "utf_8":
            notes.append(said.encoding_assumed(best.encoding.replace("_", "-")))
    if "\0" in text or (notes and _NO_WESTERN_WORD.search(text)):
        raise InputError(
            f"{path} is not a text table in UTF-8, or an .xlsx workbook. Save it as UTF-8 CSV, or "
            f"name its code page, as in {option('encoding', 'cp1251')}."
        )
    return text.rstrip("\x1a"), notes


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
        for line in (found[0] for found in _LINE.finditer(text)):
            if len(line) > _MOST_LINE_LENGTH:
                check_limit(path, len(line), _MOST_LINE_LENGTH, "characters in a line")
            spanned.append(line)
            yield line

    def parsed(source: Iterable[str], strict: bool) -> Iterator[list[str]]:
        return csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)

    csv.field_size_limit(MOST_CELL_LENGTH)
    number = 1
    earlier = len(notes)
    try:
        for row in parsed(lines(), strict=False):
            if len(spanned) > 1:
                next(parsed(spanned, strict=True))  # a stray mark would swallow rows in silence
                if len(notes) == earlier and _look_like_rows(spanned, delimiter, len(row)):
                    notes.append(said.cell_like_rows(number, len(spanned)))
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


def _plain_columns(
    text: str, delimiter: str, header: Sequence[str], places: list[int]
) -> pd.DataFrame | None:
    """Arrow's parser is ten times as fast. It serves if each line is one row, header first."""
    import pyarrow
    import pyarrow.compute
    import pyarrow.csv

    lines = text.count("\n") + (not text.endswith("\n"))
    if lines < _MANY_LINES or ' "' in text:
        return None
    names = list(map(str, range(len(header))))
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.py_buffer(text.encode()),
            # No row can span more than two blocks, which keeps a cell within its limit.
            pyarrow.csv.ReadOptions(column_names=names, block_size=MOST_CELL_LENGTH // 2),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.string()),
                include_columns=[names[i] for i in places],
            ),
        )
    except (pyarrow.ArrowException, UnicodeError):
        return None
    if len(table) != lines or [x[0].as_py() for x in table] != [header[i] for i in places]:
        return None
    # Cells that need cleaning get it, and a note, row by row.
    may_need_it = any(x in text for x in _STRIPPED if x not in f"\r\n{delimiter}") or '"' in text
    for column in table[1:] if may_need_it else ():
        clean = pyarrow.compute.utf8_trim(column, _STRIPPED)
        if not pyarrow.compute.all(pyarrow.compute.equal(column, clean)).as_py():
            return None
    text_type = pd.StringDtype("pyarrow", na_value=np.nan)
    return table[1:].to_pandas(types_mapper=lambda _: text_type).set_axis(range(2, lines + 1))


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


def _parquet(path: Path, source: Path | io.BytesIO, image: str | None) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return any(holds_bytes(part.type) for part in kind)
        return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    try:
        file = pyarrow.parquet.ParquetFile(source)
        check_limit(path, file.metadata.num_rows, MOST_ROWS, "rows")
        held = [column.name for column in file.schema_arrow if holds_bytes(column.type)]
        parts = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (part.column(j) for part in parts for j in range(part.num_columns))
        size = sum(
            c.total_uncompressed_size for c in chunks if c.path_in_schema.split(".")[0] not in held
        )
        check_limit(path, size, MOST_BYTES, "bytes")
        names = file.schema_arrow.names
        table = file.read([name for name in names if name not in held] if held else None)
        frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        for name in held:
            batches = file.iter_batches(64, columns=[name])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            is_image = name.casefold() == (image or "").casefold()
            frame[name] = list(map(held_images.spooled if is_image else held_images.named, cells))
        return frame
    except (pyarrow.ArrowException, OSError) as error:
        cause = short(" ".join(str(error).split()), 200)
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Save it again.") from None


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the archive, its XML and openpyxl each have their own
        raise InputError(
            f"{path} cannot be read as a workbook ({short(error)}). Copy it again, or save it as "
            "CSV."
        ) from None


def _sheets(path: Path, content: bytes, notes: list[str]) -> Iterator[Reading]:
    """The sheet that opens first, then the other visible ones, then the hidden ones."""
    import openpyxl

    def rows(sheet: Any) -> Rows:
        with _as_workbook(path):
            sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
            for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                yield number, ["" if cell is None else str(cell) for cell in row]

    with _as_workbook(path):
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(part.file_size for part in parts) > MOST_BYTES:
            raise ValueError("it unpacks to more than 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    sheets = book.worksheets
    for sheet in sorted(sheets, key=lambda s: (s.sheet_state != "visible", s is not book.active)):
        chosen = [said.sheet_read(sheet.title, len(sheets))] if len(sheets) > 1 else []
        yield Reading(rows(sheet), [*chosen, *notes])
