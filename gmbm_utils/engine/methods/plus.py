"""GMBM+, our method and not the paper's: logit adjustment, with swapped feature statistics."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import single_shortcut_prior
from gmbm_utils.engine.framework.regions import swap_regions
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.groups import LogitAdjustment
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.losses import adjusted_cross_entropy, swap_some


@register_method("gmbm-plus", "GMBM+")
class GMBMPlus(LogitAdjustment):
    """Swap most of each batch after the first convolution, and adjust every logit by a prior.

    A pretrained network swaps nothing, so there this is plain logit adjustment.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        swap_share: float = 0.75
        statistics: Literal["signed", "unsigned", "none"] = "signed"
        adjust: bool = True

    options: Options
    version = 1
    ranges = {"swap_share": Range(0.25, 1)}
    relative_cost = 1.15
    splits_over_processes = False  # donors come from the process's own share

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        if not setup.base.network.pretrained:
            # The extra epochs pay for the swap, which a pretrained network does not use. Without
            # the sampler, the prior explains nearly every image and leaves little to learn from.
            setup = setup.longer().with_recipe(sampler=True)
        return super().stages(setup, **options)

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ("swap_share", "statistics") if spec.network.pretrained else ()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        sampler = context.spec.recipe.sampler
        prior = single_shortcut_prior(context.dataset.train, self.classes, sampler)
        self.swapped_prior = nn.Buffer(prior, persistent=False)
        self._regions: Tensor | None = None

    def prepare(self, feed: Feed) -> None:
        self._regions = swap_regions(feed)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        share = 0 if self.context.spec.network.pretrained else self.options.swap_share
        statistics = self.options.statistics
        features = swap_some(
            self.classifier.backbone,
            batch.inputs,
            0 if statistics == "none" else share,
            statistics == "signed",
            self._regions,
        )
        swapped = int(len(features) * share)
        prior = torch.cat(
            [self.swapped_prior[batch.index[:swapped]], self.prior[batch.index[swapped:]]]
        )
        if not self.options.adjust:
            prior = torch.zeros_like(prior)
        return {"loss": adjusted_cross_entropy(self.logits(features), prior, batch.labels)}
