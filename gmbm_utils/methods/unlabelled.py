"""`unlabelled`, which is ours: guess the shortcuts from images and classes, and adjust for them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.core.dataset import Split, cross_counts
from gmbm_utils.core.settings import DINOV2, Option
from gmbm_utils.losses import adjusted_cross_entropy, generalised_cross_entropy, swap_some
from gmbm_utils.methods.base import Method, Solved
from gmbm_utils.methods.heads import (
    Objective,
    held_out_logits,
    linear_classifier,
    principal_axes,
    solve_heads,
    standardised,
)
from gmbm_utils.methods.pipelines import Setup
from gmbm_utils.methods.priors import sampler_weights, single_shortcut_prior
from gmbm_utils.methods.registry import register_method
from gmbm_utils.methods.spec import RunSpec
from gmbm_utils.models.feed import Batch, Feed

_SIDE = 28  # of the grid from which a weak model sees a twentieth
_WEAK_STEPS = 400
_STRONG_SHORTCUT = 0.8  # how far from chance to perfect a weak model must get
_FEWEST_CONFLICTS = 10
_CLUSTERS_PER_CLASS = (4, 8, 16)
_CLUSTERINGS = 3  # of each size
_COMPONENTS = 64
_ADJUSTED_L2 = 0.03
_PLAIN_L2 = (0.1, 0.03, 0.01, 0.003, 0.001)
_LEAST_INFORMATION = 0.02  # the share of the label's entropy that the clusters must explain
_LEANS_BELOW = 0.5  # ERM's held-out accuracy on a class's conflicting images


@register_method("unlabelled", "Unlabelled")
class Unlabelled(Method):
    """From scratch: what a model too weak to see the class gets right must be a shortcut.

    The weak models' guesses stand for the attributes in the sampler and the prior, and feature
    statistics are swapped as in GMBM+.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        weak_models: int = 4
        swap_share: float = 0.75

    options: Options
    default_backbone = DINOV2
    reads_biases = False
    splits_over_processes = False  # donors come from the process's own share

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        if setup.base.network.reads_vectors:
            return setup.base.using(UnlabelledHead.name, None, **options)
        return super().stages(setup, **options)

    def prepare(self, feed: Feed) -> None:
        train = self.context.dataset.train
        guesses = weak_guesses(feed, train, self.classes, self.options.weak_models)
        right = guesses == train.labels[:, None]
        chance = np.bincount(train.labels).max() / len(train)
        strong = right.mean(0) - chance >= _STRONG_SHORTCUT * (1 - chance)
        conflicts = int((~right[:, strong]).any(1).sum())
        self._guessed = replace(train, biases=guesses[:, strong])
        self.findings["adjusted"] = conflicts >= _FEWEST_CONFLICTS
        note = (
            f"A linear model on a twentieth of the pixels gets {right.mean(0).max():.1%} of the "
            "training images right. "
        )
        prior = torch.zeros(len(train), self.classes)
        if self.findings["adjusted"]:
            prior = single_shortcut_prior(self._guessed, self.classes, True)
            note += (
                f"What it sees was taken for a shortcut: the {conflicts:,} images that such models "
                "miss were drawn more often, and colour and texture were swapped between images. "
                "If those are your classes, use --method erm."
            )
        elif strong.any():
            note += "Too few images contradict it to learn anything else, so this is plain ERM."
        else:
            note += "That is weak evidence of a shortcut, so this is plain ERM."
        self.prior = nn.Buffer(prior.to(feed.device), persistent=False)
        self.findings["notes"].append(note)

    def sampling_weights(self) -> np.ndarray | None:
        if not self.findings["adjusted"]:
            return None
        labels = self._guessed.labels
        return sampler_weights(self._guessed, self.classes)[np.arange(len(labels)), labels]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        swaps = self.findings["adjusted"] and not self.context.spec.network.pretrained
        features = swap_some(
            self.classifier.backbone, batch.inputs, self.options.swap_share if swaps else 0
        )
        return {
            "loss": adjusted_cross_entropy(
                self.logits(features), self.prior[batch.index], batch.labels
            )
        }


