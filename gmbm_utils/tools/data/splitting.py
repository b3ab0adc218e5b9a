"""The column that says which rows train, and which are held out."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from gmbm_utils.engine.core.notes import note, quote, some
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.categories import number, value_key
from gmbm_utils.tools.data.cells import Cells, counts, fold
from gmbm_utils.tools.data.request import NONE, as_list

TRAIN, VALIDATION, TEST = 0, 1, 2

_NAMES = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validation|validate|dev",
    TEST: "test|testing|eval|evaluation|holdout",
}
_TITLE = re.compile(r"(.*[ _.-])?(split|partition)")
_FLAGS = {"true", "false", "yes", "no", 0, 1}
_MOST_NAMES = 30


def part_named(text: str) -> int | None:
    """The part that a name such as Training, seg_test, PublicTest or val2017 stands for."""
    words = fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", text))
    for part, names in _NAMES.items():
        if re.search(rf"(?<![a-z])({names})(set|data|images|imgs)?(?![a-z])", words):
            return part
    return None


def _part(text: str) -> int | None:
    if (value := number(text)) is not None:
        return int(value) if value in (TRAIN, VALIDATION, TEST) else None
    return None if re.match(r"no[nt]?\b", fold(text)) else part_named(text)


def is_a_split(title: str, sizes: Mapping[str, int]) -> bool:
    """Whether a column divides the rows into parts, even if we cannot tell which is which."""
    if not 2 <= len(sizes) <= _MOST_NAMES:
        return False
    if set(map(value_key, sizes)) - {""} <= _FLAGS and re.match("is[ _.-]?[tv]", fold(title)):
        return part_named(fold(title)[2:]) is not None
    names = {TRAIN if fold(x).startswith("train") else part_named(x) for x in sizes}
    is_mostly_training = len(sizes) <= 3 and part_named(max(sizes, key=sizes.__getitem__)) == TRAIN
    return bool(_TITLE.fullmatch(fold(title))) or len(names - {None}) > 1 or is_mostly_training


def possible_splits(cells: Cells, free: Sequence[str], only_scored: bool) -> list[str]:
    """List the `free` columns that look like a split."""
    sizes = {x: counts(cells.frame[x]) for x in free if cells.frame[x].nunique() <= _MOST_NAMES}
    found = [title for title in sizes if is_a_split(title, sizes[title])]
    if only_scored:  # training rows alone must not pass for a test
        titled = [x for x in sizes if _TITLE.fullmatch(fold(x)) and x not in found]
        found += [x for x in titled if set(map(part_named, sizes[x])) == {TRAIN}]
    return found


def guess_split(cells: Cells, found: Sequence[str]) -> str:
    """Choose the one of the `possible_splits` that plainly holds the split, or NONE."""
    found = [title for title in found if fold(title) == "split"] or found
    if len(found) > 1:
        raise InputError(
            f"{cells.name}: {quote(found[0])} and {quote(found[1])} could each be the split. "
            f"Name one with {option('split')}, or pass {option('split', NONE)}."
        )
    if not found:
        return NONE
    text = f"Took the column {quote(found[0])} for the split; {option('split', NONE)} ignores it."
    cells.notes.append(note("column_guessed", text, column=found[0], role="split"))
    return found[0]


def parts_of(cells: Cells, column: str, test: object = ()) -> np.ndarray:
    """Each row's part. `test` names the test rows' values, where the words do not."""
    sizes = counts(cells.frame[column])
    keys = {text: value_key(text) for text in sizes}
    found = {text: _part(text) for text in sizes}
    if named := {value_key(str(value)) for value in as_list(test)}:
        if strays := named - set(keys.values()):
            raise InputError(
                f"{option('test')} cannot be {quote(strays.pop())}. Choose from: {some(sizes)}."
            )
        found = {x: TEST if keys[x] in named else part_named(x) or TRAIN for x in sizes}
    elif None in found.values() or _may_flag_training(column, sizes):
        values = some(f"{quote(x)} on {n:,} rows" for x, n in sizes.items())
        example = min(sizes, key=lambda text: (found[text] != TEST, sizes[text]))
        raise InputError(
            f"{cells.name}: {quote(column)} has {values}. Which is training? Name the test rows' "
            f"values, as in {option('test', [example])}, or pass {option('split', NONE)}."
        )
    parts = cells.parsed(column, lambda text: found.get(text, TRAIN), "").astype(np.int8)
    if TEST in parts or VALIDATION not in parts:
        return parts
    text = (
        f"{quote(column)} has no test rows, so its validation rows are scored, and not chosen on."
    )
    cells.notes.append(note("validation_scored", text, column=column))
    return np.where(parts == VALIDATION, TEST, parts)


def _may_flag_training(column: str, sizes: Mapping[str, int]) -> bool:
    """Whether, in a column of 0 and 1, the 1 may stand for training."""
    zeros, ones = (sum(n for text, n in sizes.items() if number(text) == x) for x in (0, 1))
    is_flag = bool(zeros and ones) and zeros + ones == sum(sizes.values())
    return is_flag and ("train" in fold(column) or ones >= zeros)
