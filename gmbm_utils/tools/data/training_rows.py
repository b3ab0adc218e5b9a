"""From `Data` to the rows that train and those that test, and what to know before training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Images, Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import cached_images
from gmbm_utils.engine.core.notes import note, plural, quote, some, unused_option, warning
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError, option, short
from gmbm_utils.metrics import TINY_GROUP, UNKNOWN, conditional_entropy, cross_counts
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.marks import Marks, with_marks
from gmbm_utils.tools.data.read import read_data
from gmbm_utils.tools.data.request import NONE, Reading, Roles
from gmbm_utils.tools.data.splitting import TEST, TRAIN, VALIDATION
from gmbm_utils.tools.data.subjects import units
from gmbm_utils.tools.data.vectors import given_embeddings

MOST_CATEGORIES = 1000
MOST_ATTRIBUTES = 32
FEWEST_IN_A_CLASS = 5
QUARTERS = 4
TEST_QUARTER = 2


def usable_rows(
    source: Any,
    roles: Roles,
    reading: Reading,
    marks: Marks | None = None,
    embeddings: Any = None,
    watch: Callable[[list[Any]], None] | None = None,
) -> Data:
    """The rows to learn from, each with its image or its row of `embeddings`.

    A dataset that is given to `watch` is seen by that alone, and its pictures are not kept.
    """
    keeps_pictures = embeddings is None and watch is None
    data = read_data(
        source, roles, reading, every_column=bool(marks), watch=watch, keeps_pictures=keeps_pictures
    )
    data = trainable(with_marks(data, marks) if marks else data)
    if embeddings is None:
        return data if watch and data.held else data.with_images()
    for name in [name for name in ("images", "skip_unreadable") if getattr(reading, name)]:
        data.notes.append(unused_option(name, "with embeddings, since no image is opened"))
    return data.with_vectors(given_embeddings(embeddings, data.source_rows)[data.places])


def trainable(data: Data) -> Data:
    """Drop the attributes that never vary, and refuse a column that cannot be learnt from."""
    schema = data.schema
    if len(schema.attributes) > MOST_ATTRIBUTES:
        raise InputError(
            f"That is over the limit of {MOST_ATTRIBUTES} attributes. Give {option('bias')} fewer."
        )
    for name, values in [
        (schema.target, schema.classes),
        *zip(schema.attributes, schema.values, strict=True),
    ]:
        if len(values) > MOST_CATEGORIES or (name == schema.target and len(values) < 2):
            raise InputError(
                f"{data.cells.name}: {quote(name)} has {len(values):,} distinct values, but needs "
                f"from 2 to {MOST_CATEGORIES:,}. Check that it is the right column."
            )
    if strays := [schema.classes[y] for y in stray_classes(data.labels)]:
        text = (
            f"{quote(schema.target)} has classes with hardly any rows: "
            f"{some(map(quote, strays))}. If they are strays, name them with {option('missing')}."
        )
        data.notes.append(warning("stray_classes", text, column=schema.target, classes=strays))
    kept = [j for j, values in enumerate(schema.values) if len(values) > 1]
    for name in [name for j, name in enumerate(schema.attributes) if j not in kept]:
        text = f"{quote(name)} is the same on every row, so it was left out."
        data.notes.append(note("constant_attribute", text, attribute=name))
    names = tuple(schema.attributes[j] for j in kept)
    schema = replace(schema, attributes=names, values=tuple(schema.values[j] for j in kept))
    return replace(data, schema=schema, biases=data.biases[:, kept])


def stray_classes(labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels, minlength=1)
    return np.flatnonzero(sizes < min(FEWEST_IN_A_CLASS, sizes.max() / 10))


def without_leaks(data: Data) -> Data:
    """Drop the rows that share a subject or a picture with a test row, and sort the rest."""
    data = data.in_content_order()
    _note_two_labels(data)
    if data.parts is None:
        return data
    is_test = data.parts == TEST
    is_kept = np.ones(len(data), bool)
    for link, ids in data.links.items():
        leaks = is_kept & ~is_test & np.isin(ids, ids[is_test])
        if rows := sorted(data.cells.frame.index[leaks]):
            text = (
                f"Left {plural(len(rows), 'row')} out of training for having {link} as a test row "
                f"(rows {some(rows)}). The test set stays whole."
            )
            data.notes.append(note("leak", text, link=link, rows=rows))
            is_kept &= ~leaks
    if TRAIN in data.parts and TRAIN not in data.parts[is_kept]:
        raise InputError(
            f"{data.cells.name}: every training row has {' or '.join(data.links)} as a test row, "
            f"so none is left to train on. Pass {option('split', NONE)} for a split that keeps "
            f"them together, or {option('subject', NONE)} if those are no subjects."
        )
    return data.take(is_kept)


def _note_two_labels(data: Data) -> None:
    """Warn of the very same pixels under two labels.

    Of the very same pixels. Pictures that are only alike may differ in what the class is.
    """
    copies = data.contents if data.looks is None else data.looks["pixels"]
    frame = pd.DataFrame(
        {"copy": copies, "label": data.labels}, data.cells.frame.index
    ).sort_index()
    torn = frame[frame.groupby("copy")["label"].transform("nunique") > 1]
    if rows := [" = ".join(map(str, x.index[:4])) for _, x in torn.groupby("copy", sort=False)]:
        text = (
            f"the same picture stands under different labels, {plural(len(rows), 'time')}: rows "
            f"{some(rows, 10)}. Correct or remove them."
        )
        data.notes.append(warning("picture_with_two_labels", text, pictures=len(rows), rows=rows))


def annotations(data: Data, rows: np.ndarray | None = None) -> Split:
    """Make a `Split` of some rows.

    Rows are linked among themselves alone, so that no other can shape their folds.
    """
    rows = np.arange(len(data)) if rows is None else np.flatnonzero(rows)
    linked = units([ids[rows] for ids in data.links.values()])
    return Split(rows, data.labels[rows], data.biases[rows], linked)


def quarters(data: Data, seed: int, is_blind: bool) -> np.ndarray:
    """Four folds of each group or, if it `is_blind` to the attributes, of each class."""
    every = annotations(data)
    return (replace(every, biases=every.biases[:, :0]) if is_blind else every).folds(QUARTERS, seed)


def split_up(data: Data, seed: int, is_blind: bool) -> Data:
    """Give each row a part: the user's, or else about a quarter is held out."""
    data = without_leaks(data)
    parts = data.parts
    if parts is None:
        parts = np.where(quarters(data, seed, is_blind) == TEST_QUARTER, TEST, TRAIN)
        by = "class" if is_blind else "group"
        rows = int((parts == TEST).sum())
        text = (
            f"Held out {rows:,} of the {len(data):,} rows ({rows / len(data):.0%}) with seed "
            f"{seed}, keeping together rows with {' or '.join(data.links)}. Each {by} gave as even "
            "a share as that allows."
        )
        facts = {"by": by, "seed": seed, "links": list(data.links), "rows": rows}
        data.notes.append(note("held_out", text, **facts))
    data = replace(data, parts=parts)
    learnt = np.unique(data.labels[parts == TRAIN])
    is_learnt = np.isin(data.labels, learnt)
    if len(learnt) < 2 or TEST not in parts[is_learnt]:
        raise InputError(
            f"{data.cells.name} gives {(parts == TRAIN).sum()} training and "
            f"{(parts == TEST).sum()} test images. Training needs two classes and testing one "
            f"image: add rows, or change {option('split')} or {option('subject')}."
        )
    if absent := [data.schema.classes[y] for y in np.unique(data.labels[~is_learnt])]:
        rows = (~is_learnt).sum()
        text = (
            f"left out {plural(rows, 'row')} of {some(map(quote, absent))}: a class with no "
            "training row cannot be learnt."
        )
        data.notes.append(warning("classes_without_training", text, classes=absent, rows=rows))
    return with_classes(data.take(is_learnt), learnt)


