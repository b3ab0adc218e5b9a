"""`gmbm tag`: turn a few words into a column of attribute values, which a person can correct."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import UNKNOWN
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import refuse_existing, write_text
from gmbm_utils.core.images import cached_images
from gmbm_utils.core.settings import DINOV2, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework import tagging
from gmbm_utils.models import precision as precisions
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.own_data.discovery.attributes import with_whole_paths
from gmbm_utils.own_data.discovery.views import View, Viewer
from gmbm_utils.own_data.export.output_folder import refuse_input
from gmbm_utils.own_data.inputs import image_paths, phrases
from gmbm_utils.own_data.inputs.categories import value_key
from gmbm_utils.own_data.inputs.features import image_size, named_network
from gmbm_utils.own_data.inputs.folder_layout import class_folders
from gmbm_utils.own_data.inputs.held_data import Held, is_held
from gmbm_utils.own_data.inputs.options import check_types
from gmbm_utils.own_data.inputs.reader import MODELS_TAG, UserTable, fold, read_cells
from gmbm_utils.own_data.inputs.survey import skipped, survey
from gmbm_utils.own_data.pages import tag_report
from gmbm_utils.own_data.pages.tag_report import Attribute

_log = logging.getLogger(__name__)
_CORRECTION = 20.0  # how many of the model's tags a person's weighs


@dataclass(frozen=True)
class Tagged:
    """`table` has the user's rows in order, with a column for each attribute."""

    table: pd.DataFrame
    findings: list[str]
    html: str
    page: Path | None = None

    def __str__(self) -> str:
        return "\n".join([*self.findings, "", tag_report.next_step(self.page)])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


