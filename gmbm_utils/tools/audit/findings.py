"""What the evidence supports: groups that do worse, groups that fell, and what could be hidden."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.metrics import UNKNOWN, group_ids, refine_groups
from gmbm_utils.tools.audit import significance, uncertainty
from gmbm_utils.tools.audit.figures import rounded_up
from gmbm_utils.tools.audit.groupings import Group, Grouping, Groupings, Kind

MOST_FINDINGS = 300  # of classes, and as many of other groups
_SCREEN = 0.6  # of the critical value. No exact test finds anything below this rough z-score
_SUSPECT = 2.5  # a rough z-score, from which a class's cells are looked at harder
_LEAST_REST = 0.1  # of a group's rows, for them to show that the fault is not the whole group's


@dataclass(frozen=True)
class Shortfall:
    """A group whose accuracy lies further below its `reference` than chance explains.

    That is the accuracy of the other rows of its classes or, for a fall, its own under the old
    model. Conflicting cells that were tested together name the low ones as their `members`.
    """

    group: Group
    z_score: float
    n: int
    accuracy: float
    reference: float
    members: tuple["Shortfall", ...] = ()
    is_new: bool = True  # whether it tells of errors that no stronger finding holds

    @property
    def gap(self) -> float:
        return abs(self.reference - self.accuracy)

    @property
    def lower_bound(self) -> float:
        """An approximate lower 95% confidence bound of the gap."""
        return self.gap * (1 - significance.critical_value(0.025) / self.z_score)


_Judge = Callable[[Group, bool], Shortfall]  # of a group, and of whether it is tested on its own


class _Errors:
    """One grouping's errors, counted by group and class."""

    def __init__(self, groups: Groupings, grouping: Grouping, wrong: np.ndarray) -> None:
        self.grouping = grouping
        is_class = grouping.kind is Kind.CLASS
        self.classes = groups.families[groups.labels] if is_class else groups.labels
        known = grouping.ids != UNKNOWN
        ids, classes = grouping.ids[known], self.classes[known]
        pairs = refine_groups(ids, classes)
        first = np.unique(pairs, return_index=True)[1]
        self.owner, self.label = ids[first], classes[first]
        self.n, self.wrong = (np.bincount(pairs, x[known]) for x in (groups.sizes, wrong))
        self.class_n, self.class_wrong = (np.bincount(self.label, x) for x in (self.n, self.wrong))
        self.counts = self.n, self.class_wrong[self.label], self.class_n[self.label]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, values, self.grouping.count)[self.grouping.tested]

    def rough_z_scores(self) -> np.ndarray:
        mean, variance = map(self.by_group, significance.hypergeometric_moments(*self.counts))
        return (self.by_group(self.wrong) - mean) / np.sqrt(variance.clip(min=1e-9))

    def finding(self, number: int) -> Shortfall:
        own = self.owner == number
        wrong = self.wrong[own]
        n, all_wrong, all_n = (x[own] for x in self.counts)
        others = all_n > n
        rates = (all_wrong - wrong)[others] / (all_n - n)[others]
        reference = 100 * (1 - np.average(rates, weights=n[others])) if others.any() else math.nan
        found = significance.stratified_fisher_z(wrong.sum(), n, all_wrong, all_n)
        accuracy = 100 * (1 - wrong.sum() / n.sum())
        return Shortfall(Group(self.grouping, number), found, int(n.sum()), accuracy, reference)


def differences(
    groups: Groupings, correct: np.ndarray, subjects: np.ndarray | None
) -> list[Shortfall]:
    """The groups that do worse than chance explains. Classes come last."""
    wrong = groups.sum(~correct)
    tables = {id(grouping): _Errors(groups, grouping, wrong) for grouping in groups.every}
    least = [
        table.by_group(significance.smallest_log_p(*table.counts)) for table in tables.values()
    ]
    tests = significance.tarone_count(np.concatenate([[], *least]), significance.DIFFERENCES)
    critical = significance.critical_value(significance.DIFFERENCES, tests)

    # A cell's test takes its class's errors as given, so those may say where to look harder.
    *_, by_class = tables.values()
    is_suspect = (by_class.rough_z_scores() > _SUSPECT)[by_class.grouping.ids]
    suspects = sum(len(np.unique(x.ids[is_suspect])) for x in groups.every if x.kind is Kind.CELL)
    credit = max(critical - significance.critical_value(significance.IN_WEAK_CLASSES, suspects), 0)

    def assess(group: Group, is_tested: bool) -> Shortfall:
        table = tables[id(group.grouping)]
        found = table.finding(group.number)
        if group.grouping.kind is Kind.CELL and is_suspect[group.patterns].all():
            found = replace(found, z_score=found.z_score + credit)
        if is_tested and wrong[group.patterns].sum() < 2:  # no finding rests on one row
            return replace(found, z_score=0.0)
        if subjects is None or not is_tested or found.z_score < critical:
            return found
        peers = np.isin(table.classes, table.classes[group.patterns]) & (
            group.grouping.ids != UNKNOWN
        )
        rows = peers[groups.pattern_of]
        inside, classes = groups.rows(group)[rows], table.classes[groups.pattern_of[rows]]
        by_subject = significance.clustered_fisher_z(
            ~correct[rows], inside, classes, subjects[rows], critical
        )
        return replace(found, z_score=min(found.z_score, by_subject))

    def excess(peers: np.ndarray) -> np.ndarray:
        rates = np.bincount(peers, wrong) / np.bincount(peers, groups.sizes).clip(min=1)
        return wrong - groups.sizes * rates[peers]

    found = _significant(groups, [x.rough_z_scores() for x in tables.values()], assess, critical)
    classes = [x for x in found if x.group.grouping.kind is Kind.CLASS]
    others = [x for x in found if x.group.grouping.kind is not Kind.CLASS]
    cells = [x for x in others if x.group.grouping.kind is Kind.CELL]
    # A class has another reference than the other groups have, so the two are sifted apart.
    return [
        *_sift(groups, others, others, excess(groups.labels), assess, critical),
        *_sift(groups, classes, cells, excess(groups.families[groups.labels]), assess, critical),
    ]


