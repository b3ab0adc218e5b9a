"""From a table's text to integer codes: merging spellings, and binning numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import UNKNOWN
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.reader import UserTable, fold, tidy

MOST_NUMERIC_CATEGORIES = 20
MOST_VALUES = 100_000  # of one column
# No leading zeros, so an id such as 001 stays text. "1,000" could be either, so it does too.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[+-]\d{1,2})?")
_WITH_UNIT = re.compile(r"([$€£¥]?) ?([+-]?)0*(\d[\d.,]*?) ?([^\d.,]*\.?)")  # 058Y, 70 kg, $5
_SEPARATORS = "|;,+/"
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
    factors = [pd.factorize(column) for column in columns]
    counts = Counter[str]()
    for codes, spelt in factors:
        counts.update(dict(zip(spelt, np.bincount(codes), strict=True)))
    del counts[""]
    used = [set(spelt) - {""} for _, spelt in factors]
    keys: dict[str, _Key] = {t: tidy(t) if as_written else value_key(t) for t in counts}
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
    if merged := [texts for texts in spellings.values() if len(texts) > 1]:
        notes.append(said.merged(title, merged))
    for key in order:
        if isinstance(key, str) and (bare := key.rstrip(".,;:")) != key and bare in spellings:
            notes.append(said.nearly_equal(title, bare, key))
    lookup = {text: code for code, key in enumerate(order) for text in spellings[key]}
    lookup[""] = UNKNOWN
    return Coded(
        [np.array([lookup[x] for x in spelt], np.int64)[codes] for codes, spelt in factors], names
    )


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
    changes = sorted({(str(k), str(renamed[k])) for k in keys.values() if renamed[k] != k})
    keys.update({text: renamed[key] for text, key in keys.items()})
    notes.append(said.codings_united(title, changes))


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
        notes.append(said.codes_kept_apart(title, codes))
        codes = []
    if merged := codes + sorted(both for key, both in alike.items() if isinstance(key, str)):
        notes.append(said.may_differ(title, merged))


def encode_subjects(column: pd.Series) -> np.ndarray:
    """A number for each row, shared by those of one subject. A blank subject is its own.

    An id is text, even if it looks like a number: 1.1 and 1.10 are two people.
    """
    codes, texts = pd.factorize(column)
    ids = pd.factorize(np.array([fold(text) for text in texts], dtype=object))[0][codes]
    is_blank = np.array([fold(text) in ("", "nan", "#n/a") for text in texts])[codes]
    return pd.factorize(np.where(is_blank, -1 - np.arange(len(ids)), ids))[0]


def check_values(table: UserTable, column: str) -> None:
    if table.frame[column].nunique() > MOST_VALUES:
        raise InputError(
            f"{table.name}: '{column}' is over the limit of {MOST_VALUES:,} different values. "
            f"Check that it is the right column; numbers need {option('bins')}, and scores "
            f"{option('score')}."
        )


def encode_attributes(
    tables: Sequence[UserTable],
    attributes: Sequence[str],
    bins: Bins | None,
    categorical: Sequence[str],
    notes: list[str],
    as_written: Sequence[str] = (),
    binned_on: np.ndarray | None = None,
) -> tuple[list[np.ndarray], tuple[tuple[str, ...], ...]]:
    """Each table's [n, k] codes, and each attribute's value names.

    Equal bins are those of the first table, or of its rows `binned_on`.
    """
    bins = bins or {}
    if strays := [name for name in (*bins, *categorical) if name not in attributes]:
        raise InputError(
            f"{quoted(strays[0])} is not a bias column. Name it with {option('bias')} too."
        )
    biases = [np.empty((len(table.frame), len(attributes)), np.int64) for table in tables]
    values = []
    for j, name in enumerate(attributes):
        if name in bins:
            coded = _binned(name, tables, bins[name], binned_on)
            if name in categorical:
                notes.append(
                    said.unused_option("categorical", f"on {quoted(name)}, which is binned")
                )
        else:
            if name not in categorical and looks_continuous(tables[0].frame[name]):
                raise InputError(
                    f"{tables[0].name}: '{name}' has over {MOST_NUMERIC_CATEGORIES} different "
                    f"numbers, so it looks continuous. Pass {option('bins', {name: 4})} for four "
                    f"equal groups, {option('bins', {name: [30, 50]})} for your own edges, or "
                    f"{option('categorical', [name])} if the numbers are names."
                )
            check_values(tables[0], name)
            columns = [table.frame[name] for table in tables]
            coded = encode(name, columns, notes, name in as_written, name in categorical)
        values.append(coded.names)
        for array, codes in zip(biases, coded.codes, strict=True):
            array[:, j] = codes
    return biases, tuple(values)


def _amount(text: str) -> tuple[str, str | None]:
    """A number's text and its unit, which is empty for a bare number and None for no number."""
    if number(text) is not None:
        return text, ""
    found = _WITH_UNIT.fullmatch(fold(text))
    return (found[2] + found[3], found[1] + found[4]) if found else (text, None)


