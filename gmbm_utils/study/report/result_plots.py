"""Plots drawn from `results.csv` and from the simulations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns

from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.errors import InputError
from gmbm_utils.study import theory, variants
from gmbm_utils.study.plan import (
    FIRST_LOOK,
    HARDEST_Q,
    ON_TUNED_PHOTOS,
    PAPERS_BASELINES,
    TUNED_UTKFACE,
    WITHOUT_LABELS,
    celeba_of,
    stored_q,
)
from gmbm_utils.study.report import published
from gmbm_utils.study.report.grid import provenance, title_on
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.our_tables import TIMED, clock
from gmbm_utils.study.report.stored import Place
from gmbm_utils.study.report.style import (
    BLUE,
    GREY,
    MARKERS,
    ORANGE,
    PALETTE,
    Plot,
    dodges,
    label,
    means_and_seeds,
    panels,
    style_of,
)
from gmbm_utils.study.results import DATA_ONLY, Results

_ON_PHOTOGRAPHS = (
    "erm", "erm-sampler", "gmbm", "badd", "bc-bb", "group-dro", "abil-per-value",
    "erm-linear", "dfr", "auto", "auto-tenth", "lff", "xrm", "unlabelled",
)  # fmt: skip


def source_note(results: Results, detail: str) -> str:
    """Say which profile and data a figure comes from."""
    return f"{results.profile.capitalize()} profile. {provenance(results, 'fb-cmnist')} {detail}"


def _by_method(
    results: Results, methods: Iterable[str], metric: str, dataset: str = "fb-cmnist"
) -> dict[str, pd.Series]:
    return {name: results.values(dataset, stored_q(dataset), name, metric) for name in methods}


def accuracy_by_q(results: Results, methods: Sequence[str] = FIRST_LOOK) -> Plot:
    """Plot unbiased accuracy against q: ours in one panel, and the paper's in another."""
    note = source_note(results, "Each small dot is one seed. Methods are set a little apart.")
    figure, (ours, theirs) = panels(1, 2, note=note, sharey=True, sharex=True)
    for method, shift in zip(methods, dodges(len(methods)), strict=True):
        style: dict[str, Any] = style_of(method)
        places = np.arange(len(published.QS)) + shift
        seeds = [results.values("fb-cmnist", q, method, "unbiased") for q in published.QS]
        if any(map(len, seeds)):
            title = title_on(results, "fb-cmnist", HARDEST_Q, method)
            means_and_seeds(ours, places, seeds, label=title, **style)
        if method in published.TABLES["3"]:
            dashed = {"label": variants.title(method), "ls": "--", "mfc": "white", "ms": 4}
            theirs.plot(places, published.TABLES["3"][method], **style, **dashed)
    ours.set_xticks(range(3), [f"{q:.2f}" for q in published.QS])
    ours.set_ylim(15, 101)
    for axis in (ours, theirs):
        axis.grid(axis="y", alpha=0.25)
    label(ours, "Measured here", "bias ratio q", "unbiased accuracy (%)", legend=True)
    label(theirs, "Published", "bias ratio q", legend=True)
    return figure


def accuracy_against_cost(results: Results, methods: Sequence[str] = TIMED) -> Plot:
    """A row per method: its accuracy, and beside it the time that it took."""
    note = source_note(results, "q = 0.99. Each dot is one seed.")
    figure, axes = panels(1, 2, (7.5, 2.8), note, sharey=True)
    measures = [("unbiased", "Unbiased accuracy (%)"), clock(results)]
    for axis, (metric, title) in zip(axes, measures, strict=True):
        _dots(axis, _by_method(results, methods, metric))
        label(axis, x=title)
        axis.set_yticklabels([title_on(results, "fb-cmnist", HARDEST_Q, name) for name in methods])
    axes[1].set_xlim(left=0)
    return figure


