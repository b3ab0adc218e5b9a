"""GroupDRO over the (label, attribute values) groups that occur (Sagawa et al., ICLR 2020)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.core.settings import Range
from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.registry import register_method
from gmbm_utils.models.feed import Batch
from gmbm_utils.nn import GroupDROLoss


@register_method("group-dro", "GroupDRO")
class GroupDRO(Method):
    @dataclass(frozen=True)
    class Options(Method.Options):
        step: float = 0.01

    options: Options
    version = 1
    ranges = {"step": Range(0.001, 0.1, log=True)}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        self.use_attributes(train.biases if train.biases.size else train.labels[:, None])

    def use_attributes(self, biases: np.ndarray) -> None:
        device, labels = self.classifier.head.weight.device, self.context.dataset.train.labels
        self.loss = GroupDROLoss(labels, biases, self.options.step).to(device)
        self.loss.checks_groups = False
        self.biases = nn.Buffer(torch.tensor(biases, device=device), persistent=False)

    def sampling_weights(self) -> np.ndarray:
        return self.loss.sampling_weights.numpy()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(batch.inputs)
        loss = self.loss(logits, batch.labels, self.biases[batch.index])
        return {"loss": loss, "main_loss": F.cross_entropy(logits, batch.labels)}