@precisions.as_option
def tag(
    table: Any,
    image: str = "image",
    attribute: str | Sequence[str] | Mapping[str, Sequence[str]] = (),
    out: str | Path | None = None,
    *,
    sample: int = tagging.SAMPLE,
    text_model: str | None = None,
    backbone: str | nn.Module = DINOV2,
    precision: str | None = None,
    images: str | Path | Sequence[str | Path] = (),
    encoding: str | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> Tagged:
    """Give each row one phrase of each `attribute`, and write the table and a page beside it.

    Cells of an attribute's column that a person filled in or changed are kept, and count for more.
    Past `sample` images, the tags are spread to the rest by a head on `backbone`.
    """
    held = Held(table, image, None) if is_held(table) else None
    check_types(locals() | ({"table": ""} if held else {}))
    show_progress()
    wanted = phrases.attributes(attribute)
    check_whole(option("sample"), sample, 20)
    if fold(str(image)) in map(fold, wanted):
        raise InputError(f"{quoted(image)} names the images. Give the attribute another name.")
    path = None if out is None else Path(out).expanduser()
    page = path and path.with_name(f"{path.stem}.html")
    if path and page:
        _check_outputs(path, page, table, overwrite)
    cache = Workspace.locate().cache
    model = ImageText(cache, text_model)
    model.phrases([f"a photo of {x}" for each in wanted.values() for x in each])

    notes: list[str] = []
    rows, home = _read(held.table(notes) if held else table, str(image), encoding, notes)
    frame = rows.frame
    known = {name: _corrections(rows, name, values) for name, values in wanted.items()}
    paths = image_paths.locate(frame[image], home, image_paths.folders(images))
    seen = survey(paths, cache)
    notes += [*rows.notes, *seen.notes(), *skipped(seen.faults, len(paths), skip_unreadable)]
    usable = np.flatnonzero(seen.readable)
    network = named_network(backbone)
    viewer = Viewer(network, image_size(network, None), seen.window())
    files = cached_images([paths[i] for i in usable], viewer.size, cache, viewer.window).files
    assert files
    corrected = np.flatnonzero(np.any([x[usable] != UNKNOWN for x in known.values()], axis=0))
    looked = np.union1d(
        tagging.sample_of(files, np.arange(len(usable)), sample), corrected[:sample]
    )
    vectors = features = tagging.seen_by(model, files, looked)
    if len(looked) < len(usable):
        features = viewer.vectors(View.BACKBONE, files.paths)
        notes.append(tag_report.was_spread(len(looked), len(usable), network.name))

    found = []
    for name, values in wanted.items():
        person = known[name][usable]
        logits = _logits(tagging.scores(model, vectors, values), features, looked, person[looked])
        found.append(Attribute(name, values, softmax(logits, axis=1), person))
        frame = _with_column(frame, found[-1], frame.index[usable])
    if not held and (path is None or path.absolute().parent != home.absolute() or images):
        frame = with_whole_paths(frame, str(image), paths)
    for note in notes:
        _log.info("%s", note)
    findings = tag_report.findings(found, model.name)
    html = tag_report.to_html(found, findings, notes, files, frame.index[usable])
    frame = frame.reset_index(drop=True)
    if path and page:
        write_text(path, to_csv(frame))
        write_text(page, tag_report.page(html))
    return Tagged(frame, findings, html, page)


def _check_outputs(path: Path, page: Path, table: object, overwrite: bool) -> None:
    if path == page:
        raise InputError(
            f"{option('out')} names the table, so end it in .csv. The page goes beside it."
        )
    for output in (path, page):
        refuse_existing(output, overwrite)
    if page.exists() and not tag_report.is_ours(page):
        raise InputError(
            f"{page} is not a page that gmbm wrote, so it is never replaced. Choose another name."
        )
    refuse_input(path, [table])
    if path.exists() and not _is_uncorrected(path):
        raise InputError(
            f"{path} holds cells that `tag` did not write, so it is never replaced. To keep your "
            "corrections, tag that table into a new file."
        )


def _is_uncorrected(path: Path) -> bool:
    """Whether it is a table of `tag`'s in which every tag is still the model's."""
    try:
        rows = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
    except ValueError:
        return False
    names = [name for name in rows if name + MODELS_TAG in rows]
    return bool(names) and all(rows[x].equals(rows[x + MODELS_TAG]) for x in names)


def _read(table: Any, image: str, encoding: str | None, notes: list[str]) -> tuple[UserTable, Path]:
    home = Path.cwd() if isinstance(table, pd.DataFrame) else Path(table).expanduser()
    if not isinstance(table, pd.DataFrame) and home.is_dir():
        if any(x.is_dir() and not x.name.startswith(".") for x in home.iterdir()):
            table, found = class_folders(home, image, "label")
        else:
            paths, found = image_paths.images_among([home])
            table = pd.DataFrame({image: [path.name for path in paths]})
        notes += found
    elif not isinstance(table, pd.DataFrame):
        home = home.parent
    rows = read_cells(table, [image], True, encoding, image)
    if (blank := rows.frame[image] == "").any():
        raise InputError(
            f"{rows.name}: {quoted(image)} is blank in row {blank.idxmax()}. Fill it in, or remove "
            "the row."
        )
    return rows, home


def _corrections(table: UserTable, name: str, values: list[str]) -> np.ndarray:
    """The code of each cell that a person wrote, and UNKNOWN elsewhere."""
    frame, codes = table.frame, {value_key(x): i for i, x in enumerate(values)}
    if twins := [x for x in frame if fold(x) == fold(name) and x != name]:
        raise InputError(
            f"{table.name} has a column {quoted(twins[0])}. Spell {quoted(name)} so, or choose "
            "another name."
        )
    if name not in frame:
        return np.full(len(frame), UNKNOWN)
    models = frame.get(name + MODELS_TAG, pd.Series("", frame.index))
    is_own = (frame[name] != "") & (frame[name].map(value_key) != models.map(value_key))
    remedy = f"Write one of {some(map(quoted, values), 10)}, or give the attribute another name."
    own = replace(table, frame=frame[is_own]).parsed(
        name, lambda x: codes.get(value_key(x)), remedy
    )
    return own.reindex(frame.index, fill_value=UNKNOWN).to_numpy(int)


def _logits(
    scores: np.ndarray, features: np.ndarray, looked: np.ndarray, person: np.ndarray
) -> np.ndarray:
    """For every row of `features`, from the scores and corrections of those `looked` at."""
    logits, is_own = tagging.as_logits(scores), person != UNKNOWN
    if len(looked) == len(features) and not is_own.any():
        return logits
    values = np.where(is_own, person, logits.argmax(1))
    every = tagging.spread(
        features, looked, values, scores.shape[1], np.where(is_own, _CORRECTION, 1)
    )
    if not is_own.any():
        every[looked] = logits
    return every


def _with_column(frame: pd.DataFrame, attribute: Attribute, index: pd.Index) -> pd.DataFrame:
    """Beside it stands the model's own tag, which is blank where a person wrote the cell."""
    tags = pd.Series(np.array(attribute.values, object)[attribute.codes], index)
    columns = {attribute.name: tags, attribute.name + MODELS_TAG: tags.mask(attribute.is_own, "")}
    return frame.assign(
        **{name: x.reindex(frame.index, fill_value="") for name, x in columns.items()}
    )