def weak_guesses(feed: Feed, train: Split, classes: int, models: int) -> np.ndarray:
    """[n, models]: the classes given by linear models that each see a twentieth of the pixels."""
    places = torch.rand(models, _SIDE**2).argsort(1)[:, : _SIDE**2 // 20]

    def seen(inputs: Tensor) -> Tensor:
        pixels = F.adaptive_avg_pool2d(inputs[:, :3], _SIDE).flatten(2).cpu()
        return pixels[:, :, places].permute(2, 0, 1, 3).flatten(2)

    values = torch.cat([seen(inputs) for inputs in feed.in_order(train)], dim=1)
    values -= values.mean(1, keepdim=True)
    values /= values.std(1, keepdim=True).clamp(min=1e-3)
    labels = torch.from_numpy(train.labels)
    weight = torch.zeros(models, values.shape[2], classes, requires_grad=True)
    bias = torch.zeros(models, 1, classes, requires_grad=True)
    optimiser = torch.optim.Adam([weight, bias], 0.02)
    for index in torch.randint(len(train), (_WEAK_STEPS, 256)):
        logits = values[:, index] @ weight + bias
        optimiser.zero_grad()
        generalised_cross_entropy(logits.flatten(0, 1), labels[index].repeat(models)).backward()
        optimiser.step()
    return (values @ weight + bias).argmax(2).T.numpy()


@register_method("unlabelled-head", offered=False)
class UnlabelledHead(Solved):
    """On a frozen trunk: logit adjustment, with clusters of the embeddings as the attribute."""

    default_backbone = DINOV2
    reads_biases = False

    def solve(self, feed: Feed) -> float:
        spec = self.context.spec
        train = self.context.dataset.train
        labels = torch.from_numpy(train.labels)
        vectors = feed.vectors(train)
        plain = [Objective(l2) for l2 in _PLAIN_L2]
        logits = held_out_logits(vectors, train.labels, self.classes, plain, spec.seed)
        best = int(torch.stack([F.cross_entropy(z, labels) for z in logits]).argmin())
        posterior = cluster_posterior(vectors, train.labels, self.classes, spec.seed)
        adjusted, note = _evidence(posterior, train.labels, logits[best].argmax(1).numpy())
        self.findings["adjusted"] = adjusted
        self.findings["notes"].append(note)
        objective = Objective(_ADJUSTED_L2, torch.from_numpy(posterior).log().float())
        (head,) = solve_heads(
            vectors, train.labels, self.classes, [objective if adjusted else plain[best]]
        )
        self.classifier = linear_classifier(spec.network, head)
        return float(F.cross_entropy(head(vectors), labels))


def cluster_posterior(vectors: Tensor, labels: np.ndarray, classes: int, seed: int) -> np.ndarray:
    """P(y | cluster) from each image's fellow members, averaged over several clusterings."""
    from sklearn.cluster import KMeans

    scaled = standardised(vectors)[0]
    points = (scaled @ principal_axes(scaled)[1][:, :_COMPONENTS]).numpy()
    own = np.eye(classes)[labels]
    posteriors = []
    for number, each in enumerate(_CLUSTERS_PER_CLASS * _CLUSTERINGS):
        count = int(np.clip(each * classes, 1, max(1, min(len(labels) // 20, 256))))
        clusters = KMeans(
            count, max_iter=30, random_state=(100 * seed + number) % 2**32
        ).fit_predict(points)
        others = cross_counts(clusters, labels, (count, classes))[clusters] - own + 2 / classes
        posteriors.append(others / others.sum(1, keepdims=True))
    return np.mean(posteriors, axis=0)


def _evidence(
    posterior: np.ndarray, labels: np.ndarray, predictions: np.ndarray
) -> tuple[bool, str]:
    """Whether the clusters go with the class, and ERM's held-out `predictions` lean on them."""
    shares = np.bincount(labels, minlength=posterior.shape[1]) / len(labels)
    own = posterior[np.arange(len(labels)), labels]
    explained = 1 - np.log(own).mean() / np.log(shares[labels]).mean()
    note = f"Clusters of similar images explain {max(explained, 0):.0%} of the label. "
    if explained < _LEAST_INFORMATION:
        return False, note + "That is weak evidence of a shortcut, so this is plain ERM."
    conflicting = own < shares[labels]
    groups = [conflicting & (labels == label) for label in np.unique(labels)]
    accuracies = [(predictions == labels)[g].mean() for g in groups if g.sum() >= _FEWEST_CONFLICTS]
    if not accuracies:
        return False, note + "Too few images contradict them to learn from, so this is plain ERM."
    note += (
        f"On one class's images that lie among other classes, ERM is right {min(accuracies):.0%} "
        "of the time. "
    )
    if min(accuracies) >= _LEANS_BELOW:
        return False, note + "It does not lean on the clusters, so this is plain ERM."
    return True, note + "The head was adjusted for them; `gmbm discover` shows what they may be."
