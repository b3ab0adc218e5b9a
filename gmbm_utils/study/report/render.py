"""Write a profile's folder: every table, figure and verdict, and the gallery."""

from contextlib import suppress

from gmbm_utils.engine.core.files import write_text
from gmbm_utils.errors import MissingDataError
from gmbm_utils.study.plan import FIRST_LOOK, planned_datasets
from gmbm_utils.study.report.claims import claims_page, gives_verdicts
from gmbm_utils.study.report.figures import FIGURES
from gmbm_utils.study.report.gallery import gallery, is_ours
from gmbm_utils.study.report.our_tables import beside_committed, comparison
from gmbm_utils.study.report.tables import TABLES, table
from gmbm_utils.study.study import Study


def render(study: Study) -> None:
    """Draw everything from the stored results. Cells without a result read "not run"."""
    results = study.results
    for name in TABLES:
        table(name, results).save(study.folder / f"table_{name}")
    for name in filter(results.data_used, sorted({*results.rows["dataset"]} - planned_datasets())):
        comparison(results, name).save(study.folder / f"table_on_{name}")
    write_text(study.folder / "claims.md", claims_page(results, study.committed))
    # Without this machine's runs, nothing is downloaded, and the stored files stay as they are.
    has_runs = any(map(study.cached_run, ("erm", "gmbm")))
    for name, drawing in FIGURES.items():
        if has_runs or not drawing.needs_data:
            with suppress(MissingDataError):
                drawing.draw(results, study).save(study.folder / name)
    page = study.workspace.figures / "README.md"
    if study.profile.name == "full" and (not page.exists() or is_ours(page)):
        write_text(page, gallery(results))


def closing_words(study: Study) -> str:
    """The headline table, and where the rest is."""
    results = study.results
    shown = table("headline", results)
    if not gives_verdicts(results):
        shown = beside_committed(results, study.committed, FIRST_LOOK)
    return f"{shown}\n\nTables, figures and claims.md: {study.folder}"
