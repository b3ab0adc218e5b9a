"""Paired differences over the test images of several folds, each of which is scored once."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

Packed = dict[str, str]  # by joint group, as "label-value-value": a 1 for each right answer
_Z = 1.959964


def packed(labels: np.ndarray, biases: np.ndarray, predictions: np.ndarray) -> Packed:
    groups = pd.Series(labels == predictions).groupby([labels, *biases.T])
    return {"-".join(map(str, key)): "".join(map(str, x.astype(int))) for key, x in groups}


def lead(
    ours: Iterable[Packed], theirs: Iterable[Packed], attributes: Sequence[int]
) -> tuple[float, float, float]:
    """The gain in unbiased accuracy, as a mean over `attributes`, and its 95% interval.

    The interval allows for which images were drawn, and not for the luck of training.
    """
    changes: dict[str, list[int]] = {}
    for one, other in zip(ours, theirs, strict=True):
        for group, answers in one.items():
            pairs = zip(answers, other[group], strict=True)
            changes.setdefault(group, []).extend(int(a) - int(b) for a, b in pairs)
    codes = pd.DataFrame([group.split("-") for group in changes])
    sizes = pd.Series(map(len, changes.values()))
    cells = [sizes.groupby([codes[0], codes[j + 1]]) for j in attributes]
    # What one image of each joint group adds to the mean over the cells.
    weights = np.mean([100 / (x.transform("sum") * x.ngroups) for x in cells], axis=0)
    gain = weights @ [sum(x) for x in changes.values()]
    # Half a changed answer each way, so that a small group with no change still has some doubt.
    variances = [len(x) * np.var(x) + len(x) / (len(x) + 2) for x in changes.values()]
    half = _Z * np.sqrt(weights**2 @ variances)
    return float(gain), float(gain - half), float(gain + half)
