"""May a model be released? It passes only where the rows show that every group is good enough."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.arguments import check_share
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.comparison import Comparison
from gmbm_utils.tools.audit.findings import rows_to_settle
from gmbm_utils.tools.audit.groupings import Group
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.uncertainty import Groups
from gmbm_utils.tools.data.coverage import Coverage

STATUS = {"pass": 0, "fail": 1, "undecided": 3}
NEAR = 5  # points; so near its limit, a group may stay undecided with the rows that are asked for

# Of some rows in groups, allowing for so many groups: each one's value, low and high.
_Measure = Callable[[np.ndarray, Groups, int], pd.DataFrame]


@dataclass(frozen=True)
class Gate:
    """A release's rules: no group under the `floor`, and none falling by over the `margin`."""

    floor: float | None = None
    margin: float | None = None
    coverage: Coverage | None = None
    # A guessed `column` and its `option`, if the gate does not pass when that is read otherwise.
    other_reading: dict[str, str] | None = None

    def check(self, models: int) -> None:
        check_share("floor", self.floor, may_be_all=False)
        check_share("margin", self.margin or None, may_be_all=False)
        if self.margin is not None and models < 2:
            raise InputError(
                f"{option('margin')} limits the fall from one model to another. Name two."
            )

    def decide(self, compared: Comparison) -> dict[str, Any] | None:
        """The JSON report's `gate`. Its `group` and `rule` are those that decide it."""
        new = compared.new

        def accuracy(rows: np.ndarray, groups: Groups, among: int) -> pd.DataFrame:
            return uncertainty.share(new.correct[rows], groups, among)

        found = []
        if self.floor is not None:
            nearest = np.clip(0.5, self.floor - NEAR / 100, self.floor + NEAR / 100)
            found.append(
                _judge_rule(new, "floor", 100 * self.floor, accuracy, nearest * (1 - nearest))
            )
        if self.margin is not None:
            variance = compared.changed + self.margin + NEAR / 100
            found.append(_judge_rule(new, "margin", -100 * self.margin, compared.change, variance))
        if not found:
            return None
        order = ["fail", "undecided", "pass"]
        deciding = min(found, key=lambda x: (order.index(x["verdict"]), -x["rows_each"]))
        if deciding["verdict"] == "pass":
            deciding |= self._obstacle(new)
        return deciding | {"floor": self.floor, "margin": self.margin}

    def _obstacle(self, model: ModelScores) -> dict[str, Any]:
        """What stops a pass though every scored group is good enough."""
        if self.other_reading:
            return {"verdict": "undecided", "guess": self.other_reading}
        if self.coverage and (rows := self.coverage.dropped_rows()):
            return {"verdict": "undecided", "dropped": rows}
        absent = _absent_group(model) or (self.coverage and self.coverage.unscored_group())
        return {"verdict": "undecided", "group": absent} if absent else {}


def _judge_rule(
    model: ModelScores, rule: str, limit: float, measure: _Measure, variance: float
) -> dict[str, Any]:
    """Judge every group against one rule's limit.

    To pass, each group's own interval must clear the limit, so their number does not matter.

    To fail, any one is enough, so that interval allows for all that were looked at.
    """
    frames = []
    for i, grouping in enumerate(model.groups.every):
        rows, groups = model.rows_in(grouping)
        widest = measure(rows, groups, max(model.looked_at, 2))
        frame = measure(rows, groups, 1).assign(highest=widest["high"], grouping=i)
        frames.append(frame.assign(too_small=groups.are_too_small()).loc[grouping.tested])
    every = pd.concat(frames).rename_axis("number").reset_index()
    is_unsure = every["too_small"] | ~(every["low"] >= limit)
    verdict = "fail" if (every["highest"] < limit).any() else "undecided"
    if verdict == "fail":
        row = every.nsmallest(1, "highest")
    else:
        row = (every[is_unsure] if is_unsure.any() else every).nsmallest(1, "low")
    (worst,) = row.to_dict("records")
    group = model.identity(Group(model.groups.every[worst["grouping"]], worst["number"]))
    group |= {name: worst[name] for name in ("value", "low", "high", "too_small")}
    if verdict != "fail" and not is_unsure.any():
        verdict = "pass"
    cells = model.cells(model.joint if len(model.cells(model.joint)) else ())
    rows_each = rows_to_settle(variance, NEAR, cells)
    return {"verdict": verdict, "rule": rule, "group": group, "rows_each": rows_each}


def _absent_group(model: ModelScores) -> dict[str, Any] | None:
    """Find a class that has no row with some values, which other classes' rows have."""
    labels = model.cells(())["label"]
    for view in (*((j,) for j in model.joint), model.joint):
        names = [f"value_{j}" for j in view]
        for values, cells in model.cells(view).groupby(names) if names else ():
            if len(cells) < len(labels):
                label = np.setdiff1d(labels, cells["label"])[0]
                return model.named(
                    {"label": label, "n": 0, **dict(zip(names, values, strict=True))}
                )
    return None
