"""A read-only dictionary that is worked out at each use, so it follows a registry that grows."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


class View(Mapping[str, _Value]):
    """A read-only mapping that is computed at each look, so that it shows later registrations."""

    def __init__(self, contents: Callable[[], dict[str, _Value]]) -> None:
        self._contents = contents

    def __getitem__(self, name: str) -> _Value:
        return self._contents()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents())

    def __len__(self) -> int:
        return len(self._contents())

    def __or__(self, other: Mapping[str, _Value]) -> dict[str, _Value]:
        return {**self._contents(), **other}

    def __repr__(self) -> str:
        return repr(self._contents())
