"""Laying out measured values on matched seeds, above the published ones, with their provenance."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.core.view import View
from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.study import search, variants
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS
from gmbm_utils.study.results import DATA_ONLY, FAILED, Results

NOT_RUN = "not run"
DATASET_TITLES = View(lambda: {name: source.title for name, source in BENCHMARKS.items()})
_SAMPLE = "A sample cannot confirm or refute the published figures."
_SEARCHED = (
    "The loss weights of BC+BB, EnD, FLAC and FairKL were chosen by the mean group on validation "
    "rows: balanced for digits, skewed for photographs."
)
_BOLD = "Bold is the highest mean, not a verdict."
ON_LEADS = (
    "A lead is the mean difference on matched seeds, with its 95% t-interval, which is not "
    "widened for the number of leads. One whose interval spans 0 is unresolved."
)
SHARED_NOTES = (_BOLD, ON_LEADS, _SAMPLE, _SEARCHED)
_HIGHER_IS_BETTER = (
    "accuracy",
    "unbiased",
    "conflicting",
    "worst_group",
    "group_mean",
    "blocks",
    "block",
    "train_weighted",
)


@dataclass(frozen=True)
class Line:
    """A row or a column: its title, and its part of each cell's address in the results.

    A row's `key` finds its published values. `address` may hold dataset, q, method, metric and
    style, the format of the numbers. Text in it may use the other line's fields, as "{alpha}".
    """

    title: str
    address: Mapping[str, Any]
    key: Any = None


@dataclass(frozen=True)
class _Cell:
    dataset: str
    q: float | None
    method: str
    metric: str
    style: str = ".1f"

    @classmethod
    def at(cls, row: Line, column: Line) -> "_Cell":
        fields = {
            "dataset": "fb-cmnist",
            "q": None,
            "style": ".1f",
            **column.address,
            **row.address,
        }
        method, metric = (fields[name].format(**fields) for name in ("method", "metric"))
        return cls(fields["dataset"], fields["q"], method, metric, fields["style"])

    def values(self, results: Results) -> pd.Series:
        return results.values(self.dataset, self.q, self.method, self.metric)

    def mean(self, results: Results, seeds: list[int]) -> float:
        """Compute the mean over `seeds`.

        As it is shown, so that equal cells tie. Undefined if it lacks one of the seeds.
        """
        values = self.values(results)
        mean = (values if self.method == DATA_ONLY else values.reindex(seeds)).mean(skipna=False)
        return float(format(mean, self.style))

    def text(self, results: Results, seeds: list[int]) -> str:
        values = self.values(results)
        if values.empty:
            was_run = not results.values(self.dataset, self.q, self.method, "accuracy").empty
            may_be_undefined = self.metric.startswith(("conflicting", "maba", "label_in"))
            return "undefined" if was_run and may_be_undefined else NOT_RUN
        if self.method == DATA_ONLY:
            return format(values.mean(), self.style)
        if failed := values.isna().sum():
            return (
                FAILED if failed == len(values) else f"{FAILED} on {failed} of {len(values)} seeds"
            )
        values = values.reindex(seeds)
        if values.isna().any():
            return f"{values.count()} of {len(seeds)} seeds"
        spread = f" ± {values.std():{self.style}}" if len(values) > 1 else ""
        return format(values.mean(), self.style) + spread


def title_on(
    results: Results, dataset: str, q: float | None, method: str, title: str | None = None
) -> str:
    """Give a method's title on a dataset. Where ERM has the sampler, its title says so."""
    title = title or variants.title(method)
    specs = [record["spec"] for record in results.records_of(dataset, q, method)]
    has_sampler = any(spec["method"] == "erm" and spec["recipe"]["sampler"] for spec in specs)
    if has_sampler and "sampler" not in title:
        return re.sub(
            r"^ERM( with)?", lambda x: "ERM with the sampler" + (" and" if x[1] else ""), title
        )
    return title


def cell(
    results: Results,
    dataset: str,
    q: float | None,
    method: str,
    metric: str,
    style: str = ".1f",
    most: int | None = None,
) -> str:
    """One value on its own: the mean ± deviation over its first `most` seeds, and their number."""
    address = _Cell(dataset, q, method, metric, style)
    seeds = sorted(address.values(results).index)[:most]
    text = address.text(results, seeds)
    if not seeds or method == DATA_ONLY or FAILED in text:
        return text
    return f"{text} ({len(seeds)} seed{'s' if len(seeds) > 1 else ''})"


