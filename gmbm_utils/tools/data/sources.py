"""Each kind of source as cells."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from gmbm_utils.engine.core.words import unused_option
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import image_paths, pixels, splitting, subjects
from gmbm_utils.tools.data.cells import Cells, as_text
from gmbm_utils.tools.data.folders import class_folders
from gmbm_utils.tools.data.request import Reading, Roles, is_table
from gmbm_utils.tools.data.tables import read_table

if TYPE_CHECKING:
    from gmbm_utils.tools.data.held import Held

_TABLES = {".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"}


class Paths(list[Any]):
    """Image files, and folders that stand for every image below them."""


def images_source(given: Any) -> Any:
    """What `predict` and `embed` were given as a source. There, a lone path is no table."""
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
    """None for a table, a folder or paths, which need no PyTorch."""
    if is_table(source) or isinstance(source, Paths):
        return None
    from gmbm_utils.tools.data.held import Held

    return Held(source, roles)


def stored_cells(source: Any, roles: Roles, reading: Reading, every_column: bool) -> Cells:
    """Of a table, a folder or paths."""
    if isinstance(source, Paths):
        paths, notes = image_paths.images_among(source)
        cells = _made("The list", pd.DataFrame({roles.image: paths}), notes, Path())
    elif not isinstance(source, pd.DataFrame) and Path(source).expanduser().is_dir():
        cells = _folder(Path(source).expanduser(), roles)
    else:

        def also(title: str, first: Any) -> bool:
            is_split = roles.split is None and splitting.may_be_the_split(title, first)
            return every_column or is_split or (roles.subjects is None and subjects.is_title(title))

        cells = read_table(source, roles.columns, also, reading.encoding, roles.image)
    if reading.normalised is not None:
        cells.notes.append(unused_option("normalised", "on image files"))
    return cells


def _folder(folder: Path, roles: Roles) -> Cells:
    image, label = roles.image or "image", roles.label or "label"
    if not set(roles.columns) <= {image, label, "split"}:
        raise InputError(
            f"{folder} is a folder, which gives images and classes alone. For {option('bias')}, "
            f"{option('subject')} or any other column a table is needed, with one row per image."
        )
    if roles.label or any(x.is_dir() and not x.name.startswith(".") for x in folder.iterdir()):
        frame, notes = class_folders(folder, image, label)
    else:
        paths, notes = image_paths.images_among([folder])
        frame = pd.DataFrame({image: [path.name for path in paths]}, dtype=object)
    if "split" in roles.columns and "split" not in frame:
        raise InputError(
            f"{folder} has no folders such as train/ and test/. Drop {option('split')}."
        )
    return _made(str(folder), frame, notes, folder)


def _made(name: str, frame: pd.DataFrame, notes: list[str], home: Path) -> Cells:
    columns = {title: as_text(values) for title, values in frame.items()}
    return Cells(name, pd.DataFrame(columns, range(1, len(frame) + 1)), notes, home)
