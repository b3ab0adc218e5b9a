"""A column for each candidate, and for each attribute that a person has marked."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gmbm_utils.engine.core.words import quoted
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.tables import FOUND
from gmbm_utils.tools.discover.views import SIDES, Rule, View
from gmbm_utils.tools.review import Column


def of_candidate(
    name: str,
    rule: Rule,
    positions: np.ndarray,
    views: Mapping[View, np.ndarray],
    codes: np.ndarray,
    is_learnt: np.ndarray,
) -> tuple[Column, Rule]:
    """The marks' correction goes into the rule too, so that it holds for new images."""
    logits = np.outer(positions, [-1, 1]).astype(np.float32)
    column = Column.of(name, SIDES, views[rule.view], codes, is_learnt, logits)
    if head := column.correction:
        weight, offset = head.weight.diff(dim=0)[0].numpy() / 2, float(head.bias.diff()) / 2
        rule = replace(rule, weight=(rule.weight + weight).tolist(), offset=rule.offset + offset)
    return column, rule


def marks_of(name: str, marks: Marks | None, data: Data) -> np.ndarray:
    return marks.codes(name, SIDES, data) if marks else np.full(len(data), UNKNOWN)


def of_marks_alone(
    marks: Marks,
    candidates: list[str],
    views: Mapping[View, np.ndarray],
    data: Data,
    is_learnt: np.ndarray,
) -> list[Column]:
    columns, vectors = [], next(iter(views.values()))
    if (amounts := views.get(View.KINDS)) is not None:  # repeated, to count as much
        vectors = np.hstack([vectors, np.tile(amounts, vectors.shape[1] // amounts.shape[1])])
    for name in [name for name in marks.attributes if fold(name) not in candidates]:
        if FOUND.fullmatch(fold(name)):
            raise InputError(
                f"{marks.cells.name} has marks of {quoted(name)}, but there is no such candidate "
                "now. Use the table and options that you marked them with."
            )
        values = marks.values(name)
        codes = marks.codes(name, values, data)
        if len(np.setdiff1d(codes[is_learnt], [UNKNOWN])) < 2:
            raise InputError(
                f"The marks of {quoted(name)} need two values among the training images, since "
                "nothing is learnt from test rows. Mark more."
            )
        columns.append(Column.of(name, values, vectors, codes, is_learnt))
    return columns
