"""The tables and figures that explain GMBM's parts: many shortcuts, and the penalty's controls."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.datasets.many_shortcuts import STRENGTHS, WEDGES
from gmbm_utils.study import plan, variants
from gmbm_utils.study.report.grid import Line, cell, grid, provenance
from gmbm_utils.study.report.lines import Pair, curves, lead_rows, method_rows
from gmbm_utils.study.report.result_plots import source_note
from gmbm_utils.study.report.style import (
    BLUE,
    GREY,
    RED,
    Plot,
    dodges,
    label,
    means_and_seeds,
    panels,
    style_of,
)
from gmbm_utils.study.results import Results

_WEDGE_LEADS = [
    ("abil", "erm"), ("abil", "abil-mean"), ("abil-sharpened", "abil-mean"),
    ("gmbm", "abil"), ("gmbm", "logit-adjustment"),
]  # fmt: skip
_STRENGTHS = f"The k shortcuts have the first k of the strengths {str(STRENGTHS)[1:-1]}."
# Each control, and the same second stage with no penalty.
UNPENALISED = {
    "gmbm": "gmbm-lambda-0",
    "gmbm-lambda-100": "gmbm-lambda-0",
    "gmbm-all-layers-100": "gmbm-all-layers-0",
} | {
    name: "head-all-0" if "-all-" in name else "gmbm-lambda-0"
    for name in variants.PENALTY_CONTROLS
    if name != "head-all-0"
}


def many_shortcuts(results: Results) -> Table:
    columns = [
        Line(f"k = {k}", {"dataset": name, "metric": "unbiased"}) for k, name in plan.WEDGES.items()
    ]
    caption = "Many shortcuts: unbiased accuracy (%) on digits over k coloured wedges, and leads."
    note = f"{_STRENGTHS} No method has the sampler."
    scores = grid(results, caption, "Method", method_rows(plan.ON_WEDGES), columns, notes=[note])
    leads = lead_rows(results, _WEDGE_LEADS, columns)
    frame = pd.DataFrame([*scores.frame.to_numpy(), *leads], columns=scores.frame.columns)
    return replace(scores, frame=frame, rule_before=len(plan.ON_WEDGES))


def partly_labelled(results: Results) -> Table:
    address = {"dataset": plan.WEDGES[4]}
    columns = [Line("Accuracy", address | {"metric": "accuracy"})] + [
        Line(f"Pull of {strength}", address | {"metric": f"pull:{name}"})
        for strength, name in sorted(zip(STRENGTHS[:4], WEDGES, strict=False), reverse=True)
    ]
    rows = method_rows(["erm", *variants.PARTLY_LABELLED])
    rows.insert(1, Line("ABIL, all four labelled", {"method": "abil"}))
    note = (
        "Shortcuts are named by their strengths. A shortcut's pull is how often the answer is the "
        "class that its colour points to, among the test digits of other classes. A detached "
        "encoder learns from its shortcut's label alone, and not from the class."
    )
    caption = "Labelling only some of four shortcuts (%)."
    return grid(results, caption, "Method", rows, columns, notes=[note])


def penalty_controls(results: Results) -> Table:
    rows = [
        [
            variants.title(name),
            cell(results, *plan.DIGITS_AT_HARDEST, name, "unbiased"),
            *(Pair(name, rival).shown(results) for rival in (unpenalised, "abil")),
        ]
        for name, unpenalised in UNPENALISED.items()
    ]
    header = ["Second stage", "Unbiased", "Lead over no penalty", "Lead over the first stage"]
    note = (
        "The paper's penalty is ((p − y) · W l)². The unit-error penalty scales p − y to length 1, "
        "and the head penalty drops it. Of four decades, λ = 0.001 did best on development digits."
    )
    caption = "The paper's penalty, and two that a good fit does not remove."
    return Table(
        caption, pd.DataFrame(rows, columns=header), (source_note(results, "q = 0.99."), note)
    )


def attention_weights(results: Results, method: str, k: int) -> list[pd.Series]:
    """Each shortcut's mean weight in the last epoch, by seed."""
    metrics = (f"attention_{j}_last" for j in range(1, k + 1))
    return [results.values(plan.WEDGES[k], None, method, metric) for metric in metrics]


def shortcuts_plot(results: Results) -> Plot:
    """Plot accuracy against the number of shortcuts, and their weights against their strengths."""
    most = max(plan.WEDGES)
    note = (
        f"{results.profile.capitalize()} profile. {provenance(results, plan.WEDGES[most])} Each "
        "small dot is one seed. The dashed line is an equal share."
    )
    figure, (left, right) = panels(1, 2, note=note)
    methods = plan.ON_WEDGES[:-1]
    for method, shift in zip(methods, dodges(len(methods)), strict=True):
        seeds = [results.values(name, None, method, "unbiased") for name in plan.WEDGES.values()]
        if any(map(len, seeds)):
            style = style_of(method) | {"label": variants.title(method)}
            means_and_seeds(left, np.add(list(plan.WEDGES), shift), seeds, **style)
    left.set_xticks(list(plan.WEDGES))
    label(left, "Accuracy", "number of shortcuts", "unbiased accuracy (%)", legend=True)
    order = np.argsort(STRENGTHS[:most])
    for method in ("abil", "abil-sharpened"):
        if any(map(len, weights := attention_weights(results, method, most))):
            style = style_of(method) | {"label": variants.title(method)}
            means_and_seeds(right, np.take(STRENGTHS, order), [weights[j] for j in order], **style)
    label(right, f"Attention among {most}", "strength", "mean weight", legend=True)
    right.axhline(1 / most, color=GREY, ls="--", lw=0.8)
    right.set_ylim(bottom=0)
    return figure


def by_epoch(results: Results, method: str) -> pd.DataFrame:
    """A second stage's penalty, with a row for each epoch and a column for each seed."""
    return pd.DataFrame(curves(results, method, "penalty")).T


def penalty_plot(results: Results) -> Plot:
    """Plot the paper's penalty and our head penalty by epoch, with λ = 0 and above."""
    note = source_note(results, "q = 0.99, every layer tuned. Each small dot is one seed.")
    figure, axes = panels(1, 2, (7.5, 2.9), note)
    runs = {
        "The paper's penalty": {"gmbm-all-layers-0": GREY, "gmbm-all-layers-100": BLUE},
        "The head penalty": {"head-all-0": GREY, "head-all-0.1": RED},
    }
    for axis, (title, colours) in zip(axes, runs.items(), strict=True):
        for (method, colour), shift in zip(colours.items(), dodges(2), strict=True):
            _draw_penalty(axis, by_epoch(results, method), shift, colour, variants.title(method))
        label(axis, title, "epoch of the second stage", "mean penalty, before λ", legend=True)
        axis.set_ylim(bottom=0)
    return figure


def _draw_penalty(axis: Any, values: pd.DataFrame, shift: float, colour: str, title: str) -> None:
    if not values.empty:
        seeds, weight = [row for _, row in values.iterrows()], title.rpartition(", ")[2]
        means_and_seeds(axis, values.index + shift, seeds, color=colour, marker="o", label=weight)
        axis.set_xticks(values.index)
