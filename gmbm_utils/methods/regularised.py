"""The base of the baselines that add one regulariser per attribute to the cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.batches import Batch
from gmbm_utils.methods.base import Method


class Regularised(Method):
    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        main = F.cross_entropy(self.logits(features), batch.labels)
        with torch.autocast(features.device.type, enabled=False):
            penalty = torch.stack(self.regularisers(features.float(), batch)).mean()
        return {
            "loss": main + self.options["weight"] * penalty,
            "main_loss": main,
            "penalty": penalty,
        }
