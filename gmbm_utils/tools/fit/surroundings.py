"""Pictures of what a model took for surroundings."""

import math

import numpy as np
import torch

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.kinds import Kinds
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.tools.output import web

_PICTURES = 16


def pictures(run: Run, dataset: Dataset) -> tuple[dict[str, str], ...]:
    """Training images drawn at random. None, if the model reads the whole picture."""
    kinds = next((x for x in run.classifier().backbone if isinstance(x, Kinds)), None)
    if kinds is None or (files := dataset.images.files) is None:
        return ()
    shown = dataset.train.sample(_PICTURES)
    shown = shown.take(np.argsort(shown.labels, kind="stable"))
    feed = Feed(dataset, run.spec.network, Workspace.locate().cache, devices.pick_device())
    weights = kinds.weights(torch.cat(list(feed.patches(shown)))).numpy()
    side = math.isqrt(weights.shape[1])
    return tuple(
        {
            "name": files.paths[row].name,
            "label": dataset.schema.classes[label],
            "source": web.overlaid(files.paths[row], files.window, heat.reshape(side, side)),
        }
        for row, label, heat in zip(shown.rows, shown.labels, (1 - weights).clip(0, 1), strict=True)
    )
