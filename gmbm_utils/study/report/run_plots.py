"""Plots that need a run's own files: its history, predictions or features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.losses import attention
from gmbm_utils.study.report.style import MARKERS, PALETTE, Plot, label, panels, style_of

_OTHERS = ("black", "#332288", "#DDCC77", "#882255", "#117733", "#999933")  # no method has these


def curves(histories: Mapping[str, Mapping[str, pd.Series]], note: str = "") -> Plot:
    """One panel per title, one line per name, against the epoch."""
    figure, axes = panels(1, len(histories), (max(5, 2.7 * len(histories)), 3), note)
    for axis, (title, lines) in zip(axes, histories.items(), strict=True):
        for (name, series), colour, marker in zip(lines.items(), _OTHERS, MARKERS, strict=False):
            style = style_of(name)
            style = {"color": colour, "marker": marker} if style["color"] == "black" else style
            axis.plot(series, **style, markersize=4, label=name)
        axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        label(axis, title, "epoch", legend=True)
    return figure


def abil_dynamics(history: pd.DataFrame, attributes: tuple[str, ...], note: str = "") -> Plot:
    """Attention weights, cosines with h and feature norms over ABIL's epochs."""

    def lines(prefix: str) -> dict[str, pd.Series]:
        return {name: history[f"{prefix}_{j}"] for j, name in enumerate(attributes, 1)}

    norms = lines("norm") | {"image feature h": history["norm"]}
    figure = curves(
        {"Attention α": lines("attention"), "Cosine with h": lines("cosine"), "Norm": norms}, note
    )
    for axis in figure.axes:
        axis.set_ylim(0, None if axis is figure.axes[2] else 1)
    return figure


def attention_histogram(axis: Any, weights: np.ndarray) -> None:
    """Draw the weights that the first of two attributes gets, with a line at one half."""
    colour = style_of("abil")["color"]
    sns.histplot(x=weights, bins=200, binrange=(0, 1), element="step", color=colour, ax=axis)
    axis.axvline(0.5, color="black", lw=0.7)
    axis.set_xlim(0, 1)


def attention_by_image(run: Run, dataset: Dataset, note: str = "") -> Plot:
    """ABIL's weight on the first attribute for every test image, and some images along it."""
    features, bias_features = (
        torch.from_numpy(run[x]).float() for x in ("features", "bias_features")
    )
    weights = attention(features, bias_features)[:, 0].numpy()
    figure, (top, bottom) = panels(2, 1, (7.5, 3.5), note, height_ratios=[2.2, 1])
    attention_histogram(top, weights)
    label(top, x=f"attention α on the {run.schema.attributes[0]}", y="test images")
    chosen = np.argsort(weights)[np.linspace(0, len(weights) - 1, 12).astype(int)]
    images = dataset.images.array[run["rows"][chosen]]
    bottom.imshow(np.concatenate(list(images), axis=1), interpolation="nearest")
    centres = (np.arange(len(chosen)) + 0.5) * images.shape[2]
    bottom.set_xticks(centres, [f"{weight:.2f}" for weight in weights[chosen]])
    bottom.set(yticks=[], frame_on=False)
    return figure


def accuracy_by_cell(runs: Mapping[str, Run], note: str = "") -> Plot:
    def cells(run: Run, j: int) -> pd.Series:
        return outcomes(run).cells([j]).set_index(["label", f"value_{j}"])["accuracy"]

    return cell_grid(
        {
            title: {name: cells(run, j) for j, name in enumerate(run.schema.attributes)}
            for title, run in runs.items()
        },
        note,
    )


def heat_map(axis: Any, cells: pd.DataFrame, **style: Any) -> None:
    """Draw square cells with every row and column named."""
    sns.heatmap(cells, ax=axis, square=True, cbar=False, xticklabels=1, yticklabels=1, **style)
    axis.tick_params(length=0, labelrotation=0)


def cell_grid(models: Mapping[str, Mapping[str, pd.Series]], note: str = "") -> Plot:
    """Accuracy in each (digit, colour) cell: a column per model, a row per attribute."""
    k = len(next(iter(models.values())))
    figure, axes = panels(k, len(models), (2.4 * len(models) + 0.8, 2.5 * k), note)
    for column, (title, attributes) in enumerate(models.items()):
        for j, (attribute, cells) in enumerate(attributes.items()):
            axis = axes[j * len(models) + column]
            heat_map(axis, cells.unstack(), vmin=0, vmax=100, cmap="cividis")
            label(axis, "" if j else title, attribute, "" if column else "digit")
    figure.colorbar(axes[0].collections[0], ax=list(axes), label="accuracy (%)", shrink=0.7)
    return figure


def embedding(runs: Mapping[str, Run], points: int = 1000, note: str = "") -> Plot:
    """t-SNE of test features: a row per run, coloured by label and then by each attribute."""
    from sklearn.manifold import TSNE

    schema = next(iter(runs.values())).schema
    names = (schema.target, *schema.attributes)
    figure, axes = panels(len(runs), len(names), (7.5, 2.2 * len(runs) + 0.4), note)
    for row, (title, run) in enumerate(runs.items()):
        features = run["features"][:points].astype(np.float32)
        places = TSNE(max_iter=500, random_state=0).fit_transform(features)
        codes = np.column_stack([run["labels"], run["biases"]])[:points]
        for column, name in enumerate(names):
            axis = axes[row * len(names) + column]
            for value, (colour, marker) in enumerate(zip(PALETTE, MARKERS, strict=True)):
                chosen = places[codes[:, column] == value]
                axis.scatter(*chosen.T, s=7, c=colour, marker=marker, lw=0, label=str(value))
            axis.set(xticks=[], yticks=[], frame_on=False)
            label(axis, "" if row else f"by {name}", y="" if column else title)
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside right center", frameon=False, markerscale=2.5, fontsize=8)
    return figure
