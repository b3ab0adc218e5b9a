"""Is the new model better? The one comparison behind `audit`, the gate, `fit` and `repair`.

A gain alone, or a fall alone, must be beyond doubt. Where there are both, each needs less evidence,
so that a sure gain cannot hide its price.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from gmbm_utils.metrics import TINY_GROUP
from gmbm_utils.tools.audit import significance, uncertainty
from gmbm_utils.tools.audit.findings import SETTLES, Doubt, Shortfall, falls, hidden_fall
from gmbm_utils.tools.audit.groupings import Groupings, Kind
from gmbm_utils.tools.audit.model_scores import ModelScores, Skill
from gmbm_utils.tools.audit.uncertainty import Groups

Outcome = Literal["helped", "unclear", "harmed"]
MOST_GROUPS_LISTED = 1000


def _changes(
    old: ModelScores, new: ModelScores, rows: np.ndarray, groups: Groups, among: int = 1
) -> list[dict[str, Any]]:
    """Compute each group's paired change in accuracy and in any rates: {change, low, high}."""
    before, after = old.correct[rows], new.correct[rows]
    found = {"accuracy": uncertainty.paired_change(before, after, groups, among)}
    if new.positive is not None:
        truth = new.outcomes.labels[rows] == new.positive
        before, after = (
            (model.outcomes.predictions[rows] == new.positive) == truth for model in (old, new)
        )
        for name, own in (("sensitivity", truth), ("specificity", ~truth)):
            found[name] = uncertainty.paired_change(
                before[own], after[own], groups.take(own), among
            )
        if old.ranks is not None and new.ranks is not None:
            found["auroc"] = uncertainty.auroc_change(
                truth, old.ranks[rows], new.ranks[rows], groups, among
            )
    records = [
        [{"change": x, "low": low, "high": high} for x, low, high in frame.to_numpy().tolist()]
        for frame in found.values()
    ]
    return [dict(zip(found, each, strict=True)) for each in zip(*records, strict=True)]


