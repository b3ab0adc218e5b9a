"""A user's table of images, read and checked row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Images, Schema, Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest
from gmbm_utils.core.images import Fault, cached_images
from gmbm_utils.core.words import option
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.own_data.inputs import image_paths, said, splitting
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.categories import (
    Bins,
    check_for_lists,
    encode,
    encode_attributes,
)
from gmbm_utils.own_data.inputs.folder_layout import class_folders
from gmbm_utils.own_data.inputs.options import TableOptions
from gmbm_utils.own_data.inputs.reader import Source, UserTable, read_cells
from gmbm_utils.own_data.inputs.survey import partly_read, skipped, survey

MOST_CATEGORIES = 1000
FEWEST_IN_A_CLASS = 5


@dataclass(frozen=True)
class Columns:
    """What each column of the table is for."""

    image: str
    label: str
    biases: Sequence[str]
    split: str | None = None
    subject: str | None = None
    bins: Bins | None = None
    categorical: Sequence[str] = ()
    as_written: Sequence[str] = ()
    hold_out: str | None = None
    answers: str | None = None  # a model's predictions or scores

    def names(self) -> list[str]:
        names = [self.image, self.label, *self.biases]
        if len(set(names)) < len(names):
            raise InputError("The image, label and bias columns must all differ.")
        return names + [
            name for name in (self.split, self.subject, self.hold_out, self.answers) if name
        ]


@dataclass(frozen=True)
class ImageRows:
    """A table's usable rows, sorted by their images' content so that its order changes nothing."""

    table: UserTable
    images: Images
    copies: np.ndarray  # shared by the rows that show one picture
    thumbnails: np.ndarray | None = None


def read(
    source: Source, columns: Columns, others: bool = False, encoding: str | None = None
) -> tuple[UserTable, Columns, Path]:
    """Every row of a table or of a folder of classes, and the folder that its paths start from."""
    if isinstance(source, pd.DataFrame) or not (path := Path(source).expanduser()).is_dir():
        home = Path.cwd() if isinstance(source, pd.DataFrame) else path.parent
        return read_cells(source, columns.names(), others, encoding, columns.image), columns, home
    if columns.biases or columns.split or columns.subject or columns.hold_out or columns.answers:
        raise InputError(
            f"{path} is a folder, which gives images and classes alone. For {option('bias')}, "
            f"{option('split')} or any other column a table is needed, with one row per image."
        )
    frame, notes = class_folders(path, columns.image, columns.label)
    columns = replace(columns, split="split" if len(frame.columns) > 2 else None)
    return UserTable(str(path), read_cells(frame, list(frame)).frame, notes), columns, path


def usable(table: UserTable, columns: Columns, blanks: Blanks) -> UserTable:
    """The rows that `blanks` keeps. A bad column is refused here, before any image is opened."""
    blanks.check(columns.names())
    required = [name for name in (columns.image, columns.split, columns.answers) if name]
    kept = blanks.settle(table, [columns.label], columns.biases, required)
    used = replace(table, frame=table.frame[list(dict.fromkeys(columns.names()))])
    kept.notes.extend(blanks.idle([used], [columns.label, *columns.biases]))
    annotations(kept, columns, [])
    return kept


def training_rows(table: UserTable, columns: Columns) -> np.ndarray | None:
    """The user's own, on which alone a scale or a bin's edge may depend."""
    return splitting.given(table, columns.split, [])[0] if columns.split else None


def with_images(
    table: UserTable,
    column: str,
    folder: Path,
    size: int,
    cache: Path,
    search: Sequence[Path] = (),
    skip_unreadable: bool = False,
    scaled_on: np.ndarray | None = None,
) -> ImageRows:
    """Find and check every image."""
    paths = image_paths.locate(table.frame[column], folder, search)
    seen = survey(paths, cache)
    remedy = "Replace them, or"
    if any(isinstance(fault, Fault) and fault.is_missing for fault in seen.faults):
        remedy = f"If they lie elsewhere, name that folder with {option('images')}; to go without,"
    left_out = skipped(seen.faults, len(paths), skip_unreadable, remedy)
    window = seen.window(None if scaled_on is None else scaled_on[seen.readable])
    notes = [*table.notes, *seen.notes(window), *partly_read(paths), *left_out]
    order = _sorted(table.frame[seen.readable], seen.digests)
    kept = np.flatnonzero(seen.readable)[order]
    images = cached_images([paths[i] for i in kept], size, cache, window)
    table = replace(table, frame=table.frame.iloc[kept], notes=notes)
    return ImageRows(table, images, seen.copies()[order], seen.looks["thumbnail"][order])


def checked_rows(
    table: UserTable,
    columns: Columns,
    home: Path,
    options: TableOptions,
    size: int,
    vectors: np.ndarray | None = None,
) -> ImageRows:
    """From every row as it was read to the usable ones, with their images or their `vectors`."""
    kept = usable(table, columns, options.blanks)
    if vectors is None:
        search = image_paths.folders(options.images)
        return with_images(
            *(kept, columns.image, home, size, Workspace.locate().cache, search),
            *(options.skip_unreadable, training_rows(kept, columns)),
        )
    for name in ("images", "skip_unreadable"):
        if getattr(options, name):
            kept.notes.append(said.unused_option(name, "with embeddings, since no image is opened"))
    return with_vectors(kept, vectors[table.frame.index.isin(kept.frame.index)])


def with_vectors(table: UserTable, vectors: np.ndarray) -> ImageRows:
    """`vectors` has one row for each of the table's, and no image is opened."""
    digests = np.array([digest(vector) for vector in vectors])
    order = _sorted(table.frame, digests)
    vectors = vectors[order]
    images = Images(digest(digests[order]), lambda: vectors, embeddings=vectors)
    copies = np.unique(digests[order], return_inverse=True)[1]
    return ImageRows(replace(table, frame=table.frame.iloc[order]), images, copies)


def _sorted(frame: pd.DataFrame, digests: np.ndarray) -> np.ndarray:
    cells = [pd.factorize(column, sort=True)[0] for _, column in frame.items()]
    return np.lexsort([*reversed(cells), digests])


def stray_classes(labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels, minlength=1)
    return np.flatnonzero(sizes < min(FEWEST_IN_A_CLASS, sizes.max() / 10))


def annotations(table: UserTable, columns: Columns, notes: list[str]) -> tuple[Schema, Split]:
    """The classes and attributes of every row."""
    is_exact = columns.label in columns.as_written
    classes = encode(columns.label, [table.frame[columns.label]], notes, is_exact, True)
    (biases,), values = encode_attributes(
        *([table], columns.biases, columns.bins, columns.categorical, notes),
        *(columns.as_written, training_rows(table, columns)),
    )
    schema = Schema(columns.label, classes.names, tuple(columns.biases), values)
    for name, names in zip([columns.label, *columns.biases], [classes.names, *values], strict=True):
        if not 2 <= len(names) <= MOST_CATEGORIES:
            raise InputError(
                f"{table.name}: '{name}' has {len(names):,} distinct values, but needs from 2 to "
                f"{MOST_CATEGORIES:,}. Check that it is the right column."
            )
    if set(classes.names) == {"-1", "0", "1"}:
        notes.append(said.third_class(columns.label))
    check_for_lists(columns.label, classes.names, notes)
    if len(strays := stray_classes(classes.codes[0])):
        notes.append(said.stray_classes(columns.label, [classes.names[y] for y in strays]))
    return schema, Split(np.arange(len(biases)), classes.codes[0].copy(), biases)
