"""From a table's text to integer codes: merging spellings, and binning numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN
from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.inputs.reader import UserTable, fold, some, tidy

MOST_NUMERIC_CATEGORIES = 20
MOST_VALUES = 100_000  # of one column
# No leading zeros, so an id such as 001 stays text. "1,000" could be either, so it does too.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[+-]\d{1,2})?")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")

_Key = Decimal | str
Bins = Mapping[str, int | Sequence[float]]


@dataclass(frozen=True)
class Coded:
    """Codes for each of several columns that share one set of names."""

    codes: list[np.ndarray]
    names: tuple[str, ...]


def number(text: str) -> Decimal | None:
    text = fold(text).replace("−", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def value_key(text: str) -> _Key:
    """What is left of a value without its case, spacing and number format."""
    return fold(text) if (value := number(text)) is None else value


def encode(
    title: str,
    columns: Sequence[pd.Series],
    notes: list[str],
    as_written: bool = False,
    are_classes: bool = False,
) -> Coded:
    """Give equal values one code, however they are spelt. A blank's code is UNKNOWN."""
    counts = pd.concat(columns).value_counts().drop("", errors="ignore")
    used = [set(column.unique()) - {""} for column in columns]
    keys: dict[str, _Key] = {t: tidy(t) if as_written else value_key(t) for t in counts.index}
    if not as_written:
        _unite_binary_codings(title, used, keys, notes)
        _check_merges(title, used[0], keys, notes, are_classes)
    spellings: dict[_Key, list[str]] = {}
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(keys[text], []).append(text)
    order = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    names = tuple(
        tidy(min(spellings[key], key=lambda text: value_key(text) != key))
        if isinstance(key, str)
        else f"{(key + 0).normalize():f}"
        for key in order
    )
    if merged := [" = ".join(map(repr, texts)) for texts in spellings.values() if len(texts) > 1]:
        notes.append(f"Merged in '{title}': {some(merged)}.")
    for key in order:
        if isinstance(key, str) and (bare := key.rstrip(".,;:")) != key and bare in spellings:
            notes.append(f"Warning: '{title}' has both {bare!r} and {key!r}, which are kept apart.")
    lookup = {text: code for code, key in enumerate(order) for text in spellings[key]}
    lookup[""] = UNKNOWN
    return Coded([column.map(lookup).to_numpy(np.int64) for column in columns], names)


def _unite_binary_codings(
    title: str, used: list[set[str]], keys: dict[str, _Key], notes: list[str]
) -> None:
    """If columns write two classes as 0/1, -1/1 or False/True, read all in the first one's way."""
    codings: list[tuple[_Key, _Key]] = [
        (Decimal(0), Decimal(1)), (Decimal(-1), Decimal(1)), ("false", "true"),
    ]  # fmt: skip
    values = [{keys[text] for text in texts} for texts in used]
    found = [next((pair for pair in codings if each <= set(pair)), None) for each in values]
    if None in found or any(set(keys.values()) <= set(pair) for pair in codings):
        return
    kept = found[0] or codings[0]
    renamed = {old: new for pair in codings for old, new in zip(pair, kept, strict=True)}
    changes = sorted({f"{k} was read as {renamed[k]}" for k in keys.values() if renamed[k] != k})
    keys.update({text: renamed[key] for text, key in keys.items()})
    notes.append(f"'{title}' writes its two values in more than one way; {' and '.join(changes)}.")


def _check_merges(
    title: str, texts: set[str], keys: dict[str, _Key], notes: list[str], are_classes: bool
) -> None:
    """Spellings that one column holds side by side may be different things."""
    spellings: dict[_Key, set[str]] = {}
    for text in texts:
        spellings.setdefault(keys[text], set()).add(tidy(text))
    alike = {key: "/".join(sorted(each)) for key, each in spellings.items() if len(each) > 1}
    codes = sorted(both for key, both in alike.items() if isinstance(key, Decimal) and key % 1)
    if codes and are_classes:
        decimals = [text for text, key in keys.items() if isinstance(key, Decimal) and key % 1]
        keys.update({text: tidy(text) for text in decimals})
        notes.append(f"Warning: '{title}' has {some(codes)}, which are kept apart as codes.")
        codes = []
    if merged := codes + sorted(both for key, both in alike.items() if isinstance(key, str)):
        notes.append(
            f"Warning: '{title}' has {some(merged)}, each taken as one value. If they differ, "
            f"pass --as-written {title}."
        )


def encode_subjects(column: pd.Series) -> np.ndarray:
    """A number for each row, shared by those of one subject. A blank subject is its own."""
    codes, texts = pd.factorize(column)
    ids = pd.factorize(np.array([value_key(text) for text in texts], dtype=object))[0][codes]
    is_blank = np.array([fold(text) in ("", "nan", "#n/a") for text in texts])[codes]
    return pd.factorize(np.where(is_blank, -1 - np.arange(len(ids)), ids))[0]


