"""The failures that users see as a message, and options spelt as their reader would write them."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager

_LONGEST = 3000  # characters


class InputError(ValueError):
    """A file, option or type is wrong. The message names the cause and the remedy.

    Examples
    --------
    >>> from gmbm_utils import sba
    >>> try:
    ...     sba([0, 1], [0.2, 0.9], ["a", "b"])
    ... except InputError as error:
    ...     print(error)
    The predictions hold fractions. Give classes, not scores.
    """

    def __str__(self) -> str:
        # Whatever was quoted, the cause at the start and the remedy at the end stay in view.
        text = super().__str__()
        return text if len(text) <= _LONGEST else f"{text[:500]} … {text[-500:]}"


class MissingDataError(InputError):
    """An optional dataset has not been downloaded."""


class TrainingError(RuntimeError):
    """A run could not finish. Everything finished before it is kept.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> try:
    ...     Study("tiny").run("abil", beta=float("inf"))
    ... except TrainingError as error:
    ...     print("was not finite" in str(error))
    True
    """


class DivergedError(TrainingError):
    """The loss was not finite. In a search, that only rules out the trial."""


Spelling = Callable[[str, object], str]


def short(value: object, most: int = 80) -> str:
    text = str(value)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def as_keyword(name: str, value: object) -> str:
    return f"`{name}={'' if value is None else short(repr(value))}`"


_spellings: list[Spelling] = [as_keyword]


def option(name: str, value: object = None) -> str:
    """An option, given by its Python name and value, in the present reader's terms."""
    return _spellings[-1](name, value)


@contextmanager
def spelt(spelling: Spelling) -> Iterator[None]:
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()


def check_choice(name: str, value: object, choices: Collection[object], advice: str = "") -> None:
    if not isinstance(value, Hashable) or value not in choices:
        remedy = f"Choose from {', '.join(map(str, choices))}. {advice}".strip()
        raise InputError(f"{name} cannot be {short(repr(value))}. {remedy}")
