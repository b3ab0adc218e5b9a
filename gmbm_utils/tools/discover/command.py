"""`gmbm discover`: propose shortcuts from images and classes alone, for a person to judge."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.engine.core.dataset import Schema, Split
from gmbm_utils.engine.core.files import write_text
from gmbm_utils.engine.core.notes import note, quote
from gmbm_utils.engine.core.settings import DINOV2, Precision, check_whole
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.errors import InputError, option, short
from gmbm_utils.tools import review
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.data import categories, training_rows
from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.data import Data, as_table
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.pixels import is_array
from gmbm_utils.tools.data.read import read_data
from gmbm_utils.tools.data.request import (
    Reading,
    ReadingOptions,
    Roles,
    column_names,
)
from gmbm_utils.tools.data.vectors import given_embeddings
from gmbm_utils.tools.discover import answers, attributes, naming, rows
from gmbm_utils.tools.discover.attributes import ATTRIBUTES
from gmbm_utils.tools.discover.discover_text import next_step
from gmbm_utils.tools.discover.report import DiscoveryReport
from gmbm_utils.tools.discover.shortcut import Shortcut
from gmbm_utils.tools.discover.views import RULES, Rule, Rules, View, Viewer
from gmbm_utils.tools.networks import check_weights, image_size, named_network
from gmbm_utils.tools.output import folder as output_folder
from gmbm_utils.tools.output import web
from gmbm_utils.tools.phrases import descriptions
from gmbm_utils.tools.user_model.classes import if_nearly_perfect, output_names
from gmbm_utils.tools.user_model.module import Preprocess, UserModel

_log = logging.getLogger(__name__)
REPORT = "report.html"
_LEAST_SIZE = 112


@dataclass(frozen=True)
class Discovery:
    """What `discover` returns. Print it, or show it in a notebook.

    Attributes
    ----------
    attributes : DataFrame
        Your rows, with a column for each candidate, which `fit`, `audit` and `repair` read.
    shortcuts : list
        The candidates, each with its `name`.
    verdict : str
        What was found, in a few sentences.
    folder : Path or None
        Where the page and the table were written.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(60, 3, 16, 16) / 2, torch.arange(60) % 2
    >>> images[labels == 1, 2] += 0.5  # the second class is blue
    >>> images[:20, 0, :4] = 1.0  # and some images have a red edge
    >>> found = discover((images, labels), backbone="small")
    >>> all(each.name in found.attributes for each in found.shortcuts)
    True
    """

    folder: Path | None
    shortcuts: list[Shortcut]
    attributes: pd.DataFrame
    html: str
    paths: Sequence[Path]  # in the order of each candidate's `position`
    verdict: str = ""
    has_module: bool = False
    maps: Mapping[str, list[dict[str, str]]] = field(default_factory=dict)  # as the page has them

    def __str__(self) -> str:
        told = [x.sentences() for x in self.shortcuts if not x.is_set_apart]
        told += [
            [x.sentences()[0], "Probably the class."] for x in self.shortcuts if x.is_set_apart
        ]
        parts = [self.verdict, *map("\n".join, told)]
        page = str(self.folder / REPORT) if self.folder else None
        step = next_step(bool(self.shortcuts), page, self.has_module)
        return "\n\n".join([*parts, step])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


@command
def discover(
    table: Any,
    image: str = "image",
    label: Any = "label",
    out: str | Path | None = None,
    *,
    marks: str | Path | pd.DataFrame | None = None,
    model: nn.Module | None = None,
    preprocess: Preprocess | None = None,
    classes: Sequence[object] | None = None,
    prediction: str | None = None,
    score: str | None = None,
    positive: object = None,
    threshold: float | None = None,
    embeddings: Any = None,
    words: bool = False,
    vocabulary: str | Path | Sequence[str] | None = None,
    describe: Mapping[object, str] | None = None,
    text_model: str | Path | None = None,
    sample: int | None = None,
    backbone: str | nn.Module = DINOV2,
    weights: str | Path = "",
    size: int | None = None,
    precision: Precision | None = None,
    seed: int = 0,
    split: Any = None,
    subject: Any = None,
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Discovery:
    """Propose up to eight shortcuts in some images, for a person to judge.

    Given your model or its answers, they are ranked by what it loses. No test row is learnt
    from.

    Parameters
    ----------
    table : path, DataFrame or dataset
        A table with a row for each image, a folder with one for each class, or a torch or
        Hugging Face dataset. Image paths are relative to the table's folder or, for a data
        frame, to the current one.
    image : str
        The column of the images.
    label : str, or one value a row
        The column of the classes.
    out : path, optional
        The folder for report.html and attributes.csv.
    marks : path or DataFrame, optional
        Your corrections, as the page saves them.
    model : torch.nn.Module, optional
        Your classifier.
    preprocess : callable, optional
        From an image of the data to your model's input. Files are opened as PIL images.
    classes : list, optional
        What your model's outputs mean, in order. The default is its own `config.id2label` or
        `classes`, or else the data's order. If another order fits far better, it is refused.
    prediction, score : str, optional
        In place of `model`, the column of its predicted classes, or of its score.
    positive, threshold : optional
        The class that `score` is about, and the least positive score.
    embeddings : array or .npy file, optional
        Look in your features too. If no image file exists, look in those alone.
    words : bool
        Name each split, by an image-text model.
    vocabulary : path, or list of str, optional
        Your phrases for that, one a line, which complete "a photo with ...".
    describe : dict, optional
        By class, a better phrase than its name, to tell a split that is the class itself.
    text_model : str or path, optional
        Another SigLIP model than google/siglip-base-patch16-224, or a folder that holds one.
    sample : int, optional
        Look at so many training images only.
    backbone : str or module
        "facebook/dinov2-small", any "timm/NAME" or your own module. "small" looks at raw
        pixels.
    weights : str or path
        The backbone's: a hub name, a model's folder, or a .safetensors or .pth file, which may
        be a training checkpoint.
    size : int, optional
        Each whole image is resized to this square. The default is 168 for DINOv2, a timm
        model's own, 128 for a ResNet, and else 32.
    precision : {"auto", "float32", "fast"}, optional
        The frozen backbone's arithmetic. By default, rows that are scored get float32, and the
        rest may get bfloat16 or int8.
    seed : int
        Of the search, and of the pictures that are shown.
    split : str, or one value a row, optional
        The column that says which rows are the test. By default it is looked for, and "none"
        ignores it.
    subject : str, or one value a row, optional
        The column of patients or the like, whose rows stay together. By default it is looked
        for, and "none" ignores it.
    overwrite : bool
        Replace our earlier output. A file that we did not write, or that you edited, is never
        replaced.
    **reading
        The options that say how a table is read.

    Returns
    -------
    Discovery
        Show it in a notebook, or open its page.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(60, 3, 16, 16) / 2, torch.arange(60) % 2
    >>> images[labels == 1, 2] += 0.5  # the second class is blue
    >>> images[:20, 0, :4] = 1.0  # and some images have a red edge
    >>> found = discover((images, labels), backbone="small")
    >>> len(found.attributes)
    60
    """
    check_whole("seed", seed, 0)
    if sample is not None:
        check_whole(option("sample"), sample, 20)
    if sum(each is not None for each in (model, prediction, score)) > 1:
        raise InputError(
            f"{option('model')}, {option('prediction')} and {option('score')} each name a model. "
            "Keep one."
        )
    _goes_with(option("model"), model is not None, preprocess=preprocess, classes=classes)
    _goes_with(option("score"), score is not None, positive=positive, threshold=threshold)
    _goes_with(
        option("words", True),
        words,
        vocabulary=vocabulary,
        describe=describe,
        text_model=text_model,
    )
    roles = Roles.of(table, image, label, None, split, subject)
    roles = replace(
        roles,
        predictions=column_names(prediction, "prediction"),
        scores=column_names(score, "score"),
    )
    user = None if model is None else UserModel(model, preprocess)
    network = named_network(backbone, weights, precision=precision)
    check_weights(network, image_size(network, size))
    folder = None if out is None else Path(out).expanduser()
    if folder:
        output_folder.check(folder, (REPORT, ATTRIBUTES, RULES), overwrite, [table, marks])
    marked = None if marks is None else Marks.read(marks)
    phrases = naming.read_vocabulary(vocabulary) if words else []
    reader = ImageText(Workspace.locate().cache, text_model) if words else None

    every = read_data(
        table, roles, Reading(**reading), every_column=True, watch=user.see if user else None
    )
    every, data, given = _rows_to_look_at(training_rows.trainable(every), embeddings, sample, seed)
    paths = data.paths if data.looks is not None else []

    judged, added = None, dict[str, pd.Series]()
    if user:
        judged, added["prediction"], features = _ask_model(user, data, classes)
        given = features if given is None else given
    elif roles.answers:
        judged = answers.of_column(data, positive, threshold)
    learnt = rows.learnt_from(data, bool(judged))

    if size is None and network.name == DINOV2 and _are_small(data):
        size = _LEAST_SIZE
    viewer = Viewer(
        network, image_size(network, size), data.window, reader.name if reader else None
    )
    viewer = viewer.with_kinds(paths, learnt.rows, seed)
    report = _unsearched_report(data, learnt, paths, viewer, judged, seed)
    if reader:
        lexicon = naming.Lexicon.of(reader, phrases, _class_phrases(describe, report.schema))
        report = replace(report, lexicon=lexicon)
    views = viewer.every(paths, given)
    report = replace(report, views={view: each[learnt.rows] for view, each in views.items()})
    shortcuts, columns, rules = _apply_marks(report, views, marked, data, learnt.rows)

    added |= {each.name: pd.Series(each.texts, data.cells.frame.index) for each in columns}
    written, renamed = attributes.table(as_table(every, bool(paths)), added, data.notes)
    for line in data.notes:
        _log.info("%s", line)
    call = None
    if user:
        call = attributes.repair_call(data, roles, preprocess is not None, classes)
    elif folder and paths:
        call = attributes.fit_command(folder, data, roles, renamed, viewer, len(every) > len(data))
    verdict = report.verdict(shortcuts)
    verdict += [review.marks_kept(each) for each in columns if each.is_marked.any()]
    maps = report.maps(shortcuts)
    html = report.to_html(
        shortcuts,
        data.notes,
        verdict=verdict,
        maps=maps,
        call=call,
        blocks=_pictures_to_check(columns if paths else [], shortcuts, data, learnt.rows, seed),
        saving=review.saving(marked),
        next_step=next_step(bool(shortcuts), None, bool(user)),
    )
    if folder:
        with output_folder.writing(folder, overwrite) as incoming:
            write_text(incoming / REPORT, web.page(f"What goes with {report.schema.target}", html))
            write_text(incoming / ATTRIBUTES, to_csv(written))
            Rules(viewer, rules).save(incoming)
    told = "\n".join(verdict)
    return Discovery(folder, shortcuts, written, html, report.paths, told, bool(user), maps)


def _rows_to_look_at(
    every: Data, embeddings: Any, sample: int | None, seed: int
) -> tuple[Data, Data, np.ndarray | None]:
    """Give the rows for the written table, those that are looked at, and their embeddings."""
    given = None if embeddings is None else given_embeddings(embeddings, every.source_rows)
    if given is not None and not any(path.is_file() for path in every.paths):
        text = "No image file was found, so only your embeddings were searched, and none is shown."
        every.notes.append(note("embeddings_alone", text))
        data = every.with_vectors(given[every.places]).in_content_order()
    else:
        looked_at = rows.take_sample(every, sample, seed)
        data = looked_at.with_images().in_content_order()
        every = every.take(~np.isin(every.places, np.setdiff1d(looked_at.places, data.places)))
    return every, data, None if given is None else given[data.places]


def _ask_model(
    user: UserModel, data: Data, classes: Sequence[object] | None
) -> tuple[answers.Answers, pd.Series, np.ndarray | None]:
    """Run the user's model, for its judged answers, its predicted classes and its features."""
    seen = user.seen_in(data)
    outputs = output_names(user.module, seen.logits, data, classes)
    predicted = pd.Series(np.array(outputs)[seen.logits.argmax(1)], data.cells.frame.index)
    return answers.of_logits(seen.logits, outputs, data), predicted, seen.features


