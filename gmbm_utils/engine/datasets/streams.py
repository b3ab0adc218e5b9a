"""Digits in order of time, for online gating. They are white on black until something changes."""

from dataclasses import replace

import numpy as np

from gmbm_utils.digits import UNBIASED_Q
from gmbm_utils.engine.core.dataset import Dataset, Images, Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import biased_mnist
from gmbm_utils.engine.datasets.digits import painted_digits
from gmbm_utils.engine.datasets.registry import register_dataset

ONSET = 0.6  # half way through a stream that follows the first fifth of the rows
BLACK = 10


def _brief(recipe: Recipe, network: Network) -> Recipe:
    """Cut a recipe to a third of its epochs, with no sampler.

    An epoch passes five times over the fifth from which the deployed model learns.
    """
    return replace(recipe, epochs=max(1, recipe.epochs // 3), sampler=False)


def _black_before(row: float, coloured: Dataset) -> Dataset:
    """Give the images before `row` a black background in place of their colour."""

    def paint() -> np.ndarray:
        pixels = coloured.images.load()
        assert isinstance(pixels, np.ndarray)
        early = pixels[: int(row)]
        early[(early < 255).any(3)] = 0
        return pixels

    def marked(split: Split) -> Split:
        return replace(split, biases=np.where(split.rows[:, None] < int(row), BLACK, split.biases))

    return replace(
        coloured,
        schema=replace(coloured.schema, values=((*coloured.schema.values[0], "black"),)),
        images=Images(digest(coloured.images.fingerprint, int(row)), paint),
        train=marked(coloured.train),
        test=marked(coloured.test),
    )


@register_dataset(
    "changing-stream",
    "Changing stream",
    has_q=True,
    seeded=True,
    develops=True,
    fixed_test=True,
    recipe=_brief,
    metric="accuracy",
)
def changing(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Load a stream in which Biased MNIST's colours appear half way. Test digits wear any."""
    assert spec.q is not None
    coloured = painted_digits(spec, workspace, biased_mnist.paint, {"background": spec.q})
    return _black_before(ONSET * len(coloured.train), coloured)


@register_dataset("steady-stream", "Steady stream", recipe=_brief, metric="accuracy")
def steady(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Load a stream in which nothing changes, in the test digits either."""
    coloured = painted_digits(spec, workspace, biased_mnist.paint, {"background": UNBIASED_Q})
    return _black_before(len(coloured.train) + len(coloured.test), coloured)
