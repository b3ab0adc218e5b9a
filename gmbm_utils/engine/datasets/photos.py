"""What the photograph datasets share: from lists of files to a `Dataset`."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Schema, Split
from gmbm_utils.engine.core.images import cached_images
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError


def photo_dataset(
    spec: DataSpec,
    workspace: Workspace,
    schema: Schema,
    paths: Sequence[Path],
    annotations: np.ndarray,
    is_train: np.ndarray,
    notes: Sequence[str],
) -> Dataset:
    """Make a dataset from image files and a mask of the training ones.

    `annotations` holds each file's label, then its bias attributes.
    """
    if spec.limit is not None and spec.limit < len(paths):
        kept = np.sort(np.random.default_rng(0).permutation(len(paths))[: spec.limit])
        paths, annotations, is_train = [paths[i] for i in kept], annotations[kept], is_train[kept]
        notes = [*notes, f"a random {spec.limit:,} images used"]
    if is_train.sum() < 2 or is_train.all():
        raise InputError(
            f"{spec.name} has {is_train.sum()} training and {(~is_train).sum()} test images on "
            "disk. Add images to both splits."
        )
    codes = annotations.astype(np.int64)
    everything = Split(np.arange(len(paths)), codes[:, 0], codes[:, 1:])
    images = cached_images(paths, spec.size, workspace.cache)
    train, test = everything.take(is_train), everything.take(~is_train)
    dataset = Dataset(schema, images, train, test, "; ".join(notes))
    return dataset.for_development() if spec.development else dataset


def official_dataset(
    spec: DataSpec,
    workspace: Workspace,
    schema: Schema,
    paths: Sequence[Path],
    annotations: np.ndarray,
    parts: np.ndarray,
) -> Dataset:
    """Make a dataset from image files with an official split in three.

    `parts` has 0 for training, 1 for validation and 2 for the test set.

    For development the validation rows take the test set's place, and no test file is read.
    """
    if absent := [path for path in paths if not path.is_file()]:
        raise InputError(
            f"{len(absent):,} of the images of {spec.name} are missing, such as {absent[0]}. "
            "Unpack the whole dataset."
        )
    used = np.flatnonzero(parts < (2 if spec.development else 3)).tolist()
    # The part rides along as a last attribute, so that it is sampled with its row.
    tagged = np.column_stack([annotations, parts])[used]
    whole = replace(spec, development=False)
    both = photo_dataset(
        whole, workspace, schema, [paths[i] for i in used], tagged, parts[used] == 0, []
    )
    every = both.train.joined(both.test)
    plain = replace(every, biases=every.biases[:, :-1])
    train, validation, test = (plain.take(every.biases[:, -1] == part) for part in range(3))
    if spec.development:
        return replace(both, train=train, test=validation)
    if not len(test):
        raise InputError(f"{spec.name} has no test images. Unpack the whole dataset.")
    return replace(both, train=train, test=test, validation=validation or None)


def random_train_mask(n: int) -> np.ndarray:
    """The paper's 70/30 split: scikit-learn's, with seed 42."""
    from sklearn.model_selection import train_test_split

    mask = np.zeros(n, bool)
    mask[train_test_split(np.arange(n), train_size=0.7, random_state=42)[0]] = True
    return mask


def seeded_share(n: int, share: float, seed: int) -> np.ndarray:
    """A mask over n rows that holds for `share` of them."""
    return np.random.default_rng(seed).permutation(n) < round(share * n)


def first_existing(roots: Sequence[Path], candidates: Sequence[str]) -> Path | None:
    """Find the first of some names that exists below any of the roots."""
    return next(
        (root / name for root in roots for name in candidates if (root / name).exists()), None
    )


def search_roots(data: Path, name: str) -> list[Path]:
    """The folders that may be the dataset: `data/name` in any letter case, or `data` itself."""
    named = [child for child in sorted(data.glob("*/")) if child.name.lower() == name]
    return [*named, data]


def read_csv(path: Path, **options: Any) -> pd.DataFrame:
    """A dataset's table, whatever separator, spaces and empty rows it was saved with."""
    with path.open(encoding="utf-8-sig") as stream:  # pandas' own sep=None is 20 times as slow
        separator = csv.Sniffer().sniff(stream.readline()).delimiter
    table = pd.read_csv(path, sep=separator, encoding="utf-8-sig", skipinitialspace=True, **options)
    return table.dropna(how="all").rename(columns=str.strip)


def damage_error(path: Path, fault: str) -> InputError:
    """Make the error for a dataset's file that cannot be read."""
    with path.open("rb") as stream:
        if stream.read(200).lstrip()[:1] == b"<":
            fault = "is a web page, not data"
    return InputError(f"{path} {fault}. Download it again; data/README.md lists the sources.")
