"""Each kind of source as cells."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from gmbm_utils.engine.core.notes import some, unused_option
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import image_paths, pixels, subjects
from gmbm_utils.tools.data.cells import Cells, as_text, fold
from gmbm_utils.tools.data.folders import LEVEL, folder_table
from gmbm_utils.tools.data.request import Reading, Roles, is_table
from gmbm_utils.tools.data.tables import read_table

if TYPE_CHECKING:
    from gmbm_utils.tools.data.held import Held

_TABLES = {".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"}


class Paths(list[Any]):
    """Image files, and folders that stand for every image below them."""


def images_source(given: Any) -> Any:
    """Interpret the images given to `predict` or `embed`, where a lone path may be a picture."""
    is_one_array = pixels.is_array(given) and len(given.shape) == 3 and 3 in given.shape[::2]
    if isinstance(given, str | os.PathLike) or is_one_array or hasattr(given, "getpixel"):
        given = [given]
    given = list(given) if isinstance(given, Iterator | pd.Series | set) else given
    is_listed = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
    if not (is_listed and all(isinstance(x, str | os.PathLike) for x in given)):
        return given
    is_one_table = len(given) == 1 and _TABLES & {x.lower() for x in Path(given[0]).suffixes[-2:]}
    return given[0] if is_one_table else Paths(given)


def hold(source: Any, roles: Roles) -> "Held | None":
    """Wrap a dataset in memory. Give None for a table, a folder or paths."""
    if is_table(source) or isinstance(source, Paths):
        return None
    from gmbm_utils.tools.data.held import Held

    return Held(source, roles)


def stored_cells(
    source: Any, roles: Roles, reading: Reading, every_column: bool, only_scored: bool
) -> Cells:
    """Read the cells of a table, a folder or paths."""
    if isinstance(source, Paths):
        paths, notes = image_paths.images_among(source)
        cells = _made("The list", pd.DataFrame({roles.image: paths}), notes, Path())
    elif not isinstance(source, pd.DataFrame) and Path(source).expanduser().is_dir():
        cells = _folder(Path(source).expanduser(), roles, reading)
    else:

        def also(title: str, first: Sequence[str]) -> bool:
            if (
                every_column
                or is_weight(title)
                or (roles.subjects is None and subjects.is_title(title))
            ):
                return True
            is_sought = roles.split is None or roles.subjects is None
            return is_sought and not _is_measure(first) and not (only_scored and _counts_up(first))

        cells = read_table(source, roles.columns, also, reading.encoding, roles.image)
    if reading.normalised is not None:
        cells.notes.append(unused_option("normalised", "on image files"))
    return cells


def is_weight(title: str) -> bool:
    return bool(re.fullmatch(r"(sampl\w+?[ _.-]?)?weights?", fold(title)))


# Such columns hold no groups, and reading them would take most of a large audit's time.
def _is_measure(first: Sequence[str]) -> bool:
    return sum(bool(re.fullmatch(r"-?\d+[.,]\d{3,}(e-?\d+)?", x)) for x in first) > len(first) / 2


def _counts_up(first: Sequence[str]) -> bool:
    start = int(first[0]) if first and first[0] in ("0", "1") else 0
    return list(first) == list(map(str, range(start, start + len(first))))


def _folder(folder: Path, roles: Roles, reading: Reading) -> Cells:
    image = roles.image or "image"
    frame, notes = folder_table(folder, image, roles.label, reading.is_as_written(*roles.classes))
    if "split" in roles.columns and "split" not in frame:
        raise InputError(
            f"{folder} has no folders such as train/ and test/. Drop {option('split')}."
        )
    if not set(roles.columns) <= set(frame):
        raise InputError(
            f"{folder} is a folder, whose only columns are {some(frame)}. For {option('bias')}, "
            f"{option('subject')} or any other column a table is needed, with one row per image."
        )
    levels = [name for name in frame if name.startswith(LEVEL)]
    return replace(_made(str(folder), frame, notes, folder), folders=levels)


def _made(name: str, frame: pd.DataFrame, notes: list[str], home: Path) -> Cells:
    columns = {title: as_text(values) for title, values in frame.items()}
    return Cells(name, pd.DataFrame(columns, range(1, len(frame) + 1)), notes, home)
