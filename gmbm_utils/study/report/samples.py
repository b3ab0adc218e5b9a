"""Pictures of the data: sample grids (Figure S1), and how strongly each shortcut holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.metrics import conditional_entropy, group_ids
from gmbm_utils.study.plan import HARDEST_Q
from gmbm_utils.study.report import published
from gmbm_utils.study.report.style import ORANGE, Plot, label, panels, style_of
from gmbm_utils.study.report.verdicts import difference
from gmbm_utils.study.results import Results


def _mosaic(axis: Any, dataset: Dataset, columns: list[np.ndarray], height: int) -> int:
    """Draw up to `height` images in each column. Returns a tile's width in pixels."""
    array = dataset.images.array
    tile = array.shape[1] + max(1, array.shape[1] // 28)
    canvas = np.full((height * tile, len(columns) * tile, 3), 255, np.uint8)
    for x, rows in enumerate(columns):
        for y, image in enumerate(array[rows[:height]]):
            canvas[y * tile :, x * tile :][: len(image), : len(image)] = image
    axis.imshow(canvas, interpolation="nearest")
    axis.set(xticks=[], yticks=[], frame_on=False)
    return tile


def _by_class(axis: Any, dataset: Dataset, split: Split, title: str) -> None:
    classes = range(len(dataset.schema.classes))
    _mosaic(axis, dataset, [split.rows[split.labels == c] for c in classes], 5)
    label(axis, title)


def _by_group(axis: Any, dataset: Dataset, title: str) -> None:
    schema, train = dataset.schema, dataset.train
    groups = group_ids(np.column_stack([train.labels, train.biases]))
    members = [train.take(groups == group) for group in np.unique(groups)[:8]]
    tile = _mosaic(axis, dataset, [group.rows for group in members], 2)
    names = [
        "\n".join(
            [f"{schema.target}: {schema.classes[group.labels[0]]}"]
            + [
                f"{attribute.split('_')[-1]}: {schema.values[j][group.biases[0, j]]}"
                for j, attribute in enumerate(schema.attributes)
            ]
        )
        for group in members
    ]
    axis.set_xticks((np.arange(len(members)) + 0.5) * tile, names, size=7)
    label(axis, title)


def class_grid(dataset: Dataset) -> Plot:
    """The first images of each class, in training and in testing."""
    figure, (left, right) = panels(1, 2, (7.5, 2.2))
    _by_class(left, dataset, dataset.train, "Training: the shortcuts hold")
    _by_class(right, dataset, dataset.test, "Test: they say nothing")
    return figure


def strips(rows: Mapping[str, ArrayLike]) -> Plot:
    """Draw some RGB images [n, height, width, 3] side by side, under each title."""
    figure, axes = panels(len(rows), 1, (7.5, 0.75 * len(rows)))
    for axis, (title, images) in zip(axes, rows.items(), strict=True):
        axis.imshow(np.hstack(list(np.asarray(images))), interpolation="nearest")
        axis.set_title(title, loc="left", size=9)
        axis.axis("off")
    return figure


def group_grid(dataset: Dataset) -> Plot:
    """The first training images of each (label, attribute values) group."""
    figure, (axis,) = panels(size=(7.5, 2.8))
    _by_group(axis, dataset, "")
    return figure


def all_datasets(digits: Dataset, photos: Mapping[str, Dataset | None]) -> Plot:
    """Figure S1. It shows photographs that may not be redistributed."""
    figure, axes = panels(1 + len(photos), 1, (7.5, 8))
    _by_class(axes[0], digits, digits.test, "FB-CMNIST, test set")
    for axis, (title, dataset) in zip(axes[1:], photos.items(), strict=True):
        if dataset is None:
            label(axis, title)
            axis.axis("off")
        else:
            _by_group(axis, dataset, title)
    return figure


def shortcut_story(dataset: Dataset, results: Results) -> Plot:
    """The README's picture, from each method's score on the test digits."""
    note = (
        "Our compact network at q = 0.99, with 95% intervals over 3 to 10 seeds. Diamonds are the "
        "paper's figures, from another network and recipe."
    )
    figure, (left, middle, right) = panels(1, 3, (9, 2.2), note, width_ratios=[3, 3, 2])
    _by_class(left, dataset, dataset.train, "Training: colour gives it away")
    _by_class(middle, dataset, dataset.test, "Testing: it does not")
    titles = {
        "gmbm": "GMBM, with the sampler",
        "erm": "ERM, with the sampler",
        "gmbm-no-sampler": "GMBM",
        "erm-plain": "Ordinary training (ERM)",
    }
    scores = {name: results.values("fb-cmnist", HARDEST_Q, name, "unbiased") for name in titles}
    names = [name for name in titles if scores[name].count()]
    for y, name in enumerate(names):
        mean, found = scores[name].mean(), difference(scores[name], 0)
        half = found.high - mean if found else 0
        right.barh(y, mean, xerr=half, color=style_of(name.partition("-")[0])["color"], alpha=0.7)
        right.text(103, y, f"{mean:.1f}", va="center", size=9)
        if name in published.TABLES["3"]:
            right.plot(published.TABLES["3"][name][2], y, "D", ms=5, color=ORANGE, mfc="white")
    right.set_yticks(range(len(names)), [titles[name] for name in names])
    right.set(xlim=(0, 120), xticks=[])
    right.spines["bottom"].set_visible(False)
    label(right, "Test digits right (%)")
    return figure


def shortcut_strengths(dataset: Dataset) -> pd.DataFrame:
    """H(Y) and each H(Y | B), in bits, in both splits."""
    strengths = {}
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        columns = zip(dataset.schema.attributes, split.biases.T, strict=True)
        given = {"H(Y)": np.zeros_like(split.labels)} | {f"H(Y | {a})": b for a, b in columns}
        strengths[name] = {k: conditional_entropy(split.labels, b) for k, b in given.items()}
    return pd.DataFrame(strengths).round(3)
