"""`gmbm bench`, for `repair`: 3,000 rows of features that are already computed, on one core."""

import os
import tempfile
import time
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from gmbm_utils.models import devices
from gmbm_utils.tools.repair.command import repair

_ROWS, _WIDTH = 3000, 512  # a ResNet-18's features


def repair_bench(scale: float = 1.0) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), max(200, round(_ROWS * min(scale, 1)))
    labels = rng.integers(2, size=rows)
    marks = np.where(rng.random(rows) < 0.9, labels, 1 - labels)
    features = rng.normal(size=(rows, 1, _WIDTH)).astype(np.float32)
    features[:, 0, :2] += np.column_stack([3 * labels, 6 * marks])
    model = nn.Sequential(nn.Flatten(), head := nn.Linear(_WIDTH, 2))
    with torch.no_grad():  # it leans on the marks
        head.weight.zero_()[1, :2], head.bias[:] = 1, torch.tensor([0, -4.5])
    data = TensorDataset(torch.from_numpy(features), torch.from_numpy(labels))
    with (
        tempfile.TemporaryDirectory() as scratch,  # so that no run is cached
        mock.patch.dict(os.environ, GMBM_HOME=scratch),
        devices.isolated(torch.device("cpu"), threads=1),
    ):
        started = time.perf_counter()
        repair(model, data, marks, backbone=None)
        return {"repair_seconds_one_core": time.perf_counter() - started}
