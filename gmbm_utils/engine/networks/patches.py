"""DINOv2's patches: their cache, their kinds, such as hair or rock, and pooling by kind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import Dataset, Files
from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.core.stores import open_memo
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
    """A frozen backbone whose `vectors` are each image's tokens."""

    prefix: ClassVar[str] = "tokens"

    @property
    def _token_type(self) -> np.dtype:
        """The type in which a token is cached.

        A byte a value is 56 KB an image. Scored images get two, which is as good as float32.
        """
        levels = np.int16 if self.is_exact else np.int8
        return np.dtype([("scale", np.float32), ("levels", levels, WIDTH)])

    def embedder(self, cache: Path, device: torch.device) -> Embedder:
        _, precision = self.name_and_precision(cache, device)
        return Embedder(Tokens(self.build()), self.preprocessing, device, precision, self.is_exact)

    def packed(self, new: dict[str, np.ndarray], path: Path) -> dict[str, bytes]:
        """Encode new tokens for the cache.

        The images' own vectors come free, so they go into their cache.
        """
        with open_memo(path.with_name(path.name.replace(self.prefix, Frozen.prefix))) as memo:
            own = {key: np.r_[tokens[0], tokens[1:].mean(0)] for key, tokens in new.items()}
            memo.put((key, x.tobytes()) for key, x in own.items() if memo.get(key) is None)
        return {key: self._quantise(tokens) for key, tokens in new.items()}

    def unpacked(self, stored: bytes) -> np.ndarray:
        tokens = np.frombuffer(stored, self._token_type)
        return tokens["levels"] * tokens["scale"][:, None]

    def _quantise(self, tokens: np.ndarray) -> bytes:
        stored = np.empty(len(tokens), self._token_type)
        most = np.iinfo(stored["levels"].dtype).max
        stored["scale"] = np.abs(tokens).max(1).clip(min=1e-12) / most
        stored["levels"] = (tokens / stored["scale"][:, None]).round()
        return stored.tobytes()


def has_patches(dataset: Dataset, network: Network) -> bool:
    return network.name == DINOV2 and dataset.images.files is not None


def tokens_of(
    files: Files, network: Network, cache: Path, device: torch.device, is_scored: bool = False
) -> Iterator[Tensor]:
    """Yield the images' tokens in chunks from disk, so that memory does not grow with them."""
    frozen = FrozenTokens.of(network, files.size, is_scored)
    return map(torch.from_numpy, frozen.arrays(files, cache, device))


CLUSTERINGS, KINDS = 3, 24  # one clustering is a matter of luck, so several are averaged
IMAGES = 300  # that the kinds are learnt from
_FEWEST_PATCHES, _PATCHES = 2000, 8000  # of a clustering
_NEAREST = 4
_MOST_FIXED = 1 / 3  # faces cropped alike have 0.4 or more, and scenes and lesions 0.26 or less
_SHARPNESS = 20  # a soft choice of kind, so that rounding cannot move a patch at a stroke
_AGREEMENT = 3  # the power of a patch's weight, which favours those that every clustering keeps


class Kinds(nn.Module):
    """From an image's tokens to the mean of the patches that show the subject.

    A kind is the subject's if its patches lie nearer the middle, on average, than others do. Where
    each place has kinds of its own, the subject fills the picture, and every kind is the subject's.
    """

    def __init__(self, keeps_whole: bool = False) -> None:
        """With `keeps_whole`, the whole image's vector comes first."""
        super().__init__()
        self.keeps_whole = keeps_whole
        self.mean = nn.Buffer(torch.zeros(WIDTH))
        self.centres = nn.Buffer(torch.zeros(CLUSTERINGS * KINDS, WIDTH))
        self.is_inner = nn.Buffer(torch.ones(CLUSTERINGS * KINDS))

    @classmethod
    def found_in(cls, patches: Tensor, seed: int) -> "Kinds | None":
        """Cluster patches into kinds, or give None if they are too few."""
        from sklearn.cluster import KMeans

        if patches[..., 0].numel() < _FEWEST_PATCHES or patches.shape[1] < 4 * _NEAREST:
            return None
        kinds, rng = cls(), np.random.default_rng(seed)
        kinds.mean.copy_(patches.mean((0, 1)))
        every = patches.flatten(0, 1)
        for centres in kinds.centres.split(KINDS):
            points = F.normalize(every[rng.permutation(len(every))[:_PATCHES]] - kinds.mean)
            clusters = KMeans(KINDS, max_iter=20, random_state=rng.integers(2**32))
            found = clusters.fit(points.numpy()).cluster_centers_
            centres.copy_(F.normalize(torch.from_numpy(found)))
        places, radii = kinds.places(patches), _radii(patches.shape[1])
        if _fixedness(places) <= _MOST_FIXED:
            kinds.is_inner.copy_(radii @ places <= radii.mean() * places.sum(0))
        return kinds

    def cosines(self, patches: Tensor) -> Tensor:
        """Compute each patch's cosine with each kind: [n, places, kinds]."""
        return F.normalize(patches - self.mean, dim=2) @ self.centres.to(patches.dtype).T

    def places(self, patches: Tensor) -> Tensor:
        """[places, kinds]: how often each place shows each kind."""
        nearest = self.cosines(patches).unflatten(2, (CLUSTERINGS, KINDS)).argmax(3)
        return F.one_hot(nearest, KINDS).flatten(2).sum(0) / len(patches)

    def amounts(self, patches: Tensor) -> Tensor:
        """[n, kinds]: how well each image's nearest patches fit each kind."""
        return self.cosines(patches).topk(_NEAREST, dim=1).values.mean(1)

    def weights(self, patches: Tensor) -> Tensor:
        """[n, places]: from 0 for surroundings to 1 for the subject."""
        logits = _SHARPNESS * self.cosines(patches).unflatten(2, (CLUSTERINGS, KINDS))
        return logits.softmax(3).flatten(2) @ self.is_inner.to(patches.dtype) / CLUSTERINGS

    def subject(self, patches: Tensor) -> Tensor:
        weights = self.weights(patches)[..., None] ** _AGREEMENT + 1e-4
        return (weights * patches).sum(1) / weights.sum(1)

    def forward(self, tokens: Tensor) -> Tensor:
        whole = [tokens[:, 0], tokens[:, 1:].mean(1)] if self.keeps_whole else []
        return torch.cat([*whole, self.subject(tokens[:, 1:])], dim=1)


def _fixedness(places: Tensor) -> float:
    """From 0 to 1: how far a patch's place settles its kind."""
    by_place, overall = (torch.special.entr(x).sum(-1).mean() for x in (places, places.mean(0)))
    return float(1 - by_place / overall.clamp(min=1e-9))


def _radii(places: int) -> Tensor:
    side = math.isqrt(places)
    along = (2 * torch.arange(side) + 1) / side - 1
    return torch.hypot(along[:, None], along).flatten()
