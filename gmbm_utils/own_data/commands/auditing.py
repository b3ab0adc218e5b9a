"""`gmbm audit`: where any model's predictions fail. It never imports PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import check_whole
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.metrics import Outcomes, attribute_subsets
from gmbm_utils.own_data.auditing.thresholds import Target
from gmbm_utils.own_data.inputs import categories, said
from gmbm_utils.own_data.inputs import predictions as predicted
from gmbm_utils.own_data.inputs.categories import column_list, listed_columns
from gmbm_utils.own_data.inputs.image_paths import folders
from gmbm_utils.own_data.inputs.options import TableOptions, check_types
from gmbm_utils.own_data.inputs.reader import Source, read_cells
from gmbm_utils.own_data.pages.audit_report import Audit, Pictures


def audit(
    table: Source,
    label: str,
    prediction: str | Sequence[str] | None = None,
    bias: str | Sequence[str] = (),
    *,
    score: str | Sequence[str] | None = None,
    positive: object = None,
    threshold: float | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    separator: str | None = None,
    baseline: str | None = None,
    subject: str | None = None,
    image: str | None = None,
    predictions: Source | None = None,
    on: str | None = None,
    train: Source | None = None,
    max_order: int | None = None,
    **reading: Any,
) -> Audit:
    """Score columns of predicted classes or of scores. Others are compared with the `baseline`.

    That is the first by default. docs/own-data.md describes every option, and docs/inputs.md those
    for `reading` the table.
    """
    check_types(locals())
    options = TableOptions.of(reading, but=["skip_unreadable"])
    label = categories.one_column(label, "label")
    guessed, scored = listed_columns(prediction, "prediction"), listed_columns(score, "score")
    attributes = column_list(bias, "bias")
    columns = [label, *attributes, *filter(None, [subject, image])]
    names = _model_names(guessed + scored, columns, baseline, predictions is not None)
    guessed, scored = ([names[column] for column in each] for each in (guessed, scored))
    target = Target.of(sensitivity, specificity)
    _check_rule(threshold, target, bool(scored), separator, train is not None)
    if max_order is not None:
        check_whole(option("max_order"), max_order, 1)
    attribute_subsets(len(attributes), max_order)  # refuse before reading anything
    blanks = options.blanks
    blanks.check([label, *guessed, *scored, *attributes])
    exact = categories.among(options.as_written, [label, *guessed, *attributes])

    rows = predicted.read(table, columns, names, predictions, on, options.encoding)
    whole = [predicted.nan_as_blank(rows, scored)]
    if separator:  # a blank cell then lists no label
        rows.frame[[label, *guessed]] = rows.frame[[label, *guessed]].replace("", separator)
    tables = [blanks.settle(rows, [label, *guessed], attributes, scored)]
    if train is not None:
        whole.append(read_cells(train, [label, *attributes], encoding=options.encoding))
        tables.append(blanks.settle(whole[1], [label], attributes))
    notes = [note for read in tables for note in read.notes]
    notes += blanks.idle(whole, [label, *guessed, *attributes])
    if options.images and not image:
        notes.append(said.unused_option("images", f"without {option('image')}"))
    subjects = categories.encode_subjects(tables[0].frame[subject]) if subject else None
    if separator:
        tables[0], places = predicted.by_label(tables[0], [label, *guessed], separator, notes)
        subjects = places if subjects is None else subjects[places]

    classes = predicted.classes_of(tables, label, guessed, notes, bool(exact & {label, *guessed}))
    classes = replace(
        classes, positive=predicted.positive_class(classes.names, positive, bool(scored))
    )
    if scored:
        classes = predicted.decided(
            predicted.with_scores(classes, tables[0], scored, notes), threshold, target, notes
        )
    biases, values = categories.encode_attributes(
        tables, attributes, options.bins, options.categorical, notes, list(exact)
    )
    training: tuple[Any, Any] = (None, None)
    if train is not None:
        training = classes.labels[1], biases[1]
        both = (np.column_stack(pair).T for pair in zip(classes.labels, biases, strict=True))
        for name, audited, trained in zip([label, *attributes], *both, strict=True):
            if not np.isin(audited, trained).any():
                raise InputError(
                    f"{tables[1].name}: '{name}' shares no value with the audited table. Write "
                    "both alike."
                )
    folder = Path.cwd() if isinstance(table, pd.DataFrame) else Path(table).parent
    return Audit(
        Schema(label, classes.names, tuple(attributes), values),
        {
            name: Outcomes(
                *(classes.labels[0], classes.predicted[name], biases[0], len(classes.names)),
                *(*training, max_order),
            )
            for name in names.values()
        },
        tuple(notes),
        subjects=subjects,
        positive=classes.positive,
        scores=classes.scores,
        pictures=Pictures(tables[0].frame[image], folder, folders(options.images))
        if image
        else None,
        multi_label=bool(separator),
    )


def _model_names(
    models: list[str], others: list[str], baseline: str | None, is_joined: bool
) -> dict[str, str]:
    """Each model's name by its column, the baseline first. No column is scored against itself."""
    column_list(models, "prediction or score")
    if baseline not in (None, *models):
        raise InputError(f"The baseline {quoted(baseline)} is not one of {some(models)}.")
    if not is_joined and others[0] in models:
        raise InputError(
            f"{quoted(others[0])} is named as the labels and as a model's column, so it would be "
            "scored against itself."
        )
    ordered = sorted(models, key=lambda name: name != baseline)
    return {x: f"predicted {x}" if is_joined and x in others else x for x in ordered}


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
