"""What benchmarks' own scores share: means over the groups of a label and attribute values."""

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Split

NONE = "none"  # the block in which no attribute conflicts


def _by_group(split: Split, values: np.ndarray) -> "pd.core.groupby.SeriesGroupBy":
    return pd.Series(values).groupby([split.labels, *split.biases.T])


def block_accuracies(
    test: Split, correct: np.ndarray, attributes: tuple[str, ...]
) -> dict[str, float]:
    """The mean over a block's groups, by the attributes that conflict in it, such as "left+right".

    An attribute conflicts where its code is not the label's.
    """
    accuracies = _by_group(test, 100 * correct).mean()
    blocks = [
        "+".join(name for name, x in zip(attributes, values, strict=True) if x != label) or NONE
        for label, *values in accuracies.index
    ]
    return accuracies.groupby(np.array(blocks)).mean().to_dict()


def train_weighted(train: Split, test: Split, correct: np.ndarray) -> float:
    """The test groups' accuracies, each weighted by the group's size in training."""
    accuracies = _by_group(test, 100 * correct).mean()
    sizes = _by_group(train, train.labels).size().reindex(accuracies.index, fill_value=0)
    return float((accuracies * sizes).sum() / sizes.sum())
