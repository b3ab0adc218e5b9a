"""Every group that an audit looks at, so that its conclusions can allow for their number."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from gmbm_utils.core.dataset import UNKNOWN, group_ids
from gmbm_utils.metrics import Outcomes


class Kind(Enum):
    CELL = "cell"  # one class, with one value of some attributes
    VALUE = "value"  # one value, over all classes
    CONFLICTS = "conflicts"  # the cells that go against some attributes, together
    CLASS = "class"


@dataclass(frozen=True)
class Grouping:
    """One way of dividing the patterns. `ids` is UNKNOWN where an attribute is."""

    kind: Kind
    attributes: tuple[int, ...]
    ids: np.ndarray

    @property
    def count(self) -> int:
        return int(self.ids.max(initial=UNKNOWN)) + 1

    @property
    def tested(self) -> np.ndarray:
        """Of CONFLICTS, group 0 is the aligned rows, which only serve as the others' yardstick."""
        return np.arange(int(self.kind is Kind.CONFLICTS), self.count)


@dataclass(frozen=True)
class Group:
    grouping: Grouping
    number: int

    @property
    def patterns(self) -> np.ndarray:
        return self.grouping.ids == self.number


@dataclass(frozen=True)
class Groupings:
    """Rows with the same class and values are one pattern, and a group is a set of patterns."""

    outcomes: Outcomes
    compares_classes: bool = True

    @cached_property
    def pattern_of(self) -> np.ndarray:
        """Of each row."""
        return group_ids(np.column_stack([self.outcomes.labels, self.outcomes.biases - UNKNOWN]))

    @cached_property
    def _examples(self) -> np.ndarray:
        rows = np.empty(self.pattern_of.max() + 1, np.int64)
        rows[self.pattern_of] = np.arange(len(self.pattern_of))
        return rows

    @cached_property
    def labels(self) -> np.ndarray:
        return self.outcomes.labels[self._examples]

    @cached_property
    def biases(self) -> np.ndarray:
        return self.outcomes.biases[self._examples]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.pattern_of)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """From rows to patterns."""
        return np.bincount(self.pattern_of, values)

    def rows(self, group: Group) -> np.ndarray:
        return group.patterns[self.pattern_of]

    def cells(self, attributes: tuple[int, ...]) -> Grouping:
        """Numbered as the rows of `Outcomes.cells` are."""
        values = self.biases[:, attributes]
        known = (values != UNKNOWN).all(1)
        ids = np.full(len(values), UNKNOWN)
        ids[known] = group_ids(np.column_stack([self.labels, values])[known])
        return Grouping(Kind.CELL if attributes else Kind.CLASS, attributes, ids)

    @cached_property
    def every(self) -> list[Grouping]:
        return [grouping for grouping in self._every() if grouping.count]

    def _every(self) -> Iterator[Grouping]:
        joint = tuple(range(self.biases.shape[1]))
        conflicts = []
        for j in joint:
            cells = self.cells((j,))
            yield cells
            yield Grouping(Kind.VALUE, (j,), self.biases[:, j])
            is_conflicting = self.outcomes.cells([j])["conflicting"].to_numpy(int)
            conflicts.append(np.append(is_conflicting, UNKNOWN)[cells.ids])
            yield Grouping(Kind.CONFLICTS, (j,), conflicts[-1])
        if len(joint) > 1:
            yield self.cells(joint)
            yield Grouping(Kind.CONFLICTS, joint, np.min(conflicts, axis=0))
        if self.compares_classes:
            yield self.cells(())
