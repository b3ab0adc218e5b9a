"""Do a model's scores mean what they say? Mean score beside the true share, group by group."""

from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import refine_groups
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.uncertainty import Groups

_MOST_BINS = 8
_ROWS_PER_BIN = 20
_CAUTION = 50  # as if this many times more groups were looked at, so that 0.1% of alarms are false
_LEAST_GAP = 2  # points


def by_group(truth: np.ndarray, scores: np.ndarray, groups: Groups, among: int) -> pd.DataFrame:
    """In percent. `is_off` allows for `among` groups having been looked at."""
    share = uncertainty.share(truth, groups)
    widest = uncertainty.share(truth, groups, _CAUTION * among)
    mean = 100 * groups.mean(scores)
    is_outside = (mean < widest["low"]) | (mean > widest["high"])
    return pd.DataFrame(
        {
            "n": groups.sizes,
            "mean_score": mean,
            "share": share["value"],
            "share_low": share["low"],
            "share_high": share["high"],
            "brier": 100 * groups.mean((scores - truth) ** 2),
            "is_off": is_outside & ((mean - share["value"]).abs() >= _LEAST_GAP),
        }
    )


def curve(truth: np.ndarray, scores: np.ndarray) -> list[dict[str, Any]]:
    """The mean score and the true share, in bins of about equal size."""
    count = np.clip(len(scores) // _ROWS_PER_BIN, 1, _MOST_BINS)
    edges = np.quantile(np.sort(scores), np.arange(1, count) / count)
    above = (scores >= edges[:, None]).sum(0, dtype=np.int8)
    bins = refine_groups(np.zeros(len(scores), np.int64), above)
    groups = Groups(bins, bins.max() + 1)
    points = {"mean_score": 100 * groups.mean(scores), "share": 100 * groups.mean(truth)}
    return pd.DataFrame({"n": groups.sizes, **points}).to_dict("records")
