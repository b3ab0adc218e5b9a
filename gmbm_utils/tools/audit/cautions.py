"""An audit's warnings, and how to read its metrics. Each decorated function is one kind."""

import math
from typing import Any

import numpy as np

from gmbm_utils.engine.core.notes import Level, Note, as_note, plural, quote, some
from gmbm_utils.errors import option
from gmbm_utils.metrics import TINY_GROUP
from gmbm_utils.tools.audit.figures import metric, shown
from gmbm_utils.tools.audit.model_scores import STRAY_ROWS, ModelScores
from gmbm_utils.tools.audit.rates import worst_place
from gmbm_utils.tools.audit.uncertainty import MANY_UNITS

note = as_note(Level.NOTE)
caution = as_note(Level.CAUTION)
warning = as_note(Level.WARNING)
_PLAINLY_BACKWARDS = 10  # an AUROC this low is warned of, however few the rows


@warning
def one_answer(model: str, answer: str) -> str:
    return f"{quote(model)} only ever predicts {quote(answer)}."


@warning
def score_backwards(model: str, positive: str, scores: dict[str, Any]) -> str:
    return (
        f"{quote(model)} runs the wrong way: it is lower for {quote(positive)} than for the "
        f"others, with AUROC {metric(scores, 'auroc')}. It may be the other class's score: check "
        f"that, and {option('positive')}."
    )


@warning
def miscalibrated(model: str, where: str, positive: str, found: dict[str, Any]) -> str:
    return (
        f"the scores of {quote(model)} are no true probabilities {where}. They average "
        f"{found['mean_score']:.1f}%, but {metric(found, 'share')}% of those rows are "
        f"{quote(positive)}."
    )


@warning
def stray_values(attribute: str, sizes: dict[str, int]) -> str:
    rare = some(f"{quote(value)} ({n})" for value, n in sizes.items())
    return (
        f"{quote(attribute)} has values with hardly any rows: {rare}. If they are strays, "
        f"name them with {option('missing')}."
    )


@note
def lowest_small_group(count: int, lowest: float) -> str:
    return (
        f"Too small to judge: {plural(count, 'joint group')}. The lowest has {lowest:.1f}%, which "
        "is the figure for the worst group."
    )


@note
def empty_cells(cells: int, possible: int) -> str:
    return f"{cells:,} of {possible:,} cells have rows. Empty cells are left out."


@note
def subjects_allowed_for(subjects: int) -> str:
    return f"The intervals and tests allow for {plural(subjects, 'subject')}."


@note
def auroc_withheld() -> str:
    return (
        "An AUROC has no interval where a class has one row or subject, and a change in AUROC none "
        f"where a class has under {MANY_UNITS}: so few cannot show how much it varies."
    )


@note
def sba_reading(value: float) -> str:
    return (
        f"SBA (scaled bias amplification) is {shown(value, '.3g')}. It is 0 when each group is "
        "predicted each class as often as it has it. It shrinks as N grows and misses errors that "
        "cancel, so compare it only on the same rows."
    )


@note
def maba_reading(value: float) -> str:
    return (
        f"MABA (multi-attribute bias amplification; release, base) is {shown(value, '.3g')}. It is "
        "0 when the groups' predicted shares equal those of the training data, so a shifted test "
        "set raises it even for a perfect model."
    )


@note
def conflicts_from_audited_rows() -> str:
    return (
        f"Conflicting cells were judged from the audited rows. Give {option('train')} to use the "
        "training data, and for MABA."
    )


@note
def conflicts_unknown(attributes: list[str]) -> str:
    return (
        f"In these rows the class hardly goes with {some(map(quote, attributes))}, so they cannot "
        f"show which cells conflict. Give {option('train')} for that, and for MABA."
    )


@warning
def never_known(attribute: str) -> str:
    return (
        f"{quote(attribute)} is known on none of the scored rows, so its groups could not be "
        "scored. To score them, give its value for some test rows too."
    )


@note
def order_limited(order: int | None) -> str:
    return f"SBA and MABA cover combinations of at most {order} attributes."


@caution
def cells_untrained(cells: int) -> str:
    return f"MABA leaves out {plural(cells, 'cell')} with no training rows."


@caution
def rows_unweighted(rows: int) -> str:
    return (
        f"the train-weighted average leaves out {plural(rows, 'training row')}, whose groups have "
        "no audited row."
    )


@caution
def mostly_noise(name: str, share: float) -> str:
    return (
        f"cells of under {TINY_GROUP} rows make {share:.0%} of {name}, so it is mostly noise. Name "
        f"fewer attributes, or lower {option('max_order')}."
    )


