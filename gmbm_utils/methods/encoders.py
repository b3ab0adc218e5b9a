"""Bias classifiers trained alone: the first stage of the methods that use them frozen."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.registry import register_method
from gmbm_utils.models.classifier import feature_width
from gmbm_utils.models.feed import Batch


class BiasHeads(nn.Module):
    """L_bias: the summed cross-entropy of a linear head on each encoder (Algorithm 1, line 9)."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        width = feature_width(context.spec.network)
        sizes = context.dataset.schema.cardinalities
        self.each = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, bias_features: Tensor, biases: Tensor) -> Tensor:
        losses = [
            F.cross_entropy(head(bias_features[:, j]), biases[:, j])
            for j, head in enumerate(self.each)
        ]
        return torch.stack(losses).sum()


@register_method("bias-encoders", offered=False)
class PretrainEncoders(Method):
    """Its own classifier stays untrained."""

    version = 1
    relative_cost = 0.9

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.freeze(self.classifier)
        self.encoders = self.new_encoders()
        self.bias_heads = BiasHeads(context)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.encoders is not None
        return {"loss": self.bias_heads(self.encoders(batch.inputs), batch.biases)}
