"""Folders that we write into: all files change together, and none of the user's is replaced.

New files gather in a hidden folder, and one rename makes that the pending set. From then on it is
the folder's content, whether or not each file has yet been moved to its place.
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest, refuse_existing, write_json
from gmbm_utils.own_data.export.ownership import (
    CHECKSUMS,
    MADE_BY,
    PENDING,
    checksums,
    is_our_output,
)

_INCOMING = ".gmbm-incoming-"
_OLD = ".gmbm-old"
_SHOWN = ".gmbm-shown"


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
        if (folder / name).exists() and not is_our_output(folder, name):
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
    for abandoned in folder.glob(_INCOMING + "[0-9a-f]" * 8):
        shutil.rmtree(abandoned)
    incoming = folder / f"{_INCOMING}{uuid.uuid4().hex[:8]}"
    incoming.mkdir()
    try:
        yield incoming
        new = {path.name: file_digest(path) for path in sorted(incoming.iterdir())}
        check(folder, new, overwrite=True)  # the user may have added a file meanwhile
        write_json(incoming / CHECKSUMS, {"made_by": MADE_BY, "sha256": checksums(folder) | new})
        incoming.rename(folder / PENDING)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)
    with suppress(OSError):  # a disk without links gets its files one after another
        _show_old_through_one_link(folder)
    _finish(folder)


def _show_old_through_one_link(folder: Path) -> None:
    """Then turning that link changes every file at once, for a browser as well as for us."""
    (folder / _OLD).mkdir()
    (folder / _SHOWN).symlink_to(_OLD)
    for new in sorted((folder / PENDING).iterdir()):
        if (folder / new.name).exists():
            (folder / _OLD / new.name).hardlink_to(folder / new.name)
        _link(folder / new.name, f"{_SHOWN}/{new.name}")


def _link(path: Path, target: str) -> None:
    made = path.parent / _OLD / ".link"
    made.unlink(missing_ok=True)
    made.symlink_to(target)
    made.replace(path)


def _finish(folder: Path) -> None:
    if (folder / _SHOWN).is_symlink() and (folder / _OLD).is_dir():
        _link(folder / _SHOWN, PENDING)
    for path in sorted((folder / PENDING).glob("*")):
        path.replace(folder / path.name)
    (folder / _SHOWN).unlink(missing_ok=True)
    shutil.rmtree(folder / _OLD, ignore_errors=True)
    with suppress(FileNotFoundError):
        (folder / PENDING).rmdir()
