"""Figures 1 and 2: the method, drawn."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.patches import FancyBboxPatch
from torch import nn

from gmbm_utils.losses import residual
from gmbm_utils.study.report.style import BLUE, GREEN, GREY, ORANGE, RED, Plot, label, panels


def _arrow(axis: Any, start: Any, end: Any, colour: str = GREY, **style: Any) -> None:
    properties = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0, "lw": 1.4}
    axis.annotate("", tuple(end), tuple(start), arrowprops=properties | style)


def suppression_geometry() -> Plot:
    """Draw Figure 1, the residual and the penalty, by the code that trains."""
    h, b, gradient = np.array([3.2, 0.6]), np.array([1.6, 2.3]), np.array([-1.5, 0.9])
    rest = residual(torch.from_numpy(b), torch.from_numpy(h)).numpy()
    penalised = gradient @ rest / (rest @ rest) * rest
    figure, (left, right) = panels(1, 2, (7.5, 3))

    def vector(axis: Any, end: np.ndarray, colour: str, text: str, offset: tuple[int, int]) -> None:
        _arrow(axis, (0, 0), end, colour, lw=2)
        axis.annotate(text, tuple(end), offset, textcoords="offset points", color=colour, size=10)

    for axis, tips in (
        (left, (b, rest, b - rest)),
        (right, (gradient, penalised, gradient - penalised)),
    ):
        axis.plot(*np.array([tips[1], tips[0], tips[2]]).T, ":", color=GREY)
        vector(axis, h, BLUE, "image feature $h$", (-60, -28))
        vector(axis, rest, GREEN, "residual $l_j$", (-35, 6))
        axis.set(xlim=(-2.2, 3.5), ylim=(-0.9, 2.7), aspect="equal")
        axis.axis("off")
    vector(left, b, ORANGE, "bias feature $b_j$", (4, 0))
    vector(right, gradient, "black", r"$\nabla_h L_{ce}$", (-28, 6))
    vector(right, penalised, RED, "penalised part", (8, -8))
    vector(right, gradient - penalised, GREY, "free part", (-20, -15))
    label(left, r"(a) $l_j = b_j - \frac{h \cdot b_j}{\|h\|^2}\,h$")
    label(right, r"(b) The penalty $\lambda \sum_j (\nabla_h L_{ce} \cdot l_j)^2$")
    return figure


@torch.no_grad()
def networks(named: Mapping[str, nn.Module]) -> Plot:
    """A row for each network, with the shape of what each convolution gives for a digit."""
    figure, axes = panels(len(named), 1, (7.5, 1.25 * len(named)))
    for axis, (title, network) in zip(axes, named.items(), strict=True):
        maps, shapes = torch.zeros(2, 3, 28, 28), [(3, 28)]
        for layer in copy.deepcopy(network).children():
            maps = layer(maps)
            if isinstance(layer, nn.Conv2d):
                shapes.append((maps.shape[1], maps.shape[2]))
        for x, (channels, side) in enumerate(shapes):
            width, height = 0.05 + channels / 250, 0.08 + side / 30
            axis.bar(x, height, width, -height / 2, color=BLUE if x else GREY, alpha=0.6)
            axis.text(x, -0.6, f"{channels} × {side} × {side}", ha="center", va="top", size=8)
        axis.set(xlim=(-0.5, max(6.5, len(shapes) - 0.5)), ylim=(-0.9, 0.55))
        axis.set_title(title, loc="left", size=10)
        axis.axis("off")
    return figure


_Box = tuple[float, float, str, str]  # its column, row, text and colour


def _flow(axis: Any, title: str, boxes: Mapping[str, _Box], links: str) -> None:
    """Draw boxes, and an arrow for each link such as "image-backbone". Grey ones are dashed."""
    for x, y, text, colour in boxes.values():
        frame = FancyBboxPatch((x - 0.39, -y - 0.34), 0.78, 0.68, "round,pad=0.02")
        frame.set(edgecolor=colour, facecolor=(colour, 0.1), ls="--" if colour == GREY else "-")
        axis.add_patch(frame)
        axis.text(x, -y, text, ha="center", va="center", size=8)
    for link in links.split():
        (x0, y0, *_), (x1, y1, *_) = (boxes[name] for name in link.split("-"))
        _arrow(axis, (x0 + 0.41, -y0), (x1 - 0.41, -y1 + 0.15 * np.sign(y1 - y0)), lw=1.1)
    axis.set(xlim=(-0.45, 4.45), ylim=(-max(box[1] for box in boxes.values()) - 0.45, 0.45))
    axis.set_title(title, loc="left", size=9.5)
    axis.axis("off")


def pipeline() -> Plot:
    """Draw Figure 2: the two stages, and what is thrown away before the model is used."""
    figure, axes = panels(3, 1, (7.5, 5.8), height_ratios=[2.9, 1.9, 1.9])
    shared = {"x": (0, 0, "image", "black"), "h": (1, 0, "backbone\n$h$", BLUE)}
    first = {
        "x": (0, 1, "image", "black"),
        "b1": (1, 1, "encoder of\nshortcut 1: $b_1$", ORANGE),
        "bk": (1, 2, "encoder of\nshortcut $k$: $b_k$", ORANGE),
        "alpha": (2, 1.5, "attention $\\alpha$:\nsoftmax of $\\cos(h, b_j)$", GREEN),
        "sum": (3, 0.75, "their sum\n$h + \\Sigma_j\\, \\alpha_j b_j$", GREEN),
        "head": (4, 0.75, "head:\nthe class", BLUE),
    }
    second = {
        "b": (1, 1, "frozen encoders\n$b_1 \\ldots b_k$", ORANGE),
        "l": (2, 1, "$l_j$: what $b_j$ has\nand $h$ lacks", GREEN),
        "head": (3, 0, "head:\nthe class", BLUE),
        "penalty": (4, 1, "penalty on the loss's\ngradient along $l_j$", RED),
    }
    used = {
        "head": (2, 0, "head:\nthe class", BLUE),
        "b": (1, 1, "encoders:\nthrown away", GREY),
        "alpha": (2, 1, "attention:\nthrown away", GREY),
    }
    _flow(
        axes[0],
        "Stage 1, ABIL: the head is handed the shortcuts, so the backbone need not learn them",
        shared | first,
        "x-h x-b1 x-bk h-alpha b1-alpha bk-alpha h-sum alpha-sum sum-head",
    )
    _flow(
        axes[1],
        "Stage 2, GSFT: the head learns to do without them",
        shared | second,
        "x-h x-b h-head h-l b-l l-penalty head-penalty",
    )
    _flow(axes[2], "In use: only the backbone and the head are kept", shared | used, "x-h h-head")
    return figure
