"""A tree of folders as a table. Each level is a column, and one of them holds the classes."""

from collections import Counter
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.images import format_faults
from gmbm_utils.engine.core.notes import plural, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import splitting
from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.image_paths import images_among

LEVEL = "folder_"  # and its depth, from 1
_Below = dict[str, tuple[str, ...]]  # each image's path, and the folders that are still to be read


def folder_table(
    folder: Path, image: str, label: str | None, is_as_written: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Make a table of a folder's images, with a column for each level of folders.

    The level of the splits is called "split", and that of the classes `label`.
    """
    paths, notes = images_among([folder])
    names = (path.relative_to(folder) for path in paths)
    below = _unwrap({name.as_posix(): name.parts[:-1] for name in names})
    tops: dict[str, _Below] = {}
    for name, parts in below.items():
        tops.setdefault(parts[0] if parts else ".", {})[name] = parts[1:]
    if classes := _classes_below_splits(tops):
        below = _sorted_by_class(folder, tops, classes, notes)
    frame = pd.DataFrame(list(below.values()), dtype=object).fillna("")
    frame.columns = pd.Index([f"{LEVEL}{depth + 1}" for depth in frame])
    if classes:
        frame = frame.rename(columns={f"{LEVEL}1": "split"})
    free = [name for name in frame if name != "split"]
    if free and (label or "label") not in free:
        if label:
            _refuse_two_readings(folder, frame, free)
        frame = frame.rename(columns={free[0]: label or "label"})
    if label:
        labels = frame.get(label, pd.Series("", range(len(below))))
        _refuse_loose(folder, [name for name, x in zip(below, labels, strict=True) if not x])
        if not is_as_written:
            _refuse_namesakes(folder, frame, label)
    return frame.assign(**{image: list(below)})[[image, *frame]], notes


def _classes_below_splits(tops: dict[str, _Below]) -> set[str]:
    """Find the classes that lie below top folders such as train/ and test/.

    Empty unless the top folders are splits. Beside "bus" and "car", "train" is a class.
    """
    inside = {top: {x[0] for x in _unwrap(files).values() if x} for top, files in tops.items()}
    named = {top: part for top in tops if (part := splitting.part_named(top)) is not None}
    if not named:
        return set()
    first = min(named, key=named.__getitem__)
    training = [top for top in named if named[top] == named[first]]
    classes = set().union(*(inside[top] for top in training))
    are_shared = len(classes) > 1 and all(classes & each for each in inside.values())
    return classes if len(named) > 1 or len(tops) == 1 or (len(tops) == 2 and are_shared) else set()


def _sorted_by_class(
    folder: Path, tops: dict[str, _Below], classes: set[str], notes: list[str]
) -> _Below:
    """Keep the splits whose images lie in class folders, and note what is left out."""
    kept: _Below = {}
    for top, files in tops.items():
        files = _unwrap(files, classes)
        if splitting.part_named(top) == splitting.TRAIN:
            _refuse_loose(folder, [name for name, parts in files.items() if not parts])
        is_sorted = {fold(x[0]) for x in files.values() if x} & set(map(fold, classes))
        own = {name: (top, *parts) for name, parts in files.items() if parts and is_sorted}
        if left := len(files) - len(own):
            text = f"left out {plural(left, 'image')} in {quote(top)}, not sorted by class."
            notes.append(warning("unsorted_left_out", text, folder=top, images=left))
        kept |= own
    return kept


def _unwrap(below: _Below, classes: set[str] | None = None) -> _Below:
    """Drop the folders that hold everything, as an unpacked archive's do."""
    while len(first := {parts[:1] for parts in below.values()}) == 1:
        if min(map(len, below.values())) < 2 or first.pop()[0] in (classes or ()):
            break
        below = {name: parts[1:] for name, parts in below.items()}
    return below


def _refuse_two_readings(folder: Path, frame: pd.DataFrame, levels: list[str]) -> None:
    """Refuse a tree in which either of two levels could hold the classes."""
    for inner in levels[1:]:
        pairs = frame.loc[frame[inner] != "", [levels[0], inner]].drop_duplicates()
        parents = Counter(pairs[inner])
        recurs = len(pairs) >= 1.5 * len(parents) > 1.5
        if recurs and not splitting.is_a_split(inner, Counter(frame[inner])):
            raise InputError(
                f"In {folder}, the classes could be {some(frame[levels[0]].unique(), 4)} or "
                f"{some(parents, 4)}. Pass {option('label', levels[0])} for the first, or "
                f"{option('label', inner)}. Give the other level to {option('bias')} or "
                f"{option('subject')}, or pass {option('subject', 'none')} if it does not matter."
            )


def _refuse_loose(folder: Path, names: list[str]) -> None:
    if loose := [str(folder / name) for name in names]:
        raise InputError(f"Put each image in a folder named by its class:{format_faults(loose)}")


def _refuse_namesakes(folder: Path, frame: pd.DataFrame, label: str) -> None:
    siblings = frame.loc[:, :label].drop_duplicates()  # type: ignore[misc]
    twins = siblings[label][
        siblings.assign(**{label: siblings[label].map(fold)}).duplicated(keep=False)
    ]
    if len(twins):
        raise InputError(
            f"{folder} has the folders {some(map(quote, twins))}. If they are different classes, "
            f"pass {option('as_written', [label])}. If not, join them."
        )
