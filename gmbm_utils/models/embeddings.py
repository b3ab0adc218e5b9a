"""Embedding images fast, and each only once."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gmbm_utils.core.console import Progress
from gmbm_utils.core.dataset import Files, Images
from gmbm_utils.core.disk_array import DiskArray, cached_array
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest, lock
from gmbm_utils.core.images import (
    Window,
    attempt_in_chunks,
    content_digests,
    read_image,
    unchanged,
    unreadable,
)
from gmbm_utils.core.memo import open_memo
from gmbm_utils.core.settings import Network
from gmbm_utils.models import backbones, devices
from gmbm_utils.models.backbones import Preprocessing

_OUTSIDE_RUN_KEYS = True  # see training/keys.py
_log = logging.getLogger(__name__)
_VERSION = 1  # raise it when an embedding is computed otherwise, to drop the cached ones
_CHUNK = 256
# A CPU is fastest while a batch's activations fit its cache, and a GPU when it is kept full.
_CPU_BATCH_PIXELS = 16 * 168**2
_GPU_BYTES_PER_PIXEL = 1000


class Embedder:
    """A frozen backbone made ready for one device: from RGB bytes to float32 vectors."""

    def __init__(
        self, module: nn.Module, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        self.preprocessing = preprocessing
        self.device = device
        self._mean = torch.tensor(preprocessing.mean, device=device) * 255
        self._std = torch.tensor(preprocessing.std, device=device) * 255
        pixels = _CPU_BATCH_PIXELS
        if device.type == "cuda":
            pixels = min(devices.free_memory(device) // (2 * _GPU_BYTES_PER_PIXEL), 512 * 224**2)
        self.batch_size = max(1, pixels // preprocessing.size**2)
        self._module, self.dtype = self._fastest_faithful(module.eval())

    @torch.no_grad()
    def _fastest_faithful(self, module: nn.Module) -> tuple[nn.Module, torch.dtype]:
        """Keep each speed-up only if it leaves the output as it was: any module may come here."""
        size = self.preprocessing.size
        noise = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
        probe = self._normalised(torch.from_numpy(noise))
        module = devices.to_device(copy.deepcopy(module), self.device)
        expected = module(probe)

        def agrees(other: nn.Module, dtype: torch.dtype, tolerance: float) -> bool:
            try:
                error = (other(probe.to(dtype)).float() - expected).norm()
            except RuntimeError:
                return False
            return bool(error <= tolerance * expected.norm())

        folded = devices.to_device(fold_batch_norms(module), self.device)
        if agrees(folded, torch.float32, 1e-3):
            module = folded
        if devices.has_bfloat16(self.device):
            halved = copy.deepcopy(module).bfloat16()
            if agrees(halved, torch.bfloat16, 0.15):
                return halved, torch.bfloat16
        return module, torch.float32

    def _normalised(self, pixels: Tensor) -> Tensor:
        return ((pixels.to(self.device) - self._mean) / self._std).permute(0, 3, 1, 2)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        batches = (self._normalised(part).to(self.dtype) for part in pixels.split(self.batch_size))
        return torch.cat([self._module(batch).float() for batch in batches])

    def read(self, path: Path | BinaryIO, window: Window = None) -> np.ndarray:
        return read_image(path, self.preprocessing.size, window, self.preprocessing.resample, True)

    def stream(
        self, paths: Sequence[Path], window: Window = None, digests: Sequence[str] = ()
    ) -> Iterator[list[np.ndarray | str]]:
        """Chunks of each file's vector or fault. Decoding runs beside the network."""
        progress = Progress("Embedding images", len(paths))
        chunk = max(self.batch_size, _CHUNK // 2 // self.batch_size * self.batch_size)
        contents = dict(zip(paths, digests, strict=False))

        def read(path: Path) -> np.ndarray:
            return self.read(unchanged(path, contents.get(path)), window)

        for decoded in attempt_in_chunks(read, paths, chunk):
            whole = [item for item in decoded if not isinstance(item, str)]
            vectors = iter(self(torch.from_numpy(np.stack(whole))).cpu().numpy() if whole else ())
            yield [item if isinstance(item, str) else next(vectors) for item in decoded]
            progress.advance(len(decoded))


def fold_batch_norms(module: nn.Module) -> nn.Module:
    """A copy in which each batch norm that is declared after a convolution is merged into it."""
    module = copy.deepcopy(module)
    for parent in list(module.modules()):
        for (name, first), (following, second) in pairwise(list(parent.named_children())):
            if (
                isinstance(first, nn.Conv2d)
                and isinstance(second, nn.BatchNorm2d)
                and second.running_mean is not None
                and first.out_channels == second.num_features
            ):
                setattr(parent, name, fuse_conv_bn_eval(first, second))
                # timm's batch norms may hold their activation.
                setattr(parent, following, getattr(second, "act", nn.Identity()))
    return module


def preprocessing_at(network: Network, size: int) -> Preprocessing:
    return replace(backbones.describe(network.name).preprocessing, size=size)


def _embedder(network: Network, size: int, device: torch.device) -> Embedder:
    return Embedder(backbones.load(network, size), preprocessing_at(network, size), device)


def _cache_name(network: Network, size: int, window: Window = None) -> str:
    preprocessing = asdict(preprocessing_at(network, size))
    return digest(_VERSION, network.name, backbones.identity(network), preprocessing, window)


def embed_files(
    files: Files, network: Network, cache: Path, device: torch.device
) -> Iterator[np.ndarray]:
    """The files' vectors in order, a chunk at a time. Only those not yet cached are computed."""
    digests = files.digests or content_digests(files.paths, cache)
    path = cache / f"embeddings-{_cache_name(network, files.size, files.window)}.sqlite"
    with lock(path), open_memo(path) as memo:
        # One file for each content. Files that cannot be opened have none, and all are tried.
        distinct = {
            key or file: (file, key) for key, file in zip(digests, files.paths, strict=True)
        }
        lacking = {file: key for file, key in distinct.values() if memo.get(key) is None}
        if lacking:
            _log.info(
                "Embedding %s images with %s on %s.",
                f"{len(lacking):,}",
                network.name,
                devices.name(device),
            )
            keys, faults = iter(lacking.values()), []
            # Other workers only wait for this cache, so it may take every core.
            with devices.isolated(device, threads=0):
                embedder = _embedder(network, files.size, device)
                for chunk in embedder.stream(list(lacking), files.window, list(lacking.values())):
                    found = [(next(keys), item) for item in chunk]
                    faults += [item for _, item in found if isinstance(item, str)]
                    memo.put(
                        (key, _checked(x, network)) for key, x in found if not isinstance(x, str)
                    )
            if faults:
                raise unreadable(faults, len(files.paths))
        for start in range(0, len(digests), _CHUNK):
            stored = [memo.get(key) or b"" for key in digests[start : start + _CHUNK]]
            yield np.stack([np.frombuffer(vector, np.float32) for vector in stored])


def _checked(vector: np.ndarray, network: Network) -> bytes:
    if not np.isfinite(vector).all():
        raise InputError(f"{network.name} gave values that are not finite. Check its weights.")
    return vector.tobytes()


def embeddings_of(
    images: Images, network: Network, cache: Path, device: torch.device
) -> np.ndarray | DiskArray:
    """A dataset's vectors [N, width], on disk."""
    if images.embeddings is not None:
        return images.embeddings
    size = images.files.size if images.files else images.array.shape[1]

    def chunks() -> Iterator[np.ndarray]:
        if images.files:
            yield from embed_files(images.files, network, cache, device)
            return
        embedder = _embedder(network, size, device)
        for start in range(0, len(images.array), _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, len(images.array)))
            yield embedder(torch.from_numpy(images.array[rows])).cpu().numpy()

    name = digest(images.fingerprint, _cache_name(network, size))
    return cached_array(cache / f"vectors-{name}.bin", chunks)
