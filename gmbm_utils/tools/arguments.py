"""What every command does first: hold its arguments to its signature."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from gmbm_utils.engine.core.console import show_progress
from gmbm_utils.engine.core.notes import kind_of, some
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.request import Reading

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# For an annotation: what passes for it, and what a message calls it.
_KINDS: dict[Any, tuple[Any, str]] = {
    str: (str, "text"),
    Path: (os.PathLike, "a path"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    Mapping: (Mapping, "a dictionary"),
    Sequence: (Iterable, "a list"),
    NoneType: (NoneType, ""),
}


def command(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Refuse a mistyped name or a wrong type before it fails somewhere deeper, and log progress.

    A parameter `**reading` stands for the options of `Reading`, in the signature and the help.
    """
    signature = inspect.signature(function)
    if "reading" in signature.parameters:
        own = {name: x for name, x in signature.parameters.items() if name != "reading"}
        shared = inspect.signature(Reading).parameters
        more = [
            x.replace(kind=x.KEYWORD_ONLY)
            for k, x in shared.items()
            if k not in (*own, "separator")
        ]
        signature = signature.replace(parameters=[*own.values(), *more])
        describe_reading(function)

    @wraps(function)
    def checked(*arguments: Any, **named: Any) -> _Result:
        if strays := [name for name in named if name not in signature.parameters]:
            raise InputError(
                f"`{function.__name__}` has no option {option(strays[0])}. Choose from: "
                f"{some((x for x in signature.parameters if x[0] != '_'), 50)}."
            )
        for name, value in signature.bind(*arguments, **named).arguments.items():
            _check_type(name, value, signature.parameters[name].annotation)
        show_progress()
        with _plain_torch():
            return function(*arguments, **named)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


def describe_reading(function: Callable[..., Any]) -> None:
    """Put the entries of `Reading`'s docstring in the place of a docstring's `**reading`."""
    entries = (inspect.getdoc(Reading) or "").partition("----------\n")[2]
    text = inspect.getdoc(function) or ""
    function.__doc__ = re.sub(r"\*\*reading\n.*", lambda _: entries, text)


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Leave the caller's `inference_mode` and `autocast`, which we must not inherit."""
    with ExitStack() as modes:
        if torch := sys.modules.get("torch"):
            modes.enter_context(torch.inference_mode(False))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                modes.enter_context(torch.autocast(device, enabled=False))
        yield


def _check_type(name: str, value: object, annotation: Any) -> None:
    choices = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    kinds = [_kind(get_origin(choice) or choice) for choice in choices]
    if not any(isinstance(value, kind) for kind, _ in kinds):
        wanted = " or ".join(words for _, words in kinds if words)
        raise InputError(f"{option(name)} takes {wanted}, not {kind_of(value)}.")


def _kind(annotation: Any) -> tuple[Any, str]:
    if annotation in _KINDS:
        return _KINDS[annotation]
    is_class = isinstance(annotation, type) and annotation not in (
        Any,
        bool,
        inspect.Parameter.empty,
    )
    return (annotation, f"a {annotation.__name__}") if is_class else (object, "")


def check_share(name: str, value: float | None, may_be_all: bool = True) -> None:
    if value is not None and not (0 < value < 1 or (value == 1 and may_be_all)):
        raise InputError(f"{option(name)} is a share between 0 and 1, such as 0.9, not {value:g}.")
