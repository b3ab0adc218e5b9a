"""Web pages that need no other file: templates, and pictures inside them."""

import base64
import io
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gmbm_utils.core.images import (
    Window,
    attempt_in_chunks,
    is_deep,
    open_upright,
    to_rgb,
    window_between,
)

_SIDE = 112


@cache
def _environment() -> Any:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader(__package__)
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def render(template: str, **values: Any) -> str:
    """A part of a page, with its own styles, which a notebook can show as it is."""
    return _environment().get_template(f"{template}.html.jinja").render(**values)


def page(title: str, content: str) -> str:
    return render("page", title=title, content=content)


def _thumbnail(path: Path, window: Window) -> bytes:
    image = open_upright(path, _SIDE)
    if is_deep(image) and window is None:
        values = np.asarray(image)
        window = window_between(float(values.min()), float(values.max()))
    image = to_rgb(image, window)
    image.thumbnail((_SIDE, _SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if max(image.size) <= 48 else "JPEG", quality=80)
    return buffer.getvalue()


def thumbnails(paths: Sequence[Path], window: Window = None) -> list[dict[str, str]]:
    """For each file, a `source` for an img element, or its `fault`."""
    found = []
    for chunk in attempt_in_chunks(partial(_thumbnail, window=window), paths):
        for item in chunk:
            if isinstance(item, str):
                found.append({"fault": getattr(item, "cause", item)})
            else:
                kind = "png" if item.startswith(b"\x89PNG") else "jpeg"
                found.append(
                    {"source": f"data:image/{kind};base64,{base64.b64encode(item).decode()}"}
                )
    return found
