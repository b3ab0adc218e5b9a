"""`gmbm discover`: propose shortcuts from images and classes alone, for a person to judge."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import Dataset, Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import write_text
from gmbm_utils.core.settings import DINOV2, Network, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import Level, level_of
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework.heads import Objective, held_out_logits
from gmbm_utils.models import backbones, devices
from gmbm_utils.models.feed import Feed
from gmbm_utils.own_data.discovery import shortcuts
from gmbm_utils.own_data.export import output_folder
from gmbm_utils.own_data.inputs import categories, image_table, said
from gmbm_utils.own_data.inputs.features import check_weights, image_size, named_network
from gmbm_utils.own_data.inputs.guessed_columns import with_guesses
from gmbm_utils.own_data.inputs.image_dataset import two_labels, with_units
from gmbm_utils.own_data.inputs.image_table import Columns, ImageRows
from gmbm_utils.own_data.inputs.options import TableOptions, check_types
from gmbm_utils.own_data.inputs.reader import Source, fold
from gmbm_utils.own_data.pages import discovery_words as words
from gmbm_utils.own_data.pages import web
from gmbm_utils.own_data.pages.shortcut_report import SIDES, Shortcut, describe, gallery

_log = logging.getLogger(__name__)
REPORT, ATTRIBUTES = "report.html", "attributes.csv"
_L2 = 0.01


@dataclass(frozen=True)
class Discovery:
    """`attributes` is the table, with a column for each of `shortcuts`."""

    folder: Path | None
    shortcuts: list[Shortcut]
    attributes: pd.DataFrame
    html: str
    paths: Sequence[Path]  # in the order of each candidate's `position`
    verdict: str = ""

    def __str__(self) -> str:
        parts = [self.verdict, *("\n".join(found.sentences()) for found in self.shortcuts)]
        page = str(self.folder / REPORT) if self.folder else None
        return "\n\n".join([*parts, words.next_step(bool(self.shortcuts), page)])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def discover(
    table: Source,
    image: str = "image",
    label: str = "label",
    out: str | Path | None = None,
    *,
    backbone: str | nn.Module = DINOV2,
    weights: str = "",
    size: int | None = None,
    seed: int = 0,
    split: str | None = None,
    subject: str | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Discovery:
    """Propose up to eight shortcuts, and write report.html and attributes.csv to `out`.

    They come from the training rows alone. Other columns are only compared with them afterwards.
    """
    check_types(locals())
    show_progress()
    options = TableOptions.of(reading, but=["bins", "categorical", "keep_blank"])
    check_whole("seed", seed, 0)
    network = named_network(backbone, weights)
    size = image_size(network, size)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        output_folder.check(folder, (REPORT, ATTRIBUTES), overwrite, [table])
    label = categories.one_column(label, "label")
    exact = sorted(categories.among(options.as_written, [label]))
    columns = Columns(str(image), label, (), split, subject, as_written=exact)
    every, columns, home = image_table.read(table, columns, True, options.encoding)
    columns = with_guesses(every, columns)
    check_weights(network, size)
    used = replace(every, frame=every.frame[list(dict.fromkeys(columns.names()))])
    rows = image_table.checked_rows(used, columns, home, options, size)
    frame = every.frame.loc[rows.table.frame.index].assign(**dict(rows.table.frame.items()))
    notes = list(rows.table.notes)
    schema, everything = image_table.annotations(rows.table, columns, notes)
    notes += two_labels(rows, everything.labels)
    learnt = _rows_to_learn_from(rows, columns, everything, notes)
    classes, labels = np.unique(learnt.labels, return_inverse=True)
    schema = replace(schema, classes=tuple(schema.classes[y] for y in classes))

    dataset = Dataset(schema, rows.images, everything, everything)
    feed = Feed(dataset, network, Workspace.locate().cache, devices.pick_device())
    views = [feed.vectors(everything)]
    if network.pretrained:  # it can pass over a small mark or a tint, which thumbnails show plainly
        views.append(torch.tensor(rows.thumbnails).float())
    candidates = shortcuts.candidates([x[learnt.rows] for x in views], labels, seed, learnt.units)
    found = []
    if candidates:
        (logits,) = held_out_logits(
            views[0][learnt.rows], labels, len(classes), [Objective(_L2)], seed, learnt.units
        )
        correct = logits.argmax(1).numpy() == labels
        others = frame.drop(columns=columns.names()).iloc[learnt.rows]
        found = [
            describe(
                f"shortcut_{i}",
                each,
                schema,
                labels,
                correct,
                others,
                learnt.units,
                len(candidates),
            )
            for i, each in enumerate(candidates, 1)
        ]
    sides = {}
    for each in found:
        positions = each.candidate.positions(views[each.candidate.view].numpy())
        positions[learnt.rows] = each.candidate.position
        sides[each.name] = np.array(SIDES)[(positions > 0).astype(int)]

    assert rows.images.files is not None
    attributes, columns = _attributes(frame, columns, rows.images.files.paths, sides, notes)
    for note in notes:
        _log.info("%s", note)
    files = replace(rows.images.files, paths=[rows.images.files.paths[i] for i in learnt.rows])
    seen_by = network.name if network.pretrained else "raw pixels"
    verdict = words.nothing_found(len(learnt), shortcuts.least_difference(labels), seen_by)
    if found:
        leant_on = [each.name for each in found if each.is_leant_on]
        verdict = words.found(f"a plain model on {seen_by}", list(sides), leant_on, len(learnt))
    html = web.render(
        "discovery",
        target=label,
        verdict=verdict,
        next_step=words.next_step(bool(found), None),
        shortcuts=[(each, gallery(each, labels, files, seed)) for each in found],
        sides=SIDES,
        notes=notes,
        warnings=[note for note in notes if level_of(note) is Level.WARNING],
        command=folder and _fit_command(folder, columns, network, size),
    )
    if folder:
        with output_folder.writing(folder) as incoming:
            write_text(incoming / REPORT, web.page(f"Candidate shortcuts: {label}", html))
            write_text(incoming / ATTRIBUTES, to_csv(attributes))
    return Discovery(folder, found, attributes, html, files.paths, verdict)


def _rows_to_learn_from(
    rows: ImageRows, columns: Columns, everything: Split, notes: list[str]
) -> Split:
    """The training rows, but for those of stray classes."""
    is_train = image_table.training_rows(rows.table, columns)
    train = everything if is_train is None else everything.take(is_train)
    if len(train) < len(everything):
        notes.append(said.learnt_from_training(len(train), len(everything) - len(train)))
    train = train.take(~np.isin(train.labels, image_table.stray_classes(train.labels)))
    if len(np.unique(train.labels)) < 2:
        raise InputError(f"{rows.table.name} has training images of one class, but needs two.")
    return with_units(train, rows, columns)


def _attributes(
    frame: pd.DataFrame,
    columns: Columns,
    paths: Sequence[Path],
    sides: dict[str, np.ndarray],
    notes: list[str],
) -> tuple[pd.DataFrame, Columns]:
    """The user's rows in order, with every column that they had. The paths are made whole."""

    def free(name: str) -> str:
        taken = set(map(fold, frame))
        return next(
            x
            for x in (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3)))
            if fold(x) not in taken
        )

    renamed = {}
    for name in [x for x in frame if re.fullmatch(r"shortcut_\d", fold(x))]:
        renamed[name] = free(f"earlier_{name}")
        frame = frame.rename(columns=renamed)
        notes.append(said.column_renamed(name, renamed[name]))
    roles = {role: getattr(columns, role) for role in ("image", "label", "split", "subject")}
    now: dict[str, Any] = {role: renamed.get(name, name) for role, name in roles.items()}
    columns = replace(columns, **now)
    whole = [str(path.absolute()) for path in paths]
    if whole != list(frame[columns.image]):
        frame[free(f"{columns.image}_as_given")] = frame[columns.image]
        frame[columns.image] = whole
    for name, values in sides.items():
        frame[name] = values
    return frame.sort_index().reset_index(drop=True), columns


def _fit_command(folder: Path, columns: Columns, network: Network, size: int) -> str:
    """It works from any folder, and a second time."""
    weights = Path(network.weights).expanduser()
    is_named = network.name != DINOV2 and network.name not in backbones.CUSTOM
    flags = {
        "image": columns.image,
        "label": columns.label,
        "split": columns.split,
        "subject": columns.subject,
        "as-written": columns.as_written and columns.label,
        "method": "auto",
        "out": folder.absolute() / "model",
        "backbone": is_named and network.name,
        "size": size != image_size(network, None) and size,
        "weights": network.weights
        and (weights.absolute() if weights.exists() else network.weights),
    }
    parts = ["gmbm", "fit", str(folder.absolute() / ATTRIBUTES), "--overwrite"]
    for flag, value in flags.items():
        if value:
            parts += (
                [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
            )
    return shlex.join(parts)
