"""The base of the baselines that add one regulariser per attribute to the cross-entropy."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.framework.base import Method
from gmbm_utils.models.classifier import Readout
from gmbm_utils.models.feed import Batch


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
