"""A table of labels beside predicted classes or scores, as codes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.own_data.inputs import categories, said
from gmbm_utils.own_data.inputs.categories import (
    number,
    split_labels,
    value_key,
)
from gmbm_utils.own_data.inputs.joining import join
from gmbm_utils.own_data.inputs.reader import NoSuchColumn, Source, UserTable, read_cells
from gmbm_utils.own_data.inputs.table_files import MOST_ROWS, check_limit

_PLAINLY_POSITIVE = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")]


@dataclass(frozen=True)
class Classes:
    """The codes of each table's labels, and of each model's predictions."""

    names: tuple[str, ...]
    labels: list[np.ndarray]
    predicted: dict[str, np.ndarray]
    positive: int | None = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)


def read(
    table: Source,
    columns: list[str],
    models: dict[str, str],
    predictions: Source | None,
    on: str | None,
    encoding: str | None,
) -> UserTable:
    """`models` maps each model's column to its name, which none of `columns` has."""
    if (predictions is None) != (on is None):
        raise InputError(f"{option('predictions')} and {option('on')} go together. Give both.")
    if predictions is not None and on is not None:
        left, _, right = on.partition("=")
        right = right or left
        truth = read_cells(table, [*columns, left], encoding=encoding)
        guesses = read_cells(predictions, [right, *models], encoding=encoding)
        return join(
            truth, replace(guesses, frame=guesses.frame.rename(columns=models)), left, right
        )
    try:
        return read_cells(table, [columns[0], *models, *columns[1:]], encoding=encoding)
    except NoSuchColumn as error:
        raise InputError(
            f"{error} To take predictions from a second table, pass {option('predictions')} and "
            f"{option('on')}."
        ) from None


def by_label(
    table: UserTable, columns: list[str], separator: str, notes: list[str]
) -> tuple[UserTable, np.ndarray]:
    """One row for each row and label, which `columns` call present or absent; and its old place."""
    texts = pd.concat([table.frame[column] for column in columns]).unique()
    parts = {text: split_labels(text, separator) for text in texts}
    spellings = pd.Series([part for each in parts.values() for part in each], dtype=object)
    coded = categories.encode(columns[0], [spellings], notes)
    code_of = dict(zip(spellings, coded.codes[0], strict=True))
    rows, count = len(table.frame), len(coded.names)
    check_limit(table.name, rows * count, MOST_ROWS, "pairs of a row and a label")
    if not count:
        raise InputError(f"{table.name}: {quoted(columns[0])} holds no label.")
    has = np.zeros((len(texts), count), bool)
    for row, text in enumerate(texts):
        has[row, [code_of[part] for part in parts[text]]] = True
    answers = np.array(
        [[f"{name}: {x}" for name in coded.names] for x in ("absent", "present")], object
    )
    places = np.arange(rows).repeat(count)
    frame = table.frame.iloc[places].reset_index(drop=True)
    for column in columns:
        present = has[pd.Index(texts).get_indexer(table.frame[column])]
        frame[column] = np.where(present, answers[1], answers[0]).ravel()
    notes.append(said.labels_scored_apart(count, rows))
    return replace(table, frame=frame), places


def nan_as_blank(table: UserTable, scored: list[str]) -> UserTable:
    """No score is called NA, as a class may be."""
    for name in scored:
        table.frame.loc[table.frame[name].isin(["nan", "NaN", "NA", "N/A", "#N/A"]), name] = ""
    return table


def classes_of(
    tables: list[UserTable], label: str, guessed: list[str], notes: list[str], as_written: bool
) -> Classes:
    audited = tables[0]
    for name in (label, *guessed):
        categories.check_values(audited, name)
    keys = audited.frame[label].value_counts().rename(value_key)
    if 0 not in keys and 0 < keys[keys.index == -1].sum() <= audited.dropped.get(label, 0):
        raise InputError(
            f"{audited.name}: '{label}' has 1, -1 and many blanks, so a blank may mean 0 and -1 "
            f"uncertain. If so, pass {option('fill', {label: 0})} and {option('missing', [-1])}; "
            "if "
            "not, remove those rows."
        )
    columns = [read.frame[label] for read in tables] + [audited.frame[name] for name in guessed]
    coded = categories.encode(label, columns, notes, as_written, are_classes=True)
    predicted = dict(zip(guessed, coded.codes[len(tables) :], strict=True))
    classes = Classes(coded.names, coded.codes[: len(tables)], predicted)
    for name, codes in predicted.items():
        notes += _check_predictions(audited.name, name, codes, classes)
    categories.check_for_lists(label, coded.names, notes)
    return classes


