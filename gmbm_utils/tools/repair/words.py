"""What `repair` did and found, as sentences. Each decorated function is one kind."""

from typing import Any

from gmbm_utils.engine.core.words import Level, Note, quoted, worded
from gmbm_utils.errors import option
from gmbm_utils.tools.audit import outcome_words
from gmbm_utils.tools.audit.figures import change

finding = worded(Level.FINDING)


def verdict(found: dict[str, Any], is_cross_fitted: bool) -> list[Note]:
    if found["outcome"] == "helped":
        text = "The repair helped, so use the copy."
    elif found["outcome"] == "harmed":
        text = "The repair did harm, so keep your model."
    elif found["is_gain_hidden"]:
        text = (
            "Whether the repair helped is unclear: with no attributes, these rows show its price "
            "and hide any gain."
        )
    elif outcome_words.is_alike(found):
        text = "The repair changed little, so keep your model."
    else:
        text = "Whether the repair helped is unclear, so keep your model for now."
    rows = "rows, each scored by a refit that never saw it" if is_cross_fitted else "held-out rows"
    return [outcome_words.outcome(text, rows, found), outcome_words.price(found)]


@finding
def next_step(found: dict[str, Any], method: str, share_scored: float) -> str:
    if found["outcome"] == "helped":
        return (
            "Next: keep `repaired.model` with `repaired.save(folder)`, and audit it on new images."
        )
    if found["is_gain_hidden"]:
        return (
            "Next: let `discover(data, model=model)` propose attributes, and give those that "
            f"should not matter as {option('bias')}."
        )
    other = "refit the last layer alone" if method == "gmbm" else "train a new model with `fit`"
    if found["outcome"] == "harmed" or outcome_words.is_alike(found):
        return (
            "Next: check with `discover(data, model=model)` that the model leans on this "
            f"attribute, and that it is not the class itself. If it does, {other}."
        )
    return f"Next: {outcome_words.more_rows(found, share_scored)}."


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
    if gain["low"] <= 0:
        return f"A general backbone did not clearly do better. {scores}"
    return (
        "Your model's features hold too little of the class, and a general backbone would do "
        f"better. {scores} To get that model, call `fit` on the same data."
    )


@finding
def features_doubted(own: float, why: str) -> str:
    return (
        f"The mean over groups is only {own:.1f}%, so your model's features may hold too little of "
        f"the class, and `fit` on a general backbone may do better. That was not measured: {why}"
    )
