"""What `discover` found, as sentences. Each decorated function is one kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gmbm_utils.engine.core.notes import Level, Text, as_note, plural, quote, some
from gmbm_utils.tools.audit.figures import with_interval
from gmbm_utils.tools.discover.naming import Name
from gmbm_utils.tools.discover.views import SIDES

finding = as_note(Level.FINDING)


@finding
def found(open_ones: Sequence[str], classes: Sequence[str], images: int) -> Text:
    things = plural(len(open_ones), "thing goes", "things go")
    apart = f"Set apart, as probably the class itself: {some(classes, 8)}." if classes else ""
    if not open_ones:
        return f"In {images:,} images, nothing was found but what is probably the class itself.", ""
    return (
        f"In {images:,} images, {things} with the class: {some(open_ones, 8)}.",
        f"Only you can say whether that should be so. {apart}".strip(),
    )


@finding
def leant_on(model: str, names: Sequence[str]) -> str:
    if not names:
        return f"These images cannot tell whether {model} leans on any."
    return (
        f"{model[0].upper()}{model[1:]} does worse where the class conflicts with {some(names, 8)}."
    )


@finding
def nothing_found(images: int, difference: float, backbone: str) -> str:
    more = ""
    if difference > 30:
        more = (
            f" About {round(images * (difference / 20) ** 2, -2):,.0f} images would show one of 20."
        )
    return (
        f"No clear split of these {images:,} images goes with the class, which does not show that "
        f"there is no shortcut. One is missed if it never varies within a class, if it does not "
        f"show in {backbone}, or if its share differs between the classes by under about "
        f"{difference:.0f} points.{more}"
    )


@finding
def shares(name: str, classes: Sequence[str], of_b: np.ndarray) -> str:
    most, least = (quote(classes[int(i)]) for i in (of_b.argmax(), of_b.argmin()))
    return f"{name}: side B holds {of_b.max():.0%} of {most} and {of_b.min():.0%} of {least}."


def side_hints(classes: Sequence[str], of_b: np.ndarray, name: Name | None) -> list[str]:
    """What each side stands for, where one must choose between them."""
    hints = [f"commoner in {quote(classes[int(i)])}" for i in (of_b.argmin(), of_b.argmax())]
    if name and not name.is_the_class:
        hints[name.side], hints[1 - name.side] = name.phrase, name.against or "none"
    return [f"{side}: {hint}" for side, hint in zip(SIDES, hints, strict=True)]


def title(name: Name) -> str:
    return (
        "probably the class itself"
        if name.is_the_class
        else f"{name.phrase}, against {name.against or 'none'}"
    )


@finding
def called(name: Name) -> str:
    side = SIDES[name.side]
    if name.is_the_class:
        return (
            f"It is probably the class itself: to the image-text model, side {side} looks more "
            f"like {quote(name.phrase)} even within a class. Those labels may be wrong or hard."
        )
    source = "Measured" if name.is_measured else "Named by an image-text model"
    return f"{source}: {title(name)}. The first is side {side}."


@finding
def no_word_fits() -> str:
    return "No phrase of the vocabulary fits it well."


@finding
def goes_with_answers() -> str:
    return (
        "It goes with the model's answers, and not with the true class, so it conflicts where it "
        "points the model to another class."
    )


@finding
def accuracy_by_side(
    agrees: dict[Any, Any], conflicts: dict[Any, Any], is_clear: bool, has_model: bool
) -> str:
    whose = "Your model's" if has_model else "We trained a plain classifier to compare. Its"
    first, second = (
        f"{with_interval(x['value'], x['low'], x['high'])} (n = {x['n']:,})"
        for x in (agrees, conflicts)
    )
    verdict = "Models do worse on any unusual image, so that alone does not make it a shortcut."
    if not is_clear:
        most = agrees["value"] - conflicts["value"]
        most += np.hypot(agrees["high"] - agrees["value"], conflicts["value"] - conflicts["low"])
        verdict = (
            f"No loss is beyond chance, but one of up to {max(most, 1):.0f} points could be hidden."
        )
    return (
        f"{whose} accuracy, as a mean over the classes, is {first} where the side agrees with "
        f"the class, and {second} where it conflicts. {verdict}"
    )


@finding
def resembles(column: str, agreement: float) -> str:
    return (
        f"It resembles your column {quote(column)}, which gives the side of {agreement:.0f}% of "
        "the images."
    )


@finding
def kind_of_patch(is_inner: bool) -> str:
    where = "on the subject" if is_inner else "around the subject"
    return f"Side B has more of one kind of patch, which the maps show. It lies mostly {where}."


@finding
def may_be_the_class(leaves_the_class: bool) -> str:
    why = "without it the class can hardly be told"
    if leaves_the_class:
        why = "it nearly always goes with the class, and its exceptions are borderline"
    return f"It is probably the class itself: {why}. Adjusting for the class makes a model worse."


@finding
def next_step(has_candidates: bool, page: str | None, has_module: bool = False) -> str:
    if not has_candidates:
        return "Next: add images, or label what you suspect on a few hundred and audit by that."
    where = f"open {page}, " if page else ""
    if has_module:
        return (
            f"Next: {where}judge each candidate by its pictures, and give `repair` those that "
            "should not matter."
        )
    return (
        f"Next: {where}judge each candidate by its pictures, and train without those that should "
        "not matter."
    )
