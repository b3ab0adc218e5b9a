"""How a table is read, for `fit`, `audit` and `discover` alike, and their arguments' types."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any

import pandas as pd

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, short, some
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.categories import Bins, listed_columns

_PATH = (str, os.PathLike)
_TYPES: list[tuple[str, tuple[type, ...], str]] = [
    ("table", (*_PATH, pd.DataFrame), "a path, a data frame or, where it needs images, a dataset"),
    ("train predictions", (*_PATH, pd.DataFrame, NoneType), "a path or a data frame"),
    ("model weights", _PATH, "a path"),
    ("out", (*_PATH, NoneType), "a path"),
    ("images", (*_PATH, Iterable), "a path, or several"),
    ("bins fill options describe", (Mapping, NoneType), "a dictionary"),
    ("missing", (str, Real, Iterable), "a value, or several"),
    ("on baseline split subject hold_out", (str, NoneType), "a column's name"),
    ("method encoding separator augment encoders", (str, NoneType), "text"),
    ("threshold learning_rate penalty_weight", (Real, NoneType), "a number"),
    ("sensitivity specificity prevalence", (Real, NoneType), "a share between 0 and 1"),
]


def check_types(arguments: Mapping[str, object]) -> None:
    """Refuse a wrong type by the argument's name, before it fails somewhere deeper."""
    for names, types, wanted in _TYPES:
        for name in arguments.keys() & names.split():
            if not isinstance(value := arguments[name], types):
                found = f"{type(value).__name__} ({short(repr(value), 40)})"
                raise InputError(f"{option(name)} takes {wanted}, not {found}.")


def check_share(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < 1 and (value != 1 or name == "prevalence"):
        raise InputError(f"{option(name)} is a share between 0 and 1, such as 0.9, not {value:g}.")


@dataclass(frozen=True)
class TableOptions:
    """docs/inputs.md describes each."""

    encoding: str | None = None
    images: str | Path | Sequence[str | Path] = ()
    skip_unreadable: bool = False
    bins: Bins | None = None
    categorical: Sequence[str] = ()
    as_written: Sequence[str] = ()
    drop_blank: bool = False
    keep_blank: bool = False
    missing: Sequence[object] = ()
    fill: Mapping[str, object] | None = None

    @classmethod
    def of(cls, given: dict[str, Any], but: Sequence[str] = ()) -> "TableOptions":
        """From a command's keyword arguments, which are these `but` some that it cannot use."""
        names = [field.name for field in fields(cls) if field.name not in but]
        if strays := [name for name in given if name not in names]:
            raise InputError(
                f"There is no option {option(strays[0])} here. Those for reading a table are "
                f"{some(names, 20)}."
            )
        check_types(given)
        lists: dict[str, Any] = {
            name: listed_columns(given.get(name), option(name))
            for name in ("categorical", "as_written")
        }
        return cls(**given | lists)

    @property
    def blanks(self) -> Blanks:
        return Blanks(self.drop_blank, self.keep_blank, self.missing, self.fill or {})
