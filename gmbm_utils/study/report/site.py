"""The report as a small site that works offline. Equations become MathML, which needs no script."""

import io
import logging
import posixpath
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from gmbm_utils.engine.core.files import write_bytes
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError
from gmbm_utils.study.plan import FIRST_LOOK
from gmbm_utils.study.report.claims import claims_page
from gmbm_utils.study.report.findings import report
from gmbm_utils.study.report.gallery import downloads, first_sentence, gallery
from gmbm_utils.study.report.notebook_outputs import is_widget, names_own_files
from gmbm_utils.study.report.our_tables import beside_committed
from gmbm_utils.study.report.reference import reference
from gmbm_utils.study.results import Results
from gmbm_utils.study.study import Study
from gmbm_utils.tools.output import folder as output_folder

_log = logging.getLogger(__name__)
_MANUAL = (
    "own-data", "audit", "own-model", "extending", "reproducing", "clusters", "options", "inputs",
    "api", "formats", "methods", "metrics", "architecture", "performance",
)  # fmt: skip
_MANUAL_PAGES = {f"docs/{name}.md": f"manual-{name}" for name in _MANUAL}
_MANUAL_PAGES["data/README.md"] = "manual-data"
# From a file of the checkout to its page.
_PAGES = {
    "docs/report.md": "index",
    "figures/README.md": "gallery",
    "figures/full/claims.md": "verdicts",
} | _MANUAL_PAGES
_SECTIONS = {"00": "Explore", "01": "The paper", "21": "Our additions", "manual-own-data": "Manual"}


@cache
def _markdown() -> Any:
    from latex2mathml.converter import convert
    from markdown_it import MarkdownIt
    from mdit_py_plugins.anchors import anchors_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def typeset(tex: str, options: dict[str, Any]) -> str:
        return convert(tex, display="block" if options["display_mode"] else "inline")

    parser = MarkdownIt("commonmark").enable("table").use(anchors_plugin, max_level=3)
    return parser.use(dollarmath_plugin, renderer=typeset)


@cache
def _exporter() -> Any:
    from nbconvert import HTMLExporter

    return HTMLExporter(
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        optimistic_validation=True,  # once for a cell, and not after each preprocessor
    )


def _notebook_body(path: Path) -> tuple[str, str]:
    """An executed notebook's title, and its cells as HTML."""
    import nbformat

    notebook = nbformat.read(path, 4)
    title = notebook.cells[0].source.splitlines()[0].lstrip("# ")
    notebook.metadata.pop("widgets", None)
    parts = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            parts.append(_markdown().render(cell.source))
        else:
            cell.outputs = [output for output in cell.outputs if not is_widget(output)]
            parts.append(
                _exporter().from_notebook_node(
                    nbformat.v4.new_notebook(cells=[cell], metadata=notebook.metadata)
                )[0]
            )
    return title, "\n".join(parts)


def _front_page(committed: Results, own: Results | None) -> str:
    if not own:
        return report(committed)
    ours = beside_committed(own, committed, FIRST_LOOK).to_markdown()
    about = "The notebooks that it ran show this machine's results, and the rest their stored ones."
    return f"{report(committed)}\n## This run\n\n{about}\n\n{ours}"


def _rendered(text: str, source: str) -> str:
    """Render a file of the checkout, with its links pointing into the site, which is one folder."""

    def relinked(link: re.Match[str]) -> str:
        words, target, anchor = link.groups()
        path = PurePosixPath(posixpath.normpath(PurePosixPath(source).parent / target))
        if str(path) in _PAGES:
            return f"[{words}]({_PAGES[str(path)]}.html{anchor})"
        if str(path.parent) not in ("notebooks", "figures/full"):
            return words  # the site does not hold it
        name = f"{path.stem}.html" if path.suffix in (".md", ".ipynb") else path.name
        return f"[{words}]({name}{anchor})"

    return _markdown().render(re.sub(r"\[([^][]*)\]\((?!https:)([^)#]+)([^)]*)\)", relinked, text))


