"""The one image reader: any picture that Pillow decodes, as upright RGB bytes."""

import hashlib
import io
import json
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError

from gmbm_utils.engine.core.dataset import Files, Images
from gmbm_utils.engine.core.files import digest, file_digest, stamp
from gmbm_utils.engine.core.stores import cached_array, open_memo
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.errors import InputError, short

MOST_PIXELS = 178_956_970  # where Pillow stops, too
SIXTEEN_BITS = (0.0, 65535.0)
_CHUNK = 256
_DECODER_VERSION = 1
_FAULTS_SHOWN = 10
_TWELVE_BITS = 4096
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
# Scanners and editors write more than Pillow's megabyte of compressed metadata.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

Window: TypeAlias = tuple[float, float] | None  # black and white, in pictures of over 8 bits
_Result = TypeVar("_Result")


class _Unreadable(InputError):
    """A picture that is whole, but that we cannot show faithfully."""


class Fault(str):
    """A line that names a file, and why it cannot be read."""

    cause: str
    is_missing: bool


def read_unchanged(path: Path, content: str | None) -> Path | BinaryIO:
    """The file's bytes if their digest is still `content`, under which a result will be cached."""
    if not content:
        return path
    found = path.read_bytes()
    if hashlib.sha256(found).hexdigest() != content:
        raise _Unreadable("was changed while it was being read; run again")
    return io.BytesIO(found)


def open_upright(path: Path | BinaryIO, draft: int | None = None) -> Image.Image:
    """Open a picture, turned as its EXIF tag says.

    `draft` lets a large JPEG decode at a fraction of its size, but no less than twice this.
    """
    with Image.open(path) as image:
        if image.format == "TIFF":
            _seek_largest_page(image)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if draft:
            image.draft(None, (2 * draft, 2 * draft))
        return upright(image)


def _seek_largest_page(image: Image.Image) -> None:
    """Go to a TIFF's largest page. A stack of equal pages is refused, since they differ."""
    areas = [page.width * page.height for page in ImageSequence.Iterator(image)]
    if (pages := areas.count(max(areas))) > 1:
        raise _Unreadable(f"has {pages} pages of one size; save the one that you mean by itself")
    image.seek(areas.index(max(areas)))


def upright(image: Image.Image) -> Image.Image:
    """Turn a picture as its EXIF tag says."""
    image.load()
    # Pillow's own exif_transpose writes the tags back, which fails if one is mistyped.
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def is_deep(image: Image.Image) -> bool:
    """Whether its pixels have more than 8 bits, which Pillow's conversion would clip."""
    return image.mode == "F" or image.mode.startswith("I")


def window_between(low: float, high: float) -> tuple[float, float]:
    """Make a window of pixel values. A flat one is widened, so that no scale divides by 0."""
    return low, high if high > low else low + 1


def to_rgb(image: Image.Image, window: Window = None) -> Image.Image:
    if is_deep(image):
        image = _to_eight_bits(np.asarray(image), window)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(values: np.ndarray, window: Window) -> Image.Image:
    if not np.isfinite(values).all():
        raise _Unreadable("has pixels that are not numbers; fill them in")
    low, high = float(values.min()), float(values.max())
    if window is None and not (
        values.dtype.kind != "f" and low >= 0 and _TWELVE_BITS <= high < 2**16
    ):
        raise _Unreadable(
            f"has pixels from {low:g} to {high:g}, and no scale for them is known; "
            "save it with 8 bits"
        )
    black, white = window or SIXTEEN_BITS
    scaled = ((values.astype(np.float64) - black) / ((white - black) / 255)).round().clip(0, 255)
    if low < high and scaled.min() == scaled.max():
        raise _Unreadable(
            f"has pixels from {low:g} to {high:g}, which are blank on the scale "
            f"from {black:g} to {white:g}"
        )
    return Image.fromarray(scaled.astype(np.uint8))


def read_image(
    path: Path | BinaryIO,
    size: int,
    window: Window = None,
    resample: str = "bilinear",
    draft: bool = False,
) -> np.ndarray:
    """Upright RGB bytes [size, size, 3]. The whole picture is resized; nothing is cropped."""
    return resize(open_upright(path, size if draft else None), size, window, resample)


def resize(image: Image.Image, size: int, window: Window, resample: str) -> np.ndarray:
    return np.asarray(
        to_rgb(image, window).resize((size, size), Image.Resampling[resample.upper()])
    )


