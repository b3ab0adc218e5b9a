"""Is the new model better? Paired changes on the same rows, overall and group by group."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.tools.audit import evidence, uncertainty
from gmbm_utils.tools.audit.doubts import SETTLES, Doubt, hidden_fall
from gmbm_utils.tools.audit.findings import Finding, falls
from gmbm_utils.tools.audit.groupings import Kind
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.uncertainty import Groups

MOST_GROUPS_LISTED = 1000


def _changes(
    old: ModelScores, new: ModelScores, rows: np.ndarray, groups: Groups, among: int = 1
) -> list[dict[str, Any]]:
    """For each group: accuracy and any of the rates, as {change, low, high}."""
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
    """What the evidence supports, where `among` models are compared with the old one."""

    old: ModelScores
    new: ModelScores
    among: int = 1

    @cached_property
    def falls(self) -> list[Finding]:
        new = self.new
        return falls(new.groups, self.old.correct, new.correct, new.subjects, self.among)

    @cached_property
    def gains(self) -> list[Finding]:
        new = self.new
        found = falls(new.groups, new.correct, self.old.correct, new.subjects, self.among)
        return list(map(_mirrored, found))

    @cached_property
    def overall(self) -> dict[str, Any]:
        """The changes on all rows, with the intervals that the decision rests on."""
        measures = 2 if self.old.ranks is not None and self.new.ranks is not None else 1
        among = round(0.05 / evidence.OVERALL_CHANGE) * self.among * measures
        everyone = np.arange(len(self.new.correct)), self.new.everyone
        (found,) = _changes(self.old, self.new, *everyone, among)
        return {"confidence": 100 - 5 / among} | {
            name: found[name] | {"before": self.old.overall[name], "after": self.new.overall[name]}
            for name in ("accuracy", "auroc")[:measures]
        }

    def direction(self, measure: str = "accuracy") -> int:
        """1 if it surely rose on all rows, -1 if it surely fell, or else 0."""
        found = self.overall.get(measure, {"low": 0, "high": 0})
        return int(found["low"] > 0) - int(found["high"] < 0)

    @cached_property
    def decision(self) -> str:
        directions = self.direction(), self.direction("auroc")
        is_better, is_worse = (
            bool(self.gains or 1 in directions),
            bool(self.falls or -1 in directions),
        )
        if is_better or is_worse:
            return "worse" if not is_better else "trade-off" if is_worse else "better"
        return "undecided" if self.doubt.gap > SETTLES else "alike"

    @property
    def changed(self) -> float:
        """The share of the rows on which just one of the two is right."""
        return (np.sum(self.old.correct != self.new.correct) + 1) / (len(self.new.correct) + 2)

    @cached_property
    def doubt(self) -> Doubt:
        return hidden_fall(self.new.in_doubt(self._cells), self.changed)

    def _cells(self, view: tuple[int, ...]) -> pd.DataFrame:
        """With the change in accuracy, and its interval."""
        old, new = self.old, self.new
        known, groups = new.grouping(view)
        change = uncertainty.paired_change(old.correct[known], new.correct[known], groups)
        ends = {"change": change["value"], "low": change["low"], "high": change["high"]}
        return new.cells(view).assign(before=old.cells(view)["accuracy"], **ends)

    def interval(self, fall: Finding) -> tuple[float, float]:
        """Of its change, allowing for its having been picked."""
        new = self.new
        rows = new.groups.rows(fall.group)
        both = self.old.correct[rows], new.correct[rows]
        found = uncertainty.paired_change(
            *both, new.everyone.take(rows), new.looked_at * self.among
        )
        return found["low"][0], found["high"][0]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """One entry of the JSON report's `comparisons`."""

        def listed(findings: list[Finding], *kinds: Kind) -> list[dict[str, Any]]:
            found = self.new.listed(findings, "before", *kinds)
            return [each | {"change": each["accuracy"] - each["before"]} for each in found]

        return self._paired() | {
            "decision": self.decision,
            "overall": self.overall,
            "direction": self.direction(),
            "surely_worse": listed(self.falls, Kind.CELL, Kind.VALUE, Kind.CLASS),
            "conflicts": listed(self.falls, Kind.CONFLICTS),
            "surely_better": listed(self.gains, *Kind),
            "leading": self.new.leading(self.falls, self.interval),
            "leading_gains": self.new.leading(self.gains, self.interval),
            "hidden": self.new.doubted(self.doubt),
        }

    def _paired(self) -> dict[str, Any]:
        old, new = self.old, self.new
        (overall,) = _changes(old, new, np.arange(len(new.correct)), new.everyone)
        known, groups = new.grouping(new.joint)
        change = half = math.nan
        if known.any():
            gains = new.correct[known].astype(np.int8) - old.correct[known]
            change, half = uncertainty.mean_of_groups(gains, groups)
        cells = pd.concat(map(self._cells, new.views)).sort_values(["too_small", "change"])
        facts = ("before", "accuracy", "change", "low", "high", "too_small")
        listed = [
            new.named(cell) | {name: cell[name] for name in facts}
            for cell in cells.head(MOST_GROUPS_LISTED).to_dict("records")
        ]
        by_value = (_changes(old, new, *new.by_value(j)) for j in new.joint)
        return overall | {
            "group_mean": {"change": change, "low": change - half, "high": change + half},
            "groups": listed,
            "worse": [group for group in listed if group["change"] < 0 and not group["too_small"]],
            "attributes": {
                attribute: dict(zip(values, found, strict=True))
                for attribute, values, found in zip(
                    new.schema.attributes, new.schema.values, by_value, strict=True
                )
            },
        }


def _mirrored(fall: Finding) -> Finding:
    """A fall from the new model to the old, as a gain."""
    members = tuple(map(_mirrored, fall.members))
    return replace(fall, accuracy=fall.yardstick, yardstick=fall.accuracy, members=members)
