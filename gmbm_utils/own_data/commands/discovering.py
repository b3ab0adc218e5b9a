"""`gmbm discover`: propose shortcuts from images and classes alone, for a person to judge."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import Dataset, Split
from gmbm_utils.core.files import write_text
from gmbm_utils.core.settings import DINOV2, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework.heads import Objective, held_out_logits
from gmbm_utils.models import devices
from gmbm_utils.models.feed import Feed
from gmbm_utils.own_data.discovery import shortcuts
from gmbm_utils.own_data.export import output_folder
from gmbm_utils.own_data.inputs import categories, image_table
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.features import image_size, named_network
from gmbm_utils.own_data.inputs.image_paths import folders
from gmbm_utils.own_data.inputs.reader import Source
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

    def __str__(self) -> str:
        lines = [line for found in self.shortcuts for line in (*found.sentences(), "")]
        if not lines:
            lines = ["No clear split of the images goes with the class, so nothing is proposed."]
        if self.folder:
            lines.append(f"Open {self.folder / REPORT}, and judge by the pictures.")
        return "\n".join(lines).rstrip()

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
    images: str | Path | Sequence[str | Path] = (),
    as_written: Sequence[str] = (),
    drop_blank: bool = False,
    missing: Sequence[object] = (),
    fill: Mapping[str, object] | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> Discovery:
    """Propose up to eight shortcuts, and write report.html and attributes.csv to `out`.

    Other columns never shape a candidate. They are only compared with it afterwards.
    """
    show_progress()
    check_whole("seed", seed, 0)
    network = named_network(backbone, weights)
    size = image_size(network, size)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        output_folder.check(folder, (REPORT, ATTRIBUTES), overwrite, [table])
    label = categories.one_column(label, "label")
    exact = sorted(categories.among(as_written, [label]))
    every, columns, home = image_table.read(
        table, image_table.Columns(image, label, (), as_written=exact), others=True
    )
    usable = image_table.usable(every, columns, Blanks(drop_blank, False, missing, fill or {}))
    cache = Workspace.locate().cache
    used = replace(usable, frame=usable.frame[[image, label]])
    rows = image_table.with_images(used, image, home, size, cache, folders(images), skip_unreadable)
    notes = list(rows.table.notes)
    schema, everything = image_table.annotations(rows.table, columns, notes)
    for note in notes:
        _log.info("%s", note)

    dataset = Dataset(schema, rows.images, everything, everything)
    vectors = Feed(dataset, network, cache, devices.pick_device()).vectors(everything)
    frame = usable.frame.loc[rows.table.frame.index]
    others = frame.drop(columns=[image, label])
    found = []
    # A pretrained network can pass over a small mark or a tint, which thumbnails show plainly.
    views = [vectors, torch.tensor(rows.thumbnails).float()] if network.pretrained else [vectors]
    if candidates := shortcuts.candidates(views, everything.labels, seed):
        correct = _held_out_correct(vectors, everything, rows.copies, seed)
        found = [
            describe(f"shortcut_{number}", candidate, schema, everything.labels, correct, others)
            for number, candidate in enumerate(candidates, 1)
        ]

    files = rows.images.files
    assert files is not None
    attributes = _attributes(frame, image, files.paths, found)
    command = ["gmbm", "fit", str(Path(folder or ".", ATTRIBUTES))]
    command += ["--image", image, "--label", label, "--method", "auto", "--out", "model"]
    if isinstance(backbone, str) and backbone != DINOV2:
        command += ["--backbone", backbone]
    if size != image_size(network, None):
        command += ["--size", str(size)]
    command += ["--weights", str(weights)] if weights else []
    command += ["--as-written", label] if exact else []
    html = web.render(
        "discovery",
        target=label,
        images=len(everything),
        backbone=network.name if network.pretrained else "raw pixels",
        shortcuts=[(each, gallery(each, everything.labels, files, seed)) for each in found],
        sides=SIDES,
        notes=notes,
        command=shlex.join(command),
    )
    if folder:
        with output_folder.writing(folder) as incoming:
            write_text(incoming / REPORT, web.page(f"Candidate shortcuts: {label}", html))
            write_text(incoming / ATTRIBUTES, to_csv(attributes))
    return Discovery(folder, found, attributes, html, files.paths)


def _held_out_correct(
    vectors: torch.Tensor, rows: Split, copies: np.ndarray, seed: int
) -> np.ndarray:
    """Whether a plain linear head gets each image right, having seen no copy of it."""
    _, first, copy_of = np.unique(copies, return_index=True, return_inverse=True)
    classes = int(rows.labels.max()) + 1
    (logits,) = held_out_logits(vectors[first], rows.labels[first], classes, [Objective(_L2)], seed)
    return logits.argmax(1).numpy()[copy_of] == rows.labels


def _attributes(
    frame: pd.DataFrame, image: str, paths: Sequence[Path], found: list[Shortcut]
) -> pd.DataFrame:
    """The user's rows in order. The paths are made whole, since the table has moved."""
    frame = frame.rename(columns=lambda name: re.sub(r"^(?i:shortcut_\d)$", r"earlier_\g<0>", name))
    whole = [str(path.absolute()) for path in paths]
    if whole != list(frame[image]):
        frame = frame.assign(**{f"{image}_as_given": frame[image], image: whole})
    sides = {each.name: np.array(SIDES)[each.candidate.sides] for each in found}
    return frame.assign(**sides).sort_index().reset_index(drop=True)
