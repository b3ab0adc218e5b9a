"""What every method is: a module that turns a batch into named losses."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.batches import Batch, Feed, sampler_weights
from gmbm_utils.config import RunSpec
from gmbm_utils.data import Dataset
from gmbm_utils.errors import InputError
from gmbm_utils.models import BiasEncoders, Classifier


@dataclass(frozen=True)
class Context:
    spec: RunSpec
    dataset: Dataset
    parent_weights: dict[str, Tensor] | None = None
    parent_key: str = ""


class Method(nn.Module):
    """ERM, and the base of the others.

    `forward` returns "loss", which is minimised, beside any other scalars to record per epoch.
    """

    unit_features = False  # whether the head reads h / |h|

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.options = context.spec.options
        self.classes = len(context.dataset.schema.classes)
        self.classifier = Classifier(context.spec.network, self.classes)
        self.encoders: BiasEncoders | None = None
        self._frozen: list[nn.Module] = []

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        loss = F.cross_entropy(self.classifier.head(features), batch.labels)
        return {"loss": loss, "norm": features.detach().norm(dim=1).mean()}

    def sampling_weights(self) -> np.ndarray | None:
        """Each training image's weight in a draw with replacement. None means a plain shuffle."""
        if not self.context.spec.recipe.sampler:
            return None
        train = self.context.dataset.train
        return sampler_weights(train, self.classes)[np.arange(len(train)), train.labels]

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        return feed.batch(index, self.context.spec.recipe.augment)

    def logits(self, features: Tensor) -> Tensor:
        """The prediction from a backbone feature alone."""
        return self.classifier.head(F.normalize(features) if self.unit_features else features)

    def train(self, mode: bool = True) -> "Method":
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def freeze(self, module: nn.Module) -> None:
        """Stop gradients, dropout and batch-norm updates in `module`."""
        self._frozen.append(module.requires_grad_(False))

    def new_encoders(self) -> BiasEncoders:
        return BiasEncoders(self.context.spec.network, len(self.context.dataset.schema.attributes))

    def inherit(self, name: str, module: nn.Module) -> None:
        """Load the parent run's submodule `name` into `module`."""
        weights = (self.context.parent_weights or {}).items()
        state = {k.removeprefix(f"{name}."): v for k, v in weights if k.startswith(f"{name}.")}
        if not state:
            raise InputError(f"{self.context.spec.method} needs a parent run that trained {name}.")
        module.load_state_dict(state)

    def inherited_encoders(self) -> BiasEncoders:
        encoders = self.new_encoders()
        self.inherit("encoders", encoders)
        self.freeze(encoders)
        return encoders


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` holds, or 0 if it holds nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def same(codes: Tensor) -> Tensor:
    """Which pairs of a batch share a code: [n, n]."""
    return codes[:, None] == codes[None, :]


def cosines(features: Tensor) -> Tensor:
    unit = F.normalize(features.float(), dim=1)
    return unit @ unit.T
