"""`words`, which is ours: a linear head that is told in phrases what matters, and what does not."""

import json
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.core.dataset import Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import DINOV2, Option
from gmbm_utils.datasets import BENCHMARKS
from gmbm_utils.framework import tagging
from gmbm_utils.framework.base import Method, Solved
from gmbm_utils.framework.heads import Head, Objective, linear_classifier, regress, solve_heads
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.priors import joint_posterior
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.models.feed import Feed
from gmbm_utils.models.image_text import ImageText

_L2, _RIDGE = 0.03, 0.1
_STRENGTHS = (1.3, 1.0, 0.5)
_MOST_LOST = 0.05
_LOGIT_SPREAD = 2.0  # about that of a usual head
_LEAST_SKILL = 0.4  # of the way from chance to perfect, for the phrases to be followed


@register_method("words", "Words", offered=False)
class Words(Solved):
    """One head copies how well each class's phrase fits, which a shortcut hardly moves.

    Another is adjusted for how well the attributes' phrases fit. The model is their mean.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        classes: str = ""  # JSON: a phrase for each
        attributes: str = "[]"  # JSON: the phrases of each
        sample: int = tagging.SAMPLE
        text_model: str = ""
        text_weights: str = ""  # their digest, so that a changed folder trains again

    options: Options
    version = 1
    default_backbone = DINOV2
    reads_biases = False

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        if source := BENCHMARKS.get(setup.base.data.name):
            phrases = {name: json.dumps(x) for name, x in source.phrases.items()}
            options = {**phrases, **options}
        return super().stages(setup, **options)

    def solve(self, feed: Feed) -> float:
        train, files = self.context.dataset.train, self.context.dataset.images.files
        phrases = json.loads(self.options.classes or "[]")
        if not (files and self.context.spec.network.reads_vectors and len(phrases) == self.classes):
            raise InputError(
                "words needs photographs, a frozen backbone and a phrase for each class."
            )
        is_exact = self.context.spec.network.is_exact(is_scored=False)
        model = ImageText(feed.cache, self.options.text_model, is_exact)
        sample = tagging.sample_of(files, train.rows, self.options.sample)
        seen = tagging.seen_by(model, files, train.rows[sample])
        vectors, labels = feed.vectors(train), torch.from_numpy(train.labels)

        def scores(phrases: list[str]) -> Tensor:
            found = torch.from_numpy(tagging.scores(model, seen, phrases)).float()
            return found - found.mean(1, keepdim=True)

        fits = scores(phrases)
        skill = _class_mean(_balanced(fits, labels[sample], self.classes)(fits), labels[sample])
        is_followed = skill >= 1 / self.classes + _LEAST_SKILL * (1 - 1 / self.classes)
        tags = [scores(each) for each in json.loads(self.options.attributes)]
        adjusted = self._adjusted(vectors, self._prior(vectors, sample, tags))

        def is_sound(head: Head) -> bool:
            """One that does far worse than the phrases themselves has lost the class too."""
            return _class_mean(head(vectors), labels) >= skill - _MOST_LOST

        copies = list(filter(is_sound, self._copies(vectors, sample, fits))) if is_followed else []
        heads = [_mean(copies, vectors)] if copies else []
        if len(adjusted) > 1 or not heads:
            heads.append(next(filter(is_sound, adjusted), adjusted[-1]))
        head = _mean(heads, vectors)
        self.classifier = linear_classifier(self.context.spec.network, head)
        self.findings["notes"].append(
            f"From the classes' phrases alone, {model.name} gets {skill:.0%} of {len(sample):,} "
            "training images right, as a mean over the classes. "
            + (
                "The head follows those phrases."
                if copies
                else "A head cannot follow them well, so they were not used: try others."
            )
        )
        return float(F.cross_entropy(head(vectors), labels))

    def _copies(self, vectors: Tensor, sample: np.ndarray, fits: Tensor) -> list[Head]:
        """One over all rows, and one within the classes, where a shortcut explains nothing."""
        labels = torch.from_numpy(self.context.dataset.train.labels)
        members = F.one_hot(labels[sample], self.classes).float()
        shares = members / members.sum(0).clamp(min=1)
        seen = vectors[sample]
        within = seen - members @ (shares.T @ seen), fits - members @ (shares.T @ fits)
        heads = [regress(seen, fits, _RIDGE), regress(*within, _RIDGE)]
        lines = [_balanced(head(vectors), labels, self.classes) for head in heads]
        return [
            Head(line.weight @ x.weight, line(x.bias)) for line, x in zip(lines, heads, strict=True)
        ]

    def _adjusted(self, vectors: Tensor, prior: Tensor | None) -> list[Head]:
        """From the most strongly adjusted head to one that only allows for the classes' sizes."""
        labels = self.context.dataset.train.labels
        sizes = torch.from_numpy(np.bincount(labels, minlength=self.classes)).clamp(min=0.5).log()
        priors = [] if prior is None else [x * prior + max(1 - x, 0) * sizes for x in _STRENGTHS]
        objectives = [Objective(_L2, x) for x in (*priors, sizes.expand(len(labels), -1))]
        return solve_heads(vectors, labels, self.classes, objectives)

    def _prior(self, vectors: Tensor, sample: np.ndarray, tags: list[Tensor]) -> Tensor | None:
        """log P(y | the attributes' scores). Those of the sample are spread to the other rows."""
        if not tags:
            return None
        known = torch.cat(tags, dim=1)
        every = regress(vectors[sample], known, _RIDGE)(vectors)
        every[sample] = known
        labels = self.context.dataset.train.labels
        (head,) = solve_heads(every, labels, self.classes, [Objective(1 / len(labels))])
        return head(every).log_softmax(1)


@register_method("described", "Words, with attributes", offered=False)
class Described(Words):
    """The same, where the attributes are given."""

    version = 1
    reads_biases = True

    def _prior(self, vectors: Tensor, sample: np.ndarray, tags: list[Tensor]) -> Tensor | None:
        train: Split = self.context.dataset.train
        return torch.from_numpy(np.log(joint_posterior(train, self.classes))).float()


def _class_mean(logits: Tensor, labels: Tensor) -> float:
    right = (logits.argmax(1) == labels).float()
    return float(torch.stack([right[labels == y].mean() for y in labels.unique()]).mean())


def _balanced(scores: Tensor, labels: Tensor, classes: int) -> Head:
    """One scale, and an offset for each class, that suit classes of equal size."""
    scale = 1 / (scores - scores.mean(0)).std().clamp(min=1e-9)
    means = (
        F.one_hot(labels, classes).float().T
        @ scores
        / labels.bincount(minlength=classes).clamp(min=1)[:, None]
    )
    return Head(scale * torch.eye(classes), -scale * means[labels.unique()].mean(0))


def _mean(heads: list[Head], vectors: Tensor) -> Head:
    """Each counts alike, however sure of itself it is."""
    logits = [head(vectors) - head(vectors).mean(1, keepdim=True) for head in heads]
    shares = [_LOGIT_SPREAD / len(heads) / (z - z.mean(0)).std().clamp(min=1e-9) for z in logits]
    weights = torch.stack([share * head.weight for share, head in zip(shares, heads, strict=True)])
    biases = torch.stack([share * head.bias for share, head in zip(shares, heads, strict=True)])
    return Head(weights.sum(0), biases.sum(0))
