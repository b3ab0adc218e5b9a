"""What the evidence supports: groups that do worse, groups that fell, and what could be hidden."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from gmbm_utils.core.dataset import UNKNOWN, refine_groups
from gmbm_utils.tools.audit import evidence
from gmbm_utils.tools.audit.groupings import Group, Grouping, Groupings, Kind

MOST_FINDINGS = 300
_SCREEN = 0.6  # of the evidence needed. No exact test finds anything below this rough z-score
_MANY_CLASSES = 4
_MOST_OF_IT = 0.8
_FEW_PEERS = 150  # rows


@dataclass(frozen=True)
class Finding:
    """A group whose accuracy lies further below its `yardstick` than chance explains.

    That is the accuracy of the other rows of its classes or, for a fall, its own under the old
    model. Conflicting cells that were tested together name the low ones as their `members`.
    """

    group: Group
    evidence: float
    n: int
    accuracy: float
    yardstick: float
    members: tuple["Finding", ...] = ()
    is_new: bool = True  # whether it tells of errors that no stronger finding holds


class _Errors:
    """One grouping's errors, counted by group and class."""

    def __init__(self, groups: Groupings, grouping: Grouping, wrong: np.ndarray) -> None:
        self.grouping = grouping
        self.classes = groups.labels * (grouping.kind is not Kind.CLASS)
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

    def rough_evidence(self) -> np.ndarray:
        mean, variance = map(self.by_group, evidence.moments(*self.counts))
        return (self.by_group(self.wrong) - mean) / np.sqrt(variance.clip(min=1e-9))

    def finding(self, number: int) -> Finding:
        own = self.owner == number
        wrong = self.wrong[own]
        n, all_wrong, all_n = (x[own] for x in self.counts)
        others = all_n > n
        rates = (all_wrong - wrong)[others] / (all_n - n)[others]
        yardstick = 100 * (1 - np.average(rates, weights=n[others])) if others.any() else math.nan
        found = evidence.of_errors(wrong.sum(), n, all_wrong, all_n)
        is_thin = (all_n - n).sum() < _FEW_PEERS
        if is_thin and found > evidence.needed(0.05) and self._other_classes_agree(self.label[own]):
            everything = (np.array([x.sum()]) for x in (self.class_wrong, self.class_n))
            found = evidence.of_errors(wrong.sum(), n, *everything)
        accuracy = 100 * (1 - wrong.sum() / n.sum())
        return Finding(Group(self.grouping, number), found, int(n.sum()), accuracy, yardstick)

    def _other_classes_agree(self, labels: np.ndarray) -> bool:
        """Among many classes, a cell's own has few other rows. Alike classes can lend theirs."""
        others = np.setdiff1d(self.label, labels)
        if self.grouping.kind is not Kind.CELL or len(others) + 1 < _MANY_CLASSES:
            return False
        n, wrong = self.class_n[others], self.class_wrong[others]
        rate = wrong.sum() / n.sum()
        scatter = (np.square(wrong - n * rate) / n).sum() / max(rate * (1 - rate), 1e-9)
        return bool(chdtrc(len(n) - 1, scatter) > 0.005)


def differences(
    groups: Groupings, correct: np.ndarray, subjects: np.ndarray | None
) -> tuple[list[Finding], int]:
    """The groups that do worse than chance explains, and how many tests that allows for."""
    wrong = groups.sum(~correct)
    tables = {id(grouping): _Errors(groups, grouping, wrong) for grouping in groups.every}
    least = [table.by_group(evidence.least_log_p(*table.counts)) for table in tables.values()]
    tests = evidence.decisive_tests(np.concatenate([[], *least]), evidence.DIFFERENCES)
    needed = evidence.needed(evidence.DIFFERENCES, tests)

    def judged(group: Group, is_tested: bool) -> Finding:
        table = tables[id(group.grouping)]
        found = table.finding(group.number)
        if subjects is None or not is_tested or found.evidence < needed:
            return found
        peers = np.isin(table.classes, table.classes[group.patterns]) & (
            group.grouping.ids != UNKNOWN
        )
        rows = peers[groups.pattern_of]
        inside, classes = groups.rows(group)[rows], table.classes[groups.pattern_of[rows]]
        by_subject = evidence.of_errors_by_subject(
            ~correct[rows], inside, classes, subjects[rows], needed
        )
        return replace(found, evidence=min(found.evidence, by_subject))

    rough = [table.rough_evidence() for table in tables.values()]
    rates = np.bincount(groups.labels, wrong) / np.bincount(groups.labels, groups.sizes).clip(min=1)
    excess = wrong - groups.sizes * rates[groups.labels]
    return _strongest(groups, rough, judged, needed, excess), tests


