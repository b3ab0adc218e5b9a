"""Scoring candidates by their worst joint groups, when those have few validation rows or none.

In skewed data, a row that conflicts on one attribute is nearly always aligned on the others, so
the groups that decide the worst case are almost empty. Their accuracy is therefore drawn towards
what the other groups predict, taking each attribute to shift a class's margin by its own amount.

Where a class hardly ever has a value at all, those few rows are often mislabelled, and guessing
would beat every real model on them. Such groups count for less in the score.
"""

import itertools
import math

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import ndtr

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.metrics import group_ids

_ROWS_THE_MODEL_IS_WORTH = 50
# In a small table, or with many classes, every minority has few rows. So a pair of a class and a
# value is half trusted at this share of the mean pair's rows, or at this many if that is fewer.
_SHARE_FOR_HALF_TRUST, _ROWS_FOR_HALF_TRUST = 1 / 75, 30
_MOST_COMBINATIONS = 256  # past which only the groups that occur are scored
_WORST_SHARE = 1 / 4


def margins(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The true class's logit less its best rival's."""
    is_true = np.arange(logits.shape[1]) == labels[:, None]
    return logits[is_true] - np.where(is_true, -np.inf, logits).max(1)


def _trust(sizes: np.ndarray) -> np.ndarray:
    return sizes / (sizes + min(_SHARE_FOR_HALF_TRUST * sizes.mean(), _ROWS_FOR_HALF_TRUST))


class GroupScorer:
    """Judges margins on one set of rows."""

    def __init__(self, rows: Split) -> None:
        codes = np.column_stack([rows.labels, rows.biases])
        values = [np.unique(column) for column in codes.T]
        if math.prod(map(len, values)) <= _MOST_COMBINATIONS:
            cells = np.array(list(itertools.product(*values)))
        else:
            cells = np.unique(codes, axis=0)
        self._cells = cells
        self._groups = group_ids(np.concatenate([cells, codes]))[len(cells) :]
        self._labels = rows.labels
        self.sizes = np.bincount(self._groups, minlength=len(cells))
        # One effect for each class, and one for each value of each attribute within a class.
        columns = [[0], *([0, j] for j in range(1, cells.shape[1]))]
        effects = [group_ids(cells[:, each]) for each in columns]
        pairs = effects[1:] or effects
        self._trust = np.min([_trust(np.bincount(e, self.sizes))[e] for e in pairs], axis=0)
        ones = np.ones(len(cells))
        self._design = sparse.hstack(
            [sparse.csr_array((ones, (np.arange(len(cells)), e))) for e in effects]
        ).tocsr()
        gram = self._design.T @ sparse.diags_array(self.sizes.astype(float)) @ self._design
        self._solver = splu((gram + 0.5 * sparse.eye_array(gram.shape[0])).tocsc())

    def accuracies(self, margin: np.ndarray) -> np.ndarray:
        """The estimated accuracy of each group, in percent."""
        sums = np.bincount(self._groups, margin, len(self.sizes))
        expected = self._design @ self._solver.solve(self._design.T @ sums)
        squares = np.bincount(self._labels, (margin - expected[self._groups]) ** 2)
        spread = np.sqrt(squares / np.bincount(self._labels).clip(min=1)).clip(min=1e-9)
        modelled = ndtr(expected / spread[self._cells[:, 0]])
        correct = np.bincount(self._groups, margin > 0, len(self.sizes))
        worth = _ROWS_THE_MODEL_IS_WORTH
        return 100 * (correct + worth * modelled) / (self.sizes + worth)

    def score(self, margin: np.ndarray) -> float:
        """The mean of the worst quarter of the groups, which is steadier than the one worst."""
        accuracies = self.accuracies(margin)
        usual = np.average(accuracies, weights=self._trust)
        ranked = np.sort(usual + self._trust * (accuracies - usual))
        return float(ranked[: math.ceil(_WORST_SHARE * len(ranked))].mean())
