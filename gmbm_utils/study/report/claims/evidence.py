"""Comparisons of stored results, as findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import pandas as pd

from gmbm_utils.study import variants
from gmbm_utils.study.plan import HARDEST_Q
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.published import QS
from gmbm_utils.study.report.verdicts import (
    INCONCLUSIVE,
    MISSING,
    NOT_RUN,
    Finding,
    exceeds,
    together,
)
from gmbm_utils.study.results import Results


@dataclass(frozen=True)
class Claim:
    """The paper's own words, where they stand, and how we put them to the test."""

    words: str
    place: str
    test: str = ""
    main: str = ""  # the name by which the report asks for its verdict

    def __str__(self) -> str:
        return f"“{self.words}” ({self.place}). {self.test}".strip()


Claims: TypeAlias = Iterator[tuple[Claim, Finding]]


@dataclass(frozen=True)
class Evidence:
    results: Results

    def digits(self, method: str, q: float = HARDEST_Q, metric: str = "unbiased") -> pd.Series:
        return self.results.values("fb-cmnist", q, method, metric)

    def beats(
        self,
        winner: str,
        loser: str,
        by: float | Sequence[float] = 0,
        qs: Sequence[float] = QS,
        metric: str = "unbiased",
    ) -> Finding:
        """Whether `winner` has the larger value at every q. `by` may hold one size per q."""
        sizes = by if isinstance(by, Sequence) else [by] * len(qs)
        places = 3 if metric.startswith(("sba", "inter_group")) else 2
        return together(
            [
                Pair(winner, loser, metric=metric, q=q).judged(
                    self.results, f"q = {q}", size, places
                )
                for q, size in zip(qs, sizes, strict=True)
            ]
        )

    def beats_best(self, rivals: Iterable[str], q: float) -> Finding:
        """GMBM's lead over each of `rivals`. The evidence shows the closest."""
        scores = {name: self.digits(name, q) for name in rivals}
        if any(values.empty for values in scores.values()):
            return MISSING
        leads = {
            name: Pair("gmbm", name, q=q).judged(
                self.results, f"q = {q}, over {variants.title(name)}"
            )
            for name in scores
        }
        verdict = together(list(leads.values())).verdict
        deciding = [name for name, lead in leads.items() if lead.verdict == verdict]
        return leads[max(deciding, key=lambda name: scores[name].mean())]

    def halves(self, better: str, worse: str, metric: str) -> Finding:
        """Judge whether `better` has at most half of `worse`'s metric, at every q."""
        return together(
            [
                exceeds(
                    f"q = {q}",
                    self.digits(worse, q, metric) / 2,
                    self.digits(better, q, metric),
                    0,
                    3,
                )
                for q in QS
            ]
        )

    def rises_with_q(self, method: str, metric: str) -> Finding:
        values = {q: self.digits(method, q, metric) for q in QS}
        steps = pairwise(QS)
        return together([exceeds(f"{a} to {b}", values[b], values[a], digits=3) for a, b in steps])

    def capped(self, finding: Finding) -> Finding:
        """Withhold a verdict that rests on stand-in digits."""
        record = self.results.data_used("fb-cmnist")
        if record and record["note"] and finding.verdict != NOT_RUN:
            return Finding(INCONCLUSIVE, f"Not the paper's data. {finding.evidence}")
        return finding
