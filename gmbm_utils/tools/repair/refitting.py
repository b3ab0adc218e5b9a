"""A new last layer from the features that the old one read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.tools.fit.calibration import calibrated
from gmbm_utils.tools.fit.plan import Plan
from gmbm_utils.tools.fit.trained import held_out, run_of
from gmbm_utils.tools.fit.words import price_paid
from gmbm_utils.tools.user_model.last_layer import LastLayer


@dataclass(frozen=True)
class Refit:
    head: Head  # its rows are the dataset's classes
    notes: list[str]


def refit(plan: Plan, dataset: Dataset, layer: LastLayer, seed: int) -> Refit:
    """Chosen, fitted and calibrated without the test rows."""
    spec = plan.specs(len(dataset.train), seed)[plan.method]
    run = run_of(spec, dataset)
    head = run.classifier().requires_grad_(False).head
    features = torch.from_numpy(dataset.images.array[dataset.train.rows])
    fitted = for_equal_shares(Head(head.weight, head.bias), *held_out(run, spec, dataset))
    notes = [*price_paid(run.record["findings"]), *run.record["findings"]["notes"]]
    return Refit(Head(*layer.as_it_can_hold(fitted.weight, fitted.bias, features)), notes)


def for_equal_shares(head: Head, logits: np.ndarray, labels: np.ndarray) -> Head:
    """Calibrated, by the `logits` that it gives on rows which it was not fitted on."""
    found = calibrated(logits, labels, np.full(logits.shape[1], 1 / logits.shape[1]))
    offsets: Tensor = head.bias.new_tensor(found.offsets)
    return Head(found.scale * head.weight, found.scale * head.bias + offsets)
