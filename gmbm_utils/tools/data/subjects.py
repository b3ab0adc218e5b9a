"""Rows that belong together, as those of one patient do."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import bdtrc

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.core.notes import note, quote, some
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN, refine_groups
from gmbm_utils.tools.data.blanks import PLACEHOLDERS
from gmbm_utils.tools.data.categories import number, value_key
from gmbm_utils.tools.data.cells import Cells, fold
from gmbm_utils.tools.data.request import NONE, Roles
from gmbm_utils.tools.data.splitting import TEST, TRAIN

# A subject may have rows in several classes. Then only its column's title can tell.
_BARE = "subject|patient|participant"
_WITH_ID = f"{_BARE}|lesion|person|individual|identity|case|animal|specimen|slide|video"
_ID = "id|uid|no|number|code"
_TITLE = re.compile(rf"{_BARE}|({_WITH_ID})[ _.-]?({_ID})")
_FEWEST_SUBJECTS = 10  # under a bare title, which may also name a topic or a flag
# Ids are many and small. A finer label, such as a breed, has a few large values in each class.
_IDS_A_CLASS, _MOST_ROWS_AN_ID = 4, 25
# From chance at 0 to 1: how far the rows that share a value also share their class.
_MOSTLY, _WHOLLY = 0.5, 0.95
_TO_TIE, _TO_REFUSE = 0.01, 1e-4  # how likely chance may be to do as much


def is_title(title: str) -> bool:
    return bool(_TITLE.fullmatch(fold(title)))


def guess_subjects(
    cells: Cells, free: Sequence[str], label: str | None, parts: np.ndarray | None, trains: bool
) -> tuple[list[str], list[str]]:
    """Find the `free` columns whose rows must stay together, and list all that might be such.

    Where the command `trains`, a column with two readings is refused.
    """
    repeating = [x for x in free if cells.frame[x].nunique() < len(cells.frame)]
    labels = _labels(cells, label if repeating else None)
    verdicts = {title: _is_subject(cells, title, labels, parts) for title in repeating}
    found = sorted((x for x in verdicts if verdicts[x]), key=lambda x: not is_title(x))
    doubtful = [title for title in verdicts if verdicts[title] is None]
    if doubtful and trains and label:
        raise _ask(cells, doubtful[0], found)
    is_nested = _are_nested([_ids(cells.frame[title]) for title in found])
    if trains and not is_nested:
        raise InputError(
            f"{cells.name}: {some(map(quote, found))} could each be the subjects, but they group "
            f"the rows differently. Name one, as in {option('subject', found[0])}."
        )
    taken = found if is_nested else found[:1]
    for title in taken:
        text = (
            f"Took the column {quote(title)} for the subjects; {option('subject', NONE)} "
            "ignores it."
        )
        cells.notes.append(note("column_guessed", text, column=title, role="subject"))
    return taken, found + doubtful


def _are_nested(columns: Sequence[np.ndarray]) -> bool:
    """Whether the others join no two subjects of one column, as lesions join no two patients."""
    if len(columns) < 2:
        return True
    joined = units(list(map(_with_blanks_apart, columns)))
    known = ((ids[ids != UNKNOWN], joined[ids != UNKNOWN]) for ids in columns)
    return any(len(np.unique(own)) == len(np.unique(chained)) for own, chained in known)


def _is_subject(
    cells: Cells, title: str, labels: np.ndarray, parts: np.ndarray | None
) -> bool | None:
    """Judge whether a column holds subjects.

    None if it would carry the answer across a split, but need not be a subject.
    """
    ids = _ids(cells.frame[title])
    is_known = (ids != UNKNOWN) & (ids != _placeholder(ids, labels))
    ids, labels = pd.factorize(ids[is_known])[0], labels[is_known]
    sizes, classes = np.bincount(ids), len(np.unique(labels))
    if sizes.max(initial=0) < 2:
        return False
    is_bare = bool(re.fullmatch(_BARE, fold(title)))
    if is_title(title) and len(sizes) >= (_FEWEST_SUBJECTS if is_bare else 2):
        return True
    are_small = len(ids) <= _MOST_ROWS_AN_ID * len(sizes)
    if title in cells.folders:  # whoever made them meant something by them
        if refine_groups(ids, labels).max() < classes:
            return False
        agreement, chance = 1.0, 0.0
    elif len(sizes) <= classes or classes < 2:
        return False
    else:
        agreement, chance = _agreement(ids, labels)
    if agreement < _MOSTLY or chance > _TO_TIE:
        return False
    if title not in cells.folders and not _names_ids(title):
        texts = cells.frame[title][is_known].iloc[np.unique(ids, return_index=True)[1]]
        values: list[Any] = list(map(number, texts))
        if None not in values and _is_quantity(values, ids, labels, agreement, chance):
            return False
    is_parted = False
    if parts is not None and TEST in (parts := parts[is_known]):
        is_parted = np.isin(ids[parts == TEST], ids[parts == TRAIN]).mean() > 0.5
    if is_title(title) or (are_small and len(sizes) >= _IDS_A_CLASS * classes and not is_parted):
        return True
    if agreement < _WHOLLY or (parts is not None and TEST in parts and not is_parted):
        return agreement >= _WHOLLY  # the user's own split keeps them together already
    return None if chance < _TO_REFUSE else not is_parted


def _names_ids(title: str) -> bool:
    words = fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", title))
    return is_title(title) or bool(re.search(rf"(?<![a-z])({_ID})$", words))


def _is_quantity(
    values: Sequence[Decimal], ids: np.ndarray, labels: np.ndarray, agreement: float, chance: float
) -> bool:
    """Whether numbers measure something: near ones then share a class, where near ids need not.

    `values` has the number behind each id. `agreement` and `chance` are those of equal ones.
    """
    has_fractions = len({value - value.to_integral_value("ROUND_FLOOR") for value in values}) > 1
    if has_fractions or chance > _TO_REFUSE:  # a few measurements are equal by luck
        return True
    shares = sparse.csr_array((1 / np.bincount(ids)[ids], (ids, labels)))
    shares = shares[np.argsort(np.array(values, float))]
    agreeing, neighbours = shares[1:].multiply(shares[:-1]).sum(), len(values) - 1
    luck = np.square(shares.mean(0)).sum()
    if agreeing / neighbours - luck < agreement * (1 - luck) / 2:
        return False
    # A few ids, each within one class, can fall in the classes' order by luck.
    return agreement < _WHOLLY or bdtrc(round(agreeing) - 1, neighbours, luck) < _TO_TIE


def _agreement(ids: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """How far two rows with one value share their class, and the chance of as much by luck."""
    sizes, cells = np.bincount(ids), refine_groups(ids, labels)
    fellows = np.bincount(cells)[cells] - 1
    # A value with n rows gives n - 1 comparisons.
    agreeing, comparisons = (fellows / sizes[ids]).sum(), len(ids) - len(sizes)
    luck = np.square(np.bincount(labels) / len(labels)).sum()
    chance = bdtrc(round(agreeing) - 1, comparisons, luck)
    return (agreeing / comparisons - luck) / (1 - luck), float(chance)


def _ask(cells: Cells, title: str, others: Sequence[str]) -> InputError:
    kept = option("subject", others[0] if others else NONE)
    what = "is a level of folders" if title in cells.folders else "has each value within one class"
    return InputError(
        f"{cells.name}: {quote(title)} ({some(cells.frame[title].unique(), 4)}) {what}. If its "
        "values are patients, videos or the like, their rows must stay on one side of the split: "
        f"pass {option('subject', title)}. If they are kinds, such as breeds, pass {kept}."
    )


def _ids(column: pd.Series) -> np.ndarray:
    """Number a column's ids.

    An id is text, even if it looks like a number: 1.1 and 1.10 are two people.
    """
    texts = np.array([fold(text) for text in column.array.categories], object)
    ids = np.where(np.isin(texts, ["", *PLACEHOLDERS]), UNKNOWN, pd.factorize(texts)[0])
    return ids[column.array.codes]


def _placeholder(ids: np.ndarray, labels: np.ndarray) -> int:
    """A value that dwarfs the others and spans the classes, as a code for "unknown" does."""
    sizes = np.bincount(ids[ids != UNKNOWN], minlength=2)
    second, largest = np.sort(sizes)[-2:]
    is_giant = largest > max(len(ids) / 4, 10 * second) and second
    return int(sizes.argmax()) if is_giant and np.ptp(labels[ids == sizes.argmax()]) else UNKNOWN


def subject_numbers(cells: Cells, roles: Roles, was_named: bool) -> np.ndarray | None:
    """A number for each row, shared by those of one subject. A blank subject is its own."""
    links = []
    for title in roles.subjects or ():
        ids = _ids(cells.frame[title])
        giant = UNKNOWN if was_named else _placeholder(ids, _labels(cells, roles.label))
        if giant != UNKNOWN:
            value = cells.frame[title].iloc[int((ids == giant).argmax())]
            raise InputError(
                f"{cells.name}: {quote(title)} is {quote(value)} on {(ids == giant).sum():,} "
                f"rows. If that means unknown, pass {option('missing', [f'{title}={value}'])}. If "
                f"it is one subject, pass {option('subject', title)}."
            )
        links.append(_with_blanks_apart(ids))
    return units(links) if links else None


def _with_blanks_apart(ids: np.ndarray) -> np.ndarray:
    return np.where(ids == UNKNOWN, -1 - np.arange(len(ids)), ids)


def _labels(cells: Cells, label: str | None) -> np.ndarray:
    if not label:
        return np.zeros(len(cells.frame), np.int64)
    texts = cells.frame[label].array
    return pd.factorize(np.array([value_key(x) for x in texts.categories], object))[0][texts.codes]


def units(links: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, shared by those that any of `links` joins, even through others."""
    if len(links) == 1:
        return pd.factorize(links[0])[0]
    n = len(links[0])
    firsts = np.concatenate([leaders(ids, n) for ids in links])
    return components(n, np.tile(np.arange(n), len(links)), firsts)


def components(n: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A number for each of n items, shared by those that a chain of pairs links."""
    from scipy.sparse.csgraph import connected_components

    graph = sparse.coo_array((np.ones(len(left)), (left, right)), (n, n))
    return connected_components(graph, directed=False)[1]
