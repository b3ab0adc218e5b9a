"""Small results remembered by key in SQLite, so that adding a few files redoes only those."""

import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gmbm_utils.errors import InputError

_log = logging.getLogger(__name__)


class Memo:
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