def _check_predictions(table: str, column: str, codes: np.ndarray, classes: Classes) -> list[str]:
    where = f"{table}: {quoted(column)}"

    def examples(found: np.ndarray) -> str:
        return some((classes.names[code] for code in found), 4)

    given, known = np.unique(codes), np.unique(np.concatenate(classes.labels))
    unknown = np.setdiff1d(given, known)
    if any((value := number(classes.names[code])) is not None and value % 1 for code in unknown):
        raise InputError(
            f"{where} holds scores ({examples(unknown)}). Name it with {option('score')}."
        )
    if len(unknown) == len(given):
        raise InputError(
            f"{where} ({examples(given)}) shares no value with the labels ({examples(known)}). "
            "Write both alike."
        )
    notes: list[str] = []
    if len(unknown):
        notes.append(said.never_labels(column, [classes.names[code] for code in unknown]))
    if len(known) > 2 and "-1" in (classes.names[code] for code in np.setdiff1d(known, given)):
        notes.append(said.uncertain_never_predicted(column))
    return notes


def positive_class(names: Sequence[str], given: object, is_needed: bool) -> int | None:
    """The one that was named, or else 1, True or yes."""
    keys = list(map(value_key, names))
    if given is not None:
        if str(given) in names:
            return names.index(str(given))
        if value_key(str(given)) not in keys:
            raise InputError(
                f"{option('positive')} cannot be {quoted(given)}. Choose from: {some(names)}."
            )
        return keys.index(value_key(str(given)))
    for pair in _PLAINLY_POSITIVE:
        if keys == list(map(value_key, pair)):
            return 1
    if is_needed:
        raise InputError(
            f"Which class is the positive one, which high scores mean? Pass {option('positive')} "
            f"with one of: {some(names)}."
        )
    return None


def with_scores(
    classes: Classes,
    table: UserTable,
    scored: list[str],
    notes: list[str],
) -> Classes:
    """Scores tell one class from the rest, so every other class becomes one."""
    assert classes.positive is not None
    chosen = classes.names[classes.positive]
    if len(classes.names) != 2:
        notes.append(said.one_against_rest(chosen))
        if "-1" in classes.names and chosen != "-1":
            raise InputError(
                f"{table.name} has the label -1 beside two others, and it would count as negative. "
                f"If it means uncertain, pass {option('missing', [-1])}; if not, rename it."
            )
        was = classes.positive
        classes = Classes(
            (f"not {chosen}", chosen),
            [(codes == was).astype(np.int64) for codes in classes.labels],
            {name: (codes == was).astype(np.int64) for name, codes in classes.predicted.items()},
            positive=1,
        )
    return replace(classes, scores={name: _numbers(table, name) for name in scored})


def _numbers(table: UserTable, column: str) -> np.ndarray:
    def parse(text: str) -> float | None:
        plain = text.replace(",", ".").replace("−", "-")
        try:
            value = float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
        except ValueError:
            return None if (unusual := number(text)) is None else float(unusual)
        return value if math.isfinite(value) else None

    try:
        values = pyarrow.array(table.frame[column]).cast(pyarrow.float64()).to_numpy()
    except ValueError:
        values = np.array([parse(text) for text in table.frame[column].to_numpy()], float)
    if not np.isfinite(values).all():
        table.parsed(column, parse, "A score must be a finite number, such as 0.87.")
    return values


class ChoosesThreshold(Protocol):
    @property
    def rate(self) -> str: ...

    @property
    def share(self) -> float: ...

    def threshold(self, is_positive: np.ndarray, scores: np.ndarray, /) -> float: ...


def decided(
    classes: Classes, threshold: float | None, target: ChoosesThreshold | None, notes: list[str]
) -> Classes:
    """With a predicted class for each score."""
    assert classes.positive is not None
    found = dict(classes.predicted)
    cut = 0.5 if threshold is None else threshold
    for name, scores in classes.scores.items():
        if target:
            cut = target.threshold(classes.labels[0] == classes.positive, scores)
            notes.append(said.threshold_chosen_here(name, cut, target.rate, target.share))
        elif threshold is None and not 0 <= scores.min() <= scores.max() <= 1:
            raise InputError(
                f"{quoted(name)} runs from {scores.min():g} to {scores.max():g}, so it is no "
                f"probability. Pass {option('threshold')} with 0 for logits, or 50 for percentages."
            )
        found[name] = np.where(scores >= cut, classes.positive, 1 - classes.positive)
    if not target:
        notes.append(said.threshold_used(cut, classes.names[classes.positive]))
    return replace(classes, predicted=found)
