"""GroupDRO over the (label, attribute values) groups that occur (Sagawa et al., ICLR 2020)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.core.settings import Range
from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.registry import register_method
from gmbm_utils.losses import reweight
from gmbm_utils.models import devices
from gmbm_utils.models.feed import Batch


@register_method("group-dro", "GroupDRO")
class GroupDRO(Method):
    @dataclass(frozen=True)
    class Options(Method.Options):
        step: float = 0.01

    options: Options
    ranges = {"step": Range(0.001, 0.1, log=True)}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.use_groups(context.dataset.train.groups())

    def use_groups(self, groups: np.ndarray) -> None:
        device = self.classifier.head.weight.device
        self._sampling_weights = 1 / np.bincount(groups)[groups]
        self.groups = nn.Buffer(torch.from_numpy(groups).to(device), persistent=False)
        self.weights = nn.Buffer(torch.ones(groups.max() + 1, device=device).softmax(0))

    def sampling_weights(self) -> np.ndarray:
        return self._sampling_weights

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = F.cross_entropy(self.classifier(batch.inputs), batch.labels, reduction="none")
        groups = self.groups[batch.index]
        zeros = torch.zeros_like(self.weights)
        sizes = devices.summed(zeros.index_add(0, groups, torch.ones_like(losses)))
        # This process's part of each group's loss over the whole batch.
        shares = zeros.index_add(0, groups, losses) / sizes.clamp(min=1)
        weights = reweight(self.weights, devices.summed(shares), self.options.step)
        self.weights.copy_(weights)
        # DDP averages the processes' gradients, and the shares must add up.
        return {"loss": devices.processes() * (weights * shares).sum(), "main_loss": losses.mean()}
