"""The rows and columns that tables share."""

from collections.abc import Iterable, Sequence

from gmbm_utils.methods import METHODS
from gmbm_utils.paper import plan, variants
from gmbm_utils.paper.results import Results
from gmbm_utils.report.grid import Line
from gmbm_utils.report.published import QS

ATTRIBUTES = {
    "celeba": {"Wearing_Lipstick": "Lipstick", "Heavy_Makeup": "Makeup"},
    "coco": {"sports": "Sports", "kitchen": "Kitchen"},
    "fb-cmnist": {"background": "Background", "foreground": "Foreground"},
}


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
    titles: dict[str, str] = {}
    for column in columns:
        titles |= results.titles(
            column.address.get("dataset", "fb-cmnist"), column.address.get("q")
        )
    return [
        Line(title, {"method": name}) for name, title in titles.items() if not _is_planned(name)
    ]


def _is_planned(name: str) -> bool:
    if name in METHODS:
        return name in plan.planned_methods()
    return name in variants.VARIANTS
