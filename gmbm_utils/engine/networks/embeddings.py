"""Embedding images fast, and each only once."""

import copy
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache as memoised
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gmbm_utils.engine.core.console import duration
from gmbm_utils.engine.core.dataset import Dataset, Files, Images
from gmbm_utils.engine.core.files import digest, lock
from gmbm_utils.engine.core.images import (
    Window,
    attempt_in_chunks,
    content_digests,
    read_image,
    read_unchanged,
    without_faults,
)
from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.core.stores import DiskArray, cached_array, open_memo
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.networks import precision as precisions
from gmbm_utils.engine.networks.backbones import Preprocessing
from gmbm_utils.errors import InputError

_log = logging.getLogger(__name__)
_VERSION = 1  # raise it when an embedding is computed otherwise, to drop the cached ones
_CHUNK = 256
# A CPU is fastest while a batch's activations fit its cache, and a GPU when it is kept full.
_CPU_BATCH_PIXELS = 16 * 168**2
_GPU_BYTES_PER_PIXEL = 1000


class Embedder:
    """A frozen backbone made ready for one device: from RGB bytes to float32 vectors."""

    def __init__(
        self,
        module: nn.Module,
        preprocessing: Preprocessing,
        device: torch.device,
        precision: str | None = None,
        is_exact: bool = False,
    ) -> None:
        """Prepare a frozen module for embedding.

        With no `precision`, a probe chooses it. An exact one computes what `module` does.
        """
        self.is_exact = is_exact
        self.preprocessing = preprocessing
        self.device = device
        self._mean = torch.tensor(preprocessing.mean, device=device) * 255
        self._std = torch.tensor(preprocessing.std, device=device) * 255
        pixels = _CPU_BATCH_PIXELS
        if device.type == "cuda":
            pixels = min(devices.free_memory(device) // (2 * _GPU_BYTES_PER_PIXEL), 512 * 224**2)
        self.batch_size = max(1, pixels // preprocessing.size**2)
        module = copy.deepcopy(module).eval().to(device)
        self._layout = torch.contiguous_format
        if is_exact:
            precision = precisions.FLOAT32
        elif faster := self._rearrange(module):
            module, self._layout = faster, torch.channels_last
        self.precision = precision or precisions.probe_precision(
            module, self._normalise(precisions.probe_pixels(preprocessing.size))
        )
        self.dtype = precisions.dtype_of(self.precision)
        self._module = precisions.convert(module, self.precision)

    @torch.no_grad()
    def _rearrange(self, module: nn.Module) -> nn.Module | None:
        """Make a faster copy, channels-last with folded batch norms, if its output is the same."""
        size = self.preprocessing.size
        noise = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
        probe = self._normalise(torch.from_numpy(noise))
        expected = module(probe)
        faster = devices.to_device(fold_batch_norms(module), self.device)
        try:
            found = faster(probe.contiguous(memory_format=torch.channels_last))
        except RuntimeError:  # any module may come here, and `view` fails on that layout
            return None
        return faster if (found - expected).norm() <= 1e-3 * expected.norm() else None

    def _normalise(self, pixels: Tensor) -> Tensor:
        images = ((pixels.to(self.device) - self._mean) / self._std).permute(0, 3, 1, 2)
        return images.contiguous(memory_format=self._layout)

    @torch.no_grad()
    def _batch(self, pixels: Tensor) -> Tensor:
        return self._module(self._normalise(pixels).to(self.dtype)).float()

    def __call__(self, pixels: Tensor) -> Tensor:
        if self.precision != precisions.INT8:
            with devices.true_float32():
                return torch.cat([self._batch(part) for part in pixels.split(self.batch_size)])
        # Many small steps divide badly among threads, so each core takes whole images.
        threads = torch.get_num_threads()
        size = max(1, min(self.batch_size // 4, len(pixels) // threads))
        with devices.isolate(self.device, threads=1), ThreadPoolExecutor(threads) as pool:
            return torch.cat(list(pool.map(self._batch, pixels.split(size))))

    def pace(self) -> float:
        """Images a second, from a few blank ones."""
        size = self.preprocessing.size
        blank = torch.zeros(self.batch_size, size, size, 3, dtype=torch.uint8)
        self(blank)
        started = time.perf_counter()
        self(blank).cpu()
        return len(blank) / (time.perf_counter() - started)

    def read(self, path: Path | BinaryIO, window: Window = None) -> np.ndarray:
        steps = self.preprocessing
        return read_image(path, steps.size, window, steps.resample, not self.is_exact)

    def stream(
        self, paths: Sequence[Path], window: Window = None, digests: Sequence[str] = ()
    ) -> Iterator[list[np.ndarray | str]]:
        """Chunks of each file's vector or fault. Decoding runs beside the network."""
        progress = Progress("Embedding images", len(paths))
        chunk = max(self.batch_size, _CHUNK // 2 // self.batch_size * self.batch_size)
        contents = dict(zip(paths, digests, strict=False))

        def read(path: Path) -> np.ndarray:
            return self.read(read_unchanged(path, contents.get(path)), window)

        for decoded in attempt_in_chunks(read, paths, chunk):
            whole = [item for item in decoded if not isinstance(item, str)]
            vectors = iter(self(torch.from_numpy(np.stack(whole))).cpu().numpy() if whole else ())
            yield [item if isinstance(item, str) else next(vectors) for item in decoded]
            progress.update(len(decoded))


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


@dataclass(frozen=True)
class Frozen:
    """A backbone that is built only if some image is not in the cache."""

    name: str
    identity: str  # it changes whenever the weights may have
    preprocessing: Preprocessing
    build: Callable[[], nn.Module]
    is_exact: bool
    prefix: ClassVar[str] = "embeddings"  # of its cache's name

    @classmethod
    def of(cls, network: Network, size: int, is_scored: bool = False) -> Self:
        build = memoised(partial(backbones.load, network, size))
        steps = preprocessing_at(network, size)
        is_exact = network.is_exact(is_scored)
        return cls(network.name, backbones.identity(network), steps, build, is_exact)

    def name_and_precision(self, cache: Path, device: torch.device) -> tuple[str, str]:
        """The name of its vectors in the cache, and their precision on this device.

        The name follows the weights themselves, so a backbone and its exported copy share it.
        """
        steps = asdict(self.preprocessing)
        machine = self.is_exact or (precisions.fastest(device), str(torch.__version__))
        key = digest(_VERSION, self.name, self.identity, steps, machine)
        path = cache / "backbones.sqlite"
        with lock(path), open_memo(path) as memo:
            if not (known := memo.get(key)):
                module = self.build()
                embedder = Embedder(module, self.preprocessing, device, is_exact=self.is_exact)
                precision = embedder.precision
                weights = (x.cpu().float().numpy() for x in module.state_dict().values())
                name = digest(_VERSION, self.name, steps, precision, *weights)
                known = f"{name} {precision}".encode()
                memo.put([(key, known)])
        name, precision = known.decode().split()
        return digest(name, self.is_exact), precision

    def embedder(self, cache: Path, device: torch.device) -> Embedder:
        _, precision = self.name_and_precision(cache, device)
        return Embedder(self.build(), self.preprocessing, device, precision, self.is_exact)

    def vectors(
        self, files: Files, cache: Path, device: torch.device
    ) -> Iterator[list[np.ndarray | str]]:
        """Chunks of each file's vector or fault, in order. Only the uncached are computed."""
        digests = files.digests or content_digests(files.paths, cache)
        path = (
            cache
            / f"{self.prefix}-{digest(self.name_and_precision(cache, device), files.window)}.sqlite"
        )
        faults: dict[str | Path, str] = {}
        with lock(path), open_memo(path) as memo:
            # One file for each content. Files that cannot be opened have none, and all are tried.
            keys = [key or file for key, file in zip(digests, files.paths, strict=True)]
            distinct = dict(zip(keys, zip(files.paths, digests, strict=True), strict=True))
            lacking = {file: key for file, key in distinct.values() if memo.get(key) is None}
            remaining = iter(lacking.items())
            for chunk in self._embed(lacking, files.window, cache, device) if lacking else ():
                new = {}
                for item, (file, key) in zip(chunk, remaining, strict=False):
                    if isinstance(item, str):
                        faults[key or file] = item
                    else:
                        new[key] = self._verify(item)
                memo.put(self.packed(new, path).items())
        with open_memo(path) as memo:
            for start in range(0, len(keys), _CHUNK):
                yield [
                    faults.get(key) or self.unpacked(memo.get(str(key)) or b"")
                    for key in keys[start : start + _CHUNK]
                ]

    def packed(self, new: dict[str, np.ndarray], path: Path) -> dict[str, bytes]:
        return {key: vector.tobytes() for key, vector in new.items()}

    def unpacked(self, stored: bytes) -> np.ndarray:
        return np.frombuffer(stored, np.float32)

    def _embed(
        self, digests: dict[Path, str], window: Window, cache: Path, device: torch.device
    ) -> Iterator[list[np.ndarray | str]]:
        # Other workers only wait for this cache, so it may take every core.
        with devices.isolate(device, threads=0):
            embedder = self.embedder(cache, device)
            wait = ""
            if len(digests) >= max(_CHUNK, 20 * embedder.batch_size):
                wait = f", which should take about {duration(len(digests) / embedder.pace())}"
            _log.info(
                "Embedding %s with %s in %s on %s%s.",
                *(plural(len(digests), "image"), self.name, embedder.precision),
                *(devices.name(device), wait),
            )
            yield from embedder.stream(list(digests), window, list(digests.values()))

    def _verify(self, vector: np.ndarray) -> np.ndarray:
        if not np.isfinite(vector).all():
            raise InputError(f"{self.name} gave values that are not finite. Check its weights.")
        return vector

    def arrays(self, files: Files, cache: Path, device: torch.device) -> Iterator[np.ndarray]:
        """Yield the files' vectors as arrays. If any file is bad, one error counts all."""
        return without_faults(self.vectors(files, cache, device), len(files.paths))


def frozen_for(images: Images, network: Network, is_scored: bool = False) -> Frozen:
    """Choose the frozen backbone for some images.

    Images that are no files are few and small, so all of them count as scored.
    """
    if images.files:
        return Frozen.of(network, images.files.size, is_scored)
    return Frozen.of(network, images.array.shape[1], is_scored=True)


def embeddings_of(
    dataset: Dataset, network: Network, cache: Path, device: torch.device
) -> np.ndarray | DiskArray:
    """A dataset's vectors [N, width], on disk."""
    images = dataset.images
    if images.embeddings is not None:
        return images.embeddings
    usual, exact = (frozen_for(images, network, is_scored) for is_scored in (False, True))
    scored = np.asarray(dataset.scored)

    def of_files(files: Files) -> Iterator[np.ndarray]:
        is_exact = np.isin(np.arange(len(files.paths)), scored) & (exact.is_exact != usual.is_exact)
        vectors = [
            chain.from_iterable(frozen.arrays(files.take(np.flatnonzero(rows)), cache, device))
            for frozen, rows in ((usual, ~is_exact), (exact, is_exact))
        ]
        return (next(vectors[kind])[None] for kind in is_exact.tolist())

    def of_arrays() -> Iterator[np.ndarray]:
        embedder = exact.embedder(cache, device)
        for start in range(0, len(images.array), _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, len(images.array)))
            yield embedder(torch.from_numpy(images.array[rows])).cpu().numpy()

    name = digest(
        images.fingerprint, usual.name_and_precision(cache, device), exact.is_exact, scored
    )
    path = cache / f"vectors-{name}.bin"
    return cached_array(path, partial(of_files, images.files) if images.files else of_arrays)
