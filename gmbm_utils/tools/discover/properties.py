"""What can simply be measured. A camera or a site leaves such traces, which a backbone misses."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image
from scipy import ndimage

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import (
    Window,
    attempt_in_chunks,
    content_digests,
    open_upright,
    read_unchanged,
    to_rgb,
    unreadable,
)
from gmbm_utils.engine.core.stores import open_memo

# What a low and a high value of each are called.
ENDS = (
    ("blurred or smooth", "sharp or detailed"),
    ("dark", "bright"),
    ("low contrast", "high contrast"),
    ("greyscale", "colour"),
    ("small images", "large images"),
    ("narrower images", "wider images"),
    ("other file formats", "JPEG files"),
    ("other file formats", "PNG files"),
)
_SIDE = 256


def _measure(file: Path | BinaryIO, window: Window) -> Sequence[float]:
    """Measure one picture's properties, in the order of ENDS."""
    with Image.open(file) as stored:
        kind, pixels = stored.format, stored.width * stored.height
    image = to_rgb(open_upright(file, _SIDE), window)
    shape = image.width / image.height
    image.thumbnail((_SIDE, _SIDE))
    colours = np.asarray(image, np.float32)
    grey = colours.mean(2)
    contrast = grey.std() + 1
    return (
        np.log((np.abs(ndimage.laplace(grey)).mean() + 0.1) / contrast),
        np.log(np.quantile(grey, 0.9) + grey.mean() + 10),
        np.log(contrast),
        np.ptp(colours, axis=2).mean() > 1,
        np.log(pixels),
        np.log(shape),
        kind in ("JPEG", "MPO"),
        kind == "PNG",
    )


def measure(files: Files, cache: Path) -> np.ndarray:
    """Measure each file's properties, or take them from the cache: [n, properties]."""
    contents = dict(
        zip(files.paths, files.digests or content_digests(files.paths, cache), strict=True)
    )
    keys = {path: digest(content, files.window, ENDS) for path, content in contents.items()}

    def read(path: Path) -> bytes:
        return np.array(
            _measure(read_unchanged(path, contents[path]), files.window), np.float32
        ).tobytes()

    with open_memo(cache / "looks.sqlite") as memo:
        lacking = [path for path, key in keys.items() if memo.get(key) is None]
        found = [item for chunk in attempt_in_chunks(read, lacking) for item in chunk]
        if faults := [item for item in found if isinstance(item, str)]:
            raise unreadable(faults, len(files.paths))
        memo.put(
            (keys[path], x) for path, x in zip(lacking, found, strict=True) if isinstance(x, bytes)
        )
        return np.stack([np.frombuffer(memo.get(keys[x]) or b"", np.float32) for x in files.paths])
