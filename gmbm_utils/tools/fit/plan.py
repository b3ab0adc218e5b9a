"""What `fit` trains: the method, the network, the recipe, and the baseline beside them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gmbm_utils.engine.core.notes import unused_option
from gmbm_utils.engine.core.settings import (
    ALL_STAGES,
    FINE_TUNING,
    RESNETS,
    DataSpec,
    Network,
    Option,
    Recipe,
)
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework import registry
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.methods.gating import Gating
from gmbm_utils.engine.methods.gmbm import GMBM
from gmbm_utils.engine.methods.words import AdjustedWords, Words
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.errors import InputError, check_choice, option

BASELINE = "erm"


def fit_methods() -> list[str]:
    return [name for name in registry.offered() if name != Gating.name]


def chosen_method(method: str | None, biases: Sequence[str], has_words: bool = False) -> str:
    if has_words or method == Words.name:
        if method not in (None, "auto", "unlabelled", Words.name):
            raise InputError(
                f"{option('words', True)} and {option('describe')} have a method of their own. "
                f"Drop {option('method', method)}."
            )
        return AdjustedWords.name if biases else Words.name
    if method == Gating.name:
        raise InputError(
            f"{option('method', method)} needs rows in order of time, and `fit` does not keep "
            "their order. Give them to `register_dataset`, as docs/extending.md shows."
        )
    if method is None:
        method = "auto" if biases else "unlabelled"
    check_choice("method", method, fit_methods())
    if not biases and METHODS[method].reads_biases and method != BASELINE:
        raise InputError(
            f"{option('method', method)} needs a column for {option('bias')} that varies. With "
            f"none, use {option('method', 'unlabelled')}, or let `discover` propose some."
        )
    return method


def stages_to_tune(given: int | None, methods: Iterable[str], backbone: object) -> int:
    """Fill in the default: as in the paper, GMBM tunes a whole ResNet. Others leave it frozen."""
    if given is not None:
        return given
    has_gmbm = any(name in METHODS and issubclass(METHODS[name], GMBM) for name in methods)
    return ALL_STAGES if has_gmbm and backbone in (None, *RESNETS) else 0


@dataclass(frozen=True)
class Plan:
    """The method, network and settings that `fit` trains.

    None stands for a default. Only a network that reads images has a `size`.
    """

    method: str
    network: Network
    size: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    augment: str | None = None
    options: Mapping[str, Option] = field(default_factory=dict)
    with_sampled_erm: bool = False

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(
                f"{option('learning_rate')} must be a number above 0, not {self.learning_rate}."
            )
        self.specs(images=1000, seed=0)  # refuse bad options before the images are read

    def specs(self, images: int, seed: int) -> dict[str, RunSpec]:
        """Ordinary training on the same backbone, and last the method."""
        data = DataSpec("own") if self.size is None else DataSpec("own", size=self.size)
        kind = METHODS[self.method]
        samples = self.method != BASELINE and kind.reads_biases and not issubclass(kind, Solved)
        samples = samples and not self.network.is_fine_tuned
        recipe = replace(own_recipe(self.network, images, self.augment), sampler=samples)
        recipe = replace(
            recipe,
            epochs=recipe.epochs if self.epochs is None else self.epochs,
            learning_rate=self.learning_rate or recipe.learning_rate,
        )
        setup = Setup(RunSpec(data, BASELINE, self.network, recipe, seed), min(3, recipe.epochs))
        setup = setup.for_own_images()
        spec = setup.build(self.method, **self.options)
        baselines = {BASELINE: setup.with_recipe(sampler=False).build(BASELINE)}
        if self.network.reads_vectors and issubclass(METHODS[spec.method], Solved):
            baselines[BASELINE] = setup.build("auto", candidates=BASELINE)  # a linear head too
        elif self.with_sampled_erm and samples:
            baselines["erm-sampler"] = setup.build("erm-sampler")
        return baselines | {self.method: spec}

    @property
    def last_stage(self) -> str:
        return self.specs(1000, 0)[self.method].method

    def describing(self, phrases: Sequence[str]) -> "Plan":
        """Add a phrase for each class, once the text model has shown that it can read them."""
        ImageText(Workspace.locate().cache, self.network.weights).captions(phrases)
        return replace(self, options={**self.options, "classes": json.dumps(list(phrases))})

    def unused(self) -> list[str]:
        """A warning for each option that was given, but changes nothing."""
        stages = self.specs(1000, 0)[self.method].stages()
        idle = {name for stage in stages for name in METHODS[stage.method].unused(stage)}
        why = f"with the method {self.method} on {self.network.name}"
        names = [x for x in ("epochs", "learning_rate", "augment") if getattr(self, x) is not None]
        notes: list[str] = [unused_option(name, why) for name in names if name in idle]
        given = [name for name in self.options if name in idle]
        return notes + [unused_option("options", why, {x: self.options[x]}) for x in given]


def own_recipe(network: Network, images: int, augment: str | None = None) -> Recipe:
    """The benchmarks' recipe, with more epochs for a small table, to give it enough steps."""
    batch_size = 128 if images >= 4000 else 64
    steps = 300 if network.pretrained else 2000
    usual = FINE_TUNING if network.is_fine_tuned else Recipe(sampler=False)
    if network.has_frozen_trunk:
        usual = replace(usual, learning_rate=1e-3, augment="none")
        choices = ("none",) if network.embeds else ("mirror", "none")
        check_choice(f"With a frozen trunk, {option('augment')}", augment or "none", choices)
    return replace(
        usual,
        epochs=min(max(usual.epochs, math.ceil(steps * batch_size / images)), 100),
        batch_size=batch_size,
        augment=augment or usual.augment,
        threads=0 if network.tuned_stages else 1,  # small networks gain little from more
    )
