"""From a dataset to batches on the device: the shared sampler, inputs and augmentation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils import devices, models
from gmbm_utils.arrays import DiskArray, cached_array
from gmbm_utils.config import Network
from gmbm_utils.data import Dataset, Split, cross_counts
from gmbm_utils.files import digest, file_digest

SAMPLER_CAP = 10.0
RESIDENT_BYTES = 256 << 20  # larger arrays are read from disk a batch at a time
_MAX_ROTATION, _MAX_ZOOM, _MAX_SHIFT = math.radians(17), 0.15, 2 / 28


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    biases: Tensor
    index: Tensor  # positions in the training split


def _value_likelihoods(train: Split, classes: int) -> np.ndarray:
    """P(b_j | y) of each image's attribute values under every label y, as [k, n, classes]."""
    tables = []
    for values in train.biases.T:
        counts = cross_counts(values, train.labels, (values.max() + 1, classes))
        # Half a count for a pair never seen keeps its logarithm finite.
        tables.append((np.maximum(counts, 0.5) / np.maximum(counts.sum(0), 1))[values])
    return np.stack(tables)


def sampler_weights(train: Split, classes: int) -> np.ndarray:
    """w(y, b) = max_j 1 / P(b_j | y), capped, for each image under every label: [n, classes]."""
    weights = 1 / _value_likelihoods(train, classes).min(0)
    smallest = weights[np.arange(len(train)), train.labels].min()
    return weights.clip(max=SAMPLER_CAP * smallest)


def log_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """log P(y | b) as the batches show it, up to a constant per image: [n, classes].

    The attributes are taken as independent within a class.
    """
    frequencies = np.bincount(train.labels, minlength=classes).clip(min=0.5) / len(train)
    prior = np.log(frequencies) + np.log(_value_likelihoods(train, classes)).sum(0)
    if sampler:
        prior += np.log(sampler_weights(train, classes))
    return torch.from_numpy(prior).float()


def warp(images: Tensor) -> Tensor:
    """Rotate, zoom and shift each square image at random. No colour is changed."""
    angle, zoom, across, down = torch.rand(4, len(images), device=images.device) * 2 - 1
    angle, zoom = angle * _MAX_ROTATION, 1 + zoom * _MAX_ZOOM
    cos, sin = angle.cos() * zoom, angle.sin() * zoom
    matrices = torch.stack([cos, -sin, across * 2 * _MAX_SHIFT, sin, cos, down * 2 * _MAX_SHIFT], 1)
    size = images.shape[-1]
    grid = matrices.view(-1, 3) @ _unit_grid(size, images.device)
    grid = grid.view(-1, 2, size, size).permute(0, 2, 3, 1)
    warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)


@lru_cache
def _unit_grid(size: int, device: torch.device) -> Tensor:
    centres = (torch.arange(size, device=device) * 2 + 1) / size - 1
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).view(3, -1)


class Rows:
    """An array's rows on the device: resident there if they fit, else streamed from disk."""

    def __init__(self, array: np.ndarray | DiskArray, device: torch.device) -> None:
        if isinstance(array, DiskArray) and array.nbytes <= RESIDENT_BYTES:
            array = array[np.arange(len(array))]
        self._source = array if isinstance(array, DiskArray) else torch.from_numpy(array).to(device)
        self._device = device

    def __getitem__(self, rows: Tensor) -> Tensor:
        if isinstance(self._source, DiskArray):
            return torch.from_numpy(self._source[rows.cpu().numpy()]).to(self._device)
        return self._source.index_select(0, rows.to(self._device))


class Feed:
    """A dataset as a network reads it: normalised pixels, or its frozen trunk's cached output."""

    def __init__(
        self, dataset: Dataset, network: Network, cache: Path, device: torch.device
    ) -> None:
        self.dataset, self.network, self.cache, self.device = dataset, network, cache, device
        self._rows: Rows | None = None
        self._train = [torch.from_numpy(a).to(device) for a in vars(dataset.train).values()]

    def inputs(self, rows: Tensor, augment: str = "none") -> Tensor:
        if self._rows is None:
            cached = self.network.has_frozen_trunk
            source = self._trunk_output() if cached else self.dataset.images.array
            self._rows = Rows(source, self.device)
        if self.network.has_frozen_trunk:
            # Only an image and its mirror are cached, so mirroring is the one augmentation.
            views = 0 if augment == "none" else torch.randint(2, rows.shape, device=rows.device)
            return self._rows[2 * rows + views].float()
        images = models.normalise(self._rows[rows], self.network)
        if augment == "mirror":
            mirrored = torch.rand(len(images), 1, 1, 1, device=self.device) < 0.5
            return torch.where(mirrored, images.flip(3), images)
        return warp(images) if augment == "warp" else images

    def batch(self, index: Tensor, augment: str, inputs: Tensor | None = None) -> Batch:
        rows, labels, biases = (column[index] for column in self._train)
        return Batch(
            self.inputs(rows, augment) if inputs is None else inputs, labels, biases, index
        )

    def in_order(self, split: Split) -> Iterator[Tensor]:
        for rows in torch.from_numpy(split.rows).split(128):
            yield self.inputs(rows)

    def _trunk_output(self) -> DiskArray:
        @torch.no_grad()
        def chunks() -> Iterator[np.ndarray]:
            trunk = to_device(models.frozen_trunk(self.network), self.device)
            pixels = self.dataset.images.array
            for start in range(0, len(pixels), 16):
                chunk = pixels[np.arange(start, min(start + 16, len(pixels)))]
                images = models.normalise(torch.from_numpy(chunk).to(self.device), self.network)
                both = torch.stack([trunk(images), trunk(images.flip(3))], dim=1)
                yield both.flatten(0, 1).half().cpu().numpy()

        name = digest(
            self.dataset.images.fingerprint,
            self.network.tuned_stages,
            file_digest(models.weights_file(self.network.weights)),
            models.TRUNK_VERSION,
        )
        # Other workers only wait for this cache, so it may take every core.
        with devices.isolated(self.device, threads=0):
            return cached_array(self.cache / f"trunk-{name}.bin", chunks)


def to_device(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Move a module, in the channels-last layout that convolutions run fastest in."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
