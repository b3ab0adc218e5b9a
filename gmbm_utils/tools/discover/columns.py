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

_DRIFT = 0.2  # of the marked images' distance from the boundary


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


def marks_of(
    name: str, marks: Marks | None, data: Data, positions: Mapping[str, np.ndarray]
) -> np.ndarray:
    """A name is only a rank, which another table gives to another split. Then they are refused."""
    if not marks or not marks.named(name):
        return np.full(len(data), UNKNOWN)
    codes, then = marks.codes(name, SIDES, data), marks.positions(name, data)
    is_marked, is_placed = codes != UNKNOWN, ~np.isnan(then)
    if is_placed.any():
        drift = np.abs(positions[name] - then)[is_placed].mean()
        is_other = drift > _DRIFT * np.abs(then[is_placed]).mean() + 0.01
    else:  # marks that were written by hand can only be held against the other candidates
        fits = {
            k: abs(np.mean((x > 0)[is_marked] == codes[is_marked]) - 0.5)
            for k, x in positions.items()
        }
        is_other = max(fits.values()) - fits[name] > max(0.2, 1 / np.sqrt(is_marked.sum()))
    if is_other:
        raise InputError(
            f"{marks.cells.name} has marks of {quoted(name)}, but that is another split now. Use "
            "the table and options that you marked them with, or rename their attribute, which "
            "then gets a column of its own."
        )
    return codes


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