def provenance(results: Results, dataset: str) -> str:
    record, title = results.data_used(dataset), DATASET_TITLES.get(dataset, dataset)
    if record is None:
        return f"{title}: {NOT_RUN}."
    text = f"{title}: {record['n_train']:,} training and {record['n_test']:,} test images"
    if record["note"]:
        text += f" ({record['note']})"
    if sizes := results.family(dataset, None, "erm", "group_size"):
        text += f"; the smallest test group has {min(sizes.values()):,.0f}"
    return text + "."


def seeds_note(results: Results, seeds: list[int]) -> str:
    start = f"Measured with the {results.profile} profile"
    if len(seeds) > 1:
        return f"{start}, as mean ± deviation over seeds {', '.join(map(str, seeds))}."
    return f"{start}, on seed {seeds[0]} alone." if seeds else f"{start}."


def shared_seeds(values: Iterable[pd.Series], any_count: bool = False) -> list[int]:
    """Find the seeds that every series has.

    Those of every series. Unless `any_count`, one with too few does not hold the rest back.
    """
    each = [set(by_seed.index) for by_seed in values if len(by_seed)]
    enough = [seeds for seeds in each if any_count or len(seeds) >= FEWEST_SEEDS]
    return sorted(set.intersection(*(enough or each)) or each[0]) if each else []


def _best(
    cells: list[list[_Cell]], results: Results, seeds: list[int]
) -> frozenset[tuple[int, int]]:
    """Find the best mean in each column that compares methods on one measure."""
    best = set()
    for j, column in enumerate(zip(*cells, strict=True)):
        name = column[0].metric.partition(":")[0]
        measures = {(c.dataset, c.q, c.metric) for c in column}
        means = pd.Series([each.mean(results, seeds) for each in column])
        if len(measures) == 1 and means.count() > 1 and name in _HIGHER_IS_BETTER:
            best |= {(i, j + 1) for i in means.index[means == means.max()]}
    return frozenset(best)


def grid(
    results: Results,
    caption: str,
    corner: str,
    rows: Sequence[Line],
    columns: Sequence[Line],
    published: Mapping[Any, Sequence[float | None]] | None = None,
    notes: Sequence[str] = (),
    any_count: bool = False,
) -> Table:
    """Lay out measured cells on shared seeds, above a block of published values."""
    cells = [[_Cell.at(row, column) for column in columns] for row in rows]
    every = [each for line in cells for each in line]
    seeds = shared_seeds((c.values(results) for c in every if c.method != DATA_ONLY), any_count)
    texts = [[each.text(results, seeds) for each in line] for line in cells]

    def titled(line: Line, own: Sequence[_Cell]) -> str:
        return max((title_on(results, c.dataset, c.q, c.method, line.title) for c in own), key=len)

    lines = [[titled(x, own), *line] for x, own, line in zip(rows, cells, texts, strict=True)]
    printed = [
        [f"Published: {row.title}", *("–" if x is None else f"{x:.8g}" for x in published[row.key])]
        for row in rows
        if published and row.key in published
    ]
    legend = [seeds_note(results, seeds)]
    datasets = dict.fromkeys(each.dataset for each in every if each.method != DATA_ONLY)
    legend += [provenance(results, dataset) for dataset in datasets]
    if printed and any((results.data_used(d) or {}).get("note") for d in datasets):
        legend.append(_SAMPLE)
    weights = search.chosen_weights(results.folder)
    if any((c.dataset, c.method) in weights for c in every):
        legend.append(_SEARCHED)
    if any(FAILED in text for line in texts for text in line):
        legend.append("A run that failed to train, as its training loss shows, has no score.")
    if bold := _best(cells, results, seeds):
        legend.append(_BOLD)
    frame = pd.DataFrame(lines + printed, columns=[corner, *(column.title for column in columns)])
    return Table(caption, frame, (" ".join(legend), *notes), bold, len(lines) if printed else None)
