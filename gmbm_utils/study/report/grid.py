"""Laying out measured values, each row above its published one, with their provenance."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.core.view import View
from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.study import search, variants
from gmbm_utils.study.results import DATA_ONLY, FAILED, Results

NOT_RUN = "not run"
DATASET_TITLES = View(lambda: {name: source.title for name, source in BENCHMARKS.items()})
PUBLISHED = "Published: "  # starts such a row's title
_SEARCHED = (
    "The loss weights of BC+BB, EnD, FLAC and FairKL were chosen by the mean group on held-out "
    "rows. The table of settings says which."
)
_BOLD = "Bold is the highest mean, not a verdict."
ON_LEADS = (
    "A lead is the mean difference on matched seeds, with its 95% interval, which is not "
    "widened for the number of leads. One whose interval spans 0 is unresolved."
)
SHARED_NOTES = (_BOLD, ON_LEADS, _SEARCHED)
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
    seeds: tuple[int, ...] | None = None  # None: all that are stored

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
        values = results.values(self.dataset, self.q, self.method, self.metric)
        return values if self.seeds is None else values[values.index.isin(self.seeds)]

    def mean(self, results: Results) -> float:
        """Compute the mean as it is shown, so that equal cells tie."""
        return float(format(self.values(results).mean(skipna=False), self.style))

    def text(self, results: Results, usual_seeds: int = 0) -> str:
        """Word the mean ± deviation, with the number of seeds unless that is the usual one."""
        values = self.values(results)
        if values.empty:
            was_run = not replace(self, metric="accuracy").values(results).empty
            may_be_undefined = self.metric.startswith(("conflicting", "maba", "label_in"))
            return "undefined" if was_run and may_be_undefined else NOT_RUN
        if self.method == DATA_ONLY:
            return format(values.mean(), self.style)
        if failed := values.isna().sum():
            return (
                FAILED if failed == len(values) else f"{FAILED} on {failed} of {len(values)} seeds"
            )
        spread = f" ± {values.std():{self.style}}" if len(values) > 1 else ""
        count = "" if len(values) == usual_seeds else f" ({plural(len(values), 'seed')})"
        return format(values.mean(), self.style) + spread + count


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
    results: Results, dataset: str, q: float | None, method: str, metric: str, style: str = ".1f"
) -> str:
    """One value on its own: the mean ± deviation over its seeds, and their number."""
    return _Cell(dataset, q, method, metric, style).text(results)


def seed_cell(
    results: Results, dataset: str, q: float | None, method: str, metric: str, seed: int
) -> str:
    """One seed's value, or why it has none."""
    return _Cell(dataset, q, method, metric, seeds=(seed,)).text(results, usual_seeds=1)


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


def shared_seeds(values: Iterable[pd.Series]) -> list[int]:
    """Find the seeds that every series has, leaving out those that were not run."""
    each = [set(by_seed.index) for by_seed in values if len(by_seed)]
    return sorted(set.intersection(*each) or each[0]) if each else []


def _best(cells: list[list[_Cell]], results: Results) -> set[tuple[int, int]]:
    """Find the best mean in each column that compares methods on one measure."""
    best = set()
    for j, column in enumerate(zip(*cells, strict=True)):
        name = column[0].metric.partition(":")[0]
        measures = {(c.dataset, c.q, c.metric) for c in column}
        means = pd.Series([each.mean(results) for each in column])
        if len(measures) == 1 and means.count() > 1 and name in _HIGHER_IS_BETTER:
            best |= {(i, j + 1) for i in means.index[means == means.max()]}
    return best


def _title(results: Results, line: Line, cells: Sequence[_Cell]) -> str:
    """Title a row. It names the sampler only if every cell has that."""
    ran = [c for c in cells if len(c.values(results))]
    titles = (title_on(results, c.dataset, c.q, c.method, line.title) for c in ran)
    return min(titles, key=len, default=line.title)


def grid(
    results: Results,
    caption: str,
    corner: str,
    rows: Sequence[Line],
    columns: Sequence[Line],
    published: Mapping[Any, Sequence[float | None]] | None = None,
    notes: Sequence[str] = (),
    is_matched: bool = False,
) -> Table:
    """Lay out measured cells: each on all its seeds or, if matched, on those that all share."""
    cells = [[_Cell.at(row, column) for column in columns] for row in rows]
    if is_matched:
        shared = tuple(shared_seeds(c.values(results) for line in cells for c in line))
        cells = [[replace(each, seeds=shared) for each in line] for line in cells]
    trained = [each for line in cells for each in line if each.method != DATA_ONLY]
    counts = Counter(filter(None, (tuple(c.values(results).index) for c in trained)))
    seeds = list(max(counts, key=counts.__getitem__, default=()))

    lines: list[list[str]] = []
    places = []
    for row, own in zip(rows, cells, strict=True):
        places.append(len(lines))
        lines.append([_title(results, row, own), *(c.text(results, len(seeds)) for c in own)])
        if published and row.key in published:
            printed = ("–" if x is None else str(x) for x in published[row.key])
            lines.append([PUBLISHED + row.title, *printed])
    legend = [seeds_note(results, seeds)]
    legend += [provenance(results, name) for name in dict.fromkeys(c.dataset for c in trained)]
    weights = search.chosen_weights(results.folder)
    if any((c.dataset, c.method) in weights for c in trained):
        legend.append(_SEARCHED)
    if any(FAILED in text for line in lines for text in line[1:]):
        legend.append("A run that failed to train, as its training loss shows, has no score.")
    if bold := frozenset((places[i], j) for i, j in _best(cells, results)):
        legend.append(_BOLD)
    frame = pd.DataFrame(lines, columns=[corner, *(column.title for column in columns)])
    return Table(caption, frame, (" ".join(legend), *notes), bold)
