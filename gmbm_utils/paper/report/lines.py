"""The rows and columns that tables share."""

from collections.abc import Iterable, Sequence

from gmbm_utils.core.view import View
from gmbm_utils.datasets import BENCHMARKS
from gmbm_utils.methods import METHODS
from gmbm_utils.paper import plan, variants
from gmbm_utils.paper.report.grid import Line
from gmbm_utils.paper.report.published import QS
from gmbm_utils.paper.results import Results
from gmbm_utils.training import keys

ATTRIBUTES = View(lambda: {name: dict(b.columns) for name, b in BENCHMARKS.items() if b.columns})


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
    """Each under its stored title, which is marked unless today's code made all its seeds."""
    titles = results.titles(dataset, q)
    return [
        Line(
            titles.get(name, variants.title(name)) + code_mark(results, dataset, q, name),
            {"method": name},
        )
        for name in names
    ]


def code_mark(results: Results, dataset: str, q: float | None, name: str) -> str:
    used = results.code_used(dataset, q, name)
    if not all(keys.was_read(code) for _, code in used):
        return " (code not checked)"
    is_mixed = len(dict(used)) < len(used)
    return " (older code)" if is_mixed or any(keys.is_older(*stage) for stage in used) else ""


def _is_planned(name: str) -> bool:
    if name in METHODS:
        return name in plan.planned_methods()
    return name in variants.VARIANTS
