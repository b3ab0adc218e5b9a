"""Datasets, loaders, arrays and lists of images. They are read a few items at a time."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import DataLoader, Subset

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.notes import kind_of, note, quote, some
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import pixels, torch_data
from gmbm_utils.tools.data.cells import Cells, as_text
from gmbm_utils.tools.data.pixels import Scale, is_array
from gmbm_utils.tools.data.request import Roles, as_array, one_hot_class
from gmbm_utils.tools.data.tables import model_labelled

CHUNK = 32
_OTHER_NAMES = {"image": ("pixel_values", "img"), "label": ("labels", "target")}
_MOST_METADATA = 64
_ITEM = "(image, label), or a dictionary with both. An image is a tensor, an array or a PIL image"

Watch = Callable[[list[Any]], None]


class Held:
    """Items as dictionaries, by the names of `roles`."""

    def __init__(self, data: Any, roles: Roles) -> None:
        self._given = dict(roles.given)
        self._image, self._label = roles.image, roles.label or "label"
        self._loader = data if isinstance(data, DataLoader) else None
        if self._loader is not None:
            data = self._loaders_rows(self._loader)
        if _is_pair(data):
            data, labels = data
            self._given[self._label] = Roles.of(data, label=labels).given["label"]
        self._parts = dict(data) if isinstance(data, Mapping) else {"": data}
        is_dataset = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not is_dataset or not all(hasattr(x, "features") for k, x in self._parts.items() if k):
            raise InputError(
                f"A command takes a table, a folder or a dataset, not {kind_of(data)}."
            )
        self._data = data
        self._is_indexed = all(map(torch_data.is_indexed, self._parts.values()))
        self._unread = self._items()
        self._first = list(itertools.islice(self._unread, CHUNK))
        if not self._first:
            raise InputError("The data hold no item.")
        self._check_columns(roles)
        if self._is_indexed:
            self._check_lengths(sum(map(len, self._parts.values())))
            self._refuse_random_transforms()

    def _loaders_rows(self, loader: DataLoader) -> Any:
        if (rows := torch_data.loader_rows(loader)) is None:
            return loader.dataset
        whole = len(loader.dataset)  # type: ignore[arg-type]
        self._given = {k: x[rows] if len(x) == whole else x for k, x in self._given.items()}
        return Subset(loader.dataset, rows.tolist())

    def _check_columns(self, roles: Roles) -> None:
        first = self._first[0]
        for name in roles.columns:
            if name not in (*self._given, *first):
                role = "label" if name == roles.label else "bias" if name in roles.biases else None
                raise InputError(
                    f"An item of the data has {some(map(quote, first), 20)}, but no "
                    f"{quote(name)}. Give {option(role) if role else 'that option'} a column's "
                    "name, or one value a row."
                )
        if roles.label and roles.label not in self._given and _is_several(first[roles.label]):
            raise InputError(
                f"An item's label is {kind_of(first[roles.label])}. It needs one class: a "
                "number, a name or a one-hot vector."
            )

    def _check_lengths(self, rows: int) -> None:
        for name, values in self._given.items():
            if len(values) != rows:
                raise InputError(
                    f"{quote(name)} has {len(values):,} values, but the data have {rows:,} "
                    "items. Give one for each, in the same order."
                )

    def _refuse_random_transforms(self) -> None:
        if not self._image or isinstance(self._data, Iterator):
            return
        for one, other in zip(self._first, self._items(), strict=False):
            if _content(one[self._image]) != _content(other[self._image]):
                raise InputError(
                    "The dataset gives another image each time that an item is read, so it has a "
                    "random transform, or shuffles itself. Give it the transforms that you use "
                    "for evaluation, with no augmentation."
                )

    def _items(self, rows: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """Yield the cells of some items, or of all."""
        for part, data in self._parts.items():
            items = data = _with_raw_files(data, self._image)
            if torch_data.is_indexed(data):
                items = (data[int(i)] for i in (range(len(data)) if rows is None else rows))
            split = {"split": part} if len(self._parts) > 1 else {}
            for item in items:
                if self._loader is not None:
                    item = torch_data.collate(self._loader, item)
                yield self._as_cells(item) | split

    def _as_cells(self, item: Any) -> dict[str, Any]:
        """Name the parts of one item, be it a picture, a tuple or a dictionary."""
        image = self._image or "image"
        if _is_picture(item):
            cells = {image: item}
        elif isinstance(item, Mapping):
            cells = {self._usual_name(name, item): _local(x) for name, x in item.items()}
        elif isinstance(item, tuple | list):
            extra = [x for value in item[2:] for x in _spread(value)]
            names = self._metadata_fields or [f"bias_{j}" for j in range(1, len(extra) + 1)]
            cells = dict(zip(names, extra, strict=False))
            cells = dict(zip((image, self._label), item, strict=False)) | cells
        else:
            cells = {}
        if not cells or (self._image and not _is_picture(cells.get(image))):
            raise InputError(f"An item of the data is {kind_of(item)}. It must be {_ITEM}.")
        label = cells.get(self._label)
        if _is_several(label) and (hot := one_hot_class(as_array(label))) is not None:
            cells[self._label] = hot
        return cells

    def _usual_name(self, name: str, names: Iterable[str]) -> str:
        """Translate another usual key of the image or the label to ours."""
        for role, asked in (("image", self._image), ("label", self._label)):
            others = [x for x in _OTHER_NAMES[role] if x in names]
            if asked == role and role not in names and [name] == others[:1]:
                return role
        return name

    @cached_property
    def _metadata_fields(self) -> Sequence[str]:
        return torch_data.metadata_fields(self._data)

    def _stated_names(self, data: Any, labels: set[object]) -> dict[str, Sequence[str]]:
        """What the numbers of each column stand for, where the dataset says."""
        found = {self._label: torch_data.class_names(data, labels)}
        features = getattr(data.dataset if isinstance(data, Subset) else data, "features", None)
        if isinstance(features, Mapping):
            found = {
                self._usual_name(name, features): getattr(kind, "names", None)
                for name, kind in features.items()
            }
        return {name: x for name, x in found.items() if x and name not in self._given}

    @property
    def first_picture(self) -> Any:
        return self._first[0][self._image or "image"]

    @property
    def can_draw_rows(self) -> bool:
        return self._is_indexed and len(self._parts) == 1

    def pictures(self, rows: np.ndarray) -> Iterator[Any]:
        """Read the pictures at some places again. Unless it `can_draw_rows`, those must rise."""
        if self.can_draw_rows:
            return (item[self._image or "image"] for item in self._items(rows))
        wanted = set(rows.tolist())
        return (x[self._image or "image"] for i, x in enumerate(self._items()) if i in wanted)

    def files(self, rows: np.ndarray, normalised: Any) -> list[str]:
        """The pictures at some places, put in the cache."""
        scale = self._scale(normalised)
        return [str(pixels.spool(picture, scale)) for picture in self.pictures(rows)]

    def _scale(self, normalised: Any) -> Scale:
        """Find how the images were normalised: as stated, by the dataset, or from their values."""
        if normalised is not None:
            return Scale.stated(option("normalised"), normalised)
        if own := torch_data.normalisation(self._data):
            return Scale.stated("the dataset's own Normalize", own)
        return Scale.shown_by(
            [x for item in self._first if is_array(x := item.get(self._image or ""))]
        )

    def cells(self, normalised: Any, watch: Watch | None, keeps_pictures: bool) -> Cells:
        """Read the whole dataset into a table, in one pass.

        The one pass. `watch` sees each chunk of pictures, and those kept go to the cache.
        """
        is_sized = all(isinstance(part, Sized) for part in self._parts.values())
        progress = Progress("Reading the data", is_sized and sum(map(len, self._parts.values())))
        notes: list[str] = []
        scale = self._scale(normalised) if keeps_pictures else None
        if scale and "float" in str(getattr(self.first_picture, "dtype", "")):
            text = f"The tensors were turned back into pictures by {scale.name}."
            notes.append(note("scale_assumed", text, name=scale.name))
        items = itertools.chain(self._first, self._unread)
        rows: list[dict[str, Any]] = []
        while chunk := list(itertools.islice(items, CHUNK)):
            pictures = [item.get(self._image or "") for item in chunk]
            if watch:
                watch(pictures)
            files = _spool(pictures, scale) if scale else range(len(rows), len(rows) + len(chunk))
            for file, item in zip(files, chunk, strict=True):
                row = {name: _scalar(value) for name, value in item.items()}
                rows.append(row | ({self._image: file} if self._image else {}))
            progress.update(len(chunk))
        if not self._is_indexed:
            self._check_lengths(len(rows))
            self._refuse_random_transforms()
        frame = pd.DataFrame(rows, dtype=object)
        stated = self._named_by_part(frame)
        columns = {
            name: as_text(x) for name, x in frame.items() if x.notna().any() or name in stated
        }
        columns |= {name: as_text(map(_scalar, values)) for name, values in self._given.items()}
        notes += model_labelled(self._given, ())
        frame = pd.DataFrame(columns, range(1, len(rows) + 1))
        return Cells("The dataset", frame, notes, holds_pictures=True, stated=stated)

    def _named_by_part(self, frame: pd.DataFrame) -> dict[str, Sequence[str]]:
        """The stated names. Parts that number their values differently are numbered alike."""
        every: dict[str, list[str]] = {}
        for part, data in self._parts.items():
            rows = frame["split"] == part if len(self._parts) > 1 else slice(None)
            labels = set(frame.loc[rows, self._label]) if self._label in frame else set()
            for column, names in self._stated_names(data, labels).items():
                if column in frame:
                    known = every[column] = list(dict.fromkeys([*every.get(column, ()), *names]))
                    places = dict(enumerate(map(known.index, names)))
                    frame.loc[rows, column] = [places.get(x, x) for x in frame.loc[rows, column]]
        return dict(every)


def _spool(pictures: Iterable[Any], scale: Scale) -> list[object]:
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(partial(pixels.spool, scale=scale), pictures))


def _with_raw_files(data: Any, image: str | None) -> Any:
    """A Hugging Face dataset that gives each picture's file as it is."""
    features = getattr(data, "features", None)
    if not isinstance(features, Mapping) or getattr(data, "format", {"type": 1})["type"]:
        return data
    for name, kind in features.items():
        is_plain = getattr(kind, "decode", False) and not getattr(kind, "mode", None)
        if is_plain and (name == image or image in (None, "image")):
            data = data.cast_column(name, type(kind)(decode=False))
    return data


