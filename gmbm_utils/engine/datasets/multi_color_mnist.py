"""Multi-Color MNIST (Li, Hoogs and Xu, ECCV 2022): each half's colour gives the digit away."""

from functools import partial

import numpy as np

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.digits import painted_digits
from gmbm_utils.engine.datasets.registry import Published, block_accuracies, register_dataset

STRENGTHS = {"left": 0.99, "right": 0.95}
# fmt: off
LEFT = np.array([
    (251, 80, 43), (253, 233, 90), (172, 118, 148), (200, 212, 153), (22, 198, 250),
    (82, 245, 114), (6, 60, 193), (142, 26, 194), (53, 100, 5), (213, 52, 68),
])
# fmt: on
NOISE = 0.005
PUBLISHED_EPOCHS = 100
WEIGHT_DECAY = 1e-4
PUBLISHED = Published(
    "Nahon et al., ICCV 2023, Table 3",
    f"the same layers for {PUBLISHED_EPOCHS} epochs, with no bias labels",
    {"ERM": 57.4, "LfF": 52.0, "EIIL": 69.7, "DebiAN": 72.0, "Nahon et al.": 73.1},
    "The benchmark's code divides the pixels by 255 twice, which weakens ERM. So a lead counts "
    "only over our own ERM.",
)


def paint(digits: np.ndarray, biases: np.ndarray, seed: int = 0) -> np.ndarray:
    colours = np.stack([LEFT[biases[:, 0]], 255 - LEFT[biases[:, 1]]], axis=1)
    noisy = colours + np.random.default_rng([seed, 1]).normal(0, 255 * NOISE, colours.shape)
    halves = noisy.round().clip(0, 255).astype(np.uint8).repeat(14, axis=1)[:, None]
    return halves + np.minimum(digits[..., None], 255 - halves)


def scores(train: Split, test: Split, correct: np.ndarray) -> dict[str, float]:
    blocks = block_accuracies(test, correct, tuple(STRENGTHS))
    return {"blocks": float(np.mean(list(blocks.values())))} | {
        f"block:{name}": accuracy for name, accuracy in blocks.items()
    }


def _authors_recipe(recipe: Recipe, network: Network) -> Recipe:
    """Give the benchmark's published recipe, with 100 epochs in `paper` and 20 in `full`."""
    epochs = min(round(recipe.epochs * 10 / 3), PUBLISHED_EPOCHS)
    return Recipe(epochs, 1e-3, "constant", 256, WEIGHT_DECAY, sampler=False, augment="none")


@register_dataset(
    "multi-color-mnist",
    "Multi-Color MNIST",
    backbone="mlp",
    seeded=True,
    develops=True,
    fixed_test=True,
    recipe=_authors_recipe,
    metric="blocks",
    scores=scores,
    published=PUBLISHED,
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    return painted_digits(spec, workspace, partial(paint, seed=spec.seed), STRENGTHS)
