"""`gmbm tag`: turn a few words into a column of attribute values, which a person can correct."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.files import atomic, digest, output_file, write_text
from gmbm_utils.engine.core.notes import quote, some
from gmbm_utils.engine.core.settings import DINOV2, Precision, check_whole
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework import tagging
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools import phrases, review
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.data.categories import value_key
from gmbm_utils.tools.data.cells import Cells, fold
from gmbm_utils.tools.data.data import Data, as_table
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.read import read_data
from gmbm_utils.tools.data.request import (
    Reading,
    ReadingOptions,
    Roles,
)
from gmbm_utils.tools.data.splitting import TEST
from gmbm_utils.tools.data.tables import MODELS_TAG
from gmbm_utils.tools.discover.views import View, Viewer
from gmbm_utils.tools.networks import image_size, named_network
from gmbm_utils.tools.review import Column, Marked
from gmbm_utils.tools.tag import report

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tagged:
    """What `tag` returns. Print it, or show it in a notebook.

    Attributes
    ----------
    table : DataFrame
        Your rows in order, with a column for each attribute.
    findings : list of str
        What was tagged, and how far it has been checked.
    page : Path or None
        Where you can correct the tags.

    Examples
    --------
    >>> from pathlib import Path
    >>> from PIL import Image
    >>> Path("photos").mkdir()
    >>> for colour in ("green", "grey"):
    ...     Image.new("RGB", (32, 32), colour).save(f"photos/{colour}.png")
    >>> tagged = tag("photos", attribute={"scene": ["a lawn", "a road"]})
    >>> tagged.findings[0].kind
    'model_labelled'
    """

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
    marks: str | Path | pd.DataFrame | None = None,
    sample: int = tagging.SAMPLE,
    text_model: str | Path | None = None,
    backbone: str | nn.Module = DINOV2,
    precision: Precision | None = None,
    split: Any = None,
    subject: Any = None,
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Tagged:
    """Label an attribute of some images from a few words, by an image-text model.

    The tags are model-labelled. Your marks, and the cells of its column that you changed, are
    kept. Only a confirmed sample among the marks moves similar images.

    Parameters
    ----------
    table : path, DataFrame or dataset
        A table with a row for each image, a folder with one for each class, or a torch or
        Hugging Face dataset. Image paths are relative to the table's folder or, for a data
        frame, to the current one.
    image : str
        The column of the images.
    attribute : str, list of str or dict
        Each attribute's name and phrases: "scene=indoors,outdoors", or {"scene": [...]}.
    out : path, optional
        A .csv file for the table. A page for checking it is written beside that.
    marks : path or DataFrame, optional
        Your corrections, as the page saves them.
    sample : int
        The text model sees so many images, and a head on `backbone` spreads its tags to the
        rest.
    text_model : str or path, optional
        Another SigLIP model than google/siglip-base-patch16-224, or a folder that holds one.
    backbone : str or module
        "facebook/dinov2-small", any "timm/NAME" or your own module.
    precision : {"auto", "float32", "fast"}, optional
        The frozen backbone's arithmetic. By default, rows that are scored get float32, and the
        rest may get bfloat16 or int8.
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
    Tagged
        Its `table` has the new columns.

    Examples
    --------
    >>> from pathlib import Path
    >>> from PIL import Image
    >>> Path("photos").mkdir()
    >>> for colour in ("green", "grey"):
    ...     Image.new("RGB", (32, 32), colour).save(f"photos/{colour}.png")
    >>> tagged = tag("photos", attribute={"scene": ["a lawn", "a road"]})
    >>> "scene" in tagged.table
    True
    """
    wanted = phrases.attributes(attribute)
    check_whole(option("sample"), sample, 20)
    if fold(image) in map(fold, wanted):
        raise InputError(f"{quote(image)} names the images. Give the attribute another name.")
    path = page = None
    if out is not None:
        path = output_file(out, overwrite, [table, marks], ".csv")
        page = output_file(path.with_name(f"{path.stem}.html"), overwrite)
        _refuse_edited(path, page)
    given = None if marks is None else Marks.read(marks)
    if given and not any(map(given.named, wanted)):
        raise InputError(
            f"{given.cells.name} has marks of {some(map(quote, given.attributes))}, but none of "
            f"{some(map(quote, wanted))}. Give the attribute the same name in both."
        )
    network = named_network(backbone, precision=precision)
    model = ImageText(Workspace.locate().cache, text_model, network.precision)
    model.phrases([f"a photo of {x}" for each in wanted.values() for x in each])

    roles = Roles.of(table, image, None, None, split, subject)
    every = read_data(table, roles, Reading(**reading), every_column=True)
    known = {name: _marks_and_edits(given, name, values, every) for name, values in wanted.items()}
    data = every.with_images()
    usable = np.searchsorted(every.places, data.places)
    viewer = Viewer(network, image_size(network, None), data.window)
    files = data.files(viewer.size)
    # So that no test row moves the tags that will be trained on.
    is_learnt = np.ones(len(data), bool) if data.parts is None else data.parts != TEST
    is_learnt |= not is_learnt.any()
    learnt = np.flatnonzero(is_learnt)
    looked = learnt
    if len(data) <= sample:
        features = tagging.seen_by(model, files, np.arange(len(data)))
        vectors = features[looked]
    else:
        features = viewer.vectors(View.BACKBONE, files.paths)
        looked = _telling_rows(model, files, features, learnt, wanted.values(), sample)
        vectors = tagging.seen_by(model, files, looked)
        data.notes.append(report.was_spread(len(looked), len(data), network.name))

    is_beside = (
        path and path.absolute().parent == every.cells.home.absolute() and not every.reading.images
    )
    frame = as_table(every, with_whole_paths=not is_beside)
    found, unfit = [], {}
    for name, values in wanted.items():
        logits = _logits(tagging.scores(model, vectors, values), features, looked)
        found.append(Column.of(name, values, features, known[name].take(usable), is_learnt, logits))
        unfit[name] = tagging.unfitting(model, vectors, values)
        frame = _with_column(frame, found[-1], known[name].codes, usable)
    for note in data.notes:
        _log.info("%s", note)
    findings = report.findings(found, unfit, model.name)
    blocks = [review.block(each, learnt, data) for each in found]
    html = report.to_html(blocks, review.saving(given), findings, data.notes)
    frame = frame.reset_index(drop=True)
    if path and page:
        with atomic(path) as incoming:  # if the page cannot be written, nor is the table
            write_text(incoming, to_csv(frame))
            write_text(page, report.page(html, _content(incoming)))
    return Tagged(frame, findings, html, page)


def _telling_rows(
    model: ImageText,
    files: Files,
    features: np.ndarray,
    rows: np.ndarray,
    attributes: Iterable[list[str]],
    size: int,
) -> np.ndarray:
    """Choose the rows to tag: half by chance, and the rest where a head is least sure.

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
    """Refuse to replace a table that was edited, or a page that is not ours.

    The page holds the digest of the table that was written with it.
    """
    if page.exists() and not report.is_ours(page):
        raise InputError(
            f"{page} is not a page that gmbm wrote, so it is never replaced. Choose another name."
        )
    if path.exists() and not (page.exists() and _content(path).encode() in page.read_bytes()):
        raise InputError(
            f"{path} holds cells that `tag` did not write, so it is never replaced. To keep your "
            "changes, tag that table into a new file."
        )


