"""The one shape that every dataset takes: images, labels [n] and bias attributes [n, k]."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.core.stores import DiskArray
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import UNKNOWN, group_ids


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
    units: np.ndarray | None = None  # shared by rows that no fold may part: a subject's, or copies

    def __len__(self) -> int:
        return len(self.rows)

    def columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.rows, self.labels, self.biases

    def groups(self) -> np.ndarray:
        """Each row's joint group of label and attribute values, numbered from 0."""
        return group_ids(np.column_stack([self.labels, self.biases - UNKNOWN]))

    def joined(self, other: "Split") -> "Split":
        rows, labels, biases = map(
            np.concatenate, zip(self.columns(), other.columns(), strict=True)
        )
        if self.units is None or other.units is None:
            return Split(rows, labels, biases)
        return Split(rows, labels, biases, np.concatenate([self.units, other.units]))

    def take(self, index: np.ndarray) -> "Split":
        units = None if self.units is None else self.units[index]
        return Split(self.rows[index], self.labels[index], self.biases[index], units)

    def folds(self, count: int, seed: int) -> np.ndarray:
        return stratified_folds(self.groups(), count, seed, self.units, self.labels)

    def sample(self, size: int, seed: int = 0) -> "Split":
        """At most `size` rows, drawn at random and kept in order."""
        return self.take(np.sort(np.random.default_rng(seed).permutation(len(self))[:size]))


@dataclass(frozen=True)
class Files:
    """Photographs on disk, for backbones that decode them in their own way."""

    paths: Sequence[Path]
    size: int
    window: tuple[float, float] | None = None  # black and white, in pictures of over 8 bits
    digests: Sequence[str] | None = None  # of the content that they must still have when read

    def take(self, rows: np.ndarray) -> "Files":
        digests = self.digests and [self.digests[row] for row in rows]
        return replace(self, paths=[self.paths[row] for row in rows], digests=digests)


@dataclass
class Images:
    """RGB bytes [N, size, size, 3], painted or decoded only when first needed."""

    fingerprint: str
    load: Callable[[], np.ndarray | DiskArray]
    files: Files | None = None
    embeddings: np.ndarray | None = None  # [N, d], if the user brought them

    @cached_property
    def array(self) -> np.ndarray | DiskArray:
        return self.load()


@dataclass(frozen=True)
class Dataset:
    """Images with their classes and attributes, split for a study. `from_arrays` makes one.

    Parameters
    ----------
    schema : Schema
        The names behind the codes of classes and values.
    images : Images
        The pixels of every split, loaded when first needed.
    train, test : Split
        Row numbers in `images`, with their `labels` (n,) and `biases` (n, k).
    note : str
        How these data differ from the paper's. It travels with every result.
    validation : Split, optional
        Rows that a method may choose on, beside its own folds.
    scored : ndarray, optional
        The rows that are embedded as `predict` would. The default is the test rows.

    Examples
    --------
    >>> import numpy as np
    >>> images, rows = np.zeros((40, 28, 28, 3), np.uint8), np.arange(40)
    >>> dataset = Dataset.from_arrays(images, rows % 2, rows // 20, is_test=rows % 4 == 0)
    >>> len(dataset.train), dataset.schema.attributes
    (30, ('bias_1',))
    """

    schema: Schema
    images: Images
    train: Split
    test: Split
    note: str = ""
    validation: Split | None = None
    # A fold that stands in for the test set is not among these.
    scored: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.scored is None:
            object.__setattr__(self, "scored", self.test.rows)

    @classmethod
    def from_arrays(
        cls,
        images: ArrayLike,
        labels: ArrayLike,
        biases: ArrayLike | Mapping[str, ArrayLike],
        is_test: ArrayLike,
    ) -> "Dataset":
        """Make a dataset from arrays in memory.

        Parameters
        ----------
        images : uint8 array of shape (N, size, size, 3)
            RGB pixels.
        labels : array-like of shape (N,)
            The classes, as numbers or text.
        biases : dict of array-like, or array-like of shape (N,) or (N, k)
            The attributes' values, by name. An array's are called bias_1, bias_2 and so on.
        is_test : array-like of shape (N,)
            True for the test rows.

        Returns
        -------
        Dataset
            Its classes and values are numbered in sorted order.
        """
        pixels = np.ascontiguousarray(images)
        held_out = np.asarray(is_test, bool)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[2:] != (pixels.shape[1], 3):
            raise InputError(
                f"The images must be uint8 [N, size, size, 3], not {pixels.dtype} {pixels.shape}."
            )
        if not isinstance(biases, Mapping):
            each = np.atleast_2d(np.asarray(biases).T)
            biases = {f"bias_{j}": column for j, column in enumerate(each, 1)}
        columns = [np.asarray(column) for column in (labels, *biases.values())]
        if any(column.shape != pixels.shape[:1] for column in (*columns, held_out)):
            raise InputError(
                f"There are {len(pixels):,} images. Give as many labels, attributes and flags."
            )
        found, codes = zip(*(np.unique(c, return_inverse=True) for c in columns), strict=True)
        classes, *values = (tuple(map(str, names)) for names in found)
        every = Split(np.arange(len(pixels)), codes[0], np.column_stack(codes)[:, 1:])
        schema = Schema("label", classes, tuple(biases), tuple(values))
        return cls(
            schema,
            Images(digest(pixels), lambda: pixels),
            every.take(~held_out),
            every.take(held_out),
        )

    @cached_property
    def fingerprint(self) -> str:
        splits = (self.train, self.test, self.validation)
        arrays = [array for split in splits if split is not None for array in split.columns()]
        arrays += [split.units for split in splits if split and split.units is not None]
        return digest(self.images.fingerprint, asdict(self.schema), *arrays)

    def with_attributes(self, biases: np.ndarray) -> "Dataset":
        """Other attributes for the training rows, such as guessed ones."""
        return replace(self, train=replace(self.train, biases=biases))

    def without_attributes(self) -> "Dataset":
        """What a method that needs no bias labels is shown."""

        def blind(split: Split) -> Split:
            return replace(split, biases=split.biases[:, :0])

        return replace(
            self,
            schema=replace(self.schema, attributes=(), values=()),
            train=blind(self.train),
            test=blind(self.test),
            validation=self.validation and blind(self.validation),
        )

    def for_development(self) -> "Dataset":
        """Hold out a tenth of the training data, which takes the test split's place."""
        kept, held_out = development_rows(len(self.train))
        if self.train.units is not None:
            held_out = self.train.folds(10, 0) == 0
            kept = ~held_out
        return replace(self, train=self.train.take(kept), test=self.train.take(held_out))

    def group_counts(self) -> pd.DataFrame:
        """Images per (label, attribute values) group that occurs, in each split."""
        schema = self.schema
        counts = {}
        for name, split in (("train", self.train), ("test", self.test)):
            columns = {schema.target: np.array(schema.classes)[split.labels]}
            for j, attribute in enumerate(schema.attributes):
                columns[attribute] = np.array([*schema.values[j], "unknown"])[split.biases[:, j]]
            counts[name] = pd.DataFrame(columns).value_counts()
        return pd.DataFrame(counts).fillna(0).astype(int).sort_index()


def development_rows(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept for training and the tenth held out: the same for every method and seed."""
    order = np.random.default_rng(0).permutation(n)
    return np.sort(order[n // 10 :]), np.sort(order[: n // 10])


def leaders(units: np.ndarray | None, n: int) -> np.ndarray:
    """For each of n rows, the first row of its unit."""
    if units is None:
        return np.arange(n)
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    return first[unit_of]
