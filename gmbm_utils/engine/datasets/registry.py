"""The datasets by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.code import Code
from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import at_size
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError, check_choice
from gmbm_utils.metrics import UNKNOWN

Loader = Callable[[DataSpec, Workspace], Dataset]
OwnRecipe = Callable[[Recipe, Network], Recipe]  # from the profile's recipe to the benchmark's
# From the training rows, the test rows and which of those were right, to scores in percent.
Scorer = Callable[[Split, Split, np.ndarray], Mapping[str, float]]


@dataclass(frozen=True)
class Published:
    """Other people's figures for a dataset's `metric`, which `compare` shows apart from ours.

    Parameters
    ----------
    source : str
        Whose they are.
    setup : str
        The network and schedule behind them, in words.
    figures : dict
        By the method's title: one figure, or a dict with one for each q.
    caution : str
        What a reader must know before comparing.

    Examples
    --------
    >>> Published("Sagawa et al., 2020", "a ResNet-50", {"ERM": 72.6}).at(q=None)
    {'ERM': 72.6}
    """

    source: str
    setup: str  # the network and schedule behind them, in words
    # By the method's title: one figure, or one for each q.
    figures: Mapping[str, float | Mapping[float, float]] = field(hash=False)
    caution: str = ""

    def at(self, q: float | None) -> dict[str, float]:
        found = {
            title: figure.get(q or 0) if isinstance(figure, Mapping) else figure
            for title, figure in self.figures.items()
        }
        return {title: figure for title, figure in found.items() if figure is not None}


@dataclass(frozen=True)
class Benchmark:
    title: str
    load: Loader
    backbone: str
    size: int | None  # in pixels; None leaves it to the profile
    has_q: bool  # whether the strength of its shortcuts is a setting
    seeded: bool  # whether each seed draws its own data
    recipe: OwnRecipe | None = None
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)  # attributes' titles
    develops: bool = False  # whether its loader makes a balanced development split
    # For the method `words`: a phrase for each of its "classes", where their names will not do.
    phrases: Mapping[str, Sequence[object]] = field(default_factory=dict, hash=False)
    metric: str = "worst_group"  # by which methods are compared on it
    scores: Scorer | None = None  # its own, beside those that every dataset gets
    published: Published | None = None
    fixed_test: bool = False  # if it is seeded: whether every seed is tested on the same images
    tuned_stages: int | None = None  # None leaves it to the profile, and the backbone to the method

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.load)

    def version(self) -> object:
        """Identify the loader's version, for the cache of loaded datasets.

        It changes with a user's loader, and with any value or file that the loader names.
        """
        if self.is_built_in:
            return self
        code = Code(self.load)
        return object() if code.opaque else (self, digest(sorted(code.lines | code.named_files())))


BENCHMARKS: dict[str, Benchmark] = {}


def register_dataset(
    name: str,
    title: str | None = None,
    *,
    backbone: str = "small",
    size: int | None = None,
    has_q: bool = False,
    seeded: bool = False,
    recipe: OwnRecipe | None = None,
    columns: Mapping[str, str] | None = None,
    develops: bool = False,
    phrases: Mapping[str, Sequence[object]] | None = None,
    metric: str = "worst_group",
    scores: Scorer | None = None,
    published: Published | None = None,
    fixed_test: bool = False,
    tuned_stages: int | None = None,
) -> Callable[[Loader], Loader]:
    """Make a dataset known by name, to `Study` and `compare`.

    Parameters
    ----------
    name : str
        Of letters, digits and dashes.
    title : str, optional
        What tables call it.
    backbone : str
        The network that its methods share, as in `fit`.
    size : int, optional
        Of its images, in pixels. The default is the profile's.
    has_q : bool
        Whether `spec.q` sets the strength of its shortcuts.
    seeded : bool
        Whether each `spec.seed` draws its own rows.
    recipe : callable, optional
        From the profile's recipe and the network to your own recipe.
    columns : dict, optional
        The attributes' titles in tables.
    develops : bool
        Whether, with `spec.development`, your loader returns balanced validation rows in place
        of the test rows.
    phrases : dict, optional
        {"classes": [...]}, for the method "words", where the classes' names will not do.
    metric : str
        The score that `compare` shows.
    scores : callable, optional
        From the training rows, the test rows and which of those were right, to more scores by
        name.
    published : Published, optional
        Other people's figures.
    fixed_test : bool
        If it is seeded, whether the test images stay the same.
    tuned_stages : int, optional
        How many of a ResNet's stages train. The default is the profile's.

    Returns
    -------
    callable
        A decorator for a function of (spec, workspace) that returns a `Dataset`.

    Examples
    --------
    >>> import numpy as np
    >>> images, rows = np.zeros((40, 28, 28, 3), np.uint8), np.arange(40)
    >>> from gmbm_utils import Dataset, Study
    >>> @register_dataset("blank")
    ... def blank(spec, workspace):
    ...     return Dataset.from_arrays(images, rows % 2, rows // 20, is_test=rows % 4 == 0)
    >>> len(Study().dataset("blank").test)
    10
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w+-]+", name):
        raise InputError(f"A dataset's name is made of letters, digits and dashes, not {name!r}.")
    Network(backbone)  # refuses a mistyped one

    def register(load: Loader) -> Loader:
        if name in BENCHMARKS and BENCHMARKS[name].is_built_in and not _is_built_in(load):
            raise InputError(f"{name} is a built-in dataset. Choose another name.")
        BENCHMARKS[name] = Benchmark(
            *(title or name, load, backbone, size, has_q, seeded, recipe),
            *(columns or {}, develops, phrases or {}, metric, scores, published, fixed_test),
            tuned_stages,
        )
        return load

    return register


