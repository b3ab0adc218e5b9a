"""Any table or figure of the gallery, cut to some rows and to a width, for a reader's paper."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError, check_choice
from gmbm_utils.study import variants
from gmbm_utils.study.plan import DIGITS_AT_HARDEST
from gmbm_utils.study.profiles import PROFILES
from gmbm_utils.study.report import tables
from gmbm_utils.study.report.figures import FIGURES
from gmbm_utils.study.report.grid import PUBLISHED, title_on
from gmbm_utils.study.report.style import Plot
from gmbm_utils.study.results import Results
from gmbm_utils.study.study import Study, each_once

_WIDEST = 20  # inches; a larger number is probably in points


def table(
    name: str | int,
    results: Results | None = None,
    *,
    rows: Sequence[str] | None = None,
    width: float | None = None,
) -> Table:
    """Give one of the gallery's tables.

    Parameters
    ----------
    name : int or str
        The paper's number, such as 3 or "s1", or the name of one of ours, such as "controls".
    results : Results, optional
        Such as a study's `results`. The default is the committed ones, which need a clone.
    rows : list of str, optional
        The rows to keep, by their methods' names or their titles. Each keeps its published row.
    width : float, optional
        In inches. The LaTeX wraps its cells to fit, and its type stays the same size.

    Returns
    -------
    Table
        Its `save` writes Markdown, CSV and LaTeX.

    Examples
    --------
    >>> table(3, rows=["badd", "gmbm"], width=3.3).frame["Method"].tolist()
    ['BAdd', 'Published: BAdd', 'GMBM', 'Published: GMBM']
    """
    results = results or _committed()
    found = tables.table(str(name).lower().removeprefix("table_"), results)
    if rows is not None:
        found = _keep_rows(found, each_once("rows", rows), results)
    if width is not None:
        _check_width(width, found.narrowest())
    return replace(found, width=width)


def figure(
    name: str | int,
    results: Results | None = None,
    *,
    rows: Sequence[str] | None = None,
    width: float | None = None,
) -> Plot:
    """Draw one of the gallery's figures.

    Parameters
    ----------
    name : int or str
        The paper's number, such as 1 or "s2", or a file's name in figures/full, such as
        "accuracy_by_q".
    results : Results, optional
        Such as a study's `results`. The default is the committed ones, which need a clone.
    rows : list of str, optional
        In a figure that compares methods, the names of those to show.
    width : float, optional
        In inches. Its panels are stacked if need be, and its type stays at 7 points or more.

    Returns
    -------
    matplotlib.figure.Figure
        Its `save(stem)` writes a PNG and a PDF.

    Examples
    --------
    >>> float(figure("accuracy_by_q", rows=["erm", "gmbm"], width=3.3).get_figwidth())
    3.3
    """
    name = str(name).lower()
    name = f"figure_{name}" if f"figure_{name}" in FIGURES else name
    check_choice("figure", name, FIGURES)
    drawing, results = FIGURES[name], results or _committed()
    if width is not None:
        _check_width(width, drawing.narrowest)
    study = Study(results.profile if results.profile in PROFILES else "full")  # type: ignore[arg-type]
    if rows is None:
        plot = drawing.draw(results, study)
    elif drawing.has_rows:
        methods = each_once("rows", rows)
        for method in methods:
            check_choice("rows", method, sorted(set(results.rows["method"])))
        plot = drawing.draw(results, study, methods)
    else:
        raise InputError(f"{name} does not compare methods, so it has no rows to choose.")
    if width is not None:
        plot.set_width(width)
    return plot


def _committed() -> Results:
    results = Results(Workspace.locate().committed)
    if results.rows.empty:
        raise InputError(
            "The committed results are in a clone, and not in the package. Give them as "
            'Results(Path("CLONE/figures/full")), or give a study\'s `results`.'
        )
    return results


def _check_width(width: float, narrowest: float) -> None:
    if not narrowest <= width <= _WIDEST:
        least = math.ceil(10 * narrowest) / 10
        raise InputError(f"width is in inches, and here from {least} to {_WIDEST}, not {width:g}.")


def _keep_rows(whole: Table, rows: list[str], results: Results) -> Table:
    titles = whole.frame.iloc[:, 0].str.removeprefix(PUBLISHED)
    wanted: set[str] = set()
    for row in rows:
        known = {row}
        if row in variants.VARIANTS:
            known |= {variants.title(row), title_on(results, *DIGITS_AT_HARDEST, row)}
        if known.isdisjoint(titles):
            check_choice("rows", row, list(titles.unique()))
        wanted |= known
    kept = titles.index[titles.isin(wanted)]
    frame = whole.frame.loc[kept].reset_index(drop=True)
    above = int((kept < (whole.rule_before or len(titles))).sum())
    measured = frame[:above][~frame.iloc[:above, 0].str.startswith(PUBLISHED)]
    bold = {
        (row, column)
        for column in {column for _, column in whole.bold}
        for row in _highest(measured.iloc[:, column])
    }
    rule_before = above if 0 < above < len(frame) else None
    return replace(whole, frame=frame, bold=frozenset(bold), rule_before=rule_before)


def _highest(cells: pd.Series) -> list[int]:
    """Find the rows with the highest mean, if several cells have one."""
    means = cells.str.extract(r"^([\d.]+)(?: |$)")[0].astype(float)
    return list(means.index[means == means.max()]) if means.count() > 1 else []
