"""A user's table of images as a `Dataset`, and what they should know before training on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN, Dataset, Images, Schema, Split, cross_counts
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest
from gmbm_utils.core.images import cached_images, listed, unreadable
from gmbm_utils.metrics import TINY_GROUP, conditional_entropy
from gmbm_utils.own_data.inputs import image_paths, splitting
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.categories import Bins, encode, encode_attributes, encode_subjects
from gmbm_utils.own_data.inputs.reader import Source, UserTable, read_cells, some
from gmbm_utils.own_data.inputs.survey import survey

MOST_CATEGORIES = 1000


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

    def names(self) -> list[str]:
        names = [self.image, self.label, *self.biases]
        if len(set(names)) < len(names):
            raise InputError("The image, label and bias columns must all differ.")
        return names + [name for name in (self.split, self.subject) if name]


@dataclass(frozen=True)
class ImageRows:
    """A table's usable rows, sorted by their images' content so that its order changes nothing."""

    table: UserTable
    images: Images
    copies: np.ndarray  # shared by the rows that show one picture
    thumbnails: np.ndarray | None = None


def read(source: Source, columns: Columns, others: bool = False) -> tuple[UserTable, Columns, Path]:
    """Every row of a table or of a folder of classes, and the folder that its paths start from."""
    if isinstance(source, pd.DataFrame):
        return read_cells(source, columns.names(), others), columns, Path.cwd()
    path = Path(source).expanduser()
    if not path.is_dir():
        return read_cells(path, columns.names(), others), columns, path.parent
    if columns.biases or columns.split or columns.subject:
        raise InputError(
            f"{path} is a folder, which gives images and classes alone. For --bias, --split or "
            "--subject a table is needed, with one row per image."
        )
    frame, notes = image_paths.class_folders(path, columns.image, columns.label)
    columns = replace(columns, split="split" if len(frame.columns) > 2 else None)
    return UserTable(str(path), read_cells(frame, list(frame)).frame, notes), columns, path


def usable(table: UserTable, columns: Columns, blanks: Blanks) -> UserTable:
    """The rows that `blanks` keeps. A bad column is refused here, before any image is opened."""
    blanks.check(columns.names())
    required = [name for name in (columns.image, columns.split) if name]
    kept = blanks.settle(table, [columns.label], columns.biases, required)
    annotations(kept, columns, [])
    return kept


def with_images(
    table: UserTable,
    column: str,
    folder: Path,
    size: int,
    cache: Path,
    search: Sequence[Path] = (),
    skip_unreadable: bool = False,
) -> ImageRows:
    """Find and check every image."""
    paths = image_paths.locate(table.frame[column], folder, search)
    seen = survey(paths, cache)
    notes = [*table.notes, *seen.notes()]
    if seen.faults and not (skip_unreadable and seen.readable.any()):
        remedy = "Replace them, or pass --skip-unreadable"
        if any(fault.endswith(": missing") for fault in seen.faults):
            remedy = "If they lie elsewhere, pass --images DIR; to go without, --skip-unreadable"
        raise unreadable(seen.faults, len(paths), remedy)
    if seen.faults:
        notes.append(f"Skipped {len(seen.faults):,} unreadable images:{listed(seen.faults)}")
    order = _sorted(table.frame[seen.readable], seen.digests)
    kept = np.flatnonzero(seen.readable)[order]
    images = cached_images([paths[i] for i in kept], size, cache, seen.window())
    table = replace(table, frame=table.frame.iloc[kept], notes=notes)
    return ImageRows(table, images, seen.copies()[order], seen.looks["thumbnail"][order])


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


def annotations(table: UserTable, columns: Columns, notes: list[str]) -> tuple[Schema, Split]:
    """The classes and attributes of every row."""
    is_exact = columns.label in columns.as_written
    classes = encode(columns.label, [table.frame[columns.label]], notes, is_exact, True)
    (biases,), values = encode_attributes(
        [table], columns.biases, columns.bins, columns.categorical, notes, columns.as_written
    )
    schema = Schema(columns.label, classes.names, tuple(columns.biases), values)
    for name, names in zip([columns.label, *columns.biases], [classes.names, *values], strict=True):
        if not 2 <= len(names) <= MOST_CATEGORIES:
            raise InputError(
                f"{table.name}: '{name}' has {len(names):,} distinct values, but needs from 2 to "
                f"{MOST_CATEGORIES:,}. Check that it is the right column."
            )
    if set(classes.names) == {"-1", "0", "1"}:
        notes.append(
            f"Warning: '{columns.label}' has -1 beside 0 and 1, and it trains as a third class. "
            "If it means uncertain, pass --missing=-1."
        )
    return schema, Split(np.arange(len(biases)), classes.codes[0].copy(), biases)


def to_dataset(
    rows: ImageRows, columns: Columns, seed: int, blind: bool = False, validates: bool = False
) -> tuple[Dataset, list[str]]:
    """Split the rows. A `blind` split ignores the attributes. Also returns the findings."""
    table = rows.table
    notes = list(table.notes)
    schema, everything = annotations(table, columns, notes)
    links = {"the same picture": rows.copies}
    if columns.subject:
        links[f"the same '{columns.subject}'"] = encode_subjects(table.frame[columns.subject])
    if columns.split:
        is_train, is_validation, is_test = splitting.given(table, columns.split, notes)
    else:
        groups = everything.labels if blind else everything.groups()
        is_test = splitting.seeded_test_mask(groups, list(links.values()), seed)
        is_train, is_validation = ~is_test, np.zeros_like(is_test)
        notes.append(
            f"Held out a quarter of each {'class' if blind else 'group'} with seed {seed}, "
            f"keeping together rows with {' or '.join(links)}."
        )
    if is_validation.any() and not validates:
        notes.append(f"{is_validation.sum():,} validation rows are not used by this method.")
    is_validation = is_validation & validates
    if len(np.unique(everything.labels[is_train])) < 2 or not is_test.any():
        raise InputError(
            f"{table.name} gives {is_train.sum()} training and {is_test.sum()} test images. "
            "Training needs two classes and testing one image: add rows, or change the split."
        )
    for shared, ids in links.items():
        if len(leaked := table.frame.index[is_test & np.isin(ids, ids[is_train | is_validation])]):
            notes.append(
                f"Warning: a leak. {len(leaked):,} test images have {shared} as a training image "
                f"(rows {some(sorted(leaked), 10)}), so the scores will be too high."
            )
    dataset = Dataset(
        schema,
        rows.images,
        everything.take(is_train),
        everything.take(is_test),
        validation=everything.take(is_validation) if is_validation.any() else None,
    )
    return dataset, notes + _describe(dataset)


def load(
    table: UserTable, columns: Columns, folder: Path, size: int, seed: int, cache: Path
) -> tuple[Dataset, list[str]]:
    """A dataset whose row numbers are the table's positions, and the findings, one line each."""
    rows = with_images(table, columns.image, folder, size, cache)
    back = np.argsort(table.frame.index.get_indexer(rows.table.frame.index))
    assert rows.images.files
    files = rows.images.files
    images = cached_images([files.paths[i] for i in back], size, cache, files.window)
    unsorted = replace(rows.table, frame=table.frame)
    return to_dataset(ImageRows(unsorted, images, rows.copies[back]), columns, seed)


