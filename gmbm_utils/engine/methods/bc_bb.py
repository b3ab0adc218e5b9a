"""Bias-contrastive and bias-balanced learning (Hong and Yang, NeurIPS 2021)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.digits import SAMPLER_CAP
from gmbm_utils.engine.core.settings import Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.groups import LogitAdjustment
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.losses import adjusted_cross_entropy, bias_contrastive


@register_method("bc-bb", "BC+BB")
class BCBB(LogitAdjustment):
    """Bias-contrastive learning with a bias-balanced loss (Hong and Yang, 2021).

    A batch is the usual one, then two views of half as many images from BC's own sampler.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        weight: float = 100.0  # of BB, beside BC's 1

    options: Options
    version = 1
    ranges = {"weight": Range(0.01, 1000, log=True)}
    pretrained_defaults = {"weight": 1.0}
    relative_cost = 2.0
    splits_over_processes = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        groups = train.groups()
        rarity = np.bincount(train.labels)[train.labels] / np.bincount(groups)[groups]
        cumulative = rarity.clip(max=SAMPLER_CAP * rarity.min()).cumsum()
        self.cumulative = nn.Buffer(torch.from_numpy(cumulative), persistent=False)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        points = torch.rand(len(index) // 2, dtype=torch.float64, device=index.device)
        extra = torch.searchsorted(self.cumulative, points * self.cumulative[-1])
        return super().draw(feed, torch.cat([index, extra, extra]))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        usual = slice((len(features) + 1) // 2)
        views = slice(usual.stop, None)
        prior = self.prior[batch.index[usual]]
        balanced = adjusted_cross_entropy(self.logits(features[usual]), prior, batch.labels[usual])
        labels = batch.labels[views]
        each = [bias_contrastive(features[views], labels, bias) for bias in batch.biases[views].T]
        contrastive = torch.stack(each).mean()
        loss = self.options.weight * balanced + contrastive
        return {"loss": loss, "main_loss": balanced, "penalty": contrastive}
