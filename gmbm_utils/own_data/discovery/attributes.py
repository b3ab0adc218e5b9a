"""The user's table with a column for each candidate, and the command that trains on it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from gmbm_utils.core.settings import DINOV2
from gmbm_utils.models import backbones
from gmbm_utils.own_data.discovery.views import Viewer
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.features import image_size
from gmbm_utils.own_data.inputs.image_table import Columns
from gmbm_utils.own_data.inputs.reader import fold

ATTRIBUTES = "attributes.csv"


def free_name(frame: pd.DataFrame, name: str) -> str:
    taken = set(map(fold, frame))
    names = (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3)))
    return next(x for x in names if fold(x) not in taken)


def with_whole_paths(frame: pd.DataFrame, image: str, paths: Sequence[Path]) -> pd.DataFrame:
    """So that the table works wherever it is written. The paths as they were given are kept."""
    whole = [str(path.absolute()) for path in paths]
    if whole == list(frame[image]):
        return frame
    return frame.assign(**{free_name(frame, f"{image}_as_given"): frame[image], image: whole})


def table(
    frame: pd.DataFrame, columns: Columns, added: Mapping[str, pd.Series], notes: list[str]
) -> tuple[pd.DataFrame, Columns]:
    """The user's rows in order, with every column that they had."""
    renamed = {}
    for name in [x for x in frame if re.fullmatch(r"shortcut_\d", fold(x))]:
        renamed[name] = free_name(frame, f"earlier_{name}")
        frame = frame.rename(columns=renamed)
        notes.append(said.column_renamed(name, renamed[name]))
    roles = {role: getattr(columns, role) for role in ("image", "label", "split", "subject")}
    now: dict[str, Any] = {role: renamed.get(name, name) for role, name in roles.items()}
    for name, values in added.items():
        frame = frame.assign(**{free_name(frame, name): values.reindex(frame.index, fill_value="")})
    return frame.sort_index().reset_index(drop=True), replace(columns, **now)


def fit_command(folder: Path, columns: Columns, viewer: Viewer, has_blanks: bool) -> str:
    """It works from any folder, and a second time."""
    network = viewer.portable().network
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
        "size": viewer.size != image_size(network, None) and viewer.size,
        "weights": network.weights,
    }
    parts = ["gmbm", "fit", str(folder.absolute() / ATTRIBUTES), "--overwrite"]
    parts += ["--keep-blank"] if has_blanks else []
    for flag, value in flags.items():
        if value:
            is_dashed = str(value).startswith("-")
            parts += [f"--{flag}={value}"] if is_dashed else [f"--{flag}", str(value)]
    return shlex.join(parts)
