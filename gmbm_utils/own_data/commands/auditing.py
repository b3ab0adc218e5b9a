"""`gmbm audit`: where any model's predictions fail. It never imports PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import check_whole
from gmbm_utils.metrics import Outcomes, attribute_subsets
from gmbm_utils.own_data.inputs import categories
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.categories import (
    Bins,
    column_list,
    listed_columns,
    number,
    value_key,
)
from gmbm_utils.own_data.inputs.image_paths import folders
from gmbm_utils.own_data.inputs.joining import join
from gmbm_utils.own_data.inputs.reader import NoSuchColumn, Source, UserTable, read_cells, some
from gmbm_utils.own_data.pages.audit_report import Audit, Pictures

_PLAINLY_POSITIVE = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")]


@dataclass(frozen=True)
class _Classes:
    """The codes of each table's labels, and of each model's predictions."""

    names: tuple[str, ...]
    labels: list[np.ndarray]
    predicted: dict[str, np.ndarray]
    positive: int | None = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)


def audit(
    table: Source,
    label: str,
    prediction: str | Sequence[str] | None = None,
    bias: str | Sequence[str] = (),
    *,
    score: str | Sequence[str] | None = None,
    positive: object = None,
    threshold: float | None = None,
    baseline: str | None = None,
    subject: str | None = None,
    image: str | None = None,
    images: str | Path | Sequence[str | Path] = (),
    predictions: Source | None = None,
    on: str | None = None,
    train: Source | None = None,
    max_order: int | None = None,
    bins: Bins | None = None,
    categorical: Sequence[str] = (),
    as_written: Sequence[str] = (),
    drop_blank: bool = False,
    keep_blank: bool = False,
    missing: Sequence[object] = (),
    fill: Mapping[str, object] | None = None,
) -> Audit:
    """Score columns of predicted classes or of scores. Others are compared with the `baseline`.

    That is the first by default. docs/own-data.md describes every option.
    """
    label = categories.one_column(label, "label")
    guessed, scored = listed_columns(prediction, "prediction"), listed_columns(score, "score")
    models = column_list(guessed + scored, "prediction or score")
    attributes = column_list(bias, "bias")
    if baseline not in (None, *models):
        raise InputError(f"The baseline '{baseline}' is not one of {some(models)}.")
    if threshold is not None and not (scored and math.isfinite(threshold)):
        raise InputError("--threshold takes a finite number, and needs --score.")
    if max_order is not None:
        check_whole("--max-order", max_order, 1)
    attribute_subsets(len(attributes), max_order)  # refuse before reading anything
    blanks = Blanks(drop_blank, keep_blank, missing, fill or {})
    blanks.check([label, *models, *attributes])
    exact = categories.among(as_written, [label, *guessed, *attributes])

    columns = [label, *attributes, *filter(None, [subject, image])]
    rows = _read(table, columns, models, predictions, on)
    tables = [blanks.settle(_nan_as_blank(rows, scored), [label, *guessed], attributes, scored)]
    if train is not None:
        tables.append(blanks.settle(read_cells(train, [label, *attributes]), [label], attributes))
    notes = [note for read in tables for note in read.notes]

    classes = _classes(tables, label, guessed, notes, bool(exact & {label, *guessed}))
    classes = replace(classes, positive=_positive(classes, positive, bool(scored)))
    if scored:
        classes = _with_scores(classes, tables[0], scored, threshold, notes)
    biases, values = categories.encode_attributes(
        tables, attributes, bins, categorical, notes, list(exact)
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
    frame = tables[0].frame
    folder = Path.cwd() if isinstance(table, pd.DataFrame) else Path(table).parent
    return Audit(
        Schema(label, classes.names, tuple(attributes), values),
        {
            name: Outcomes(
                classes.labels[0],
                classes.predicted[name],
                biases[0],
                len(classes.names),
                *training,
                max_order,
            )
            for name in sorted(models, key=lambda name: name != baseline)
        },
        tuple(notes),
        subjects=categories.encode_subjects(frame[subject]) if subject else None,
        positive=classes.positive,
        scores=classes.scores,
        pictures=Pictures(frame[image], folder, folders(images)) if image else None,
    )


def _read(
    table: Source, columns: list[str], models: list[str], predictions: Source | None, on: str | None
) -> UserTable:
    if (predictions is None) != (on is None):
        raise InputError("--predictions TABLE and --on COL go together. Give both.")
    if predictions is not None and on is not None:
        left, _, right = on.partition("=")
        truth = read_cells(table, [*columns, left])
        return join(truth, read_cells(predictions, [right or left, *models]), left, right or left)
    try:
        return read_cells(table, [columns[0], *models, *columns[1:]])
    except NoSuchColumn as error:
        raise InputError(
            f"{error} To take predictions from a second table, pass --predictions TABLE --on COL."
        ) from None


def _nan_as_blank(table: UserTable, scored: list[str]) -> UserTable:
    """No score is called NA, as a class may be."""
    for name in scored:
        table.frame.loc[table.frame[name].isin(["nan", "NaN", "NA", "N/A", "#N/A"]), name] = ""
    return table


def _classes(
    tables: list[UserTable], label: str, guessed: list[str], notes: list[str], as_written: bool
) -> _Classes:
    audited = tables[0]
    for name in (label, *guessed):
        categories.check_values(audited, name)
    keys = audited.frame[label].value_counts().rename(value_key)
    if 0 not in keys and 0 < keys[keys.index == -1].sum() <= audited.dropped.get(label, 0):
        raise InputError(
            f"{audited.name}: '{label}' has 1, -1 and many blanks, so a blank may mean 0 and -1 "
            f"uncertain. If so, pass --fill {label}=0 --missing=-1; if not, remove those rows."
        )
    columns = [read.frame[label] for read in tables] + [audited.frame[name] for name in guessed]
    coded = categories.encode(label, columns, notes, as_written, are_classes=True)
    predicted = dict(zip(guessed, coded.codes[len(tables) :], strict=True))
    classes = _Classes(coded.names, coded.codes[: len(tables)], predicted)
    for name, codes in predicted.items():
        notes += _check_predictions(f"{audited.name}: '{name}'", codes, classes)
    return classes


def _check_predictions(where: str, codes: np.ndarray, classes: _Classes) -> list[str]:
    def examples(found: np.ndarray) -> str:
        return some((classes.names[code] for code in found), 4)

    given, known = np.unique(codes), np.unique(np.concatenate(classes.labels))
    unknown = np.setdiff1d(given, known)
    if any((value := number(classes.names[code])) is not None and value % 1 for code in unknown):
        raise InputError(f"{where} holds scores ({examples(unknown)}). Name it with --score.")
    if len(unknown) == len(given):
        raise InputError(
            f"{where} ({examples(given)}) shares no value with the labels ({examples(known)}). "
            "Write both alike."
        )
    notes = []
    if len(unknown):
        notes.append(
            f"Warning: {where} predicts values that are never labels: {examples(unknown)}."
        )
    if len(known) > 2 and "-1" in (classes.names[code] for code in np.setdiff1d(known, given)):
        notes.append(
            f"Warning: {where} never predicts the label -1. If that means uncertain, pass "
            "--missing=-1 to drop those rows."
        )
    return notes


def _positive(classes: _Classes, given: object, is_needed: bool) -> int | None:
    keys = list(map(value_key, classes.names))
    if given is not None:
        if str(given) in classes.names:
            return classes.names.index(str(given))
        if value_key(str(given)) not in keys:
            raise InputError(f"--positive cannot be '{given}'. Choose from: {some(classes.names)}.")
        return keys.index(value_key(str(given)))
    for pair in _PLAINLY_POSITIVE:
        if keys == list(map(value_key, pair)):
            return 1
    if is_needed:
        raise InputError(
            f"Which class do high scores mean? Pass --positive with one of: {some(classes.names)}."
        )
    return None


def _with_scores(
    classes: _Classes,
    table: UserTable,
    scored: list[str],
    threshold: float | None,
    notes: list[str],
) -> _Classes:
    """Scores tell one class from the rest, so every other class becomes one."""
    assert classes.positive is not None
    chosen = classes.names[classes.positive]
    if len(classes.names) != 2:
        notes.append(f"The scores are judged as '{chosen}' against all other classes together.")
        if "-1" in classes.names and chosen != "-1":
            raise InputError(
                f"{table.name} has the label -1 beside two others, and it would count as negative. "
                "If it means uncertain, pass --missing=-1; if not, rename it."
            )
        was = classes.positive
        classes = _Classes(
            (f"not {chosen}", chosen),
            [(codes == was).astype(np.int64) for codes in classes.labels],
            {name: (codes == was).astype(np.int64) for name, codes in classes.predicted.items()},
            positive=1,
        )
    assert classes.positive is not None
    scores = {name: _numbers(table, name) for name in scored}
    for name, values in scores.items():
        if threshold is None and not 0 <= values.min() <= values.max() <= 1:
            raise InputError(
                f"{table.name}: '{name}' runs from {values.min():g} to {values.max():g}, so it is "
                "no probability. Pass --threshold: 0 for logits, 50 for percentages."
            )
    cut = 0.5 if threshold is None else threshold
    notes.append(f"A score of {cut:g} or more predicts '{chosen}'.")
    predicted = {
        name: np.where(values >= cut, classes.positive, 1 - classes.positive)
        for name, values in scores.items()
    }
    return replace(classes, predicted=classes.predicted | predicted, scores=scores)


def _numbers(table: UserTable, column: str) -> np.ndarray:
    def parse(text: str) -> float | None:
        plain = text.replace(",", ".").replace("−", "-")
        try:
            value = float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
        except ValueError:
            return None if (unusual := number(text)) is None else float(unusual)
        return value if math.isfinite(value) else None

    values = np.array([parse(text) for text in table.frame[column].to_numpy()], float)
    if np.isnan(values).any():
        table.parsed(column, parse, "A score must be a finite number, such as 0.87.")
    return values
