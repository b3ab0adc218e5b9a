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


class Tokens(nn.Module):
    """From images to [n, 1 + patches, width], by a DINOv2 backbone. The class token is first."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.vit = backbone.vit

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.forward_features(images).float()  # type: ignore[union-attr, operator]


@dataclass(frozen=True)
class FrozenTokens(Frozen):
    """Its `vectors` are each image's tokens."""

    prefix: ClassVar[str] = "tokens"

    @property
    def _stored(self) -> np.dtype:
        """A byte a value is 56 KB an image. Scored images get two, which is as good as float32."""
        levels = np.int16 if self.is_exact else np.int8
        return np.dtype([("scale", np.float32), ("levels", levels, WIDTH)])

    def embedder(self, cache: Path, device: torch.device) -> Embedder:
        _, precision = self.described(cache, device)
        return Embedder(Tokens(self.build()), self.preprocessing, device, precision, self.is_exact)

    def packed(self, new: dict[str, np.ndarray], path: Path) -> dict[str, bytes]:
        """The images' own vectors come free, so they go into their cache."""
        with open_memo(path.with_name(path.name.replace(self.prefix, Frozen.prefix))) as memo:
            own = {key: np.r_[tokens[0], tokens[1:].mean(0)] for key, tokens in new.items()}
            memo.put((key, x.tobytes()) for key, x in own.items() if memo.get(key) is None)
        return {key: self._rounded(tokens) for key, tokens in new.items()}

    def unpacked(self, stored: bytes) -> np.ndarray:
        tokens = np.frombuffer(stored, self._stored)
        return tokens["levels"] * tokens["scale"][:, None]

    def _rounded(self, tokens: np.ndarray) -> bytes:
        stored = np.empty(len(tokens), self._stored)
        most = np.iinfo(stored["levels"].dtype).max
        stored["scale"] = np.abs(tokens).max(1).clip(min=1e-12) / most
        stored["levels"] = (tokens / stored["scale"][:, None]).round()
        return stored.tobytes()


def has_patches(dataset: Dataset, network: Network) -> bool:
    return network.name == DINOV2 and dataset.images.files is not None


def tokens_of(
    files: Files, network: Network, cache: Path, device: torch.device, is_scored: bool = False
) -> Iterator[Tensor]:
    """Chunks of them, read from disk, so that memory does not grow with the images."""
    frozen = FrozenTokens.of(network, files.size, is_scored)
    return map(torch.from_numpy, frozen.arrays(files, cache, device))
