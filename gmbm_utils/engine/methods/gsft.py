"""Stage 2 of GMBM, Gradient-Suppression Fine-Tuning, with the supplement's other penalties."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils import losses
from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.core.stores import cached_array
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.feed import Batch, Feed, Rows
from gmbm_utils.engine.networks.resnet import last_block

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@register_method("gsft", offered=False)
class GSFT(Method):
    """Fine-tune the parent's classifier on h alone, with its bias encoders frozen."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        # "pruning" has no penalty: the gradient by h loses its part along the residuals.
        penalty: Literal[losses.Penalty, losses.LastingPenalty, "pruning"] = "gradient"
        weight: float = losses.LAMBDA
        second_weight: float | Literal["same"] = "same"
        scope: Literal["head", "last-norm", "last-block", "third-stage-block", "all"] = "last-norm"
        # Of the batch norms outside the scope. The authors' code lets them move.
        statistics: Literal["fixed", "moving"] = "fixed"

    options: Options
    version = 1
    ranges = {"weight": Range(0.001, 100, log=True)}
    _cut: int | None = None  # the backbone's layers before this one are cached
    _activations: Rows | None = None
    _shape: tuple[int, ...] = ()

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return replace(setup.tuned(setup.abil()), method=cls.name, options=options)

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ("weight", "second_weight") if spec.options["penalty"] == "pruning" else ()

    @classmethod
    def cost(cls, spec: RunSpec) -> float:
        if spec.options["scope"] == "all":
            return cls.relative_cost
        return 0.25 if _is_cached(spec) else 0.5

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._start_gsft()

    def _start_gsft(self) -> None:
        self.inherit("classifier", self.classifier)
        self.encoders = self.inherited_encoders()
        weights = torch.full((len(self.encoders.each),), float(self.options.weight))
        if self.options.second_weight != "same":
            weights[1:2] = self.options.second_weight
        self.weights = nn.Buffer(weights, persistent=False)

        backbone = self.classifier.backbone
        if self.options.scope == "all":
            return
        backbone.requires_grad_(False)
        if self.options.statistics == "fixed":
            self.freeze(backbone)
        if self.options.scope.endswith("block"):
            last_block(backbone, self.options.scope).requires_grad_(True)
            return
        norms = [module for module in backbone.modules() if isinstance(module, _NORMS)]
        if not norms:
            return
        last_norm = norms[-1]
        last_norm.requires_grad_(self.options.scope == "last-norm")
        if _is_cached(self.context.spec):
            self._cut = list(backbone).index(last_norm)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        if self._cut is None:
            return super().draw(feed, index)
        if self._activations is None:
            self._activations = self._cache_activations(feed)
        return feed.batch(index, "none", self._activations[index].float())

    def penalty(self, features: Tensor, bias_features: Tensor, gradient: Tensor) -> Tensor:
        """One number for each attribute. `gradient` [n, d] is that of each image's loss by h."""
        kind = cast(losses.Penalty, self.options.penalty)
        return losses.penalties(kind, features, bias_features, gradient)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        h, b = (each.float() for each in self._features(batch))
        head, kind = self.classifier.head, self.options.penalty
        if kind == "pruning":
            record = self._pruning(h, b, batch.labels)
        elif kind in ("unit-error", "head"):
            each = losses.lasting_penalties(kind, h, head, batch.labels, b)
            record = losses.gsft(h, head, batch.labels, b, self.weights, lambda *_: each)
        else:
            record = losses.gsft(h, head, batch.labels, b, self.weights, self.penalty)
        return record | losses.geometry(h, b)

    def _pruning(
        self, features: Tensor, bias_features: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        residuals = losses.residual(bias_features, features[:, None]).detach()
        if features.requires_grad:
            features.register_hook(lambda gradient: losses.prune(gradient, residuals))
        main = F.cross_entropy(self.logits(features), labels)
        return {"loss": main, "main_loss": main}

    def _features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch.inputs
        if self._cut is None:
            return self.classifier.backbone(inputs), self.bias_features(batch)
        size = int(np.prod(self._shape))
        features = self.classifier.backbone[self._cut :](inputs[:, :size].view(-1, *self._shape))
        return features, inputs[:, size:].view(len(inputs), len(self.weights), -1)

    @torch.no_grad()
    def _cache_activations(self, feed: Feed) -> Rows:
        """What enters the last batch norm, then the bias features. Every child run shares it."""
        body = self.classifier.backbone[: self._cut]
        encoders = self.encoders
        assert encoders is not None
        train = self.context.dataset.train
        self._shape = tuple(body(next(feed.in_order(train))[:1]).shape[1:])

        def chunks() -> Iterator[np.ndarray]:
            for inputs in feed.in_order(train):
                both = torch.cat([body(inputs).flatten(1), encoders(inputs).flatten(1)], dim=1)
                yield both.half().cpu().numpy()

        if not self.context.parent_key:  # the parent is a trial that was never stored
            return Rows(np.concatenate(list(chunks())), feed.device)
        path = feed.cache / f"activations-{self.context.parent_key}.bin"
        return Rows(cached_array(path, chunks), feed.device)


def _is_cached(spec: RunSpec) -> bool:
    """Whether what enters the last batch norm never changes, and is small enough to store."""
    is_small = spec.network.name == "small" or spec.network.has_frozen_trunk
    return is_small and spec.options["statistics"] == "fixed"
