"""Whether debiasing helped, and at what price, as sentences. Each function is one kind."""

from typing import Any

from gmbm_utils.engine.core.words import Level, counted, worded
from gmbm_utils.tools.audit.figures import change, rounded_up
from gmbm_utils.tools.audit.outcome import SETTLES

finding = worded(Level.FINDING)

_MEASURES = {
    "groups": "mean accuracy over groups",
    "conflicts": "accuracy on the rows that go against a shortcut",
    "auroc": "AUROC",
    "accuracy": "accuracy on all rows",
}


def _moved(found: dict[str, Any], name: str) -> str:
    each = found[name]
    return (
        f"{_MEASURES[name]} went from {each['before']:.1f} to {each['after']:.1f}, or "
        f"{change(each)} points"
    )


def is_alike(found: dict[str, Any]) -> bool:
    return -SETTLES < found["groups"]["low"] <= 0 <= found["groups"]["high"] < SETTLES


@finding
def outcome(verdict: str, rows: str, found: dict[str, Any]) -> str:
    """`rows` says what the scored rows are."""
    return f"{verdict} On {found['n']:,} {rows}, {_moved(found, found['by'])}."


@finding
def price(found: dict[str, Any]) -> str:
    groups = found["groups"]
    parts = [
        _moved(found, x) for x in ("groups", "auroc", "accuracy") if x in found and x != found["by"]
    ]
    if found["outcome"] == "helped" and found["accuracy"]["high"] < 0:
        parts[-1] = f"the price is that {parts[-1]}"
    worst = "The worst group went from {worst_before:.1f}% right to {worst_after:.1f}%".format(
        **groups
    )
    small = " Very small groups count less, and never as the worst." * groups["has_small_groups"]
    return f"{'; '.join([worst, *parts])}.{small}"


def more_rows(found: dict[str, Any], share_scored: float = 1) -> str:
    """What would settle an unclear outcome, where only a share of the rows is scored."""
    rows = counted(rounded_up(found["groups"]["rows_each"] / share_scored), "row")
    return f"bring each group to about {rows}, which would settle a change of {SETTLES} points"
