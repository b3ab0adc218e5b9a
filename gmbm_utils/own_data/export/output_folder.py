"""Folders that we write into: all files change together, and none of the user's is replaced.

New files gather in a hidden folder, and one rename makes that the pending set. From then on it is
the folder's content, whether or not each file has yet been moved to its place.
"""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest, refuse_existing, write_json

CHECKSUMS = "checksums.json"
_MADE_BY = "gmbm-utils"
_INCOMING = ".gmbm-incoming-"
_PENDING = ".gmbm-pending"
# Version 1 kept no checksums, so its files are known by words near their start.
_WORDS_OF_VERSION_1 = {
    "model.safetensors": b"",
    "config.json": b"",
    "README.md": b"# Model card\n\nPredicts ",
    "predictions.csv": b"image,prediction",
    "metrics.json": b'"format_version": 1',
    "report.html": b"<title>Bias audit: ",
}


def current(folder: Path, name: str) -> Path:
    """Where a file is, even if a write was killed half way."""
    pending = folder / _PENDING / name
    return pending if pending.exists() else folder / name


def checksums(folder: Path) -> dict[str, str]:
    """Of the files that we wrote there. Empty if we wrote none, or kept no checksums."""
    try:
        listing = json.loads(current(folder, CHECKSUMS).read_text(encoding="utf-8"))
        return dict(listing["sha256"]) if listing["made_by"] == _MADE_BY else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _is_version_1(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        return config["format_version"] == 1 and config["made_by"].startswith(_MADE_BY)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _is_ours(folder: Path, name: str) -> bool:
    path = current(folder, name)
    if not path.is_file():
        return False
    if known := checksums(folder):
        # Nobody edits weights by hand, so changed ones are damaged, and may be trained again.
        is_exempt = name == CHECKSUMS or (name in known and path.suffix == ".safetensors")
        return is_exempt or known.get(name) == file_digest(path)
    with path.open("rb") as stream:
        start = stream.read(400)
    return _is_version_1(folder) and _WORDS_OF_VERSION_1.get(name, b"\0" * 401) in start


def check(
    folder: Path, names: Iterable[str], overwrite: bool, inputs: Iterable[object] = ()
) -> None:
    """Stop before any work unless `names` may be written."""
    refuse_existing(folder, overwrite=True, folder=True)
    if folder.is_dir() and any(not x.name.startswith(_INCOMING) for x in folder.iterdir()):
        refuse_existing(folder, overwrite, folder=True)
    inputs = list(inputs)
    for name in (*names, CHECKSUMS):
        refuse_input(folder / name, inputs)
        if (folder / name).exists() and not _is_ours(folder, name):
            raise InputError(
                f"{folder / name} is not as gmbm wrote it, so it is never replaced. Move it, or "
                "choose another folder."
            )


def refuse_input(output: Path, inputs: Iterable[object]) -> None:
    for source in inputs if output.exists() else ():
        if isinstance(source, str | Path) and Path(source).exists() and output.samefile(source):
            raise InputError(f"{output} is an input, so it is never replaced. Choose another name.")


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files all take their places if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    _finish(folder)
    for abandoned in folder.glob(f"{_INCOMING}*"):
        shutil.rmtree(abandoned)
    incoming = folder / f"{_INCOMING}{uuid.uuid4().hex[:8]}"
    incoming.mkdir()
    try:
        yield incoming
        new = {path.name: file_digest(path) for path in sorted(incoming.iterdir())}
        check(folder, new, overwrite=True)  # the user may have added a file meanwhile
        write_json(incoming / CHECKSUMS, {"made_by": _MADE_BY, "sha256": checksums(folder) | new})
        incoming.rename(folder / _PENDING)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)
    _finish(folder)


def _finish(folder: Path) -> None:
    for path in sorted((folder / _PENDING).glob("*")):
        path.replace(folder / path.name)
    with suppress(FileNotFoundError):
        (folder / _PENDING).rmdir()
