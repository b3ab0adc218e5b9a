"""The rule that turns measurements into a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from scipy.special import stdtrit

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "unresolved", "not run"
UNJUDGED = "unjudged"
FEWEST_SEEDS = 3
RULE = """\
- A comparison takes the difference on each seed that both sides ran, and gives their mean with its
  95% t-interval, written `gain [low, high]`. Fewer than three such seeds give no verdict.
- It **holds** if the interval lies above 0, and the gain reaches the claimed size where there is
  one. It **does not hold** if the interval lies below that size, or below 0. Otherwise it is
  **unresolved**, which does not mean that there is no difference.
- A claim of several comparisons holds if all hold, and fails if one fails. If none fails and one is
  missing, it is **not run**. The intervals are not widened for the number of comparisons.
- A run whose training loss ends near that of guessing has **failed**, and has no score. A
  comparison that needs it is **unjudged**. So is the fine-tuned trial, unless its control passes.
- On fine-tuned CelebA the seeds are three folds, and the interval is over their pooled test images.
  It leaves out the luck of training, so a verdict also needs all three folds to agree.
- A sample cannot settle a claim about a whole dataset. On a frozen trunk such a claim is always
  **unresolved**, and the fine-tuned trial's verdicts are about our sample alone.
- The seeds vary the weights, the batches and the colouring, but the test digits stay the same.
  Comparisons at q = 0.99 that were close on three seeds have five.
- Another CPU rounds differently, which acts like another seed. A verdict whose interval ends near
  its threshold may change there."""


@dataclass(frozen=True)
class Finding:
    verdict: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.verdict.capitalize()}. {self.evidence}"


@dataclass(frozen=True)
class Difference:
    """The mean difference between matched seeds, and its 95% interval."""

    gain: float
    low: float
    high: float
    seeds: int

    @property
    def is_resolved(self) -> bool:
        return self.low > 0 or self.high < 0

    def verdict(self, by: float = 0) -> str:
        if self.high < by:
            return FAILS
        return HOLDS if self.low > 0 and self.gain >= by else INCONCLUSIVE

    def show(self, digits: int = 1) -> str:
        return f"{self.gain:+.{digits}f} [{self.low:+.{digits}f}, {self.high:+.{digits}f}]"


MISSING = Finding(NOT_RUN, "not run")


def fact(holds: bool, evidence: str) -> Finding:
    """Judge a claim that is calculated, and so has no seeds."""
    return Finding(HOLDS if holds else FAILS, evidence)


def has_failed(*scores: pd.Series) -> bool:
    return any(each.hasnans for each in scores)


def difference(larger: pd.Series, smaller: pd.Series | float) -> Difference | None:
    """Compute the mean paired difference, with Student's 95% interval.

    None with too few matched seeds, or a failed one. Both series are indexed by seed.
    """
    gaps = (larger - smaller).dropna()
    if len(gaps) < FEWEST_SEEDS or has_failed(larger, pd.Series(smaller)):
        return None
    gain, half = gaps.mean(), stdtrit(len(gaps) - 1, 0.975) * gaps.sem()
    return Difference(gain, gain - half, gain + half, len(gaps))


def exceeds(
    name: str, larger: pd.Series, smaller: pd.Series, by: float = 0, digits: int = 1
) -> Finding:
    """Whether `larger` is above `smaller`, by `by` if given. Both hold one value per seed."""
    if larger.empty or smaller.empty:
        return Finding(NOT_RUN, f"{name}: not run")
    if has_failed(larger, smaller):
        return Finding(UNJUDGED, f"{name}: a run failed to train")
    if (found := difference(larger, smaller)) is None:
        return Finding(INCONCLUSIVE, f"{name}: fewer than {FEWEST_SEEDS} matched seeds")
    return Finding(found.verdict(by), f"{name}: {found.show(digits)}, {found.seeds} seeds")


def at_least(name: str, values: pd.Series, bound: float, digits: int = 1) -> Finding:
    """Whether one method's values lie above a fixed number. The evidence is the values' own."""
    finding = exceeds(name, values, pd.Series(bound, values.index))
    if found := difference(values, 0):
        shown = found.show(digits).replace("+", "")
        return Finding(finding.verdict, f"{name}: {shown}, {found.seeds} seeds")
    return finding


def at_most(name: str, values: pd.Series, bound: float, digits: int = 1) -> Finding:
    verdict = at_least(name, -values, -bound).verdict
    return Finding(verdict, at_least(name, values, bound, digits).evidence)


def together(findings: Sequence[Finding]) -> Finding:
    verdicts = {finding.verdict for finding in findings}
    verdict = next(v for v in (FAILS, NOT_RUN, UNJUDGED, INCONCLUSIVE, HOLDS) if v in verdicts)
    if verdicts == {NOT_RUN}:
        return MISSING
    return Finding(verdict, "; ".join(finding.evidence for finding in findings))
