"""Numbers and groups as text."""

import math
from typing import Any

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import quote
from gmbm_utils.errors import short

TITLES = {
    "auroc": "AUROC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
}


def shown(value: float, style: str = ".1f") -> str:
    return "unknown" if math.isnan(value) else format(value, style)


def with_interval(value: float, low: float, high: float, style: str = ".1f") -> str:
    interval = "" if math.isnan(low + value) else f" [{low:{style}}, {high:{style}}]"
    return shown(value, style) + interval


def metric(scores: dict[str, Any], name: str) -> str:
    low, high = (scores.get(f"{name}_{end}", math.nan) for end in ("low", "high"))
    return with_interval(scores[name], low, high)


def change(found: dict[str, float]) -> str:
    return with_interval(found["change"], found["low"], found["high"], "+.1f")


def group_name(schema: Schema, group: dict[str, Any]) -> str:
    if "attributes" in group:
        verb = "conflicts" if len(group["attributes"]) == 1 else "all conflict"
        return (
            f"the rows where {' and '.join(map(quote, group['attributes']))} {verb} with the class"
        )
    label = {} if group["label"] is None else {schema.target: group["label"]}
    pairs = (*label.items(), *group["values"].items())
    return ", ".join(f"{short(name)} = {short(value)}" for name, value in pairs)


def rounded_up(rows: float) -> int:
    """Round an estimate of rows up to two significant digits."""
    step = 10 ** max(1, len(str(int(rows))) - 2)
    return math.ceil(rows / step) * step


def percent(share: float) -> str:
    """Format a share in percent, with the digits that keep it apart from 0 and 100."""
    margin = 100 * min(share, 1 - share)
    return f"{100 * share:.{max(1, 1 - math.floor(math.log10(max(margin, 1e-9))))}f}%"
