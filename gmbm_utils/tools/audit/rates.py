"""Accuracy and, with a positive class, the rates and counts of a diagnostic test, by group."""

import numpy as np
import pandas as pd

from gmbm_utils.metrics import TINY_GROUP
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
    """Some of its points, in percent: false alarms among the negatives, and sensitivity."""
    negatives, positives = np.sort(scores[~truth]), np.sort(scores[truth])
    shares = np.linspace(0, 1, _ROC_POINTS)
    cuts = np.unique([np.quantile(x, shares, method="nearest") for x in (negatives, positives)])
    above = (
        100 * (1 - np.searchsorted(x, [*cuts, np.inf]) / len(x)) for x in (negatives, positives)
    )
    return list(zip(*above, strict=True))
