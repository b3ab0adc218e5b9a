"""GMBM+, our method and not the paper's: logit adjustment, with swapped feature statistics."""

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.batches import Batch, sampler_weights
from gmbm_utils.data import Split, cross_counts
from gmbm_utils.methods.base import Context
from gmbm_utils.methods.logit_adjustment import LogitAdjustment, adjusted_cross_entropy


def swap_statistics(maps: Tensor, donors: Tensor, signed: bool = True) -> Tensor:
    """Give image i's channels the mean and spread that they have in image `donors[i]`.

    A signed spread takes the sign of the channel's skew, so the swap also carries over whether
    the pattern lies above or below its surroundings. The usual unsigned swap leaves that behind.
    """
    with torch.no_grad():
        values = maps.float().permute(0, 2, 3, 1).flatten(1, 2)
        mean = values.mean(1)
        centred = values - mean[:, None]
        squares = centred * centred
        spread = (squares.mean(1) + 1e-5).sqrt()
        if signed:
            spread = spread.copysign((squares * centred).mean(1))
        scale = spread[donors] / spread
        shift = mean[donors] - scale * mean
    swapped = torch.addcmul(shift[..., None, None], maps, scale[..., None, None])
    return swapped.contiguous(memory_format=torch.channels_last)


def single_shortcut_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """log mean_j P(y | b_j): the prior if one shortcut is visible, and we do not know which.

    The full prior multiplies the attributes' evidence. With three strong shortcuts it explains
    nearly every image, which leaves the network no gradient. This one does not grow with k.
    """
    posteriors = []
    for values in train.biases.T:
        counts = cross_counts(values, train.labels, (values.max() + 1, classes)).clip(min=0.5)
        posteriors.append((counts / counts.sum(1, keepdims=True))[values])
    prior = np.mean(posteriors, axis=0) * (sampler_weights(train, classes) if sampler else 1)
    return torch.from_numpy(np.log(prior)).float()


class GMBMPlus(LogitAdjustment):
    """Swap most of each batch after the first convolution, and adjust every logit by a prior.

    A pretrained network swaps nothing, so there this is plain logit adjustment.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        prior = single_shortcut_prior(
            context.dataset.train, self.classes, context.spec.recipe.sampler
        )
        self.swapped_prior = nn.Buffer(prior, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        backbone, n = self.classifier.backbone, len(batch.labels)
        swapped = 0 if self.context.spec.network.pretrained else int(n * self.options["swap_share"])
        maps = backbone[0](batch.inputs)
        if swapped and self.options["statistics"] != "none":
            donors = torch.arange(n, device=maps.device)
            donors[:swapped] = torch.randperm(n, device=maps.device)[:swapped]
            maps = swap_statistics(maps, donors, self.options["statistics"] == "signed")
        index = batch.index
        prior = torch.cat([self.swapped_prior[index[:swapped]], self.prior[index[swapped:]]])
        logits = self.classifier.head(backbone[1:](maps))
        return {
            "loss": adjusted_cross_entropy(logits, prior * self.options["adjust"], batch.labels)
        }
