"""The authors' digit experiment: its table, its curves and its verdict."""

from typing import Any

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.training.loop import VALIDATION
from gmbm_utils.study import variants
from gmbm_utils.study.plan import DIGITS_AT_HARDEST
from gmbm_utils.study.report import lines, published
from gmbm_utils.study.report.grid import NOT_RUN, cell, provenance, seed_cell
from gmbm_utils.study.report.style import GREY, Plot, label, panels, style_of
from gmbm_utils.study.results import Results

# Table S1's, at q = 0.99.
PUBLISHED = {name: published.TABLES["s1"][name][2] for name in ("erm", "abil", "gmbm")}
STAGES = {"erm": "ERM", "abil": "First stage", "gmbm": "Both stages"}
_SEED_SPREAD = 5  # points, by which runs that differ only in their luck can differ
_LAST_EPOCHS = 5
# Each row: its title, its metric, and its method in each column.
_ROWS = [
    ("ERM", "unbiased", "erm-release", "erm-bridge", "erm"),
    ("First stage, mean", "unbiased", "abil-release", "abil-bridge", None),
    ("Both stages, mean", "unbiased", "gmbm-release", "gmbm-bridge", "badd"),
    ("The same, last epoch", "last_epoch:unbiased", "gmbm-release", "gmbm-bridge", None),
    ("First stage, attention", "unbiased", None, "abil-bridge-attention", "abil"),
    ("Both stages, attention", "unbiased", None, "gmbm-bridge-attention", "gmbm"),
]
_ROWS_BY_SEED = [
    ("ERM", "unbiased", "erm-release"),
    ("First stage", "unbiased", "abil-release"),
    ("Both stages", "unbiased", "gmbm-release"),
    ("The same, last epoch", "last_epoch:unbiased", "gmbm-release"),
    ("The same, λ = 0", "unbiased", "gmbm-release-lambda-0"),
    ("The same, printed penalty", "unbiased", "gmbm-release-printed"),
]


def scores(results: Results) -> Table:
    """From the paper's figure to ours: first another network, then another recipe."""
    rows = []
    for title, metric, *methods in _ROWS:
        printed = PUBLISHED.get(str(methods[0]).removesuffix("-release"))
        cells = [cell(results, *DIGITS_AT_HARDEST, x, metric) if x else "–" for x in methods]
        rows.append([title, f"{printed}" if printed and metric == "unbiased" else "–", *cells])
    columns = ["Published", "Their network and recipe", "Our network, their recipe", "Ours"]
    note = (
        f"Measured with the {results.profile} profile, as mean ± deviation over seeds. "
        f"{provenance(results, 'fb-cmnist')} Their recipe has 80 + 30 epochs, and keeps the second "
        "stage's best on validation digits. Ours has 6 + 3. ERM has the sampler in both. With our "
        "recipe, the mean is BAdd. A dash marks what was not planned."
    )
    caption = "The authors' released experiment at q = 0.99: unbiased accuracy (%)."
    return Table(caption, pd.DataFrame(rows, columns=["Method", *columns]), (note,))


def by_seed(results: Results) -> Table:
    """Each run on the authors' network, since its seeds differ by more than its second stages."""
    stored = (results.values(*DIGITS_AT_HARDEST, x, metric).index for _, metric, x in _ROWS_BY_SEED)
    seeds = sorted({0}.union(*stored))
    rows = [
        [title, *(seed_cell(results, *DIGITS_AT_HARDEST, method, metric, x) for x in seeds)]
        for title, metric, method in _ROWS_BY_SEED
    ]
    columns = ["Method", *(f"Seed {seed}" for seed in seeds)]
    records = results.records_of(*DIGITS_AT_HARDEST, "gmbm-release")
    note = f"Measured with the {results.profile} profile. {provenance(results, 'fb-cmnist')}"
    if kept := ", ".join(str(record["kept_epoch"]) for record in records):
        note += f" The epoch that validation kept for both stages, by seed: {kept}."
    first_stages = results.records_of(*DIGITS_AT_HARDEST, "abil-release")
    if devices := ", ".join(record["device_name"] for record in first_stages):
        note += f" The device of the first stage: {devices}."
    caption = "The authors' network, seed by seed: unbiased accuracy (%) at q = 0.99."
    return Table(caption, pd.DataFrame(rows, columns=columns), (note,))


def encoder_trials(results: Results) -> Table:
    rows = []
    for name, variant in variants.ENCODER_TRIALS.items():
        curves = _curves(results, name)
        score = f"{curves[0][-_LAST_EPOCHS:].mean():.1f}" if curves else NOT_RUN
        rows.append([variant.title, score])
    note = (
        f"From the {results.profile} profile, on one seed: the mean of the last {_LAST_EPOCHS} of "
        "20 epochs, on 6,000 training digits that were painted again. The long runs take the "
        "cheapest of those within a point of the best."
    )
    caption = "How to train the encoders, which the release leaves out."
    return Table(caption, pd.DataFrame(rows, columns=["Trial", "Validation accuracy (%)"]), (note,))


def verdict(results: Results) -> str:
    """Say whether the release gives the paper's three figures."""
    found = {x: results.values(*DIGITS_AT_HARDEST, f"{x}-release", "unbiased") for x in PUBLISHED}
    if not all(values.count() for values in found.values()):
        return f"Whether the release gives the paper's figures is not known: it is {NOT_RUN}."
    sentences = []
    for name, values in found.items():
        gap = values.mean() - PUBLISHED[name]
        side = f"{abs(gap):.1f} points {'above' if gap > 0 else 'below'}"
        agrees = "which luck can explain" if abs(gap) <= _SEED_SPREAD else "which is another figure"
        seeds = "one seed" if values.count() == 1 else f"{values.count()} seeds"
        sentences.append(
            f"{STAGES[name]}: {values.mean():.1f} on {seeds}, {side} the published "
            f"{PUBLISHED[name]}, {agrees}."
        )
    return "\n".join(sentences)


def _curves(results: Results, method: str) -> list[pd.Series]:
    return lines.curves(results, method, VALIDATION)


def curves(results: Results) -> Plot:
    """Each seed's validation accuracy by epoch, beside the published test scores."""
    note = (
        f"{results.profile.capitalize()} profile, q = 0.99. Each line is one seed, on 6,000 "
        "training digits painted again. The dashed lines are the paper's test scores."
    )
    figure, axes = panels(1, 2, (7.5, 3.4), note, sharey=True)
    for axis, suffix, title in zip(axes, ("release", "bridge"), ("Their", "Our"), strict=True):
        _draw_curves(axis, results, suffix)
        label(axis, f"{title} network", "epoch", legend=True)
        for name, figure_in_paper in PUBLISHED.items():
            axis.axhline(figure_in_paper, color=style_of(name)["color"], ls="--", lw=0.8)
            place = axis.get_yaxis_transform()
            axis.text(
                1.01,
                figure_in_paper,
                figure_in_paper,
                transform=place,
                size=8,
                color=GREY,
                va="center",
            )
        axis.set(xlim=(0, 110), ylim=(0, 90))
    axes[0].set_ylabel("validation accuracy (%)")
    return figure


def _draw_curves(axis: Any, results: Results, suffix: str) -> None:
    first_stage = max(map(len, _curves(results, f"abil-{suffix}")), default=0)
    for name, title in STAGES.items():
        start = first_stage if name == "gmbm" else 0
        for seed, curve in enumerate(_curves(results, f"{name}-{suffix}")):
            style = {"color": style_of(name)["color"], "label": None if seed else title}
            axis.plot(start + curve.index, curve, lw=1, **style)
