"""Tables and figures, cut to a reader's rows and width."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib.text import Text

from gmbm_utils import InputError, Results, figure, table
from gmbm_utils.study.report.figures import FIGURES

RESULTS = Results(Path(__file__).parents[2] / "figures/full")
PAPER = r"""\documentclass[twocolumn]{article}\usepackage{array,booktabs,graphicx}\begin{document}
Table~\ref{tab:gmbm-3}. \input{narrow}\input{whole}
\begin{figure}\centering\includegraphics{plot.pdf}\caption{Ours}\end{figure}\end{document}"""


def test_chosen_rows_keep_their_cells_and_their_published_figures():
    whole, part = table(3, RESULTS), table(3, RESULTS, rows=["erm", "BAdd"])
    titles = ["ERM with the sampler", "Published: ERM", "BAdd", "Published: BAdd"]
    assert part.frame.set_index("Method").equals(whole.frame.set_index("Method").loc[titles])


def test_bold_marks_the_best_of_the_chosen_rows():
    assert table(3, RESULTS, rows=["erm", "end"]).bold == {(2, 1), (2, 2), (2, 3)}
    assert not table(3, RESULTS, rows=["erm"]).bold


def test_a_figure_shows_only_the_chosen_methods():
    legend = figure("accuracy_by_q", RESULTS, rows=["badd", "gmbm"]).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["BAdd", "GMBM"]
    (axis,) = figure("paired_differences", RESULTS, rows=["badd", "gmbm"]).axes
    assert [text.get_text()[:11] for text in axis.get_yticklabels()] == ["GMBM − BAdd"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: table(3, RESULTS, rows=["gmbn"]), "cannot be 'gmbn'.*GMBM"),
        (lambda: table(3, RESULTS, width=240), "in inches"),
        (lambda: table(3, RESULTS, width=1), "in inches"),
        (lambda: figure(2, RESULTS, width=3.3), "from 6.0"),
        (lambda: figure(1, RESULTS, rows=["erm"]), "no rows"),
        (lambda: figure("paired_differences", RESULTS, rows=["erm"]), "Name both"),
        (lambda: figure("embedding", RESULTS), "not on this machine"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


@pytest.mark.filterwarnings("error:constrained_layout")
@pytest.mark.parametrize("name", [name for name, x in FIGURES.items() if not x.needs_data])
def test_at_its_narrowest_a_figure_keeps_its_type_and_stays_on_its_page(name):
    plot = figure(name, RESULTS, width=FIGURES[name].narrowest)
    plot.draw_without_rendering()
    assert min(x.get_fontsize() for x in plot.findobj(Text) if x.get_text()) >= 7
    drawn = plot.get_tightbbox()
    assert drawn.x0 > -0.02 and drawn.x1 < plot.get_figwidth() + 0.02


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_table_3_and_a_figure_fit_a_paper_of_two_columns_which_numbers_them(tmp_path):
    table(3, RESULTS, width=3.1).save(tmp_path / "narrow")
    table(4, RESULTS).save(tmp_path / "whole")
    figure("accuracy_by_q", RESULTS, width=3.1).save(tmp_path / "plot")
    (tmp_path / "paper.tex").write_text(PAPER)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.check_output(command, cwd=tmp_path, text=True, errors="replace")
    assert "Overfull" not in log
    assert re.search(r"newlabel\{tab:gmbm-3\}\{\{1\}", (tmp_path / "paper.aux").read_text())