def attempt(read: Callable[[Path], _Result], path: Path) -> _Result | str:
    """Read a file, or give a line that names it and its fault."""
    is_missing = False
    try:
        return read(path)
    except FileNotFoundError:
        is_missing = True
        fault = "missing"
    except _Unreadable as error:
        fault = str(error)
    except Image.DecompressionBombError:
        fault = f"too large: the limit is {MOST_PIXELS:,} pixels; shrink it"
    except (IsADirectoryError, PermissionError) as error:
        fault = str(error.strerror).lower()
    except UnidentifiedImageError:
        fault = "cut short or not an image" if path.stat().st_size else "empty"
        if path.suffix.lower() in (".heic", ".heif", ".dcm"):
            fault = f"{path.suffix[1:].upper()} is not supported; convert it to PNG or JPEG"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        fault = f"cut short or not an image ({error})"
        if "MAX_TEXT" in str(error):
            fault = "its metadata is over the limit of 64 MB; save it without"
    line = Fault(f"{short(path, 300)}: {fault}")
    line.cause = fault
    line.is_missing = is_missing
    return line


def attempt_in_chunks(
    read: Callable[[Path], _Result], paths: Sequence[Path], chunk: int = _CHUNK
) -> Iterator[list[_Result | str]]:
    """Read files on every core, a chunk ahead of the caller. A bad one gives its fault."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    pending: deque[list[Future[_Result | str]]] = deque()
    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, len(paths), chunk):
            pending.append(
                [pool.submit(attempt, read, path) for path in paths[start : start + chunk]]
            )
            if len(pending) > 1:
                yield [job.result() for job in pending.popleft()]
        for jobs in pending:
            yield [job.result() for job in jobs]


def unreadable(
    faults: Sequence[str], total: int, remedy: str = "Replace or remove them"
) -> InputError:
    """Make the error that lists the images which cannot be read."""
    return InputError(
        f"{len(faults):,} of {total:,} images cannot be read. {remedy}:{format_faults(faults)}"
    )


def format_faults(faults: Sequence[str]) -> str:
    lines = list(faults[:_FAULTS_SHOWN])
    if len(faults) > len(lines):
        lines.append(f"and {len(faults) - len(lines):,} more")
    return "".join(f"\n  {line}" for line in lines)


def without_faults(chunks: Iterable[list[np.ndarray | str]], total: int) -> Iterator[np.ndarray]:
    """Stack each chunk into an array. If any file is bad, raise one error that counts all."""
    faults: list[str] = []
    for chunk in chunks:
        faults += [item for item in chunk if isinstance(item, str)]
        if not faults:
            yield np.stack(chunk)
    if faults:
        raise unreadable(faults, total)


def read_chunks(
    paths: Sequence[Path], size: int, window: Window = None, digests: Sequence[str] = ()
) -> Iterator[np.ndarray]:
    """Decode in order, a chunk at a time."""
    contents = dict(zip(paths, digests, strict=False))

    def read(path: Path) -> np.ndarray:
        return read_image(read_unchanged(path, contents.get(path)), size, window)

    return without_faults(attempt_in_chunks(read, paths), len(paths))


def cached_images(paths: Sequence[Path], size: int, cache: Path, window: Window = None) -> Images:
    """The files as `Images`. Their bytes key the cache, so a copied dataset keeps its runs."""
    digests = content_digests(paths, cache)
    parts = [_DECODER_VERSION, size, digest(digests)]
    fingerprint = digest(*parts, window) if window else digest(*parts)
    target = cache / f"pixels-{fingerprint}.bin"
    return Images(
        fingerprint,
        lambda: cached_array(target, lambda: read_chunks(paths, size, window, digests)),
        Files(paths, size, window, digests),
    )


def at_size(images: Images, size: int, cache: Path) -> Images:
    """Resize a dataset's images to squares of `size` pixels."""
    if images.files and images.files.size != size:
        return cached_images(images.files.paths, size, cache, images.files.window)
    if images.files or images.embeddings is not None or images.array.shape[1] == size:
        return images
    whole = (Image.fromarray(pixels) for pixels in images.array[np.arange(len(images.array))])
    squares = np.array([resize(x, size, None, "bilinear") for x in whole])
    return Images(digest(squares), lambda: squares)


def content_digests(paths: Iterable[Path], cache: Path) -> list[str]:
    """Each file's SHA-256, read again only if its size or times have changed.

    It is empty for a file that cannot be opened, whose fault is named when it is decoded.
    """
    digests, new = [], []
    with open_memo(cache / "digests.sqlite") as memo:
        for path in paths:
            try:
                key = json.dumps(stamp(path))
                if not (known := memo.get(key)):
                    known = file_digest(path).encode()
                    new.append((key, known))
                digests.append(known.decode())
            except (OSError, ValueError):
                digests.append("")
            if len(new) == 20 * _CHUNK:
                memo.put(new)
                new.clear()
        memo.put(new)
    return digests
