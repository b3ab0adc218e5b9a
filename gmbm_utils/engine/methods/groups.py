"""Plain cross-entropy, and the methods that only allow for the groups' sizes or losses."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import group_weights, log_prior
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Batch
from gmbm_utils.losses import GROUP_DRO_STEP, adjusted_cross_entropy
from gmbm_utils.nn import GroupDROLoss


@register_method("erm", "ERM")
class ERM(Method):
    version = 1
    relative_cost = 1.0


@register_method("erm-sampler", "ERM with the sampler")
class SampledERM(Method):
    version = 1
    relative_cost = 1.0

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return super().stages(setup.with_recipe(sampler=True), **options)


@register_method("logit-adjustment", "Logit adjustment")
class LogitAdjustment(Method):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        prior = log_prior(context.dataset.train, self.classes, context.spec.recipe.sampler)
        self.prior = nn.Buffer(prior, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(batch.inputs)
        return {"loss": adjusted_cross_entropy(logits, self.prior[batch.index], batch.labels)}


@register_method("group-weights", "Group weights")
class GroupWeights(Method):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.weights = nn.Buffer(group_weights(context.dataset.train), persistent=False)

    def sampling_weights(self) -> None:
        return None  # the sampler would weight the groups a second time

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = F.cross_entropy(self.classifier(batch.inputs), batch.labels, reduction="none")
        return {"loss": (self.weights[batch.index] * losses).mean()}


@register_method("group-dro", "GroupDRO")
class GroupDRO(Method):
    @dataclass(frozen=True)
    class Options(Method.Options):
        step: float = GROUP_DRO_STEP

    options: Options
    version = 1
    ranges = {"step": Range(0.001, 0.1, log=True)}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        train = context.dataset.train
        self.use_attributes(train.biases if train.biases.size else train.labels[:, None])

    def use_attributes(self, biases: np.ndarray) -> None:
        device, labels = self.classifier.head.weight.device, self.context.dataset.train.labels
        self.loss = GroupDROLoss(labels, biases, self.options.step).to(device)
        self.loss.checks_groups = False
        self.loss.processes = devices.processes()
        self.biases = nn.Buffer(torch.tensor(biases, device=device), persistent=False)

    def sampling_weights(self) -> np.ndarray:
        return self.loss.sampling_weights.numpy()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(batch.inputs)
        loss = self.loss(logits, batch.labels, self.biases[batch.index])
        return {"loss": loss, "main_loss": F.cross_entropy(logits, batch.labels)}
