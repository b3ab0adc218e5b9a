"""95% intervals for shares, changes and AUROC, in many groups at once. Values are in percent.

Rows of one subject are not independent. Every variance here sums each subject's influence first,
and docs/metrics.md gives the formulas.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import betaincinv, expit, logit, ndtri, stdtrit

from gmbm_utils.metrics import TINY_GROUP, refine_groups, wilson

FEWEST_SUBJECTS = 5
MANY_UNITS = 30  # from which on a variance may be estimated from the rows themselves
_FEWEST_SWAPS = 2
_Z = float(ndtri(0.975))
_COLUMNS = pd.Index(["value", "low", "high"])
_WIDEST_MISS = 0.035  # on each side, so that Wilson's interval never covers under 93%


@dataclass(frozen=True)
class Groups:
    """Rows numbered by group and, where subjects repeat, by subject."""

    ids: np.ndarray
    count: int
    subjects: np.ndarray | None = None

    @classmethod
    def one(cls, rows: int, subjects: np.ndarray | None) -> "Groups":
        return cls(np.zeros(rows, np.int64), 1, subjects)

    def take(self, rows: np.ndarray) -> "Groups":
        if rows.dtype == bool and rows.all():
            return self
        return Groups(
            self.ids[rows], self.count, None if self.subjects is None else self.subjects[rows]
        )

    def sum(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return np.array([values.sum()], float)
        return np.bincount(self.ids, values, self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return _ratio(self.sum(values), self.sizes)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.ids, minlength=self.count)

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's (group, subject) pair, and each pair's group."""
        assert self.subjects is not None
        pairs = refine_groups(self.ids, self.subjects)
        owners = np.zeros(pairs.max(initial=-1) + 1, np.int64)
        owners[pairs] = self.ids
        return pairs, owners

    @cached_property
    def units(self) -> np.ndarray:
        """The independent units of each group: its subjects, or else its rows."""
        return (
            self.sizes
            if self.subjects is None
            else np.bincount(self._units[1], minlength=self.count)
        )

    def squares(self, influence: np.ndarray) -> np.ndarray:
        """Sum the squared influences in each group, after adding up those of one subject."""
        if self.subjects is None:
            return self.sum(influence**2)
        pairs, owners = self._units
        return np.bincount(owners, np.bincount(pairs, influence) ** 2, self.count)

    def variance(self, influence: np.ndarray) -> np.ndarray:
        """Compute the cluster-robust variance from the rows' `influence`, widened for few units."""
        freedom = np.maximum(self.units - 1, 1)
        widening = 1 if self.subjects is None else (stdtrit(freedom, 0.975) / _Z) ** 2
        return self.squares(influence) * self.units / freedom * widening

    def effective_sizes(self, values: np.ndarray) -> np.ndarray:
        """How many independent rows would tell as much about the mean of `values`."""
        if self.subjects is None:
            return self.sizes.astype(float)
        residuals = values - self.mean(values)[self.ids]
        scatter = self.sum(residuals**2)
        # Few subjects, or rows that all agree, do not show how alike a subject's rows are. Then
        # each subject counts as one row.
        fewest = _ratio(self.sizes**2, self.squares(np.ones(len(values))))
        variance = np.maximum(self.variance(residuals), scatter)
        has_evidence = (scatter > 1e-9) & (self.units >= MANY_UNITS)
        return np.where(has_evidence, self.sizes * _ratio(scatter, variance), fewest)

    def are_too_small(self) -> np.ndarray:
        return (self.sizes < TINY_GROUP) | (self.units < FEWEST_SUBJECTS)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)


def _frame(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.column_stack([value, low, high]), columns=_COLUMNS)


def _exact(mean: np.ndarray, sizes: np.ndarray, miss: float) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's bounds, each of which is wrong at most a share `miss` of the time."""
    hits, misses = mean * sizes, (1 - mean) * sizes
    low = np.where(hits <= 0, 0, betaincinv(hits, misses + 1, miss))
    high = np.where(misses <= 0, 1, betaincinv(hits + 1, misses, 1 - miss))
    return 100 * low, 100 * high


