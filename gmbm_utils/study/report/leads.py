"""One method's lead over another, in words that say no more than its interval allows."""

from dataclasses import dataclass

import pandas as pd

from gmbm_utils.study.plan import HARDEST_Q, stored_q
from gmbm_utils.study.report.grid import DATASET_TITLES, title_on
from gmbm_utils.study.report.verdicts import Difference, difference, has_failed
from gmbm_utils.study.results import Results


@dataclass(frozen=True)
class Pair:
    """`method` less `rival`. The digits are taken at q = 0.99 unless another is given."""

    method: str
    rival: str
    dataset: str = "fb-cmnist"
    metric: str = "unbiased"
    q: float = HARDEST_Q

    def scores(self, results: Results) -> list[pd.Series]:
        q = stored_q(self.dataset, self.q)
        return [results.values(self.dataset, q, m, self.metric) for m in (self.method, self.rival)]

    def difference(self, results: Results) -> Difference | None:
        return difference(*self.scores(results))

    def lack(self, results: Results) -> str:
        """Why it has no difference."""
        return "a run failed" if has_failed(*self.scores(results)) else "not run"

    def titles(self, results: Results) -> list[str]:
        q = stored_q(self.dataset, self.q)
        return [title_on(results, self.dataset, q, name) for name in (self.method, self.rival)]

    def shown(self, results: Results, digits: int = 1) -> str:
        """Such as "+2.1 [-0.3, +4.5], unresolved"."""
        if (found := self.difference(results)) is None:
            return self.lack(results)
        return found.show(digits) + ("" if found.is_resolved else ", unresolved")

    def sentence(self, results: Results, digits: int = 1) -> str:
        """Empty without enough seeds."""
        if (found := self.difference(results)) is None:
            return ""
        one, other = self.titles(results)
        interval = f"{found.show(digits)} over {found.seeds} seeds"
        if found.is_resolved:
            return f"{one} is {'above' if found.gain > 0 else 'below'} {other}: {interval}."
        return f"{one} against {other} is unresolved: {interval}."


def conclusion(results: Results, lead_in: str, *pairs: Pair, digits: int = 1) -> str:
    """The end of a caption. Pairs on several datasets each name theirs."""
    is_named = len({pair.dataset for pair in pairs}) > 1
    sentences = " ".join(
        f"On {DATASET_TITLES[pair.dataset]}, {sentence}" if is_named else sentence
        for pair in pairs
        if (sentence := pair.sentence(results, digits))
    )
    return f" {lead_in} {sentences}".replace("  ", " ") if sentences else ""