def _dots(axis: Any, scores: dict[str, pd.Series]) -> None:
    """Draw each method's seeds in a row, with a bar at their mean."""
    if any(map(len, scores.values())):
        palette = [style_of(name)["color"] for name in scores]
        shared = {"data": pd.DataFrame(scores), "orient": "h", "palette": palette, "ax": axis}
        sns.stripplot(**shared, jitter=False, size=3.5, alpha=0.6)
        sns.pointplot(**shared, errorbar=None, linestyle="none", marker="|", ms=11, mew=2)
    axis.set_yticks(range(len(scores)), [variants.title(name) for name in scores])
    axis.set_ylim(len(scores) - 0.4, -0.6)
    axis.grid(alpha=0.25)


def photographs(results: Results, methods: Sequence[str] = _ON_PHOTOGRAPHS) -> Plot:
    """The worst groups on our two benchmarks, with bias labels and without."""
    panel = {
        "utkface": ("worst_group", "UTKFace: worst of 8 groups"),
        "celeba-blond": ("worst_group:Male", "Blond hair: worst group for Male"),
    }
    note = f"{_sizes_note(results, panel)} Dots are seeds, and bars their means."
    figure, axes = panels(1, 2, (7.5, 4.4), note, sharey=True)
    for axis, (dataset, (metric, title)) in zip(axes, panel.items(), strict=True):
        _dots(axis, _by_method(results, methods, metric, dataset))
        label(axis, title, "accuracy (%)")
        axis.set_xlim(0, 100)
        axis.set_yticks(range(len(methods)), [_with_labels_used(name) for name in methods])
    return figure


def _with_labels_used(method: str) -> str:
    return variants.title(method) + (" (no bias labels)" if method in WITHOUT_LABELS else "")


def paired_differences(
    results: Results,
    blocks: Mapping[str, Sequence[Pair]],
    methods: Sequence[str] | None = None,
    source: str = "",
    printed: Mapping[Pair, float] | None = None,
) -> Plot:
    """Draw a forest plot, with a panel for each block so that small effects get their own scale.

    With `methods`, only the pairs among those are kept. `printed` holds the paper's leads.
    """
    if methods is not None:
        among = {
            title: [pair for pair in pairs if {pair.method, pair.rival} <= set(methods)]
            for title, pairs in blocks.items()
        }
        if not (blocks := {title: pairs for title, pairs in among.items() if pairs}):
            raise InputError("This figure compares no two of those methods. Name both of a pair.")
    source = source or source_note(results, "q = 0.99.")
    note = f"{source} Bars are 95% intervals over matched seeds."
    note += " Diamonds are the paper's leads." if printed else ""
    heights = [len(pairs) + 0.8 for pairs in blocks.values()]
    size = (7.5, 0.4 + 0.55 * len(blocks) + 0.21 * sum(heights))
    figure, axes = panels(len(blocks), 1, size, note, height_ratios=heights)
    for axis, (title, pairs) in zip(axes, blocks.items(), strict=True):
        names = []
        for y, pair in enumerate(pairs):
            found = pair.difference(results)
            seeds = f" ({found.seeds} seeds)" if found else f": {pair.lack(results)}"
            names.append(" − ".join(pair.titles(results)) + seeds)
            if printed and pair in printed:
                axis.plot(printed[pair], y - 0.3, "D", ms=4, color=ORANGE)
            if found:
                colour = BLUE if found.is_resolved else GREY
                axis.plot([found.low, found.high], [y, y], color=colour)
                axis.plot(
                    found.gain,
                    y,
                    "o",
                    ms=5,
                    color=colour,
                    mfc=colour if colour == BLUE else "white",
                )
        axis.axvline(0, color="black", lw=0.7)
        axis.set_yticks(range(len(pairs)), names)
        axis.set_ylim(len(pairs) - 0.3, -0.7)
        axis.grid(axis="x", alpha=0.25)
        axis.set_title(title, fontsize=9, loc="left")
    axes[-1].set_xlabel("difference in accuracy (points); hollow is unresolved")
    return figure


