"""What is kept on disk: small results by key, and arrays that are read a batch at a time."""

import json
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmbm_utils.engine.core.files import atomic, lock, partial_files, write_json
from gmbm_utils.errors import InputError

_log = logging.getLogger(__name__)


class Memo:
    """Bytes by key in SQLite, each with a checksum."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.damaged = 0

    def get(self, key: str) -> bytes | None:
        """The stored value. One that fails its checksum counts as absent."""
        query = "SELECT value, crc FROM memo WHERE key = ?"
        row = self._connection.execute(query, [key]).fetchone()
        if row is None:
            return None
        if not isinstance(row[0], bytes) or zlib.crc32(row[0]) != row[1]:
            self.damaged += 1
            return None
        return row[0]

    def put(self, items: Iterable[tuple[str, bytes]]) -> None:
        """Store `items` in one transaction, which survives a later kill."""
        rows = [(key, value, zlib.crc32(value)) for key, value in items]
        with self._connection:
            self._connection.executemany("REPLACE INTO memo VALUES (?, ?, ?)", rows)


@contextmanager
def open_memo(path: Path) -> Iterator[Memo]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=600)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS memo (key PRIMARY KEY, value, crc)")
            memo = Memo(connection)
            yield memo
    except sqlite3.OperationalError as error:
        raise InputError(
            f"The cache {path} cannot be used ({error}). Free some space, or set GMBM_HOME to a "
            "folder that you can write to."
        ) from None
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"The cache {path} is damaged ({error}). Delete that file, or run `gmbm cache "
            "--clear`. It holds nothing that cannot be computed again."
        ) from None
    if memo.damaged:
        _log.warning("%d damaged entries of %s were computed again.", memo.damaged, path)


@dataclass(frozen=True)
class DiskArray:
    """Rows of a raw file. Unlike a memory map, rows once read do not stay in the process."""

    path: Path
    shape: tuple[int, ...]
    dtype: str

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self.shape[1:]), self.dtype)
        with self.path.open("rb") as stream:
            for target, row in zip(batch, rows, strict=True):
                stream.seek(int(row) * target.nbytes)
                stream.readinto(target.data)
        return batch


def cached_array(path: Path, chunks: Callable[[], Iterable[np.ndarray]]) -> DiskArray:
    """Open the array at `path`. If it is absent or damaged, build it from `chunks()` first."""
    if intact := _open_intact(path):  # checked before locking, so that readers never queue
        return intact
    with lock(path):
        return _open_intact(path) or _build(path, chunks())


def _open_intact(path: Path) -> DiskArray | None:
    try:
        header = json.loads(path.with_suffix(".json").read_text())
        checksum = 0
        with path.open("rb") as stream:
            while block := stream.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
        if checksum == header["crc32"]:
            return DiskArray(path, tuple(header["shape"]), header["dtype"])
    except (OSError, ValueError, KeyError):
        pass
    return None


def _build(path: Path, chunks: Iterable[np.ndarray]) -> DiskArray:
    """Write chunks of rows to a raw file, and their shape and checksum beside it."""
    for abandoned in partial_files(path.parent, path.name):
        abandoned.unlink()
    rows = checksum = 0
    with atomic(path) as partial, partial.open("wb") as stream:
        for chunk in chunks:
            block = chunk.tobytes()
            stream.write(block)
            checksum = zlib.crc32(block, checksum)
            rows += len(chunk)
    array = DiskArray(path, (rows, *chunk.shape[1:]), chunk.dtype.name)
    header = {"shape": array.shape, "dtype": array.dtype, "crc32": checksum}
    write_json(path.with_suffix(".json"), header)
    return array
