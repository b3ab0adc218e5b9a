"""Is the new model better? Paired changes on the same rows, overall and group by group."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.tools.audit import evidence, uncertainty
from gmbm_utils.tools.audit.doubts import Doubt, hidden_fall
from gmbm_utils.tools.audit.findings import Finding, falls
from gmbm_utils.tools.audit.groupings import Kind
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.uncertainty import Groups

MOST_GROUPS_LISTED = 1000


def _changes(
    old: ModelScores, new: ModelScores, rows: np.ndarray, groups: Groups
) -> list[dict[str, Any]]:
    """For each group: accuracy and any of the rates, as {change, low, high}."""
    before, after = old.correct[rows], new.correct[rows]
    found = {"accuracy": uncertainty.paired_change(before, after, groups)}
    if new.positive is not None:
        truth = new.outcomes.labels[rows] == new.positive
        before, after = (
            (model.outcomes.predictions[rows] == new.positive) == truth for model in (old, new)
        )
        for name, among in (("sensitivity", truth), ("specificity", ~truth)):
            found[name] = uncertainty.paired_change(before[among], after[among], groups.take(among))
        if old.ranks is not None and new.ranks is not None:
            found["auroc"] = uncertainty.auroc_change(
                truth, old.ranks[rows], new.ranks[rows], groups
            )
    records = [
        frame.rename(columns={"value": "change"}).to_dict("records") for frame in found.values()
    ]
    return [dict(zip(found, each, strict=True)) for each in zip(*records, strict=True)]


def group_changes(old: ModelScores, new: ModelScores) -> pd.DataFrame:
    """The groups of `views` with their change in accuracy, the largest fall first."""
    parts = []
    for view in new.views:
        known, groups = new.grouping(view)
        change = uncertainty.paired_change(old.correct[known], new.correct[known], groups)
        parts.append(
            new.cells(view).assign(
                before=old.cells(view)["accuracy"],
                change=change["value"],
                low=change["low"],
                high=change["high"],
            )
        )
    return pd.concat(parts).sort_values(["too_small", "change"], ignore_index=True)


@dataclass(frozen=True)
class Comparison:
    """What the evidence supports, where `among` models are compared with the old one."""

    old: ModelScores
    new: ModelScores
    among: int = 1

    @cached_property
    def _tested(self) -> tuple[list[Finding], int]:
        new = self.new
        return falls(new.groups, self.old.correct, new.correct, new.subjects, self.among)

    @property
    def falls(self) -> list[Finding]:
        return self._tested[0]

    @cached_property
    def direction(self) -> int:
        """1 if the new model is surely more accurate on all rows, -1 if surely less, or else 0."""
        changes = self.new.correct.astype(np.int8) - self.old.correct
        if self.new.subjects is not None:
            changes = np.bincount(self.new.subjects, changes)
        sign = int(np.sign(changes.sum()))
        needed = evidence.needed(evidence.OVERALL_CHANGE / 2, self.among)
        return sign if evidence.of_losses(-sign * changes) >= needed else 0

    @cached_property
    def doubt(self) -> Doubt:
        changed = float(np.mean(self.old.correct != self.new.correct))
        return hidden_fall(
            group_changes(self.old, self.new), changed, self.new.looked_at * self.among
        )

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

        def listed(*kinds: Kind) -> list[dict[str, Any]]:
            found = self.new.listed(self.falls, "before", *kinds)
            return [each | {"change": each["accuracy"] - each["before"]} for each in found]

        return _paired(self.old, self.new) | {
            "surely_worse": listed(Kind.CELL, Kind.VALUE, Kind.CLASS),
            "conflicts": listed(Kind.CONFLICTS),
            "leading": self.new.leading(self.falls, self.interval),
            "direction": self.direction,
            "hidden": self.new.doubted(self.doubt),
        }


def compare(old: ModelScores, new: ModelScores) -> dict[str, Any]:
    return Comparison(old, new).summary


def _paired(old: ModelScores, new: ModelScores) -> dict[str, Any]:
    (overall,) = _changes(old, new, np.arange(len(new.correct)), new.everyone)
    known, groups = new.grouping(new.joint)
    change = half = math.nan
    if known.any():
        gains = new.correct[known].astype(np.int8) - old.correct[known]
        change, half = uncertainty.mean_of_groups(gains, groups)
    listed = [
        new.named(cell)
        | {
            name: cell[name]
            for name in ("before", "accuracy", "change", "low", "high", "too_small")
        }
        for cell in group_changes(old, new).head(MOST_GROUPS_LISTED).to_dict("records")
    ]
    schema = new.schema
    return overall | {
        "group_mean": {"change": change, "low": change - half, "high": change + half},
        "groups": listed,
        "worse": [group for group in listed if group["change"] < 0 and not group["too_small"]],
        "attributes": {
            attribute: dict(
                zip(schema.values[j], _changes(old, new, *new.by_value(j)), strict=True)
            )
            for j, attribute in enumerate(schema.attributes)
        },
    }
