"""Bias classifiers trained alone: the first stage of the methods that use them frozen."""

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.losses import bias_loss
from gmbm_utils.metrics import group_ids


@register_method("bias-encoders", offered=False)
class PretrainEncoders(Method):
    """Train the bias encoders alone. The classifier stays untrained."""

    version = 1
    relative_cost = 0.9

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.freeze(self.classifier)
        self.encoders = self.new_encoders()
        self.bias_heads = self.new_bias_heads()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": bias_loss(self.bias_heads.each, self.bias_features(batch), batch.biases)}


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
        return {"loss": bias_loss(self.bias_heads.each, features, values)}
