"""The labels, and any models' predicted classes and scores beside them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import note, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.blanks import NO_ANSWER
from gmbm_utils.tools.data.categories import Coded, check_values, encode, number, value_key
from gmbm_utils.tools.data.cells import (
    MOST_ROWS,
    Cells,
    as_text,
    check_limit,
    counts,
    fold,
    from_codes,
)
from gmbm_utils.tools.data.request import Reading, Roles

_PLAINLY_POSITIVE = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")]
_SEPARATORS = "|;,+/"
_ONLY_IN_LISTS = "|;"  # the others also occur inside the name of one class


def encode_classes(tables: Sequence[Cells], roles: Roles, reading: Reading) -> Coded:
    """The codes of each table's labels, and then of the first's predictions."""
    first, label = tables[0], str(roles.label)
    for name in roles.classes:
        check_values(first, name)
    is_as_written = reading.is_as_written(*roles.classes)
    if not is_as_written:
        _refuse_uncertain(first, label)
        _refuse_lists(first, label, bool(roles.predictions))
    columns = [cells.frame[label] for cells in tables] + [first.frame[x] for x in roles.predictions]
    coded = encode(label, columns, first.notes, is_as_written)
    known = np.flatnonzero(np.bincount(np.concatenate(coded.codes[: len(tables)])))
    for name, codes in zip(roles.predictions, coded.codes[len(tables) :], strict=True):
        _check_predictions(first, name, np.flatnonzero(np.bincount(codes)), known, coded.names)
    return coded


def _refuse_uncertain(cells: Cells, label: str) -> None:
    values = set(map(number, counts(cells.frame[label])))
    if {-1, 0, 1} <= values and not any(value and value < -1 for value in values):
        raise InputError(
            f"{cells.name}: {quote(label)} has -1 beside 0 and 1. If it means uncertain, pass "
            f"{option('missing', [-1])}; if it is a class, {option('as_written', [label])}."
        )


def _refuse_lists(cells: Cells, label: str, is_audited: bool) -> None:
    """Refuse classes that look like lists, such as Cough|Fever beside Cough."""
    names = [name for name in counts(cells.frame[label]) if number(name) is None]
    whole = set(map(fold, counts(cells.frame[label])))
    for separator in _SEPARATORS:
        for name in (name for name in names if separator in name):
            found = [fold(part) in whole for part in _labels_in(name, separator)]
            if len(found) > 1 and (any(found) if separator in _ONLY_IN_LISTS else all(found)):
                remedy = "Pass" if is_audited else "Only `audit` takes several labels, with"
                raise InputError(
                    f"{cells.name}: cells of {quote(label)}, such as {quote(name)}, look like "
                    f"lists of labels. {remedy} {option('separator', separator)}. If each is one "
                    f"class, pass {option('as_written', [label])}."
                )


def _check_predictions(
    cells: Cells, column: str, given: np.ndarray, known: np.ndarray, names: Sequence[str]
) -> None:
    where = f"{cells.name}: {quote(column)}"
    unknown = [names[code] for code in np.setdiff1d(given, known)]
    if any((value := number(name)) is not None and value % 1 for name in unknown):
        are_grades = len(known) > 2 and all(number(names[code]) is not None for code in known)
        rounded = "If they estimate the labels, round them to the nearest. If not, name it"
        raise InputError(
            f"{where} holds scores ({some(unknown, 4)}). {rounded if are_grades else 'Name it'} "
            f"with {option('score')}."
        )
    if len(unknown) == len(given) and unknown != [NO_ANSWER]:
        labels = some((names[code] for code in known), 4)
        raise InputError(
            f"{where} ({some(unknown, 4)}) shares no value with the labels ({labels}). Write both "
            "alike."
        )
    if unknown:
        text = f"{quote(column)} predicts values that are never labels: {some(unknown, 4)}."
        cells.notes.append(warning("never_labels", text, column=column, values=unknown))


def _labels_in(cell: str, separator: str) -> list[str]:
    """List the labels of a cell such as a|b, or ['a', 'b']."""
    parts = (part.strip(" '\"") for part in cell.strip("[]").split(separator))
    return list(filter(None, parts))


def by_label(cells: Cells, columns: Sequence[str], separator: str) -> Cells:
    """One row for each row and label, which `columns` call present or absent."""
    parts = {x: _labels_in(x, separator) for name in columns for x in counts(cells.frame[name])}
    spellings = pd.Series(as_text(part for each in parts.values() for part in each))
    coded = encode(columns[0], [spellings], cells.notes)
    code_of = dict(zip(spellings, coded.codes[0], strict=True))
    rows, count = len(cells.frame), len(coded.names)
    check_limit(cells.name, rows * count, MOST_ROWS, "pairs of a row and a label")
    if not count:
        raise InputError(f"{cells.name}: {quote(columns[0])} holds no label.")
    answers = [f"{name}: {state}" for name in coded.names for state in ("absent", "present")]
    frame = cells.frame.iloc[np.arange(rows).repeat(count)].copy()
    for column in columns:
        texts = cells.frame[column].array
        has = np.zeros((len(texts.categories), count), np.int64)
        for row, text in enumerate(texts.categories):
            has[row, [code_of[part] for part in parts.get(text, ())]] = 1
        frame[column] = from_codes((2 * np.arange(count) + has[texts.codes]).ravel(), answers)
    text = (
        f"Each of {count:,} labels is scored as present or absent in each of {rows:,} rows. Every "
        "count of rows is a count of those answers."
    )
    cells.notes.append(note("labels_scored_apart", text, labels=count, rows=rows))
    return replace(cells, frame=frame)


def positive_class(names: Sequence[str], given: object, is_needed: bool) -> int | None:
    """The one that was named, or else 1, True or yes."""
    keys = list(map(value_key, names))
    if given is not None:
        if str(given) in names:
            return names.index(str(given))
        if value_key(str(given)) not in keys:
            raise InputError(
                f"{option('positive')} cannot be {quote(given)}. Choose from: {some(names)}."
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


def scores_in(cells: Cells, column: str) -> np.ndarray:
    def parse(text: str) -> float | None:
        try:
            value = float(text)
        except ValueError:
            amount = number(text.removesuffix("%"))
            if amount is None and text.count(",") == 1:  # no score has thousands
                amount = number(text.removesuffix("%").replace(",", "."))
            value = math.nan if amount is None else float(amount / (100 if "%" in text else 1))
        return value if math.isfinite(value) else None

    texts = cells.frame[column].array
    with suppress(ValueError):  # plain numbers are read at once
        if np.isfinite(scores := texts.categories.to_numpy().astype(float)[texts.codes]).all():
            return scores
    return cells.parsed(column, parse, "A score must be a finite number, such as 0.87.")
