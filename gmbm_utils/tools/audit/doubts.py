"""What rows with no finding could still hide, and how many would settle it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.metrics import group_ids
from gmbm_utils.tools.audit import evidence, uncertainty
from gmbm_utils.tools.audit.figures import rounded_up

SETTLES = 10  # points; a gap that is surely smaller leaves no doubt
_UNSETTLED = 0.1  # the share of audits that the rows asked for may leave in doubt


@dataclass(frozen=True)
class Doubt:
    """`cell` could lie `gap` points below its yardstick, and no other cell further.

    With `rows_each` in every group, a gap of `SETTLES` points would be found or ruled out.
    """

    cell: dict[Any, Any]
    gap: float
    rows_each: int

    def facts(self) -> dict[str, Any]:
        more = rounded_up(max(self.rows_each - self.cell["n"], 1))
        asked = {"settles": SETTLES, "more_rows": more, "rows_each": self.rows_each}
        return {"gap": self.gap} | (asked if self.gap > SETTLES else dict.fromkeys(asked))


def hidden_gap(cells: pd.DataFrame) -> Doubt | None:
    """Between a cell and the rest of its class in its `view`, by Newcombe's interval."""
    classes = group_ids(cells[["view", "label"]].to_numpy(int))
    own = [cells[name].to_numpy() for name in ("n", "correct", "effective")]
    totals = np.stack([np.bincount(classes, column)[classes] for column in own])
    has_rest = totals[0] > own[0]
    if not has_rest.any():
        return None
    n, correct, _ = totals[:, has_rest]
    # Few rows may understate the errors, and so the rows that are needed.
    errors = ((n - correct + 1) / (n + 2) + SETTLES / 200).clip(0, 0.5)
    peers = np.bincount(classes)[classes][has_rest]
    variance = (errors * (1 - errors) * peers / (peers - 1)).max()
    cells, (rest, right, effective) = cells[has_rest], (totals - own)[:, has_rest]
    share, accuracy = right / rest, cells["accuracy"].to_numpy()
    above = uncertainty.bounds(share, effective)[1] - 100 * share
    gaps = 100 * share - accuracy + np.hypot(above, accuracy - cells["low"].to_numpy())
    cell = {name: cells[name].iat[gaps.argmax()].item() for name in cells}
    return Doubt(cell, gaps.max(), rows_to_settle(variance, SETTLES, cells))


def hidden_fall(cells: pd.DataFrame, changed: float) -> Doubt:
    """`changed` is the share of all rows on which the two models differ in being right."""
    cell = cells.nsmallest(1, "low").to_dict("records")[0]
    rows = rows_to_settle(changed + SETTLES / 100, SETTLES, cells)
    return Doubt(cell, max(0.0, -cell["low"]), rows)


def rows_to_settle(variance: float, points: float, cells: pd.DataFrame) -> int:
    """For each of `cells`, so that all their intervals end within `points` of the truth."""
    deviations = evidence.needed(0.025) + evidence.needed(_UNSETTLED, len(cells))
    repeats = cells["n"].sum() / cells["effective"].sum()  # a subject's rows tell less each
    rows = variance * (100 * deviations / points) ** 2 * repeats
    return rounded_up(max(rows, 2 * cells["n"].min()))