def falls(
    groups: Groupings,
    before: np.ndarray,
    after: np.ndarray,
    subjects: np.ndarray | None,
    alpha: float,
) -> list[Shortfall]:
    """The groups that fell by more than chance explains, at the family-wise level `alpha`."""
    lost, gained, right = map(groups.sum, (before & ~after, after & ~before, after))

    def by_group(grouping: Grouping, values: np.ndarray) -> np.ndarray:
        return np.bincount(grouping.ids + 1, values, grouping.count + 1)[1:][grouping.tested]

    changed = [by_group(grouping, lost + gained) for grouping in groups.every]
    tests = significance.tarone_count(-math.log(2) * np.concatenate([[], *changed]), alpha)
    critical = significance.critical_value(alpha, tests)

    def assess(group: Group, is_tested: bool) -> Shortfall:
        n, down, up, now = (
            int(x[group.patterns].sum()) for x in (groups.sizes, lost, gained, right)
        )
        changes = np.repeat([-1, 1], [down, up])
        if subjects is not None and is_tested:
            rows = groups.rows(group)
            changes = np.bincount(subjects[rows], after[rows].astype(int) - before[rows])
        found = significance.mcnemar_z(changes)
        return Shortfall(group, found, n, 100 * now / n, 100 * (now + down - up) / n)

    rough = [
        by_group(grouping, lost - gained) / np.sqrt(total.clip(min=1))
        for grouping, total in zip(groups.every, changed, strict=True)
    ]
    found = _significant(groups, rough, assess, critical)
    return _sift(groups, found, found, lost - gained, assess, critical)


def _significant(
    groups: Groupings, rough: Sequence[np.ndarray], assess: _Judge, critical: float
) -> list[Shortfall]:
    """Test the groups whose `rough` z-score is high, and keep the significant ones."""
    candidates: dict[bool, list[tuple[float, Group]]] = {False: [], True: []}
    for grouping, scores in zip(groups.every, rough, strict=True):
        passes = scores > _SCREEN * critical
        candidates[grouping.kind is Kind.CLASS] += [
            (score, Group(grouping, int(number)))
            for number, score in zip(grouping.tested[passes], scores[passes], strict=True)
        ]
    best = (sorted(each, key=lambda pair: -pair[0])[:MOST_FINDINGS] for each in candidates.values())
    found = [assess(group, True) for each in best for _, group in each]
    found = [each for each in found if each.z_score >= critical]
    # Of two groups with the same rows, the one with the fewer conditions goes first.
    return sorted(found, key=lambda x: (-round(x.z_score, 6), len(x.group.grouping.attributes)))


def _sift(
    groups: Groupings,
    found: list[Shortfall],
    causes: list[Shortfall],
    excess: np.ndarray,
    assess: _Judge,
    critical: float,
) -> list[Shortfall]:
    """Mark the findings that tell of new errors, and put them first, by their lower bounds.

    `excess` is each pattern's errors over its reference's.

    One bad group makes those around it and those inside it look bad too, which is nothing new.
    """
    gaps: dict[int, np.ndarray] = {}  # by grouping: the gap of the cause that has each pattern
    for each in causes:
        shown = gaps.setdefault(id(each.group.grouping), np.zeros(len(excess)))
        shown[each.group.patterns] = each.gap
    left, kept = excess.astype(float), []
    for each in found:
        own = each.group.patterns
        sizes = groups.sizes[own]
        is_echo = any(_is_echo(sizes, excess[own], x[own] <= each.gap) for x in gaps.values())
        if each.group.grouping.kind is Kind.CONFLICTS:
            if is_echo:
                continue
            each = replace(each, members=_members(groups, each, assess))
        share = left[own].sum() / max(excess[own].sum(), 1e-9)
        is_new = not is_echo and share > 0.5 and (share + 1e-9) * each.z_score >= critical
        if is_new:
            left[own] -= sizes * left[own].sum() / sizes.sum()
        kept.append(replace(each, is_new=bool(is_new)))
    new = sorted((each for each in kept if each.is_new), key=lambda each: -each.lower_bound)
    return new + [each for each in kept if not each.is_new]


