"""GroupDRO over the (label, attribute values) groups that occur (Sagawa et al., ICLR 2020)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.batches import Batch
from gmbm_utils.data import group_ids
from gmbm_utils.methods.base import Context, Method


def reweight(weights: Tensor, group_losses: Tensor, step: float) -> Tensor:
    """Move the groups' weights towards those with the highest loss."""
    return (weights.log() + step * group_losses.detach()).softmax(0)


class GroupDRO(Method):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        groups = group_ids(np.column_stack([train.labels, train.biases]))
        self._sampling_weights = 1 / np.bincount(groups)[groups]
        self.groups = nn.Buffer(torch.from_numpy(groups), persistent=False)
        self.weights = nn.Buffer(torch.ones(groups.max() + 1).softmax(0))

    def sampling_weights(self) -> np.ndarray:
        return self._sampling_weights

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = F.cross_entropy(self.classifier(batch.inputs), batch.labels, reduction="none")
        groups, zeros = self.groups[batch.index], torch.zeros_like(self.weights)
        sizes = zeros.index_add(0, groups, torch.ones_like(losses))
        group_losses = zeros.index_add(0, groups, losses) / sizes.clamp(min=1)
        weights = reweight(self.weights, group_losses, self.options["step"])
        self.weights.copy_(weights)
        return {"loss": weights @ group_losses, "main_loss": losses.mean()}