def _is_built_in(load: Loader) -> bool:
    return load.__module__.startswith(f"{__package__}.")


def benchmark(name: str) -> Benchmark:
    check_choice("dataset", name, BENCHMARKS)
    return BENCHMARKS[name]


def load_dataset(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Load a registered dataset.

    With `spec.development`, no test row is in it, whatever its loader does.
    """
    return _load(spec, workspace, benchmark(spec.name).version())


@lru_cache(maxsize=2)
def _load(spec: DataSpec, workspace: Workspace, version: object) -> Dataset:
    source = benchmark(spec.name)
    if spec.development == "skewed" or (spec.development and not source.develops):
        dataset = source.load(replace(spec, development=False), workspace).for_development()
    else:
        dataset = source.load(spec, workspace)
    if source.size:
        dataset = replace(dataset, images=at_size(dataset.images, spec.size, workspace.cache))
    if spec.known_share == 1:
        return dataset
    order = np.random.default_rng(spec.seed).permutation(len(dataset.train))
    biases = dataset.train.biases.copy()
    biases[order[round(spec.known_share * len(order)) :]] = UNKNOWN
    return dataset.with_attributes(biases)


load_dataset.cache_clear = _load.cache_clear  # type: ignore[attr-defined]


NONE = "none"  # the block in which no attribute conflicts


def _by_group(split: Split, values: np.ndarray) -> "pd.core.groupby.SeriesGroupBy":
    return pd.Series(values).groupby([split.labels, *split.biases.T])


def block_accuracies(
    test: Split, correct: np.ndarray, attributes: tuple[str, ...]
) -> dict[str, float]:
    """The mean over a block's groups, by the attributes that conflict in it, such as "left+right".

    An attribute conflicts where its code is not the label's.
    """
    accuracies = _by_group(test, 100 * correct).mean()
    blocks = [
        "+".join(name for name, x in zip(attributes, values, strict=True) if x != label) or NONE
        for label, *values in accuracies.index
    ]
    return accuracies.groupby(np.array(blocks)).mean().to_dict()


def train_weighted(train: Split, test: Split, correct: np.ndarray) -> float:
    """The test groups' accuracies, each weighted by the group's size in training."""
    accuracies = _by_group(test, 100 * correct).mean()
    sizes = _by_group(train, train.labels).size().reindex(accuracies.index, fill_value=0)
    return float((accuracies * sizes).sum() / sizes.sum())
