"""The user's table with a column for each candidate, and the call that uses those ticked."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.core.words import note, quoted
from gmbm_utils.engine.networks import backbones
from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.request import NONE, Roles, listed
from gmbm_utils.tools.data.tables import FOUND
from gmbm_utils.tools.data.written import free_name
from gmbm_utils.tools.discover.views import Viewer
from gmbm_utils.tools.networks import image_size

ATTRIBUTES = "attributes.csv"


@dataclass(frozen=True)
class Call:
    """Between its `start` and `end` comes `each` once for every ticked NAME."""

    start: str
    each: str
    separator: str = ""
    end: str = ""
    quoted: Callable[[str], str] = json.dumps  # an attribute's name comes from the user


def table(
    frame: pd.DataFrame, added: Mapping[str, pd.Series], notes: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The user's rows in order, with every column that they had; and those that were renamed."""
    renamed = {}
    for old in [name for name in frame if FOUND.fullmatch(fold(name))]:
        new = renamed[old] = free_name(frame, f"earlier_{old}")
        frame = frame.rename(columns=renamed)
        text = f"Your column {quoted(old)} is kept as {quoted(new)}."
        notes.append(note("column_renamed", text, old=old, new=new))
    for name, values in added.items():
        frame = frame.assign(**{free_name(frame, name): values.reindex(frame.index, fill_value="")})
    return frame.reset_index(drop=True), renamed


def _subject(data: Data, asked: Roles) -> str | None:
    """What to pass on. In the written table, a level of folders is only one more column."""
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
    """It works from any folder, and a second time. What was not `asked` for, `fit` finds too."""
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
    parts += [f"--test={value}" for value in listed(data.reading.test)]
    for flag, value in flags.items():
        if value:
            is_dashed = str(value).startswith("-")
            parts += [f"--{flag}={value}"] if is_dashed else [f"--{flag}", str(value)]
    return Call(shlex.join(parts), " --bias NAME", quoted=shlex.quote)


def repair_call(data: Data, asked: Roles, has_preprocess: bool, classes: object) -> Call:
    """For one who wrote `found = discover(data, model=model)`."""
    named: dict[str, object] = {}
    if not data.held:
        subject = _subject(data, asked)
        named = {
            "image": asked.image,
            "label": asked.label,
            "split": asked.split,
            "subject": subject,
            "test": listed(data.reading.test) or None,
        }
    named["classes"] = None if classes is None else list(map(str, listed(classes)))
    end = "".join(f", {name}={value!r}" for name, value in named.items() if value is not None)
    end += ", preprocess=preprocess)" if has_preprocess else ")"
    if data.held:
        return Call(
            "repaired = repair(model, data, bias=found.attributes[[", "NAME", ", ", "]]" + end
        )
    return Call("repaired = repair(model, found.attributes, bias=[", "NAME", ", ", "]" + end)
