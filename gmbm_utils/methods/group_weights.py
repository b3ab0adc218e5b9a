"""Cross-entropy in which every joint group of label and attributes counts about equally."""

import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.priors import group_weights
from gmbm_utils.framework.registry import register_method
from gmbm_utils.models.feed import Batch


@register_method("group-weights", "Group weights")
class GroupWeights(Method):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.weights = nn.Buffer(group_weights(context.dataset.train), persistent=False)

    def sampling_weights(self) -> None:
        return None  # the sampler would weight the groups a second time

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = F.cross_entropy(self.classifier(batch.inputs), batch.labels, reduction="none")
        return {"loss": (self.weights[batch.index] * losses).mean()}
