"""Write a profile's folder: every table, figure and verdict, and the gallery."""

from collections.abc import Iterator

from gmbm_utils.engine.core.files import write_text
from gmbm_utils.study.plan import HARDEST_Q, HEADLINE, PHOTOS, planned_datasets
from gmbm_utils.study.report import as_released, diagrams, result_plots, run_plots, samples
from gmbm_utils.study.report.claims import claims_page, gives_verdicts
from gmbm_utils.study.report.gallery import gallery, is_ours
from gmbm_utils.study.report.grid import DATASET_TITLES, title_on
from gmbm_utils.study.report.our_tables import beside_committed, comparison
from gmbm_utils.study.report.style import Plot
from gmbm_utils.study.report.tables import TABLES, table
from gmbm_utils.study.results import Key, Results
from gmbm_utils.study.study import Study


def _figures(study: Study, results: Results) -> Iterator[tuple[str, Plot]]:
    yield "figure_1", diagrams.suppression_geometry()
    yield "figure_2", diagrams.pipeline()
    yield "figure_s2", result_plots.attribute_shift(results)
    yield "accuracy_by_q", result_plots.accuracy_by_q(results)
    yield "paired_differences", result_plots.verdict_differences(results)
    yield "controls_bars", result_plots.control_differences(results)
    yield "trial_differences", result_plots.trial_differences(results)
    yield "release_curves", as_released.curves(results)
    yield "photographs", result_plots.photographs(results)
    yield "accuracy_against_cost", result_plots.accuracy_against_cost(results)
    yield "metrics_under_shift", result_plots.metrics_under_shift()
    yield "sba_variance", result_plots.gap_variance()
    note = result_plots.source_note(results, "q = 0.99, seed 0.")
    history = results.history(Key("fb-cmnist", HARDEST_Q, "abil", 0))
    if history is not None:
        yield "abil_dynamics", run_plots.abil_dynamics(history, ("background", "foreground"), note)

    # The rest need this machine's runs and data. Without them, the stored files stay as they are.
    titles = {name: title_on(results, "fb-cmnist", HARDEST_Q, name) for name in ("erm", "gmbm")}
    runs = {title: run for name, title in titles.items() if (run := study.cached_run(name))}
    if not runs:
        return
    photos = {
        DATASET_TITLES[name]: None if study.lacks(name) else study.dataset(name) for name in PHOTOS
    }
    yield "figure_s1", samples.all_datasets(study.dataset(), photos)
    yield "figure_s1a", samples.class_grid(study.dataset())
    yield "shortcut", samples.shortcut_story(study.dataset(), results)
    yield "tmp_mnist_samples", samples.class_grid(study.dataset("tmp-mnist"))
    if abil := study.cached_run("abil"):
        yield "attention_by_image", run_plots.attention_by_image(abil, study.dataset(), note)
    if len(runs) == 2 or not (study.folder / "embedding.png").exists():
        yield "accuracy_by_cell", run_plots.accuracy_by_cell(runs, note)
        yield "embedding", run_plots.embedding(runs, note=f"{note} t-SNE of 1,000 test features.")


def render(study: Study) -> None:
    """Draw everything from the stored results. Cells without a result read "not run"."""
    results = study.results
    for name in TABLES:
        table(name, results).save(study.folder / f"table_{name}")
    for name in sorted(set(results.rows["dataset"]) - planned_datasets()):
        comparison(results, name).save(study.folder / f"table_on_{name}")
    write_text(study.folder / "claims.md", claims_page(results, study.committed))
    for name, figure in _figures(study, results):
        figure.save(study.folder / name)
    page = study.workspace.figures / "README.md"
    if study.profile.name == "full" and (not page.exists() or is_ours(page)):
        write_text(page, gallery(results))


def closing_words(study: Study) -> str:
    """The headline table, and where the rest is."""
    results = study.results
    shown = table("headline", results)
    if not gives_verdicts(results):
        shown = beside_committed(results, study.committed, HEADLINE)
    return f"{shown}\n\nTables, figures and claims.md: {study.folder}"
