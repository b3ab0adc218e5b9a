"""Would a general backbone do better than the model's own features? A trial on a few rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.images import cached_images
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.fit.plan import Plan
from gmbm_utils.tools.fit.trained import run_of
from gmbm_utils.tools.networks import image_size, named_network

_SAMPLED = 400  # training rows, shared among the groups, and half as many to score
_SIZE = 112


def general_answers(
    backbone: str | nn.Module, plan: Plan, data: Data, dataset: Dataset, seed: int
) -> tuple[np.ndarray, np.ndarray, str]:
    """Some places among the test rows, a head's answers there, and the backbone's name."""

    def some_of_each(split: Split, total: int) -> np.ndarray:
        groups = pd.Series(split.groups()).sample(frac=1, random_state=seed % 2**32)
        return np.sort(groups.groupby(groups).head(max(total // groups.nunique(), 10)).index)

    scored = some_of_each(dataset.test, _SAMPLED // 2)
    train, test = (
        dataset.train.take(some_of_each(dataset.train, _SAMPLED)),
        dataset.test.take(scored),
    )
    rows = np.r_[train.rows, test.rows]
    if not data.held:
        paths = [data.paths[row] for row in rows]
    elif data.held.can_draw_rows:
        paths = list(map(Path, data.held.files(data.places[rows], data.reading.normalised)))
    else:
        raise InputError("it needs a dataset with an index.")
    network = named_network(backbone)
    size = _SIZE if network.name == DINOV2 else image_size(network, None)
    small = Dataset(
        dataset.schema,
        cached_images(paths, size, Workspace.locate().cache, data.window),
        replace(train, rows=np.arange(len(train))),
        replace(test, rows=len(train) + np.arange(len(test))),
    )
    spec = replace(plan, network=network, size=size).specs(len(train), seed)[plan.method]
    return scored, run_of(spec, small)["predictions"], network.name
