"""What `fit` found, as sentences. Each decorated function is one kind."""

from collections.abc import Sequence
from typing import Any

from scipy.special import expit

from gmbm_utils.engine.core.words import Level, Note, quoted, some, worded
from gmbm_utils.errors import option
from gmbm_utils.tools.audit import outcome_words
from gmbm_utils.tools.audit.figures import percent
from gmbm_utils.tools.model.decision import Calibration, Decision, Threshold

finding = worded(Level.FINDING)
note = worded(Level.NOTE)
warning = worded(Level.WARNING)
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


def verdict(found: dict[str, Any]) -> list[Note]:
    erm = "plain ERM (ordinary training)"
    if found["outcome"] == "helped":
        text = f"This model is better than {erm}."
    elif found["outcome"] == "harmed":
        text = f"This model is worse than {erm}."
    elif found["is_gain_hidden"]:
        text = (
            f"Whether this model is better than {erm} is unclear: the held-out rows share the "
            "training rows' shortcuts, so with no attributes they show the price and hide any gain."
        )
    elif outcome_words.is_alike(found):
        text = f"This model is about as good as {erm}."
    else:
        text = f"Whether this model is better than {erm} is unclear."
    return [outcome_words.outcome(text, "held-out rows", found), outcome_words.price(found)]


@finding
def next_step(found: dict[str, Any] | None, has_attributes: bool, share_scored: float) -> str:
    use = "classify new images with `predict`"
    if found and found["outcome"] == "harmed":
        return (
            "Next: do not use this model. Check that no attribute is the class itself, and try "
            f"another {option('method')}."
        )
    if not has_attributes:
        return (
            f"Next: {use}. To see what it leans on, run `discover`, and give the candidates that "
            f"should not matter as {option('bias')}."
        )
    if found and found["outcome"] == "unclear" and not outcome_words.is_alike(found):
        return f"Next: {outcome_words.more_rows(found, share_scored)}. Meanwhile, you can {use}."
    return f"Next: {use}, and audit it on rows from where it will be used."


@finding
def at_unseen_sites(column: str, verdict: str) -> str:
    return f"Trained without each {quoted(column)} in turn, and scored on it: {verdict}"


@note
def calibrated(calibration: Calibration, classes: Sequence[str]) -> str:
    shares = some(
        f"{100 * x:.3g}% {quoted(name)}"
        for name, x in zip(classes, calibration.shares, strict=True)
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
        rule = (
            f"{quoted(classes[1])} where its probability is over {percent(expit(second - first))}"
        )
    return (
        f"The prediction is {rule}. That is the method's own rule, which calibration leaves alone, "
        "so it need not be the likeliest class."
    )


@note
def thresholded(threshold: Threshold, classes: Sequence[str]) -> str:
    return (
        f"The prediction is {quoted(classes[threshold.positive])} where its probability is "
        f"{percent(threshold.probability)} or more. That threshold was chosen for a "
        f"{threshold.rate} of {100 * threshold.share:g}% on the calibration's rows."
    )


def decided(decision: Decision, classes: Sequence[str]) -> list[Note]:
    """What the probabilities are, and how the prediction is made."""
    first = calibrated(decision.calibration, classes) if decision.calibration else uncalibrated()
    if decision.threshold:
        return [first, thresholded(decision.threshold, classes)]
    return [first, largest_logit(decision, classes)]
