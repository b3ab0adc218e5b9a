"""Do a model's scores mean what they say? Mean score beside the true share, group by group."""

from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.metrics import refine_groups
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.uncertainty import Groups

MOST_CURVES = 6
_MOST_BINS = 8
_ROWS_PER_BIN = 20
_CAUTION = 50  # as if this many times more groups were looked at, so that 0.1% of alarms are false
_LEAST_GAP = 2  # points


def report(
    schema: Schema,
    truth: np.ndarray,
    scores: np.ndarray,
    everyone: Groups,
    by_value: dict[str, tuple[np.ndarray, Groups]],
) -> dict[str, Any]:
    """On all rows and, for each attribute, on the rows that know it."""
    among = 1 + sum(schema.cardinalities)
    (overall,) = by_group(truth, scores, everyone, among).to_dict("records")
    attributes = {}
    for names, (attribute, (known, groups)) in zip(schema.values, by_value.items(), strict=True):
        own_truth, own_scores = truth[known], scores[known]
        found = by_group(own_truth, own_scores, groups, among)
        found = found[found["n"] > 0]
        values = found.to_dict("index")
        # Curves are drawn for the values that are off, and then for the largest.
        for code in found.sort_values(["is_off", "n"], ascending=False).index[:MOST_CURVES]:
            rows = np.flatnonzero(groups.ids == code)
            values[code]["curve"] = curve(own_truth[rows], own_scores[rows])
        attributes[attribute] = {names[code]: each for code, each in values.items()}
    return overall | {"curve": curve(truth, scores), "attributes": attributes}


def worst_place(found: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]] | None:
    """Where a `report` is most off: at one value if another is far better, or else everywhere."""

    def gap(each: dict[str, Any], end: str = "share") -> float:
        return abs(each["mean_score"] - each[end])

    places = []
    for attribute, values in found["attributes"].items():
        best = min(max(gap(x, "share_low"), gap(x, "share_high")) for x in values.values())
        places += [
            ({attribute: value}, each)
            for value, each in values.items()
            if each["is_off"] and (best < gap(each) / 2 or not found["is_off"])
        ]
    if places:
        return max(places, key=lambda place: gap(place[1]))
    return ({}, found) if found["is_off"] else None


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
