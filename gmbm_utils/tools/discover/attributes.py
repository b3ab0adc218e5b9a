"""The user's table with a column for each candidate or marked attribute, and the call on it."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.notes import note, quote
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.networks import backbones
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.data import Data, free_name
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.request import NONE, Roles, as_list
from gmbm_utils.tools.data.tables import FOUND
from gmbm_utils.tools.discover.views import SIDES, Rule, View, Viewer
from gmbm_utils.tools.networks import image_size
from gmbm_utils.tools.review import Column, Marked

_DRIFT = 0.2  # of the marked images' distance from the boundary


def of_candidate(
    name: str,
    rule: Rule,
    positions: np.ndarray,
    views: Mapping[View, np.ndarray],
    marked: Marked,
    is_learnt: np.ndarray,
) -> tuple[Column, Rule]:
    """Make a candidate's column and its rule for new images, both corrected by the marks."""
    logits = np.outer(positions, [-1, 1]).astype(np.float32)
    column = Column.of(name, SIDES, views[rule.view], marked, is_learnt, logits)
    if head := column.correction:
        weight, offset = head.weight.diff(dim=0)[0].numpy() / 2, float(head.bias.diff()) / 2
        rule = replace(rule, weight=(rule.weight + weight).tolist(), offset=rule.offset + offset)
    return column, rule


def marks_of(
    name: str, marks: Marks | None, data: Data, positions: Mapping[str, np.ndarray]
) -> Marked:
    """Find the marks of a candidate, if it is still the split that was marked.

    A name is only a rank, which another table gives to another split. Then they are refused.
    """
    marked = Marked.of(marks, name, SIDES, data)
    if not marks or not marks.named(name):
        return marked
    codes, then = marked.codes, marks.positions(name, data)
    is_marked, is_placed = codes != UNKNOWN, ~np.isnan(then)
    if is_placed.any():
        drift = np.abs(positions[name] - then)[is_placed].mean()
        is_other = drift > _DRIFT * np.abs(then[is_placed]).mean() + 0.01
    else:  # marks that were written by hand can only be held against the other candidates
        fits = {
            k: abs(np.mean((x > 0)[is_marked] == codes[is_marked]) - 0.5)
            for k, x in positions.items()
        }
        is_other = max(fits.values()) - fits[name] > max(0.2, 1 / np.sqrt(is_marked.sum()))
    if is_other:
        raise InputError(
            f"{marks.cells.name} has marks of {quote(name)}, but that is another split now. Use "
            "the table and options that you marked them with, or rename their attribute, which "
            "then gets a column of its own."
        )
    return marked


