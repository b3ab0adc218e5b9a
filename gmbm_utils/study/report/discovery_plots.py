"""Pictures of what `discover` found, for the notebooks."""

from base64 import b64decode
from io import BytesIO

import numpy as np
from PIL import Image

from gmbm_utils.engine.core.images import read_image
from gmbm_utils.study.report.style import Plot, panels
from gmbm_utils.tools.discover.command import Discovery
from gmbm_utils.tools.discover.views import SIDES


def shortcut_sides(found: Discovery, most: int = 8) -> Plot:
    """A row for each candidate, with images drawn at random from either side."""
    shortcuts = found.shortcuts[:most]
    figure, axes = panels(max(len(shortcuts), 1), 2, (7.5, 0.4 + 0.42 * max(len(shortcuts), 1)))
    rng = np.random.default_rng(0)
    for row, shortcut in enumerate(shortcuts):
        for side, name in enumerate(SIDES):
            chosen = rng.permutation(np.flatnonzero(shortcut.candidate.sides == side))[:9]
            strip = np.concatenate([read_image(found.paths[i], 56) for i in chosen], axis=1)
            axes[2 * row + side].imshow(strip)
            axes[2 * row + side].set_title("" if row else f"Side {name}", fontsize=9)
        title = f"{shortcut.name}\n{shortcut.resembles or ''}".strip()
        axes[2 * row].set_ylabel(title, rotation=0, ha="right", va="center", size=8)
    for axis in axes:
        axis.set(xticks=[], yticks=[], frame_on=False)
    return figure


def heat_maps(found: Discovery, most: int = 8) -> Plot:
    """A row for each candidate that has a place. Orange marks what puts an image on its side."""
    rows = [(name, pictures) for name, pictures in found.maps.items() if pictures][:most]
    figure, axes = panels(max(len(rows), 1), 8, (7.5, 0.2 + 1.1 * max(len(rows), 1)))
    for row, (name, pictures) in enumerate(rows):
        axes[8 * row].set_ylabel(name, size=8)
        for axis, picture in zip(axes[8 * row :], pictures, strict=False):
            axis.imshow(Image.open(BytesIO(b64decode(picture["source"].partition(",")[2]))))
            axis.set_title(f"Side {picture['side']}", fontsize=8)
    for axis in axes:
        axis.set(xticks=[], yticks=[], frame_on=False)
    return figure
