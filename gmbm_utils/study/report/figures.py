"""Every figure by its name: what it is drawn from, and how narrow it can be."""

from collections.abc import Callable
from dataclasses import dataclass

from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import MissingDataError
from gmbm_utils.study.plan import DIGITS_AT_HARDEST, WEDGES
from gmbm_utils.study.report import (
    as_released,
    diagrams,
    explanations,
    result_plots,
    run_plots,
    samples,
)
from gmbm_utils.study.report.grid import DATASET_TITLES, title_on
from gmbm_utils.study.report.style import Plot
from gmbm_utils.study.results import Key, Results
from gmbm_utils.study.study import Study

_COLUMN, _PAGE = 3.0, 6.0  # inches


@dataclass(frozen=True)
class Drawing:
    """`draw` takes the results, the study and, if the figure `has_rows`, perhaps some methods."""

    draw: Callable[..., Plot]
    narrowest: float = _COLUMN
    has_rows: bool = False
    needs_data: bool = False  # this machine's runs or datasets, and not just stored results


def _of_methods(plot: Callable[..., Plot]) -> Drawing:
    return Drawing(lambda results, _, *methods: plot(results, *methods), has_rows=True)


def _note(results: Results) -> str:
    return result_plots.source_note(results, "q = 0.99, seed 0.")


def _not_trained(study: Study) -> MissingDataError:
    return MissingDataError(
        "This figure needs runs that are not on this machine. Train them with: gmbm reproduce "
        f"--profile {study.profile.name} --only abil gsft"
    )


def _run(study: Study, method: str) -> Run:
    if (run := study.cached_run(method)) is None:
        raise _not_trained(study)
    return run


def _erm_and_gmbm(results: Results, study: Study) -> dict[str, Run]:
    return {title_on(results, *DIGITS_AT_HARDEST, x): _run(study, x) for x in ("erm", "gmbm")}


def _abil_dynamics(results: Results, study: Study) -> Plot:
    if (history := results.history(Key(*DIGITS_AT_HARDEST, "abil", 0))) is None:
        raise _not_trained(study)
    return run_plots.abil_dynamics(history, ("background", "foreground"), _note(results))


def _all_datasets(_: Results, study: Study) -> Plot:
    names = study.profile.celeba, "coco"
    photos = {DATASET_TITLES[x]: None if study.lacks(x) else study.dataset(x) for x in names}
    return samples.all_datasets(study.dataset(), photos)


def _attention(results: Results, study: Study) -> Plot:
    return run_plots.attention_by_image(_run(study, "abil"), study.dataset(), _note(results))


def _cells(results: Results, study: Study) -> Plot:
    return run_plots.accuracy_by_cell(_erm_and_gmbm(results, study), _note(results))


def _embedding(results: Results, study: Study) -> Plot:
    note = f"{_note(results)} t-SNE of 1,000 test features."
    return run_plots.embedding(_erm_and_gmbm(results, study), note=note)


_FROM_DATA: dict[str, Callable[[Results, Study], Plot]] = {
    "figure_s1": _all_datasets,
    "figure_s1a": lambda _, study: samples.class_grid(study.dataset()),
    "shortcut": lambda results, study: samples.shortcut_story(study.dataset(), results),
    "tmp_mnist_samples": lambda _, study: samples.class_grid(study.dataset("tmp-mnist")),
    "wedge_samples": lambda _, study: samples.class_grid(study.dataset(WEDGES[6])),
    "attention_by_image": _attention,
    "accuracy_by_cell": _cells,
    "embedding": _embedding,
}
FIGURES = {
    "figure_1": Drawing(lambda *_: diagrams.suppression_geometry()),
    "figure_2": Drawing(lambda *_: diagrams.pipeline(), _PAGE),
    "figure_s2": Drawing(lambda results, _: result_plots.attribute_shift(results)),
    "accuracy_by_q": _of_methods(result_plots.accuracy_by_q),
    "leads": _of_methods(result_plots.leads),
    "shortcuts_and_weights": Drawing(lambda results, _: explanations.shortcuts_plot(results)),
    "penalty_by_epoch": Drawing(lambda results, _: explanations.penalty_plot(results)),
    "paired_differences": _of_methods(result_plots.verdict_differences),
    "controls_bars": _of_methods(result_plots.control_differences),
    "trial_differences": _of_methods(result_plots.trial_differences),
    "photographs": _of_methods(result_plots.photographs),
    "accuracy_against_cost": _of_methods(result_plots.accuracy_against_cost),
    "release_curves": Drawing(lambda results, _: as_released.curves(results)),
    "metrics_under_shift": Drawing(lambda *_: result_plots.metrics_under_shift()),
    "sba_variance": Drawing(lambda *_: result_plots.gap_variance(), _PAGE),
    "abil_dynamics": Drawing(_abil_dynamics),
    **{name: Drawing(draw, _PAGE, needs_data=True) for name, draw in _FROM_DATA.items()},
}
