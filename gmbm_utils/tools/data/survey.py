"""One look at every image before any work: faults, the scale of deep pixels, and copies."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from gmbm_utils.engine.core.images import (
    Window,
    attempt_in_chunks,
    content_digests,
    format_faults,
    is_deep,
    open_upright,
    read_unchanged,
    to_rgb,
    unreadable,
    window_between,
)
from gmbm_utils.engine.core.notes import note, plural, some, warning
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.stores import open_memo
from gmbm_utils.errors import option
from gmbm_utils.tools.data.subjects import components

_SIDE = 12
_LOOK = np.dtype(
    [
        ("content", "S64"),
        ("pixels", "u8"),
        ("deep", "?"),
        ("deep_colour", "?"),
        ("several_pages", "?"),
        ("range", "f8", 2),
        ("thumbnail", "u1", 3 * _SIDE**2),
    ]
)
_PARTLY_READ = {
    "deep_colour": "16-bit colour: only the top 8 bits are read. If the values fill less than that "
    "range, as 12-bit ones do, the contrast is lost. Scale them and save them with 8 bits.",
    "several_pages": "several frames: only the first is read. If the others matter, save each "
    "file as one picture.",
}
_FEWEST_LEVELS = 16
_NEIGHBOURS, _MOST_COPIES = 16, 50
_MOST_DIFFERENCE = 5  # levels, in any pixel of a thumbnail
_MOST_SHARE = 0.05  # the mean difference, of the thumbnail's own contrast


def shared_window(looks: np.ndarray) -> Window:
    """One scale for all pictures of over 8 bits, so that their brightness stays comparable."""
    ranges = looks["range"][looks["deep"]]
    return window_between(float(ranges.min()), float(ranges.max())) if len(ranges) else None


def remarks(looks: np.ndarray, paths: Sequence[Path], window: Window) -> list[str]:
    """Word notes on the scale of deep pixels, and on files that hold more than we read."""
    notes: list[str] = []
    spans = np.ptp(looks["range"][looks["deep"]], axis=1)
    if len(spans) and window:
        black, white = window
        text = (
            f"There are over 8 bits in {plural(len(spans), 'image')}: {black:g} is black and "
            f"{white:g} white, here and in the model."
        )
        notes.append(note("deep_scale", text, images=len(spans), black=black, white=white))
        if faint := (255 * spans < _FEWEST_LEVELS * (white - black)).sum():
            text = (
                f"on that scale, under {_FEWEST_LEVELS} grey levels are left in "
                f"{plural(faint, 'image')}. Bring all to one range, or save them with 8 bits."
            )
            notes.append(warning("faint_images", text, images=faint, levels=_FEWEST_LEVELS))
    for kind, consequence in _PARTLY_READ.items():
        if files := list(
            dict.fromkeys(paths[i].name for i in np.flatnonzero(looks[kind]).tolist())
        ):
            text = f"{plural(len(files), 'file')} ({some(files, 2)}) with {consequence}"
            notes.append(warning(kind, text, files=files))
    return notes


def copies(looks: np.ndarray) -> np.ndarray:
    """A number for each image, shared by one picture's copies: saved again, mirrored or turned."""
    from scipy.spatial import KDTree

    _, first, same = np.unique(looks["pixels"], return_index=True, return_inverse=True)
    thumbnails = looks["thumbnail"][first].reshape(-1, _SIDE, _SIDE, 3)
    coarse = thumbnails.reshape(-1, 3, _SIDE // 3, 3, _SIDE // 3, 3).mean((2, 4), dtype=np.float32)
    ninths = coarse.reshape(-1, 9, 3)
    # Sorted, the corners and the edges are the same however the picture is turned.
    points = np.hstack(
        [np.sort(ninths[:, ring], axis=1) for ring in ([0, 2, 6, 8], [1, 3, 5, 7], [4])]
    )
    points = points.reshape(len(first), -1)
    _, near = KDTree(points).query(points, _NEIGHBOURS, p=np.inf, distance_upper_bound=2)
    left, column = np.nonzero((near < len(first)) & (near != np.arange(len(first))[:, None]))
    right = near[left, column]
    alike = np.zeros(len(left), bool)
    for start in range(0, len(left), 4096):
        part = slice(start, start + 4096)
        one, other = thumbnails[left[part]].astype(np.float32), thumbnails[right[part]]
        faint = _MOST_SHARE * one.std((1, 2)).mean(1)
        for side, turns in itertools.product((other, other[:, ::-1]), range(4)):
            gaps = np.abs(one - np.rot90(side, turns, (1, 2))).reshape(len(one), -1)
            alike[part] |= (gaps.mean(1) < faint) & (gaps.max(1) <= _MOST_DIFFERENCE)
    units = components(len(first), left[alike], right[alike])
    # Many pictures that all look alike are one scene under a fixed camera, and not copies.
    is_scene = np.bincount(units)[units] > np.clip(len(first) / 2, 5, _MOST_COPIES)
    return np.where(is_scene, len(first) + np.arange(len(first)), units)[same]


def _look(path: Path, content: str) -> bytes:
    file = read_unchanged(path, content)
    with Image.open(file) as stored:
        has_16_bits = any(";16" in str(tile[3]) for tile in stored.tile)
        is_deep_colour = has_16_bits and not is_deep(stored) and stored.format != "BMP"
        is_animated = stored.format not in ("MPO", "TIFF") and getattr(stored, "is_animated", False)
    image = open_upright(file, draft=4 * _SIDE)
    low, high = 0.0, 255.0
    if deep := is_deep(image):
        values = np.asarray(image)
        low, high = float(values.min()), float(values.max())
    shown = to_rgb(image, window_between(low, high))
    pixels = hashlib.sha256(f"{low} {high} {shown.size}".encode() + shown.tobytes()).digest()
    thumbnail = np.asarray(shown.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()
    flags = deep, is_deep_colour, is_animated
    look = (content, int.from_bytes(pixels[:8]), *flags, (low, high), thumbnail)
    return np.array(look, _LOOK).tobytes()


def note_skipped(faults: Sequence[str], total: int, skip_unreadable: bool) -> list[str]:
    """A note of the files that cannot be read. They are an error unless some may be skipped."""
    if faults and not (skip_unreadable and len(faults) < total):
        remedy = "Replace them, or"
        if any(getattr(fault, "is_missing", False) for fault in faults):
            remedy = (
                f"If they lie elsewhere, name that folder with {option('images')}; to go without,"
            )
        raise unreadable(faults, total, f"{remedy} pass {option('skip_unreadable', True)}")
    text = f"Skipped {plural(len(faults), 'unreadable image')}:{format_faults(faults)}"
    return [note("unreadable_skipped", text, faults=faults)] if faults else []


def survey(paths: Sequence[Path], cache: Path) -> tuple[np.ndarray, list[str]]:
    """A record for each file, whose content is empty if it cannot be read; and the faults."""
    contents = dict(zip(paths, content_digests(paths, cache), strict=True))
    looks = np.zeros(len(paths), _LOOK)
    faults, lacking = [], []
    with open_memo(cache / "looks.sqlite") as memo:
        for i, path in enumerate(paths):
            if len(known := memo.get(contents[path]) or b"") == _LOOK.itemsize:
                looks[i] = np.frombuffer(known, _LOOK)[0]
            else:
                lacking.append(i)
        progress = Progress("Checking images", len(lacking))
        rows = iter(lacking)
        for chunk in attempt_in_chunks(
            lambda path: _look(path, contents[path]), [paths[i] for i in lacking]
        ):
            new = []
            for item, i in zip(chunk, rows, strict=False):
                if isinstance(item, str):
                    faults.append(item)
                else:
                    looks[i] = np.frombuffer(item, _LOOK)[0]
                    new.append((contents[paths[i]], item))
            memo.put(new)
            progress.update(len(chunk))
    return looks, faults
