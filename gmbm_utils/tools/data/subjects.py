"""Rows that belong together, as those of one patient do."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.core.words import note, quoted
from gmbm_utils.errors import option
from gmbm_utils.tools.data.cells import Cells, counts, fold
from gmbm_utils.tools.data.request import NONE

_BARE = "subject|patient|participant"
_WITH_ID = f"{_BARE}|lesion|person|individual|identity|case|animal|specimen|slide|video"
_TITLE = re.compile(rf"{_BARE}|({_WITH_ID})[ _.-]?(id|uid|no|number|code)")
_FEWEST_SUBJECTS = 10  # under a bare title, which may also name a topic or a flag
_BLANKS = ("", "nan", "#n/a")


def is_title(title: str) -> bool:
    return bool(_TITLE.fullmatch(fold(title)))


def found_subjects(cells: Cells, free: Sequence[str]) -> list[str]:
    """Those of the `free` columns that plainly hold subjects, and tie some rows together."""
    found = []
    for title in filter(is_title, free):
        sizes = [n for text, n in counts(cells.frame[title]).items() if text.lower() not in _BLANKS]
        fewest = _FEWEST_SUBJECTS if re.fullmatch(_BARE, fold(title)) else 2
        if len(sizes) >= fewest and max(sizes) > 1:
            found.append(title)
            text = (
                f"Took the column {quoted(title)} for the subjects; {option('subject', NONE)} "
                "ignores it."
            )
            cells.notes.append(note("column_guessed", text, column=title, role="subject"))
    return found


def subject_numbers(column: pd.Series) -> np.ndarray:
    """A number for each row, shared by those of one subject. A blank subject is its own.

    An id is text, even if it looks like a number: 1.1 and 1.10 are two people.
    """
    texts = np.array([fold(text) for text in column.array.categories], object)
    ids = pd.factorize(texts)[0][column.array.codes]
    is_blank = np.isin(texts, _BLANKS)[column.array.codes]
    return pd.factorize(np.where(is_blank, -1 - np.arange(len(ids)), ids))[0]


def units(links: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, shared by those that any of `links` joins, even through others."""
    if len(links) == 1:
        return pd.factorize(links[0])[0]
    n = len(links[0])
    firsts = np.concatenate([leaders(ids, n) for ids in links])
    return connected(n, np.tile(np.arange(n), len(links)), firsts)


def connected(n: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A number for each of n items, shared by those that a chain of pairs links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(left)), (left, right)), (n, n))
    return connected_components(graph, directed=False)[1]
