"""What tables share: their rows and columns, and one method's lead over another in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.view import View
from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.training import keys
from gmbm_utils.study import plan, variants
from gmbm_utils.study.answers import ImageNoise, image_noise
from gmbm_utils.study.plan import HARDEST_Q, stored_q
from gmbm_utils.study.report.grid import DATASET_TITLES, NOT_RUN, Line, title_on
from gmbm_utils.study.report.published import QS
from gmbm_utils.study.report.staleness import stale_mark
from gmbm_utils.study.report.verdicts import Difference, Finding, difference, exceeds, has_failed
from gmbm_utils.study.results import Results

ATTRIBUTES = View(lambda: {name: dict(b.columns) for name, b in BENCHMARKS.items() if b.columns})


def curves(results: Results, method: str, name: str) -> list[pd.Series]:
    """One quantity of a method's last stage by epoch, for each seed on the digits at q = 0.99."""
    histories = (x["history"] for x in results.records_of(*plan.DIGITS_AT_HARDEST, method))
    return [pd.Series(history[name], history["epoch"]) for history in histories]


def method_rows(names: Iterable[str], **address: object) -> list[Line]:
    return [Line(variants.title(name), {"method": name, **address}, name) for name in names]


def q_lines(**address: object) -> list[Line]:
    return [Line(f"q = {q:.2f}", {"q": q, **address}, q) for q in QS]


def attribute_columns(dataset: str) -> list[Line]:
    return [
        Line(f"{title} {metric}", {"dataset": dataset, "metric": f"{metric}:{attribute}"})
        for attribute, title in ATTRIBUTES[dataset].items()
        for metric in ("unbiased", "conflicting")
    ]


def users_rows(results: Results, columns: Sequence[Line]) -> list[Line]:
    """The stored runs of methods that the plan does not know, or with options of the user's own."""
    rows: dict[str, Line] = {}
    for column in columns:
        dataset, q = column.address.get("dataset", "fb-cmnist"), column.address.get("q")
        names = [name for name in results.titles(dataset, q) if not _is_planned(name)]
        rows |= dict(zip(names, stored_rows(results, dataset, q, names), strict=True))
    return list(rows.values())


@keys.one_request()
def stored_rows(
    results: Results, dataset: str, q: float | None, names: Iterable[str]
) -> list[Line]:
    """Make a row for each stored method, marked unless today's code and data made it."""
    titles = results.titles(dataset, q)
    return [
        Line(
            titles.get(name, variants.title(name)) + stale_mark(results, dataset, q, name),
            {"method": name},
        )
        for name in names
    ]


def _is_planned(name: str) -> bool:
    if name in METHODS:
        return name in plan.planned_methods()
    return name in variants.VARIANTS or name in plan.SEARCHED.values()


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
        ours, theirs = self.scores(results)
        return difference(ours, theirs, self.image_noise(results))

    def judged(self, results: Results, name: str, by: float = 0, digits: int = 1) -> Finding:
        """Whether the lead is above 0, and reaches `by`."""
        ours, theirs = self.scores(results)
        return exceeds(name, ours, theirs, by, digits, self.image_noise(results))

    def image_noise(self, results: Results) -> ImageNoise:
        """Estimate it from the seeds whose answers are stored. Without two, it counts as none."""
        q = stored_q(self.dataset, self.q)
        kind, _, attribute = self.metric.partition(":")
        if kind != "unbiased" or (attribute and q):  # digits' answers are stored by class alone
            return ImageNoise()
        ours, theirs = (
            {x["spec"]["seed"]: x for x in results.records_of(self.dataset, q, m) if "correct" in x}
            for m in (self.method, self.rival)
        )
        seeds = [
            seed
            for seed in ours.keys() & theirs.keys()
            if ours[seed]["data_fingerprint"] == theirs[seed]["data_fingerprint"]
        ]
        if len(seeds) < 2:
            return ImageNoise()
        source = BENCHMARKS[self.dataset]
        return image_noise(
            [ours[seed]["correct"] for seed in seeds],
            [theirs[seed]["correct"] for seed in seeds],
            ["" if source.fixed_test else ours[seed]["data_fingerprint"] for seed in seeds],
            list(source.columns).index(attribute) if attribute else None,
        )

    def lack(self, results: Results) -> str:
        """Say why it has no interval, with the lead itself if there are just too few seeds."""
        ours, theirs = self.scores(results)
        if has_failed(ours, theirs):
            return "a run failed"
        gaps = (ours - theirs).dropna()
        return f"{gaps.mean():+z.1f} ({plural(len(gaps), 'seed')})" if len(gaps) else NOT_RUN

    def titles(self, results: Results) -> list[str]:
        q = stored_q(self.dataset, self.q)
        return [title_on(results, self.dataset, q, name) for name in (self.method, self.rival)]

    def shown(self, results: Results) -> str:
        """Format the lead, such as "+2.1 [-0.3, +4.5]", or say why there is none."""
        found = self.difference(results)
        return found.show() if found else self.lack(results)

    def sentence(self, results: Results, digits: int = 1) -> str:
        """Word the lead as a sentence. It is empty without enough seeds."""
        if (found := self.difference(results)) is None:
            return ""
        one, other = self.titles(results)
        interval = f"{found.show(digits)} over {found.seeds} seeds"
        if found.is_resolved:
            return f"{one} is {'above' if found.gain > 0 else 'below'} {other}: {interval}."
        return f"{one} against {other} is unresolved: {interval}."


def lead_rows(
    results: Results, pairs: Iterable[tuple[str, str]], columns: Sequence[Line]
) -> list[list[str]]:
    """Make a row for each pair of methods, with its lead in each column's dataset and metric."""
    places = [(column.address["dataset"], column.address["metric"]) for column in columns]
    return [
        [" − ".join(map(variants.title, pair)), *(Pair(*pair, *x).shown(results) for x in places)]
        for pair in pairs
    ]


def conclusion(results: Results, lead_in: str, *pairs: Pair, digits: int = 1) -> str:
    """The end of a caption. Pairs on several datasets each name theirs."""
    is_named = len({pair.dataset for pair in pairs}) > 1
    sentences = " ".join(
        f"On {DATASET_TITLES[pair.dataset]}, {sentence}" if is_named else sentence
        for pair in pairs
        if (sentence := pair.sentence(results, digits))
    )
    return f" {lead_in} {sentences}".replace("  ", " ") if sentences else ""
