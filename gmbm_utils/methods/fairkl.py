"""FairKL's released regulariser with cross-entropy (Barbano et al., ICLR 2023)."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from gmbm_utils.core.settings import Range
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.regularised import Regularised
from gmbm_utils.losses import fairkl
from gmbm_utils.models.feed import Batch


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
