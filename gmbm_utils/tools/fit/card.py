"""The model card."""

import re
from collections.abc import Iterable
from datetime import date
from pathlib import Path

from gmbm_utils import __version__
from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import Note, quote, some
from gmbm_utils.engine.core.settings import GIVEN_EMBEDDINGS
from gmbm_utils.engine.core.table import markdown
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.tools.fit.report import FitReport


def card(report: FitReport) -> str:
    run, audit = report.exported.run, report.audit
    # A card travels with the model, so it leaves out the command, with its paths.
    verdict, *findings = (
        x.headline if isinstance(x, Note) and x.kind == "price" else x for x in audit.findings()
    )
    parts = [
        markdown(f"# Model card: {quote(report.method)} for {quote(run.schema.target)}"),
        f"**{_prose(verdict)}**",
        markdown(_about(run, report.method, run.schema)),
        f"## Use\n\n    {predict_command(report, 'THIS_FOLDER')}",
        _bullets(report.decision),
        "## Scores on the held-out images",
        _bullets(findings),
        *(
            table.to_markdown().strip()
            for table in (audit.summary(brief=True), *report.site_table())
        ),
        "## Data\n\n" + _bullets([_origin(report), *audit.notes()]),
        "## Limits\n\nOnly the shortcuts that were named or found were treated, and none is "
        "removed for certain. The scores hold only for images like the held-out ones.",
        f"## What to do\n\n{_prose(audit.next_step())}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def predict_command(report: FitReport, folder: str) -> str:
    reads_vectors = report.exported.run.spec.network.name == GIVEN_EMBEDDINGS
    source = "EMBEDDINGS.npy" if reads_vectors else "IMAGE_OR_FOLDER"
    return f"gmbm predict {folder} {source} --out predictions.csv"


def _prose(sentence: str) -> str:
    """Markdown, in which what stands between backticks stays code."""
    parts = re.split(r"(?<![`\\])(`[^`\n\r]+`)(?!`)", sentence)
    return "".join(part if i % 2 else markdown(part) for i, part in enumerate(parts))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_prose(line)}" for line in lines)


def _origin(report: FitReport) -> str:
    return (
        f"Made on {date.today()} by gmbm-utils {__version__}. The digest of the images, labels, "
        f"attributes and split is {report.dataset.fingerprint}."
    )


def _about(run: Run, method: str, schema: Schema) -> str:
    spec = run.spec
    network = spec.network
    origin = "random weights"
    if network.pretrained:
        origin = f"pretrained weights {Path(network.weights).name}".strip()
    backbone = f"{network.name} at {spec.data.size} pixels, from {origin}"
    if network.name == GIVEN_EMBEDDINGS:
        backbone = f"the user's own, with {network.width} values"
    biases = "no bias labels"
    if METHODS[spec.method].reads_biases and schema.attributes:
        biases = f"{', '.join(schema.attributes)} named as biases"
    return (
        f"Predicts '{schema.target}' ({some(schema.classes, 50)}) from an image alone. It was "
        f"trained with {METHODS[method].title if method in METHODS else method}, {biases} and "
        f"seed {spec.seed}. The backbone is {backbone}."
    )
