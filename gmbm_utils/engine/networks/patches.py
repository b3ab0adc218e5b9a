"""DINOv2's vector for each patch of an image, cached in the same pass as the image's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import Dataset, Files
from gmbm_utils.engine.core.memo import open_memo
from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.networks.embeddings import Embedder, Frozen

WIDTH = 384
# A byte a value and a scale a patch: 56 KB an image at 168 pixels.
_STORED = np.dtype([("scale", np.float32), ("levels", np.int8, WIDTH)])


class Patches(nn.Module):
    """From images to [n, patches, width], by the layers of a DINOv2 backbone."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.vit = backbone.vit

    def tokens(self, images: Tensor) -> Tensor:
        return self.vit.forward_features(images).float()  # type: ignore[union-attr, operator]

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)[:, 1:]


class _WithClassToken(Patches):
    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)


@dataclass(frozen=True)
class FrozenPatches(Frozen):
    """Its `vectors` are each image's patches."""

    prefix: ClassVar[str] = "patches"

    def embedder(self, cache: Path, device: torch.device) -> Embedder:
        _, precision = self.described(cache, device)
        module = _WithClassToken(self.build())
        return Embedder(module, self.preprocessing, device, precision, self.is_exact)

    def packed(self, new: dict[str, np.ndarray], path: Path) -> dict[str, bytes]:
        """The images' own vectors come free, so they go into their cache."""
        with open_memo(path.with_name(path.name.replace(self.prefix, Frozen.prefix))) as memo:
            own = {key: np.r_[tokens[0], tokens[1:].mean(0)] for key, tokens in new.items()}
            memo.put((key, x.tobytes()) for key, x in own.items() if memo.get(key) is None)
        return {key: _rounded(tokens[1:]) for key, tokens in new.items()}

    def unpacked(self, stored: bytes) -> np.ndarray:
        patches = np.frombuffer(stored, _STORED)
        return patches["levels"] * patches["scale"][:, None]


def _rounded(patches: np.ndarray) -> bytes:
    stored = np.empty(len(patches), _STORED)
    stored["scale"] = np.abs(patches).max(1).clip(min=1e-12) / 127
    stored["levels"] = (patches / stored["scale"][:, None]).round()
    return stored.tobytes()


def has_patches(dataset: Dataset, network: Network) -> bool:
    return network.name == DINOV2 and dataset.images.files is not None


def patches_of(
    files: Files, network: Network, cache: Path, device: torch.device, is_scored: bool = False
) -> Iterator[Tensor]:
    """Chunks [n, patches, width], read from disk, so that memory does not grow with the images."""
    frozen = FrozenPatches.of(network, files.size, is_scored)
    return map(torch.from_numpy, frozen.arrays(files, cache, device))
