"""The model card."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.files import write_text
from gmbm_utils.core.images import Window
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS
from gmbm_utils.core.table import Table, markdown
from gmbm_utils.core.words import quoted, some
from gmbm_utils.methods import METHODS
from gmbm_utils.own_data.export.decision import Decision
from gmbm_utils.own_data.export.model_folder import CARD, write_model
from gmbm_utils.own_data.pages import fit_words
from gmbm_utils.training.runs import Run

_UNCALIBRATED = Decision()


def export(
    run: Run,
    method: str,
    folder: Path,
    scores: Table,
    notes: Iterable[str],
    window: Window = None,
    findings: Sequence[str] = (),
    decision: Decision = _UNCALIBRATED,
    next_step: str = "",
    tables: Sequence[Table] = (),
) -> None:
    """Write the model, and a card that opens with the first of `findings`."""
    write_model(run, method, folder, window, decision)
    schema = run.schema
    source = "EMBEDDINGS.npy" if run.spec.network.name == GIVEN_EMBEDDINGS else "IMAGE_OR_FOLDER"
    card = [
        markdown(f"# Model card: {quoted(method)} for {quoted(schema.target)}"),
        *(f"**{markdown(verdict)}**" for verdict in findings[:1]),
        markdown(_about(run, method, schema)),
        f"## Use\n\n    gmbm predict THIS_FOLDER {source} --out predictions.csv",
        _bullets(fit_words.decided(decision, schema.classes)),
        "## Scores on the held-out images",
        _bullets(findings[1:]),
        *(table.to_markdown().strip() for table in (scores, *tables)),
        "## Data\n\n" + _bullets(notes),
        "## Limits\n\nOnly the shortcuts that were named or found were treated, and none is "
        "removed for certain. The scores hold only for images like the held-out ones.",
        next_step and f"## What to do\n\n{markdown(next_step)}",
    ]
    write_text(folder / CARD, "\n\n".join(filter(None, card)) + "\n")


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown(line)}" for line in lines)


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
