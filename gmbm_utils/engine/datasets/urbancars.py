"""UrbanCars (Li et al., CVPR 2023): the kind of car, with its background and a second object."""

import itertools

import numpy as np

from gmbm_utils.engine.core.dataset import Dataset, Schema, Split
from gmbm_utils.engine.core.settings import DINOV2, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import NONE, block_accuracies, register_dataset
from gmbm_utils.errors import InputError, MissingDataError

STRENGTH = 0.95
KINDS = ("urban", "country")
ATTRIBUTES = ("background", "object")
_SPLITS = (
    f"bg-{STRENGTH}_co_occur_obj-{STRENGTH}/train",
    "bg-0.5_co_occur_obj-0.5/val",
    "bg-0.5_co_occur_obj-0.5/test",
)
_SHARES = {
    NONE: STRENGTH**2,
    "background": STRENGTH * (1 - STRENGTH),
    "object": STRENGTH * (1 - STRENGTH),
    "background+object": (1 - STRENGTH) ** 2,
}


def scores(train: Split, test: Split, correct: np.ndarray) -> dict[str, float]:
    """The accuracy at the training shares, and each conflicting block's gap to it (below 0)."""
    blocks = block_accuracies(test, correct, ATTRIBUTES)
    usual = sum(share * blocks.get(name, np.nan) for name, share in _SHARES.items())
    gaps = {f"gap:{name}": accuracy - usual for name, accuracy in blocks.items() if name != NONE}
    return {"train_weighted": usual, **gaps}


@register_dataset("urbancars", "UrbanCars", backbone=DINOV2, size=224, develops=True, scores=scores)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    roots = photos.search_roots(workspace.data, "urbancars")
    if not (train := photos.first_existing(roots, _SPLITS[:1])):
        raise MissingDataError(
            f"UrbanCars is not in {workspace.data / 'urbancars'}. The scripts of "
            "https://github.com/facebookresearch/Whac-A-Mole make it."
        )
    paths, codes = [], []
    for part, *kinds in itertools.product(range(len(_SPLITS)), *[range(len(KINDS))] * 3):
        group = "obj-{}_bg-{}_co_occur_obj-{}".format(*(KINDS[kind] for kind in kinds))
        folder = train.parents[1] / _SPLITS[part] / group
        if not folder.is_dir():
            raise InputError(f"{folder} is missing. Make UrbanCars again, with all its groups.")
        found = sorted(folder.glob("[!.]*.jpg"))
        paths += found
        codes += [(part, *kinds)] * len(found)
    parts, annotations = np.hsplit(np.array(codes).reshape(-1, 4), [1])
    schema = Schema("car", KINDS, ATTRIBUTES, (KINDS, KINDS))
    return photos.official_dataset(spec, workspace, schema, paths, annotations, parts[:, 0])
