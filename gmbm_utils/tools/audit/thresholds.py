"""The threshold that gives a wanted sensitivity or specificity."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.arguments import check_share

_FOLDS = 10


@dataclass(frozen=True)
class Target:
    rate: Literal["sensitivity", "specificity"]
    share: float

    @classmethod
    def of(cls, sensitivity: float | None, specificity: float | None) -> "Target | None":
        check_share("sensitivity", sensitivity)
        check_share("specificity", specificity)
        if sensitivity is not None and specificity is not None:
            raise InputError(
                f"One threshold sets both {option('sensitivity')} and {option('specificity')}. "
                "Give one of them."
            )
        if sensitivity is not None:
            return cls("sensitivity", float(sensitivity))
        return None if specificity is None else cls("specificity", float(specificity))

    def check(self, truth: np.ndarray) -> None:
        """A new row falls beyond all of n earlier ones once in n + 1 times."""
        kind = "positive" if self.rate == "sensitivity" else "negative"
        rows = int(np.sum(truth == (kind == "positive")))
        if self.share > rows / (rows + 1):
            raise InputError(
                f"The threshold would be chosen on {rows:,} {kind} rows, which support a "
                f"{self.rate} of {math.floor(1000 * rows / (rows + 1)) / 1000:g} at most, and not "
                f"{self.share:g}. Lower {option(self.rate)}, or add {kind} rows."
            )

    def threshold(self, truth: np.ndarray, scores: np.ndarray) -> float:
        """The one that, on average, just reaches the share on new rows."""
        is_positive = self.rate == "sensitivity"
        own = np.sort(scores[truth == is_positive])
        if not len(own):
            raise InputError(
                f"{option(self.rate)} needs rows of both classes, of several subjects."
            )
        kept = min(math.ceil(self.share * (len(own) + 1) - 1e-9), len(own))
        if is_positive:
            return float(own[-kept])
        higher = scores[scores > own[kept - 1]]
        return float(higher.min() if len(higher) else np.nextafter(own[-1], np.inf))

    def cross_fitted(
        self, truth: np.ndarray, scores: np.ndarray, subjects: np.ndarray | None
    ) -> np.ndarray:
        """For each row, the threshold that was chosen without its fold."""
        self.check(truth)
        order = np.lexsort([scores, truth])  # so that the rows' order changes nothing
        folds = np.empty(len(order), np.int64)
        units = None if subjects is None else subjects[order]
        folds[order] = stratified_folds(truth[order], _FOLDS, 0, units)
        chosen = [self.threshold(truth[folds != k], scores[folds != k]) for k in range(_FOLDS)]
        return np.array(chosen)[folds]
