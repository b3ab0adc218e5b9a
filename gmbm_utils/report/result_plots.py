"""Plots drawn from `results.csv` and from the simulations."""

from collections.abc import Iterable

import numpy as np

from gmbm_utils.paper import theory, variants
from gmbm_utils.paper.plan import HARDEST_Q, HEADLINE
from gmbm_utils.paper.results import DATA_ONLY, Results
from gmbm_utils.report import published
from gmbm_utils.report.grid import provenance
from gmbm_utils.report.style import (
    BLUE,
    GREY,
    MARKERS,
    METHOD_STYLES,
    ORANGE,
    PALETTE,
    Plot,
    label,
    panels,
)


def source_note(results: Results, detail: str) -> str:
    return f"{results.profile.capitalize()} profile. {provenance(results, 'fb-cmnist')} {detail}"


def accuracy_by_q(results: Results) -> Plot:
    """Ours and the paper's, in separate panels."""
    note = source_note(results, "Each small dot is one seed.")
    figure, (ours, theirs) = panels(1, 2, note=note, sharey=True, sharex=True)
    for method in HEADLINE:
        style = METHOD_STYLES[method] | {"label": variants.title(method)}
        seeds = [results.values("fb-cmnist", q, method, "unbiased") for q in published.QS]
        if any(len(values) for values in seeds):
            ours.plot([values.mean() for values in seeds], **style)
        for x, values in enumerate(seeds):
            ours.scatter([x + 0.07] * len(values), values, s=6, color=style["color"])
        if method in published.TABLES["3"]:
            theirs.plot(published.TABLES["3"][method], ls="--", mfc="white", **style)
    ours.set_xticks(range(3), [f"{q:.2f}" for q in published.QS])
    ours.set_ylim(15, 101)
    for axis in (ours, theirs):
        axis.grid(axis="y", alpha=0.25)
    label(ours, "Measured here", "bias ratio q", "unbiased accuracy (%)", legend=True)
    label(theirs, "Published", "bias ratio q", legend=True)
    return figure


def method_bars(results: Results, methods: Iterable[str]) -> Plot:
    """Unbiased accuracy at q = 0.99, a bar per method that was run."""
    scores = {name: results.values("fb-cmnist", HARDEST_Q, name, "unbiased") for name in methods}
    scores = {name: values for name, values in scores.items() if len(values)}
    note = source_note(results, "q = 0.99. Each dot is one seed.")
    figure, (axis,) = panels(size=(7.5, 1.2 + 0.28 * len(scores)), note=note)
    for y, (name, values) in enumerate(scores.items()):
        axis.barh(y, values.mean(), color=METHOD_STYLES.get(name, {"color": "#BBBBBB"})["color"])
        axis.scatter(values, [y] * len(values), s=8, color="black", zorder=3)
        axis.text(values.max() + 1.5, y, f"{values.mean():.1f}", va="center", size=8)
    axis.set_yticks(range(len(scores)), [variants.title(name) for name in scores])
    axis.set(xlim=(0, 105), ylim=(len(scores) - 0.4, -0.6))
    label(axis, x="unbiased accuracy (%)")
    return figure


def accuracy_against_cost(results: Results) -> Plot:
    methods = ["ceiling", "gmbm-plus", "plus-short", "logit-adjustment-long", "logit-adjustment"]
    methods += ["gmbm-long", "gmbm", "badd", "erm", "group-dro"]
    figure, (axis,) = panels(
        size=(7.5, 3.8), note=source_note(results, "q = 0.99; means over seeds.")
    )
    for method, colour, marker in zip(methods, reversed(PALETTE), reversed(MARKERS), strict=True):
        cost, score = (
            results.values("fb-cmnist", HARDEST_Q, method, m) for m in ("core_seconds", "unbiased")
        )
        if len(score):
            style = METHOD_STYLES.get(method, {"color": colour, "marker": marker, "mfc": "white"})
            name = f"{variants.title(method)} ({len(score)} seed{'s' * (len(score) > 1)})"
            axis.plot(cost.mean(), score.mean(), ls="", ms=8, mew=1.5, label=name, **style)
    axis.set_xlim(0, 1.05 * axis.get_xlim()[1])
    axis.grid(alpha=0.25)
    label(axis, x="training cost (core-seconds)", y="unbiased accuracy (%)")
    if axis.has_data():
        figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def attribute_shift(results: Results) -> Plot:
    """Figure S2."""
    note = (
        "From CelebA's attribute table. The custom set is drawn from the whole table, as in the "
        "paper."
    )
    figure, axes = panels(1, 2, note=note, sharey=True)
    tests = {"original": "(a) Random 70/30 split", "custom": "(b) Custom test set"}
    for axis, (test, title) in zip(axes, tests.items(), strict=True):
        for offset, name, part, colour in (
            (-0.2, "train", "train", BLUE),
            (0.2, "test", test, ORANGE),
        ):
            counts = np.array(
                list(results.family("celeba", None, DATA_ONLY, f"count_{part}").values())
            )
            if len(counts):
                name = f"{name}, {counts.sum():,.0f} images"
                axis.bar(
                    np.arange(4) + offset,
                    100 * counts / counts.sum(),
                    0.4,
                    color=colour,
                    label=name,
                )
        axis.set_xticks(range(4), ["neither", "makeup", "lipstick", "both"])
        label(axis, title, y="share of images (%)" if test == "original" else "", legend=True)
    return figure


def metrics_under_shift() -> Plot:
    note = (
        "Simulated labels, one seed: 60,000 for training at q = 0.99 and 10,000 for each test set."
    )
    figure, axes = panels(1, 2, note=note)
    scores = theory.metrics_under_shift()
    for axis, metric, title in zip(
        axes, ("base", "sba"), ("Base MABA (release)", "SBA"), strict=True
    ):
        for (name, rows), colour, marker in zip(
            scores.groupby("classifier"), (ORANGE, BLUE), "so", strict=True
        ):
            axis.plot(rows["test q"], rows[metric], color=colour, marker=marker, label=name)
        axis.invert_xaxis()
        label(axis, title, "test set's q (shift grows to the right)", "points", legend=True)
    return figure


def gap_variance() -> Plot:
    figure, (axis,) = panels(
        size=(7.5, 3.4), note="Simulated: 20,000 draws a size, one seed, 10% errors."
    )
    variances = theory.gap_variances()
    for (a, slope), colour, marker in zip(
        theory.slopes(variances).items(), PALETTE, MARKERS, strict=False
    ):
        name = f"a = {a:g}{' (SBA)' if a == 0.5 else ''}: slope {round(slope, 1) + 0:.1f}"
        axis.loglog(variances[a], color=colour, marker=marker, label=name, lw=3 if a == 0.5 else 1)
    axis.grid(alpha=0.25, color=GREY)
    label(axis, x="group size N", y=r"Var[$N^{-a}\,\Delta$]", legend=True)
    return figure
