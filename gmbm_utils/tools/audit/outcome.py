"""Did debiasing help? It is meant to trade easy groups for hard ones, so the groups judge it."""

import math
from typing import Any, Literal

import numpy as np

from gmbm_utils.metrics import TINY_GROUP
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.groupings import Kind
from gmbm_utils.tools.audit.model_scores import ModelScores

Outcome = Literal["helped", "unclear", "harmed"]

SETTLES = 5  # points of the mean over groups; a change that is surely smaller does not matter
_SETTLING_DEVIATIONS = 5.0  # two half intervals, and room for four trials in five


def judged(old: ModelScores, new: ModelScores, is_skewed_alike: bool) -> dict[str, Any]:
    """The `outcome`, what it was judged `by`, and each change with its 95% interval.

    Held-out rows that are `skewed alike` share the training rows' shortcuts. With no attribute,
    they show the price of debiasing and hide its gain.
    """
    found: dict[str, Any] = {
        "n": len(new.correct),
        "groups": _in_groups(old, new),
        "accuracy": _in_rows(old, new, np.ones(len(new.correct), bool)),
    }
    if old.ranks is not None and new.ranks is not None:
        truth = new.outcomes.labels == new.positive
        (change,) = uncertainty.auroc_change(truth, old.ranks, new.ranks, new.everyone).to_dict(
            "records"
        )
        found["auroc"] = _between(old.summary["auroc"], new.summary["auroc"], change)
    pools = [x.ids == 1 for x in new.groups.every if x.kind is Kind.CONFLICTS]
    conflicts = np.any(pools, axis=0)[new.groups.pattern_of] if pools else np.zeros(0, bool)
    groups = found["groups"]
    is_gain = {"groups": True, "conflicts": False, "auroc": groups["high"] >= 0}
    if conflicts.any() and not conflicts.all():
        found["conflicts"] = _in_rows(old, new, conflicts)
        # Trading the one side's errors for as many of the other's is no gain.
        is_fair = _in_rows(old, new, ~conflicts)["after"] > found["conflicts"]["before"]
        is_gain["conflicts"] = is_fair and groups["change"] > 0
    by = next((x for x in is_gain if is_gain[x] and x in found and found[x]["low"] > 0), None)
    is_hidden = is_skewed_alike and not new.joint
    outcome: Outcome = "harmed" if groups["high"] < 0 and not is_hidden else "unclear"
    outcome, by = ("helped", by) if by else (outcome, "groups")
    return found | {"outcome": outcome, "by": by, "is_gain_hidden": is_hidden}


def _between(before: float, after: float, change: dict[Any, float]) -> dict[str, Any]:
    ends = {"low": change["low"], "high": change["high"]}
    return {"before": before, "after": after, "change": after - before, **ends}


def _in_rows(old: ModelScores, new: ModelScores, rows: np.ndarray) -> dict[str, Any]:
    before, after = old.correct[rows], new.correct[rows]
    (change,) = uncertainty.paired_change(before, after, new.everyone.take(rows)).to_dict("records")
    return _between(100 * before.mean(), 100 * after.mean(), change) | {"n": int(rows.sum())}


def _in_groups(old: ModelScores, new: ModelScores) -> dict[str, Any]:
    """The mean over groups, in which those of a few rows count less; and the worst group."""
    view = new.joint if new.grouping(new.joint)[0].any() else ()
    known, groups = new.grouping(view)
    weights = np.minimum(groups.sizes / TINY_GROUP, 1)
    gains = new.correct[known].astype(np.int8) - old.correct[known]
    change, half = uncertainty.mean_of_groups(gains, groups, weights)
    before, after = (100 * groups.mean(model.correct[known]) for model in (old, new))
    is_small = (old.cells(view)["too_small"] & new.cells(view)["too_small"]).to_numpy()
    is_judged = ~is_small | is_small.all()
    # A change of each row varies no more than the two models' errors together allow.
    errors = np.minimum(200 - before - after + 100 / groups.sizes, 100).mean() / 100
    rows_each = errors * (100 * _SETTLING_DEVIATIONS / SETTLES) ** 2 / groups.count
    rows_each *= len(gains) / np.nansum(groups.effective_sizes(gains))
    ends = {"low": max(change - half, -100), "high": min(change + half, 100)}
    return _between(
        np.average(before, weights=weights), np.average(after, weights=weights), ends
    ) | {
        "has_small_groups": bool(not is_judged.all()),
        "worst_before": before[is_judged].min(),
        "worst_after": after[is_judged].min(),
        "rows_each": math.ceil(max(rows_each, 2 * groups.sizes.min(), 2 * TINY_GROUP)),
    }
