"""Decoding photographs, whatever their mode, once, into a cache on disk."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gmbm_utils.arrays import cached_array
from gmbm_utils.data import Images
from gmbm_utils.errors import InputError
from gmbm_utils.files import digest, file_digest, write_text

_CHUNK = 256
_DECODER_VERSION = 1


def read_image(path: Path, size: int) -> np.ndarray:
    """Upright RGB bytes [size, size, 3]. The whole picture is resized; nothing is cropped."""
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def _try_read(path: Path, size: int) -> np.ndarray | str:
    try:
        return read_image(path, size)
    except FileNotFoundError:
        return f"{path}: missing"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        empty = path.is_file() and path.stat().st_size == 0
        return f"{path}: {'empty' if empty else f'cut short or not an image ({error})'}"


def read_chunks(paths: Sequence[Path], size: int) -> Iterator[np.ndarray]:
    """Decode in order, a chunk at a time. If any file is bad, raise one error that lists all."""
    faults: list[str] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(paths), _CHUNK):
            decoded = list(pool.map(lambda p: _try_read(p, size), paths[start : start + _CHUNK]))
            faults += [item for item in decoded if isinstance(item, str)]
            if not faults:
                yield np.stack(decoded)
    if faults:
        raise InputError(
            f"{len(faults)} of {len(paths)} images cannot be read. Replace or remove them:\n  "
            + "\n  ".join(faults)
        )


def cached_images(paths: Sequence[Path], size: int, cache: Path) -> Images:
    """The files as `Images`. Their bytes key the cache, so a copied dataset keeps its runs."""
    fingerprint = digest(_DECODER_VERSION, size, _content_digest(paths, cache))
    target = cache / f"pixels-{fingerprint}.bin"
    return Images(fingerprint, lambda: cached_array(target, lambda: read_chunks(paths, size)))


def _content_digest(paths: Sequence[Path], cache: Path) -> str:
    """The files are read again only if one's place, size or times have changed."""

    def stamp(path: Path) -> tuple[str, int, int, int]:
        status = path.stat()
        return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    try:
        memo = cache / f"files-{digest([stamp(path) for path in paths])}.txt"
        if memo.exists() and (remembered := memo.read_text(errors="replace")):
            return remembered
        content = digest([file_digest(path) for path in paths])
    except OSError:
        return "unreadable"  # every bad file is listed when the images are decoded
    write_text(memo, content)
    return content
