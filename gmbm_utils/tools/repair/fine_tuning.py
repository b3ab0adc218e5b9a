"""The paper's two stages on a user's own module, through the one training loop."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.settings import GIVEN_EMBEDDINGS, DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.completion import fill_attributes
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Batch
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.nn import ABILLoss, GSFTLoss
from gmbm_utils.tools.user_model.last_layer import LastLayer
from gmbm_utils.tools.user_model.module import UserModel

_log = logging.getLogger(__name__)
EPOCHS, LEARNING_RATE = 3, 1e-4
_BATCH = 32
_ENCODER_WIDTH = 128
_PENALTY = 0.01
Pictures = Callable[[np.ndarray], Iterable[object]]  # from training positions


@dataclass(frozen=True)
class _Head:
    """The user's last layer, with its outputs in the order of the dataset's classes."""

    layer: LastLayer
    outputs: Tensor

    @property
    def weight(self) -> Tensor:
        return self.layer.read()[0][self.outputs]

    def __call__(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, *self.layer.read())[:, self.outputs]


class _Stage(Method):
    """One stage of fine-tuning a user's module.

    The bias encoders read what the module's features were before any tuning.
    """

    def __init__(
        self,
        context: Context,
        user: UserModel,
        pictures: Pictures,
        outputs: np.ndarray,
        loss: nn.Module | None,
    ) -> None:
        super().__init__(context)
        self.freeze(self.classifier)
        self.module = user.module
        self._user = user
        self._pictures = pictures
        self._head = _Head(user.head, torch.from_numpy(outputs))
        width, biases = user.head.width, context.dataset.train.biases
        encoders = (
            nn.Sequential(
                nn.BatchNorm1d(width),
                nn.Linear(width, _ENCODER_WIDTH),
                nn.ReLU(),
                nn.Linear(_ENCODER_WIDTH, width),
            )
            for _ in biases.T
        )
        self.loss = loss or ABILLoss(width, biases, encoders)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = self._user.batches(self._pictures(batch.index.cpu().numpy()))
        read = [x for _, x in map(self._user.run, inputs) if x is not None]
        features = torch.cat(list(map(self._user.features_in, read)))
        biases = [batch.biases] if isinstance(self.loss, ABILLoss) else []
        return {"loss": self.loss(features, self._head, batch.inputs, batch.labels, *biases)}


class _Tuner(Trainer):
    def __init__(
        self,
        spec: RunSpec,
        dataset: Dataset,
        device: torch.device,
        stage: Callable[[Context], _Stage],
    ) -> None:
        self._stage = stage
        super().__init__(spec, dataset, Workspace.locate().cache, device)

    def _new_method(self, inherited: dict[str, Tensor] | None) -> Method:
        dataset, _ = fill_attributes(self.dataset, self.feed, self.spec.seed)
        self.feed = self.feed.of(dataset)
        torch.manual_seed(self.spec.seed)
        return self._stage(Context(self.spec, dataset)).to(self.device).train()

    def run(self, title: str) -> Any:
        for number in range(1, self.epochs + 1):
            loss = self.epoch(number)["loss"]
            _log.info("%s: epoch %d/%d, loss %.3f", title, number, self.epochs, loss)
        return self.method.eval()


def fine_tune(
    user: UserModel,
    dataset: Dataset,
    pictures: Pictures,
    outputs: np.ndarray,
    epochs: int | None,
    learning_rate: float | None,
    seed: int,
) -> None:
    """ABIL on every layer, then one epoch of GSFT on the last. `outputs` has each class's."""
    recipe = Recipe(
        EPOCHS if epochs is None else epochs,
        learning_rate or LEARNING_RATE,
        batch_size=_BATCH,
        augment="none",
    )
    network = Network(GIVEN_EMBEDDINGS, width=user.head.width)
    spec = RunSpec(DataSpec("own"), "erm", network, recipe, seed)
    device = user.head.module.weight.device
    trains = [parameter.requires_grad for parameter in user.module.parameters()]
    types = [x.dtype for x in (*user.module.parameters(), *user.module.buffers())]

    def second(context: Context) -> _Stage:
        stage = _Stage(context, user, pictures, outputs, GSFTLoss(first.loss.encoders, _PENALTY))
        stage.freeze(user.module)
        user.head.module.requires_grad_()
        return stage

    with devices.isolate(device, threads=0), torch.enable_grad():
        user.module.float().requires_grad_()  # in half precision, small steps would be lost
        first = _Tuner(
            spec, dataset, device, lambda x: _Stage(x, user, pictures, outputs, None)
        ).run("ABIL")
        gentle = replace(recipe, epochs=1, learning_rate=1e-4, schedule="constant")
        _Tuner(replace(spec, recipe=gentle), dataset, device, second).run("GSFT")
    for parameter, flag in zip(user.module.parameters(), trains, strict=True):
        parameter.requires_grad_(flag).grad = None
    for tensor, kind in zip(
        (*user.module.parameters(), *user.module.buffers()), types, strict=True
    ):
        tensor.data = tensor.data.to(kind)
    user.module.eval()
