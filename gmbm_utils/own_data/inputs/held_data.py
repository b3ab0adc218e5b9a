"""Datasets, arrays and lists of images as a table. They are read a few items at a time."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

from gmbm_utils.core.console import Progress
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.machine import cores
from gmbm_utils.core.words import option, quoted, short, some
from gmbm_utils.own_data.inputs import held_images, image_paths, said
from gmbm_utils.own_data.inputs.held_images import Scale, is_array
from gmbm_utils.own_data.inputs.reader import read_cells

_CHUNK = 32
_OTHER_NAMES = {"image": ("pixel_values", "img"), "label": ("labels", "target")}
_ITEM = "(image, label), or a dictionary with both. An image is a tensor, an array or a PIL image"


def is_held(data: object) -> bool:
    """Whether it is a collection of images, and not a table or a path."""
    is_table = isinstance(data, str | bytes | os.PathLike | pd.DataFrame)
    return not is_table and (isinstance(data, Iterable) or hasattr(data, "__getitem__"))


def described(value: object) -> str:
    if hasattr(value, "shape"):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dictionary of {some(map(quoted, value))}"
    if isinstance(value, tuple | list):
        return f"({some(type(part).__name__ for part in value)})"
    return f"{type(value).__name__} ({short(repr(value), 40)})"


def _is_picture(value: object) -> bool:
    is_stored = isinstance(value, Mapping) and "bytes" in value
    return (
        is_stored or is_array(value) or isinstance(value, Image.Image | bytes | str | os.PathLike)
    )


def _scalar(value: Any) -> Any:
    """A cell's plain value, or None if it holds several."""
    if hasattr(value, "shape"):
        value = value.item() if np.prod(value.shape) == 1 else None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else None