@dataclass(frozen=True)
class Comparison:
    """A new model against an old one on the same rows, as one of `among` such comparisons."""

    old: ModelScores
    new: ModelScores
    among: int = 1

    @cached_property
    def _groups(self) -> Groupings:
        """Group the compared rows alone, so that a training table cannot change the answer."""
        outcomes = replace(self.new.outcomes, train_labels=None, train_biases=None)
        is_same = self.new.outcomes.train_labels is None
        return self.new.groups if is_same else replace(self.new.groups, outcomes=outcomes)

    def change(self, rows: np.ndarray, groups: Groups, among: int = 1) -> pd.DataFrame:
        """Compute each group's change in accuracy, with Bonferroni's correction for `among`."""
        before, after = self.old.correct[rows], self.new.correct[rows]
        return uncertainty.paired_change(before, after, groups, among)

    def _moves(self, alpha: float) -> tuple[list[Shortfall], list[Shortfall]]:
        before, after, rest = self.old.correct, self.new.correct, (self.new.subjects, alpha)
        gains = falls(self._groups, after, before, *rest)
        return falls(self._groups, before, after, *rest), list(map(_as_gain, gains))

    @cached_property
    def _conflicts(self) -> np.ndarray:
        """The rows that go against some shortcut."""
        groups = self._groups
        pools = [x.ids == 1 for x in groups.every if x.kind is Kind.CONFLICTS]
        return np.any([np.zeros(len(groups.sizes), bool), *pools], axis=0)[groups.pattern_of]

    def _in_rows(self, rows: np.ndarray, among: int) -> dict[str, Any]:
        ((_, low, high),) = self.change(rows, self.new.everyone.take(rows), among).to_numpy()
        before, after = (100 * model.correct[rows].mean() for model in (self.old, self.new))
        return _between(before, after, low, high, rows.sum())

    def _measures(self, among: int) -> dict[str, dict[str, Any]]:
        old, new = self.old, self.new
        found = {"accuracy": self._in_rows(np.ones(len(new.correct), bool), among)}
        known, groups = new.grouping(new.joint)
        change = half = math.nan
        if known.any():
            gains = new.correct[known].astype(np.int8) - old.correct[known]
            change, half = uncertainty.mean_of_groups(gains, groups, among)
        before, after = (model.cells(new.joint)["accuracy"].mean() for model in (old, new))
        low, high = np.clip([change - half, change + half], -100, 100)
        found["groups"] = _between(before, after, low, high, known.sum())
        if self._conflicts.any() and not self._conflicts.all():
            found["conflicts"] = self._in_rows(self._conflicts, among)
            found["agreeing"] = self._in_rows(~self._conflicts, among)
        if old.ranks is not None and new.ranks is not None:
            truth = new.outcomes.labels == new.positive
            areas = uncertainty.auroc_change(truth, old.ranks, new.ranks, new.everyone, among)
            found["auroc"] = _between(
                old.overall["auroc"], new.overall["auroc"], areas.low[0], areas.high[0], len(truth)
            )
        return found

    @cached_property
    def _ledger(self) -> tuple[dict[str, Any], list[Shortfall], list[Shortfall]]:
        """Test the changes: overall measures with their `confidence`, the falls and the gains."""
        usual = self._measures(self.among)
        among = self.among * len(usual) * math.ceil(0.05 / significance.OVERALL_CHANGE)
        strict = self._measures(among)
        down, up = self._moves(significance.FALLS / self.among)
        signs = set(map(_sign, strict.values()))
        less_sure = self._moves(significance.OTHER_SIDE / self.among)
        has_both = all(less_sure)  # chance seldom makes a fall and a gain at once
        has_fallen = bool(down or -1 in signs or has_both)
        has_risen = bool(up or 1 in signs or has_both)
        if not (has_fallen or has_risen):
            return {"confidence": 100 - 5 / among} | strict, [], []
        down = down or (less_sure[0] if has_risen else [])
        up = up or (less_sure[1] if has_fallen else [])
        return {"confidence": 100 - 5 / self.among} | usual, down, up

    @property
    def overall(self) -> dict[str, Any]:
        return self._ledger[0]

    @property
    def falls(self) -> list[Shortfall]:
        return self._ledger[1]

    @property
    def gains(self) -> list[Shortfall]:
        return self._ledger[2]

    def direction(self, measure: str = "accuracy") -> int:
        """1 if it surely rose, -1 if it surely fell, or else 0."""
        return _sign(self.overall[measure]) if measure in self.overall else 0

    @cached_property
    def decision(self) -> str:
        signs = {self.direction(name) for name in self.overall if name != "confidence"}
        is_better, is_worse = bool(self.gains or 1 in signs), bool(self.falls or -1 in signs)
        if is_worse:
            return "trade-off" if is_better else "worse"
        # A model that only guesses gains in some group just by guessing otherwise.
        if 1 in signs or (is_better and self.new.skill is Skill.ABOVE_CHANCE):
            return "better"
        return "undecided" if self.doubt.gap > SETTLES else "alike"

    @property
    def can_replace(self) -> bool:
        """Whether the new model is better, and the rows rule out a large fall in any group."""
        return self.decision == "better" and bool(self.doubt.gap <= SETTLES)

    @property
    def changed(self) -> float:
        """The share of the rows on which just one of the two is right."""
        return (np.sum(self.old.correct != self.new.correct) + 1) / (len(self.new.correct) + 2)

    @cached_property
    def doubt(self) -> Doubt:
        views = [x.attributes for x in self._groups.every if x.kind in (Kind.CELL, Kind.CLASS)]
        return hidden_fall(self.new.in_doubt(self._cells, views), self.changed)

    def evidence(self, is_skewed_alike: bool) -> dict[str, Any]:
        """Judge whether debiasing helped, as a trade of easy groups for hard ones.

        Rows that are `skewed alike` share the training rows' shortcuts. With no attribute, they
        show the price of debiasing and hide its gain.
        """
        found = {name: dict(x) for name, x in self.overall.items() if name != "confidence"}
        mean = found["groups"]
        is_gain = {"groups": True, "auroc": mean["high"] >= 0}
        if "conflicts" in found:
            # Trading the one side's errors for as many of the other's is no gain.
            is_fair = found["agreeing"]["after"] > found["conflicts"]["before"]
            is_gain["conflicts"] = is_fair and mean["change"] > 0
        by = next((x for x in is_gain if is_gain[x] and self.direction(x) > 0), None)
        outcome: Outcome = "unclear"
        if (self.decision == "better" or by) and self.new.skill is Skill.ABOVE_CHANCE:
            outcome = "helped"
        elif self.decision == "worse" or self.direction("groups") < 0:
            outcome = "harmed"
        mean |= {f"worst_{when}": self._worst[when] for when in ("before", "after")}
        mean["has_small_groups"] = bool(self.new.cells(self.new.joint)["too_small"].any())
        mean["rows_each"] = self.doubt.rows_each
        return found | {
            "n": len(self.new.correct),
            "outcome": outcome,
            "decision": self.decision,
            "by": by or "groups",
            "is_gain_hidden": is_skewed_alike and not self.new.joint,
        }

    @property
    def _worst(self) -> dict[str, float]:
        lowest = (x.cells(x.joint)["accuracy"].min() for x in (self.old, self.new))
        return dict(zip(("before", "after"), lowest, strict=True))

    def _cells(self, view: tuple[int, ...]) -> pd.DataFrame:
        """Tabulate the cells with their change in accuracy, and its interval."""
        old, new = self.old, self.new
        known, groups = new.grouping(view)
        change = self.change(known, groups)
        ends = {"change": change["value"], "low": change["low"], "high": change["high"]}
        return new.cells(view).assign(before=old.cells(view)["accuracy"], **ends)

    def interval(self, fall: Shortfall) -> tuple[float, float]:
        """Compute the interval of a group's change, allowing for its having been picked."""
        new = self.new
        rows = new.groups.rows(fall.group)
        found = self.change(rows, new.everyone.take(rows), new.looked_at * self.among)
        return found["low"][0], found["high"][0]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """One entry of the JSON report's `comparisons`."""

        def moves(findings: list[Shortfall], *kinds: Kind) -> list[dict[str, Any]]:
            found = self.new.entries(findings, "before", *kinds)
            return [each | {"change": each["accuracy"] - each["before"]} for each in found]

        return self._paired_changes() | {
            "decision": self.decision,
            "can_replace": self.can_replace,
            "overall": self.overall,
            "worst_group": self._worst,
            "direction": self.direction(),
            "surely_worse": moves(self.falls, Kind.CELL, Kind.VALUE, Kind.CLASS),
            "conflicts": moves(self.falls, Kind.CONFLICTS),
            "surely_better": moves(self.gains, *Kind),
            "leading": self.new.leading(self.falls, self.interval),
            "leading_gains": self.new.leading(self.gains, self.interval),
            "hidden": self.new.doubt_facts(self.doubt),
            "small_fall": self._small_fall(),
        }

    def _small_fall(self) -> dict[str, Any] | None:
        """The lowest group, if it fell far but is too small to judge. A report shows its figure."""
        cells = self._cells(self.new.joint)
        for cell in cells.nsmallest(1, "accuracy").to_dict("records"):
            is_small = cell["too_small"] or (cell["n"] < TINY_GROUP and not self.falls)
            if is_small and cell["accuracy"] < self._worst["before"] - SETTLES:
                return self.new.named(cell) | {x: cell[x] for x in ("before", "accuracy")}
        return None

    def _paired_changes(self) -> dict[str, Any]:
        old, new = self.old, self.new
        (overall,) = _changes(old, new, np.arange(len(new.correct)), new.everyone)
        cells = pd.concat(map(self._cells, new.views)).sort_values(["too_small", "change"])
        facts = ("before", "accuracy", "change", "low", "high", "too_small")
        listed = [
            new.named(cell) | {name: cell[name] for name in facts}
            for cell in cells.head(MOST_GROUPS_LISTED).to_dict("records")
        ]
        by_value = (_changes(old, new, *new.by_value(j)) for j in new.joint)
        return overall | {
            "group_mean": self._measures(1)["groups"],
            "groups": listed,
            "worse": [group for group in listed if group["change"] < 0 and not group["too_small"]],
            "attributes": {
                attribute: dict(zip(values, found, strict=True))
                for attribute, values, found in zip(
                    new.schema.attributes, new.schema.values, by_value, strict=True
                )
            },
        }


def _between(before: float, after: float, low: float, high: float, n: int) -> dict[str, Any]:
    ends = {"low": low, "high": high, "n": int(n)}
    return {"before": before, "after": after, "change": after - before, **ends}


def _sign(measure: dict[str, Any]) -> int:
    return int(measure["low"] > 0) - int(measure["high"] < 0)


def _as_gain(fall: Shortfall) -> Shortfall:
    """A fall from the new model to the old, as a gain."""
    members = tuple(map(_as_gain, fall.members))
    return replace(fall, accuracy=fall.reference, reference=fall.accuracy, members=members)
