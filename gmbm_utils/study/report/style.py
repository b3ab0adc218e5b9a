"""One look for every figure: colours that colour-blind readers can tell apart, fit for print."""

import io
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gmbm_utils.engine.core.files import atomic

# Okabe and Ito's palette.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#666666",
)  # fmt: skip
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY, "#000000", "#DDCC77", "#332288")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*", "<", ">")
METHOD_STYLES = {
    "erm": {"color": GREY, "marker": "X"},
    "bc-bb": {"color": PURPLE, "marker": "D"},
    "badd": {"color": ORANGE, "marker": "s"},
    "abil": {"color": SKY, "marker": "v"},
    "abil-mean": {"color": ORANGE, "marker": "s"},
    "abil-sharpened": {"color": RED, "marker": "^"},
    "logit-adjustment": {"color": "#332288", "marker": "P"},
    "abil-per-value": {"color": "#44AA99", "marker": "<"},
    "gmbm": {"color": BLUE, "marker": "o"},
    "gmbm-plus": {"color": GREEN, "marker": "^"},
    "auto": {"color": RED, "marker": "P"},
}
_NARROWEST_PANEL = 2.3  # inches
_LABEL_CHARACTERS_AN_INCH = 8.5  # of the figure's width, which leaves half of it to the plot


def style_of(method: str) -> dict[str, str]:
    """Look up a method's colour and marker, by its name or its title."""
    name = method.lower().removesuffix(" with the sampler")
    name = {"gsft": "gmbm", "gmbm+": "gmbm-plus", "erm-linear": "erm"}.get(name, name)
    return METHOD_STYLES.get(name, {"color": "black", "marker": "o"})


class Plot(Figure):
    """A figure that shows itself as a notebook cell's value, without pyplot's global state."""

    def set_width(self, inches: float) -> None:
        """Lay it out again with type of the same size. Panels that grow too narrow are stacked."""
        width, height = self.get_size_inches()
        grid = self.axes[0].get_gridspec()
        assert grid is not None
        share = inches / width
        if grid.nrows == 1 < grid.ncols and inches / grid.ncols < _NARROWEST_PANEL:
            self._stack()
            height *= 0.9 * grid.ncols
        elif any(axis.images for axis in self.axes):
            height *= max(share, 0.7)  # pictures keep their shape, and their titles their size
        if share < 0.7:
            self._wrap_labels(round(_LABEL_CHARACTERS_AN_INCH * inches))
            height *= 1.5 if grid.ncols == 1 < grid.nrows else 1
        self.set_size_inches(inches, height)

    def _stack(self) -> None:
        column = self.add_gridspec(len(self.axes), 1)
        for place, axis in enumerate(self.axes):
            axis.set_subplotspec(column[place])
            if self.axes[0].get_shared_y_axes().joined(self.axes[0], axis):
                axis.tick_params(labelleft=True)
                axis.set_ylabel(self.axes[0].get_ylabel())

    def _wrap_labels(self, characters: int) -> None:
        for axis in self.axes:
            names = [text.get_text() for text in axis.get_yticklabels()]
            if not any(" " in name for name in names):
                continue
            axis.set_yticks(axis.get_yticks(), [textwrap.fill(x, characters) for x in names])
            # The plot is now narrower than its title, which would run off the right edge.
            title = axis.get_title() or axis.get_title("left")
            axis.set_title("")
            axis.set_title("", loc="left")
            axis.set_title(textwrap.fill(title, round(1.5 * characters)), loc="right", size=9)
            axis.set_xlabel(textwrap.fill(axis.get_xlabel(), round(1.5 * characters)), loc="right")

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue(), {"alt": self._description()}

    def _description(self) -> str:
        """Gather its titles and its axes' labels, for a reader who cannot see it."""
        words = (
            text
            for x in self.axes
            for text in (x.get_title(), x.get_title("left"), x.get_ylabel(), x.get_xlabel())
        )
        return "A plot. " + "; ".join(dict.fromkeys(filter(None, words)))

    def save(self, stem: str | Path) -> None:
        """Write it as STEM.png and STEM.pdf."""
        stem = re.sub(r"\.(png|pdf)$", "", str(Path(stem).expanduser()))
        # No dates or versions, so that the same results give the same bytes.
        metadata = {".png": {"Software": None}, ".pdf": {"CreationDate": None, "Producer": None}}
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            for suffix, fields in metadata.items():
                with atomic(Path(stem + suffix)) as partial:
                    self.savefig(partial, dpi=200, metadata=fields)


def panels(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (7.5, 3.2),
    note: str = "",
    **options: Any,
) -> tuple[Plot, np.ndarray]:
    """A figure and its flat array of axes. `note` goes beneath, for where the numbers came from."""
    figure = Plot(figsize=size, layout="constrained")
    with matplotlib.rc_context(
        {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    ):
        axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for axis in axes:
        axis.tick_params(labelsize=8)
    if note:
        figure.supxlabel(note, fontsize=7, color=GREY, wrap=True)
    return figure, axes


def label(axis: Any, title: str = "", x: str = "", y: str = "", legend: bool = False) -> None:
    axis.set_title(title, fontsize=10)
    axis.set(xlabel=x, ylabel=y)
    if not axis.has_data():
        axis.text(0.5, 0.5, "not run", ha="center", color=GREY, transform=axis.transAxes)
    elif legend:
        axis.legend(fontsize=8, frameon=False)


def dodges(count: int) -> np.ndarray:
    """Give each of some series a small shift, so that none hides another."""
    return 0.07 * (np.arange(count) - (count - 1) / 2)


def means_and_seeds(axis: Any, places: Any, seeds: Sequence[pd.Series], **style: Any) -> None:
    """Draw a line through the means at some places, and a small dot for each seed."""
    axis.plot(places, [values.mean() for values in seeds], **{"ms": 4, "lw": 1.2} | style)
    for x, values in zip(places, seeds, strict=True):
        axis.scatter([x] * len(values), values, s=4, color=style["color"], alpha=0.5)
