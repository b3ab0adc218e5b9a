"""What `repair` did and found, as sentences. Each decorated function is one kind."""

from typing import Any

from gmbm_utils.core.words import Level, option, quoted, worded
from gmbm_utils.own_data.pages.figures import change

finding = worded(Level.FINDING)


def _direction(gain: dict[str, Any]) -> int:
    return 1 if gain["low"] > 0 else -1 if gain["high"] < 0 else 0


@finding
def outcome(gain: dict[str, Any], before: float, after: float, rows: int) -> str:
    verdict = {
        1: "helped",
        0: "made no clear difference",
        -1: "made the model worse, so keep yours",
    }
    return (
        f"The repair {verdict[_direction(gain)]}. On {rows:,} held-out rows, the mean over groups "
        "moved "
        "by "
        f"{change(gain)} points, and the worst group went from {before:.1f}% to {after:.1f}% right."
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