def _usual_unit(texts: Sequence[str]) -> str:
    units = Counter(unit for _, unit in map(_amount, texts[:1000]) if unit is not None)
    return units.most_common(1)[0][0] if units else ""


def looks_continuous(column: pd.Series) -> bool:
    texts = column.unique()[:1000]
    usual = _usual_unit(texts)
    amounts = [x for x, unit in map(_amount, texts) if unit == usual] if usual else texts
    return len(set(map(number, amounts)) - {None}) > MOST_NUMERIC_CATEGORIES


def check_for_lists(title: str, names: Sequence[str], notes: list[str]) -> None:
    """Warn of classes such as Cough|Fever beside Cough."""
    whole = set(map(fold, names))
    for separator in _SEPARATORS:
        for name in names:
            parts = split_labels(name, separator)
            if len(parts) > 1 and number(name) is None and whole & set(map(fold, parts)):
                notes.append(said.cells_like_lists(title, name, separator))
                return


def split_labels(cell: str, separator: str) -> list[str]:
    """Those of a cell such as a|b, or ['a', 'b']."""
    parts = (part.strip(" '\"") for part in cell.strip("[]").split(separator))
    return list(filter(None, parts))


def _numbers(table: UserTable, name: str, unit: str) -> np.ndarray:
    """A column to bin, with infinity for a blank."""
    amounts = {text: _amount(text) for text in table.frame[name].unique() if text}
    texts = {amount for amount, _ in amounts.values()}
    dotted = sorted(text for text in texts if "." in text)
    if 0 < len(dotted) < len(texts) and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        raise InputError(
            f"{table.name}: '{name}' has {dotted[0]}, which is ambiguous: its dot may mark "
            f"thousands. Write {dotted[0].replace('.', '')}, or {dotted[0]}0 for the decimal."
        )

    def parse(text: str) -> object:
        if not text:
            return np.inf
        return number(amounts[text][0]) if amounts[text][1] == unit else None

    like = f"in {quoted(unit)}, as the others are" if unit else "such as 1234.5"
    remedy = (
        f"That cannot be binned: write it as a number {like}, or name it with {option('missing')}."
    )
    return table.parsed(name, parse, remedy).to_numpy(float)


def _binned(
    name: str, tables: Sequence[UserTable], bins: int | Sequence[float], rows: np.ndarray | None
) -> Coded:
    unit = _usual_unit(tables[0].frame[name].unique())
    columns = [_numbers(table, name, unit) for table in tables]
    if isinstance(bins, int | np.integer):
        if not 2 <= bins <= 100:
            raise InputError(f"'{name}' needs from 2 to 100 bins, not {bins}.")
        known = columns[0] if rows is None else columns[0][rows]
        known = known[np.isfinite(known)]
        above_least = known[known > known.min(initial=np.inf)]
        if not len(above_least):
            raise InputError(f"'{name}' has one value, so it cannot be binned. Leave it out.")
        quantiles = np.quantile(known, np.arange(1, bins) / bins)
        # An edge at a much repeated least value would have nothing below it.
        bins = np.where(quantiles > known.min(), quantiles, above_least.min()).tolist()
    edges = np.unique(bins)
    if not len(edges) or edges.dtype.kind not in "fiu" or not np.isfinite(edges).all():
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
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    names = [str(given)] if is_one else list(map(str, given))
    if not names or len(set(names)) < len(names):
        raise InputError(f"Name at least one {role} column, and each only once.")
    return names


def listed_columns(given: str | Sequence[str] | None, role: str) -> list[str]:
    """As `column_list`, for a role that may have no column."""
    is_empty = isinstance(given, Sized) and not len(given)
    return [] if given is None or is_empty else column_list(given, role)


def one_column(given: object, role: str) -> str:
    if isinstance(given, list | tuple):
        raise InputError(f"Name one {role} column. Join one-hot columns into one of class names.")
    return str(given)


def among(given: str | Sequence[str], columns: Sequence[str]) -> set[str]:
    """The columns of --as-written."""
    names = listed_columns(given, option("as_written"))
    if strays := [name for name in names if name not in columns]:
        raise InputError(
            f"{option('as_written')} names {quoted(strays[0])}. Choose from: {some(columns, 20)}."
        )
    return set(names)
