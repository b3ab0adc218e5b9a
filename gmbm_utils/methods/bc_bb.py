"""Bias-contrastive and bias-balanced learning (Hong and Yang, NeurIPS 2021)."""

import numpy as np
import torch
from torch import Tensor

from gmbm_utils.batches import SAMPLER_CAP, Batch, Feed
from gmbm_utils.data import group_ids
from gmbm_utils.methods.base import Context, cosines, same
from gmbm_utils.methods.logit_adjustment import LogitAdjustment, adjusted_cross_entropy


def bias_contrastive(features: Tensor, labels: Tensor, bias: Tensor, tau: float = 0.07) -> Tensor:
    """Pull together images that share the label but not the bias value."""
    scores = cosines(features) / tau
    itself = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    log_probability = scores - scores.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True)
    positive = same(labels) & ~same(bias)
    return -((log_probability * positive).sum(1) / positive.sum(1).clamp(min=1)).mean()


class BCBB(LogitAdjustment):
    """A batch is the usual one, then two views of half as many images from BC's own sampler."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        groups = group_ids(np.column_stack([train.labels, train.biases]))
        rarity = np.bincount(train.labels)[train.labels] / np.bincount(groups)[groups]
        self._cumulative = torch.from_numpy(rarity.clip(max=SAMPLER_CAP * rarity.min()).cumsum())

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        points = torch.rand(len(index) // 2, dtype=torch.float64) * self._cumulative[-1]
        extra = torch.searchsorted(self._cumulative, points).to(index.device)
        return super().draw(feed, torch.cat([index, extra, extra]))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        usual, views = np.s_[: (len(features) + 1) // 2], np.s_[(len(features) + 1) // 2 :]
        logits, prior = self.classifier.head(features[usual]), self.prior[batch.index[usual]]
        balanced = adjusted_cross_entropy(logits, prior, batch.labels[usual])
        contrastive = torch.stack(
            [
                bias_contrastive(features[views], batch.labels[views], b)
                for b in batch.biases[views].T
            ]
        ).mean()
        loss = self.options["weight"] * balanced + contrastive
        return {"loss": loss, "main_loss": balanced, "penalty": contrastive}
