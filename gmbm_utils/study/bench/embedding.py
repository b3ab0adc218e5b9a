"""`gmbm bench`, for photographs: our embedding path beside a float32 model and a DataLoader."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.engine.networks import backbones, devices, precision
from gmbm_utils.engine.networks.backbones import Preprocessing
from gmbm_utils.engine.networks.embeddings import Embedder, preprocessing_at
from gmbm_utils.study.bench.timing import Step, in_turns

_BACKBONES = {"resnet18": ("timm/resnet18.a1_in1k", 128, 128), "dinov2": (DINOV2, 168, 48)}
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


def photographs(folder: Path, count: int = 16) -> list[Path]:
    """Smooth shapes with grain, which compress about as a photograph does."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        shapes = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize(_PHOTO)
        grain = rng.normal(0, 4, (*_PHOTO[::-1], 1))
        Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)).save(
            path, quality=85
        )
    return paths


def _compare(
    module: nn.Module, steps: Preprocessing, paths: list[Path], rounds: int, is_exact: bool
) -> dict[str, Any]:
    device = devices.pick_device()
    embedder = Embedder(module, steps, device, is_exact=is_exact)
    module.to(device)
    vectors: dict[str, Tensor] = {}

    def ours() -> None:
        vectors["ours"] = torch.from_numpy(
            np.concatenate(list(map(np.stack, embedder.stream(paths))))
        )

    def usual(workers: int) -> Step:
        # Its workers outlive a round, so that starting them is not charged to it.
        loader = DataLoader(
            _PerImage(paths, steps), 16, num_workers=workers, persistent_workers=workers > 0
        )
        return lambda: vectors.update(usual=torch.cat([module(x.to(device)).cpu() for x in loader]))

    rivals = {str(workers): usual(workers) for workers in sorted({0, 1, min(cores(), 8)})}
    with devices.isolate(device, threads=0), torch.no_grad():
        seconds = in_turns({"ours": ours, **rivals}, device, rounds, 1)
    best = min(rivals, key=seconds.__getitem__)
    return {
        "precision": embedder.precision,
        "images_per_second": len(paths) / seconds["ours"],
        "speedup_over_dataloader": seconds[best] / seconds["ours"],
        "dataloader_best_workers": int(best),
        "least_cosine_with_float32": float(
            F.cosine_similarity(vectors["ours"], vectors["usual"]).min()
        ),
        "least_centred_cosine_with_float32": float(
            precision.centred_cosines(vectors["ours"], vectors["usual"]).min()
        ),
    }


def embedding_bench(scale: float = 1.0, is_exact: bool = False) -> dict[str, Any]:
    """Time the embedding of photographs.

    Speed does not depend on the weights, so they are random and nothing is downloaded.
    """
    results: dict[str, Any] = {
        "has_bfloat16": devices.has_bfloat16(devices.pick_device()),
        "has_int8": precision.has_int8(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        files = photographs(Path(scratch))
        for name, (backbone, size, images) in _BACKBONES.items():
            network = Network(backbone)
            paths = [files[i % len(files)] for i in range(max(2, round(images * scale)))]
            module = backbones.load(network, size, pretrained=False)
            found = _compare(
                module, preprocessing_at(network, size), paths, max(1, round(3 * scale)), is_exact
            )
            results |= {f"embedding_{name}_{key}": value for key, value in found.items()}
    return results
