"""One look at every image before any work: faults, the scale of deep pixels, and copies."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from gmbm_utils.core.console import Progress
from gmbm_utils.core.images import (
    Window,
    attempt_in_chunks,
    content_digests,
    is_deep,
    open_upright,
    to_rgb,
    unchanged,
    unreadable,
    window_between,
)
from gmbm_utils.core.memo import open_memo
from gmbm_utils.core.words import option
from gmbm_utils.own_data.inputs import said

_SIDE = 12
_LOOK = np.dtype(
    [("pixels", "u8"), ("deep", "?"), ("range", "f8", 2), ("thumbnail", "u1", 3 * _SIDE**2)]
)
_FEWEST_LEVELS = 16
_NEIGHBOURS = 6
_MOST_DIFFERENCE = 5  # levels, in any pixel of a thumbnail
_MOST_SHARE = 0.05  # the mean difference, of the thumbnail's own contrast


@dataclass(frozen=True)
class Survey:
    """What `survey` saw of the readable images, in order."""

    readable: np.ndarray  # a mask over every path
    faults: list[str]
    digests: np.ndarray
    looks: np.ndarray

    def window(self, rows: np.ndarray | None = None) -> Window:
        """One scale for all pictures of over 8 bits, so that their brightness stays comparable.

        It is that of `rows`, if any of them is such a picture.
        """
        looks = (
            self.looks if rows is None or not self.looks["deep"][rows].any() else self.looks[rows]
        )
        ranges = looks["range"][looks["deep"]]
        if not len(ranges):
            return None
        return window_between(float(ranges.min()), float(ranges.max()))

    def notes(self, window: Window = None) -> list[str]:
        if not (self.looks["deep"].any() and (window := window or self.window())):
            return []
        spans = np.ptp(self.looks["range"][self.looks["deep"]], axis=1)
        notes: list[str] = [said.deep_scale(len(spans), *window)]
        if faint := (255 * spans < _FEWEST_LEVELS * (window[1] - window[0])).sum():
            notes.append(said.faint_images(faint, _FEWEST_LEVELS))
        return notes

    def copies(self) -> np.ndarray:
        """A number for each image, shared by those that are one picture, even saved again."""
        from scipy.spatial import KDTree

        _, first, same = np.unique(self.looks["pixels"], return_index=True, return_inverse=True)
        thumbnails = self.looks["thumbnail"][first]
        coarse = thumbnails.reshape(-1, 3, _SIDE // 3, 3, _SIDE).mean((2, 4), dtype=np.float32)
        points = coarse.reshape(len(first), -1)
        _, near = KDTree(points).query(points, _NEIGHBOURS, p=np.inf, distance_upper_bound=2)
        left, column = np.nonzero((near < len(first)) & (near != np.arange(len(first))[:, None]))
        right = near[left, column]
        alike = np.zeros(len(left), bool)
        for start in range(0, len(left), 4096):
            part = slice(start, start + 4096)
            one = thumbnails[left[part]].astype(np.float32).reshape(-1, _SIDE**2, 3)
            gaps = np.abs(one - thumbnails[right[part]].reshape(one.shape))
            is_faint = gaps.mean((1, 2)) < _MOST_SHARE * one.std(1).mean(1)
            alike[part] = is_faint & (gaps.max((1, 2)) <= _MOST_DIFFERENCE)
        units = connected(len(first), left[alike], right[alike])
        # Many pictures that all look alike are one scene under a fixed camera, and not copies.
        is_scene = np.bincount(units)[units] >= _NEIGHBOURS
        return np.where(is_scene, len(first) + np.arange(len(first)), units)[same]


def connected(n: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A number for each of n items, shared by those that a chain of pairs links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(left)), (left, right)), (n, n))
    return connected_components(graph, directed=False)[1]


def _look(path: Path | BinaryIO) -> bytes:
    image = open_upright(path, draft=4 * _SIDE)
    low, high = 0.0, 255.0
    if deep := is_deep(image):
        values = np.asarray(image)
        low, high = float(values.min()), float(values.max())
    shown = to_rgb(image, window_between(low, high))
    pixels = hashlib.sha256(f"{low} {high} {shown.size}".encode() + shown.tobytes()).digest()
    thumbnail = np.asarray(shown.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()
    return np.array((int.from_bytes(pixels[:8]), deep, (low, high), thumbnail), _LOOK).tobytes()


def _unread_parts(path: Path) -> tuple[bool, bool]:
    """From its header: whether it has 16-bit colour, and whether it has several pages."""
    with Image.open(path) as image:
        is_deep_colour = not is_deep(image) and any(";16" in str(tile[3]) for tile in image.tile)
        has_pages = image.format != "MPO" and getattr(image, "is_animated", False)
        return is_deep_colour and image.format != "BMP", has_pages


def partly_read(paths: Sequence[Path]) -> list[str]:
    """Notes on the files that hold more than we read."""
    paths = [path for path in dict.fromkeys(paths) if path.suffix.lower() not in (".jpg", ".jpeg")]
    found = [item for chunk in attempt_in_chunks(_unread_parts, paths) for item in chunk]
    notes: list[str] = []
    for j, kind in enumerate((said.deep_colour, said.several_pages)):
        if names := [
            p.name for p, x in zip(paths, found, strict=True) if isinstance(x, tuple) and x[j]
        ]:
            notes.append(kind(names))
    return notes


def skipped(
    faults: Sequence[str], total: int, skip_unreadable: bool, remedy: str = "Replace them, or"
) -> list[str]:
    """A note of the files that cannot be read. They are an error unless some may be skipped."""
    if faults and not (skip_unreadable and len(faults) < total):
        raise unreadable(faults, total, f"{remedy} pass {option('skip_unreadable', True)}")
    return [said.unreadable_skipped(faults)] if faults else []


def survey(paths: Sequence[Path], cache: Path) -> Survey:
    digests = content_digests(paths, cache)
    looks = np.zeros(len(paths), _LOOK)
    readable = np.ones(len(paths), bool)
    faults, lacking = [], []
    with open_memo(cache / "looks.sqlite") as memo:
        for i, key in enumerate(digests):
            if known := memo.get(key):
                looks[i] = np.frombuffer(known, _LOOK)[0]
            else:
                lacking.append(i)
        progress = Progress("Checking images", len(lacking))
        rows = iter(lacking)
        contents = dict(zip(paths, digests, strict=True))
        for chunk in attempt_in_chunks(
            lambda path: _look(unchanged(path, contents[path])), [paths[i] for i in lacking]
        ):
            new = []
            for item, i in zip(chunk, rows, strict=False):
                if isinstance(item, str):
                    readable[i] = False
                    faults.append(item)
                else:
                    looks[i] = np.frombuffer(item, _LOOK)[0]
                    new.append((digests[i], item))
            memo.put(new)
            progress.advance(len(chunk))
    return Survey(readable, faults, np.array(digests, "S64")[readable], looks[readable])
