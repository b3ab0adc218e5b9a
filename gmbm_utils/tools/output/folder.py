"""Folders that we write into: all files change together, and none of the user's is replaced.

New files gather in a hidden folder, and one rename makes that the pending set. From then on it is
the folder's content, whether or not each file has yet been moved to its place.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gmbm_utils.engine.core.files import (
    file_digest,
    lock,
    refuse_existing,
    refuse_input,
    write_json,
)
from gmbm_utils.errors import InputError
from gmbm_utils.tools.output.ownership import (
    CHECKSUMS,
    MADE_BY,
    PENDING,
    checksums,
    is_our_output,
)

_INCOMING = ".gmbm-incoming"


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


@contextmanager
def writing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, whose files all take their places if the block succeeds."""
    incoming = folder / _INCOMING
    with lock(incoming) as held:
        try:
            _finish(folder)
            shutil.rmtree(incoming, ignore_errors=True)
            incoming.mkdir()
            yield incoming
            new = {path.name: file_digest(path) for path in sorted(incoming.iterdir())}
            if any((folder / name).exists() for name in (*new, CHECKSUMS)):
                check(
                    folder, new, overwrite
                )  # the user, or another command, may have written since
            listing = {"made_by": MADE_BY, "sha256": checksums(folder) | new}
            write_json(incoming / CHECKSUMS, listing)
            incoming.rename(folder / PENDING)
            _finish(folder)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
            with suppress(OSError):  # Windows removes it on release
                Path(held.lock_file).unlink()


def _finish(folder: Path) -> None:
    for path in sorted((folder / PENDING).glob("*")):
        path.replace(folder / path.name)
    with suppress(FileNotFoundError):
        (folder / PENDING).rmdir()
