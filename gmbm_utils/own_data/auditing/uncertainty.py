"""95% intervals for shares, changes and AUROC, in many groups at once. Values are in percent.

Rows of one subject are not independent. Every variance here sums each subject's influence first,
and docs/metrics.md gives the formulas.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri, stdtrit

from gmbm_utils.core.dataset import refine_groups
from gmbm_utils.metrics import TINY_GROUP, wilson

FEWEST_SUBJECTS = 5
_Z = float(ndtri(0.975))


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
        return Groups(
            self.ids[rows], self.count, None if self.subjects is None else self.subjects[rows]
        )

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.ids, values, self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return _ratio(self.sum(values), self.sizes)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.ids, minlength=self.count)

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's (group, subject) pair, and each pair's group."""
        if self.subjects is None:
            return np.arange(len(self.ids)), self.ids
        pairs = refine_groups(self.ids, self.subjects)
        owners = np.zeros(pairs.max(initial=-1) + 1, np.int64)
        owners[pairs] = self.ids
        return pairs, owners

    @cached_property
    def units(self) -> np.ndarray:
        """The independent units of each group: its subjects, or else its rows."""
        return np.bincount(self._units[1], minlength=self.count)

    def squares(self, influence: np.ndarray) -> np.ndarray:
        pairs, owners = self._units
        return np.bincount(owners, np.bincount(pairs, influence) ** 2, self.count)

    def variance(self, influence: np.ndarray) -> np.ndarray:
        """Of an estimate whose error is the sum of its rows' `influence`, widened for few units."""
        freedom = np.maximum(self.units - 1, 1)
        widening = 1 if self.subjects is None else (stdtrit(freedom, 0.975) / _Z) ** 2
        return self.squares(influence) * self.units / freedom * widening

    def effective_sizes(self, values: np.ndarray) -> np.ndarray:
        """How many independent rows would tell as much about the mean of `values`."""
        if self.subjects is None:
            return self.sizes.astype(float)
        residuals = values - self.mean(values)[self.ids]
        scatter = self.sum(residuals**2)
        # Where all rows agree, nothing shows how alike a subject's are, so take them for one.
        fewest = _ratio(self.sizes**2, self.squares(np.ones(len(values))))
        variance = np.maximum(self.variance(residuals), scatter)
        has_evidence = (scatter > 1e-9) & (self.units > 1)
        return np.where(has_evidence, self.sizes * _ratio(scatter, variance), fewest)

    def are_too_small(self) -> np.ndarray:
        return (self.sizes < TINY_GROUP) | (self.units < FEWEST_SUBJECTS)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)


def _frame(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"value": value, "low": low, "high": high})


def share(hits: np.ndarray, groups: Groups) -> pd.DataFrame:
    """Wilson's interval, at the effective size. An empty group's share is undefined."""
    mean = groups.mean(hits)
    sizes = groups.effective_sizes(hits)
    sizes[groups.sizes == 0] = np.nan
    return _frame(100 * mean, *wilson(mean * sizes, sizes))


def paired_change(before: np.ndarray, after: np.ndarray, groups: Groups) -> pd.DataFrame:
    """The change in a share on the same rows, with Bonett and Price's interval."""
    change = after.astype(np.int8) - before
    sizes = groups.effective_sizes(change)
    gained, lost = ((groups.mean(change == sign) * sizes + 1) / (sizes + 2) for sign in (1, -1))
    centre = gained - lost
    half = _Z * np.sqrt((gained + lost - centre**2) / (sizes + 2))
    mean = groups.mean(change)
    low, high = np.minimum(centre - half, mean), np.maximum(centre + half, mean)
    return _frame(100 * mean, 100 * low.clip(min=-1), 100 * high.clip(max=1))


def mean_of_groups(values: np.ndarray, groups: Groups) -> tuple[float, float]:
    """The mean of the groups' means, and the half width of its interval, across subjects."""
    means = groups.mean(values)
    sizes = groups.sizes[groups.ids]
    present = np.count_nonzero(groups.sizes)
    influence = (values - means[groups.ids]) / np.sqrt(sizes * np.maximum(sizes - 1, 1)) / present
    variance = Groups.one(len(values), groups.subjects).variance(influence)[0]
    # A small group whose rows all agree is not known exactly, so each gets one row of doubt.
    variance += np.sum((groups.units[groups.sizes > 0] + 1.0) ** -2) / present**2
    return 100 * float(np.nanmean(means)), 100 * _Z * float(np.sqrt(variance))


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


def auroc(positive: np.ndarray, ranks: np.ndarray, groups: Groups) -> pd.DataFrame:
    """Undefined in a group with one class. At 0 or 100 it has no interval."""
    areas, influence = auroc_influence(positive, ranks, groups)
    half = _Z * _ratio(np.sqrt(groups.variance(influence)), areas * (1 - areas))
    return _frame(100 * areas, 100 * expit(logit(areas) - half), 100 * expit(logit(areas) + half))


def auroc_change(
    positive: np.ndarray, before: np.ndarray, after: np.ndarray, groups: Groups
) -> pd.DataFrame:
    (old, old_influence), (new, new_influence) = (
        auroc_influence(positive, ranks, groups) for ranks in (before, after)
    )
    half = _Z * np.sqrt(groups.variance(new_influence - old_influence))
    return 100 * _frame(new - old, new - old - half, new - old + half)