def with_classes(data: Data, kept: np.ndarray) -> Data:
    """Number the labels among the `kept` classes, which must be all that the rows have."""
    schema = replace(data.schema, classes=tuple(data.schema.classes[y] for y in kept))
    return replace(data, schema=schema, labels=np.searchsorted(kept, data.labels))


def as_dataset(data: Data, size: int | None = None) -> Dataset:
    """Make the engine's dataset from `data` that was split up. Only images need a `size`."""
    assert data.parts is not None and data.contents is not None
    if (vectors := data.vectors) is not None:
        images = Images(digest(vectors), lambda: vectors, embeddings=vectors)
    else:
        assert size is not None
        images = cached_images(data.paths, size, Workspace.locate().cache, data.window)
    seen = annotations(data, data.parts != TEST)
    test = np.flatnonzero(data.parts == TEST)
    return Dataset(
        data.schema,
        images,
        seen.take(data.parts[seen.rows] == TRAIN),
        Split(test, data.labels[test], data.biases[test]),
        validation=seen.take(data.parts[seen.rows] == VALIDATION) or None,
    )


def notes_on(dataset: Dataset) -> list[str]:
    """Word a dataset's sizes, each shortcut's strength, and the groups that are small."""
    schema, train, test = dataset.schema, len(dataset.train), len(dataset.test)
    text = f"{train:,} training and {plural(test, 'test image')}, in {len(schema.classes)} classes."
    notes: list[str] = [note("sizes", text, train=train, test=test, classes=len(schema.classes))]
    for j, attribute in enumerate(schema.attributes):
        known = {
            name: split.take(split.biases[:, j] != UNKNOWN)
            for name, split in (("training", dataset.train), ("test", dataset.test))
        }
        labels, values = known["training"].labels, known["training"].biases[:, j]
        if len(np.unique(labels)) > 1:
            entropy = conditional_entropy(labels, np.zeros_like(labels))
            left = conditional_entropy(labels, values)
            pairs = cross_counts(values, labels, (values.max() + 1, labels.max() + 1))
            named, guessed = pairs.max(1).sum() / len(labels), pairs.sum(0).max() / len(labels)
            text = (
                f"{quote(attribute)} alone names the class of {named:.0%} of the training images, "
                f"where guessing names {guessed:.0%}."
            )
            notes.append(note("gives_away", text, attribute=attribute, left=left, entropy=entropy))
        for part, split in known.items():
            shape = (len(schema.classes), len(schema.values[j]))
            counts = cross_counts(split.labels, split.biases[:, j], shape)
            tiny = [
                (schema.classes[y], schema.values[j][b], counts[y, b])
                for y, b in np.argwhere(counts < TINY_GROUP)
            ]
            if tiny:
                examples = ", ".join(f"{short(y)} with {short(b)}: {n}" for y, b, n in tiny[:4])
                text = (
                    f"{len(tiny)} of {counts.size} groups of {quote(attribute)} have under "
                    f"{TINY_GROUP} {part} images ({examples})."
                )
                facts = {"attribute": attribute, "part": part, "tiny": tiny, "groups": counts.size}
                notes.append(warning("tiny_groups", text, **facts))
    return notes
