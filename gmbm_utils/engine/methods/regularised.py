"""The base of the baselines that add one regulariser per attribute to the cross-entropy."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.classifier import Readout
from gmbm_utils.engine.networks.feed import Batch
from gmbm_utils.losses import end_terms, fairkl, flac


class Regularised(Method):
    @dataclass(frozen=True)
    class Options(Method.Options):
        weight: float = 1.0

    options: Options
    splits_over_processes = False  # the regularisers compare the images of a batch

    def readout(self) -> Readout:
        return Readout(self.unit_features, getattr(self.options, "activation", "relu"))

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        main = F.cross_entropy(self.logits(features), batch.labels)
        penalty = torch.stack(self.regularisers(features, batch)).mean()
        return {"loss": main + self.options.weight * penalty, "main_loss": main, "penalty": penalty}


@register_method("end", "EnD")
class EnD(Regularised):
    @dataclass(frozen=True)
    class Options(Regularised.Options):
        weight: float = 1.0
        activation: Literal["tanh", "relu"] = "tanh"  # Tanh lets cosines be negative

    version = 1
    ranges = {"weight": Range(0.1, 10, log=True)}
    pretrained_defaults = {"weight": 1.0}
    unit_features = True

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [torch.add(*end_terms(features, batch.labels, bias)) for bias in batch.biases.T]


@register_method("fairkl", "FairKL")
class FairKL(Regularised):
    @dataclass(frozen=True)
    class Options(Regularised.Options):
        weight: float = 30.0
        activation: Literal["tanh", "relu"] = "tanh"  # Tanh lets cosines be negative

    version = 1
    ranges = {"weight": Range(0.3, 300, log=True)}
    pretrained_defaults = {"weight": 0.3}
    unit_features = True

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [fairkl(features, batch.labels, bias) for bias in batch.biases.T]


@register_method("flac", "FLAC")
class FLAC(Regularised):
    @dataclass(frozen=True)
    class Options(Regularised.Options):
        weight: float = 100.0

    version = 1
    ranges = {"weight": Range(10, 1e7, log=True)}  # the authors' ratio on CelebA is 2e6
    pretrained_defaults = {"weight": 1e5}

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        encoders = setup.encoders(setup.frozen_encoders)
        return replace(super().stages(setup, **options), parent=encoders)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.encoders = self.inherited_encoders()

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [flac(features, b, batch.labels) for b in self.bias_features(batch).unbind(1)]
