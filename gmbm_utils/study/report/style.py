"""One look for every figure: colours that colour-blind readers can tell apart, fit for print."""

import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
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
    "abil-per-value": {"color": "#44AA99", "marker": "<"},
    "gmbm": {"color": BLUE, "marker": "o"},
    "gmbm-plus": {"color": GREEN, "marker": "^"},
    "auto": {"color": RED, "marker": "P"},
}


def style_of(method: str) -> dict[str, str]:
    """Look up a method's colour and marker, by its name or its title."""
    name = method.lower().removesuffix(" with the sampler")
    name = {"gsft": "gmbm", "gmbm+": "gmbm-plus", "erm-linear": "erm"}.get(name, name)
    return METHOD_STYLES.get(name, {"color": "black", "marker": "o"})


class Plot(Figure):
    """A figure that shows itself as a notebook cell's value, without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    def save(self, stem: Path) -> None:
        # No dates or versions, so that the same results give the same bytes.
        metadata = {".png": {"Software": None}, ".pdf": {"CreationDate": None, "Producer": None}}
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            for suffix, fields in metadata.items():
                with atomic(stem.with_suffix(suffix)) as partial:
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
