"""What rows with no finding could still hide, and how many more would settle it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from gmbm_utils.tools.audit import evidence, uncertainty

_GAPS_WORTH_SETTLING = (10, 5, 2)  # points
_POWER = 0.8


@dataclass(frozen=True)
class Doubt:
    """`cell` could lie `gap` points below its yardstick, and no other cell further.

    With `more_rows` of it, a true gap of `settles` points would be found four times in five.
    """

    cell: dict[Any, Any]
    gap: float
    settles: int | None = None
    more_rows: int | None = None


def hidden_gap(cells: pd.DataFrame, tests: int) -> Doubt | None:
    """Between a cell and the rest of its class in its `view`, by Newcombe's interval."""
    by_class = cells.groupby(["view", "label"])
    totals = (
        by_class[["n", "correct", "effective"]].transform("sum")
        - cells[["n", "correct", "effective"]]
    )
    cells = cells.assign(
        rest=totals["correct"] / totals["n"],
        rest_size=totals["effective"],
        peers=by_class["n"].transform("size"),
    )[totals["n"] > 0]
    if cells.empty:
        return None
    above = uncertainty.bounds(cells["rest"], cells["rest_size"])[1] - 100 * cells["rest"]
    gaps = (
        100 * cells["rest"] - cells["accuracy"] + np.hypot(above, cells["accuracy"] - cells["low"])
    )
    cell = cells.iloc[[gaps.argmax()]].to_dict("records")[0]
    if not (settles := _worth_settling(gaps.max())):
        return Doubt(cell, gaps.max())
    middle = np.clip(cell["rest"] - settles / 200, settles / 200, 1)
    rows = _rows(middle * (1 - middle), settles, evidence.needed(evidence.DIFFERENCES, tests))
    # The rest of the class is uncertain too, unless it grows alike.
    rows = 1 / (1 / rows - 1 / max(cell["rest_size"], rows * cell["peers"]))
    return Doubt(cell, gaps.max(), settles, _more(rows, cell))


def hidden_fall(cells: pd.DataFrame, changed: float, tests: int) -> Doubt:
    """`changed` is the share of all rows on which the two models differ in being right."""
    cell = cells.nsmallest(1, "low").to_dict("records")[0]
    gap = max(0.0, -cell["low"])
    if not (settles := _worth_settling(gap)):
        return Doubt(cell, gap)
    rows = _rows(changed + settles / 100, settles, evidence.needed(evidence.FALLS, tests))
    return Doubt(cell, gap, settles, _more(rows, cell))


def _worth_settling(gap: float) -> int | None:
    return next((points for points in _GAPS_WORTH_SETTLING if 1.5 * points <= gap), None)


def _rows(variance: float, points: int, needed: float) -> float:
    return float(variance * (100 * (needed + ndtri(_POWER)) / points) ** 2)


def _more(independent_rows: float, cell: dict[Any, Any]) -> int:
    """Rounded up to two digits. Where subjects repeat, each row tells less."""
    rows = max(independent_rows * cell["n"] / cell["effective"] - cell["n"], 1)
    step = 10 ** max(1, len(str(int(rows))) - 2)
    return math.ceil(rows / step) * step
