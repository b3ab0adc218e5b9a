"""Web pages that need no other file: templates, and pictures inside them."""

import base64
import io
import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from gmbm_utils.engine.core.images import (
    Window,
    attempt_in_chunks,
    is_deep,
    open_upright,
    to_rgb,
    window_between,
)

_SIDE, LARGE = 112, 176
_HEAT = (255, 60, 0)


@cache
def _environment() -> Any:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader(__package__)
    pages = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["prose"] = _prose
    return pages


def _prose(sentence: str) -> str:
    """Escaped, with what stands between backticks as code."""
    from markupsafe import Markup, escape

    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def render(template: str, **values: Any) -> str:
    """A part of a page, with its own styles, which a notebook can show as it is."""
    return _environment().get_template(f"{template}.html.jinja").render(**values)


def page(title: str, content: str) -> str:
    return render("page", title=title, content=content)


def _thumbnail(path: Path, window: Window, side: int) -> Image.Image:
    image = open_upright(path, side)
    if is_deep(image) and window is None:
        values = np.asarray(image)
        window = window_between(float(values.min()), float(values.max()))
    image = to_rgb(image, window)
    image.thumbnail((side, side))
    return image


def _source(image: Image.Image) -> str:
    buffer, kind = io.BytesIO(), "png" if max(image.size) <= 48 else "jpeg"
    image.save(buffer, kind, quality=70)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnails(
    paths: Sequence[Path], window: Window = None, side: int = _SIDE
) -> list[dict[str, str]]:
    """For each file, a `source` for an img element and the `file` to zoom into, or its `fault`."""
    chunks = attempt_in_chunks(partial(_thumbnail, window=window, side=side), paths)
    return [
        {"fault": getattr(item, "cause", item)}
        if isinstance(item, str)
        else {"source": _source(item), "file": Path(path).absolute().as_uri()}
        for item, path in zip(chain.from_iterable(chunks), paths, strict=True)
    ]


def overlaid(path: Path, window: Window, heat: np.ndarray) -> str:
    """The `source` of a picture in grey, and in orange as far as `heat` nears 1."""
    image = ImageOps.contain(_thumbnail(path, window, LARGE), (LARGE, LARGE)).convert("L")
    shares = (200 * heat).astype(np.uint8)
    mask = Image.fromarray(shares).resize(image.size, Image.Resampling.BILINEAR)
    return _source(Image.composite(Image.new("RGB", image.size, _HEAT), image.convert("RGB"), mask))
