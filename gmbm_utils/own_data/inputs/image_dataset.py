"""A user's checked rows as a `Dataset`, and what they should know before training on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN, Dataset, Split, cross_counts
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.images import cached_images
from gmbm_utils.core.words import quoted
from gmbm_utils.metrics import TINY_GROUP, conditional_entropy
from gmbm_utils.own_data.inputs import said, splitting
from gmbm_utils.own_data.inputs.categories import encode_subjects
from gmbm_utils.own_data.inputs.image_table import Columns, ImageRows, annotations, with_images
from gmbm_utils.own_data.inputs.reader import UserTable


def links(rows: ImageRows, columns: Columns) -> dict[str, np.ndarray]:
    """What makes rows belong together, each as a number that they share."""
    found = {"the same picture": rows.copies}
    if columns.subject:
        subjects = encode_subjects(rows.table.frame[columns.subject])
        found[f"the same {quoted(columns.subject)}"] = subjects
    return found


def with_units(split: Split, rows: ImageRows, columns: Columns) -> Split:
    """Linked among themselves alone, so that no other row can shape their folds."""
    units = splitting.units([ids[split.rows] for ids in links(rows, columns).values()])
    return replace(split, units=units)


def two_labels(rows: ImageRows, labels: np.ndarray) -> list[str]:
    frame = pd.DataFrame(
        {"copy": rows.copies, "label": labels}, rows.table.frame.index
    ).sort_index()
    torn = frame[frame.groupby("copy")["label"].transform("nunique") > 1]
    pairs = [" = ".join(map(str, each.index[:4])) for _, each in torn.groupby("copy", sort=False)]
    return [said.picture_with_two_labels(len(pairs), pairs)] if pairs else []


def to_dataset(
    rows: ImageRows, columns: Columns, seed: int, blind: bool = False, validates: bool = False
) -> tuple[Dataset, list[str]]:
    """Split the rows. A `blind` split ignores the attributes. Also returns the notes."""
    table = rows.table
    notes = list(table.notes)
    schema, everything = annotations(table, columns, notes)
    notes += two_labels(rows, everything.labels)
    linked = links(rows, columns)
    if columns.split:
        is_train, is_validation, is_test = splitting.given(table, columns.split, notes)
    else:
        groups = everything.labels if blind else everything.groups()
        is_test = splitting.seeded_test_mask(groups, list(linked.values()), seed)
        is_train, is_validation = ~is_test, np.zeros_like(is_test)
        notes.append(said.held_out("class" if blind else "group", seed, list(linked)))
    if is_validation.any() and not validates:
        notes.append(said.validation_unused(is_validation.sum()))

    trained = np.unique(everything.labels[is_train])
    is_known = np.isin(everything.labels, trained)
    if not is_known.all():
        absent = [schema.classes[y] for y in np.unique(everything.labels[~is_known])]
        notes.append(said.classes_without_training(absent, (~is_known).sum()))
        schema = replace(schema, classes=tuple(schema.classes[y] for y in trained))
        everything = replace(everything, labels=np.searchsorted(trained, everything.labels))
    is_validation = is_validation & is_known & validates
    is_test = is_test & is_known
    if len(trained) < 2 or not is_test.any():
        raise InputError(
            f"{table.name} gives {is_train.sum()} training and {is_test.sum()} test images. "
            "Training needs two classes and testing one image: add rows, or change the split."
        )
    for link, ids in linked.items():
        if len(leaked := table.frame.index[is_test & np.isin(ids, ids[is_train | is_validation])]):
            notes.append(said.leak(link, sorted(leaked)))
    seen = with_units(everything.take(is_train | is_validation), rows, columns)
    dataset = Dataset(
        schema,
        rows.images,
        seen.take(is_train[seen.rows]),
        everything.take(is_test),
        validation=seen.take(is_validation[seen.rows]) or None,
    )
    return dataset, notes + _describe(dataset)


def load(
    table: UserTable, columns: Columns, folder: Path, size: int, seed: int, cache: Path
) -> tuple[Dataset, list[str]]:
    """A dataset whose row numbers are the table's positions, and the notes."""
    rows = with_images(table, columns.image, folder, size, cache)
    back = np.argsort(table.frame.index.get_indexer(rows.table.frame.index))
    assert rows.images.files
    files = rows.images.files
    images = cached_images([files.paths[i] for i in back], size, cache, files.window)
    unsorted = replace(rows.table, frame=table.frame)
    return to_dataset(ImageRows(unsorted, images, rows.copies[back]), columns, seed)


def _describe(dataset: Dataset) -> list[str]:
    schema = dataset.schema
    notes: list[str] = [said.sizes(len(dataset.train), len(dataset.test), len(schema.classes))]
    for j, attribute in enumerate(schema.attributes):
        known = {
            name: split.take(split.biases[:, j] != UNKNOWN)
            for name, split in (("training", dataset.train), ("test", dataset.test))
        }
        labels, values = known["training"].labels, known["training"].biases[:, j]
        if len(np.unique(labels)) > 1:
            entropy = conditional_entropy(labels, np.zeros_like(labels))
            notes.append(said.gives_away(attribute, conditional_entropy(labels, values), entropy))
        for name, split in known.items():
            shape = (len(schema.classes), len(schema.values[j]))
            counts = cross_counts(split.labels, split.biases[:, j], shape)
            tiny = [
                (schema.classes[y], schema.values[j][b], counts[y, b])
                for y, b in np.argwhere(counts < TINY_GROUP)
            ]
            if tiny:
                notes.append(said.tiny_groups(attribute, name, tiny, counts.size))
    return notes
