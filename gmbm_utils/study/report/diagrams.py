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


def pipeline() -> Plot:
    """Draw Figure 2: the two stages, and inference."""
    figure, axes = panels(3, 1, (7.5, 5.6), height_ratios=[2, 2, 0.9])

    def draw(
        axis: Any, title: str, boxes: dict[tuple[int, int], tuple[str, str]], links: str
    ) -> None:
        """`boxes` sit at (column, row). A link such as "00-10" joins two of them."""
        for (x, y), (text, colour) in boxes.items():
            frame = FancyBboxPatch((x - 0.37, -y - 0.28), 0.74, 0.56, "round,pad=0.02")
            frame.set(
                edgecolor=colour, facecolor=(colour, 0.12), ls="--" if "frozen" in text else "-"
            )
            axis.add_patch(frame)
            axis.text(x, -y, text, ha="center", va="center", size=8.5)
        for link in links.split():
            x0, y0, x1, y1 = (int(digit) for digit in link.replace("-", ""))
            if x0 == x1:
                _arrow(axis, (x0, -y0 + 0.3), (x1, -y1 - 0.3))
            else:
                _arrow(axis, (x0 + 0.39, -y0), (x1 - 0.39, -y1))
        axis.set(xlim=(-0.45, 4.45), ylim=(-max(y for _, y in boxes) - 0.4, 0.4))
        axis.set_title(title, loc="left", size=10)
        axis.axis("off")

    shared = {
        (0, 0): ("image $x$", GREY),
        (1, 0): ("backbone\n$h$", BLUE),
        (3, 0): ("linear head\n$g$", BLUE),
    }
    first = {
        (1, 1): ("bias encoders\n$b_1 \\ldots b_k$", ORANGE),
        (2, 0): ("fusion\n$h + \\Sigma_j\\, \\alpha_j b_j$", GREEN),
        (4, 0): ("$L_{main}$", RED),
        (2, 1): ("bias heads", ORANGE),
        (3, 1): ("$\\beta\\, L_{bias}$", RED),
    }
    second = {
        (1, 1): ("frozen encoders\n$b_1 \\ldots b_k$", ORANGE),
        (2, 1): ("residuals\n$l_j \\perp h$", GREEN),
        (4, 0): ("$L_{ce}$", RED),
        (4, 1): ("$\\lambda\\, \\Sigma_j (\\nabla_h L_{ce} \\cdot l_j)^2$", RED),
    }
    title = r"Stage 1, ABIL, with $\alpha = \mathrm{softmax}_j \cos(h, b_j)$"
    draw(axes[0], title, shared | first, "00-10 00-11 10-20 11-20 20-30 30-40 11-21 21-31")
    draw(
        axes[1], "Stage 2, GSFT", shared | second, "00-10 00-11 10-30 30-40 10-21 11-21 21-41 30-41"
    )
    draw(axes[2], "Inference", shared | {(4, 0): ("prediction", GREY)}, "00-10 10-30 30-40")
    return figure
