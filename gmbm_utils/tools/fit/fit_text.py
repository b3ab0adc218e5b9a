"""What `fit` found, as sentences. Each decorated function is one kind."""

import math
from collections.abc import Sequence
from typing import Any

from scipy.special import expit

from gmbm_utils.engine.core.notes import Level, Note, Text, again, as_note, quote, some
from gmbm_utils.errors import option
from gmbm_utils.tools.audit.figures import percent
from gmbm_utils.tools.audit.release_text import rows_that_settle
from gmbm_utils.tools.model.decision import Calibration, Decision, Threshold

finding = as_note(Level.FINDING)
note = as_note(Level.NOTE)
warning = as_note(Level.WARNING)
_FEW_ROWS = 200


@finding
def chose(titles: Sequence[str]) -> str:
    if len(titles) == 1:
        return f"Chose {titles[0]} on validation rows."
    return (
        "Validation rows could not tell the best apart, so the model is the mean of "
        f"{some(titles)}."
    )


@finding
def kept_plain() -> str:
    return "Nothing beat plain ERM (ordinary training) on validation rows, so that is the model."


@finding
def price(cap: float, share: float, paid: float, whole: float) -> Text:
    """What `unlabelled` paid, in points of the mean over classes on held-out training rows."""
    cost = "which does not lower the mean over classes on held-out training rows"
    if paid > 0:
        cost = f"which lowers the mean over classes by {paid:.1f} points on held-out training rows"
    if share == 1:
        return f"The model is wholly the adjusted one, {cost}."
    model = f"{share:.0%} adjusted and {1 - share:.0%} plain, {cost}" if share else "plain ERM's"
    if whole <= cap or not cap:
        return (
            f"The model is {model}, since {'no shortcut was found' if cap else 'the price is 0'}."
        )
    return (
        f"The model is {model}. Adjusting it wholly could cost {whole:.1f} points, and the cap is "
        f"{cap:g}.",
        "If you know that what it passes over is a shortcut, pay more: "
        + again(options={"price": math.ceil(whole)}),
    )


def price_paid(findings: dict[str, Any]) -> list[Note]:
    return [price(**findings["price"])] if "price" in findings else []


@finding
def next_step(found: dict[str, Any] | None, has_attributes: bool, share_scored: float) -> str:
    use = "classify new images with `predict`"
    find = f"run `discover`, and give the candidates that should not matter as {option('bias')}"
    if found and found["outcome"] == "harmed":
        if found["is_gain_hidden"]:
            return (
                f"Next: if new images will be like these, use {option('method', 'erm')}. To see "
                f"whether the loss buys anything, {find}."
            )
        return (
            "Next: do not use this model. Check that no attribute is the class itself, and try "
            f"another {option('method')}."
        )
    if not has_attributes:
        return f"Next: {use}. To see what it leans on, {find}."
    if found and found["decision"] == "undecided":
        return f"Next: {rows_that_settle(found, share_scored)}. Meanwhile, you can {use}."
    if found and found["decision"] == "trade-off":
        return f"Next: if the groups that gained are worth those that fell, {use}."
    return f"Next: {use}, and audit it on rows from where it will be used."


@finding
def only_guesses() -> str:
    return "Next: do not use this model. Check that each image has its own label, or add images."


@finding
def at_unseen_sites(column: str, verdict: str) -> str:
    return f"Trained without each {quote(column)} in turn, and scored on it: {verdict}"


@note
def calibrated(calibration: Calibration, classes: Sequence[str]) -> str:
    shares = some(
        f"{100 * x:.3g}% {quote(name)}" for name, x in zip(classes, calibration.shares, strict=True)
    )
    rough = " So few make them rough." if calibration.rows < _FEW_ROWS else ""
    return (
        f"The probabilities are calibrated on {calibration.rows:,} rows that were held out from "
        f"training, none of them a test row.{rough} They hold where the images are {shares}; for "
        f"another mix, fit with {option('prevalence')}."
    )


@warning
def uncalibrated() -> str:
    return "the probabilities are not calibrated, so read them only as a ranking."


@note
def largest_logit(decision: Decision, classes: Sequence[str]) -> str:
    rule = "the class that the method ranks first"
    if decision.calibration and len(classes) == 2:
        first, second = decision.calibration.offsets
        rule = f"{quote(classes[1])} where its probability is over {percent(expit(second - first))}"
    return (
        f"The prediction is {rule}. That is the method's own rule, which calibration leaves alone, "
        "so it need not be the likeliest class."
    )


@note
def thresholded(threshold: Threshold, classes: Sequence[str]) -> str:
    return (
        f"The prediction is {quote(classes[threshold.positive])} where its probability is "
        f"{percent(threshold.probability)} or more. That threshold was chosen for a "
        f"{threshold.rate} of {100 * threshold.share:g}% on the calibration's rows."
    )


def decided(decision: Decision, classes: Sequence[str]) -> list[Note]:
    """What the probabilities are, and how the prediction is made."""
    first = calibrated(decision.calibration, classes) if decision.calibration else uncalibrated()
    if decision.threshold:
        return [first, thresholded(decision.threshold, classes)]
    return [first, largest_logit(decision, classes)]
