"""Just Train Twice (Liu et al., ICML 2021), which trains with no bias labels."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.base import Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.errors import InputError


@register_method("jtt", "JTT")
class JTT(Method):
    """A fresh model draws what a briefly trained one got wrong `upweight` times as often.

    Drawing them, where the authors copy them, keeps the number of steps equal to other methods'.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        first_epochs: int = 1
        upweight: float = 50.0

    options: Options
    version = 1
    ranges = {"first_epochs": Range(1, 3), "upweight": Range(2, 200, log=True)}
    relative_cost = 1.0
    reads_biases = False

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        second = super().stages(setup, **options)
        if second.options["upweight"] <= 0:
            raise InputError(f"upweight must be above 0, not {second.options['upweight']}.")
        first = setup.base.using("erm")
        epochs = second.options["first_epochs"]
        return replace(second, parent=first.with_recipe(epochs=epochs, sampler=False))

    @torch.no_grad()
    def prepare(self, feed: Feed) -> None:
        train = self.context.dataset.train
        first = Classifier(self.context.spec.network, self.classes, pretrained=False)
        self.inherit("classifier", first)
        devices.to_device(first, feed.device).eval()
        predictions = torch.cat([first(inputs).argmax(1).cpu() for inputs in feed.in_order(train)])
        self._missed = predictions.numpy() != train.labels
        self.findings["notes"].append(
            f"JTT's first model gets {self._missed.sum():,} of {len(train):,} training images "
            "wrong."
        )

    def sampling_weights(self) -> np.ndarray:
        return np.where(self._missed, self.options.upweight, 1.0)
