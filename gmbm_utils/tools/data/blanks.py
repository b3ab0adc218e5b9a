"""Cells that are blank, or that only stand for a blank."""

from collections.abc import Collection, Sequence

import numpy as np

from gmbm_utils.engine.core.notes import note, plural, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.categories import number, value_key
from gmbm_utils.tools.data.cells import Cells, counts, fold
from gmbm_utils.tools.data.request import NONE, Reading, Roles, as_list

_WRITTEN_BY_PROGRAMS = {"nan", "NaN", "NAN", "#N/A", "<NA>", "NaT"}
_NO_SCORE = {"NA", "N/A"}  # a class may be called so, but no score is
_OFTEN_MISSING = {"n/a", "null", "unknown", "missing", "?", "#value!", "#div/0!", "#ref!"}
PLACEHOLDERS = {*map(fold, _WRITTEN_BY_PROGRAMS | _NO_SCORE), *_OFTEN_MISSING, "-1"}  # for an id
NO_ANSWER = "(no answer)"
_USUAL_CODES = {-1, -2, -9, -99, -999, -9999, 99, 999, 9999}


def settle_blanks(cells: Cells, roles: Roles, reading: Reading) -> Cells:
    """The rows that have every cell that they need. An attribute stays blank where unknown."""
    cells, named = _fill(cells, roles, reading)
    for column in roles.predictions:  # only the truth can be missing: this is a wrong answer
        cells = cells.renamed(column, dict.fromkeys(named.pop(column), NO_ANSWER))
    columns = [roles.image, roles.label, *roles.answers, roles.split]
    needed = [name for name in columns if name and name != NONE]
    offer = f" to drop those rows, or {option('fill')} if a blank means a value"
    if roles.biases and not reading.keep_blank:
        offer += f". If an attribute is known on some rows only, pass {option('keep_blank', True)}"
    if roles.label and reading.drop_blank:
        _refuse_blanks_that_mean_zero(cells, roles.label)
    filled = [*needed, *([] if reading.keep_blank else roles.biases)]
    cells = without_blanks(cells, filled, reading.drop_blank, offer)
    for column, texts in named.items():
        if column not in needed:
            cells = cells.renamed(column, dict.fromkeys(texts, ""))
        elif texts and (is_missing := cells.frame[column].isin(texts).to_numpy()).any():
            rows = int(is_missing.sum())
            text = f"Dropped {plural(rows, 'row')} whose {quote(column)} is missing."
            cells.notes.append(note("missing_rows_dropped", text, column=column, rows=rows))
            cells = cells.take(~is_missing)
    if cells.frame.empty:
        raise InputError(f"{cells.name} has no row left. Check {option('missing')}.")
    for column in roles.biases:
        if (rows := counts(cells.frame[column]).get("", 0)) == len(cells.frame):
            raise InputError(f"{cells.name}: {quote(column)} is known on no row. Leave it out.")
        if rows:
            text = f"The groups of {quote(column)} leave out {plural(rows, 'unknown row')}."
            cells.notes.append(note("attribute_unknown", text, column=column, rows=rows))
    return cells


def blank_out(cells: Cells, roles: Roles, reading: Reading) -> Cells:
    """Keep every row, and put a blank wherever a value is not known."""
    cells, named = _fill(cells, roles, reading)
    for column, texts in named.items():
        cells = cells.renamed(column, dict.fromkeys(texts, ""))
    return cells


def _fill(cells: Cells, roles: Roles, reading: Reading) -> tuple[Cells, dict[str, list[str]]]:
    """The cells after `fill`, and each column's texts that were named as missing."""
    categories = [*roles.classes, *roles.biases]
    named = {x: _missing_texts(cells, x, reading.missing, x in categories) for x in roles.columns}
    for column in [*categories, *roles.scores]:
        cells = _with_true_blanks(cells, column, roles, reading, named[column])
    for column, value in (reading.fill or {}).items():
        if column in roles.columns and (rows := counts(cells.frame[column]).get("", 0)):
            cells = cells.renamed(column, {"": str(value)})
            text = f"Filled {plural(rows, 'blank cell')} of {quote(column)} with {quote(value)}."
            cells.notes.append(note("filled", text, column=column, rows=rows, value=value))
    return cells, named


