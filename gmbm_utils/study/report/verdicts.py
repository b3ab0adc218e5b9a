"""The rule that turns measurements into a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from scipy.special import ndtri, stdtrit

from gmbm_utils.study.answers import ImageNoise

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "unresolved", "not run"
UNJUDGED = "unjudged"
FEWEST_SEEDS = 3
RULE = """\
- A comparison takes the difference on each seed that both sides ran, and gives their mean with its
  95% interval, written `gain [low, high]`. Fewer than three such seeds give no verdict.
- The interval is Student's over the seeds, which vary the weights, the batches and the digits'
  colours. For the main leads in unbiased accuracy, on the digits at q = 0.99, CelebA and COCO,
  it also allows for which test images were drawn. It is never narrower than those alone would make
  it, and is widened where seeds share them. On CelebA, each seed tests on another third.
- A claim **holds** if the interval lies above 0, and the gain reaches the claimed size, if there is
  one. It **does not hold** if the interval lies below that size, or below 0. Otherwise it is
  **unresolved**, which does not mean that there is no difference.
- A claim of several comparisons holds if all hold, and fails if one fails. If none fails and one is
  missing, it is **not run**. The intervals are not widened for the number of comparisons.
- A run whose training loss ends near that of guessing, or stays high and stops falling, has
  **failed**, and has no score. A comparison that needs it is **unjudged**. So is one on
  photographs, unless their control passes.
- A verdict on photographs is about our copy of them, which is smaller than the paper's.
- At q = 0.99 the main comparisons on digits have ten seeds, a number that was fixed before the last
  five ran. Other readings of GMBM have five, which they got because three were close.
- Another CPU rounds differently, which acts like another seed. A verdict whose interval ends near
  its threshold may change there."""
_Z = float(ndtri(0.975))
_NONE = ImageNoise()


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
        return f"{self.gain:+z.{digits}f} [{self.low:+.{digits}f}, {self.high:+.{digits}f}]"


MISSING = Finding(NOT_RUN, "not run")


def fact(holds: bool, evidence: str) -> Finding:
    """Judge a claim that is calculated, and so has no seeds."""
    return Finding(HOLDS if holds else FAILS, evidence)


def has_failed(*scores: pd.Series) -> bool:
    return any(each.hasnans for each in scores)


def difference(
    larger: pd.Series, smaller: pd.Series | float, noise: ImageNoise = _NONE
) -> Difference | None:
    """Compute the mean paired difference, with Student's 95% interval widened for the `noise`.

    None with too few matched seeds, or a failed one. Both series are indexed by seed.
    """
    gaps = (larger - smaller).dropna()
    if len(gaps) < FEWEST_SEEDS or has_failed(larger, pd.Series(smaller)):
        return None
    # A few seeds can agree by luck, more closely than their test images allow.
    half = max(stdtrit(len(gaps) - 1, 0.975) * gaps.sem(), _Z * (noise.by_seed / len(gaps)) ** 0.5)
    gain, half = gaps.mean(), math.hypot(half, _Z * noise.shared**0.5)
    return Difference(gain, gain - half, gain + half, len(gaps))


def exceeds(
    name: str,
    larger: pd.Series,
    smaller: pd.Series,
    by: float = 0,
    digits: int = 1,
    noise: ImageNoise = _NONE,
) -> Finding:
    """Whether `larger` is above `smaller`, by `by` if given. Both hold one value per seed."""
    if larger.empty or smaller.empty:
        return Finding(NOT_RUN, f"{name}: not run")
    if has_failed(larger, smaller):
        return Finding(UNJUDGED, f"{name}: a run failed to train")
    if (found := difference(larger, smaller, noise)) is None:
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
