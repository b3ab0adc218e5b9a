"""EnD: entangling and disentangling (Tartaglione, Barbano and Grangetto, CVPR 2021)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gmbm_utils.core.settings import Range
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.regularised import Regularised
from gmbm_utils.losses import end_terms
from gmbm_utils.models.feed import Batch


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
