"""Which of a user's rows train, and which are held out."""

import numpy as np

from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.inputs.categories import number
from gmbm_utils.own_data.inputs.reader import UserTable, fold
from gmbm_utils.own_data.inputs.survey import connected

_TRAIN, _VALIDATION, _TEST = 0, 1, 2
_WORDS = {
    **dict.fromkeys(("0", "train", "training"), _TRAIN),
    **dict.fromkeys(("1", "val", "valid", "validation", "dev"), _VALIDATION),
    **dict.fromkeys(("2", "test", "testing"), _TEST),
}


def given(
    table: UserTable, column: str, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the training, validation and test rows."""

    def part(text: str) -> int | None:
        value = number(text)
        return _WORDS.get(fold(text) if value is None else f"{float(value):g}")

    if set(map(fold, table.frame[column].unique())) <= {"true", "false", "yes", "no"}:
        raise InputError(
            f"{table.name}: '{column}' is true or false. Which is training? Write train and test."
        )
    in_order = UserTable(table.name, table.frame.sort_index(), [])
    parts = in_order.parsed(column, part, "Use train, val and test, or 0, 1 and 2.")
    parts = parts[table.frame.index].to_numpy()
    train, validation, test = (parts == code for code in (_TRAIN, _VALIDATION, _TEST))
    if not test.any():
        notes.append(
            f"'{column}' has no test rows, so its validation rows are scored, and not chosen on."
        )
        return train, test, validation
    return train, validation, test


def seeded_test_mask(groups: np.ndarray, links: list[np.ndarray], seed: int) -> np.ndarray:
    """Every fourth unit of each group, where a unit is a set of rows that must stay together."""
    n = len(groups)
    firsts = []
    for ids in links:
        _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    units = connected(n, np.tile(np.arange(n), len(links)), np.concatenate(firsts))
    groups = groups[np.unique(units, return_index=True)[1]]
    order = np.lexsort([np.random.default_rng(seed).random(len(groups)), groups])
    return np.isin(units, order[2::4])
