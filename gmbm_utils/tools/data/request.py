"""What a command asks of its input: where to find each thing, and how to read it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import kind_of, quote, some
from gmbm_utils.errors import InputError, option

NONE = "none"  # as the split or the subject: there is none, whatever the columns are called

Bins = Mapping[str, int | Sequence[float]]
Names = str | Sequence[str] | None
Folders = str | Path | Sequence[str | Path]
Missing = str | float | Sequence[object]


def is_table(source: object) -> bool:
    return isinstance(source, str | os.PathLike | pd.DataFrame)


def as_list(given: object) -> list[Any]:
    """None, one thing or several, as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def column_names(given: object, role: str) -> list[str]:
    names = list(map(str, as_list(given)))
    if len(set(names)) < len(names):
        raise InputError(f"Name each {role} column only once.")
    return names


def as_array(values: Any) -> np.ndarray:
    """Make a NumPy array, also of a tensor on any device or of a type that NumPy lacks."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)


def one_hot_class(value: np.ndarray) -> int | None:
    """Give the class of a one-hot vector, or None for any other array."""
    is_one_hot = value.ndim == 1 and np.isin(value, (0, 1)).all() and value.sum() == 1
    return int(value.argmax()) if is_one_hot else None


@dataclass(frozen=True)
class Roles:
    """The columns' names. A split or subjects of None are looked for."""

    image: str | None = None
    label: str | None = None
    biases: Sequence[str] = ()
    split: str | None = None
    subjects: Sequence[str] | None = None
    hold_out: str | None = None
    predictions: Sequence[str] = ()
    scores: Sequence[str] = ()
    id: str | None = None  # by which a second table is joined
    given: Mapping[str, np.ndarray] = field(default_factory=dict)  # columns that came as values

    @classmethod
    def of(
        cls,
        source: object,
        image: object = None,
        label: Any = None,
        bias: Any = None,
        split: Any = None,
        subject: Any = None,
        hold_out: Any = None,
    ) -> "Roles":
        """Take the roles from a command's arguments: names or, beside a dataset, values."""
        given: dict[str, np.ndarray] = {}

        def name_of(value: Any, role: str) -> str | None:
            if value is None or isinstance(value, str | int):
                return None if value is None else str(value)
            if is_table(source):
                hint = " Join one-hot columns into one of class names." if role == "label" else ""
                raise InputError(
                    f"{option(role)} takes one column's name, not {kind_of(value)}.{hint}"
                )
            name = getattr(value, "name", None) if role != "label" else None
            if not isinstance(name, str) or name in (*given, image, "label"):
                name = role if role not in given else f"{role}_{len(given) + 1}"
            given[name] = _one_value_a_row(value, role)
            return name

        label = name_of(label, "label")
        if is_table(source):
            biases = column_names(bias, "bias")
        else:
            biases = [str(name_of(each, "bias")) for each in _attributes(bias)]
        subject = name_of(subject, "subject")
        return cls(
            image=None if image is None else str(image),
            label=label,
            biases=biases,
            split=name_of(split, "split"),
            subjects=None if subject is None else [] if subject == NONE else [subject],
            hold_out=name_of(hold_out, "hold_out"),
            given=given,
        )

    def __post_init__(self) -> None:
        if self.label in self.answers:
            raise InputError(
                f"{quote(self.label)} is named as the labels and as a model's column, so it "
                "would be scored against itself."
            )
        column_names(self.answers, "prediction or score")
        main = [name for name in (self.image, self.label, *self.biases) if name]
        if len(set(main)) < len(main):
            raise InputError("The image, label and bias columns must all differ.")

    @property
    def answers(self) -> list[str]:
        return [*self.predictions, *self.scores]

    @property
    def classes(self) -> list[str]:
        """The columns that share the classes' names."""
        return [self.label, *self.predictions] if self.label else []

    @property
    def columns(self) -> list[str]:
        split = None if self.split == NONE else self.split
        names = [self.image, self.label, *self.answers, *self.biases, split, self.hold_out, self.id]
        return list(dict.fromkeys(filter(None, [*names, *(self.subjects or ())])))


