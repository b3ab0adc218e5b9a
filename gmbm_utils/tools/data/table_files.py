"""From a file to its sheets: delimited text, Excel, JSON Lines or Parquet."""

import io
import itertools
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes
from pandas.io.common import get_handle

from gmbm_utils.engine.core.notes import note, quote, unused_option
from gmbm_utils.errors import InputError, option, short
from gmbm_utils.tools.data import pixels
from gmbm_utils.tools.data.cells import (
    HEAD,
    MOST_BYTES,
    MOST_COLUMNS,
    MOST_ROWS,
    Sheet,
    as_text,
    check_limit,
    fold,
)
from gmbm_utils.tools.data.delimited import DELIMITERS, Delimited

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BLOCK = 1 << 20  # bytes
_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"


def sheets(path: Path, encoding: str | None, image: str | None) -> Iterator[Sheet]:
    """Each way to read the file: one per sheet, or one per delimiter.

    If the column `image` holds the pictures themselves, its cells become paths in the cache.
    """
    content = _unpack(path)
    unused = [unused_option("encoding", f"on {path.name}")] if encoding else []
    if content.startswith(_ZIP):
        yield from _workbook(path, content, unused)
        return
    if content.startswith(_PARQUET):
        source = path if content == _PARQUET else io.BytesIO(content)
        yield replace(_parquet(path, source, image), notes=unused)
        return
    text, notes = _decode(path, content, encoding)
    check_limit(path, text.count("\n") - 1, MOST_ROWS, "lines")
    if text[:1000].lstrip().startswith('{"') or {".json", ".jsonl"} & {*path.suffixes[-2:]}:
        yield replace(frame_sheet(_json_lines(path, text)), notes=notes)
        return
    content = text.rstrip("\x1a\n").encode() + b"\n"
    del text
    for delimiter in DELIMITERS:
        reader = Delimited(path, content, delimiter)
        yield Sheet(reader.head, reader.body, notes)


def _unpack(path: Path) -> bytes:
    try:
        with get_handle(str(path.absolute()), "rb", compression="infer", is_text=False) as opened:
            start = opened.handle.read(4)
            if start == _PARQUET and not opened.compression["method"]:
                return start  # it is read in parts, since its pictures may be many
            check_limit(path, path.stat().st_size, MOST_BYTES, "bytes")
            # One read up to the limit would reserve that much memory, however small the file.
            blocks = iter(lambda: opened.handle.read(_BLOCK), b"")
            content = b"".join([start, *itertools.islice(blocks, MOST_BYTES // _BLOCK + 1)])
    except InputError:
        raise
    except Exception as error:  # each kind of compression has its own exceptions
        cause = getattr(error, "strerror", None) or short(" ".join(str(error).split()), 200)
        raise InputError(f"{path} cannot be read ({cause}). Check the path and the file.") from None
    check_limit(path, len(content), MOST_BYTES, "bytes when unpacked")
    return content


def _decode(path: Path, content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    notes: list[str] = []
    if not encoding:
        # A table's cells look like a mess to the library, so no text is refused for that.
        best = from_bytes(content, cp_isolation=_ENCODINGS, threshold=float("inf")).best()
        encoding = best.encoding.replace("_", "-") if best else "utf-8"
        if encoding != "utf-8":
            text = (
                f"The file is not UTF-8, and was read as {encoding}. If its letters look wrong, "
                f"name its code page with {option('encoding')}."
            )
            notes.append(note("encoding_assumed", text, encoding=encoding))
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read as {short(encoding)} ({short(error)}). Save it as UTF-8 CSV or "
            f".xlsx, or name its code page, as in {option('encoding', 'cp1251')}."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is not a text table, or an .xlsx workbook. Save it as CSV.")
    return text, notes


def frame_sheet(frame: pd.DataFrame, image: str | None = None) -> Sheet:
    """Wrap a data frame as a sheet.

    Only the columns that are asked for are turned into text.
    """
    titles = list(map(str, frame.columns))
    pictures = [
        i
        for i, title in enumerate(titles)
        if image and fold(title) == fold(image) and frame.iloc[:, i].map(pixels.is_held).any()
    ]

    def head() -> list[list[str]]:
        first = frame[: HEAD - 1].astype(object)
        rows = first.where(first.notna(), "").to_numpy().tolist()
        return [titles, *([x if isinstance(x, str) else _brief(x) for x in row] for row in rows)]

    def body(header: int, width: int, places: list[int]) -> pd.DataFrame:
        columns = {i: frame.iloc[:, i] for i in places}
        columns |= {i: columns[i].map(pixels.spool) for i in pictures if i in places}
        texts = {i: as_text(column) for i, column in columns.items()}
        return pd.DataFrame(texts, range(1, len(frame) + 1))[header:]

    return Sheet(head, body, holds_pictures=bool(pictures))


def _brief(cell: object) -> str:
    return "picture" if pixels.is_held(cell) else str(cell)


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


def _parquet(path: Path, source: Path | io.BytesIO, image: str | None) -> Sheet:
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
        pictures = [name for name in held if image and fold(name) == fold(image)]
        for name in held:
            batches = file.iter_batches(64, columns=[name])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            frame[name] = list(map(pixels.spool if name in pictures else pixels.named, cells))
    except (pyarrow.ArrowException, OSError) as error:
        cause = short(" ".join(str(error).split()), 200)
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Save it again.") from None
    stated = _class_names(file.schema_arrow.metadata or {})
    return replace(frame_sheet(frame), stated=stated, holds_pictures=bool(pictures))


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, Sequence[str]]:
    """Read the names behind a Hugging Face dataset's ClassLabel columns."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: x["names"] for name, x in features.items() if "names" in x}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the archive, its XML and openpyxl each have their own
        raise InputError(
            f"{path} cannot be read as a workbook ({short(error)}). Copy it again, or save it as "
            "CSV."
        ) from None


def _workbook(path: Path, content: bytes, notes: Sequence[str]) -> Iterator[Sheet]:
    """The sheet that opens first, then the other visible ones, then the hidden ones."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[list[str]]:
        with _as_workbook(path):
            sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
            for row in sheet.iter_rows(values_only=True):
                yield ["" if cell is None else str(cell) for cell in row]

    def head(sheet: Any) -> list[list[str]]:
        return list(itertools.islice(rows(sheet), HEAD))

    def body(sheet: Any, header: int, width: int, places: list[int]) -> pd.DataFrame:
        picked = [[row[i] if i < len(row) else "" for i in places] for row in rows(sheet)]
        frame = pd.DataFrame(picked, range(1, len(picked) + 1), places, object)[header + 1 :]
        return pd.DataFrame({i: as_text(frame[i]) for i in places}, frame.index)

    with _as_workbook(path):
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(part.file_size for part in parts) > MOST_BYTES:
            raise ValueError("it unpacks to more than 1 GiB")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    every = book.worksheets
    for sheet in sorted(every, key=lambda s: (s.sheet_state != "visible", s is not book.active)):
        text = f"Read the sheet {quote(sheet.title)} of {len(every)}."
        chosen = (
            [note("sheet_read", text, title=sheet.title, sheets=len(every))]
            if len(every) > 1
            else []
        )
        yield Sheet(partial(head, sheet), partial(body, sheet), [*chosen, *notes])