def _local(cell: Any) -> Any:
    """Open a Hugging Face picture that lies in an archive or on a server."""
    if isinstance(cell, Mapping) and not cell.get("bytes", True) and "://" in (cell["path"] or ""):
        import datasets

        return datasets.Image().decode_example(cell)
    return cell


def _is_picture(value: object) -> bool:
    return pixels.is_held(value) or isinstance(value, str | os.PathLike)


def _content(picture: Any) -> object:
    is_pixels = is_array(picture) or isinstance(picture, Image.Image)
    return digest(as_array(picture)) if is_pixels else picture


def _is_several(value: Any) -> bool:
    return isinstance(value, list | tuple) or math.prod(getattr(value, "shape", ())) > 1


def _spread(value: Any) -> Sequence[Any]:
    """Split a vector of metadata into as many columns."""
    is_vector = len(getattr(value, "shape", ())) == 1 and len(value) <= _MOST_METADATA
    return as_array(value).tolist() if is_vector else [value]


def _scalar(value: Any) -> Any:
    """A cell's plain value, or None if it holds several."""
    if hasattr(value, "shape"):
        value = None if _is_several(value) else value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else None


def _is_pair(data: Any) -> bool:
    """Whether it is (images, labels)."""
    if not (isinstance(data, tuple) and len(data) == 2 and torch_data.is_indexed(data[0])):
        return False
    if not isinstance(data[1], Sized) or isinstance(data[1], str | bytes | Mapping):
        return False
    first = next(iter(data[1]), None)  # type: ignore[call-overload]
    return (
        _scalar(first) is not None
        or getattr(first, "ndim", 0) == 1
        and len(data[0]) == len(data[1])
    )
