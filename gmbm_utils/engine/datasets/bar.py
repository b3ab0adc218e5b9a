"""BAR, Biased Action Recognition: six actions, each trained in one kind of place."""

import numpy as np

from gmbm_utils.engine.core.dataset import Dataset, Schema
from gmbm_utils.engine.core.settings import DINOV2, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import Published, register_dataset
from gmbm_utils.errors import MissingDataError

PUBLISHED = Published(
    "Nam et al., NeurIPS 2020, and Kappiyath et al., ICLR 2025",
    "a ResNet-18, with no bias labels",
    {
        "LfF, official split": 63.0,
        "ERM, IRMCon's split": 68.0,
        "LfF, IRMCon's split": 68.3,
        "DebiAN, IRMCon's split": 69.9,
        "Sebra, IRMCon's split": 75.4,
    },
    "Ours is the official split, so the figures on IRMCon's do not compare with ours.",
)


@register_dataset("bar", "BAR", backbone=DINOV2, size=168, metric="accuracy", published=PUBLISHED)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """The official split. The places are not labelled, and every test image has an unusual one."""
    for root in photos.search_roots(workspace.data, "bar"):
        train, test = (sorted((root / part).glob("[!.]*_*.jpg")) for part in ("train", "test"))
        if train and test:
            break
    else:
        raise MissingDataError(
            f"BAR is not in {workspace.data / 'bar'}. Put the train/ and test/ folders of "
            "https://github.com/alinlab/BAR there."
        )
    paths = train + test
    actions, labels = np.unique(
        [path.stem.rpartition("_")[0] for path in paths], return_inverse=True
    )
    schema = Schema("action", tuple(actions.tolist()), (), ())
    is_train = np.arange(len(paths)) < len(train)
    return photos.photo_dataset(spec, workspace, schema, paths, labels[:, None], is_train, [])