def _attributes(bias: Any) -> list[Any]:
    """Each attribute's name or values."""
    if isinstance(bias, Mapping | pd.DataFrame):
        return [pd.Series(as_array(values), name=str(name)) for name, values in bias.items()]
    if bias is None or isinstance(bias, str):
        return [bias] if bias else []
    values = as_array(bias)
    if values.ndim == 2:
        return [pd.Series(column, name=f"bias_{j}") for j, column in enumerate(values.T, 1)]
    are_names = isinstance(bias, list | tuple) and all(isinstance(name, str) for name in bias)
    return list(bias) if are_names and len(set(bias)) == len(bias) else [bias]


def _one_value_a_row(given: Any, role: str) -> np.ndarray:
    values = as_array(given)
    if role == "label" and values.ndim == 2 and values.shape[1] > 1:
        classes = list(map(one_hot_class, values))
        values = values if None in classes else np.array(classes)
    if values.ndim == 0 or values.size != len(values):
        raise InputError(f"{option(role)} is {kind_of(given)}. It needs one value a row.")
    return values.ravel()


class ReadingOptionsButKeepBlank(TypedDict, total=False):
    """The options of reading but `keep_blank`, for which `repair` has its own default."""

    encoding: str | None
    images: Folders
    skip_unreadable: bool
    normalised: Sequence[Any] | None
    as_written: Names
    drop_blank: bool
    missing: Missing
    fill: Mapping[str, object] | None
    bins: Bins | None
    categorical: Names
    test: Missing


class ReadingOptions(ReadingOptionsButKeepBlank, total=False):
    """The fields of `Reading` as keyword arguments, so that editors see them."""

    keep_blank: bool


@dataclass(frozen=True)
class Reading:
    """How to read a user's rows. `@command` adds these entries to each command's help.

    Parameters
    ----------
    encoding : str, optional
        The table's code page, such as "cp1251". UTF-8, UTF-16 and Windows-1252 need no naming.
    images : path, or list of paths
        Folders in which to look for images whose paths lead nowhere.
    skip_unreadable : bool
        Go on without missing or damaged images, and count them.
    normalised : (mean, std), optional
        How a dataset's tensors were normalised, if it does not say.
    as_written : str, or list of str
        Columns whose values are not merged or questioned, so that "a" and "A" stay apart.
    drop_blank : bool
        Drop the rows with a blank cell, which are otherwise an error.
    missing : value, or list of values
        What stands for unknown, such as 999, or "age=999" for one column. As a prediction, it
        counts as wrong.
    fill : dict, optional
        By column, the value that its blank cells stand for.
    keep_blank : bool
        Keep a row whose attribute is blank, and leave it out of that attribute's groups alone.
    bins : dict, optional
        By numeric attribute, its number of equal groups or their edges: {"age": [30, 50]}.
    categorical : str, or list of str
        Attributes whose many numbers are names, and no quantity.
    test : value, or list of values
        The split's values that mark test rows, where their words do not tell.
    """

    encoding: str | None = None
    images: Folders = ()
    skip_unreadable: bool = False
    normalised: Sequence[Any] | None = None
    as_written: Names = ()
    drop_blank: bool = False
    missing: Missing = ()
    fill: Mapping[str, object] | None = None
    keep_blank: bool = False
    bins: Bins | None = None
    categorical: Names = ()
    test: Missing = ()
    separator: str | None = None

    def check(self, roles: Roles) -> None:
        """Refuse an option that names a column on which it cannot act."""
        for name, allowed in {
            "fill": roles.columns,
            "as_written": [*roles.classes, *roles.scores, *roles.biases],
            "bins": roles.biases,
            "categorical": roles.biases,
        }.items():
            if strays := [x for x in map(str, as_list(getattr(self, name))) if x not in allowed]:
                raise InputError(
                    f"{option(name)} names {quote(strays[0])}. Choose from: "
                    f"{some(allowed, 20) or 'the columns of ' + option('bias')}."
                )
        if as_list(self.test) and roles.split == NONE:
            raise InputError(
                f"{option('test')} names values of a split, so {option('split')} cannot be none."
            )

    def is_as_written(self, *columns: str) -> bool:
        return any(str(name) in columns for name in as_list(self.as_written))
