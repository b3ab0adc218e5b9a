"""Bias classifiers trained alone: the first stage of the methods that use them frozen."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.core.dataset import group_ids
from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.registry import register_method
from gmbm_utils.models.classifier import feature_width
from gmbm_utils.models.feed import Batch, Feed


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


@register_method("balanced-encoders", offered=False)
class BalancedEncoders(PretrainEncoders):
    """Each encoder gets its own batch, with every pair of a class and a value as often as another.

    In the skewed rows the class predicts the attribute, so an encoder gains by learning the class.
    """

    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        pairs = [group_ids(np.column_stack([train.labels, values])) for values in train.biases.T]
        chances = np.stack([1 / np.bincount(pair)[pair] for pair in pairs])
        self.chances = nn.Buffer(torch.from_numpy(chances), persistent=False)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        return super().draw(feed, self.chances.multinomial(len(index), replacement=True).flatten())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.encoders is not None
        count = len(self.chances)
        shares = zip(
            self.encoders.each, self.encoders.shared.eval()(batch.inputs).chunk(count), strict=True
        )
        features = torch.stack([encoder(inputs) for encoder, inputs in shares], dim=1)
        values = batch.biases.view(count, -1, count).diagonal(dim1=0, dim2=2)
        return {"loss": self.bias_heads(features, values)}
