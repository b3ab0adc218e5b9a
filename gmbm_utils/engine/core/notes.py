"""Notes as typed values, and options spelt as their reader would write them."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import wraps
from itertools import pairwise
from typing import Any, ParamSpec

from gmbm_utils.engine.core.console import TYPED
from gmbm_utils.errors import option, short

Text = str | tuple[str, str]  # or a headline and a body
_Facts = ParamSpec("_Facts")
_FLAGS = {"bins": "bin", "options": "option"}


class Level(Enum):
    NOTE = "note"
    CAUTION = "caution"  # it bears on one metric, and not on the findings
    WARNING = "warning"
    FINDING = "finding"


class Note(str):
    """A sentence for the user, with facts for the code.

    Code decides by its `kind`, `level` and `facts`. To a reader, it is its sentence.
    """

    kind: str
    level: Level
    facts: dict[str, Any]
    headline: str
    body: str


def level_of(note: str) -> Level:
    """Give a note's level. Plain text, such as a user's method leaves, has the lowest."""
    return note.level if isinstance(note, Note) else Level.NOTE


def note(kind: str, text: Text, level: Level = Level.NOTE, /, **facts: Any) -> Note:
    """Make a `Note` from a sentence, or from a headline and a body."""
    headline, body = (text, "") if isinstance(text, str) else text
    headline = ("Warning: " if level in (Level.WARNING, Level.CAUTION) else "") + headline
    made = Note(f"{headline} {body}" if body else headline)
    made.headline, made.body = headline, body
    made.kind = kind
    made.level = level
    made.facts = facts
    return made


def warning(kind: str, text: str, /, **facts: Any) -> Note:
    return note(kind, text, Level.WARNING, **facts)


def unused_option(name: str, why: str, value: object = None) -> Note:
    text = f"{option(name, value)} has no effect {why}."
    return warning("unused_option", text, name=name, why=why, value=value)


def as_note(
    level: Level = Level.NOTE,
) -> Callable[[Callable[_Facts, Text]], Callable[_Facts, Note]]:
    """Make a function from facts to a sentence into one kind of note."""

    def decorate(sentence: Callable[_Facts, Text]) -> Callable[_Facts, Note]:
        @wraps(sentence)
        def make(*facts: Any, **named: Any) -> Note:
            bound = inspect.signature(sentence).bind(*facts, **named).arguments
            return note(sentence.__name__, sentence(*facts, **named), level, **bound)

        return make

    return decorate


def kind_of(value: object) -> str:
    """What kind of thing was given, for a message that refuses it."""
    if hasattr(value, "shape"):
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dictionary of {some(map(quote, value))}"
    if isinstance(value, tuple | list):
        return f"({some(type(part).__name__ for part in value)})"
    return f"{type(value).__name__} ({short(repr(value), 40)})"


def cause_of(error: Exception) -> str:
    """Word a library's error in one line, without the login that an address in it may hold."""
    text = re.sub(r"(?<=//)\S+@", "", " ".join(str(error).split()))
    return short(f"{type(error).__name__}: {text}", 160)


def quote(value: object) -> str:
    return f"'{short(value)}'"


def some(values: Iterable[object], most: int = 5) -> str:
    """The first few values, and how many more there are."""
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(short, values[:most])) + more


def plural(number: float, thing: str, things: str = "") -> str:
    return f"1 {thing}" if number == 1 else f"{number:,.0f} {things or thing + 's'}"


def again(**changes: Any) -> str:
    """How to repeat the present command with other options, over what it wrote."""
    if not (typed := TYPED.get()):
        changed = ", ".join(option(name, value) for name, value in changes.items())
        return f"call it again with {changed}."
    flags = [as_flag(name, value) for name, value in (changes | {"overwrite": True}).items()]
    replaced = {flag.split()[0] for flag in flags}
    kept = [
        word
        for before, word in pairwise(["", *typed])
        if word.partition("=")[0] not in replaced and before not in replaced - {"--overwrite"}
    ]
    return f"`gmbm {shlex.join(kept)} {' '.join(flags)}`"


def as_flag(name: str, value: object) -> str:
    flag = "--" + _FLAGS.get(name, name).replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, Mapping):
        value = [
            f"{key}={','.join(map(str, x)) if isinstance(x, list) else x}"
            for key, x in value.items()
        ]
    texts = map(short, value if isinstance(value, list) else [value])
    return " ".join(f"{flag}{'=' if x[:1] == '-' else ' '}{shlex.quote(x)}" for x in texts)
