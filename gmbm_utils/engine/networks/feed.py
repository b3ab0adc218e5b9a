"""From a dataset to batches on the device: inputs and their augmentation."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.digits import warp
from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.core.stores import DiskArray, cached_array
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.augmentations import as_released, crop, jitter
from gmbm_utils.engine.networks.classifier import frozen_trunk, normalise
from gmbm_utils.engine.networks.embeddings import embeddings_of
from gmbm_utils.engine.networks.patches import has_patches, tokens_of
from gmbm_utils.engine.networks.resnet import TRUNK_VERSION
from gmbm_utils.engine.networks.weights import weights_digest

RESIDENT_BYTES = 256 << 20  # on a CPU, larger arrays are read from disk a batch at a time
_RESIDENT_SHARE = 0.5  # of a GPU's free memory


@dataclass(frozen=True)
class Batch:
    """What a method's `forward` gets, on the training device.

    Parameters
    ----------
    inputs : Tensor
        Normalised images (n, 3, size, size), which on digits run from -1 to 1. Above a frozen
        backbone, that backbone's output.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    biases : Tensor of shape (n, k)
        The attributes' values, numbered from 0.
    index : Tensor of shape (n,)
        The images' positions in the training split.

    Examples
    --------
    >>> import torch
    >>> labels = torch.tensor([0, 1])
    >>> Batch(torch.zeros(2, 3, 28, 28), labels, labels[:, None], torch.arange(2)).biases.shape
    torch.Size([2, 1])
    """

    inputs: Tensor
    labels: Tensor
    biases: Tensor
    index: Tensor  # positions in the training split


def to_inputs(pixels: Tensor, network: Network, augment: str) -> Tensor:
    """Turn bytes [n, h, w, 3] into a network's inputs, varied at random."""
    if augment == "release":
        pixels = as_released(pixels.permute(0, 3, 1, 2).float()).permute(0, 2, 3, 1)
    images = normalise(pixels.contiguous(), network)
    if augment == "mirror":
        mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return torch.where(mirrored, images.flip(3), images)
    if augment == "crop":
        return crop(images)
    if augment == "warp-jitter":
        return jitter(warp(images))
    return warp(images) if augment == "warp" else images


class Rows:
    """An array's rows on the device: resident there if they fit, else streamed from disk."""

    def __init__(self, array: np.ndarray | DiskArray, device: torch.device) -> None:
        self._device = device
        self._source: Tensor | np.ndarray | DiskArray = array
        on_gpu = device.type == "cuda"
        room = _RESIDENT_SHARE * devices.free_memory(device) if on_gpu else RESIDENT_BYTES
        if type(array) is np.ndarray and not on_gpu:
            self._source = torch.from_numpy(array)
        elif array.nbytes <= room:
            # Copied in parts, so that the host never holds what only the GPU has room for.
            first = torch.from_numpy(array[np.arange(1)])
            self._source = first.new_empty(array.shape, device=device)
            for rows in torch.arange(len(array)).split(1024):
                self._source[rows] = torch.from_numpy(array[rows.numpy()]).to(device)

    def __getitem__(self, rows: Tensor) -> Tensor:
        if not isinstance(self._source, Tensor):
            return torch.from_numpy(self._source[rows.cpu().numpy()]).to(self._device)
        return self._source.index_select(0, rows.to(self._source.device)).to(self._device)


