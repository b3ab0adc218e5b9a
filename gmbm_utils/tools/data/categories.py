"""From a column's text to integer codes. Equal values get one, however they are spelt."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import note, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data.cells import Cells, counts, fold, tidy

MOST_VALUES = 100_000  # of one column

# No leading zeros, so an id such as 001 stays text. "1,000" could be either, so it does too.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[+-]\d{1,2})?")

_Key = Decimal | str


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
    title: str, columns: Sequence[pd.Series], notes: list[str], as_written: bool = False
) -> Coded:
    """Number the values of some columns alike.

    A blank's code is UNKNOWN.
    """
    found = list(map(counts, columns))
    totals = sum(map(Counter, found), Counter[str]())
    del totals[""]
    used = [texts.keys() - {""} for texts in found]
    keys: dict[str, _Key] = {text: tidy(text) if as_written else value_key(text) for text in totals}
    if not as_written:
        usual = set(keys.values())
        for text, key in keys.items():  # as in ">50K." beside ">50K"
            if isinstance(key, str) and (bare := key.rstrip(".,;:")) in usual:
                keys[text] = bare
        _unite_binary_codings(title, used, keys, notes)
        _check_merges(title, used, keys, notes)
    spellings: dict[_Key, list[str]] = {}
    for text, _ in sorted(totals.items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(keys[text], []).append(text)
    order = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    names = tuple(
        tidy(min(spellings[key], key=lambda text: value_key(text) != key))
        if isinstance(key, str)
        else f"{(key + 0).normalize():f}"
        for key in order
    )
    if merged := [texts for texts in spellings.values() if len(texts) > 1]:
        text = f"Merged in {quote(title)}: {some(' = '.join(map(repr, x)) for x in merged)}."
        notes.append(note("merged", text, column=title, spellings=merged))
    lookup = {text: code for code, key in enumerate(order) for text in spellings[key]}
    codes = [
        np.array([lookup.get(x, UNKNOWN) for x in texts.categories], np.int64)[texts.codes]
        for texts in (column.array for column in columns)
    ]
    return Coded(codes, names)


def _unite_binary_codings(
    title: str, used: list[set[str]], keys: dict[str, _Key], notes: list[str]
) -> None:
    """Read two classes written as 0/1, -1/1 or False/True all in the first column's way."""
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
    read = " and ".join(f"{old} was read as {new}" for old, new in changes)
    text = f"{quote(title)} writes its two values in more than one way; {read}."
    notes.append(note("codings_united", text, column=title, changes=changes))


def _check_merges(
    title: str, used: list[set[str]], keys: dict[str, _Key], notes: list[str]
) -> None:
    """Refuse or report spellings that one column holds side by side, which may differ."""

    def side_by_side(texts: set[str]) -> dict[_Key, str]:
        spellings: dict[_Key, set[str]] = {}
        for text in texts:
            spellings.setdefault(keys[text], set()).add(tidy(text))
        return {key: "/".join(sorted(each)) for key, each in spellings.items() if len(each) > 1}

    first, *others = map(side_by_side, used)
    words = {key: both for key, both in first.items() if isinstance(key, str)}
    for key in sorted(words.keys() - {"true", "false"}):
        if any(key in other for other in others):
            raise InputError(
                f"Both {quote(title)} and the predictions have {words[key]}. If those are "
                f"different classes, pass {option('as_written', [title])}; if not, spell them "
                "alike."
            )
    if words:
        spellings = sorted(words.values())
        text = (
            f"{quote(title)} has {some(spellings)}, each taken as one value. If they differ, pass "
            f"{option('as_written', [title])}."
        )
        notes.append(warning("may_differ", text, column=title, spellings=spellings))
    if codes := sorted(x for key, x in first.items() if isinstance(key, Decimal) and key % 1):
        decimals = [text for text, key in keys.items() if isinstance(key, Decimal) and key % 1]
        keys.update({text: tidy(text) for text in decimals})
        text = f"{quote(title)} has {some(codes)}, which are kept apart as codes."
        notes.append(warning("codes_kept_apart", text, column=title, codes=codes))


def check_values(cells: Cells, column: str) -> None:
    if cells.frame[column].nunique() > MOST_VALUES:
        raise InputError(
            f"{cells.name}: {quote(column)} is over the limit of {MOST_VALUES:,} different "
            f"values. Check that it is the right column; numbers need {option('bins')}, and "
            f"scores {option('score')}."
        )
