"""The methods by name. The command line, the tables and `fit` learn of them here."""

import numbers
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

from gmbm_utils.engine.core.code import Code
from gmbm_utils.engine.core.settings import Option
from gmbm_utils.errors import InputError, check_choice

_Class = TypeVar("_Class", bound=type[Any])
_WORDS = {"true": True, "false": False, "yes": True, "no": False, "none": None}
_KINDS = {float: "a number", int: "a whole number", bool: "True or False", str: "text"}

METHODS: dict[str, Any] = {}  # subclasses of Method, which itself needs this module


def register_method(
    name: str, title: str | None = None, *, offered: bool = True
) -> Callable[[_Class], _Class]:
    """Make a subclass of `Method` known by name, to `Study`, `compare` and `fit`.

    Parameters
    ----------
    name : str
        Of letters, digits and dashes.
    title : str, optional
        What tables call it.
    offered : bool
        False for what is only a stage of other methods.

    Returns
    -------
    callable
        A decorator for the class.

    Examples
    --------
    >>> import torch.nn.functional as F
    >>> from gmbm_utils import Method, Study, register_method
    >>> @register_method("smoothed", title="Label smoothing")
    ... class Smoothed(Method):
    ...     def forward(self, batch):
    ...         logits = self.classifier(batch.inputs)
    ...         return {"loss": F.cross_entropy(logits, batch.labels, label_smoothing=0.1)}
    >>> Study().spec("smoothed").method
    'smoothed'
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w+-]+", name):
        raise InputError(f"A method's name is made of letters, digits and dashes, not {name!r}.")

    def register(method: _Class) -> _Class:
        if not is_dataclass(getattr(method, "Options", None)):
            raise InputError(f"{name} must subclass Method, and its Options must be a dataclass.")
        if name in METHODS and is_built_in(METHODS[name]) and not is_built_in(method):
            raise InputError(f"{name} is a built-in method. Choose another name.")
        if not is_built_in(method):
            # Read its source now, before the file can change.
            Code(method)
        method.name = name
        method.title = title or name
        method.offered = offered
        METHODS[name] = method
        return method

    return register


def is_built_in(method: type) -> bool:
    return method.__module__.startswith("gmbm_utils.")


def offered() -> list[str]:
    """The names that users can ask for."""
    return sorted(name for name, method in METHODS.items() if method.offered)


def checked_options(name: str, given: Mapping[str, Any]) -> dict[str, Option]:
    """Every option of a method: its default, or the given value once that has the right type."""
    check_choice("method", name, METHODS)
    types = _option_types(METHODS[name].Options)
    options = asdict(METHODS[name].Options())
    for option, value in given.items():
        if option not in options:
            valid = f"Choose from {', '.join(options)}." if options else "It has none."
            raise InputError(f"An option of {name} cannot be {option!r}. {valid}")
        options[option] = _convert(option, value, types.get(option, type(options[option])))
    return options


def options_from_text(name: str, texts: Mapping[str, str]) -> dict[str, Option]:
    """Options as they were typed: each is text if it may be, and else a number or a bool."""
    options: dict[str, Option] = {}
    for option, text in texts.items():
        values: list[Any] = [text, *([_WORDS[text.lower()]] if text.lower() in _WORDS else [])]
        for kind in (int, float):
            with suppress(ValueError):
                values.append(kind(text))
        options[option] = text  # if nothing fits, this is refused later, with the choices
        for value in reversed(values):
            with suppress(InputError):
                options[option] = checked_options(name, {option: value})[option]
    return options


@lru_cache
def _option_types(options: type) -> dict[str, Any]:
    return typing.get_type_hints(options)


def _convert(option: str, value: Any, annotation: Any) -> Any:
    """`value` in its plain Python type, so that 1, 1.0 and NumPy's 1 name the same run."""
    is_literal = typing.get_origin(annotation) is Literal
    kinds = [annotation] if is_literal else typing.get_args(annotation) or [annotation]
    valid: list[str] = []
    for kind in kinds:
        if typing.get_origin(kind) is Literal:
            if value in typing.get_args(kind):
                return value
            valid += map(str, typing.get_args(kind))
        elif kind in (int, float):
            wanted = numbers.Integral if kind is int else numbers.Real
            if isinstance(value, wanted) and not isinstance(value, bool):
                return kind(value)
            valid.append(_KINDS[kind])
        elif kind is bool and value in (0, 1):
            return bool(value)
        elif kind in (bool, str, type(None)):
            if isinstance(value, kind):
                return value
            valid.append(_KINDS.get(kind, "None"))
        else:
            raise InputError(f"The option {option} must be a number, a bool, text or a Literal.")
    raise InputError(f"{option} cannot be {value!r}. Choose from {', '.join(valid)}.")
