"""Learning from Failure (Nam et al., NeurIPS 2020), which needs no bias labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.networks.feed import Batch
from gmbm_utils.losses import LFF_GAMMA, generalised_cross_entropy, relative_difficulty


@register_method("lff", "LfF")
class LfF(Method):
    """Learning from Failure (Nam et al., 2020).

    A second network is made to lean on the shortcuts, and what it finds hard weighs more.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        gamma: float = LFF_GAMMA
        memory: float = 0.7  # the EMA decay of each image's loss

    options: Options
    version = 1
    ranges = {"gamma": Range(0.3, 0.95)}
    relative_cost = 2.0
    reads_biases = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        labels = torch.from_numpy(context.dataset.train.labels)
        self.biased = Classifier(context.spec.network, self.classes)
        self.labels = nn.Buffer(labels.expand(2, -1).clone(), persistent=False)
        self.running = nn.Buffer(torch.full((2, len(labels)), -1.0))  # negative until first seen

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        biased = self.biased(batch.inputs)
        both = (biased, self.classifier(batch.inputs))
        losses = torch.stack([F.cross_entropy(z, batch.labels, reduction="none") for z in both])
        main = (self._weights(losses.detach(), batch) * losses[1]).mean()
        lean = generalised_cross_entropy(biased, batch.labels, self.options.gamma)
        return {"loss": main + lean, "main_loss": main}

    def _weights(self, losses: Tensor, batch: Batch) -> Tensor:
        before = self.running[:, batch.index]
        now = torch.where(before < 0, losses, torch.lerp(losses, before, self.options.memory))
        devices.assign(self.running, batch.index, now)
        largest = now.new_full((2, self.classes), 1e-12)
        largest.scatter_reduce_(1, self.labels, self.running, "amax")
        return relative_difficulty(*(now / largest[:, batch.labels]))
