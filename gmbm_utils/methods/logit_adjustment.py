"""Group logit adjustment: the prior explains the shortcuts, so the network need not."""

import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.batches import Batch, log_prior
from gmbm_utils.methods.base import Context, Method


def adjusted_cross_entropy(logits: Tensor, prior: Tensor, labels: Tensor) -> Tensor:
    """CE(z + log P(y | b), y). Predictions use the plain z."""
    return F.cross_entropy(logits + prior, labels)


class LogitAdjustment(Method):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        prior = log_prior(context.dataset.train, self.classes, context.spec.recipe.sampler)
        self.prior = nn.Buffer(prior, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(batch.inputs)
        return {"loss": adjusted_cross_entropy(logits, self.prior[batch.index], batch.labels)}
