"""Where to swap statistics in a network that has no feature maps: in regions of the image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.settings import MLPS
from gmbm_utils.engine.networks.feed import Feed

_IMAGES = 1000
_MOST_REGIONS = 6
_WORTH_A_REGION = 0.1  # the further share of the pixels' variance that it must explain
_SAME_COLOUR = 0.5  # above this correlation, a region is only where the objects stand


def swap_regions(feed: Feed) -> Tensor | None:
    """None where the swap takes each map whole. No label of any kind is read."""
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