def without_blanks(cells: Cells, columns: Sequence[str], drop: bool, offer: str = "") -> Cells:
    """The rows in which `columns` are filled. Any other row is an error unless `drop`."""
    blank = cells.frame[list(dict.fromkeys(columns))] == ""
    incomplete = blank.any(axis=1)
    if not (rows := int(incomplete.sum())):
        return cells
    if not drop:
        row = incomplete.idxmax()
        raise InputError(
            f"{cells.name}: column {quote(blank.loc[row].idxmax())} is blank in row {row} "
            f"({plural(rows, 'such row')}). Fill them in, or pass "
            f"{option('drop_blank', True)}{offer}."
        )
    if incomplete.all():
        raise InputError(f"{cells.name} has no complete row below its header. Add some.")
    text = f"Dropped {plural(rows, 'row')} with a blank cell."
    cells.notes.append(note("blank_rows_dropped", text, rows=rows))
    return cells.take(~incomplete.to_numpy())


def idle_entries(tables: Sequence[Cells], roles: Roles, reading: Reading) -> list[str]:
    """Warn of `missing` entries that find nothing, or pass over a column with that value."""
    notes: list[str] = []
    for entry in as_list(reading.missing):
        holders = [
            column
            for cells in tables
            for column in roles.columns
            if column in cells.frame and _missing_texts(cells, column, entry, True)
        ]
        categories = [*roles.classes, *roles.biases]
        passed = [x for x in holders if x not in categories and not str(entry).startswith(f"{x}=")]
        given = option("missing", [entry])
        if not holders:
            text = f"{given} has no effect: it is in none of {some(roles.columns, 10)}."
            notes.append(warning("missing_not_found", text, entry=entry, columns=roles.columns))
        elif passed == holders or (passed and number(str(entry)) is None):
            text = (
                f"{given} does not act on {quote(passed[0])}, which has that value too. If it "
                f"should, add {option('missing', [f'{passed[0]}={entry}'])}."
            )
            notes.append(warning("missing_not_applied", text, entry=entry, column=passed[0]))
    return notes


def _missing_texts(cells: Cells, column: str, missing: object, takes_bare: bool) -> list[str]:
    """The column's texts that were named as missing, by VALUE or by COLUMN=VALUE."""
    entries = [x for x in map(str, as_list(missing)) if takes_bare or x.startswith(f"{column}=")]
    keys = {value_key(entry.removeprefix(f"{column}=")) for entry in entries}
    return [text for text in counts(cells.frame[column]) if value_key(text) in keys] if keys else []


def _with_true_blanks(
    cells: Cells, column: str, roles: Roles, reading: Reading, named: Collection[str]
) -> Cells:
    """Blank what programs write for a blank, and warn of what only looks missing."""
    if column in roles.scores:
        return cells.renamed(
            column, dict.fromkeys((_WRITTEN_BY_PROGRAMS | _NO_SCORE) - {*named}, "")
        )
    if reading.is_as_written(column):
        return cells
    found = {text: rows for text, rows in counts(cells.frame[column]).items() if text not in named}
    codes = _codes_for_unknown(list(found)) if column in roles.biases else []
    for text, rows in found.items():
        where = f"{quote(text)} in {quote(column)} ({plural(rows, 'row')})"
        facts = {"column": column, "text": text, "rows": rows}
        if text in _WRITTEN_BY_PROGRAMS:
            cells = cells.renamed(column, {text: ""})
            cells.notes.append(note("taken_as_blank", f"Took {where} as blank.", **facts))
        elif fold(text) in _OFTEN_MISSING or text in codes:
            remedy = f"If it means unknown, pass {option('missing', [f'{column}={text}'])}."
            said = f"{where} looks like a missing value, but is used as written. {remedy}"
            cells.notes.append(warning("looks_missing", said, **facts))
    return cells


def _codes_for_unknown(texts: Sequence[str]) -> list[str]:
    """Find numbers that stand for unknown, such as -1 beside 1 to 6, or 999 beside ages."""
    values = {text: value for text in texts[:1000] if (value := number(text)) is not None}
    others = {value for value in values.values() if value not in _USUAL_CODES}
    if len(others) < 2 or min(others) < 0:
        return []
    return [text for text, value in values.items() if value < 0 or value > 2 * max(others)]


def _refuse_blanks_that_mean_zero(cells: Cells, label: str) -> None:
    sizes = counts(cells.frame[label])
    keys = np.array([value_key(text) for text in sizes], object)
    uncertain = np.array(list(sizes.values()))[keys == -1].sum()
    if 0 not in keys.tolist() and 0 < uncertain <= sizes.get("", 0):
        raise InputError(
            f"{cells.name}: {quote(label)} has 1, -1 and many blanks, so a blank may mean 0 and "
            f"-1 uncertain. If so, pass {option('fill', {label: 0})} and "
            f"{option('missing', [-1])}; if not, remove those rows."
        )
