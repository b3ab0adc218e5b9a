"""What notebook 00 draws and moves: one digit in any colours, and the shipped models' answers."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from torch import Tensor

from gmbm_utils import losses
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.networks.classifier import bias_encoders
from gmbm_utils.study.report.run_plots import attention_histogram, heat_map
from gmbm_utils.study.report.style import ORANGE, Plot, label, panels, style_of
from gmbm_utils.study.shipping import ENCODERS
from gmbm_utils.tools.examples import COLOUR_NAMES
from gmbm_utils.tools.model.folder import SHIPPED
from gmbm_utils.tools.model.model import Model

_WRITERS = 20


@cache
def _shipped_encoders() -> torch.nn.Module:
    encoders = bias_encoders(Network(), 2).eval()
    encoders.load_state_dict(load_file(SHIPPED / "fb-cmnist-gmbm" / ENCODERS))
    return encoders


@torch.no_grad()
def attention(gmbm: Model, inputs: Tensor) -> Tensor:
    """Compute the weights [n, 2] that GMBM's features give to the background and the stroke."""
    normalised = (inputs - gmbm.mean) / gmbm.std
    return losses.attention(gmbm.backbone(normalised), _shipped_encoders()(normalised))


def answers(picture: np.ndarray, beliefs: Mapping[str, Tensor]) -> Plot:
    """Draw a picture beside each model's probabilities of the ten digits."""
    ratios = [0.6] + [1] * len(beliefs)
    figure, (first, *axes) = panels(1, len(ratios), (7.5, 1.6), width_ratios=ratios)
    first.imshow(picture, interpolation="nearest")
    first.axis("off")
    for axis, (name, belief) in zip(axes, beliefs.items(), strict=True):
        axis.bar(range(10), 100 * belief, color=style_of(name)["color"])
        axis.set(xticks=range(10), ylim=(0, 100), yticks=[0, 50, 100])
        label(axis, _verdict(name, belief))
    return figure


def _verdict(name: str, belief: Tensor) -> str:
    return f"{name} says {belief.argmax()}, {belief.max():.0%} sure"


def in_every_colour(digit: int, guesses: Mapping[str, Tensor]) -> Plot:
    """Draw each model's answers [background, stroke] for one digit, with the wrong ones marked."""
    note = "Each cell is the model's answer. Orange is wrong. A colour's number is its own digit's."
    figure, axes = panels(1, len(guesses), (7.5, 3.1), note)
    for axis, (name, guess) in zip(axes, guesses.items(), strict=True):
        is_right = pd.DataFrame(guess.numpy() == digit).astype(int)
        text = {"annot": guess.numpy(), "annot_kws": {"size": 8}}
        heat_map(axis, is_right, vmin=0, vmax=1, cmap=[ORANGE, "#E8F1F8"], lw=0.5, **text)
        title = f"{name}: {is_right.sum(axis=None)} of 100 right"
        label(axis, title, "stroke", "background" if axis is axes[0] else "")
    return figure


def attention_spread(weights: Tensor) -> Plot:
    """Draw the distribution of the weight on the background."""
    figure, (axis,) = panels(size=(7.5, 2))
    attention_histogram(axis, weights[:, 0].numpy())
    label(axis, x="weight on the background; the stroke gets the rest", y="test digits")
    return figure


def controls(
    paint: Callable[[int, int, int, int], np.ndarray],
    ask: Callable[[np.ndarray], Mapping[str, Tensor]],
    weigh: Callable[[np.ndarray], Tensor],
    digit: int,
    background: int,
    stroke: int,
) -> Any:
    """Make widgets for a digit, its two colours and its writer, above the models' answers."""
    import ipywidgets as widgets

    def menu(title: str, names: list[str], value: int) -> Any:
        options = [(f"{name}, the colour of {i}", i) for i, name in enumerate(names)]
        return widgets.Dropdown(options=options, value=value, description=title)

    knobs = [
        widgets.Dropdown(options=range(10), value=digit, description="Digit"),
        menu("Background", COLOUR_NAMES["background"], background),
        menu("Stroke", COLOUR_NAMES["foreground"], stroke),
        widgets.IntSlider(0, 0, _WRITERS - 1, description="Writer"),
    ]
    chart, words = widgets.Image(layout={"max_width": "825px"}), widgets.HTML()

    def redraw(change: object = None) -> None:
        pictures = paint(*(knob.value for knob in knobs))[None]
        beliefs = {name: belief[0] for name, belief in ask(pictures).items()}
        on_background, on_stroke = weigh(pictures)[0]
        chart.value, _ = answers(pictures[0], beliefs)._repr_png_()
        words.value = (
            " ".join(f"{_verdict(name, belief)}." for name, belief in beliefs.items())
            + f" Attention: {on_background:.2f} on the background, {on_stroke:.2f} on the stroke."
        )

    for knob in knobs:
        knob.observe(redraw, "value")
    redraw()
    return widgets.VBox([widgets.HBox(knobs, layout={"flex_flow": "row wrap"}), chart, words])
