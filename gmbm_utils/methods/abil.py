"""Stage 1 of GMBM, Adaptive Bias-Integrated Learning."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.core.settings import Option, Range
from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.losses import attention, fuse, geometry, same, swap_some
from gmbm_utils.methods.encoders import BiasHeads
from gmbm_utils.models.feed import Batch


@register_method("abil", "ABIL only")
class ABIL(Method):
    """The head reads h plus the weighted bias features, so h gains nothing by copying them."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        fusion: Literal["softmax", "negative", "scaled", "mean"] = "softmax"
        encoders: Literal["joint", "frozen", "balanced"] = "joint"
        beta: float = 0.2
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
        return 3.0 if is_whole and spec.options["encoders"] == "joint" else cls.relative_cost

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        options.setdefault("encoders", setup.encoder_training)
        parent = None if options["encoders"] == "joint" else setup.encoders(options["encoders"])
        return setup.base.using(cls.name, parent, **options)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        joint = self.options.encoders == "joint"
        self.encoders = self.new_encoders() if joint else self.inherited_encoders()
        self.bias_heads = BiasHeads(context) if joint else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = swap_some(self.classifier.backbone, batch.inputs, self.options.swap_share)
        bias_features = self.bias_features(batch)
        added = self._to_add(bias_features.float(), batch.biases)
        weights = attention(features, added, self.options.fusion)
        main = F.cross_entropy(self.logits(fuse(features, added, weights)), batch.labels)
        record = {"loss": main, "main_loss": main, **geometry(features, bias_features)}
        record |= {f"attention_{j}": mean for j, mean in enumerate(weights.detach().mean(0), 1)}
        if self.bias_heads is not None:
            record["bias_loss"] = self.bias_heads(bias_features, batch.biases)
            record["loss"] = main + self.options.beta * record["bias_loss"]
        return record

    def _to_add(self, bias_features: Tensor, biases: Tensor) -> Tensor:
        if self.options.detach:
            bias_features = bias_features.detach()
        if self.options.features != "per-image":
            blur = _shuffled if self.options.features == "shuffled" else _value_means
            each = map(blur, bias_features.unbind(1), biases.unbind(1))
            bias_features = torch.stack(list(each), dim=1)
        return bias_features if self.options.scale == 1 else self.options.scale * bias_features


def _shuffled(features: Tensor, values: Tensor) -> Tensor:
    takers, givers = (values + torch.rand(2, len(values), device=values.device) / 2).argsort(1)
    return features[givers[takers.argsort()]]


def _value_means(features: Tensor, values: Tensor) -> Tensor:
    alike = same(values).float()
    return alike @ features / alike.sum(1, keepdim=True)
