"""The threshold that gives a wanted sensitivity or specificity."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option
from gmbm_utils.own_data.inputs.options import check_share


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

    def threshold(self, truth: np.ndarray, scores: np.ndarray, for_new_rows: bool = False) -> float:
        """The one that just reaches the share on these rows or, on average, on new ones."""
        is_positive = self.rate == "sensitivity"
        own = np.sort(scores[truth == is_positive])
        if not len(own):
            kind = "positive" if is_positive else "negative"
            raise InputError(f"{option(self.rate)} needs some {kind} rows to choose on.")
        kept = min(math.ceil(self.share * (len(own) + for_new_rows) - 1e-9), len(own))
        if is_positive:
            return float(own[-kept])
        higher = scores[scores > own[kept - 1]]
        return float(higher.min() if len(higher) else np.nextafter(own[-1], np.inf))