class Feed:
    """A dataset as a network reads it: normalised pixels, or its frozen trunk's cached output."""

    def __init__(
        self, dataset: Dataset, network: Network, cache: Path, device: torch.device
    ) -> None:
        self.dataset = dataset
        self.network = network
        self.cache = cache
        self.device = device
        self._rows: Rows | None = None
        self._train = [torch.from_numpy(a).to(device) for a in dataset.train.columns()]

    def inputs(self, rows: Tensor, augment: str = "none") -> Tensor:
        if self._rows is None:
            self._rows = Rows(self._source(), self.device)
        if self.network.embeds:
            return self._rows[rows].float()
        if self.network.has_frozen_trunk:
            # Only an image and its mirror are cached, so mirroring is the one augmentation.
            views = 0 if augment == "none" else torch.randint(2, rows.shape, device=rows.device)
            return self._rows[2 * rows + views].float()
        return to_inputs(self._rows[rows], self.network, augment)

    def batch(self, index: Tensor, augment: str, inputs: Tensor | None = None) -> Batch:
        rows, labels, biases = (column[index] for column in self._train)
        return Batch(
            self.inputs(rows, augment) if inputs is None else inputs, labels, biases, index
        )

    def rows_of(self, index: Tensor) -> Tensor:
        """The image numbers of some positions in the training split."""
        return self._train[0][index]

    def tokens(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Chunks of the images' tokens, on the CPU."""
        files = self.dataset.images.files
        assert files
        is_scored = bool(np.isin(rows, np.asarray(self.dataset.scored)).all())
        return tokens_of(files.take(rows), self.network, self.cache, self.device, is_scored)

    def patches(self, split: Split) -> Iterator[Tensor]:
        return (tokens[:, 1:] for tokens in self.tokens(split.rows))

    def embed_with_patches(self) -> None:
        """Embed the images with their patches now, so that later vectors cost no second pass."""
        if (files := self.dataset.images.files) and has_patches(self.dataset, self.network):
            scored = np.asarray(self.dataset.scored)
            for rows in (np.setdiff1d(np.arange(len(files.paths)), scored), scored):
                next(self.tokens(rows), None)

    def in_order(self, split: Split) -> Iterator[Tensor]:
        for rows in torch.from_numpy(split.rows).split(128):
            yield self.inputs(rows)

    def vectors(self, split: Split) -> Tensor:
        """A vector for each image, on the CPU: the frozen trunk's, or else a thumbnail's values."""
        chunks = self.in_order(split)
        if not self.network.reads_vectors:
            chunks = (F.adaptive_avg_pool2d(x, 7 if x.shape[1] == 3 else 1) for x in chunks)
        return torch.cat([chunk.flatten(1).cpu() for chunk in chunks])

    def encoded(self, encoders: nn.Module, augment: str = "none") -> Rows:
        """Frozen `encoders`' output for every image. All runs that have those encoders share it.

        They read one augmented view of each training image.
        """

        @torch.no_grad()
        def chunks() -> Iterator[np.ndarray]:
            every = torch.arange(len(self.dataset.images.array))
            is_trained_on = torch.isin(every, torch.from_numpy(self.dataset.train.rows))
            for rows in every.split(128):
                is_varied = is_trained_on[rows].view(-1, 1, 1, 1).to(self.device)
                inputs = self.inputs(rows, augment).where(is_varied, self.inputs(rows))
                with devices.mixed_precision(self.device, self.network.pretrained):
                    features = encoders(inputs)
                yield features.half().cpu().numpy()

        weights = (tensor.cpu().numpy() for tensor in encoders.state_dict().values())
        name = digest(self.dataset.images.fingerprint, augment, *weights)
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            return Rows(cached_array(self.cache / f"encoded-{name}.bin", chunks), self.device)

    def of(self, dataset: Dataset) -> "Feed":
        """A feed of other rows or attributes of the same images, which are not loaded again."""
        feed = Feed(dataset, self.network, self.cache, self.device)
        feed._rows = self._rows
        return feed

    def _source(self) -> np.ndarray | DiskArray:
        if self.network.embeds:
            return embeddings_of(self.dataset, self.network, self.cache, self.device)
        return self._trunk_output() if self.network.has_frozen_trunk else self.dataset.images.array

    def _trunk_output(self) -> DiskArray:
        @torch.no_grad()
        def chunks() -> Iterator[np.ndarray]:
            trunk = devices.to_device(frozen_trunk(self.network), self.device)
            pixels = self.dataset.images.array
            for start in range(0, len(pixels), 16):
                chunk = pixels[np.arange(start, min(start + 16, len(pixels)))]
                images = normalise(torch.from_numpy(chunk).to(self.device), self.network)
                both = torch.stack([trunk(images), trunk(images.flip(3))], dim=1)
                yield both.flatten(0, 1).half().cpu().numpy()

        name = digest(
            self.dataset.images.fingerprint,
            self.network.tuned_stages,
            weights_digest(self.network.weights),
            TRUNK_VERSION,
        )
        # Other workers only wait for this cache, so it may take every core.
        with devices.isolate(self.device, threads=0):
            return cached_array(self.cache / f"trunk-{name}.bin", chunks)