def falls(
    groups: Groupings,
    before: np.ndarray,
    after: np.ndarray,
    subjects: np.ndarray | None,
    comparisons: int = 1,
) -> tuple[list[Finding], int]:
    """The groups that fell by more than chance explains, and how many tests that allows for."""
    lost, gained, right = map(groups.sum, (before & ~after, after & ~before, after))

    def by_group(grouping: Grouping, values: np.ndarray) -> np.ndarray:
        return np.bincount(grouping.ids + 1, values, grouping.count + 1)[1:][grouping.tested]

    changed = [by_group(grouping, lost + gained) for grouping in groups.every]
    alarms = evidence.FALLS / comparisons
    tests = evidence.decisive_tests(-math.log(2) * np.concatenate([[], *changed]), alarms)
    needed = evidence.needed(alarms, tests)

    def judged(group: Group, is_tested: bool) -> Finding:
        n, down, up, now = (
            int(x[group.patterns].sum()) for x in (groups.sizes, lost, gained, right)
        )
        changes = np.repeat([-1, 1], [down, up])
        if subjects is not None and is_tested:
            rows = groups.rows(group)
            changes = np.bincount(subjects[rows], after[rows].astype(int) - before[rows])
        found = evidence.of_losses(changes)
        return Finding(group, found, n, 100 * now / n, 100 * (now + down - up) / n)

    rough = [
        by_group(grouping, lost - gained) / np.sqrt(total.clip(min=1))
        for grouping, total in zip(groups.every, changed, strict=True)
    ]
    return _strongest(groups, rough, judged, needed, lost - gained), tests * comparisons


def _strongest(
    groups: Groupings,
    rough: Sequence[np.ndarray],
    judged: Callable[[Group, bool], Finding],
    needed: float,
    excess: np.ndarray,
) -> list[Finding]:
    """`rough` screens each grouping's groups, and `excess` is each pattern's errors over chance."""
    candidates = [
        (score, Group(grouping, int(number)))
        for grouping, scores in zip(groups.every, rough, strict=True)
        for number, score in zip(grouping.tested, scores, strict=True)
        if score > _SCREEN * needed
    ]
    candidates.sort(key=lambda pair: -pair[0])
    found = [judged(group, True) for _, group in candidates[:MOST_FINDINGS]]
    found = [each for each in found if each.evidence >= needed]
    # Of two groups with the same rows, the one with the fewer conditions goes first.
    found.sort(key=lambda each: (-round(each.evidence, 6), len(each.group.grouping.attributes)))
    kept = []
    for each in found:
        if each.group.grouping.kind is not Kind.CONFLICTS:
            kept.append(each)
        elif not any(_explains(other, each, excess) for other in found):
            kept.append(replace(each, members=_members(groups, each, judged)))
    return _marked(kept, excess)


def _explains(other: Finding, pool: Finding, excess: np.ndarray) -> bool:
    """Whether one group tells of nearly all the errors that conflicting cells have together."""
    if other.group.grouping.kind not in (Kind.CELL, Kind.VALUE):
        return False
    inside = pool.group.patterns
    return bool(excess[inside & other.group.patterns].sum() > _MOST_OF_IT * excess[inside].sum())


def _marked(found: list[Finding], excess: np.ndarray) -> list[Finding]:
    """One bad cell makes every group around it look bad too, which is nothing new."""
    told = np.zeros(len(excess), bool)
    marked = []
    for each in found:
        own = each.group.patterns
        is_new = not (own & told).any() or excess[own & ~told].sum() > max(
            excess[own].sum() / 2, 1e-9
        )
        if is_new and each.group.grouping.kind is not Kind.CLASS:
            told |= own
        marked.append(replace(each, is_new=bool(is_new)))
    return marked


def _members(
    groups: Groupings, pool: Finding, judged: Callable[[Group, bool], Finding]
) -> tuple[Finding, ...]:
    """The low cells of a pool."""
    inside = pool.group.patterns
    attributes = pool.group.grouping.attributes
    (cells,) = (x for x in groups.every if (x.kind, x.attributes) == (Kind.CELL, attributes))
    numbers = np.unique(cells.ids[inside])[:MOST_FINDINGS]
    members = [judged(Group(cells, int(number)), False) for number in numbers]
    middle = (pool.accuracy + pool.yardstick) / 2
    low = [each for each in members if each.accuracy <= middle]
    return tuple(sorted(low, key=lambda each: -each.evidence))
