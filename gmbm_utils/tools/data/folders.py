"""A folder with one folder a class, perhaps below folders of the splits, as a table."""

from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.images import listed
from gmbm_utils.engine.core.words import counted, quoted, warning
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data import splitting
from gmbm_utils.tools.data.image_paths import images_among

_Below = dict[str, tuple[str, ...]]  # each image's path, and the folders that are still to be read


def class_folders(folder: Path, image: str, label: str) -> tuple[pd.DataFrame, list[str]]:
    paths, notes = images_among([folder])
    names = (path.relative_to(folder) for path in paths)
    below = _unwrapped({name.as_posix(): name.parts[:-1] for name in names})
    tops: dict[str, _Below] = {}
    for name, parts in below.items():
        tops.setdefault(parts[0] if parts else ".", {})[name] = parts[1:]
    training = [top for top in tops if splitting.part_named(top) == splitting.TRAIN]
    classes = {x[0] for top in training for x in _unwrapped(tops[top]).values() if x}
    # Beside "bus" and "car", a folder called "train" is a class.
    if not classes or (
        len(tops) > 1 and sum(splitting.part_named(top) is not None for top in tops) < 2
    ):
        _refuse_loose(folder, below)
        return pd.DataFrame({image: list(below), label: [x[0] for x in below.values()]}), notes
    rows = []
    for top, files in tops.items():
        files = _unwrapped(files, classes)
        if top in training:
            _refuse_loose(folder, files)
        is_split = splitting.part_named(top) is not None
        is_sorted = is_split and any(
            x and x[0].casefold() in map(str.casefold, classes) for x in files.values()
        )
        kept = [(name, parts[0], top) for name, parts in files.items() if parts and is_sorted]
        if len(kept) < len(files):
            left = len(files) - len(kept)
            text = f"left out {counted(left, 'image')} in {quoted(top)}, not sorted by class."
            notes.append(warning("unsorted_left_out", text, folder=top, images=left))
        rows += kept
    table = pd.DataFrame(rows, columns=[image, label, "split"])
    return table.drop(columns="split") if table["split"].isin(training).all() else table, notes


def _unwrapped(below: _Below, classes: set[str] | None = None) -> _Below:
    """Without the folders that hold everything, as an unpacked archive's do."""
    while len(first := {parts[:1] for parts in below.values()}) == 1:
        if min(map(len, below.values())) < 2 or first.pop()[0] in (classes or ()):
            break
        below = {name: parts[1:] for name, parts in below.items()}
    return below


def _refuse_loose(folder: Path, below: _Below) -> None:
    if loose := [str(folder / name) for name, parts in below.items() if not parts]:
        raise InputError(f"Put each image in a folder named by its class:{listed(loose)}")
