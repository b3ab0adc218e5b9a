"""`gmbm bench`, for photographs: our embedding path beside a float32 model and a DataLoader."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from gmbm_utils.core.machine import cores
from gmbm_utils.core.settings import DINOV2, Network
from gmbm_utils.models import Preprocessing, backbones, devices
from gmbm_utils.models.embeddings import Embedder, preprocessing_at

_BACKBONES = {"resnet18": ("timm/resnet18.a1_in1k", 128, 384), "dinov2": (DINOV2, 168, 96)}
_PHOTO = (1024, 768)


class _PerImage(Dataset):
    def __init__(self, paths: list[Path], steps: Preprocessing) -> None:
        self.paths = paths
        resize = transforms.Resize((steps.size,) * 2, transforms.InterpolationMode(steps.resample))
        self.transform = transforms.Compose(
            [resize, transforms.ToTensor(), transforms.Normalize(steps.mean, steps.std)]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def _photographs(folder: Path) -> list[Path]:
    """Smooth shapes with grain, which compress about as a photograph does."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(16)]
    for path in paths:
        shapes = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize(_PHOTO)
        grain = rng.normal(0, 4, (*_PHOTO[::-1], 1))
        Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)).save(
            path, quality=85
        )
    return paths


def _timed(device: torch.device, threads: int, embed: Callable[[], Tensor]) -> tuple[float, Tensor]:
    with devices.isolated(device, threads), torch.no_grad():
        started = time.perf_counter()
        vectors = embed()
        return time.perf_counter() - started, vectors


def _compare(module: nn.Module, steps: Preprocessing, paths: list[Path]) -> dict[str, float]:
    device = devices.pick_device()
    embedder = Embedder(module, steps, device)
    module.to(device)

    def ours() -> Tensor:
        return torch.from_numpy(np.stack([x for chunk in embedder.stream(paths) for x in chunk]))

    def usual(workers: int) -> tuple[float, Tensor]:
        loader = DataLoader(_PerImage(paths, steps), 32, num_workers=workers)
        return _timed(device, 0, lambda: torch.cat([module(x.to(device)).cpu() for x in loader]))

    _timed(device, 0, ours)  # a warm-up, which the usual path gets from its several trials
    trials = {workers: usual(workers) for workers in sorted({0, 1, min(cores(), 8)})}
    seconds, vectors = _timed(device, 0, ours)
    best = min(trials, key=lambda workers: trials[workers][0])
    return {
        "images_per_second": len(paths) / seconds,
        "speedup_over_dataloader": trials[best][0] / seconds,
        "dataloader_best_workers": best,
        "least_cosine_with_float32": float(F.cosine_similarity(vectors, trials[best][1]).min()),
    }


def embedding_bench(scale: float = 1.0) -> dict[str, float]:
    """Speed does not depend on the weights, so they are random and nothing is downloaded."""
    results: dict[str, float] = {"has_bfloat16": devices.has_bfloat16(devices.pick_device())}
    with tempfile.TemporaryDirectory() as scratch:
        files = _photographs(Path(scratch))
        for name, (backbone, size, images) in _BACKBONES.items():
            network = Network(backbone)
            paths = [files[i % len(files)] for i in range(max(2, round(images * scale)))]
            module = backbones.load(network, size, pretrained=False)
            found = _compare(module, preprocessing_at(network, size), paths)
            results |= {f"embedding_{name}_{key}": value for key, value in found.items()}
    return results