def _is_echo(sizes: np.ndarray, excess: np.ndarray, is_rest: np.ndarray) -> bool:
    """Whether the rest of a group is about fine, once its worse parts are set aside."""
    share = sizes[is_rest].sum() / sizes.sum()
    return bool(share >= _LEAST_REST and excess[is_rest].sum() < share * excess.sum() / 3)


def _members(groups: Groupings, pool: Shortfall, assess: _Judge) -> tuple[Shortfall, ...]:
    """The low cells of a pool."""
    inside = pool.group.patterns
    attributes = pool.group.grouping.attributes
    holding = (x for x in groups.every if x.kind is Kind.CELL and {*attributes} <= {*x.attributes})
    cells = next(holding)
    numbers = np.setdiff1d(cells.ids[inside], UNKNOWN)[:MOST_FINDINGS]
    members = [assess(Group(cells, int(number)), False) for number in numbers]
    middle = (pool.accuracy + pool.reference) / 2
    low = [each for each in members if each.accuracy <= middle]
    return tuple(sorted(low, key=lambda each: -each.z_score))


SETTLES = 10  # points; a gap that is surely smaller leaves no doubt
_UNSETTLED = 0.1  # the share of audits that the rows asked for may leave in doubt


@dataclass(frozen=True)
class Doubt:
    """`cell` could lie `gap` points below its reference, and no other cell further.

    With `rows_each` in every group, a gap of `SETTLES` points would be found or ruled out.
    """

    cell: dict[Any, Any]
    gap: float
    rows_each: int

    def facts(self) -> dict[str, Any]:
        more = rounded_up(max(self.rows_each - self.cell["n"], 1))
        asked = {"settles": SETTLES, "more_rows": more, "rows_each": self.rows_each}
        return {"gap": self.gap} | (asked if self.gap > SETTLES else dict.fromkeys(asked))


def hidden_gap(cells: pd.DataFrame) -> Doubt | None:
    """Bound the gap between any cell and the rest of its class, by Newcombe's interval."""
    classes = group_ids(cells[["view", "label"]].to_numpy(int))
    own = [cells[name].to_numpy() for name in ("n", "correct", "effective")]
    totals = np.stack([np.bincount(classes, column)[classes] for column in own])
    has_rest = totals[0] > own[0]
    if not has_rest.any():
        return None
    n, correct, _ = totals[:, has_rest]
    # Few rows may understate the errors, and so the rows that are needed.
    errors = ((n - correct + 1) / (n + 2) + SETTLES / 200).clip(0, 0.5)
    peers = np.bincount(classes)[classes][has_rest]
    variance = (errors * (1 - errors) * peers / (peers - 1)).max()
    cells, (rest, right, effective) = cells[has_rest], (totals - own)[:, has_rest]
    share, accuracy = right / rest, cells["accuracy"].to_numpy()
    above = uncertainty.bounds(share, effective)[1] - 100 * share
    gaps = 100 * share - accuracy + np.hypot(above, accuracy - cells["low"].to_numpy())
    cell = {name: cells[name].iat[gaps.argmax()].item() for name in cells}
    return Doubt(cell, gaps.max(), rows_to_settle(variance, SETTLES, cells))


def hidden_fall(cells: pd.DataFrame, changed: float) -> Doubt:
    """Bound the fall of any cell, by its paired interval.

    `changed` is the share of all rows on which the two models differ in being right.
    """
    cell = cells.nsmallest(1, "low").to_dict("records")[0]
    rows = rows_to_settle(changed + SETTLES / 100, SETTLES, cells)
    return Doubt(cell, max(0.0, -cell["low"]), rows)


def rows_to_settle(variance: float, points: float, cells: pd.DataFrame) -> int:
    """Estimate the rows that each cell needs for all intervals to end within `points`."""
    deviations = significance.critical_value(0.025) + significance.critical_value(
        _UNSETTLED, len(cells)
    )
    repeats = cells["n"].sum() / cells["effective"].sum()  # a subject's rows tell less each
    rows = variance * (100 * deviations / points) ** 2 * repeats
    return rounded_up(max(rows, 2 * cells["n"].min()))
