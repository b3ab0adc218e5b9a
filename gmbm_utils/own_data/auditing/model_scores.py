"""One model's predictions on the audited rows, scored group by group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN, Schema, group_ids
from gmbm_utils.metrics import Outcomes, mean_with_interval
from gmbm_utils.own_data.auditing import uncertainty
from gmbm_utils.own_data.auditing.uncertainty import Groups

RATES = ("auroc", "sensitivity", "specificity", "ppv")


@dataclass(frozen=True)
class ModelScores:
    schema: Schema
    outcomes: Outcomes
    subjects: np.ndarray | None = None
    positive: int | None = None  # the class of sensitivity and PPV
    scores: np.ndarray | None = None
    _cells: dict[tuple[int, ...], pd.DataFrame] = field(default_factory=dict, repr=False)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.outcomes.labels == self.outcomes.predictions

    @cached_property
    def ranks(self) -> np.ndarray | None:
        return None if self.scores is None else np.unique(self.scores, return_inverse=True)[1]

    @property
    def joint(self) -> tuple[int, ...]:
        return tuple(range(len(self.schema.attributes)))

    @property
    def everyone(self) -> Groups:
        return Groups.one(len(self.correct), self.subjects)

    def grouping(self, attributes: Sequence[int]) -> tuple[np.ndarray, Groups]:
        """The rows that know `attributes`, numbered as the rows of `cells` are."""
        values = self.outcomes.biases[:, list(attributes)]
        known = (values != UNKNOWN).all(1)
        ids = group_ids(np.column_stack([self.outcomes.labels, values])[known])
        return known, Groups(ids, ids.max(initial=-1) + 1, self.everyone.take(known).subjects)

    def cells(self, attributes: Sequence[int]) -> pd.DataFrame:
        """`Outcomes.cells`, with intervals that respect subjects, and the small ones flagged."""
        view = tuple(attributes)
        if view not in self._cells:
            cells = self.outcomes.cells(view)
            cells["too_small"] = cells["n"] < uncertainty.TINY_GROUP
            if self.subjects is not None:
                known, groups = self.grouping(view)
                cells[["low", "high"]] = uncertainty.share(self.correct[known], groups)[
                    ["low", "high"]
                ]
                cells["too_small"] = groups.are_too_small()
            self._cells[view] = cells
        return self._cells[view]

    def named(self, cell: Any) -> dict[str, Any]:
        """A row of `cells` by its class, values and size."""
        values = {
            attribute: self.schema.values[j][int(cell[f"value_{j}"])]
            for j, attribute in enumerate(self.schema.attributes)
            if not math.isnan(cell.get(f"value_{j}", math.nan))
        }
        label = self.schema.classes[int(cell["label"])]
        return {"label": label, "values": values, "n": int(cell["n"])}

    def described(self, cell: Any) -> dict[str, Any]:
        scores = {name: float(cell[name]) for name in ("accuracy", "low", "high")}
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

    def widest_gap(self) -> dict[str, Any] | None:
        """The attribute whose values differ most surely within a class (Newcombe's interval)."""
        gaps = []
        for j, attribute in enumerate(self.schema.attributes):
            cells = self.cells([j])
            by_class = cells[~cells["too_small"]].groupby("label")
            if not by_class.ngroups:
                continue
            worst = cells.loc[by_class["high"].idxmin()].reset_index()
            best = cells.loc[by_class["low"].idxmax()].reset_index()
            gap = best["accuracy"] - worst["accuracy"]
            low = gap - np.hypot(best["accuracy"] - best["low"], worst["high"] - worst["accuracy"])
            i = low.idxmax()
            ends = {"worst": self.described(worst.loc[i]), "best": self.described(best.loc[i])}
            gaps.append({"attribute": attribute, "gap": gap[i], "low": low[i], **ends})
        return max(gaps, key=lambda found: found["low"], default=None)

    def rates(self, rows: np.ndarray, groups: Groups) -> pd.DataFrame:
        """Accuracy and any of RATES for each group, each with its _low and _high."""
        correct = self.correct[rows]
        found = {"accuracy": uncertainty.share(correct, groups)}
        if self.positive is not None:
            truth = self.outcomes.labels[rows] == self.positive
            called = self.outcomes.predictions[rows] == self.positive
            if self.ranks is not None:
                found["auroc"] = uncertainty.auroc(truth, self.ranks[rows], groups)
            for name, among in (("sensitivity", truth), ("specificity", ~truth), ("ppv", called)):
                found[name] = uncertainty.share((truth == called)[among], groups.take(among))
        parts = [
            frame.set_axis([name, f"{name}_low", f"{name}_high"], axis=1)
            for name, frame in found.items()
        ]
        return pd.concat(parts, axis=1).assign(n=groups.sizes, too_small=groups.are_too_small())

    def by_value(self, j: int) -> tuple[np.ndarray, Groups]:
        known = self.outcomes.biases[:, j] != UNKNOWN
        groups = Groups(self.outcomes.biases[:, j], len(self.schema.values[j]), self.subjects)
        return known, groups.take(known)

    def _attribute(self, j: int) -> dict[str, Any]:
        scores: dict[str, Any] = self.outcomes.attribute(j) | self._coverage([j])
        if self.subjects is not None:
            scores |= self._across_subjects(j)
        rates = self.rates(*self.by_value(j)).set_axis(self.schema.values[j])
        return scores | {"values": rates[rates["n"] > 0].to_dict("index")}

    def _across_subjects(self, j: int) -> dict[str, float]:
        """A subject may lie in several cells, so the cells' own intervals can be too narrow."""
        cells = self.cells([j])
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

    @cached_property
    def summary(self) -> dict[str, Any]:
        """This model's part of the JSON report."""
        (overall,) = self.rates(np.arange(len(self.correct)), self.everyone).to_dict("records")
        del overall["too_small"]
        scores = {"n": overall["n"], **overall, **self.outcomes.summary()}
        scores |= self._coverage(self.joint)
        scores |= {
            "worst": self.described(self.judged.iloc[0]),
            "best": self.described(self.judged.iloc[-1]),
            "matters_most": self.widest_gap(),
            "attributes": {a: self._attribute(j) for j, a in enumerate(self.schema.attributes)},
        }
        if self.outcomes.train_labels is not None and self.joint:
            scores["train_weighted"] = self.train_weighted()
            scores["maba"] = {c: self.outcomes.maba(c) for c in ("paper", "release")}
        return scores
