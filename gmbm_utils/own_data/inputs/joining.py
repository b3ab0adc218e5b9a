"""Labels and predictions from two tables, joined by id."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.inputs.reader import UserTable, some, tidy


def _as_written(text: str) -> str:
    # A spreadsheet turns the id 7 into 7.0.
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else tidy(text)


def _file_name(text: str) -> str:
    return re.split(r"[/\\]", tidy(text))[-1]


def _ids(table: UserTable, column: str, key: Callable[[str], str]) -> pd.Index:
    ids = pd.Index([key(text) for text in table.frame[column]], dtype=object)
    if len(repeated := ids[ids.duplicated()].unique()):
        rows = table.frame.index[ids == repeated[0]]
        raise InputError(
            f"{table.name} repeats {len(repeated):,} ids in '{column}': {some(repeated)}. The "
            f"first is in rows {some(rows)}. Keep one row for each."
        )
    return ids


def join(truth: UserTable, guesses: UserTable, left: str, right: str) -> UserTable:
    """The rows of `truth` that have a row in `guesses`, with its other columns."""
    truth, guesses = truth.without_blanks([left], False), guesses.without_blanks([right], False)
    notes = truth.notes + guesses.notes
    places = _ids(guesses, right, _as_written).get_indexer(_ids(truth, left, _as_written))
    if (places < 0).all():
        places = _ids(guesses, right, _file_name).get_indexer(_ids(truth, left, _file_name))
        notes.append("The ids were matched by file name, without their folders.")
    found = places >= 0
    if not found.any():
        raise InputError(
            f"{truth.name} ({some(truth.frame[left], 3)}) and {guesses.name} "
            f"({some(guesses.frame[right], 3)}) share no id. Check --on, and write both alike."
        )
    unused = np.setdiff1d(np.arange(len(guesses.frame)), places)
    for table, other, ids in (
        (truth, guesses, truth.frame[left][~found]),
        (guesses, truth, guesses.frame[right].iloc[unused]),
    ):
        if len(ids):
            notes.append(
                f"Warning: {len(ids):,} rows of {table.name} have no match in {other.name}, and "
                f"are not scored: {some(ids, 10)}."
            )
    frame = truth.frame[found]
    added = guesses.frame.drop(columns=right).iloc[places[found]].set_axis(frame.index)
    return UserTable(truth.name, frame.assign(**dict(added.items())), notes)
