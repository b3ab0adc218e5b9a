"""One model's predictions on the audited rows, scored group by group."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.metrics import UNKNOWN, Outcomes, mean_with_interval
from gmbm_utils.tools.audit import rates, uncertainty
from gmbm_utils.tools.audit.findings import Doubt, Shortfall, differences, hidden_gap
from gmbm_utils.tools.audit.groupings import Group, Grouping, Groupings, Kind
from gmbm_utils.tools.audit.uncertainty import Groups

View = tuple[int, ...]  # some attributes, by number
_NEAR_CHANCE = 10  # points
_FEW_CELLS = 4
_MOST_LEADING = 3
STRAY_ROWS = 5  # a value with fewer may be a slip


class Skill(Enum):
    """How the mean of the classes' accuracies compares with guessing."""

    NONE_RIGHT = "none_right"
    BELOW_CHANCE = "below_chance"
    AT_CHANCE = "at_chance"
    UNKNOWN = "unknown"
    ABOVE_CHANCE = "above_chance"


@dataclass(frozen=True)
class ModelScores:
    schema: Schema
    outcomes: Outcomes
    subjects: np.ndarray | None = None
    positive: int | None = None  # the class of sensitivity and PPV
    scores: np.ndarray | None = None
    _cells: dict[tuple[int, ...], pd.DataFrame] = field(default_factory=dict, repr=False)
    multi_label: bool = False  # each class is then one label's presence, or its absence

    @cached_property
    def correct(self) -> np.ndarray:
        return self.outcomes.labels == self.outcomes.predictions

    @cached_property
    def ranks(self) -> np.ndarray | None:
        return None if self.scores is None else np.unique(self.scores, return_inverse=True)[1]

    @property
    def joint(self) -> tuple[int, ...]:
        return tuple(range(len(self.schema.attributes)))

    @cached_property
    def everyone(self) -> Groups:
        return Groups.one(len(self.correct), self.subjects)

    def grouping(self, attributes: Sequence[int]) -> tuple[np.ndarray, Groups]:
        """The rows that know `attributes`, numbered as the rows of `cells` are."""
        return self.rows_in(self.groups.cells(tuple(attributes)))

    def rows_in(self, grouping: Grouping) -> tuple[np.ndarray, Groups]:
        """Give a mask of the rows that a grouping covers, and their groups."""
        ids = grouping.ids[self.groups.pattern_of]
        known = ids != UNKNOWN
        ids = ids[known]
        return known, Groups(ids, ids.max(initial=-1) + 1, self.everyone.take(known).subjects)

    def cells(self, attributes: Sequence[int]) -> pd.DataFrame:
        """`Outcomes.cells`, with intervals that respect subjects, and the small ones flagged."""
        view = tuple(attributes)
        if view not in self._cells:
            cells = self.outcomes.cells(view)
            cells["effective"] = cells["n"].astype(float)
            cells["too_small"] = cells["n"] < uncertainty.TINY_GROUP
            if self.subjects is not None:
                known, groups = self.grouping(view)
                cells["effective"] = groups.effective_sizes(self.correct[known])
                cells["too_small"] = groups.are_too_small()
            cells["low"], cells["high"] = _bounds(cells)
            # However small, a group is judged if it is a finding, or surely below the large ones.
            highest = _bounds(cells, max(len(cells), 2))[1]
            is_lowest = highest < highest[~cells["too_small"]].min(initial=100)
            is_found = cells.index.isin([x.group.number for x in self._found_cells(view)])
            cells["too_small"] &= ~(is_found | (is_lowest & ~cells["too_small"].all()))
            self._cells[view] = cells
        return self._cells[view]

    def _found_cells(self, view: tuple[int, ...]) -> list[Shortfall]:
        found = (each for finding in self.findings for each in finding.members or [finding])
        kind = Kind.CELL if view else Kind.CLASS
        return [
            x for x in found if (x.group.grouping.kind, x.group.grouping.attributes) == (kind, view)
        ]

    @cached_property
    def groups(self) -> Groupings:
        is_present = [self.multi_label and x.endswith(": present") for x in self.schema.classes]
        return Groupings(self.outcomes, np.array(is_present, np.int64))

    @cached_property
    def findings(self) -> list[Shortfall]:
        """The groups that do worse than chance explains, with the gravest first."""
        return differences(self.groups, self.correct, self.subjects)

    @property
    def looked_at(self) -> int:
        return sum(len(grouping.tested) for grouping in self.groups.every)

    def identity(self, group: Group) -> dict[str, Any]:
        """Name a group by its class, values and size. Over all classes, the label is None."""
        grouping, pattern = group.grouping, int(group.patterns.argmax())
        n = int(self.groups.sizes[group.patterns].sum())
        names = [self.schema.attributes[j] for j in grouping.attributes]
        if grouping.kind is Kind.CONFLICTS:
            return {"attributes": names, "n": n}
        values = [
            self.schema.values[j][self.groups.biases[pattern, j]] for j in grouping.attributes
        ]
        label = (
            None
            if grouping.kind is Kind.VALUE
            else self.schema.classes[self.groups.labels[pattern]]
        )
        return {"label": label, "values": dict(zip(names, values, strict=True)), "n": n}

    def entries(
        self, findings: Sequence[Shortfall], reference_key: str, *kinds: Kind
    ) -> list[dict[str, Any]]:
        """The findings of some kinds, for the JSON report. A pool's members count as cells."""
        entries: dict[tuple[int, int], dict[str, Any]] = {}
        for finding in findings:
            for each in (finding, *finding.members):
                if each.group.grouping.kind in kinds:
                    entry = self.identity(each.group) | {
                        "accuracy": each.accuracy,
                        reference_key: each.reference,
                        "is_new": each is finding and each.is_new,
                    }
                    key = id(each.group.grouping), each.group.number
                    if key not in entries or entry["is_new"]:
                        entries[key] = entry
        return list(entries.values())

    def interval(self, finding: Shortfall) -> tuple[float, float]:
        """Compute the interval of a group's accuracy, allowing for its having been picked."""
        rows = self.groups.rows(finding.group)
        found = uncertainty.share(self.correct[rows], self.everyone.take(rows), self.looked_at)
        return found["low"][0], found["high"][0]

    def leading(
        self, findings: Sequence[Shortfall], interval: Callable[[Shortfall], tuple[float, float]]
    ) -> list[dict[str, Any]]:
        """The few findings that tell the story."""
        return [
            self.identity(each.group)
            | {"kind": each.group.grouping.kind.value, "accuracy": each.accuracy}
            | {"yardstick": each.reference}
            | dict(zip(("low", "high"), interval(each), strict=True))
            for each in [x for x in findings if x.is_new][:_MOST_LEADING]
        ]

    @cached_property
    def doubt(self) -> Doubt | None:
        return hidden_gap(self.in_doubt(self.cells, [*((j,) for j in self.joint), *self.views]))

    def in_doubt(self, cells_of: Callable[[View], pd.DataFrame], views: list[View]) -> pd.DataFrame:
        """The groups that a gap could hide in. Among joint ones, some are always tiny."""
        views = list(dict.fromkeys(views))
        every = (cells_of(view).assign(view=i) for i, view in enumerate(views))
        kept = (x[~x["too_small"]] if view[1:] else x for view, x in zip(views, every, strict=True))
        return self.without_strays(pd.concat(kept, ignore_index=True))

    def without_strays(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Drop the cells of values with hardly any rows, which must not decide what is said."""
        is_kept = np.ones(len(cells), bool)
        for j in self.joint:
            sizes = self.cells([j]).groupby(f"value_{j}")["n"].sum()
            if f"value_{j}" in cells and (sizes >= STRAY_ROWS).sum() > 1:
                is_kept &= ~cells[f"value_{j}"].isin(sizes.index[sizes < STRAY_ROWS])
        return cells[is_kept] if is_kept.any() else cells

    @cached_property
    def empty_cells(self) -> tuple[int, dict[str, Any] | None]:
        """How many pairs of a class and a value have no row, and one such pair."""
        count, example = 0, None
        for j in self.joint:
            cells = self.without_strays(self.cells([j]))
            values = cells[f"value_{j}"].unique()
            lacking = len(values) - cells["label"].value_counts()
            count += int(lacking.sum())
            if example is None and lacking.any():
                label = lacking.idxmax()
                value = np.setdiff1d(values, cells[f"value_{j}"][cells["label"] == label])[0]
                example = self.named({"label": label, f"value_{j}": value, "n": 0})
        return count, example

    @property
    def chance(self) -> float:
        return 100 / (2 if self.multi_label else max(len(self.cells(())), 2))

    @cached_property
    def skill(self) -> Skill:
        _, low, high = mean_with_interval(self.cells(()))
        if not self.correct.any():
            return Skill.NONE_RIGHT
        if self.overall.get("auroc_low", 0) > 50:  # whatever its threshold makes of that
            return Skill.ABOVE_CHANCE
        if high < self.chance:
            return Skill.BELOW_CHANCE
        if low > self.chance:
            return Skill.ABOVE_CHANCE
        is_constant = np.ptp(self.outcomes.predictions) == 0 and len(self.cells(())) > 1
        return (
            Skill.AT_CHANCE if is_constant or high < self.chance + _NEAR_CHANCE else Skill.UNKNOWN
        )

    def named(self, cell: Any) -> dict[str, Any]:
        """A row of `cells` by its class, values and size."""
        values = {
            attribute: self.schema.values[j][int(cell[f"value_{j}"])]
            for j, attribute in enumerate(self.schema.attributes)
            if not math.isnan(cell.get(f"value_{j}", math.nan))
        }
        label = self.schema.classes[int(cell["label"])]
        return {"label": label, "values": values, "n": int(cell["n"])}

    def cell_facts(self, cell: Any, among: int = 1) -> dict[str, Any]:
        """Describe a cell, with an interval that allows for its being picked from `among`."""
        low, high = map(float, _bounds(cell, among))
        scores = {"accuracy": float(cell["accuracy"]), "low": low, "high": high}
        return self.named(cell) | scores | {"too_small": bool(cell["too_small"])}

    @cached_property
    def views(self) -> list[tuple[int, ...]]:
        """The joint groups, or each attribute's if most rows lie in tiny joint ones."""
        cells = self.cells(self.joint)
        if 2 * cells["n"][~cells["too_small"]].sum() >= len(self.correct):
            return [self.joint]
        singles: list[tuple[int, ...]] = [(j,) for j in self.joint]
        if any(not self.cells(view)["too_small"].all() for view in singles):
            return singles
        return [self.joint] if len(cells) else [()]

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """The groups of `views`, worst first, with those too small to judge last."""
        every = [self.cells(view).assign(view=i) for i, view in enumerate(self.views)]
        cells = pd.concat(every).rename_axis("cell").reset_index()
        return cells.sort_values(["too_small", "accuracy", "high"], ignore_index=True)

    @property
    def judged(self) -> pd.DataFrame:
        large = self.ranked[~self.ranked["too_small"]]
        return large if len(large) else self.ranked

    def worst_rows(self) -> np.ndarray:
        worst = self.ranked.iloc[0]
        known, groups = self.grouping(self.views[worst["view"]])
        return np.flatnonzero(known)[groups.ids == worst["cell"]]

    def lowest(self) -> list[float]:
        """An interval for the true accuracy of whichever group is truly worst.

        That group's own lower bound holds, and it lies under every group's upper bound.
        """
        cells = self.ranked
        low = _bounds(cells, 2 if len(cells) > 1 else 1)[0]
        return [float(low.min()), float(_bounds(cells, len(cells))[1].min())]

    def widest_gap(self) -> dict[str, Any] | None:
        """The attribute whose values differ most surely within a class.

        `low` is the least that the gap can be, and is above 0 only if the attribute has a finding.
        """
        gaps = []
        among = sum(len(self.cells([j])) for j in self.joint)
        found = [x.group.grouping.attributes for x in self.findings]
        for j, attribute in enumerate(self.schema.attributes):
            cells = self.cells([j])
            cells = cells[~cells["too_small"]].copy()
            if cells.empty:
                continue
            cells["low"], cells["high"] = _bounds(cells, among)
            by_class = cells.groupby("label")
            worst = cells.loc[by_class["high"].idxmin()].reset_index()
            best = cells.loc[by_class["low"].idxmax()].reset_index()
            gap = best["accuracy"] - worst["accuracy"]
            low = gap - np.hypot(best["accuracy"] - best["low"], worst["high"] - worst["accuracy"])
            i = low.idxmax()
            least = low[i] if (j,) in found else min(low[i], 0.0)
            ends = {
                "worst": self.cell_facts(worst.loc[i], among),
                "best": self.cell_facts(best.loc[i], among),
            }
            gaps.append({"attribute": attribute, "gap": gap[i], "low": least, **ends})
        return max(gaps, key=lambda each: each["low"], default=None)

    def rates(self, rows: np.ndarray, groups: Groups) -> pd.DataFrame:
        """Accuracy and any other rates for each group, each with its _low and _high."""
        rows = slice(None) if rows.all() else rows  # type: ignore[assignment]
        parts = [rates.named(uncertainty.share(self.correct[rows], groups), "accuracy")]
        if self.positive is not None:
            truth = self.outcomes.labels[rows] == self.positive
            called = self.outcomes.predictions[rows] == self.positive
            ranks = None if self.ranks is None else self.ranks[rows]
            parts.append(rates.of_a_test(truth, called, ranks, groups))
        return pd.concat(parts, axis=1).assign(n=groups.sizes, too_small=groups.are_too_small())

    @cached_property
    def overall(self) -> dict[Any, Any]:
        found = self.rates(np.ones(len(self.correct), bool), self.everyone)
        return found.drop(columns="too_small").to_dict("records")[0]

    def by_value(self, j: int) -> tuple[np.ndarray, Groups]:
        known = self.outcomes.biases[:, j] != UNKNOWN
        groups = Groups(self.outcomes.biases[:, j], len(self.schema.values[j]), self.subjects)
        return known, groups.take(known)

    def _attribute(self, j: int) -> dict[str, Any]:
        scores: dict[str, Any] = self.outcomes.attribute(j) | self._coverage([j])
        scores |= self._means(j)
        if len(self.schema.classes) == 2:
            scores["fairness"] = rates.fairness_gaps(self.cells([j]), f"value_{j}")
        found = self.rates(*self.by_value(j)).set_axis(self.schema.values[j])
        return scores | {"values": found[found["n"] > 0].to_dict("index")}

    def _means(self, j: int) -> dict[str, float]:
        """Bound an attribute's unbiased and conflicting accuracy.

        The cells' own intervals give too narrow a one for many cells, or with subjects.
        """
        cells = self.cells([j])
        if self.subjects is None and len(cells) <= _FEW_CELLS:
            return {}
        known, groups = self.grouping([j])
        bounds = {}
        for name, used in (("unbiased", cells["n"] > 0), ("conflicting", cells["conflicting"])):
            if used.any():
                mean, low, high = mean_with_interval(cells[used])
                rows = used.to_numpy()[groups.ids]
                half = uncertainty.mean_of_groups(self.correct[known][rows], groups.take(rows))[1]
                bounds[f"{name}_low"] = max(min(low, mean - half), 0.0)
                bounds[f"{name}_high"] = min(max(high, mean + half), 100.0)
        return bounds

    def _coverage(self, attributes: Sequence[int]) -> dict[str, int]:
        classes = np.count_nonzero(np.bincount(self.outcomes.labels))
        possible = int(classes) * math.prod(self.schema.cardinalities[j] for j in attributes)
        return {"cells": len(self.cells(attributes)), "possible_cells": possible}

    def train_weighted(self) -> float:
        """Waterbirds' average: each joint group's accuracy, weighted by its training share."""
        cells = self.cells(self.joint)
        total = cells["n_train"].sum()
        return float(cells["n_train"] @ cells["accuracy"] / total) if total else math.nan

    def doubt_facts(self, doubt: Doubt | None) -> dict[str, Any] | None:
        return None if doubt is None else self.named(doubt.cell) | doubt.facts()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The model's part of the JSON report."""
        scores = {"n": len(self.correct), **self.overall, **self.outcomes.summary()}
        scores |= self._coverage(self.joint)
        among = len(self.ranked)
        scores |= {
            "worst": self.cell_facts(self.judged.iloc[0], among) | {"lowest": self.lowest()},
            "best": self.cell_facts(self.judged.iloc[-1], among),
            "differences": self.entries(self.findings, "rest", Kind.CELL, Kind.VALUE),
            "conflicts": self.entries(self.findings, "rest", Kind.CONFLICTS),
            "weak_classes": self.entries(self.findings, "rest", Kind.CLASS),
            "leading": self.leading(self.findings, self.interval),
            "hidden": self.doubt_facts(self.doubt),
            "skill": self.skill.value,
            "matters_most": self.widest_gap(),
            "attributes": {a: self._attribute(j) for j, a in enumerate(self.schema.attributes)},
        }
        if self.scores is not None and 0 <= self.scores.min() <= self.scores.max() <= 1:
            truth = self.outcomes.labels == self.positive
            values = {name: self.by_value(j) for j, name in enumerate(self.schema.attributes)}
            scores["calibration"] = rates.report(
                self.schema, truth, self.scores, self.everyone, values
            )
        if self.outcomes.train_labels is not None and self.joint:
            scores["train_weighted"] = self.train_weighted()
            scores["maba"] = {c: self.outcomes.maba(c) for c in ("paper", "release")}
        return scores


def _bounds(cells: Any, among: int = 1) -> tuple[np.ndarray, np.ndarray]:
    return uncertainty.bounds(cells["accuracy"] / 100, cells["effective"], among)
