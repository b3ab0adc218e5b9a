"""Biased MNIST (Bahng et al., ICML 2020): a white digit, on a colour that gives it away."""

from dataclasses import replace

import numpy as np

from gmbm_utils.digits import BACKGROUNDS
from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.digits import painted_digits
from gmbm_utils.engine.datasets.registry import Published, register_dataset

PUBLISHED = Published(
    "Nahon et al., ICCV 2023, Table 1",
    "four 7 × 7 convolutions for 80 epochs, selected on unbiased validation data",
    {
        "ERM": {0.999: 11.2, 0.997: 40.5, 0.995: 72.4, 0.99: 88.4},
        "BC+BB": {0.999: 94.0, 0.997: 97.3, 0.995: 97.7, 0.99: 98.1},
        "Best with no bias labels": {0.999: 65.0, 0.997: 92.7, 0.995: 95.5, 0.99: 97.7},
    },
)


def paint(digits: np.ndarray, biases: np.ndarray) -> np.ndarray:
    return np.where(digits[..., None] > 0, np.uint8(255), BACKGROUNDS[biases[:, 0], None, None])


def _without_sampler(recipe: Recipe, network: Network) -> Recipe:
    """Turn the sampler off, as in the published runs, where ERM reads no bias label."""
    return replace(recipe, sampler=False)


@register_dataset(
    "biased-mnist",
    "Biased MNIST",
    has_q=True,
    seeded=True,
    develops=True,
    fixed_test=True,
    recipe=_without_sampler,
    metric="accuracy",
    published=PUBLISHED,
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    assert spec.q is not None
    return painted_digits(spec, workspace, paint, {"background": spec.q})
