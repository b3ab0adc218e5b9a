"""What a test with a positive class is judged by: its rates, its curves and its calibration."""

from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.metrics import TINY_GROUP, refine_groups
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.uncertainty import Groups

RATES = ("auroc", "sensitivity", "specificity", "ppv", "npv")
COUNTS = ("true_positives", "false_negatives", "false_positives", "true_negatives")
_ROC_POINTS = 100


def of_a_test(
    truth: np.ndarray, called: np.ndarray, ranks: np.ndarray | None, groups: Groups
) -> pd.DataFrame:
    """COUNTS, and RATES with each one's _low and _high. Only scores' `ranks` give an AUROC."""
    found = {} if ranks is None else {"auroc": uncertainty.auroc(truth, ranks, groups)}
    cells = 4 * groups.ids + 2 * ~truth + ~called
    tp, fn, fp, tn = counts = np.bincount(cells, minlength=4 * groups.count).reshape(-1, 4).T
    for name, hits, misses, among in (
        ("sensitivity", tp, fn, truth),
        ("specificity", tn, fp, ~truth),
        ("ppv", tp, fp, called),
        ("npv", tn, fn, ~called),
    ):
        if groups.subjects is None:
            found[name] = uncertainty.share_of_counts(hits, hits + misses)
        else:
            found[name] = uncertainty.share((truth == called)[among], groups.take(among))
    parts = [named(frame, name) for name, frame in found.items()]
    return pd.concat([*parts, pd.DataFrame(counts.T, columns=COUNTS)], axis=1)


def fairness_gaps(cells: pd.DataFrame, value: str) -> dict[str, float]:
    """The widest gaps between an attribute's values, with two classes. Tiny groups are left out."""
    called = cells["correct"].where(cells["label"] == 1, cells["n"] - cells["correct"])
    sums = cells.assign(called=called).groupby(value)[["called", "n"]].sum()
    shares = (100 * sums["called"] / sums["n"])[sums["n"] >= TINY_GROUP]
    large = cells[cells["n"] >= TINY_GROUP]
    errors = [large["accuracy"][large["label"] == label] for label in (0, 1)]
    gaps = [x.max() - x.min() if len(x) > 1 else np.nan for x in (shares, *errors)]
    return {"positive_rate": gaps[0], "equalised_odds": float(np.max(gaps[1:]))}


def named(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    return frame.set_axis([name, f"{name}_low", f"{name}_high"], axis=1)


def roc_curve(truth: np.ndarray, scores: np.ndarray) -> list[tuple[float, float]]:
    """Compute some points of the ROC curve in percent: false-positive rate, and sensitivity."""
    negatives, positives = np.sort(scores[~truth]), np.sort(scores[truth])
    shares = np.linspace(0, 1, _ROC_POINTS)
    cuts = np.unique([np.quantile(x, shares, method="nearest") for x in (negatives, positives)])
    above = (
        100 * (1 - np.searchsorted(x, [*cuts, np.inf]) / len(x)) for x in (negatives, positives)
    )
    return list(zip(*above, strict=True))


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
    """Report the scores' calibration on all rows, and by each attribute's values."""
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
    """Find where calibration is worst: at one value if another is far better, or overall."""

    def gap(each: dict[str, Any], end: str = "share") -> float:
        return abs(each["mean_score"] - each[end])

    places = []
    for attribute, values in found["attributes"].items():
        widest = [max(gap(x, "share_low"), gap(x, "share_high")) for x in values.values()]
        places += [
            ({attribute: value}, each)
            for value, each in values.items()
            if each["is_off"] and (min(widest) < gap(each) / 2 or not found["is_off"])
        ]
    if places:
        return max(places, key=lambda place: gap(place[1]))
    return ({}, found) if found["is_off"] else None


def by_group(truth: np.ndarray, scores: np.ndarray, groups: Groups, among: int) -> pd.DataFrame:
    """Compare each group's mean score with its share of positives.

    In percent. `is_off` allows for `among` groups having been looked at.
    """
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
