"""Pictures that are held in memory or in cells. Each becomes a cached file, named by content."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from gmbm_utils.engine.core.files import file_digest, write_bytes
from gmbm_utils.engine.core.notes import kind_of
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data.request import as_array

FOLDER = "held"
_CHANNELS = (1, 3, 4)
_OVERSHOOT = 25  # levels past black or white, which resizing can leave


def is_array(value: object) -> bool:
    return len(getattr(value, "shape", ())) >= 2


def is_held(cell: object) -> bool:
    """Whether it is a picture itself, and not a path."""
    is_stored = isinstance(cell, Mapping) and "bytes" in cell
    return is_stored or is_array(cell) or isinstance(cell, Image.Image | bytes)


def named(cell: object) -> str:
    """The text of a cell of bytes, or of a hub dataset's {bytes, path}."""
    if isinstance(cell, Mapping):
        return cell.get("path") or ""
    return cell[:200].decode(errors="replace") if isinstance(cell, bytes) else str(cell or "")


def spool(cell: object, scale: "Scale | None" = None) -> object:
    """The path of a cell's picture. A cell that holds none stays as it is."""
    if is_array(cell):
        cell = (scale or Scale.shown_by([cell])).picture(cell)
    content = cell.get("bytes") if isinstance(cell, Mapping) else cell
    content = _encode(content) if isinstance(content, Image.Image) else content
    if not isinstance(content, bytes):
        return named(cell) if isinstance(cell, Mapping) else cell
    name = hashlib.sha256(content).hexdigest()
    path = Workspace.locate().cache / FOLDER / name
    if not (path.exists() and file_digest(path) == name):
        write_bytes(path, content)
    return str(path)


def _encode(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.save(buffer, kind, compress_level=1, exif=tags)
    return buffer.getvalue()


def _channels_last(value: Any) -> np.ndarray:
    pixels = as_array(value)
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


def _is_stored(pixels: np.ndarray) -> bool:
    """Whether they are as a file holds them, and so need no scale."""
    return pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.shape[2] == 1)


@dataclass(frozen=True)
class Scale:
    """How to undo a normalisation: value × `std` + `mean` lies between 0 and 1."""

    name: str
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def stated(cls, name: str, normalised: Any) -> "Scale":
        """Make a scale from a stated (mean, std)."""
        try:
            mean, std = (tuple(as_array(x).astype(float).ravel().tolist()) for x in normalised)
        except (TypeError, ValueError):
            mean = std = ()
        if (
            not {len(mean), len(std)} <= {1, 3}
            or not np.isfinite(mean + std).all()
            or min(std) <= 0
        ):
            raise InputError(
                f"{option('normalised')} takes (mean, std), each one number or three, not "
                f"{kind_of(normalised)}."
            )
        return cls(name, mean, std)

    @classmethod
    def shown_by(cls, arrays: Sequence[Any]) -> "Scale":
        """Find the scale that some images prove. Images that prove none are refused."""
        images = [x for x in map(_channels_last, arrays) if not _is_stored(x)]
        if not images:
            return _UNIT
        low, high = min(x.min() for x in images), max(x.max() for x in images)
        # Pixels that were bytes fall on whole levels again only under the right scale.
        for scale in (_UNIT, *_USUAL, _BYTES):
            if all(scale.holds(x) and scale.gives_bytes(x) for x in images):
                return scale
        if low >= -0.1 and high <= 1.1:
            return _UNIT
        if high > 16 and all(map(_BYTES.holds, images)):
            return _BYTES
        raise _unknown_scale(f"The images' values run from {low:.3g} to {high:.3g}")

    def levels(self, pixels: np.ndarray) -> np.ndarray:
        std, mean = np.array(self.std, np.float32), np.array(self.mean, np.float32)
        return 255 * (pixels[..., :3] * std + mean)

    def holds(self, pixels: np.ndarray) -> bool:
        levels = self.levels(pixels)
        return bool(levels.min() > -_OVERSHOOT and levels.max() < 255 + _OVERSHOOT)

    def gives_bytes(self, pixels: np.ndarray) -> bool:
        levels = self.levels(pixels)
        return np.allclose(levels, levels.round(), atol=0.05)

    def picture(self, value: Any) -> Image.Image:
        """Undo the normalisation of an array, giving a PIL image."""
        pixels = _channels_last(value)
        if not _is_stored(pixels):
            if not self.holds(pixels):
                span = f"An image's values run from {pixels.min():.3g} to {pixels.max():.3g}"
                raise _unknown_scale(f"{span}, which does not fit {self.name}")
            pixels = self.levels(pixels).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(
            np.ascontiguousarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
        )


def _unknown_scale(evidence: str) -> InputError:
    return InputError(
        f"{evidence}, so they cannot be turned back into pictures. Say how they were normalised, "
        f"with {option('normalised')}(mean, std), or give PIL images or values from 0 to 1."
    )


_UNIT = Scale("values from 0 to 1")
_BYTES = Scale("values from 0 to 255", std=(1 / 255,))
_USUAL = (
    Scale("values from -1 to 1", (0.5,), (0.5,)),
    Scale("ImageNet's mean and deviation", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    Scale(
        "CLIP's mean and deviation", (0.481455, 0.457828, 0.408211), (0.268630, 0.261303, 0.275777)
    ),
)
