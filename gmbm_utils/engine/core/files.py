"""Atomic writes, locks and digests: what keeps caches whole when processes die or race."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from gmbm_utils.errors import InputError, option

_log = logging.getLogger(__name__)
_SILENT_WAIT = 2  # seconds
_FORMATS = {
    ".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl", ".gz", ".zip", ".html",
}  # fmt: skip


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def partial_files(folder: Path, name: str = "*") -> list[Path]:
    """What killed calls of `atomic` left there."""
    return list(folder.glob(f".{'[0-9a-f]' * 8}.{name}"))


def stamp(path: Path) -> tuple[str, int, int, int]:
    """Identify a file's version by its path, size and times, without reading it."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    # A file name that is not UTF-8 is written with escapes.
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def output_file(
    name: str | Path, overwrite: bool, inputs: Iterable[object] = (), suffix: str = ""
) -> Path:
    """The path of a file that may be written. With a `suffix`, it names no other format."""
    path = Path(name).expanduser()
    if suffix and path.suffix.lower() in _FORMATS - {suffix}:
        raise InputError(f"{path} would hold {suffix[1:].upper()}. End its name in {suffix}.")
    refuse_existing(path, overwrite)
    refuse_input(path, inputs)
    return path


def refuse_input(output: Path, inputs: Iterable[object]) -> None:
    for source in inputs if output.exists() else ():
        path = Path(source).expanduser() if isinstance(source, str | Path) else None
        if path and path.exists() and output.samefile(path):
            raise InputError(f"{output} is an input, so it is never replaced. Choose another name.")


def refuse_existing(path: Path, overwrite: bool, folder: bool = False) -> None:
    """Stop before any work if the output is in the way or cannot be written."""
    if path.exists() and path.is_dir() != folder:
        raise InputError(f"{path} is {'not ' if folder else ''}a folder. Choose another name.")
    if path.exists() and not overwrite and (not folder or any(path.iterdir())):
        raise InputError(
            f"{path} exists already. Choose another name, or pass {option('overwrite', True)}."
        )
    home = next(above for above in path.absolute().parents if above.exists())
    if not (home.is_dir() and os.access(path if path.is_dir() else home, os.W_OK)):
        raise InputError(f"{path} cannot be written. Choose another place.")


class _AnnouncedLock(FileLock):
    def __enter__(self) -> "_AnnouncedLock":
        try:
            self.acquire(timeout=_SILENT_WAIT)
        except Timeout:
            _log.info("Waiting for another process, which holds %s.", self.lock_file)
            self.acquire()
        return self


def lock(path: Path) -> FileLock:
    """A lock between processes on `path`. The system releases it when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return _AnnouncedLock(path.with_name(path.name + ".lock"))


def digest(*parts: Any) -> str:
    """A short, stable name for arrays and JSON-like values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(part.tobytes())
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cached_file_digest(path: Path) -> str:
    """Digest a file's content, reading it again only once it has changed."""
    return _file_digest_at(path, stamp(path))


@lru_cache
def _file_digest_at(path: Path, version: object) -> str:
    return file_digest(path)
