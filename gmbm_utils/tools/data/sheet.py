"""One way to read a file as rows, before its header is known; and the limits of any table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from gmbm_utils.errors import InputError

MOST_BYTES = 1 << 30
MOST_ROWS = 10_000_000
MOST_COLUMNS = 20_000
MOST_CELL_LENGTH = 1_000_000
HEADER_WITHIN = 100  # rows
HEAD = 2 * HEADER_WITHIN


@dataclass(frozen=True)
class Sheet:
    head: Callable[[], list[list[str]]]  # its first rows
    # From the header's place in `head`, the header's width and some columns' places, to the text
    # of those columns below the header.
    body: Callable[[int, int, list[int]], pd.DataFrame]
    notes: Sequence[str] = ()
    stated: Mapping[str, Sequence[str]] = field(default_factory=dict)
    holds_pictures: bool = False


class Malformed(InputError):
    """A fault of one reading, which another delimiter may not have."""


def check_limit(name: object, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{name} is over the limit of {limit:,} {things}. Keep what you need.")
