"""Labels and predictions from two tables, joined by id."""

import itertools
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

import pandas as pd

from gmbm_utils.engine.core.notes import note, plural, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import image_paths
from gmbm_utils.tools.data.blanks import without_blanks
from gmbm_utils.tools.data.cells import Cells, tidy


def _whole_number(text: str) -> str:
    # A spreadsheet turns the id 7 into 7.0.
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def _as_file(text: str, parts: int | None, has_suffix: bool) -> str:
    """The last `parts` of a path, as `image_paths` compares them."""
    key = image_paths.path_key(unquote(_whole_number(text)))
    name = "/".join(key[-parts:] if parts else key)
    return name if has_suffix else image_paths.without_suffix(name)


def _refuse_repeats(table: Cells, column: str, ids: pd.Series) -> None:
    if len(repeated := ids[ids.duplicated()].unique()):
        raise InputError(
            f"{table.name} repeats {len(repeated):,} ids in '{column}': {some(repeated)}. The "
            f"first is in rows {some(ids.index[ids == repeated[0]])}. Keep one row for each."
        )


def _places(truth: Cells, guesses: Cells, left: str, right: str) -> tuple[pd.Series, int]:
    """For each row of `truth` that has one, its row of `guesses`; and how many matched loosely."""
    ours, theirs = (
        truth.frame[left].astype(object).map(tidy),
        guesses.frame[right].astype(object).map(tidy),
    )
    _refuse_repeats(truth, left, ours)
    _refuse_repeats(guesses, right, theirs)
    rows = ours.map(pd.Series(theirs.index, theirs)).dropna()
    exact = len(rows)
    # Once ids match as written, a namesake in another folder is another file.
    for parts, has_suffix in itertools.product([None] if exact else [None, 3, 2, 1], [True, False]):
        key = partial(_as_file, parts=parts, has_suffix=has_suffix)
        if len(rows) == min(len(ours), len(theirs)):
            break
        one, other = ours.drop(rows.index).map(key), theirs.drop(rows).map(key)
        one, other = one[one.isin(other)], other[other.isin(one)]
        _refuse_repeats(truth, left, one)
        _refuse_repeats(guesses, right, other)
        rows = pd.concat([rows, one.map(pd.Series(other.index, other))])
    return rows.sort_index().astype(int), len(rows) - exact


def join(truth: Cells, guesses: Cells, left: str, right: str, drop: bool) -> Cells:
    """`truth` with the other columns of `guesses`. A row with no match is refused unless `drop`."""
    truth, guesses = without_blanks(truth, [left], drop), without_blanks(guesses, [right], drop)
    added = guesses.frame.drop(columns=right)
    if shared := [name for name in added if name in truth.frame]:
        raise InputError(
            f"{truth.name} and {guesses.name} both give {quote(shared[0])}. Rename one."
        )
    notes = truth.notes + guesses.notes
    rows, loose = _places(truth, guesses, left, right)
    if rows.empty:
        raise InputError(
            f"{truth.name} ({some(truth.frame[left], 3)}) and {guesses.name} "
            f"({some(guesses.frame[right], 3)}) share no id. Check {option('on')}, and write both "
            "alike."
        )
    if loose:
        text = (
            f"{plural(loose, 'id')} matched as file names do, whatever the folder, suffix or "
            "letter case."
        )
        notes.append(note("ids_matched_as_files", text, rows=loose))
    unscored = list(truth.frame[left].drop(rows.index))
    if unscored and not drop:
        raise InputError(
            f"{len(unscored):,} of the {len(truth.frame):,} rows to be scored in {truth.name} have "
            f"no prediction in {guesses.name}: {some(unscored)}. Add them, or pass "
            f"{option('drop_blank', True)} to score the rest alone."
        )
    unused = list(guesses.frame[right].drop(rows))
    for one, other, ids in (
        (truth.name, guesses.name, unscored),
        (guesses.name, truth.name, unused),
    ):
        if ids:
            text = (
                f"{plural(len(ids), 'row')} of {one} had no match among the scored rows of "
                f"{other}, and went unscored: {some(ids, 10)}."
            )
            notes.append(warning("ids_unmatched", text, table=one, other=other, ids=ids))
    frame = truth.frame.loc[rows.index].join(added.loc[rows].set_axis(rows.index))
    return replace(truth, frame=frame, notes=notes, stated={**truth.stated, **guesses.stated})
