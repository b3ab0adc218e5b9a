"""What `repair` did and found, as sentences. Each decorated function is one kind."""

from typing import Any

from gmbm_utils.engine.core.notes import Level, as_note, quote
from gmbm_utils.errors import option
from gmbm_utils.tools.audit.figures import change
from gmbm_utils.tools.audit.release_text import rows_that_settle

finding = as_note(Level.FINDING)


@finding
def next_step(found: dict[str, Any], method: str, share_scored: float) -> str:
    keep = "keep `repaired.model` with `repaired.save(folder)`, and audit it on new images"
    if found["outcome"] == "helped":
        if found["decision"] == "trade-off":
            return f"Next: if the groups that gained are worth those that fell, {keep}."
        return f"Next: {keep}."
    if found["is_gain_hidden"]:
        return (
            "Next: keep your model for now. Let `discover(data, model=model)` propose attributes, "
            f"and give those that should not matter as {option('bias')}."
        )
    if found["decision"] == "undecided":
        return f"Next: keep your model for now, and {rows_that_settle(found, share_scored)}."
    other = "refit the last layer alone" if method == "gmbm" else "train a new model with `fit`"
    return (
        "Next: keep your model. Check with `discover(data, model=model)` that it leans on this "
        f"attribute, and that the attribute is not the class itself. If it does, {other}."
    )


@finding
def refitted(layer: str, method: str) -> str:
    return f"Only the last layer, {quote(layer)}, was refitted, by {method}."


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
