"""Chosen methods by chosen benchmarks, in one table that says how its numbers came about."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.settings import DataSpec, Network
from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.datasets import benchmark
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.training.keys import one_request
from gmbm_utils.errors import InputError
from gmbm_utils.study import plan, tuning, variants
from gmbm_utils.study.report.grid import (
    NOT_RUN,
    ON_LEADS,
    PUBLISHED,
    Line,
    grid,
    shared_seeds,
    title_on,
)
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.staleness import stale_mark
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS, difference, has_failed
from gmbm_utils.study.results import FAILED, Key, Results

_SCORES = {"blocks": "mean of four blocks", "unbiased": "unbiased accuracy", "auroc": "AUROC"}


@dataclass(frozen=True)
class Place:
    """A benchmark, with the strength of its shortcuts if that is a setting."""

    dataset: str
    q: float | None

    @classmethod
    def named(cls, text: str) -> "Place":
        """From "waterbirds", or "biased-mnist:0.999"."""
        dataset, _, given = str(text).partition(":")
        if not benchmark(dataset).has_q and given:
            raise InputError(f"{dataset} has no q. Drop ':{given}'.")
        try:
            q = float(given or plan.HARDEST_Q)
        except ValueError:
            raise InputError(f"After '{dataset}:' comes q, such as 0.99, not {given!r}.") from None
        return cls(dataset, DataSpec(dataset, plan.stored_q(dataset, q)).q)

    @property
    def title(self) -> str:
        return benchmark(self.dataset).title + ("" if self.q is None else f", q = {self.q}")

    @property
    def metric(self) -> str:
        return benchmark(self.dataset).metric

    def column(self) -> Line:
        score = _SCORES.get(self.metric, self.metric.replace("_", " "))
        address = {"dataset": self.dataset, "q": self.q, "metric": self.metric}
        return Line(f"{self.title}: {score}", address)

    def values(self, results: Results, name: str) -> pd.Series:
        return results.values(self.dataset, self.q, name, self.metric)

    def record(self, results: Results, name: str) -> dict[str, Any] | None:
        seeds = self.values(results, name).index
        return (
            results.records[str(Key(self.dataset, self.q, name, seeds[0]))] if len(seeds) else None
        )

    def published(self) -> dict[str, float]:
        published = benchmark(self.dataset).published
        return published.at(self.q) if published else {}


@one_request()
def stored_comparison(
    results: Results,
    methods: Sequence[str],
    places: Sequence[Place],
    trials: int = 0,
    rule: str = tuning.DEFAULT_RULE,
) -> Table:
    """Three blocks: the scores, each method less the first, and the published figures."""
    names = [variants.searched_name(m, trials, rule) if trials else m for m in methods]
    titles = {
        name: max(title_on(results, p.dataset, p.q, name, variants.title(method)) for p in places)
        + max(stale_mark(results, p.dataset, p.q, name) for p in places)
        for name, method in zip(names, methods, strict=True)
    }
    rows = [Line(title, {"method": name}) for name, title in titles.items()]
    columns = [place.column() for place in places]
    caption = "Test scores in percent."
    seeds = shared_seeds(p.values(results, name) for p in places for name in names)
    if seeds and len(names) > 1:
        caption = f"Test scores in percent, and each method's lead over {rows[0].title}."
    scores = grid(results, caption, "Method", rows, columns, is_matched=True)

    def lead(place: Place, name: str) -> str:
        both = [place.values(results, each) for each in (name, names[0])]
        if has_failed(*both):
            return FAILED
        one, first = (each[each.index.isin(seeds)] for each in both)
        pair = Pair(name, names[0], place.dataset, place.metric, place.q or plan.HARDEST_Q)
        if found := difference(one, first, pair.image_noise(results)):
            return found.show()
        return NOT_RUN if (one - first).isna().all() else f"{(one - first).mean():+z.1f}"

    leads = [
        [f"{titles[name]} − {rows[0].title}", *(lead(place, name) for place in places)]
        for name in names[1:]
        if seeds
    ]
    figures = [place.published() for place in places]
    published = [
        [
            PUBLISHED + title,
            *(f"{each[title]:.1f}" if title in each else "–" for each in figures),
        ]
        for title in dict.fromkeys(title for each in figures for title in each)
    ]
    frame = pd.DataFrame(
        [*scores.frame.to_numpy(), *leads, *published], columns=scores.frame.columns
    )
    in_search = bool(trials) and tuning.RULES[rule].reads_biases
    labels = [_label_use([p.record(results, name) for p in places], in_search) for name in names]
    frame.insert(1, "Bias labels", [*labels, *[""] * (len(leads) + len(published))])
    notes = [
        _frozen_or_not(results, places, names),
        scores.notes[0] + (_on_leads(len(seeds)) if leads else ""),
        _selection(trials, rule),
        "Networks and schedules follow. Where they differ, ours is no record." if published else "",
        *(_set_up(results, place, titles) for place in {p.dataset: p for p in places}.values()),
    ]
    return replace(
        scores,
        frame=frame,
        notes=tuple(filter(None, notes)),
        bold=frozenset((i, j + 1) for i, j in scores.bold),
        rule_before=len(rows) + len(leads) if published else None,
    )


def _frozen_or_not(results: Results, places: Sequence[Place], names: Sequence[str]) -> str:
    """Say which parts of each network train, which decides much of what a method can do."""
    sentences = []
    for place in {p.dataset: p for p in places}.values():
        records = filter(None, (place.record(results, name) for name in names))
        networks = [RunSpec.from_dict(record["spec"]).network for record in records]
        if ways := dict.fromkeys(map(_how_trained, networks)):
            sentences.append(f"{benchmark(place.dataset).title}: {', or '.join(ways)}.")
    return " ".join(sentences)


def _how_trained(network: Network) -> str:
    if not network.pretrained:
        return "the network was trained from scratch"
    if network.reads_vectors:
        return f"{network.name} was frozen"
    if network.has_frozen_trunk:
        return f"{network.name} was frozen but for {plural(network.tuned_stages, 'stage')}"
    return f"every layer of {network.name} was fine-tuned"


def _on_leads(seeds: int) -> str:
    if seeds < FEWEST_SEEDS:
        return (
            f" A lead gets an interval from {FEWEST_SEEDS} seeds on; without one, it is no verdict."
        )
    return f" {ON_LEADS}"


def _selection(trials: int, rule: str) -> str:
    if not trials:
        return "Selection: no search. Each method has its usual settings, and its last epoch."
    return (
        f"Selection: {tuning.RULES[rule]}. Each method had {trials} "
        f"trial{'s' if trials > 1 else ''} on each dataset: its usual settings, then Sobol points "
        "over the learning rate, the weight decay and its own ranges. No trial saw a test row, "
        "and every run keeps its last epoch."
    )


def _label_use(records: Iterable[dict[str, Any] | None], in_search: bool) -> str:
    def reads(stage: RunSpec) -> bool:
        kind = METHODS[stage.method]
        return kind.reads_biases and (stage.recipe.sampler or stage.method != "erm")

    uses = {any(map(reads, RunSpec.from_dict(r["spec"]).stages())) for r in records if r}
    if uses == {False}:
        return "only to select" if in_search else "no"
    return "yes" if uses == {True} else "on some" if uses else ""


def _set_up(results: Results, place: Place, titles: dict[str, str]) -> str:
    """Our networks and schedules on a benchmark, beside the published ones."""
    schedules: dict[str, list[str]] = {}
    validated = []
    for name, title in titles.items():
        if record := place.record(results, name):
            spec = RunSpec.from_dict(record["spec"])
            epochs = " + ".join(str(stage.recipe.epochs) for stage in spec.stages())
            kind = METHODS[spec.method]
            is_solved = spec.network.reads_vectors and issubclass(kind, Solved)
            length = (
                "a solved head" if is_solved else f"{epochs} epoch{'' if epochs == '1' else 's'}"
            )
            if spec.recipe.sampler and kind.reads_biases and not is_solved:
                length += ", the sampler"
            frozen = "frozen " if spec.network.reads_vectors else ""
            schedules.setdefault(f"{frozen}{spec.network.name}, {length}", []).append(title)
            validated += [title] if record.get("n_validation") else []
    source = benchmark(place.dataset)
    ours = "; ".join(f"{how} ({'; '.join(who)})" for how, who in schedules.items())
    sentences = [f"Ours: {ours}."] if ours else []
    if validated:
        sentences.append(
            f"{', '.join(validated)} also read the validation rows, which is extra information."
        )
    if published := source.published:
        sentences.append(
            f"Published ({published.source}): {published.setup}. {published.caution}".strip()
        )
    return " ".join([f"{source.title}.", *sentences]) if sentences else ""
