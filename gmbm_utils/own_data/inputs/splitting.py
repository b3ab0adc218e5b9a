"""Which of a user's rows train, and which are held out."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import leaders, stratified_folds
from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.categories import number, value_key
from gmbm_utils.own_data.inputs.reader import UserTable, fold
from gmbm_utils.own_data.inputs.survey import connected

TRAIN, VALIDATION, TEST = 0, 1, 2
_NAMES = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validation|validate|dev",
    TEST: "test|testing|eval|evaluation|holdout",
}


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


def is_split_column(name: str, column: pd.Series) -> bool:
    """Whether it plainly names the parts: in words, or in numbers under a title that says so."""
    texts = column.unique()[:10]
    parts = set(map(_part if fold(name) in ("split", "partition") else part_named, texts))
    return len(texts) < 10 and None not in parts and TRAIN in parts and len(parts) > 1


def given(
    table: UserTable, column: str, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the training, validation and test rows."""
    counts = table.frame[column].map(value_key).value_counts()
    is_flag = set(counts.index) <= {"true", "false", "yes", "no"}
    if set(counts.index) == {0, 1}:
        is_flag = "train" in fold(column) or counts[Decimal(1)] >= counts[Decimal(0)]
    if is_flag:
        found = " and ".join(f"{value} on {rows:,} rows" for value, rows in counts.items())
        raise InputError(
            f"{table.name}: '{column}' is {found}. Which is training? Write train and test."
        )
    in_order = UserTable(table.name, table.frame.sort_index(), [])
    parts = in_order.parsed(column, _part, "Use train, val and test, or 0, 1 and 2.")
    parts = parts[table.frame.index].to_numpy()
    train, validation, test = (parts == code for code in (TRAIN, VALIDATION, TEST))
    if not test.any():
        notes.append(said.validation_scored(column))
        return train, test, validation
    return train, validation, test


def units(links: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, shared by those that any of `links` joins, even through others."""
    n = len(links[0])
    firsts = np.concatenate([leaders(ids, n) for ids in links])
    return connected(n, np.tile(np.arange(n), len(links)), firsts)


def seeded_test_mask(groups: np.ndarray, links: list[np.ndarray], seed: int) -> np.ndarray:
    """A quarter of each group."""
    return stratified_folds(groups, 4, seed, units(links)) == 2
