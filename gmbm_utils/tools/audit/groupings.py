"""Every group that an audit looks at, so that its conclusions can allow for their number."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from gmbm_utils.metrics import UNKNOWN, Outcomes, group_ids, ids_of_columns

_RARER_THAN_CHANCE = 0.8
_MOST_PAIRED = 6  # attributes


class Kind(Enum):
    CELL = "cell"  # one class, with one value of some attributes
    VALUE = "value"  # one value of some attributes, over all classes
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
        """The numbers of the groups that are tested.

        Of CONFLICTS, group 0 is the aligned rows, which only serve as the others' reference.
        """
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
    families: np.ndarray  # of the classes; each is compared with those of its own

    @cached_property
    def pattern_of(self) -> np.ndarray:
        """Each row's pattern."""
        return ids_of_columns([self.outcomes.labels, *self.outcomes.biases.T])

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
        """Add up the rows' values within each pattern."""
        return np.bincount(self.pattern_of, values)

    def rows(self, group: Group) -> np.ndarray:
        return group.patterns[self.pattern_of]

    def cells(self, attributes: tuple[int, ...]) -> Grouping:
        """Group by class and by `attributes`, in the order of `Outcomes.cells`."""
        kind = Kind.CELL if attributes else Kind.CLASS
        return Grouping(kind, attributes, self._number(self.labels, attributes))

    def values(self, attributes: tuple[int, ...]) -> Grouping:
        return Grouping(Kind.VALUE, attributes, self._number(0 * self.labels, attributes))

    def _number(self, labels: np.ndarray, attributes: tuple[int, ...]) -> np.ndarray:
        """Number the groups of some labels and attributes. An unknown value gives UNKNOWN."""
        values = self.biases[:, attributes]
        known = (values != UNKNOWN).all(1)
        ids = np.full(len(values), UNKNOWN)
        ids[known] = group_ids(np.column_stack([labels, values])[known])
        return ids

    @cached_property
    def every(self) -> list[Grouping]:
        return [grouping for grouping in self._every() if grouping.count]

    def _every(self) -> Iterator[Grouping]:
        """Yield every grouping that an audit tests."""
        joint = tuple(range(self.biases.shape[1]))
        conflicts = {}
        for j in joint:
            cells = self.cells((j,))
            yield cells
            yield self.values((j,))
            if (is_conflicting := self._conflicting(j)).any():
                conflicts[j] = np.append(is_conflicting, UNKNOWN)[cells.ids]
                yield Grouping(Kind.CONFLICTS, (j,), conflicts[j])
        for pair in itertools.combinations(joint, 2) if len(joint) <= _MOST_PAIRED else ():
            yield self.values(pair)
            if pair != joint:
                yield self.cells(pair)
        if len(joint) > 1:
            yield self.cells(joint)
        if len(conflicts) > 1:
            yield Grouping(Kind.CONFLICTS, tuple(conflicts), np.min([*conflicts.values()], axis=0))
        yield self.cells(())

    def _conflicting(self, j: int) -> np.ndarray:
        """Flag the conflicting cells, if the attribute goes with the class enough to lean on."""
        cells = {name: x.to_numpy() for name, x in self.outcomes.cells([j]).items()}
        rows = cells["n"] if self.outcomes.train_labels is None else cells["n_train"]
        by_label, by_value = (
            np.bincount(cells[x], rows)[cells[x]] for x in ("label", f"value_{j}")
        )
        by_chance = (by_label * by_value / max(rows.sum(), 1))[cells["conflicting"]].sum()
        is_tied = rows[cells["conflicting"]].sum() < _RARER_THAN_CHANCE * by_chance
        return cells["conflicting"].astype(int) * is_tied
