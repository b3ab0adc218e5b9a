"""What `fit` trains: the network, the recipe, and the baselines that go beside the method."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import (
    ALL_STAGES,
    GIVEN_EMBEDDINGS,
    DataSpec,
    Network,
    Option,
    Recipe,
    check_choice,
)
from gmbm_utils.core.words import option
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework.base import Solved
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.own_data.inputs import said

BASELINE = "erm"


def is_plain(method: str) -> bool:
    """A subclass of a plain method is another method."""
    return vars(METHODS[method]).get("is_plain", False)


@dataclass(frozen=True)
class Plan:
    """None stands for a default."""

    method: str
    network: Network
    size: int
    epochs: int | None = None
    learning_rate: float | None = None
    augment: str | None = None
    encoders: str | None = None
    penalty_weight: float | None = None
    compare: bool = False
    options: Mapping[str, Option] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.encoders is not None:
            check_choice("encoders", self.encoders, ("joint", "frozen"))
        if self.penalty_weight is not None and not 0 <= self.penalty_weight < math.inf:
            raise InputError(
                f"{option('penalty_weight')} must be a number of at least 0, not "
                f"{self.penalty_weight}."
            )
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(
                f"{option('learning_rate')} must be a number above 0, not {self.learning_rate}."
            )
        self.specs(images=1000, seed=0)  # refuse bad options before the images are read

    def specs(self, images: int, seed: int) -> dict[str, RunSpec]:
        """The baselines, then the method."""
        data = DataSpec("own", size=self.size)
        recipe = self._recipe(images)
        setup = Setup(RunSpec(data, "erm", self.network, recipe, seed), min(3, recipe.epochs))
        setup = setup.for_own_images()
        if self.encoders is not None:
            setup = replace(setup, encoder_training=self.encoders)
        if self.penalty_weight is not None:
            setup = replace(setup, penalty_weight=float(self.penalty_weight))
        spec = setup.build(self.method, **self.options)
        if not (self.compare or METHODS[self.method].always_compared) or is_plain(self.method):
            return {self.method: spec}
        baselines = {BASELINE: setup.with_recipe(sampler=False).build("erm")}
        if self.network.reads_vectors and issubclass(METHODS[spec.method], Solved):
            baselines[BASELINE] = setup.build(
                "auto", candidates="erm"
            )  # a linear head, as theirs is
        elif recipe.sampler:
            baselines["erm-sampler"] = setup.build("erm-sampler")
        return baselines | {self.method: spec}

    def describing(self, classes: Mapping[str, str], text_model: str | None) -> "Plan":
        """With a phrase for each class, once the text model has shown that it can read them."""
        if self.network.name == GIVEN_EMBEDDINGS or not self.network.reads_vectors:
            raise InputError(f"{option('describe')} needs the images, and a frozen backbone.")
        reader = ImageText(Workspace.locate().cache, text_model)
        reader.phrases(list(classes.values()))
        words = {"classes": json.dumps(list(classes.values())), "text_model": reader.name}
        return replace(self, options={**self.options, **words, "text_weights": reader.identity})

    def unused(self) -> list[str]:
        """A warning for each option that was given, but changes nothing."""
        stages = self.specs(1000, 0)[self.method].stages()
        idle = {name for stage in stages for name in METHODS[stage.method].unused(stage)}
        names: list[str] = [
            x
            for x in ("epochs", "learning_rate", "augment")
            if x in idle and getattr(self, x) is not None
        ]
        for name, (one, other) in {
            "encoders": ("joint", "frozen"),
            "penalty_weight": (0, 1),
        }.items():
            first, second = (replace(self, **{name: x}).specs(1000, 0) for x in (one, other))  # type: ignore[arg-type]
            if getattr(self, name) is not None and first == second:
                names.append(name)
        if self.compare and is_plain(self.method):
            names.append("compare")
        why = f"with the method {self.method} on {self.network.name}"
        notes: list[str] = [said.unused_option(name, why) for name in names]
        return notes + [
            said.unused_option("options", why, {x: self.options[x]})
            for x in self.options
            if x in idle
        ]

    def _recipe(self, images: int) -> Recipe:
        """The benchmarks' recipe, with more epochs for a small table, to give it enough steps."""
        network, kind = self.network, METHODS[self.method]
        batch_size = 128 if images >= 4000 else 64
        if not network.pretrained:
            steps, rate, augment = 2000, Recipe().learning_rate, "warp"
        else:
            steps = 300
            rate = 1e-4 if network.tuned_stages == ALL_STAGES else 1e-3
            augment = "none" if network.embeds else "mirror"
        augment = augment if self.augment is None else self.augment
        if network.has_frozen_trunk:
            choices = ("none",) if network.embeds else ("mirror", "none")
            check_choice(f"With a frozen trunk, {option('augment')}", augment, choices)
        epochs = min(max(6, math.ceil(steps * batch_size / images)), 100)
        return Recipe(
            epochs if self.epochs is None else self.epochs,
            self.learning_rate or rate,
            batch_size=batch_size,
            sampler=not is_plain(self.method)
            and kind.reads_biases
            and not issubclass(kind, Solved),
            augment=augment,
            threads=0 if network.tuned_stages else 1,  # small networks gain little from more
        )
