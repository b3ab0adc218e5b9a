"""Laying out measured values, each beside its published one and with its provenance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gmbm_utils.core.table import Table
from gmbm_utils.paper.results import DATA_ONLY, Results

NOT_RUN = "not run"
DATASET_TITLES = {
    "fb-cmnist": "FB-CMNIST",
    "tmp-mnist": "TMP-MNIST",
    "celeba": "CelebA",
    "coco": "COCO",
}


@dataclass(frozen=True)
class Line:
    """A row or a column: its title, and its part of each cell's address in the results.

    A row's `key` finds its published values. `address` may hold dataset, q, method, metric and
    style, the format of the numbers. Text in it may use the other line's fields, as "{alpha}".
    """

    title: str
    address: Mapping[str, Any]
    key: Any = None


def cell(
    results: Results, dataset: str, q: float | None, method: str, metric: str, style: str = ".1f"
) -> str:
    """Mean ± deviation over seeds; on photographs also the 95% interval due to the test size."""
    values = results.values(dataset, q, method, metric)
    if values.empty:
        was_run = not results.values(dataset, q, method, "accuracy").empty
        return "undefined" if was_run and metric.startswith(("conflicting", "maba")) else NOT_RUN
    text = format(values.mean(), style)
    if method == DATA_ONLY:
        return text
    if len(values) > 1:
        text += f" ± {values.std():{style}}"
    name, _, attribute = metric.partition(":")
    low, high = (
        results.values(dataset, q, method, f"{name}_{end}:{attribute}") for end in ("low", "high")
    )
    if q is None and not low.empty:
        text += f" [{low.mean():.0f}, {high.mean():.0f}]"
    return f"{text} ({len(values)} seed{'s' if len(values) > 1 else ''})"


def provenance(results: Results, dataset: str) -> str:
    record, title = results.data_used(dataset), DATASET_TITLES[dataset]
    if record is None:
        return f"{title}: {NOT_RUN}."
    text = f"{title}: {record['n_train']:,} training and {record['n_test']:,} test images"
    if record["note"]:
        text += f" ({record['note']}), so not a reproduction of the published figure"
    if sizes := results.family(dataset, None, "erm", "group_size"):
        groups = ", ".join(f"{group.replace('-', '')}: {n:,.0f}" for group, n in sizes.items())
        text += f". Test groups (label, then attributes) {groups}"
    return text + "."


def grid(
    results: Results,
    caption: str,
    corner: str,
    rows: Sequence[Line],
    columns: Sequence[Line],
    published: Mapping[Any, Sequence[float | None]] | None = None,
    notes: Sequence[str] = (),
) -> Table:
    lines, datasets = [], {}
    for row in rows:
        line = {corner: row.title}
        for position, column in enumerate(columns):
            fields = {
                "dataset": "fb-cmnist",
                "q": None,
                "style": ".1f",
                **column.address,
                **row.address,
            }
            method, metric = (fields[name].format(**fields) for name in ("method", "metric"))
            text = cell(results, fields["dataset"], fields["q"], method, metric, fields["style"])
            if published is None:
                line[column.title] = text
            else:
                printed = published[row.key][position] if row.key in published else None
                line[f"{column.title}, measured"] = text
                line[f"{column.title}, published"] = "–" if printed is None else f"{printed:.8g}"
            if method != DATA_ONLY:
                datasets[fields["dataset"]] = provenance(results, fields["dataset"])
        lines.append(line)
    frame = pd.DataFrame(lines)
    legend = [f"Measured with the {results.profile} profile.", *datasets.values()]
    for sign, meaning in (
        ("±", "± is the standard deviation over seeds."),
        ("[", "Brackets are 95% intervals due to the groups' sizes."),
    ):
        if any(sign in text for text in frame.to_numpy().flat):
            legend.append(meaning)
    return Table(caption, frame, (" ".join(legend), *notes))