def of_marks_alone(
    marks: Marks,
    candidates: list[str],
    views: Mapping[View, np.ndarray],
    data: Data,
    is_learnt: np.ndarray,
) -> list[Column]:
    """Make a column for each attribute that only the marks define."""
    columns, vectors = [], next(iter(views.values()))
    if (amounts := views.get(View.KINDS)) is not None:  # repeated, to count as much
        vectors = np.hstack([vectors, np.tile(amounts, vectors.shape[1] // amounts.shape[1])])
    for name in [name for name in marks.attributes if fold(name) not in candidates]:
        if FOUND.fullmatch(fold(name)):
            raise InputError(
                f"{marks.cells.name} has marks of {quote(name)}, but there is no such candidate "
                "now. Use the table and options that you marked them with."
            )
        values = marks.values(name)
        marked = Marked.of(marks, name, values, data)
        if len(np.setdiff1d(marked.codes[is_learnt & ~marked.is_correction], [UNKNOWN])) < 2:
            raise InputError(
                f"The marks of {quote(name)} need two values among the training images, since "
                "nothing is learnt from test rows. Mark more."
            )
        columns.append(Column.of(name, values, vectors, marked, is_learnt))
    return columns


ATTRIBUTES = "attributes.csv"


@dataclass(frozen=True)
class Call:
    """The command at the foot of the page.

    Between its `start` and `end` comes `each` once for every ticked NAME.
    """

    start: str
    each: str
    separator: str = ""
    end: str = ""
    quoted: Callable[[str], str] = json.dumps  # an attribute's name comes from the user
    marks: str = ""  # what makes it read a page's corrections, if anything can


def table(
    frame: pd.DataFrame, added: Mapping[str, pd.Series], notes: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The user's rows in order, with every column that they had; and those that were renamed."""
    renamed = {}
    for old in [name for name in frame if FOUND.fullmatch(fold(name))]:
        new = renamed[old] = free_name(frame, f"earlier_{old}")
        frame = frame.rename(columns=renamed)
        text = f"Your column {quote(old)} is kept as {quote(new)}."
        notes.append(note("column_renamed", text, old=old, new=new))
    for name, values in added.items():
        frame = frame.assign(**{free_name(frame, name): values.reindex(frame.index, fill_value="")})
    return frame.reset_index(drop=True), renamed


def _subject(data: Data, asked: Roles) -> str | None:
    """Choose the `--subject` that the page's command passes on.

    What to pass on. In the written table, a level of folders is only one more column.
    """
    if asked.subjects is not None:
        return [*asked.subjects, NONE][0]
    return next((x for x in data.roles.subjects or () if x in data.cells.folders), None)


def fit_command(
    folder: Path,
    data: Data,
    asked: Roles,
    renamed: Mapping[str, str],
    viewer: Viewer,
    has_blanks: bool,
) -> Call:
    """Write the `gmbm fit` command for the page.

    It works from any folder, and a second time. What was not `asked` for, `fit` finds too.
    """
    network, label = viewer.portable().network, str(asked.label)
    is_named = network.name != DINOV2 and network.name not in backbones.CUSTOM
    subject = _subject(data, asked)
    columns = {
        "image": asked.image,
        "label": label,
        "split": asked.split,
        "subject": subject,
        "as-written": label if data.reading.is_as_written(label) else None,
    }
    flags = {
        **{flag: renamed.get(name, name) for flag, name in columns.items() if name},
        "out": folder.absolute() / "model",
        "backbone": is_named and network.name,
        "size": viewer.size != image_size(network, None) and viewer.size,
        "weights": network.weights,
    }
    parts = ["gmbm", "fit", str(folder.absolute() / ATTRIBUTES), "--overwrite"]
    parts += ["--keep-blank"] if has_blanks else []
    parts += [f"--test={value}" for value in as_list(data.reading.test)]
    for flag, value in flags.items():
        if value:
            is_dashed = str(value).startswith("-")
            parts += [f"--{flag}={value}"] if is_dashed else [f"--{flag}", str(value)]
    # A dataset's marks name its items by position, and the table by their cached files.
    marks = "" if data.held else " --marks marks.csv"
    return Call(shlex.join(parts), " --bias NAME", quoted=shlex.quote, marks=marks)


def repair_call(data: Data, asked: Roles, has_preprocess: bool, classes: object) -> Call:
    """Write the `repair` call, for one who wrote `found = discover(data, model=model)`."""
    named: dict[str, object] = {}
    if not data.held:
        subject = _subject(data, asked)
        named = {
            "image": asked.image,
            "label": asked.label,
            "split": asked.split,
            "subject": subject,
            "test": as_list(data.reading.test) or None,
        }
    named["classes"] = None if classes is None else list(map(str, as_list(classes)))
    end = "".join(f", {name}={value!r}" for name, value in named.items() if value is not None)
    end += ", preprocess=preprocess)" if has_preprocess else ")"
    if data.held:
        return Call(
            "repaired = repair(model, data, bias=found.attributes[[", "NAME", ", ", "]]" + end
        )
    return Call("repaired = repair(model, found.attributes, bias=[", "NAME", ", ", "]" + end)