def check_values(table: UserTable, column: str) -> None:
    if table.frame[column].nunique() > MOST_VALUES:
        raise InputError(
            f"{table.name}: '{column}' is over the limit of {MOST_VALUES:,} different values. "
            "Check that it is the right column; numbers need --bin, and scores --score."
        )


def encode_attributes(
    tables: Sequence[UserTable],
    attributes: Sequence[str],
    bins: Bins | None,
    categorical: Sequence[str],
    notes: list[str],
    as_written: Sequence[str] = (),
) -> tuple[list[np.ndarray], tuple[tuple[str, ...], ...]]:
    """Each table's [n, k] codes, and each attribute's value names."""
    bins = bins or {}
    if strays := [name for name in (*bins, *categorical) if name not in attributes]:
        raise InputError(f"'{strays[0]}' is not a bias column. Name it with --bias too.")
    biases = [np.empty((len(table.frame), len(attributes)), np.int64) for table in tables]
    values = []
    for j, name in enumerate(attributes):
        if name in bins:
            coded = _binned(name, tables, bins[name])
        else:
            if name not in categorical and looks_continuous(tables[0].frame[name]):
                raise InputError(
                    f"{tables[0].name}: '{name}' has over {MOST_NUMERIC_CATEGORIES} different "
                    f"numbers, so it looks continuous. Pass --bin {name}=4 for four equal groups, "
                    f"--bin {name}=30,50 for your own edges, or --categorical {name} if the "
                    "numbers are names."
                )
            check_values(tables[0], name)
            coded = encode(name, [table.frame[name] for table in tables], notes, name in as_written)
        values.append(coded.names)
        for array, codes in zip(biases, coded.codes, strict=True):
            array[:, j] = codes
    return biases, tuple(values)


def looks_continuous(column: pd.Series) -> bool:
    distinct = {number(text) for text in column.unique()[:1000]} - {None}
    return len(distinct) > MOST_NUMERIC_CATEGORIES


def _numbers(table: UserTable, name: str) -> np.ndarray:
    """A column to bin, with infinity for a blank."""
    texts = set(table.frame[name].unique()) - {""}
    dotted = sorted(text for text in texts if "." in text)
    if 0 < len(dotted) < len(texts) and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        raise InputError(
            f"{table.name}: '{name}' has {dotted[0]}, which is ambiguous: its dot may mark "
            f"thousands. Write {dotted[0].replace('.', '')}, or {dotted[0]}0 for the decimal."
        )
    remedy = (
        "That cannot be binned: write it as a number such as 1234.5, or name it with --missing."
    )
    return table.parsed(name, lambda text: number(text) if text else np.inf, remedy).to_numpy(float)


def _binned(name: str, tables: Sequence[UserTable], bins: int | Sequence[float]) -> Coded:
    columns = [_numbers(table, name) for table in tables]
    if isinstance(bins, int):
        if not 2 <= bins <= 100:
            raise InputError(f"'{name}' needs from 2 to 100 bins, not {bins}.")
        known = columns[0][np.isfinite(columns[0])]
        above_least = known[known > known.min()]
        if not len(above_least):
            raise InputError(f"'{name}' has one value, so it cannot be binned. Leave it out.")
        quantiles = np.quantile(known, np.arange(1, bins) / bins)
        # An edge at a much repeated least value would have nothing below it.
        bins = np.where(quantiles > known.min(), quantiles, above_least.min()).tolist()
    edges = np.unique(bins)
    if not len(edges) or not np.isfinite(edges).all():
        raise InputError(f"The bin edges of '{name}' must be finite numbers, such as 30,50.")
    shown = _distinct_texts(edges)
    inner = (f"{low} to under {high}" for low, high in pairwise(shown))
    names = (f"under {shown[0]}", *inner, f"{shown[-1]} and over")
    return Coded([np.where(np.isinf(x), UNKNOWN, np.digitize(x, edges)) for x in columns], names)


def _distinct_texts(edges: np.ndarray) -> list[str]:
    whole_digits = len(f"{np.abs(edges).max():.0f}")
    for digits in range(max(6, whole_digits), 18):
        texts = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(texts)) == len(texts):
            return texts
    return list(map(str, edges))


def column_list(given: str | Sequence[str], role: str) -> list[str]:
    """One name or several, as a list without repeats."""
    names = [given] if isinstance(given, str) else list(given)
    if not names or len(set(names)) < len(names):
        raise InputError(f"Name at least one {role} column, and each only once.")
    return names


def listed_columns(given: str | Sequence[str] | None, role: str) -> list[str]:
    """As `column_list`, for a role that may have no column."""
    return column_list(given, role) if given is not None and len(given) else []


def one_column(given: object, role: str) -> str:
    if isinstance(given, list | tuple):
        raise InputError(f"Name one {role} column. Join one-hot columns into one of class names.")
    return str(given)


def among(given: str | Sequence[str], columns: Sequence[str]) -> set[str]:
    """The columns of --as-written."""
    names = listed_columns(given, "--as-written")
    if strays := [name for name in names if name not in columns]:
        raise InputError(f"--as-written names '{strays[0]}'. Choose from: {some(columns, 20)}.")
    return set(names)