def verdict_differences(results: Results, methods: Sequence[str] | None = None) -> Plot:
    """Plot the paired differences behind the verdicts on digits."""
    rivals = ["erm", *PAPERS_BASELINES, "badd", "logit-adjustment"]
    return paired_differences(
        results,
        {
            "Against other methods": [Pair("gmbm", rival) for rival in rivals],
            "The fusion rule": [Pair("gmbm", m) for m in (*variants.WEIGHTINGS, "gmbm-mean")],
            "The second stage": [
                Pair("gmbm", "abil"),
                Pair("gmbm-lambda-release", "abil"),
                Pair("gmbm", "gmbm-lambda-0"),
            ],
        },
        methods,
    )


def control_differences(results: Results, methods: Sequence[str] | None = None) -> Plot:
    """Plot what each reading of the method and each part of the recipe changes."""
    readings = [name for name in variants.GSFT_READINGS if name.startswith("gmbm-lambda")]
    whole = [name for name in variants.GSFT_READINGS if name not in readings]
    return paired_differences(
        results,
        {
            "Readings of ABIL": [Pair(name, "gmbm") for name in variants.ABIL_READINGS],
            "The penalty's weight": [Pair(name, "abil") for name in ("gmbm", *readings)],
            "Tuning every layer": [Pair(name, "abil") for name in whole],
            "The recipe": [Pair(name, "gmbm") for name in variants.RECIPE_STUDY if "gmbm" in name],
        },
        methods,
    )


def leads(results: Results, methods: Sequence[str] | None = None) -> Plot:
    """Plot GMBM's leads on the paper's three datasets, beside the published ones."""
    datasets = {"fb-cmnist": "3", celeba_of(results.profile): "4", "coco": "5"}
    rivals = ("erm", "badd", "logit-adjustment", "abil")
    blocks = {
        Place(name, stored_q(name)).title: [Pair("gmbm", rival, name) for rival in rivals]
        for name in datasets
    }
    printed = {
        Pair("gmbm", rival, name): published.lead(number, rival)
        for name, number in datasets.items()
        for rival in rivals[:2]
    }
    return paired_differences(results, blocks, methods, _sizes_note(results, datasets), printed)


def trial_differences(results: Results, methods: Sequence[str] | None = None) -> Plot:
    """Plot the paired differences on UTKFace, with every layer fine-tuned."""
    pairs = [("gmbm", "erm"), ("badd", "erm"), ("logit-adjustment", "erm"), ("gmbm", "badd")]
    blocks = {
        Place(name, None).column().title: [Pair(*x, name, BENCHMARKS[name].metric) for x in pairs]
        for name in TUNED_UTKFACE
    }
    return paired_differences(results, blocks, methods, _sizes_note(results, TUNED_UTKFACE))


def trial_curves(results: Results) -> Plot:
    """Each seed's training loss. A second stage goes on from the first stage's last epoch."""
    datasets = (celeba_of(results.profile), *TUNED_UTKFACE)
    figure, axes = panels(1, len(datasets), note=_sizes_note(results, datasets), sharey=True)
    for axis, dataset in zip(axes, datasets, strict=True):
        for method in ON_TUNED_PHOTOS:
            for seed, record in enumerate(results.records_of(dataset, None, method)):
                history, parent = record["history"], record["spec"]["parent"]
                epochs = np.add(
                    history["epoch"],
                    parent["recipe"]["epochs"] if method in ("badd", "gmbm") else 0,
                )
                title = "" if seed else variants.title(method)
                axis.plot(
                    epochs,
                    history.get("main_loss", history["loss"]),
                    **style_of(method),
                    ms=3,
                    lw=0.8,
                    label=title,
                )
        axis.set_ylim(0, 0.7)  # guessing has 0.69
        label(axis, BENCHMARKS[dataset].title, "epoch", legend=dataset == datasets[0])
    axes[0].set_ylabel("training loss")
    return figure


def _sizes_note(results: Results, datasets: Iterable[str]) -> str:
    sizes = " ".join(provenance(results, dataset) for dataset in datasets)
    return f"{results.profile.capitalize()} profile. {sizes}"


def attribute_shift(results: Results) -> Plot:
    """Draw Figure S2: CelebA's groups in training, and in two test sets."""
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
    """Plot MABA and SBA of two fixed classifiers as the test set shifts."""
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
    """Plot the variance of a weighted gap against the group's size."""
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
