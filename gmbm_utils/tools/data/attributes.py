"""An attribute's column as codes: its categories, or its numbers in bins."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import quote, unused_option
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data.categories import Coded, check_values, encode, number
from gmbm_utils.tools.data.cells import Cells, counts, fold
from gmbm_utils.tools.data.request import Reading, as_list

MOST_NUMERIC_CATEGORIES = 20

_WITH_UNIT = re.compile(r"([$€£¥]?) ?([+-]?)0*(\d[\d.,]*?) ?([^\d.,]*\.?)")  # 058Y, 70 kg, $5
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def encode_attribute(
    tables: Sequence[Cells], name: str, reading: Reading, binned_on: np.ndarray | None = None
) -> Coded:
    """Number an attribute's values alike in every table.

    In each table. Equal bins are those of the first, or of its rows `binned_on`.
    """
    first, is_categorical = tables[0], name in as_list(reading.categorical)
    if reading.bins and name in reading.bins:
        if is_categorical:
            first.notes.append(unused_option("categorical", f"on {quote(name)}, which is binned"))
        return _bin(name, tables, reading.bins[name], binned_on)
    if not is_categorical and looks_continuous(first.frame[name]):
        raise InputError(
            f"{first.name}: {quote(name)} has over {MOST_NUMERIC_CATEGORIES} different numbers, "
            f"so it looks continuous. Pass {option('bins', {name: 4})} for four equal groups, "
            f"{option('bins', {name: [30, 50]})} for your own edges, or "
            f"{option('categorical', [name])} if the numbers are names."
        )
    check_values(first, name)
    columns = [table.frame[name] for table in tables]
    return encode(name, columns, first.notes, reading.is_as_written(name))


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
    texts = list(counts(column))[:1000]
    usual = _usual_unit(texts)
    amounts = [x for x, unit in map(_amount, texts) if unit == usual] if usual else texts
    return len(set(map(number, amounts)) - {None}) > MOST_NUMERIC_CATEGORIES


def _numbers(table: Cells, name: str, unit: str) -> np.ndarray:
    """Parse a column that is to be binned. A blank becomes infinity."""
    texts = {_amount(text)[0] for text in counts(table.frame[name]) if text}
    dotted = sorted(text for text in texts if "." in text)
    if 0 < len(dotted) < len(texts) and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        raise InputError(
            f"{table.name}: '{name}' has {dotted[0]}, which is ambiguous: its dot may mark "
            f"thousands. Write {dotted[0].replace('.', '')}, or {dotted[0]}0 for the decimal."
        )

    def parse(text: str) -> object:
        if not text:
            return np.inf
        amount, its_unit = _amount(text)
        return number(amount) if its_unit == unit else None

    like = f"in {quote(unit)}, as the others are" if unit else "such as 1234.5"
    remedy = (
        f"That cannot be binned: write it as a number {like}, or name it with {option('missing')}."
    )
    return table.parsed(name, parse, remedy)


def _bin(
    name: str, tables: Sequence[Cells], bins: int | Sequence[float], rows: np.ndarray | None
) -> Coded:
    unit = _usual_unit(list(counts(tables[0].frame[name])))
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
