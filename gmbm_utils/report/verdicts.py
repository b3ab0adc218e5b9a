"""The rule that turns measurements into a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
RULE = """\
- A comparison has a **gain**, the difference of the means over seeds in the claimed direction, and
  a **margin** of two standard errors. Runs with the same seeds are paired. A method with one seed
  borrows the other's deviation; if both have one, the deviation is taken as 5% of the larger value.
- It **holds** if gain − margin > 0 and gain + margin reaches the size that the paper claims, if it
  gives one. It **does not hold** if gain + margin is below that size, or below 0. Otherwise it is
  **inconclusive**.
- A claim of several comparisons fails if one fails, and holds if all hold. If none fails and one
  is missing, it is **not run**.
- A claim about a whole dataset that we measured on a sample, or on stand-in data, is always
  **inconclusive**. Other claims state their own threshold beside the evidence.
- With three seeds or fewer, the margins are rough."""


@dataclass(frozen=True)
class Finding:
    verdict: str
    evidence: str


MISSING = Finding(NOT_RUN, "not run")


def fact(holds: bool, evidence: str) -> Finding:
    return Finding(HOLDS if holds else FAILS, evidence)


def exceeds(
    name: str, larger: pd.Series, smaller: pd.Series, by: float = 0, digits: int = 1
) -> Finding:
    """Whether `larger` is above `smaller`, by `by` if given. Both hold one value per seed."""
    if larger.empty or smaller.empty:
        return Finding(NOT_RUN, f"{name}: not run")
    gain = larger.mean() - smaller.mean()
    if len(larger) > 1 and set(larger.index) == set(smaller.index):
        error = (larger - smaller).sem()
    else:
        known = [values.std() for values in (larger, smaller) if len(values) > 1]
        borrowed = known[0] if known else 0.05 * max(abs(larger.mean()), abs(smaller.mean()))
        error = math.sqrt(
            sum((v.std() if len(v) > 1 else borrowed) ** 2 / len(v) for v in (larger, smaller))
        )
    margin = 2 * error
    verdict = FAILS if gain + margin < by else HOLDS if gain > margin else INCONCLUSIVE
    return Finding(verdict, f"{name}: {gain:+.{digits}f} ± {margin:.{digits}f}")


def together(findings: Sequence[Finding]) -> Finding:
    verdicts = {finding.verdict for finding in findings}
    verdict = next(v for v in (FAILS, NOT_RUN, INCONCLUSIVE, HOLDS) if v in verdicts)
    if verdicts == {NOT_RUN}:
        return MISSING
    return Finding(verdict, "; ".join(finding.evidence for finding in findings))