def bounds(mean: np.ndarray, sizes: np.ndarray, among: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """A share's interval. That of one picked from `among` groups holds for them all at once."""
    mean, sizes = np.asarray(mean, float), np.asarray(sizes, float)
    if among > 1:
        return _exact(mean, sizes, 0.025 / among)
    low, high = wilson(mean * sizes, sizes)
    exact = _exact(mean, sizes, _WIDEST_MISS)
    is_one = sizes == 1
    return np.where(is_one, low, np.minimum(low, exact[0])), np.where(
        is_one, high, np.maximum(high, exact[1])
    )


def share(hits: np.ndarray, groups: Groups, among: int = 1) -> pd.DataFrame:
    """Compute each group's share, with an interval at its effective sample size."""
    mean = groups.mean(hits)
    sizes = groups.effective_sizes(hits)
    sizes[groups.sizes == 0] = np.nan
    return _frame(100 * mean, *bounds(mean, sizes, among))


def share_of_counts(hits: np.ndarray, rows: np.ndarray) -> pd.DataFrame:
    """Compute shares and their intervals from counts of independent rows."""
    mean = _ratio(hits, rows)
    return _frame(100 * mean, *bounds(mean, np.where(rows > 0, rows, np.nan)))


def paired_change(
    before: np.ndarray, after: np.ndarray, groups: Groups, among: int = 1
) -> pd.DataFrame:
    """The change in a share on the same rows, with Bonett and Price's interval."""
    change = after.astype(np.int8) - before
    sizes = groups.effective_sizes(change)
    gained, lost = ((groups.mean(change == sign) * sizes + 1) / (sizes + 2) for sign in (1, -1))
    centre = gained - lost
    # With few rows the normal curve is too narrow, so Student's takes its place.
    half = stdtrit(sizes + 1, 1 - 0.025 / among) * np.sqrt(
        (gained + lost - centre**2) / (sizes + 2)
    )
    mean = groups.mean(change)
    low, high = np.minimum(centre - half, mean), np.maximum(centre + half, mean)
    return _frame(100 * mean, 100 * low.clip(min=-1), 100 * high.clip(max=1))


def mean_of_groups(values: np.ndarray, groups: Groups, among: int = 1) -> tuple[float, float]:
    """The mean of the groups' means, and the half width of its interval, across subjects."""
    present = groups.sizes > 0
    shares = present / present.sum()
    means = groups.mean(values)
    factors = shares / np.sqrt(np.maximum(groups.sizes * (groups.sizes - 1.0), 1))
    influence = (values - means[groups.ids]) * factors[groups.ids]
    variance = Groups.one(len(values), groups.subjects).variance(influence)[0]
    # A small group whose rows all agree is not known exactly, so each gets one row of doubt.
    variance += np.square(shares / (groups.units + 1.0)).sum()
    half = ndtri(1 - 0.025 / among) * np.sqrt(variance)
    return 100 * float(shares[present] @ means[present]), 100 * float(half)


def auroc_influence(
    positive: np.ndarray, ranks: np.ndarray, groups: Groups
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's AUROC as a fraction, and each row's influence on it (DeLong's placements)."""
    ties = refine_groups(groups.ids, ranks)
    positives = groups.sum(positive)
    negatives = groups.sizes - positives

    def share_below(kind: np.ndarray, totals: np.ndarray) -> np.ndarray:
        tied = np.bincount(ties, kind)
        below = (tied.cumsum() - tied / 2)[ties] - (totals.cumsum() - totals)[groups.ids]
        return _ratio(below, totals[groups.ids])

    placements = np.where(
        positive, share_below(~positive, negatives), 1 - share_below(positive, positives)
    )
    areas = _ratio(groups.sum(np.where(positive, placements, 0)), positives)
    peers = np.where(positive, positives[groups.ids], negatives[groups.ids])
    return areas, (placements - areas[groups.ids]) / peers


def _rarer_units(positive: np.ndarray, groups: Groups) -> np.ndarray:
    if groups.subjects is None:
        return np.minimum(count := groups.sum(positive).astype(int), groups.sizes - count)
    return np.minimum(groups.take(positive).units, groups.take(~positive).units)


def auroc(positive: np.ndarray, ranks: np.ndarray, groups: Groups) -> pd.DataFrame:
    """Compute each group's AUROC, with DeLong's interval on the logit scale.

    Undefined in a group with one class. With one unit of a class, it has no interval.
    """
    areas, influence = auroc_influence(positive, ranks, groups)
    half = _Z * _ratio(np.sqrt(groups.variance(influence)), areas * (1 - areas))
    low, high = 100 * expit(logit(areas) - half), 100 * expit(logit(areas) + half)
    # DeLong's variance rests on the few rows that are out of order. Without enough of them, use
    # that AUROC varies no more than a share of as many units as its rarer class has.
    units = _rarer_units(positive, groups)
    is_rough = (units < MANY_UNITS) | (units * np.minimum(areas, 1 - areas) < _FEWEST_SWAPS)
    widest = bounds(areas, np.where(units > 1, units, np.nan))
    return _frame(
        100 * areas, np.where(is_rough, widest[0], low), np.where(is_rough, widest[1], high)
    )


def auroc_change(
    positive: np.ndarray, before: np.ndarray, after: np.ndarray, groups: Groups, among: int = 1
) -> pd.DataFrame:
    """Compute each group's change in AUROC, with DeLong's paired interval.

    With few units of a class, it has no interval.
    """
    (old, old_influence), (new, new_influence) = (
        auroc_influence(positive, ranks, groups) for ranks in (before, after)
    )
    units = _rarer_units(positive, groups)
    # One unit of doubt, since a rare large change may be absent from the rows.
    variance = groups.variance(new_influence - old_influence) + (2 * units + 2.0) ** -2
    half = ndtri(1 - 0.025 / among) * np.sqrt(variance)
    half[units < MANY_UNITS] = np.nan
    return 100 * _frame(new - old, new - old - half, new - old + half)
