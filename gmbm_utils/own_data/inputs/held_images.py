"""Pictures that are held in memory or in cells. Each becomes a cached file, named by content."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest, write_bytes
from gmbm_utils.core.workspace import Workspace

FOLDER = "held"
_CHANNELS = (1, 3, 4)


def named(cell: object) -> str:
    """The text of a cell of bytes, or of a hub dataset's {bytes, path}."""
    if isinstance(cell, Mapping):
        return cell.get("path") or ""
    return cell[:200].decode(errors="replace") if isinstance(cell, bytes) else str(cell or "")


def spooled(cell: object) -> object:
    """The path of a cell's picture. A cell that holds none stays as it is."""
    content = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if isinstance(cell, Image.Image) or is_array(cell):
        content = _encoded(
            cell if isinstance(cell, Image.Image) else Scale.of([cell]).picture(cell)
        )
    if not isinstance(content, bytes):
        return named(cell) if isinstance(cell, Mapping) else cell
    name = hashlib.sha256(content).hexdigest()
    path = Workspace.locate().cache / FOLDER / name
    if not (path.exists() and file_digest(path) == name):
        write_bytes(path, content)
    return str(path)


def _encoded(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.save(buffer, kind, compress_level=1, exif=tags)
    return buffer.getvalue()


def is_array(value: object) -> bool:
    return len(getattr(value, "shape", ())) >= 2


def _channels_last(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a tensor, which may be of a type that NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    pixels = np.asarray(value)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[0] in _CHANNELS and pixels.shape[2] not in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or pixels.dtype.kind not in "fiub":
        raise InputError(
            f"An image holds {pixels.dtype} {tuple(value.shape)}. It needs numbers in the shape "
            "[3, height, width], [height, width, 3] or [height, width]."
        )
    if not np.isfinite(pixels).all():
        raise InputError("An image has pixels that are not numbers. Fill them in.")
    return pixels


@dataclass(frozen=True)
class Scale:
    """How to undo a normalisation: value × `std` + `mean` lies between 0 and 1."""

    name: str
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_usual: bool = True

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Scale":
        """The usual one that suits some images, or else their own range."""
        values = [x.reshape(-1, x.shape[2])[:, :3] for x in map(_channels_last, arrays)]
        values = [np.broadcast_to(x, (len(x), 3)).astype(np.float32) for x in values]
        low, high = np.min([x.min(0) for x in values], 0), np.max([x.max(0) for x in values], 0)
        # Resizing can overshoot a little.
        fitting = [x for x in _USUAL if x.levels(low).min() > -25 and x.levels(high).max() < 280]
        some = np.concatenate([x[:: 1 + len(x) // 200] for x in values])
        # Pixels that were bytes fall on whole levels again only under the right one.
        whole = [
            x for x in fitting if np.allclose(x.levels(some), x.levels(some).round(), atol=0.05)
        ]
        if whole or (fitting and (fitting[0] is not _USUAL[-1] or high.max() > 16)):
            return (whole or fitting)[0]
        span = np.maximum(high - low, 1e-9)
        return cls(
            f"their range, {low.min():.3g} to {high.max():.3g}",
            tuple(-low / span),
            tuple(1 / span),
            False,
        )

    def levels(self, values: np.ndarray) -> np.ndarray:
        return 255 * (values * np.array(self.std, np.float32) + np.array(self.mean, np.float32))

    def picture(self, value: Any) -> Image.Image:
        pixels = _channels_last(value)
        if pixels.dtype != np.uint8 and not (pixels.dtype == np.uint16 and pixels.shape[2] == 1):
            pixels = self.levels(pixels[..., :3]).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(
            np.ascontiguousarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
        )


_USUAL = (
    Scale("values from 0 to 1"),
    Scale("values from -1 to 1", (0.5,), (0.5,)),
    Scale("ImageNet's mean and deviation", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    Scale(
        "CLIP's mean and deviation", (0.481455, 0.457828, 0.408211), (0.268630, 0.261303, 0.275777)
    ),
    Scale("values from 0 to 255", std=(1 / 255,)),
)
