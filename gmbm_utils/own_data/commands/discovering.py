"""`gmbm discover`: propose shortcuts from images and classes alone, for a person to judge."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import write_text
from gmbm_utils.core.settings import DINOV2, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option, quoted, short
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.models import precision as precisions
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.own_data.discovery import answers, attributes, naming
from gmbm_utils.own_data.discovery.attributes import ATTRIBUTES
from gmbm_utils.own_data.discovery.rows import learnt_from, looked_at
from gmbm_utils.own_data.discovery.views import RULES, Rules, Viewer, side_names
from gmbm_utils.own_data.export import output_folder
from gmbm_utils.own_data.inputs import categories, image_table, said
from gmbm_utils.own_data.inputs.features import (
    check_weights,
    given_embeddings,
    image_size,
    named_network,
)
from gmbm_utils.own_data.inputs.guessed_columns import with_guesses
from gmbm_utils.own_data.inputs.held_data import Held, is_held
from gmbm_utils.own_data.inputs.held_images import is_array
from gmbm_utils.own_data.inputs.image_dataset import two_labels
from gmbm_utils.own_data.inputs.image_table import Columns
from gmbm_utils.own_data.inputs.options import TableOptions, check_types
from gmbm_utils.own_data.inputs.phrases import descriptions
from gmbm_utils.own_data.inputs.reader import fold
from gmbm_utils.own_data.inputs.user_model import Preprocess, UserModel
from gmbm_utils.own_data.pages import discovery_words, web
from gmbm_utils.own_data.pages.discovery_report import DiscoveryReport
from gmbm_utils.own_data.pages.shortcut_report import Shortcut

_log = logging.getLogger(__name__)
REPORT = "report.html"
_LEAST_SIZE = 112


@dataclass(frozen=True)
class Discovery:
    """`attributes` is the table, with a column for each of `shortcuts`."""

    folder: Path | None
    shortcuts: list[Shortcut]
    attributes: pd.DataFrame
    html: str
    paths: Sequence[Path]  # in the order of each candidate's `position`
    verdict: str = ""
    has_module: bool = False

    def __str__(self) -> str:
        parts = [self.verdict, *("\n".join(found.sentences()) for found in self.shortcuts)]
        page = str(self.folder / REPORT) if self.folder else None
        step = discovery_words.next_step(bool(self.shortcuts), page, self.has_module)
        return "\n\n".join([*parts, step])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


@precisions.as_option
def discover(
    table: Any,
    image: str = "image",
    label: Any = "label",
    out: str | Path | None = None,
    *,
    model: nn.Module | None = None,
    preprocess: Preprocess | None = None,
    prediction: str | None = None,
    score: str | None = None,
    positive: object = None,
    threshold: float | None = None,
    embeddings: str | Path | ArrayLike | None = None,
    words: bool = False,
    vocabulary: str | Path | Sequence[str] | None = None,
    describe: Mapping[object, str] | None = None,
    text_model: str | None = None,
    sample: int | None = None,
    backbone: str | nn.Module = DINOV2,
    weights: str = "",
    size: int | None = None,
    precision: str | None = None,
    seed: int = 0,
    split: Any = None,
    subject: Any = None,
    overwrite: bool = False,
    **reading: Any,
) -> Discovery:
    """Propose up to eight shortcuts, and write report.html and attributes.csv to `out`.

    `table` may also be a folder of classes or a dataset. With a `model`, or its `prediction` or
    `score` column, they are ranked by what that model loses. No test row is learnt from.
    """
    held = Held(table, image, label) if is_held(table) else None
    if held:
        label, subject = held.label, held.column(subject, "subject")
        split = held.column(split, "split") or held.split
        table = pd.DataFrame()
    user = None if model is None else UserModel(model, preprocess)
    check_types(locals() | {"model": ""})
    _check_choices(locals())
    show_progress()
    options = TableOptions.of(reading, but=["bins", "categorical", "keep_blank"])
    network = named_network(backbone, weights)
    if held and size is None and network.name == DINOV2:
        size = _native_size(held, image_size(network, None))
    size = image_size(network, size)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        output_folder.check(folder, (REPORT, ATTRIBUTES, RULES), overwrite, [table])
    phrases = naming.read_vocabulary(vocabulary) if words else []
    reader = ImageText(Workspace.locate().cache, text_model) if words else None
    check_weights(network, size)

    notes: list[str] = []
    label = categories.one_column(label, "label")
    exact = sorted(categories.among(options.as_written, [label]))
    columns = Columns(
        str(image), label, (), split, subject, as_written=exact, answers=prediction or score
    )
    source = held.table(notes, user.see if user else None) if held else table
    every, columns, home = image_table.read(source, columns, True, options.encoding)
    columns = with_guesses(every, columns)
    given = None if embeddings is None else given_embeddings(embeddings, len(every.frame))
    frame, rows = looked_at(every, columns, home, options, size, given, sample, seed)
    notes += rows.table.notes
    schema, everything = image_table.annotations(rows.table, columns, notes)
    notes += two_labels(rows, everything.labels)
    files = rows.images.files
    paths = files.paths if files else []
    places = every.frame.index.get_indexer(rows.table.frame.index)
    given = None if given is None else given[places]

    added: dict[str, pd.Series] = {}
    judged = None
    if user:
        for start in range(0, 0 if held else len(paths), 32):
            user.see(paths[start : start + 32])
        seen = places if held else slice(None)
        texts = rows.table.frame[label]
        outputs = user.classes(texts, held.names(label) if held else None, notes)
        judged = answers.of_logits(user.logits[seen], outputs, texts, everything.labels)
        added["prediction"] = pd.Series(np.array(outputs)[user.logits[seen].argmax(1)], texts.index)
        if given is None and (features := user.features) is not None:
            given = features[seen]
    elif columns.answers:
        judged = answers.of_column(
            *(rows.table, label, columns.answers, everything.labels, notes),
            *(bool(score), positive, threshold),
        )
    learnt = learnt_from(rows, columns, everything, notes, bool(judged))
    classes, labels = np.unique(learnt.labels, return_inverse=True)
    schema = replace(schema, classes=tuple(schema.classes[y] for y in classes))
    judged = judged and judged.take(learnt.rows).coded_by(classes, labels)
    notes += said.if_nearly_perfect(judged.correct) if judged else []

    lexicon = naming.Lexicon.of(reader, phrases, _described(describe, schema)) if reader else None
    viewer = Viewer(network, size, files.window if files else None, reader.name if reader else None)
    views = viewer.every(paths, given)
    report = DiscoveryReport(
        schema=schema,
        labels=labels,
        units=learnt.units,
        views={view: x[learnt.rows] for view, x in views.items()},
        viewer=viewer,
        paths=[paths[i] for i in learnt.rows] if paths else [],
        others=frame.loc[rows.table.frame.index[learnt.rows]].drop(columns=columns.names()),
        seed=seed,
        answers=judged,
        model="your model" if user else quoted(columns.answers) if judged else "",
        lexicon=lexicon,
    )
    rules = report.rules()
    for each in report.shortcuts:
        positions = rules[each.name].positions(views)
        positions[learnt.rows] = each.candidate.position
        added[each.name] = pd.Series(side_names(positions), rows.table.frame.index)
    written, columns = attributes.table(frame, columns, added, notes)
    for note in notes:
        _log.info("%s", note)
    command = None
    if folder and paths:
        command = attributes.fit_command(folder, columns, viewer, len(frame) > len(paths))
    html = report.to_html(notes, command, bool(user))
    if folder:
        with output_folder.writing(folder) as incoming:
            write_text(incoming / REPORT, web.page(f"Candidate shortcuts: {label}", html))
            write_text(incoming / ATTRIBUTES, to_csv(written))
            Rules(viewer, rules).save(incoming)
    return Discovery(
        folder, report.shortcuts, written, html, report.paths, report.verdict, bool(user)
    )


def _check_choices(given: Mapping[str, Any]) -> None:
    check_whole("seed", given["seed"], 0)
    if given["sample"] is not None:
        check_whole(option("sample"), given["sample"], 20)
    models = [name for name in ("model", "prediction", "score") if given[name] is not None]
    if len(models) > 1:
        raise InputError(
            f"{option(models[0])} and {option(models[1])} each name a model. Keep one."
        )
    if (
        models
        and models[0] != "model"
        and (not isinstance(given[models[0]], str) or given[models[0]] == given["label"])
    ):
        raise InputError(
            f"{option(models[0])} takes the name of one column, other than the labels'."
        )
    needs = {"preprocess": "model", "positive": "score", "threshold": "score"}
    needs |= dict.fromkeys(("vocabulary", "describe", "text_model"), "words")
    for name, other in needs.items():
        if given[name] is not None and (given[other] is None or given[other] is False):
            raise InputError(f"{option(name)} goes with {option(other, other == 'words' or None)}.")


def _native_size(held: Held, usual: int) -> int:
    """Small images gain nothing from being enlarged, and it takes twice as long."""
    picture = held.first[held.image]
    sides = picture.shape if is_array(picture) else getattr(picture, "size", (usual,))
    return _LEAST_SIZE if max(sides) <= _LEAST_SIZE + 16 else usual


def _described(describe: Mapping[object, str] | None, schema: Schema) -> dict[str, str]:
    """Without descriptions the classes' names serve, if they are words."""
    if describe:
        return descriptions(describe, schema.classes)
    names = [name.replace("_", " ") for name in schema.classes]
    if any(
        len(name) < 3 or categories.number(name) is not None or fold(name) in ("true", "yes")
        for name in names
    ):
        return {}
    return {
        name: f"a photo of {short(text, 60)}"
        for name, text in zip(schema.classes, names, strict=True)
    }
