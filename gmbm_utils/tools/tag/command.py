"""`gmbm tag`: turn a few words into a column of attribute values, which a person can correct."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from torch import nn

from gmbm_utils.core.dataset import UNKNOWN, Files
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest, output_file, write_text
from gmbm_utils.core.settings import DINOV2, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework import tagging
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.tools import phrases
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.data.categories import value_key
from gmbm_utils.tools.data.cells import Cells, fold
from gmbm_utils.tools.data.read import read_data
from gmbm_utils.tools.data.request import (
    Folders,
    Reading,
    Roles,
)
from gmbm_utils.tools.data.splitting import TEST
from gmbm_utils.tools.data.tables import MODELS_TAG
from gmbm_utils.tools.data.written import as_table
from gmbm_utils.tools.discover.views import View, Viewer
from gmbm_utils.tools.networks import image_size, named_network
from gmbm_utils.tools.tag import report
from gmbm_utils.tools.tag.report import Attribute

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
        return "\n".join([*self.findings, "", report.next_step(self.page)])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


@command
def tag(
    table: Any,
    image: str = "image",
    attribute: str | Sequence[str] | Mapping[str, Sequence[str]] = (),
    out: str | Path | None = None,
    *,
    sample: int = tagging.SAMPLE,
    text_model: str | Path | None = None,
    backbone: str | nn.Module = DINOV2,
    precision: str | None = None,
    split: Any = None,
    subject: Any = None,
    overwrite: bool = False,
    encoding: str | None = None,
    images: Folders = (),
    drop_blank: bool = False,
    skip_unreadable: bool = False,
    normalised: Sequence[Any] | None = None,
) -> Tagged:
    """Give each row one phrase of each `attribute`, and write the table and a page beside it.

    Cells of an attribute's column that a person filled in or changed are kept, and count for more.
    Past `sample` images, the tags are spread to the rest by a head on `backbone`.
    """
    reading = Reading(encoding, images, skip_unreadable, normalised, drop_blank=drop_blank)
    wanted = phrases.attributes(attribute)
    check_whole(option("sample"), sample, 20)
    if fold(image) in map(fold, wanted):
        raise InputError(f"{quoted(image)} names the images. Give the attribute another name.")
    path = page = None
    if out is not None:
        path = output_file(out, overwrite, [table], ".csv")
        page = output_file(path.with_name(f"{path.stem}.html"), overwrite)
        _refuse_edited(path, page)
    network = named_network(backbone, precision=precision)
    model = ImageText(Workspace.locate().cache, text_model, network.precision)
    model.phrases([f"a photo of {x}" for each in wanted.values() for x in each])

    roles = Roles.of(table, image, None, None, split, subject)
    every = read_data(table, roles, reading, every_column=True)
    known = {name: _corrections(every.cells, name, values) for name, values in wanted.items()}
    data = every.with_images()
    usable = np.searchsorted(every.places, data.places)
    viewer = Viewer(network, image_size(network, None), data.window)
    files = data.files(viewer.size)
    # So that no test row moves the tags that will be trained on.
    is_learnt = np.ones(len(data), bool) if data.parts is None else data.parts != TEST
    learnt = np.flatnonzero(is_learnt if is_learnt.any() else ~is_learnt)
    corrected = np.flatnonzero(np.any([x[usable] != UNKNOWN for x in known.values()], axis=0))
    looked = learnt
    if len(data) <= sample:
        features = tagging.seen_by(model, files, np.arange(len(data)))
        vectors = features[looked]
    else:
        features = viewer.vectors(View.BACKBONE, files.paths)
        looked = _telling_rows(model, files, features, learnt, wanted.values(), sample)
        looked = np.union1d(looked, np.intersect1d(corrected, learnt)[:sample])
        vectors = tagging.seen_by(model, files, looked)
        data.notes.append(report.was_spread(len(looked), len(data), network.name))

    is_beside = path and path.absolute().parent == every.cells.home.absolute() and not images
    frame = as_table(every, with_whole_paths=not is_beside)
    found = []
    for name, values in wanted.items():
        person = known[name][usable]
        logits = _logits(tagging.scores(model, vectors, values), features, looked, person[looked])
        found.append(Attribute(name, values, softmax(logits, axis=1), person))
        frame = _with_column(frame, found[-1], known[name], usable)
    for note in data.notes:
        _log.info("%s", note)
    findings = report.findings(found, model.name)
    html = report.to_html(found, findings, data.notes, files, frame.index[usable])
    frame = frame.reset_index(drop=True)
    if path and page:
        write_text(path, to_csv(frame))
        write_text(page, report.page(html, _content(path)))
    return Tagged(frame, findings, html, page)


def _telling_rows(
    model: ImageText,
    files: Files,
    features: np.ndarray,
    rows: np.ndarray,
    attributes: Iterable[list[str]],
    size: int,
) -> np.ndarray:
    """Half by chance and then, in rounds, those of which a head on the others is least sure.

    Such a head leans on whatever goes with the attribute, so those are where the two part.
    """
    seen = rows[tagging.sample_of(files, rows, size // 2)]
    for total in (3 * size // 4, size):
        vectors, rest = tagging.seen_by(model, files, seen), np.setdiff1d(rows, seen)
        margins = []
        for values in attributes:
            tags = tagging.as_logits(tagging.scores(model, vectors, values)).argmax(1)
            logits = np.sort(tagging.spread(features, seen, tags, len(values))[rest], axis=1)
            margins.append(logits[:, -1] - logits[:, -2])
        seen = np.union1d(seen, rest[np.min(margins, axis=0).argsort()[: total - len(seen)]])
    return seen


def _content(path: Path) -> str:
    return digest(np.frombuffer(path.read_bytes(), np.uint8))


def _refuse_edited(path: Path, page: Path) -> None:
    """The page holds the digest of the table that was written with it."""
    if page.exists() and not report.is_ours(page):
        raise InputError(
            f"{page} is not a page that gmbm wrote, so it is never replaced. Choose another name."
        )
    if path.exists() and not (page.exists() and _content(path).encode() in page.read_bytes()):
        raise InputError(
            f"{path} holds cells that `tag` did not write, so it is never replaced. To keep your "
            "changes, tag that table into a new file."
        )


def _corrections(cells: Cells, name: str, values: list[str]) -> np.ndarray:
    """The code of each cell that a person wrote, and UNKNOWN elsewhere."""
    frame, codes = cells.frame, {value_key(x): i for i, x in enumerate(values)}
    if twins := [x for x in frame if fold(x) == fold(name) and x != name]:
        raise InputError(
            f"{cells.name} has a column {quoted(twins[0])}. Spell {quoted(name)} so, or choose "
            "another name."
        )
    found = np.full(len(frame), UNKNOWN)
    if name in frame:
        own, models = (
            frame.reindex(columns=[name, name + MODELS_TAG], fill_value="")
            .astype(object)
            .map(value_key)
            .to_numpy()
            .T
        )
        is_own = (own != "") & (own != models)
        remedy = (
            f"Write one of {some(map(quoted, values), 10)}, or give the attribute another name."
        )
        found[is_own] = cells.take(is_own).parsed(name, lambda x: codes.get(value_key(x)), remedy)
    return found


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


def _with_column(
    frame: pd.DataFrame, attribute: Attribute, person: np.ndarray, usable: np.ndarray
) -> pd.DataFrame:
    """Beside it stands the model's own tag, which is blank where a person wrote the cell."""
    codes = person.copy()
    codes[usable] = attribute.codes
    tags = np.array([*attribute.values, ""], object)[codes]
    models = np.where(person == UNKNOWN, tags, "")
    return frame.assign(**{attribute.name: tags, attribute.name + MODELS_TAG: models})
