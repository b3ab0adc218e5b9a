"""Arrays that live on disk and are read a batch at a time, so memory does not grow with them."""

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gmbm_utils.engine.core.files import atomic, lock, partial_files, write_json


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
