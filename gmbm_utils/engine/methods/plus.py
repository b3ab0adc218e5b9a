"""GMBM+, our method and not the paper's: logit adjustment, with swapped feature statistics."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import MLPS, Option, Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import single_shortcut_prior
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


_IMAGES = 1000
_MOST_REGIONS = 6
_WORTH_A_REGION = 0.1  # the further share of the pixels' variance that it must explain
_SAME_COLOUR = 0.5  # above this correlation, a region is only where the objects stand


def swap_regions(feed: Feed) -> Tensor | None:
    """Find the regions of an image within which statistics are swapped.

    None where the swap takes each map whole. No label of any kind is read.
    """
    if feed.network.name not in MLPS:
        return None
    images = torch.cat(list(feed.in_order(feed.dataset.train.sample(_IMAGES))))
    return colour_regions(images.cpu()).to(feed.device)


def colour_regions(images: Tensor) -> Tensor:
    """Masks [k, h * w] of the pixels whose colours change together from image to image."""
    from sklearn.cluster import KMeans

    pixels = (images - images.mean(0)).flatten(0, 1).flatten(1).T

    def explained(masks: Tensor) -> Tensor:
        return ((masks @ pixels).square().sum(1) / masks.sum(1)).sum() / pixels.square().sum()

    regions = torch.ones(1, len(pixels))
    directions = F.normalize(pixels)
    for count in range(2, min(_MOST_REGIONS, len(directions.unique(dim=0))) + 1):
        found = KMeans(count, n_init=3, random_state=0).fit_predict(directions.numpy())
        finer = F.one_hot(torch.from_numpy(found).long()).T.float()
        colours = F.normalize(finer @ pixels)
        alike = (colours @ colours.T).triu(1).max()
        if alike > _SAME_COLOUR or explained(finer) - explained(regions) < _WORTH_A_REGION:
            break
        regions = finer
    return regions
