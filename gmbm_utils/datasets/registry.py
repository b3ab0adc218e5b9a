"""The datasets by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gmbm_utils.core.dataset import UNKNOWN, Dataset
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import DataSpec, Network, check_choice
from gmbm_utils.core.workspace import Workspace

Loader = Callable[[DataSpec, Workspace], Dataset]


@dataclass(frozen=True)
class Benchmark:
    title: str
    load: Loader
    backbone: str
    size: int | None  # in pixels; None leaves it to the profile
    has_q: bool  # whether the strength of its shortcuts is a setting
    seeded: bool  # whether each seed draws its own data


BENCHMARKS: dict[str, Benchmark] = {}


def register_dataset(
    name: str,
    title: str | None = None,
    *,
    backbone: str = "small",
    size: int | None = None,
    has_q: bool = False,
    seeded: bool = False,
) -> Callable[[Loader], Loader]:
    """Make a function of (spec, workspace) that returns a `Dataset` known by `name`."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w+-]+", name):
        raise InputError(f"A dataset's name is made of letters, digits and dashes, not {name!r}.")
    Network(backbone)  # refuses a mistyped one

    def register(load: Loader) -> Loader:
        if name in BENCHMARKS and _is_built_in(BENCHMARKS[name].load) and not _is_built_in(load):
            raise InputError(f"{name} is a built-in dataset. Choose another name.")
        BENCHMARKS[name] = Benchmark(title or name, load, backbone, size, has_q, seeded)
        load_dataset.cache_clear()
        return load

    return register


def _is_built_in(load: Loader) -> bool:
    return load.__module__.startswith(f"{__package__}.")


def benchmark(name: str) -> Benchmark:
    check_choice("dataset", name, BENCHMARKS)
    return BENCHMARKS[name]


@lru_cache(maxsize=2)
def load_dataset(spec: DataSpec, workspace: Workspace) -> Dataset:
    dataset = benchmark(spec.name).load(spec, workspace)
    if spec.known_share == 1:
        return dataset
    order = np.random.default_rng(spec.seed).permutation(len(dataset.train))
    biases = dataset.train.biases.copy()
    biases[order[round(spec.known_share * len(order)) :]] = UNKNOWN
    return dataset.with_attributes(biases)