@caution
def mostly_empty() -> str:
    return "most cells are empty. SBA and MABA count an absent class as no gap, which lowers them."


def readings(model: ModelScores) -> list[Note]:
    """How to read SBA and MABA."""
    scores = model.summary
    lines = [sba_reading(scores["sba"])] if model.joint else []
    return lines + ([maba_reading(scores["maba"]["release"]["base"])] if "maba" in scores else [])


def cautions(
    models: dict[str, ModelScores], main: ModelScores, comparisons: dict[str, dict[str, Any]]
) -> list[Note]:
    """List the cautions on each model, and then on the groups and metrics of the `main` one."""
    notes = [note for name, model in models.items() for note in _of_model(name, model)]
    notes += _small_groups(main) + metric_cautions(main)
    if main.subjects is not None and not main.multi_label:
        notes.append(subjects_allowed_for(main.everyone.units[0]))
    if _withholds([*(model.summary for model in models.values()), *comparisons.values()]):
        notes.append(auroc_withheld())
    return notes


def _withholds(reports: list[dict[str, Any]]) -> bool:
    for report in reports:
        if "auroc" in report:
            is_change = isinstance(report["auroc"], dict)
            values = (x if is_change else x["values"] for x in report["attributes"].values())
            for each in (report, *(rates for found in values for rates in found.values())):
                if math.isnan(each["auroc"]["low"] if is_change else each["auroc_low"]):
                    return True
    return False


def _of_model(name: str, model: ModelScores) -> list[Note]:
    scores, classes = model.summary, model.schema.classes
    notes = []
    if np.ptp(model.outcomes.predictions) == 0 and scores["n"] > 1:
        notes.append(one_answer(name, classes[model.outcomes.predictions[0]]))
    if model.positive is None or "auroc" not in scores:
        return notes
    positive = classes[model.positive]
    if scores["auroc"] <= _PLAINLY_BACKWARDS or (
        scores["auroc_high"] < 50 and scores["auroc"] < 45
    ):
        return [*notes, score_backwards(name, positive, scores)]
    if "calibration" in scores and (place := worst_place(scores["calibration"])):
        where = "".join(f"where {name} = {quote(value)}" for name, value in place[0].items())
        notes.append(miscalibrated(name, where or "on all rows", positive, place[1]))
    return notes


def _small_groups(model: ModelScores) -> list[Note]:
    scores = model.summary
    notes = []
    for attribute, found in scores["attributes"].items():
        sizes = {value: rates["n"] for value, rates in found["values"].items()}
        rare = {value: n for value, n in sizes.items() if n < STRAY_ROWS}
        if not sizes:
            notes.append(never_known(attribute))
        elif 0 < len(rare) < len(sizes):
            notes.append(stray_values(attribute, rare))
    if scores["worst_group"] < scores["worst"]["accuracy"]:
        small = model.cells(model.joint)["too_small"].sum()
        notes.append(lowest_small_group(small, scores["worst_group"]))
    if scores["cells"] < scores["possible_cells"]:
        notes.append(empty_cells(scores["cells"], scores["possible_cells"]))
    return notes


def metric_cautions(model: ModelScores) -> list[Note]:
    """List the cautions that belong beside a metric, and not beside the findings."""
    if not model.joint:
        return []
    outcomes = model.outcomes
    pairs = outcomes.pairs
    notes = []
    terms = {"SBA": (pairs["scaled_gap"], pairs["n"])}
    if outcomes.train_biases is None:
        unknown = [
            model.schema.attributes[j] for j in model.joint if not outcomes.shows_conflicts([j])
        ]
        notes.append(conflicts_unknown(unknown) if unknown else conflicts_from_audited_rows())
    else:
        terms["MABA"] = pairs["delta"], pairs[["n", "n_train"]].min(axis=1)
        if untrained := (pairs["leads"] & (pairs["n_train"] == 0)).sum():
            notes.append(cells_untrained(untrained))
        trained = (outcomes.train_biases >= 0).all(1).sum()
        if untested := trained - model.cells(model.joint)["n_train"].sum():
            notes.append(rows_unweighted(untested))
    for name, (term, sizes) in terms.items():
        total, tiny = term.abs().sum(), term[sizes < TINY_GROUP].abs().sum()
        if tiny > total / 3:
            notes.append(mostly_noise(name, tiny / total))
    if 2 * model.summary["cells"] < model.summary["possible_cells"]:
        notes.append(mostly_empty())
    if len(outcomes.subsets[-1]) < len(model.joint):
        notes.append(order_limited(outcomes.max_order))
    return notes