def _files(
    committed: Results, notebooks: Path, own: Results | None = None
) -> Iterator[tuple[str, bytes]]:
    from jinja2 import Environment, PackageLoader
    from pygments.formatters import HtmlFormatter

    texts = {
        "docs/report.md": ("Report", _front_page(committed, own)),
        "figures/README.md": ("Gallery", gallery(committed)),
        "figures/full/claims.md": ("Verdicts", claims_page(committed)),
    }
    pages = {_PAGES[path]: (title, _rendered(text, path)) for path, (title, text) in texts.items()}
    pages["reference"] = "Python reference", _markdown().render(reference())
    tables = {}  # the gallery links to them, and the list of pages leaves them out
    for file in sorted(committed.folder.glob("*")):
        if file.match("table_*.md"):
            text = file.read_text("utf-8")
            whole = f"{text}\n{downloads(file.stem.removeprefix('table_'))}"
            tables[file.stem] = first_sentence(text[2:]), _rendered(whole, "figures/README.md")
        elif file.suffix in (".csv", ".tex", ".pdf", ".png") and file.stem != "figure_s1":
            yield file.name, file.read_bytes()
    for path in sorted(notebooks.glob("[0-9][0-9]_*.ipynb")):
        if names_own_files(path):
            _log.warning("%s names files of your own, so the site leaves it out.", path.name)
        else:
            pages[path.stem] = _notebook_body(path)
    for source, name in _MANUAL_PAGES.items():
        if (path := committed.folder.parents[1] / source).exists():
            text = path.read_text("utf-8")
            pages[name] = text.splitlines()[0].lstrip("# "), _rendered(text, source)

    environment = Environment(loader=PackageLoader("gmbm_utils.study.report"), autoescape=True)
    template = environment.get_template("site.html.jinja")
    contents = [(name, title) for name, (title, _) in pages.items()]
    code_style = HtmlFormatter().get_style_defs(".highlight")
    for place, (name, (title, body)) in enumerate((pages | tables).items()):
        page = template.render(
            title=title,
            body=body,
            contents=contents,
            place=place,
            code_style=code_style,
            sections=_SECTIONS,
            has_notes=name != "index" and name not in _MANUAL_PAGES.values(),  # under its tables
        )
        yield f"{name}.html", page.encode()


def build(study: Study) -> Path:
    """Write the pages around whichever notebooks have been executed, and return the first."""
    folder = study.folder / "report"
    for name, content in _files(study.committed, folder, study.results):
        write_bytes(folder / name, content)
    return folder / "index.html"


def build_committed(out: str | Path | None = None) -> Path:
    """Build the site from the committed notebooks and results. Nothing is trained or drawn."""
    workspace = Workspace.locate()
    checkout = workspace.committed.parents[1]
    if not all(map(find_spec, ("nbconvert", "latex2mathml", "mdit_py_plugins"))):
        raise InputError(
            'The site needs more packages. In your clone, run: pip install ".[notebooks]"'
        )
    folder = Path(out).expanduser() if out else workspace.figures / "site"
    output_folder.check(folder, ["index.html"], overwrite=True)
    with TemporaryDirectory() as scratch:
        _unpack_commit(checkout, Path(scratch))
        files = _files(Results(Path(scratch, "figures/full")), Path(scratch, "notebooks"))
        with output_folder.writing(folder, overwrite=True) as incoming:
            for name, content in files:
                write_bytes(incoming / name, content)
    return folder / "index.html"


def _unpack_commit(checkout: Path, folder: Path) -> None:
    """Extract the notebooks, results and manual from git's last commit.

    The files on disk may hold what a user ran on their own data, which must not be published.
    """
    parts = "notebooks", "figures/full", "docs", "data/README.md"
    command = ["git", "archive", "--format=zip", "HEAD", *parts]
    try:
        archive = subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise InputError(
            "The site is made from what git has committed. In a git clone of the project, run: "
            "python -m gmbm_utils site"
        ) from None
    ZipFile(io.BytesIO(archive)).extractall(folder)
