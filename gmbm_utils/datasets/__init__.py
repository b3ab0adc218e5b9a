"""The benchmarks by name. Each loader returns a `Dataset`."""

from functools import lru_cache

from gmbm_utils.config import DataSpec, Workspace, check_choice
from gmbm_utils.data import Dataset
from gmbm_utils.datasets import celeba, coco, digits

_LOADERS = {
    "fb-cmnist": digits.load,
    "tmp-mnist": digits.load,
    "celeba": celeba.load,
    "coco": coco.load,
}


@lru_cache(maxsize=2)
def load_dataset(spec: DataSpec, workspace: Workspace) -> Dataset:
    check_choice("dataset", spec.name, _LOADERS)
    return _LOADERS[spec.name](spec, workspace)
