"""Stage 1 of GMBM, Adaptive Bias-Integrated Learning, and the methods that vary it."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from gmbm_utils import losses
from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Context, Method, stored_view
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.feed import Batch


@register_method("abil", "ABIL only")
class ABIL(Method):
    """The head reads h plus the weighted bias features, so h gains nothing by copying them."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        fusion: losses.Fusion = "softmax"
        encoders: Literal["joint", "frozen", "balanced"] = "joint"
        sharpness: float = 1.0  # multiplies the cosines inside the softmax
        beta: float = losses.BETA
        # An image gets its own bias feature, another's with the same value, or their mean.
        features: Literal["per-image", "shuffled", "per-value"] = "per-image"
        scale: float = 1.0  # of the bias features that are added; 0 leaves ERM beside encoders
        detach: bool = False  # keep L_main's gradient out of joint encoders
        swap_share: float = 0.0  # GMBM+'s swap, as a control

    options: Options
    version = 1
    ranges = {"beta": Range(0.02, 2, log=True)}
    relative_cost = 1.9

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ("beta", "detach") if spec.options["encoders"] != "joint" else ()

    @classmethod
    def cost(cls, spec: RunSpec) -> float:
        is_whole = spec.network.name != "small" and not spec.network.has_frozen_trunk
        if spec.options["encoders"] != "joint" and stored_view(spec):
            return 1.1  # their features are stored
        return 3.0 if is_whole and spec.options["encoders"] == "joint" else cls.relative_cost

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        options.setdefault("encoders", setup.encoder_training)
        if cls is ABIL:
            options = {**setup.abil_options, **options}
        parent = None if options["encoders"] == "joint" else setup.encoders(options["encoders"])
        return setup.base.using(cls.name, parent, **options)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._start_abil()

    def _start_abil(self) -> None:
        is_joint = self.options.encoders == "joint"
        self.encoders = self.new_encoders() if is_joint else self.inherited_encoders()
        self.bias_heads = self.new_bias_heads() if is_joint else None

    def attention(self, features: Tensor, bias_features: Tensor) -> Tensor:
        """The weights [n, k] of the bias features."""
        weights = losses.attention(features, bias_features, self.options.fusion)
        if self.options.sharpness == 1:
            return weights
        return (self.options.sharpness * weights.log()).softmax(dim=1)

    def fuse(self, features: Tensor, bias_features: Tensor, weights: Tensor) -> Tensor:
        """What the head reads in stage 1: [n, d]."""
        return losses.fuse(features, bias_features, weights)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = losses.swap_some(
            self.classifier.backbone, batch.inputs, self.options.swap_share
        ).float()
        bias_features = self.bias_features(batch).float()
        added = self._to_add(bias_features, batch.biases)
        weights = self.attention(features, added)
        record = losses.abil(
            self.fuse(features, added, weights),
            self.logits,
            batch.labels,
            bias_features,
            None if self.bias_heads is None else self.bias_heads.each,
            batch.biases,
            self.options.beta,
        )
        record |= {f"attention_{j}": mean for j, mean in enumerate(weights.detach().mean(0), 1)}
        return record | losses.geometry(features, bias_features)

    def _to_add(self, bias_features: Tensor, biases: Tensor) -> Tensor:
        if self.options.detach:
            bias_features = bias_features.detach()
        if self.options.features != "per-image":
            blur = _shuffle_within_values if self.options.features == "shuffled" else _value_means
            each = map(blur, bias_features.unbind(1), biases.unbind(1))
            bias_features = torch.stack(list(each), dim=1)
        return bias_features if self.options.scale == 1 else self.options.scale * bias_features


def _shuffle_within_values(features: Tensor, values: Tensor) -> Tensor:
    takers, givers = (values + torch.rand(2, len(values), device=values.device) / 2).argsort(1)
    return features[givers[takers.argsort()]]


def _value_means(features: Tensor, values: Tensor) -> Tensor:
    alike = losses.same(values).float()
    return alike @ features / alike.sum(1, keepdim=True)


@register_method("badd", "BAdd")
class BAdd(ABIL):
    @dataclass(frozen=True)
    class Options(ABIL.Options):
        fusion: Literal["mean"] = "mean"
        encoders: Literal["frozen", "balanced"] = "frozen"

    version = 1
    relative_cost = 1.3

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        """Plan BAdd's stage, and then GMBM's second with no penalty."""
        options = {**setup.abil_options, **options}
        encoders = options.setdefault("encoders", setup.frozen_encoders)
        first = setup.base.using(cls.name, setup.encoders(encoders), **options)
        if setup.has_one_attribute and cls is BAdd:
            # Its weight is 1 under either fusion, so the two methods can share this stage.
            first = setup.abil(**options | {"fusion": "softmax"})
        return setup.tuned(first, weight=0.0)


@register_method("abil-per-value", "ABIL, per-value features")
class PerValueABIL(ABIL):
    """Frozen encoders, each value's mean feature, and more of it. There is no second stage."""

    @dataclass(frozen=True)
    class Options(ABIL.Options):
        encoders: Literal["joint", "frozen", "balanced"] = "frozen"
        features: Literal["per-image", "shuffled", "per-value"] = "per-value"
        scale: float = 3.0

    version = 1
    splits_over_processes = False  # the means are those of a process's own share

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return super().stages(replace(setup, encoder_training=setup.frozen_encoders), **options)
