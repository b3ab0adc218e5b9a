"""What `repair` did and found, as sentences. Each decorated function is one kind."""

from typing import Any

from gmbm_utils.core.words import Level, option, quoted, worded
from gmbm_utils.own_data.pages.figures import change

finding = worded(Level.FINDING)


def _direction(gain: dict[str, Any]) -> int:
    return 1 if gain["low"] > 0 else -1 if gain["high"] < 0 else 0


@finding
def outcome(
    gain: dict[str, Any],
    in_conflicts: dict[str, Any],
    before: dict[str, Any],
    after: dict[str, Any],
) -> str:
    verdict = "made no clear difference"
    if _direction(gain) < 0:
        verdict = "made the model worse, so keep yours"
    elif _direction(gain) > 0:
        verdict = "helped"
    elif _direction(in_conflicts) > 0 and after["worst_group"] > before["worst_group"]:
        verdict = (
            "helped the rows that go against the shortcut, but not clearly the groups as a whole"
        )
    return (
        f"The repair {verdict}. On {after['n']:,} held-out rows, the worst group went from "
        f"{before['worst_group']:.1f}% to {after['worst_group']:.1f}% right, and all rows from "
        f"{before['accuracy']:.1f}% to {after['accuracy']:.1f}%. The mean over groups moved by "
        f"{change(gain)} points."
    )


@finding
def outcome_unseen(before: float, after: float, rows: int) -> str:
    return (
        f"Whether the repair helped is unknown. On {rows:,} held-out rows, the mean over classes "
        f"went from {before:.1f}% to {after:.1f}% right, but they share the other rows' shortcuts. "
        f"To see a gain, let `discover` propose attributes, and give them as {option('bias')}."
    )


@finding
def refitted(layer: str, method: str) -> str:
    return f"Only the last layer, {quoted(layer)}, was refitted, by {method}."


@finding
def fine_tuned() -> str:
    return "Every layer was fine-tuned by ABIL, and then the last by GSFT."


@finding
def features_compared(general: str, own: float, other: float, gain: dict[str, Any]) -> str:
    scores = (
        f"On a sample of the held-out rows, a head on {general} has {other:.1f}% as its mean over "
        f"groups, against {own:.1f}% here: {change(gain)} points."
    )
    if _direction(gain) <= 0:
        return f"A general backbone did not clearly do better. {scores}"
    return (
        "Your model's features hold too little of the class, and a general backbone would do "
        f"better. {scores} To get that model, call `fit` with {option('method', 'auto')}."
    )


@finding
def features_doubted(own: float, why: str) -> str:
    return (
        f"The mean over groups is only {own:.1f}%, so your model's features may hold too little of "
        f"the class, and `fit` on a general backbone may do better. That was not measured: {why}"
    )
