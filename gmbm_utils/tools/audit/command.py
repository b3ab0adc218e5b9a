"""`gmbm audit`: where any model's predictions fail."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import pandas as pd

from gmbm_utils.engine.core.files import output_file, write_text
from gmbm_utils.engine.core.notes import quoted, some, unused_option
from gmbm_utils.engine.core.settings import check_whole
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import Outcomes, attribute_subsets
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.audit import scores
from gmbm_utils.tools.audit.gate import Gate
from gmbm_utils.tools.audit.report import Audit
from gmbm_utils.tools.audit.scores import Target
from gmbm_utils.tools.data.classes import positive_class
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.read import Answers, read_data
from gmbm_utils.tools.data.request import NONE, Names, Reading, Roles, as_list, column_names
from gmbm_utils.tools.data.tables import NoSuchColumn

_Arguments = ParamSpec("_Arguments")


def _in_typed_order(function: Callable[_Arguments, Audit]) -> Callable[_Arguments, Audit]:
    """The last model named is the one that is judged, be it a prediction or a score."""

    @wraps(function)
    def ordered(*arguments: Any, **named: Any) -> Audit:
        if [name for name in named if name in ("score", "prediction")] == ["score", "prediction"]:
            named.setdefault("_order", [*as_list(named["score"]), *as_list(named["prediction"])])
        return function(*arguments, **named)

    return ordered


@_in_typed_order
@command
def audit(
    table: Any,
    label: Any,
    prediction: Names = None,
    bias: Any = (),
    *,
    score: Names = None,
    positive: object = None,
    threshold: float | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    separator: str | None = None,
    baseline: str | None = None,
    floor: float | None = None,
    margin: float | None = None,
    html: str | Path | None = None,
    tex: str | Path | None = None,
    overwrite: bool = False,
    split: Any = None,
    subject: Any = None,
    image: str | None = None,
    predictions: str | Path | pd.DataFrame | None = None,
    on: str | None = None,
    train: str | Path | pd.DataFrame | None = None,
    max_order: int | None = None,
    _order: Sequence[str] = (),
    **reading: Any,
) -> Audit:
    """Score columns of predicted classes or of scores. Others are compared with the `baseline`.

    That is the first by default. docs/options.md and docs/inputs.md describe every option.
    """
    roles = Roles.of(table, image, label, bias, split, subject)
    guessed, scored = column_names(prediction, "prediction"), column_names(score, "score")
    if not (roles.biases and guessed + scored):
        raise InputError(
            f"Name a column with {option('bias')}, and one with {option('prediction')} or "
            f"{option('score')}."
        )
    names = _model_names(
        list(map(str, _order)) or guessed + scored, baseline, roles.columns if on else ()
    )
    roles = replace(
        roles, predictions=[names[x] for x in guessed], scores=[names[x] for x in scored]
    )
    target = Target.of(sensitivity, specificity)
    _check_rule(threshold, target, bool(scored), separator, train is not None)
    gate = Gate(floor, margin)
    gate.check(len(names))
    page, tex = (x and output_file(x, overwrite, [table, train, predictions]) for x in (html, tex))
    if max_order is not None:
        check_whole(option("max_order"), max_order, 1)
    attribute_subsets(len(roles.biases), max_order)  # refuse before reading anything
    answers = _second_table(predictions, on, names)

    def audit_as(roles: Roles, reading: Reading) -> tuple[Audit, Data]:
        data = _read(table, roles, reading, answers, train)
        return _score(data, list(names.values()), positive, threshold, target, max_order)

    asked = Reading(separator=separator, **reading)
    report, data = audit_as(roles, asked)
    report = replace(report, rules=replace(gate, coverage=data.coverage))
    if report.gate and report.gate["verdict"] == "pass":
        doubt = _reading_that_stops(gate, roles, data, audit_as)
        report = replace(report, rules=replace(report.rules, other_reading=doubt))
    if page:
        write_text(Path(page), report.to_html())
    if tex:
        write_text(Path(tex), report.to_latex())
    return report


def _read(table: Any, roles: Roles, reading: Reading, answers: Answers | None, train: Any) -> Data:
    try:
        data = read_data(table, roles, reading, only_scored=True, answers=answers, train=train)
    except NoSuchColumn as error:
        if answers or error.column not in roles.answers:
            raise
        raise InputError(
            f"{error} To take predictions from a second table, pass {option('predictions')} and "
            f"{option('on')}."
        ) from None
    if reading.images and not roles.image:
        data.notes.append(unused_option("images", f"without {option('image')}"))
    return data


def _score(
    data: Data,
    names: Sequence[str],
    positive: object,
    threshold: float | None,
    target: Target | None,
    max_order: int | None,
) -> tuple[Audit, Data]:
    """Turn any scores into classes, and audit the models of `names`."""
    chosen = positive_class(data.schema.classes, positive, is_needed=bool(data.scores))
    if data.scores and chosen is not None:
        if threshold is None:
            scores.refuse_confidences(data)
        data, chosen = scores.against_the_rest(data, chosen)
        data = scores.decided(data, chosen, threshold, target)
    training = data.training
    models = {
        name: Outcomes(
            data.labels,
            data.predicted[name],
            data.biases,
            len(data.schema.classes),
            None if training is None else training.labels,
            None if training is None else training.biases,
            max_order,
        )
        for name in names
    }
    report = Audit(
        data.schema,
        models,
        tuple(data.notes),
        subjects=data.subjects,
        positive=chosen,
        scores=dict(data.scores),
        pictures=data if data.roles.image else None,
        multi_label=bool(data.reading.separator),
        target=target,
    )
    return report, data


def _reading_that_stops(
    gate: Gate,
    asked: Roles,
    data: Data,
    audit_as: Callable[[Roles, Reading], tuple[Audit, Data]],
) -> dict[str, str] | None:
    """Find another reading of the guessed split or subjects, under which the gate does not pass."""

    def read(split: str, subjects: Sequence[str] | None) -> tuple[Audit, Data]:
        reading = data.reading
        if split != data.roles.split:  # training rows need not have answers
            reading = replace(reading, drop_blank=True, test=())
        return audit_as(replace(asked, split=split, subjects=subjects), reading)

    def passes(report: Audit) -> bool:
        decided = replace(report, rules=gate).gate
        return bool(decided and decided["verdict"] == "pass")

    guessed_split = str(data.roles.split)
    # Whoever names the test rows' values has confirmed the split.
    is_open = data.guesses.get("split") and not as_list(data.reading.test)
    for split in dict.fromkeys(
        [guessed_split, *([*data.guesses["split"], NONE] if is_open else ())]
    ):
        rows = data
        if split != guessed_split:
            doubt = {"option": "split", "column": guessed_split if split == NONE else split}
            try:
                report, rows = read(split, asked.subjects)
            except InputError:
                return doubt
            if not passes(report):
                return doubt
        columns = rows.guesses.get("subject", [])
        for subjects in [*([column] for column in columns), []] if columns else ():
            if subjects != list(rows.roles.subjects or ()) and not passes(read(split, subjects)[0]):
                return {"option": "subject", "column": (subjects or columns)[0]}
    return None


def _model_names(models: list[str], baseline: str | None, taken: Sequence[str]) -> dict[str, str]:
    """Each model's name by its column, the baseline first. A second table may reuse a title."""
    if baseline not in (None, *models):
        raise InputError(f"The baseline {quoted(baseline)} is not one of {some(models)}.")
    ordered = sorted(models, key=lambda name: name != baseline)
    return {name: f"predicted {name}" if name in taken else name for name in ordered}


def _second_table(table: Any, on: str | None, names: dict[str, str]) -> Answers | None:
    if (table is None) != (on is None):
        raise InputError(f"{option('predictions')} and {option('on')} go together. Give both.")
    if on is None:
        return None
    left, _, right = on.partition("=")
    return Answers(table, left, right or left, names)


def _check_rule(
    threshold: float | None,
    target: Target | None,
    has_scores: bool,
    separator: str | None,
    has_train: bool,
) -> None:
    if threshold is not None and not (has_scores and math.isfinite(threshold)):
        raise InputError(
            f"{option('threshold')} takes a finite number, and needs {option('score')}."
        )
    if target and (threshold is not None or not has_scores):
        raise InputError(
            f"{option(target.rate)} needs {option('score')}, and takes the place of "
            f"{option('threshold')}."
        )
    if separator is not None and (has_scores or has_train or not separator):
        raise InputError(
            f"{option('separator')} takes a character, and goes with neither {option('score')} nor "
            f"{option('train')}."
        )
