"""EnD: entangling and disentangling (Tartaglione, Barbano and Grangetto, CVPR 2021)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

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

    grid = (0.1, 0.3, 1.0, 3.0, 10.0)
    pretrained_defaults = {"weight": 1.0}
    former_defaults = {"activation": "relu"}
    unit_features = True

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [torch.add(*end_terms(features, batch.labels, bias)) for bias in batch.biases.T]
