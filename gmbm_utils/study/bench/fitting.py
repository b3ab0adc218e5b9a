"""For `fit` and `repair`: what patches add to a pass, and how long a head takes to choose."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from gmbm_utils.engine.core.dataset import Dataset, Files, Images, Schema, Split
from gmbm_utils.engine.core.settings import DINOV2, GIVEN_EMBEDDINGS, Network
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.networks.embeddings import Frozen, preprocessing_at
from gmbm_utils.engine.networks.patches import FrozenTokens, Kinds
from gmbm_utils.engine.training.cache import train
from gmbm_utils.study.bench.embedding import photographs
from gmbm_utils.tools.fit.plan import Plan
from gmbm_utils.tools.repair.command import repair

_ROWS, _WIDTH = 5880, 768  # UTKFace's training rows, on DINOv2


def patches_over_plain(paths: Sequence[Path], size: int = 168) -> float:
    """The time of a pass that also stores the patches and pools them, over a plain one's."""
    network, device, kinds = Network(DINOV2), devices.pick_device(), Kinds()
    module, steps = backbones.load(network, size, pretrained=False), preprocessing_at(network, size)
    seconds = []
    for kind in (Frozen, FrozenTokens):
        frozen = kind(DINOV2, "", steps, lambda: module, False)
        with tempfile.TemporaryDirectory() as scratch:
            frozen.name_and_precision(Path(scratch), device)  # the probe is not timed
            started = time.perf_counter()
            for chunk in frozen.arrays(Files(paths, size), Path(scratch), device):
                if kind is FrozenTokens:
                    kinds(torch.from_numpy(chunk)), kinds.amounts(torch.from_numpy(chunk))
            seconds.append(time.perf_counter() - started)
    return seconds[1] / seconds[0]


def skewed_vectors(rows: int, width: int, classes: int) -> Dataset:
    """Make up embeddings to time.

    With two attributes that follow the class, and variances that fall as an embedding's do.
    """
    rng = np.random.default_rng(0)
    labels = rng.permutation(rows) % classes
    biases = np.where(rng.random((rows, 2)) < 0.95, labels[:, None], labels[:, None] + 1) % 2
    centres = 3 * rng.normal(size=(classes, width)) / width**0.5
    vectors = centres[labels] + rng.normal(size=(rows, width))
    vectors[:, :2] += 5 * biases
    vectors = (vectors / np.arange(1, width + 1) ** 0.5) @ rng.normal(size=(width, width))
    floats = vectors.astype(np.float32)
    every = Split(np.arange(rows), labels, biases)
    schema = Schema("y", tuple(map(str, range(classes))), ("a", "b"), (("0", "1"),) * 2)
    return Dataset(schema, Images("", lambda: floats, None, floats), every, every.sample(100))


def auto_seconds(dataset: Dataset) -> float:
    """Time `auto` on one core, from embeddings to the chosen model."""
    network = Network(GIVEN_EMBEDDINGS, width=dataset.images.array.shape[1])
    spec = Plan("auto", network).specs(len(dataset.train), 0)["auto"]
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        train(spec, dataset, Workspace(*[Path(scratch)] * 3))
        return time.perf_counter() - started


def fit_bench(scale: float = 1.0) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        ratio = patches_over_plain(photographs(Path(scratch), max(2, round(64 * scale))))
    dataset = skewed_vectors(max(200, round(_ROWS * min(scale, 1))), _WIDTH, 2)
    return {"patch_pass_over_plain_pass": ratio, "auto_seconds_one_core": auto_seconds(dataset)}


_REPAIR_ROWS, _REPAIR_WIDTH = 3000, 512  # a ResNet-18's features


def repair_bench(scale: float = 1.0) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), max(200, round(_REPAIR_ROWS * min(scale, 1)))
    labels = rng.integers(2, size=rows)
    marks = np.where(rng.random(rows) < 0.9, labels, 1 - labels)
    features = rng.normal(size=(rows, 1, _REPAIR_WIDTH)).astype(np.float32)
    features[:, 0, :2] += np.column_stack([3 * labels, 6 * marks])
    model = nn.Sequential(nn.Flatten(), head := nn.Linear(_REPAIR_WIDTH, 2))
    with torch.no_grad():  # it leans on the marks
        head.weight.zero_()[1, :2], head.bias[:] = 1, torch.tensor([0, -4.5])
    data = TensorDataset(torch.from_numpy(features), torch.from_numpy(labels))
    with (
        tempfile.TemporaryDirectory() as scratch,  # so that no run is cached
        mock.patch.dict(os.environ, GMBM_HOME=scratch),
        devices.isolate(torch.device("cpu"), threads=1),
    ):
        started = time.perf_counter()
        repair(model, data, marks, backbone=None)
        return {"repair_seconds_one_core": time.perf_counter() - started}
