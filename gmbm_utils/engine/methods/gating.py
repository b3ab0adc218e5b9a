"""Online gating: our reading of one sentence in section 6 of the paper.

The training rows are taken to be in order of time. A model is trained on the first of them and
deployed, and the rest arrive once each, in labelled batches. Each feature before the head has
a gate, which drifts to 1 - strength * how well its gradient lines up with a new cluster.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.errors import InputError
from gmbm_utils.losses import feature_gradient

_MEMORY = 0.95  # of the running means, for each batch
_FAR, _SURE = 1.0, 3.0  # a new cluster is this many deviations away, plus this many standard errors
_SLOWER = 0.1  # the stream's learning rate, beside the recipe's


@register_method("deployed", offered=False)
class Deployed(Method):
    """Plain training on the rows that come before the stream."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        past: float = 0.2  # their share of all the rows

    options: Options
    version = 1
    relative_cost = 1.0
    reads_biases = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        labels = context.dataset.train.labels
        self.past = round(self.options.past * len(labels))
        if not 0 < self.past < len(labels) - 1 or set(labels) - set(labels[: self.past]):
            raise InputError(
                f"Gating takes the rows to be in order of time, and deploys a model of the first "
                f"{self.options.past:.0%}. Those must show every class, and leave some rows. Put "
                "the rows in that order, or change the option past."
            )

    def sampling_weights(self) -> np.ndarray:
        return 1.0 * (np.arange(len(self.context.dataset.train)) < self.past)


@register_method("gating", "Online gating")
class Gating(Deployed):
    """Fine-tune on the stream, and damp each feature whose gradient follows a new cluster."""

    @dataclass(frozen=True)
    class Options(Deployed.Options):
        strength: float = 0.5  # 0 is plain fine-tuning

    options: Options
    version = 1
    ranges = {"strength": Range(0.1, 2, log=True)}
    splits_over_processes = False  # every process reads the whole stream

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        stream = super().stages(setup, **options)
        deployed = setup.base.using(Deployed.name, past=stream.options["past"])
        rate = _SLOWER * stream.recipe.learning_rate
        return stream.using(cls.name, deployed, **options).with_recipe(
            epochs=1, learning_rate=rate, schedule="constant"
        )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.inherit("classifier", self.classifier)
        # Clusters are sought in the deployed features, which learning does not move.
        self.deployed = copy.deepcopy(self.classifier.backbone)
        self.freeze(self.deployed)
        shape = self.classifier.head.weight.shape
        self.usual = nn.Buffer(torch.zeros(shape))
        self.spread = nn.Buffer(torch.ones(shape[1]))
        self.sums = nn.Buffer(torch.zeros(2, *shape))  # by class: of offsets, and of gradients
        self.counts = nn.Buffer(torch.zeros(self.classes, 1))
        self.gates = nn.Buffer(torch.ones(shape[1]))
        self.steps = nn.Buffer(torch.tensor(0))

    @torch.no_grad()
    def prepare(self, feed: Feed) -> None:
        past = self.context.dataset.train.take(np.arange(self.past))
        features = torch.cat([self.deployed(inputs) for inputs in feed.in_order(past)])
        members = F.one_hot(torch.from_numpy(past.labels), self.classes).to(features)
        self.usual.copy_(members.T @ features / members.sum(0)[:, None].clamp(min=1))
        self.spread.copy_((features - members @ self.usual).std(0, correction=0) + 1e-3)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        """The next rows in time, in batches of the size that makes one pass."""
        recipe, rows = self.context.spec.recipe, len(self.context.dataset.train)
        steps = recipe.epochs * max(rows // recipe.batch_size, 1)
        size = max((rows - self.past) // steps, 2)
        index = self.past + self.steps * size + torch.arange(size, device=index.device)
        return super().draw(feed, index.clamp(max=rows - 1))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.logits(self.classifier.backbone(batch.inputs) * self.gates.clone())
        self._move_gates(batch, logits.detach())
        return {"loss": F.cross_entropy(logits, batch.labels), "gate": self.gates.mean()}

    @torch.no_grad()
    def _move_gates(self, batch: Batch, logits: Tensor) -> None:
        offsets = (self.deployed(batch.inputs).float() - self.usual[batch.labels]) / self.spread
        gradients = feature_gradient(logits, batch.labels, self.classifier.head.weight)
        self.sums.mul_(_MEMORY).index_add_(1, batch.labels, torch.stack([offsets, gradients]))
        self.counts.mul_(_MEMORY).index_add_(0, batch.labels, torch.ones_like(offsets[:, :1]))
        lined_up = alignment(self.sums[0], self.sums[1], self.counts)
        self.gates.lerp_((1 - self.options.strength * lined_up).clamp(0, 1), 1 - _MEMORY)
        self.steps.add_(1)

    def train(self, mode: bool = True) -> "Gating":
        """Switch between training and use.

        For use, the gates go into the head, so that the classifier is an ordinary one.
        """
        if not mode:
            self.classifier.head.weight.data *= self.gates
            self.gates.fill_(1)
        super().train(mode)
        return self


def alignment(offsets: Tensor, gradients: Tensor, counts: Tensor) -> Tensor:
    """For each feature, |cosine| over the classes between the gradient and new clusters' offsets.

    Both are sums [classes, features] over `counts` [classes, 1] images, and an image's offset has
    a deviation of 1. What all classes share is no shortcut, and what chance explains is no cluster.
    """
    own = offsets - counts * offsets.sum(0) / counts.sum()
    is_new = own.abs() > _FAR * counts + _SURE * counts.sqrt()
    return F.cosine_similarity(own * is_new, gradients, dim=0, eps=1e-12).abs()
