"""Stage 2, Gradient-Suppression Fine-Tuning, with the supplement's other penalties."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.arrays import cached_array
from gmbm_utils.batches import Batch, Feed, Rows
from gmbm_utils.methods.abil import geometry
from gmbm_utils.methods.base import Context, Method

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


def feature_gradient(logits: Tensor, labels: Tensor, head_weight: Tensor) -> Tensor:
    """Each sample's gradient of its own cross-entropy by h: W^T (softmax - onehot).

    It is differentiable, and needs no second backward pass.
    """
    return (logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])) @ head_weight


def residual(vectors: Tensor, direction: Tensor) -> Tensor:
    """What is left of `vectors` once their part along `direction` is removed (Eq. 1)."""
    along = (vectors * direction).sum(-1, keepdim=True)
    return vectors - along / direction.square().sum(-1, keepdim=True).clamp(min=1e-8) * direction


def penalties(kind: str, features: Tensor, bias_features: Tensor, gradient: Tensor) -> Tensor:
    """The batch mean of each attribute's penalty: [k]."""
    h = features[:, None]
    if kind == "similarity":  # Eq. S7
        return (h * bias_features).sum(2).mean(0)
    if kind == "cosine":  # Eq. S7 as the release computes it
        return F.cosine_similarity(h, bias_features, dim=2).mean(0)
    # Eq. S8 is minus the residual of h against b; the square removes the sign.
    directions = residual(h, bias_features) if kind == "alternative" else residual(bias_features, h)
    return (gradient[:, None] * directions).sum(2).square().mean(0)


class GSFT(Method):
    """Fine-tune the parent's classifier on h alone, with its bias encoders frozen."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.inherit("classifier", self.classifier)
        self.encoders = self.inherited_encoders()
        weights = torch.full((len(self.encoders.each),), float(self.options["weight"]))
        if self.options["second_weight"] != "same":
            weights[1:2] = self.options["second_weight"]
        self.weights = nn.Buffer(weights, persistent=False)

        backbone = self.classifier.backbone
        self._cut: int | None = None
        self._activations: Rows | None = None
        self._shape: tuple[int, ...] = ()
        if self.options["scope"] == "all":
            return
        self.freeze(backbone)
        last_norm = [module for module in backbone.modules() if isinstance(module, _NORMS)][-1]
        last_norm.requires_grad_(self.options["scope"] == "last-norm")
        # The other networks' last batch norm reads maps too large to cache, so they run live.
        if context.spec.network.name == "small" or context.spec.network.has_frozen_trunk:
            self._cut = list(backbone).index(last_norm)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        if self._cut is None:
            return super().draw(feed, index)
        if self._activations is None:
            self._activations = self._cache_activations(feed)
        return feed.batch(index, "none", self._activations[index].float())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features, bias_features = self._features(batch.inputs)
        # Squared gradients underflow in half precision.
        with torch.autocast(features.device.type, enabled=False):
            features, bias_features = features.float(), bias_features.float()
            logits = self.classifier.head(features)
            gradient = feature_gradient(logits, batch.labels, self.classifier.head.weight)
            each = penalties(self.options["penalty"], features, bias_features, gradient)
            main = F.cross_entropy(logits, batch.labels)
            record = {"loss": main + self.weights @ each, "main_loss": main, "penalty": each.sum()}
            return record | geometry(features, bias_features)

    def _features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        assert self.encoders is not None
        if self._cut is None:
            return self.classifier.backbone(inputs), self.encoders(inputs)
        size = int(np.prod(self._shape))
        features = self.classifier.backbone[self._cut :](inputs[:, :size].view(-1, *self._shape))
        return features, inputs[:, size:].view(len(inputs), len(self.weights), -1)

    @torch.no_grad()
    def _cache_activations(self, feed: Feed) -> Rows:
        """What enters the last batch norm, then the bias features. Every child run shares it."""
        body, encoders = self.classifier.backbone[: self._cut], self.encoders
        assert encoders is not None
        train = self.context.dataset.train
        self._shape = tuple(body(next(feed.in_order(train))[:1]).shape[1:])

        def chunks() -> Iterator[np.ndarray]:
            for inputs in feed.in_order(train):
                both = torch.cat([body(inputs).flatten(1), encoders(inputs).flatten(1)], dim=1)
                yield both.half().cpu().numpy()

        path = feed.cache / f"activations-{self.context.parent_key}.bin"
        return Rows(cached_array(path, chunks), feed.device)
