"""Digits on up to six coloured wedges: shortcuts that are alike but for their strength."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gmbm_utils.digits import BACKGROUNDS
from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.digits import painted_digits
from gmbm_utils.engine.datasets.registry import register_dataset
from gmbm_utils.errors import InputError

# Strong and weak ones alternate, so that any first few differ.
STRENGTHS = (0.95, 0.6, 0.9, 0.5, 0.8, 0.7)
DATASETS = {f"shortcuts-{k}": STRENGTHS[:k] for k in range(1, len(STRENGTHS) + 1)}
WEDGES = tuple(f"wedge_{j}" for j in range(1, len(STRENGTHS) + 1))
_TRAINING_DIGITS = 20_000
_DIMMED = 0.7  # so that a white digit stands out from every colour


def paint(digits: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Draw white digits over wedges that go clockwise from the left. Spare wedges are black."""
    y, x = np.mgrid[:28, :28] - 13.5
    wedge = ((np.arctan2(y, x) + np.pi) / (2 * np.pi) * len(WEDGES)).astype(int)
    colours = np.zeros((len(digits), len(WEDGES), 3), np.uint8)
    colours[:, : biases.shape[1]] = _DIMMED * BACKGROUNDS[biases]
    return np.maximum(colours[:, wedge], digits[..., None])


def shortcut_digits(spec: DataSpec, workspace: Workspace, strengths: Sequence[float]) -> Dataset:
    """Make digits with up to six shortcuts, for a loader of your own.

    Each shortcut is the colour of one wedge of the background. On the test digits, the colours
    say nothing.

    Parameters
    ----------
    spec, workspace : DataSpec, Workspace
        What your loader was given.
    strengths : list of float
        For each wedge, the share of the training digits that have their class's colour there.

    Returns
    -------
    Dataset
        Its attributes are "wedge_1", "wedge_2" and so on.

    Examples
    --------
    >>> from gmbm_utils import Study, register_dataset
    >>> @register_dataset("strong-and-weak", seeded=True, develops=True, metric="unbiased")
    ... def load(spec, workspace):
    ...     return shortcut_digits(spec, workspace, [0.99, 0.3])
    >>> Study("tiny").dataset("strong-and-weak").schema.attributes
    ('wedge_1', 'wedge_2')
    """
    if not 1 <= len(strengths) <= len(WEDGES) or not all(0 <= q <= 1 for q in strengths):
        raise InputError(
            f"strengths must be 1 to {len(WEDGES)} numbers from 0 to 1, not {list(strengths)}."
        )
    dataset = painted_digits(spec, workspace, paint, dict(zip(WEDGES, strengths, strict=False)))
    return _labelling(dataset, spec.attributes) if spec.attributes else dataset


def _labelling(dataset: Dataset, attributes: tuple[str, ...]) -> Dataset:
    """Keep the labels of some shortcuts. The others stay in the images."""
    schema = dataset.schema
    kept = [schema.attributes.index(name) for name in attributes]
    train, test = (replace(x, biases=x.biases[:, kept]) for x in (dataset.train, dataset.test))
    schema = replace(schema, attributes=attributes, values=schema.values[: len(kept)])
    return replace(dataset, schema=schema, train=train, test=test)


def pulls(test: Split, predictions: np.ndarray) -> list[float]:
    """For each shortcut: how often the answer is its colour's class, where that is wrong (%)."""
    return [100 * np.mean((predictions == x)[x != test.labels]) for x in test.biases.T]


def _without_sampler(recipe: Recipe, network: Network) -> Recipe:
    """Drop the sampler: under its cap, a weak shortcut's exceptions crowd out a strong one's."""
    return replace(recipe, sampler=False)


def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    limited = replace(spec, limit=spec.limit or _TRAINING_DIGITS)
    return shortcut_digits(limited, workspace, DATASETS[spec.name])


for _name, _strengths in DATASETS.items():
    register_dataset(
        _name,
        f"Wedges, k = {len(_strengths)}",
        seeded=True,
        develops=True,
        fixed_test=True,
        recipe=_without_sampler,
        metric="unbiased",
    )(load)
