"""The audit's significance tests. Each gives its one-sided p-value as a z-score."""

import math
from functools import reduce

import numpy as np
from scipy.special import gammaln, ndtri

from gmbm_utils.metrics import refine_groups
from gmbm_utils.tools.audit.uncertainty import MANY_UNITS

# Each family's alpha. Together they leave room below 5% for the tests that are not exact.
DIFFERENCES = 0.02
IN_WEAK_CLASSES = 0.015
FALLS = 0.01  # and as many gains
OVERALL_CHANGE = 0.017  # both ways
OTHER_SIDE = 0.1  # a fall beside a gain, or a gain beside a fall. Groups overlap, so it is less
_NORMAL_FROM = 400  # the variance at which the exact tails are no longer worth their time


def critical_value(alpha: float, tests: int = 1) -> float:
    """Compute the one-sided critical z-score at level `alpha`, with Bonferroni's correction."""
    return float(-ndtri(alpha / max(tests, 1)))


def hypergeometric_moments(
    n: np.ndarray, all_wrong: np.ndarray, all_n: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and variance of the errors among n rows drawn from `all_n`."""
    rate = all_wrong / np.maximum(all_n, 1)
    return n * rate, n * rate * (1 - rate) * (all_n - n) / np.maximum(all_n - 1, 1)


def smallest_log_p(n: np.ndarray, all_wrong: np.ndarray, all_n: np.ndarray) -> np.ndarray:
    """Compute the smallest log p-value that Fisher's exact test can give a group of n rows."""

    def log_choices(total: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)

    most = np.minimum(n, all_wrong)
    ways = log_choices(all_wrong, most) + log_choices(all_n - all_wrong, n - most)
    return ways - log_choices(all_n, n)


def tarone_count(least_log_ps: np.ndarray, alpha: float) -> int:
    """Tarone's count, which leaves out groups too small ever to raise an alarm."""
    counts = np.arange(1, len(least_log_ps) + 2)
    able = np.searchsorted(np.sort(least_log_ps), np.log(alpha / counts) + 1e-9, "right")
    return int(counts[able <= counts][0])


def stratified_fisher_z(
    wrong: float, n: np.ndarray, all_wrong: np.ndarray, all_n: np.ndarray
) -> float:
    """Test whether rows have too many errors, by Fisher's exact test stratified by class.

    The arrays have one count for each class, and those of `all_n` include the rows themselves.
    """
    mean, variance = (x.sum() for x in hypergeometric_moments(n, all_wrong, all_n))
    if variance <= 0:
        return 0.0
    normal = (wrong - mean - 0.5) / math.sqrt(variance)
    if variance > _NORMAL_FROM:
        return normal
    from scipy.stats import hypergeom  # a second to import, which a large table is spared

    terms = [
        np.exp(hypergeom.logpmf(np.arange(min(size, errors) + 1), total, errors, size))
        for size, errors, total in zip(n, all_wrong, all_n, strict=True)
        if size
    ]
    return _z_of_sum(terms, wrong, normal)


def mcnemar_z(changes: np.ndarray) -> float:
    """Test whether units lost more rows than they gained, by the exact sign-flip test.

    Where each unit is one row, it is McNemar's test.
    """
    sizes, counts = np.unique(np.abs(changes[changes != 0]).astype(int), return_counts=True)
    if not len(sizes):
        return 0.0
    spread = math.sqrt(counts @ sizes**2.0)
    normal = (-changes.sum() - 1) / spread
    if counts.sum() > 4 * _NORMAL_FROM or counts @ sizes > 100 * _NORMAL_FROM:
        return float(normal)
    from scipy.stats import binom

    terms = []
    for size, count in zip(sizes, counts, strict=True):
        terms.append(np.zeros(size * count + 1))
        terms[-1][::size] = binom.pmf(np.arange(count + 1), count, 0.5)
    return _z_of_sum(terms, -changes[changes < 0].sum(), normal)


def _z_of_sum(terms: list[np.ndarray], seen: float, normal: float) -> float:
    """Compute the z-score of a sum of independent counts reaching `seen`, by convolution."""
    seen -= sum(int(np.argmax(chances > 0)) for chances in terms)
    total = reduce(np.convolve, map(np.trim_zeros, terms))
    tail = min(total[max(0, math.ceil(seen - 1e-9)) :].sum(), 1 - 1e-12)
    return float(-ndtri(tail)) if tail > 1e-300 else max(float(normal), 38.0)


def clustered_fisher_z(
    wrong: np.ndarray,
    inside: np.ndarray,
    classes: np.ndarray,
    subjects: np.ndarray,
    critical: float,
) -> float:
    """Correct `stratified_fisher_z` of the rows `inside` by their subjects' design effect."""
    from scipy.stats import mannwhitneyu

    all_n, all_wrong = np.bincount(classes), np.bincount(classes, wrong)
    residuals = wrong - (all_wrong / all_n.clip(min=1))[classes]
    units = refine_groups(inside.astype(np.int64), subjects)
    sizes = np.bincount(units)
    sums, squares = np.bincount(units, residuals), np.bincount(units, residuals**2)
    is_inside = np.bincount(units, inside) > 0
    # The intraclass correlation of the residuals within a subject.
    icc = np.clip((sums**2 - squares).sum() / max((sizes - 1) @ squares, 1e-9), 0, 1)

    def inflation(side: np.ndarray) -> float:
        """The design effect: the greater of what all subjects show, and what this side's do."""
        n = sizes[side].sum()
        mean = sums[side].sum() / n
        own = np.square(sums[side] - sizes[side] * mean).sum()
        own /= max(squares[side].sum() - n * mean**2, 1e-9)
        return max(1 + icc * (sizes[side] @ sizes[side] / n - 1), own)

    effect = inflation(is_inside) * (~inside).mean() + inflation(~is_inside) * inside.mean()
    n = np.bincount(classes[inside], minlength=len(all_n))
    # Half an independent error less, as the counts now move in larger steps.
    found = (
        stratified_fisher_z(wrong[inside].sum() - (effect - 1) / 2, n, all_wrong, all_n)
        / effect**0.5
    )
    if min(is_inside.sum(), (~is_inside).sum()) >= MANY_UNITS:
        return found
    # A few hard subjects can make any small group look bad, so Mann and Whitney's test must agree.
    means = (sums / sizes).round(9)
    ranks = mannwhitneyu(
        means[is_inside], means[~is_inside], alternative="greater", method="asymptotic"
    )
    by_ranks = float(-ndtri(max(ranks.pvalue, 1e-300)))
    return found if by_ranks >= critical else min(found, by_ranks)
