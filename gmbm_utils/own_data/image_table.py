"""A user's table of images as a `Dataset`, and what they should know before training on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmbm_utils.core.dataset import Dataset, Schema, Split, cross_counts, group_ids
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest
from gmbm_utils.core.images import cached_images
from gmbm_utils.metrics import conditional_entropy
from gmbm_utils.own_data.categories import Bins, encode, encode_attributes, number
from gmbm_utils.own_data.reader import UserTable, fold

TINY_GROUP = 10
MOST_CATEGORIES = 1000
_TRAIN, _VALIDATION, _TEST = 0, 1, 2
_SPLIT_WORDS = {
    **dict.fromkeys(("0", "train", "training"), _TRAIN),
    **dict.fromkeys(("1", "val", "valid", "validation", "dev"), _VALIDATION),
    **dict.fromkeys(("2", "test", "testing"), _TEST),
}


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

    def names(self) -> list[str]:
        names = [self.image, self.label, *self.biases]
        if len(set(names)) < len(names):
            raise InputError("The image, label and bias columns must all differ.")
        return names + [name for name in (self.split, self.subject) if name]


def load(
    table: UserTable, columns: Columns, folder: Path, size: int, seed: int, cache: Path
) -> tuple[Dataset, list[str]]:
    """Decode every image, and split the rows. Also returns the findings, one line each."""
    notes, frame = list(table.notes), table.frame
    classes = encode(columns.label, [frame[columns.label]], notes)
    (biases,), values = encode_attributes(
        [table], columns.biases, columns.bins, columns.categorical, notes
    )
    schema = Schema(columns.label, classes.names, tuple(columns.biases), values)
    for name, names in (
        (schema.target, schema.classes),
        *zip(schema.attributes, values, strict=True),
    ):
        if not 2 <= len(names) <= MOST_CATEGORIES:
            raise InputError(
                f"{table.name}: '{name}' has {len(names):,} distinct values, but needs from 2 to "
                f"{MOST_CATEGORIES:,}. Check that it is the right column."
            )
    paths = [_path(folder, text) for text in frame[columns.image]]
    images = cached_images(paths, size, cache)
    _ = images.array  # lists every unreadable file now, before any training

    everything = Split(np.arange(len(frame)), classes.codes[0], biases)
    links = {"the same bytes": pd.factorize(pd.Series(map(file_digest, paths)))[0]}
    if columns.subject:
        links[f"the same '{columns.subject}'"] = encode(
            columns.subject, [frame[columns.subject]], notes
        ).codes[0]
    if columns.split:
        is_train, is_test = _given_split(table, columns.split, notes)
    else:
        is_test = _seeded_test_mask(everything, list(links.values()), seed)
        is_train = ~is_test
        notes.append(
            f"Held out a quarter of each group with seed {seed}, keeping together rows with "
            f"{' or '.join(links)}."
        )
    if len(np.unique(everything.labels[is_train])) < 2 or not is_test.any():
        raise InputError(
            f"{table.name} gives {is_train.sum()} training and {is_test.sum()} test images. "
            "Training needs two classes and testing one image: add rows, or change the split."
        )
    for shared, ids in links.items():
        if len(leaked := frame.index[is_test & np.isin(ids, ids[is_train])]):
            notes.append(
                f"Warning: a leak. {len(leaked):,} test images have {shared} as a training image "
                f"(rows {', '.join(map(str, leaked[:10]))}), so the scores will be too high."
            )
    dataset = Dataset(schema, images, everything.take(is_train), everything.take(is_test))
    return dataset, notes + _describe(dataset)


def _path(folder: Path, text: str) -> Path:
    path = folder / Path(text).expanduser()
    # A table made on Windows separates folders with backslashes.
    return folder / text.replace("\\", "/") if "\\" in text and not path.exists() else path


def _given_split(table: UserTable, column: str, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    def part(text: str) -> int | None:
        value = number(text)
        return _SPLIT_WORDS.get(fold(text) if value is None else f"{float(value):g}")

    parts = table.parsed(column, part, "Use train, val and test, or 0, 1 and 2.")
    train, validation, test = ((parts == code).to_numpy() for code in (_TRAIN, _VALIDATION, _TEST))
    if not test.any():
        notes.append(f"'{column}' has no test rows, so its validation rows are scored.")
        return train, validation
    if validation.any():
        notes.append(f"{validation.sum():,} validation rows are not used: the last epoch is kept.")
    return train, test


def _seeded_test_mask(rows: Split, links: list[np.ndarray], seed: int) -> np.ndarray:
    """Every fourth unit of each group, where a unit is a set of rows that must stay together."""
    n = len(rows)
    firsts = np.concatenate([np.unique(ids, return_index=True)[1][ids] for ids in links])
    graph = coo_array((np.ones(len(firsts)), (np.tile(np.arange(n), len(links)), firsts)), (n, n))
    units = connected_components(graph, directed=False)[1]
    groups = group_ids(np.column_stack([rows.labels, rows.biases]))[
        np.unique(units, return_index=True)[1]
    ]
    order = np.lexsort([np.random.default_rng(seed).random(len(groups)), groups])
    return np.isin(units, order[2::4])


def _describe(dataset: Dataset) -> list[str]:
    schema, train = dataset.schema, dataset.train
    entropy = conditional_entropy(train.labels, np.zeros_like(train.labels))
    lines = [
        f"{len(train):,} training and {len(dataset.test):,} test images, in {len(schema.classes)} "
        "classes."
    ]
    for j, attribute in enumerate(schema.attributes):
        left = conditional_entropy(train.labels, train.biases[:, j])
        lines.append(
            f"'{attribute}' gives away {1 - left / entropy:.0%} of the label: H(Y|B) = {left:.2f} "
            f"of {entropy:.2f} bits."
        )
        for name, split in (("training", train), ("test", dataset.test)):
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
