"""The one shape that every dataset takes: images, labels [n] and bias attributes [n, k]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.arrays import DiskArray
from gmbm_utils.files import digest


@dataclass(frozen=True)
class Schema:
    """The names behind the integer codes."""

    target: str
    classes: tuple[str, ...]
    attributes: tuple[str, ...]
    values: tuple[tuple[str, ...], ...]

    @property
    def cardinalities(self) -> list[int]:
        return [len(values) for values in self.values]

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Schema":
        values = tuple(map(tuple, saved["values"]))
        return cls(saved["target"], tuple(saved["classes"]), tuple(saved["attributes"]), values)


@dataclass(frozen=True)
class Split:
    """Some of a dataset's images, as row numbers, with their annotations."""

    rows: np.ndarray
    labels: np.ndarray
    biases: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> "Split":
        return Split(self.rows[index], self.labels[index], self.biases[index])

    def sample(self, size: int, seed: int = 0) -> "Split":
        """At most `size` rows, drawn at random and kept in order."""
        return self.take(np.sort(np.random.default_rng(seed).permutation(len(self))[:size]))


@dataclass
class Images:
    """RGB bytes [N, size, size, 3], painted or decoded only when first needed."""

    fingerprint: str
    load: Callable[[], np.ndarray | DiskArray]

    @cached_property
    def array(self) -> np.ndarray | DiskArray:
        return self.load()


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    images: Images
    train: Split
    test: Split
    note: str = ""  # how these data differ from the paper's; travels with every result

    @cached_property
    def fingerprint(self) -> str:
        splits = [array for split in (self.train, self.test) for array in vars(split).values()]
        return digest(self.images.fingerprint, vars(self.schema), *splits)

    def for_development(self) -> "Dataset":
        """Hold out a tenth of the training data, which takes the test split's place."""
        kept, held_out = development_rows(len(self.train))
        return replace(self, train=self.train.take(kept), test=self.train.take(held_out))

    def group_counts(self) -> pd.DataFrame:
        """Images per (label, attribute values) group that occurs, in each split."""
        schema = self.schema
        counts = {}
        for name, split in (("train", self.train), ("test", self.test)):
            columns = {schema.target: np.array(schema.classes)[split.labels]}
            for j, attribute in enumerate(schema.attributes):
                columns[attribute] = np.array(schema.values[j])[split.biases[:, j]]
            counts[name] = pd.DataFrame(columns).value_counts()
        return pd.DataFrame(counts).fillna(0).astype(int).sort_index()


def development_rows(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept for training and the tenth held out: the same for every method and seed."""
    order = np.random.default_rng(0).permutation(n)
    return np.sort(order[n // 10 :]), np.sort(order[: n // 10])


def group_ids(columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of an [n, k] array of codes from 0, in sorted order."""
    ids = np.zeros(len(columns), np.int64)
    for column in columns.T:
        ids = refine_groups(ids, column)
    return ids


def refine_groups(ids: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Split numbered groups by one more column. Renumbering each time avoids overflow."""
    return pd.factorize(ids * (int(column.max(initial=0)) + 1) + column, sort=True)[0]


def cross_counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The contingency table of two arrays of codes."""
    flat = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(flat, minlength=shape[0] * shape[1]).reshape(shape)
