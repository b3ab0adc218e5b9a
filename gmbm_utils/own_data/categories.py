"""From a table's text to integer codes: merging spellings, and binning numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.reader import UserTable, fold, tidy

MOST_NUMERIC_CATEGORIES = 20
# No leading zeros, so an id such as 001 stays text. "1,000" could be either, so it does too.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[+-]\d{1,2})?")

Bins = Mapping[str, int | Sequence[float]]


@dataclass(frozen=True)
class Coded:
    """Codes for each of several columns that share one set of names."""

    codes: list[np.ndarray]
    names: tuple[str, ...]


def number(text: str) -> Decimal | None:
    text = fold(text).replace("−", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def encode(title: str, columns: Sequence[pd.Series], notes: list[str]) -> Coded:
    """Give equal values one code, whatever their case, spacing or number format."""
    counts = pd.concat(columns).value_counts()
    keys = {text: fold(text) if (value := number(text)) is None else value for text in counts.index}
    _unite_binary_codings(title, columns, keys, notes)
    spellings: dict[Decimal | str, list[str]] = {}
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(keys[text], []).append(text)
    order = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    names = tuple(
        tidy(spellings[k][0]) if isinstance(k, str) else f"{(k + 0).normalize():f}" for k in order
    )
    if merged := [" = ".join(map(repr, texts)) for texts in spellings.values() if len(texts) > 1]:
        more = f" and {len(merged) - 5} more" if len(merged) > 5 else ""
        notes.append(f"Merged in '{title}': {'; '.join(merged[:5])}{more}.")
    for key in order:
        if isinstance(key, str) and (bare := key.rstrip(".,;:")) != key and bare in spellings:
            notes.append(f"Warning: '{title}' has both {bare!r} and {key!r}, which are kept apart.")
    lookup = {text: code for code, key in enumerate(order) for text in spellings[key]}
    return Coded([column.map(lookup).to_numpy(np.int64) for column in columns], names)


def _unite_binary_codings(
    title: str, columns: Sequence[pd.Series], keys: dict[str, Decimal | str], notes: list[str]
) -> None:
    """If some columns use -1/1 and the others 0/1, read them all in the first one's way."""
    used = [{keys[text] for text in column.unique()} for column in columns]
    zero, minus = Decimal(0), Decimal(-1)
    if set().union(*used) == {minus, 0, 1} and not any({minus, zero} <= values for values in used):
        kept, other = (minus, zero) if minus in used[0] else (zero, minus)
        keys.update({text: kept for text, key in keys.items() if key == other})
        notes.append(
            f"'{title}' is written as -1/1 in one place and 0/1 in another; {other} was read as "
            f"{kept}."
        )


def encode_attributes(
    tables: Sequence[UserTable],
    attributes: Sequence[str],
    bins: Bins | None,
    categorical: Sequence[str],
    notes: list[str],
) -> tuple[list[np.ndarray], tuple[tuple[str, ...], ...]]:
    """Each table's [n, k] codes, and each attribute's value names."""
    bins = bins or {}
    if strays := [name for name in (*bins, *categorical) if name not in attributes]:
        raise InputError(f"'{strays[0]}' is not a bias column. Name it with --bias too.")
    coded = []
    for name in attributes:
        columns = [table.frame[name] for table in tables]
        if name in bins:
            coded.append(_binned(name, tables, bins[name]))
            continue
        distinct = {number(text) for text in columns[0].unique()[:1000]} - {None}
        if len(distinct) > MOST_NUMERIC_CATEGORIES and name not in categorical:
            raise InputError(
                f"{tables[0].name}: '{name}' has over {MOST_NUMERIC_CATEGORIES} different "
                f"numbers, so it looks continuous. Pass --bin {name}=4 for four equal groups, "
                f"--bin {name}=30,50 for your own edges, or --categorical {name} if the numbers "
                "are names."
            )
        coded.append(encode(name, columns, notes))
    biases = [np.column_stack(codes) for codes in zip(*(c.codes for c in coded), strict=True)]
    return biases, tuple(c.names for c in coded)


def _binned(name: str, tables: Sequence[UserTable], bins: int | Sequence[float]) -> Coded:
    remedy = "That cannot be binned: write it as a plain number, such as 1234.5."
    columns = [table.parsed(name, number, remedy).to_numpy(float) for table in tables]
    if isinstance(bins, int):
        if not 2 <= bins <= 100:
            raise InputError(f"'{name}' needs from 2 to 100 bins, not {bins}.")
        bins = np.quantile(columns[0], np.arange(1, bins) / bins).tolist()
    edges = np.unique(bins)
    if not len(edges) or not np.isfinite(edges).all():
        raise InputError(f"The bin edges of '{name}' must be finite numbers, such as 30,50.")
    inner = (f"{low:g} to under {high:g}" for low, high in zip(edges, edges[1:], strict=False))
    names = (f"under {edges[0]:g}", *inner, f"{edges[-1]:g} and over")
    return Coded([np.digitize(values, edges) for values in columns], names)


def column_list(given: str | Sequence[str], role: str) -> list[str]:
    """One name or several, as a list without repeats."""
    names = [given] if isinstance(given, str) else list(given)
    if not names or len(set(names)) < len(names):
        raise InputError(f"Name at least one {role} column, and each only once.")
    return names
