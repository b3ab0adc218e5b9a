"""From what a table or a command names to image files on this machine."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
from PIL import Image

from gmbm_utils.engine.core.images import format_faults
from gmbm_utils.engine.core.notes import note, plural, quote
from gmbm_utils.errors import InputError, option

_NOT_PICTURES = {".h5", ".hdf", ".mpg", ".mpeg", ".pdf", ".ps", ".eps", ".grib", ".bufr"}
_UNSUPPORTED = {".heic", ".heif", ".dcm"}

_Key = tuple[str, ...]


@cache
def _suffixes() -> set[str]:
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return readable - _NOT_PICTURES | {".mpo"}


def folders(given: str | Path | Iterable[str | Path]) -> list[Path]:
    """List the folders that --images names."""
    found = [Path(x).expanduser() for x in ([given] if isinstance(given, str | Path) else given)]
    for folder in found:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Check {option('images')}.")
    return found


def files_under(folder: Path) -> list[Path]:
    """Every file below a folder, but for hidden ones, in order."""
    files, seen = [], set()
    for here, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(here).resolve())
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and Path(here, name).resolve() not in seen
        ]
        files += [Path(here, name) for name in names if not name.startswith(".")]
    return sorted(files)


def is_image(path: Path) -> bool:
    """Whether a file is an image, by its suffix or else by its first bytes."""
    if path.suffix.lower() in _suffixes():
        return True
    if path.suffix.lower() in _NOT_PICTURES or not path.is_file():
        return False
    try:
        Image.open(path, formats=("JPEG", "PNG", "TIFF", "WEBP", "GIF")).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def images_among(given: Iterable[str | Path]) -> tuple[list[Path], list[str]]:
    """The files named, and the images under the folders named, with a note of what is left out."""
    paths: list[Path] = []
    left_out: list[Path] = []
    for item in given:
        if not isinstance(item, str | os.PathLike):
            raise InputError(f"An image is named by its path, not by a {type(item).__name__}.")
        path = Path(item).expanduser()
        if not path.is_dir():
            paths.append(path)
            continue
        before = len(paths)
        for file in files_under(path):
            (paths if is_image(file) else left_out).append(file)
        if len(paths) == before:
            raise InputError(f"{path} holds no image that we read. Check the folder.")
    if not paths:
        raise InputError("Name at least one image or folder.")
    left_out.sort(key=lambda file: file.suffix.lower() not in _UNSUPPORTED)
    reasons = [
        f"{file}: {file.suffix[1:].upper()} is not supported; convert it to PNG or JPEG"
        if file.suffix.lower() in _UNSUPPORTED
        else f"{file}: not an image"
        for file in left_out
    ]
    text = f"Left out {plural(len(reasons), 'file')}:{format_faults(reasons)}"
    return paths, [note("files_left_out", text, reasons=reasons)] if reasons else []


def path_key(text: str) -> _Key:
    """A path's parts, without what differs between systems."""
    plain = unicodedata.normalize("NFC", text).casefold().replace("\\", "/")
    return tuple(part for part in plain.split("/") if part not in ("", "."))


def without_suffix(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    return stem if stem and (dot + ending).lower() in _suffixes() else name


def by_endings(files: Iterable[Path]) -> dict[_Key, set[Path]]:
    """The files by each ending of their paths, with and without the suffix."""
    index: dict[_Key, set[Path]] = {}
    for file in files:
        keys = [path_key(str(file))]
        if file.suffix.lower() in _suffixes():
            keys.append(path_key(str(file.with_suffix(""))))
        for key in keys:
            for start in range(len(key)):
                index.setdefault(key[start:], set()).add(file)
    return index


def locate(texts: pd.Series, folder: Path, search: Sequence[Path] = ()) -> list[Path]:
    """Each row's file. One that is not found keeps the path that its row gives.

    In `search`, a file fits if its path ends as the row's does, and the longest fit wins. Below
    `folder` the whole path must fit, so that a missing file is never replaced by a namesake.
    """

    @cache
    def searched() -> dict[_Key, set[Path]]:
        return by_endings(file for root in search for file in files_under(root.resolve()))

    @cache
    def entries(parent: Path) -> dict[_Key, set[Path]]:
        return by_endings(parent.iterdir()) if parent.is_dir() else {}

    def fits(text: str) -> set[Path]:
        exact = {root / text for root in search if os.path.isfile(root / text)}  # noqa: PTH113
        if exact:
            return {path.resolve() for path in exact} if len(exact) > 1 else exact
        if os.path.isfile(direct := folder / os.path.expanduser(text)):  # noqa: PTH111, PTH113
            return {direct}
        for key in dict.fromkeys([path_key(text), path_key(unquote(text))]):
            found = {Path(text[0]) if text.startswith("/") else folder}
            for part in key:
                found = {
                    child
                    for parent in found
                    for child in (
                        [parent / part] if part == ".." else entries(parent).get((part,), ())
                    )
                }
            if found := {path for path in found if path.is_file()}:
                return found
            for start in range(len(key) if search else 0):
                if key[start:] in searched():
                    return searched()[key[start:]]
        return {folder / text}

    found = {text: fits(text) for text in texts.unique()}
    clashes = [
        f"row {row}, {quote(text)}: {' and '.join(map(str, sorted(found[text])[:2]))}"
        for row, text in texts.items()
        if len(found[text]) > 1
    ]
    if clashes:
        raise InputError(
            f"More than one file fits {plural(len(clashes), 'row')}. Give their folders in the "
            f"table, or narrow {option('images')}:{format_faults(clashes)}"
        )
    return [next(iter(found[text])) for text in texts]
