"""`words`, which is ours: a linear head that starts from what the classes are called."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.settings import SIGLIP, Option
from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.engine.framework.base import Method, Solved
from gmbm_utils.engine.framework.heads import (
    Head,
    Objective,
    class_mean,
    linear_classifier,
    solve_heads,
)
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import class_prior, joint_posterior
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.auto import Auto
from gmbm_utils.engine.methods.unlabelled_head import UnlabelledHead
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.errors import InputError

_SCALE = 110  # from a cosine to a logit, about as SigLIP was trained
_L2 = 0.3  # strong, so that the training rows only correct the phrases
_LEAST_SKILL = 0.6  # of the way from chance to perfect


@register_method("words", "Words", offered=False)
class Words(Solved):
    """SigLIP's own score for each class's phrase, which a shortcut hardly moves, plus a head."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        classes: str = ""  # JSON: a phrase for each. By default, their names

    options: Options
    version = 2
    default_backbone = SIGLIP
    reads_biases = False

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        source = BENCHMARKS.get(setup.base.data.name)
        if source and "classes" in source.phrases:
            options.setdefault("classes", json.dumps(source.phrases["classes"]))
        return super().stages(setup, **options)

    def solve(self, feed: Feed) -> float:
        spec, dataset = self.context.spec, self.context.dataset
        phrases = phrases_of(spec, dataset.schema.classes)
        if not spec.network.is_image_text or len(phrases) != self.classes:
            raise InputError("words needs photographs on SigLIP, and a phrase for each class.")
        model = ImageText(feed.cache, spec.network.weights or spec.network.name)
        train, anchor = dataset.train, zero_shot_head(model, phrases)
        vectors, labels = feed.vectors(train), torch.from_numpy(train.labels)
        skill, chance = _skill(anchor(vectors), train.labels), 1 / len(labels.unique())
        note = (
            f"From the classes' phrases alone, {model.name} gets {skill:.0%} of the training "
            "images right, as a mean over the classes. "
        )
        if skill >= chance + _LEAST_SKILL * (1 - chance):
            prior = class_prior(train, self.classes)
            if train.biases.size:
                prior = torch.from_numpy(np.log(joint_posterior(train, self.classes))).float()
            objective = Objective(_L2, prior + anchor(vectors))
            (head,) = solve_heads(vectors, train.labels, self.classes, [objective])
            self.classifier = linear_classifier(spec.network, head + anchor)
            note += "The model starts from those phrases, and the training rows correct it."
        else:
            rival = spec.using(UnlabelledHead.name)
            rival = spec.using(Auto.name, candidates="linear") if train.biases.size else rival
            self.adopt(self.fit(rival, dataset))
            note += "They do not fit these images, so the model was trained without them."
        self.findings["notes"].insert(0, note)
        with torch.no_grad():
            return float(F.cross_entropy(self.classifier(vectors), labels))


@register_method("words-adjusted", "Words, with attributes", offered=False)
class AdjustedWords(Words):
    """`Words`, with logit adjustment for the attributes."""

    version = 1
    reads_biases = True


def phrases_of(spec: RunSpec, classes: Sequence[str]) -> list[str]:
    """Give each class's phrase: the user's, or else its name."""
    given = spec.options["classes"]
    return json.loads(given) if given else [name.replace("_", " ") for name in classes]


def zero_shot_head(model: ImageText, phrases: Sequence[str]) -> Head:
    """Make the linear head that scores each class by its phrase alone."""
    weight = _SCALE * torch.from_numpy(model.captions(phrases)).float()
    return Head(weight - weight.mean(0), torch.zeros(len(weight)))


def _skill(logits: Tensor, labels: np.ndarray) -> float:
    """Score the phrases alone, as the mean of the classes' accuracies.

    A score has no natural zero, so each class's is first centred over classes of equal size.
    """
    centre = torch.stack([logits[labels == y].mean(0) for y in np.unique(labels)]).mean(0)
    return class_mean(logits - centre, labels)
