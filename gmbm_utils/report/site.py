"""The report as a small site that works offline. Equations become MathML, so no script runs."""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from gmbm_utils.core.files import write_text
from gmbm_utils.paper.study import Study
from gmbm_utils.report.claims import claims_page
from gmbm_utils.report.findings import findings
from gmbm_utils.report.gallery import CAPTIONS, gallery
from gmbm_utils.report.our_tables import beside_committed

_SHOWN = ("erm", "bc-bb", "badd", "gmbm", "gmbm-plus", "unlabelled")


@cache
def _markdown() -> Any:
    from latex2mathml.converter import convert
    from markdown_it import MarkdownIt
    from mdit_py_plugins.anchors import anchors_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def typeset(tex: str, options: dict[str, Any]) -> str:
        return convert(tex, display="block" if options["display_mode"] else "inline")

    parser = MarkdownIt("commonmark").enable("table").use(anchors_plugin)
    return parser.use(dollarmath_plugin, renderer=typeset)


def _notebook_body(path: Path) -> tuple[str, str]:
    """An executed notebook's title, and its cells as HTML."""
    import nbformat
    from nbconvert import HTMLExporter

    notebook = nbformat.read(path, 4)
    title = notebook.cells[0].source.splitlines()[0].lstrip("# ")
    exporter = HTMLExporter(
        template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True
    )
    parts = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            parts.append(_markdown().render(cell.source))
        else:
            parts.append(
                exporter.from_notebook_node(
                    nbformat.v4.new_notebook(cells=[cell], metadata=notebook.metadata)
                )[0]
            )
    return title, "\n".join(parts)


def _front_page(study: Study) -> str:
    ours = beside_committed(study.results, study.committed, _SHOWN)
    return (
        "# The GMBM compendium\n\nAn independent reproduction of *Multi-Attribute Bias Mitigation "
        f"via Representation Learning*.\n\n## Findings\n\n{findings(study.committed)}\n\n"
        f"![{CAPTIONS['accuracy_by_q']}](full/accuracy_by_q.png)\n\n"
        "[The gallery](gallery.html) has the evidence, and [the verdicts](verdicts.html) quote "
        "each claim. Both show the committed results. The notebooks are this machine's run.\n\n"
        f"## This run\n\n{ours.to_markdown()}"
    )


def build(study: Study) -> Path:
    """Write the pages around whichever notebooks have been executed, and return the first."""
    from jinja2 import Environment, PackageLoader
    from pygments.formatters import HtmlFormatter

    report, committed = study.folder / "report", study.committed
    texts = {
        "index": ("Findings", _front_page(study)),
        "gallery": ("Gallery", gallery(committed).replace("full/claims.md", "verdicts.html")),
        "verdicts": ("Verdicts", claims_page(committed)),
    }
    (report / "full").mkdir(parents=True, exist_ok=True)
    pages = {}
    for name, (title, text) in texts.items():
        for file in re.findall(r"\]\(full/([^)]+)\)", text):
            if (committed.folder / file).exists():
                shutil.copyfile(committed.folder / file, report / "full" / file)
        pages[name] = title, _markdown().render(text)
    pages |= {path.stem: _notebook_body(path) for path in sorted(report.glob("[0-9][0-9]_*.ipynb"))}

    template = Environment(loader=PackageLoader("gmbm_utils.report"), autoescape=True).get_template(
        "site.html.jinja"
    )
    contents = [(name, title) for name, (title, _) in pages.items()]
    code_style = HtmlFormatter().get_style_defs(".highlight")
    for place, (name, (title, body)) in enumerate(pages.items()):
        page = template.render(
            title=title, body=body, contents=contents, place=place, code_style=code_style
        )
        write_text(report / f"{name}.html", page)
    return report / "index.html"
