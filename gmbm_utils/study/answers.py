"""Which test images each run got right, and how far a lead depends on which were drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

Packed = dict[str, str]  # by joint group, as "label-value-value": a 1 for each right answer


class ImageNoise(NamedTuple):
    """The variance that the test images add to a mean lead over some seeds."""

    by_seed: float = 0.0  # of one seed's lead: more seeds average it out
    shared: float = 0.0  # by all seeds: their spread cannot show it


def packed(labels: np.ndarray, biases: np.ndarray, predictions: np.ndarray) -> Packed:
    groups = pd.Series(labels == predictions).groupby([labels, *biases.T])
    return {"-".join(map(str, key)): "".join(map(str, x.astype(int))) for key, x in groups}


def image_noise(
    ours: Sequence[Packed],
    theirs: Sequence[Packed],
    test_sets: Sequence[str],
    attribute: int | None,
) -> ImageNoise:
    """Estimate it for unbiased accuracy: one attribute's, or else the mean over them.

    Each seed has its answers, and a name for its test images. Two or more seeds are needed.
    """
    terms, floors = zip(
        *(_terms(*pair, attribute) for pair in zip(ours, theirs, strict=True)), strict=True
    )
    seeds = range(len(terms))
    covariances = [
        terms[i] @ terms[j] if test_sets[i] == test_sets[j] else 0.0
        for i in seeds
        for j in range(i)
    ]
    shared = max(0.0, float(np.mean(covariances)))
    each = float(np.mean([x @ x for x in terms]) + np.mean(floors))
    return ImageNoise(max(0.0, each - shared), shared)


def _terms(ours: Packed, theirs: Packed, attribute: int | None) -> tuple[np.ndarray, float]:
    """What each image adds to the lead, less its group's mean; and a floor for the variance."""
    changes = [_bits(ours[group]) - _bits(theirs[group]) for group in ours]
    codes = pd.DataFrame([group.split("-") for group in ours])
    sizes = pd.Series(map(len, changes))
    columns = codes.columns[1:] if attribute is None else [attribute + 1]
    cells = [sizes.groupby([codes[0], codes[j]]) for j in columns] or [sizes.groupby(codes[0])]
    weights = np.mean([100 / (x.transform("sum") * x.ngroups) for x in cells], axis=0)
    terms = [weight * (x - x.mean()) for weight, x in zip(weights, changes, strict=True)]
    # Half a changed answer each way, so that a small group with no change still has some doubt.
    return np.concatenate(terms), float(weights**2 @ (sizes / (sizes + 2)))


def _bits(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.int8)