def _describe(dataset: Dataset) -> list[str]:
    schema, train = dataset.schema, dataset.train
    lines = [
        f"{len(train):,} training and {len(dataset.test):,} test images, in {len(schema.classes)} "
        "classes."
    ]
    for j, attribute in enumerate(schema.attributes):
        known = {
            name: split.take(split.biases[:, j] != UNKNOWN)
            for name, split in (("training", train), ("test", dataset.test))
        }
        labels, values = known["training"].labels, known["training"].biases[:, j]
        if len(np.unique(labels)) > 1:
            entropy = conditional_entropy(labels, np.zeros_like(labels))
            left = conditional_entropy(labels, values)
            lines.append(
                f"'{attribute}' gives away {1 - left / entropy:.0%} of the label: H(Y|B) = "
                f"{left:.2f} of {entropy:.2f} bits."
            )
        for name, split in known.items():
            counts = cross_counts(
                split.labels, split.biases[:, j], (len(schema.classes), len(schema.values[j]))
            )
            if len(tiny := np.argwhere(counts < TINY_GROUP)):
                examples = ", ".join(
                    f"{schema.classes[y]} with {schema.values[j][b]}: {counts[y, b]}"
                    for y, b in tiny[:4]
                )
                lines.append(
                    f"Warning: {len(tiny)} of {counts.size} groups of '{attribute}' have under "
                    f"{TINY_GROUP} {name} images, and {(counts == 0).sum()} have none "
                    f"({examples})."
                )
    return lines