def _marks_and_edits(marks: Marks | None, name: str, values: list[str], data: Data) -> Marked:
    edits, marked = _edited_cells(data.cells, name, values), Marked.of(marks, name, values, data)
    return replace(marked, codes=np.where(marked.codes == UNKNOWN, edits, marked.codes))


def _edited_cells(cells: Cells, name: str, values: list[str]) -> np.ndarray:
    """The code of each cell that a person wrote, and UNKNOWN elsewhere."""
    frame, codes = cells.frame, {value_key(x): i for i, x in enumerate(values)}
    if twins := [x for x in frame if fold(x) == fold(name) and x != name]:
        raise InputError(
            f"{cells.name} has a column {quote(twins[0])}. Spell {quote(name)} so, or choose "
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
        remedy = f"Write one of {some(map(quote, values), 10)}, or give the attribute another name."
        found[is_own] = cells.take(is_own).parsed(name, lambda x: codes.get(value_key(x)), remedy)
    return found


def _logits(scores: np.ndarray, features: np.ndarray, looked: np.ndarray) -> np.ndarray:
    """Compute logits for every row of `features`, from the scores of those `looked` at."""
    logits = tagging.as_logits(scores)
    if len(looked) == len(features):
        return logits
    every = tagging.spread(features, looked, logits.argmax(1), scores.shape[1])
    every[looked] = logits
    return every


def _with_column(
    frame: pd.DataFrame, attribute: Column, person: np.ndarray, usable: np.ndarray
) -> pd.DataFrame:
    """Add an attribute's column, and beside it the model's tag, blank where a person wrote."""
    codes = person.copy()
    codes[usable] = attribute.codes
    tags = np.array([*attribute.values, ""], object)[codes]
    models = np.where(person == UNKNOWN, tags, "")
    return frame.assign(**{attribute.name: tags, attribute.name + MODELS_TAG: models})