class Held:
    """`label` is a column's name or one value a row. So is anything that `column` is given."""

    def __init__(self, data: Any, image: str = "image", label: Any = "label") -> None:
        """With None for `label`, the items need none."""
        data = data.dataset if isinstance(data, DataLoader) else data
        if _is_pair(data):
            data, label = data
        self.image = str(image)
        self._parts = dict(data) if isinstance(data, Mapping) else {"": data}
        if not all(hasattr(x, "features") for name, x in self._parts.items() if name):
            raise InputError(
                f"The data are {described(data)}. Give a dataset, or make a data frame of them."
            )
        sizes = [len(x) if isinstance(x, Sized) else None for x in self._parts.values()]
        self.length = None if None in sizes else sum(filter(None, sizes))
        self._label = label if isinstance(label, str) else "label"
        self._given: dict[str, np.ndarray] = {}
        items = self._items()
        if (first := next(items, None)) is None:
            raise InputError("The data hold no item.")
        self.first = first
        self._unread = itertools.chain([dict(first)], items)
        self.label = "" if label is None else str(self.column(label, "label"))
        if self.label and self.label not in (*self._given, *first):
            raise InputError(
                f"An item of the data has {some(map(quoted, first), 20)}, but no "
                f"{quoted(self.label)}. Give {option('label')} a column's name, or one value a row."
            )
        if (
            self.label in first
            and self.label not in self._given
            and _scalar(first[self.label]) is None
        ):
            raise InputError(
                f"An item's label is {described(first[self.label])}. It needs one class, as a "
                "number or a name."
            )

    @property
    def split(self) -> str | None:
        """The column that names the parts of a dictionary of datasets."""
        return "split" if len(self._parts) > 1 else None

    def names(self, column: str) -> Sequence[str] | None:
        """What the numbers of a column stand for, if the dataset says."""
        data = next(iter(self._parts.values()))
        while isinstance(data, Subset):
            data = data.dataset
        if column in self._given:
            return None
        features = getattr(data, "features", None)
        if isinstance(features, Mapping):
            keys = (column, *(_OTHER_NAMES["label"] if column == self._label else ()))
            names = getattr(next((features[x] for x in keys if x in features), None), "names", None)
        else:
            names = getattr(data, "classes", None) if column == self._label else None
        return (
            list(map(str, names))
            if isinstance(names, list | tuple) and len(set(names)) == len(names)
            else None
        )

    def column(self, given: Any, role: str) -> str | None:
        if given is None or isinstance(given, str):
            return given
        name = getattr(given, "name", None)
        name = name if isinstance(name, str) and name != self.image and role != "label" else role
        values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if values.ndim == 0 or values.size != len(values):
            raise InputError(f"{option(role)} is {described(given)}. It needs one value a row.")
        if name in (*self._given, self._label) and role != "label":
            name = f"{role}_{len(self._given) + 1}"
        self._given[name] = (
            np.array(list(given), object) if isinstance(given, list) else values.ravel()
        )
        self._check_length(name, self.length)
        return name

    def biases(self, given: Any) -> list[str]:
        """From names of columns, one value a row, or a data frame of several attributes."""
        if given is None or isinstance(given, str):
            return [given] if given else []
        if isinstance(given, list | tuple) and all(
            isinstance(x, str) and x in self.first for x in given
        ):
            return list(given)
        if isinstance(given, Mapping | pd.DataFrame):
            each = [pd.Series(np.asarray(x), name=str(name)) for name, x in given.items()]
        elif np.ndim(given) == 2:
            each = [pd.Series(x, name=f"bias_{j}") for j, x in enumerate(np.asarray(given).T, 1)]
        else:
            each = [given]
        return [str(self.column(values, "bias")) for values in each]

    def _check_length(self, name: str, rows: int | None) -> None:
        if rows not in (None, len(self._given[name])):
            raise InputError(
                f"{quoted(name)} has {len(self._given[name]):,} values, but the data have "
                f"{rows:,} items. Give one for each, in the same order."
            )

    def _items(self, rows: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        for part, data in self._parts.items():
            features = getattr(data, "features", None)
            feature: Any = features.get(self.image) if isinstance(features, Mapping) else None
            if (
                getattr(feature, "decode", False)
                and not getattr(data, "format", {"type": 1})["type"]
            ):
                data = data.cast_column(
                    self.image, type(feature)(decode=False)
                )  # the file as it is
            items = data
            if _is_indexed(data):
                items = (data[int(i)] for i in (range(len(data)) if rows is None else rows))
            for item in items:
                yield self._named(item) | ({"split": part} if self.split else {})

    def _named(self, item: Any) -> dict[str, Any]:
        if _is_picture(item):
            cells = {self.image: item}
        elif isinstance(item, Mapping):
            cells = dict(item)
            for role, name in (("image", self.image), ("label", self._label)):
                other = next((x for x in _OTHER_NAMES[role] if x in cells), None)
                if name == role and name not in cells and other:
                    cells[name] = cells.pop(other)
        elif isinstance(item, tuple | list):
            names = (self.image, self._label, *(f"bias_{j}" for j in range(1, len(item))))
            cells = dict(zip(names, item, strict=False))
        else:
            cells = {}
        if not _is_picture(cells.get(self.image)):
            raise InputError(f"An item of the data is {described(item)}. It must be {_ITEM}.")
        return cells

    @property
    def is_indexed(self) -> bool:
        return len(self._parts) == 1 and all(map(_is_indexed, self._parts.values()))

    def pictures(self, rows: Iterable[int]) -> list[Any]:
        """Of a dataset that `is_indexed`."""
        return [item[self.image] for item in self._items(rows)]

    def table(
        self, notes: list[str], watch: Callable[[list[Any]], None] | None = None, keep: bool = True
    ) -> pd.DataFrame:
        """The one pass. `watch` sees each chunk of pictures, and `keep` puts them in the cache."""
        progress = Progress("Reading the data", self.length or 0)
        spool, rows = Spool(notes), list[dict[str, Any]]()
        while chunk := list(itertools.islice(self._unread, _CHUNK)):
            pictures = [item.pop(self.image) for item in chunk]
            if watch:
                watch(pictures)
            files = spool(pictures) if keep else range(len(rows), len(rows) + len(chunk))
            for file, item in zip(files, chunk, strict=True):
                rows.append({self.image: file} | {k: _scalar(x) for k, x in item.items()})
            progress.advance(len(chunk))
        frame = pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
        for column in frame.columns[1:]:
            if names := self.names(column):
                known = dict(enumerate(names)) | {-1: None}
                frame[column] = [known.get(value, value) for value in frame[column]]
        for name, values in self._given.items():
            self._check_length(name, len(frame))
            frame[name] = pd.Series(map(_scalar, values), dtype=object)
        return frame


def _is_pair(data: Any) -> bool:
    """Whether it is (images, labels)."""
    if not (isinstance(data, tuple) and len(data) == 2 and is_held(data[1])):
        return False
    return _is_indexed(data[0]) and _scalar(next(iter(data[1]), None)) is not None


def _is_indexed(data: Any) -> bool:
    is_stream = isinstance(data, IterableDataset | pd.Series)
    return not is_stream and isinstance(data, Sized) and hasattr(data, "__getitem__")


class Spool:
    """Puts pictures in the cache. The first arrays that it sees fix the scale for all."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._scale: Scale | None = None

    def __call__(self, pictures: list[Any]) -> list[object]:
        arrays = list(filter(is_array, pictures))
        if arrays and not self._scale:
            self._scale = Scale.of(arrays)
            if "uint" not in str(arrays[0].dtype):
                self._notes.append(said.scale_assumed(self._scale.name, self._scale.is_usual))
        with ThreadPoolExecutor(cores()) as pool:
            return list(pool.map(self._file, pictures))

    def _file(self, picture: Any) -> object:
        if self._scale and is_array(picture):
            picture = self._scale.picture(picture)
        return held_images.spooled(picture)


def image_files(given: Any) -> tuple[list[Path], list[str], list[str]]:
    """The files of paths, folders or held images; what to call each; and the notes."""
    is_one = isinstance(given, str | os.PathLike | Image.Image)
    if is_one or (
        is_array(given) and len(given.shape) == 3 and 3 in (given.shape[0], given.shape[2])
    ):
        given = [given]
    given = list(given) if isinstance(given, Iterator | pd.Series) else given
    if isinstance(given, list) and len(given) == 1 and str(given[0]).endswith(".parquet"):
        frame = read_cells(given[0], ["image"], image="image").frame
        return (
            image_paths.locate(frame["image"], Path(given[0]).parent),
            [str(row - 1) for row in frame.index],
            [],
        )
    is_listed = isinstance(given, list | tuple | set) or getattr(given, "ndim", 0) == 1
    if is_listed and all(isinstance(x, str | os.PathLike) for x in given):
        paths, notes = image_paths.images_among(given)
        return paths, [str(x).encode(errors="backslashreplace").decode() for x in paths], notes
    if not is_held(given):
        raise InputError(f"{option('images')} takes paths or images, not {described(given)}.")
    notes = []
    files = Held(given, label=None).table(notes)["image"]
    return list(map(Path, files)), list(map(str, range(len(files)))), notes
