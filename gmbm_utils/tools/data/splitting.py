"""The column that says which rows train, and which are held out."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal

import numpy as np

from gmbm_utils.engine.core.words import note, quoted
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.categories import number, value_key
from gmbm_utils.tools.data.cells import Cells, counts, fold
from gmbm_utils.tools.data.request import NONE

TRAIN, VALIDATION, TEST = 0, 1, 2

_NAMES = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validation|validate|dev",
    TEST: "test|testing|eval|evaluation|holdout",
}
_TITLE = re.compile(r"(.*[ _.-])?(split|partition)|(data)?(sub)?set")
_FLAG_TITLE = re.compile(r"is[ _.-]?(train|test).*")
_FLAGS = {"true", "false", "yes", "no"}
_MOST_NAMES = 10


def part_named(text: str) -> int | None:
    """The part that a name such as Training, seg_test or val2017 stands for."""
    for part, names in _NAMES.items():
        if re.search(rf"(?<![a-z])({names})(set|data|images|imgs)?(?![a-z])", fold(text)):
            return part
    return None


def _part(text: str) -> int | None:
    if (value := number(text)) is not None:
        return int(value) if value in (TRAIN, VALIDATION, TEST) else None
    return None if re.match(r"no[nt]?\b", fold(text)) else part_named(text)


def may_be_the_split(title: str, first_cells: Sequence[str]) -> bool:
    """From its first rows, whether a column is worth reading to see."""
    texts = set(first_cells) - {""}
    has_parts = 0 < len(texts) < _MOST_NAMES and all(part_named(x) is not None for x in texts)
    return has_parts or bool(_TITLE.fullmatch(fold(title)) or _FLAG_TITLE.fullmatch(fold(title)))


def _is_the_split(title: str, texts: Collection[str]) -> bool:
    """Whether it divides the rows into parts: in words, or under a title that says so."""
    title, keys = fold(title), set(map(value_key, texts))
    parts = set(map(part_named, texts))
    if _FLAG_TITLE.fullmatch(title) or (_TITLE.fullmatch(title) and not title.endswith("set")):
        if len(keys) > 1 and (keys <= _FLAGS or keys <= {TRAIN, VALIDATION, TEST}):
            return True
    # Under such a title, a stray value must be asked about, and not hide the split.
    is_plain = None not in parts or bool(_TITLE.fullmatch(title))
    return is_plain and len(parts - {None}) > 1


def found_split(cells: Cells, free: Sequence[str]) -> str:
    """The one of the `free` columns that plainly holds the split, or NONE."""
    texts = {
        x: counts(cells.frame[x]).keys() - {""}
        for x in free
        if cells.frame[x].nunique() < _MOST_NAMES
    }
    found = [title for title in texts if _is_the_split(title, texts[title])]
    found = [title for title in found if fold(title) == "split"] or found
    if len(found) > 1:
        raise InputError(
            f"{cells.name}: {quoted(found[0])} and {quoted(found[1])} could each be the split. "
            f"Name one with {option('split')}, or pass {option('split', NONE)}."
        )
    if not found:
        return NONE
    text = f"Took the column {quoted(found[0])} for the split; {option('split', NONE)} ignores it."
    cells.notes.append(note("column_guessed", text, column=found[0], role="split"))
    return found[0]


def parts_of(cells: Cells, column: str) -> np.ndarray:
    """Each row's part. With no test rows, the validation rows take their place."""
    sizes: dict[object, int] = {}
    for text, rows in counts(cells.frame[column]).items():
        sizes[value_key(text)] = sizes.get(value_key(text), 0) + rows
    is_flag = set(sizes) <= _FLAGS
    if set(sizes) == {0, 1}:
        is_flag = "train" in fold(column) or sizes[Decimal(1)] >= sizes[Decimal(0)]
    otherwise = f"or pass {option('split', NONE)}"
    if is_flag:
        found = " and ".join(
            f"{value} on {rows:,} rows"
            for value, rows in sorted(sizes.items(), key=lambda x: -x[1])
        )
        raise InputError(
            f"{cells.name}: {quoted(column)} is {found}. Which is training? Write train and test, "
            f"{otherwise}."
        )
    remedy = f"Use train, val and test, or 0, 1 and 2; {otherwise}."
    parts = cells.parsed(column, _part, remedy).astype(np.int8)
    if TEST in parts or VALIDATION not in parts:
        return parts
    text = (
        f"{quoted(column)} has no test rows, so its validation rows are scored, and not chosen on."
    )
    cells.notes.append(note("validation_scored", text, column=column))
    return np.where(parts == VALIDATION, TEST, parts)