def _unsearched_report(
    data: Data,
    learnt: Split,
    paths: Sequence[Path],
    viewer: Viewer,
    judged: answers.Answers | None,
    seed: int,
) -> DiscoveryReport:
    """Set up the report on the rows that are learnt from. It has no views to search yet."""
    kept, labels = np.unique(learnt.labels, return_inverse=True)
    model = ""
    if judged:
        judged = judged.take(learnt.rows).coded_by(kept, labels)
        data.notes.extend(if_nearly_perfect(judged.correct))
        model = quote(data.roles.answers[0]) if data.roles.answers else "your model"
    return DiscoveryReport(
        schema=training_rows.with_classes(data, kept).schema,
        labels=labels,
        units=learnt.units,
        views={},
        viewer=viewer,
        paths=[paths[i] for i in learnt.rows] if paths else [],
        others=data.cells.frame.iloc[learnt.rows].drop(columns=data.roles.columns),
        seed=seed,
        answers=judged,
        model=model,
    )


def _apply_marks(
    report: DiscoveryReport,
    views: Mapping[View, np.ndarray],
    marks: Marks | None,
    data: Data,
    learnt: np.ndarray,
) -> tuple[list[Shortcut], list[review.Column], dict[str, Rule]]:
    """Give every row its side of each candidate, as any marks correct it.

    Attributes that only the marks define get a column too, but no rule for new images.
    """
    rules, columns, shortcuts = report.rules(), [], []
    is_learnt = np.isin(np.arange(len(data)), learnt)
    positions = {name: rule.positions(views) for name, rule in rules.items()}
    for each in report.shortcuts:
        positions[each.name][learnt] = each.candidate.position
    for each in report.shortcuts:
        own = attributes.marks_of(each.name, marks, data, positions)
        column, rules[each.name] = attributes.of_candidate(
            each.name, rules[each.name], positions[each.name], views, own, is_learnt
        )
        columns.append(column)
        moved = column.positions[learnt]
        shortcuts.append(report.corrected(each, moved) if column.is_marked.any() else each)
    if marks:
        columns += attributes.of_marks_alone(marks, list(rules), views, data, is_learnt)
    return shortcuts, columns, rules


def _pictures_to_check(
    columns: list[review.Column],
    shortcuts: list[Shortcut],
    data: Data,
    learnt: np.ndarray,
    seed: int,
) -> dict[str, dict[str, Any]]:
    hints = {each.name: each.side_hints() for each in shortcuts}
    return {x.name: review.block(x, learnt, data, seed, hints.get(x.name)) for x in columns}


def _goes_with(needed: str, is_given: bool, **options: object) -> None:
    for name, value in options.items():
        if value is not None and not is_given:
            raise InputError(f"{option(name)} goes with {needed}.")


def _are_small(data: Data) -> bool:
    """Whether a dataset's images are small enough to be embedded at the least size.

    Small images gain nothing from being enlarged, and it takes twice as long.
    """
    picture = data.held and data.held.first_picture
    sides = getattr(picture, "shape" if is_array(picture) else "size", ())
    return bool(sides) and max(sides) <= _LEAST_SIZE + 16


def _class_phrases(describe: Mapping[object, str] | None, schema: Schema) -> dict[str, str]:
    """Choose a phrase for each class.

    Without descriptions the classes' names serve, if they are words.
    """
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
