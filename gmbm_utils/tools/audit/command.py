"""`gmbm audit`: where any model's predictions fail."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, Unpack

import pandas as pd

from gmbm_utils.engine.core.files import output_file, write_text
from gmbm_utils.engine.core.notes import quote, some, unused_option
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
from gmbm_utils.tools.data.request import (
    NONE,
    Names,
    Reading,
    ReadingOptions,
    Roles,
    as_list,
    column_names,
)
from gmbm_utils.tools.data.tables import NoSuchColumn

_Arguments = ParamSpec("_Arguments")


def _in_typed_order(function: Callable[_Arguments, Audit]) -> Callable[_Arguments, Audit]:
    """Keep the models in the order that they were named, since the last is the one judged."""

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
    **reading: Unpack[ReadingOptions],
) -> Audit:
    """Find the groups on which a model fails, compare models, or gate a release.

    It needs only the models' answers. If the table has a split, only its test rows count.

    Parameters
    ----------
    table : path or DataFrame
        The labels, the attributes and the answers, with a row for each case.
    label : str, or one value a row
        The column of the classes.
    prediction : str, or list of str, optional
        Columns of predicted classes, one for each model. The last one named is judged.
    bias : str, or list of str
        The attributes that should not decide the class.
    score : str, or list of str, optional
        Columns of the positive class's score. They add AUROC, ROC curves and calibration. With
        over two classes, the positive one is set against the rest.
    positive : value, optional
        The class of sensitivity, specificity, PPV and NPV. The default is 1, True or yes.
    threshold : float, optional
        The least positive score. The default is 0.5, for scores from 0 to 1 only.
    sensitivity, specificity : float, optional
        Choose the threshold that reaches this share. Each row is judged by a threshold that
        was chosen without it.
    separator : str, optional
        Between several labels in one cell. Each is then scored as present or absent.
    baseline : str, optional
        The model that the others are compared with. The default is the first.
    floor : float, optional
        A gate: no group's true accuracy may be under this share.
    margin : float, optional
        A gate: no group's true accuracy may fall by more than this share.
    html : path, optional
        Write a page that needs no other file, with every table and metric.
    tex : path, optional
        Write the table of groups as LaTeX.
    overwrite : bool
        Replace our earlier output. A file that we did not write, or that you edited, is never
        replaced.
    split : str, or one value a row, optional
        The column that says which rows are the test. By default it is looked for, and "none"
        ignores it.
    subject : str, or one value a row, optional
        The column of patients or the like, whose rows stay together. By default it is looked
        for, and "none" ignores it.
    image : str, optional
        The column of the images, to show the worst group's errors in the page.
    predictions : path or DataFrame, optional
        A second table, which holds the answers.
    on : str, optional
        The column of ids that joins the two, or "file=image" if their titles differ. Paths are
        joined by their ends. A repeated id is refused, as is a row with no answer.
    train : path or DataFrame, optional
        The training rows. They add MABA and Waterbirds' train-weighted average, and decide
        which groups go against the class.
    max_order : int, optional
        SBA and MABA combine at most so many attributes.
    _order : list of str
        Private: the models, in the order in which the command line named them.
    **reading
        The options that say how a table is read.

    Returns
    -------
    Audit
        Print it for the verdict.

    Examples
    --------
    >>> import pandas as pd
    >>> from gmbm_utils import audit
    >>> rows = pd.DataFrame({"y": [0, 0, 1, 1] * 10, "guess": [0, 1, 1, 1] * 10})
    >>> result = audit(rows.assign(site=list("ab") * 20), "y", "guess", bias="site")
    >>> result.to_dict()["differences"][0]["values"]
    {'site': 'b'}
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
        raise InputError(f"The baseline {quote(baseline)} is not one of {some(models)}.")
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
