"""A new last layer from the model's own features, and a trial of a general backbone beside it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.images import cached_images
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.fit.calibration import calibrated
from gmbm_utils.tools.fit.fit_text import price_paid
from gmbm_utils.tools.fit.plan import Plan
from gmbm_utils.tools.fit.trained import held_out, run_of
from gmbm_utils.tools.networks import image_size, named_network
from gmbm_utils.tools.user_model.last_layer import LastLayer


@dataclass(frozen=True)
class Refit:
    head: Head  # its rows are the dataset's classes
    notes: list[str]


def refit(plan: Plan, dataset: Dataset, layer: LastLayer, seed: int) -> Refit:
    """Choose, fit and calibrate a new last layer, without the test rows."""
    spec = plan.specs(len(dataset.train), seed)[plan.method]
    run = run_of(spec, dataset)
    head = run.classifier().requires_grad_(False).head
    features = torch.from_numpy(dataset.images.array[dataset.train.rows])
    fitted = for_equal_shares(Head(head.weight, head.bias), *held_out(run, spec, dataset))
    notes = [*price_paid(run.record["findings"]), *run.record["findings"]["notes"]]
    return Refit(Head(*layer.as_it_can_hold(fitted.weight, fitted.bias, features)), notes)


def for_equal_shares(head: Head, logits: np.ndarray, labels: np.ndarray) -> Head:
    """Calibrate a head for equal classes, by its `logits` on rows that it was not fitted on."""
    found = calibrated(logits, labels, np.full(logits.shape[1], 1 / logits.shape[1]))
    offsets: Tensor = head.bias.new_tensor(found.offsets)
    return Head(found.scale * head.weight, found.scale * head.bias + offsets)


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
