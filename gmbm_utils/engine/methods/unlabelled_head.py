"""`unlabelled` on a frozen backbone: a head adjusted for guessed shortcuts, at a capped price."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.framework.base import Method, Solved
from gmbm_utils.engine.framework.heads import (
    Objective,
    held_out_logits,
    principal_axes,
    solve_heads,
    standardise,
)
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.auto import Auto
from gmbm_utils.engine.networks.classifier import Classifier, Readout
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.metrics import cross_counts, refine_groups

PRICE = 2.0  # points of the mean over classes
_SHARES = np.linspace(0, 1, 21)


class Capped(Solved):
    """ERM's model, blended with an adjusted one as far as the price allows.

    The training rows cannot tell a shortcut from fair evidence. They can tell what it costs to
    do without it.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        price: float = PRICE

    options: Options
    reads_biases = False
    holds_out = True

    def affordable_share(self, logits_at: Callable[[float], Tensor], labels: np.ndarray) -> float:
        """The adjusted model's share, from the blends' logits on held-out training rows."""
        blends = [logits_at(share) for share in _SHARES.tolist()]
        correct = np.array([logits.argmax(1).numpy() == labels for logits in blends], float)
        # What each row adds to the fall in the mean over classes.
        falls = 100 * (correct[0] - correct) / (np.bincount(labels)[labels] * len(set(labels)))
        prices = falls.sum(1)
        # The last blend that looks cheap is often just lucky, so half an error is allowed for.
        bounds = prices + np.linalg.norm(falls, axis=1) / 2
        cap, chosen = self.options.price, 0
        if cap and not torch.equal(blends[0], blends[-1]):
            chosen = int(np.cumprod(bounds <= cap).sum()) - 1
        self.held_out = blends[chosen].numpy(), labels
        self.findings |= {
            "adjusted": chosen > 0,
            "price": {
                "cap": cap,
                "share": float(_SHARES[chosen]),
                "paid": float(prices[chosen]),
                "whole": float(min(bounds.max(), 100)),
            },
        }
        return float(_SHARES[chosen])

    def held_out_loss(self) -> float:
        assert self.held_out
        logits, labels = map(torch.from_numpy, self.held_out)
        return float(F.cross_entropy(logits, labels))


_CLUSTERS_PER_CLASS = (4, 8, 16)
_CLUSTERINGS = 3  # of each size
_COMPONENTS = 64
_L2 = 0.03


@register_method("unlabelled-head", offered=False)
class UnlabelledHead(Capped):
    version = 3
    default_backbone = DINOV2
    reads_validation = True  # as ERM's head does, to choose its L2 weight

    def solve(self, feed: Feed) -> float:
        spec, train = self.context.spec, self.context.dataset.train
        vectors = feed.vectors(train)
        by_cluster = cluster_posterior(vectors, train.labels, self.classes, spec.seed, train.units)
        if self.blend(vectors, _L2, torch.from_numpy(by_cluster).log().float()):
            self.findings["notes"].append(
                "The head was adjusted for the classes' sizes, and for clusters of similar images. "
                "`gmbm discover` shows what lies behind them."
            )
        return self.held_out_loss()

    def blend(
        self, vectors: Tensor, l2: float, prior: Tensor, readout: Readout | None = None
    ) -> bool:
        """Blend ERM's head with one on `vectors` that is adjusted for `prior`, if that is cheap.

        With a `readout`, the classifier's features are ERM's vectors and then these.
        """
        spec, dataset = self.context.spec, self.context.dataset
        train = dataset.train
        plain = self.fit(spec.using(Auto.name, candidates="erm"), dataset)
        assert plain.held_out
        objective = Objective(l2, prior)
        task = vectors, train.labels, self.classes, [objective]
        theirs = torch.from_numpy(plain.held_out[0][: len(train)]).float()
        (ours,) = held_out_logits(*task, spec.seed, train.units)
        share = self.affordable_share(lambda share: theirs.lerp(ours, share), train.labels)
        self.classifier = plain.classifier.cpu()
        if not share:
            self.held_out = plain.held_out
            return False
        (head,), base = solve_heads(*task), self.classifier.head
        parts = [(1 - share) * base.weight, share * head.weight]
        weight = torch.cat(parts, dim=1) if readout else parts[0] + parts[1]
        if readout:
            self.classifier = Classifier(spec.network, self.classes, readout=readout)
        self.classifier.head.load_state_dict(
            {"weight": weight, "bias": base.bias.lerp(head.bias, share)}
        )
        return True


def cluster_posterior(
    vectors: Tensor, labels: np.ndarray, classes: int, seed: int, units: np.ndarray | None = None
) -> np.ndarray:
    """P(y | cluster) from the members outside each image's unit, over several clusterings."""
    from sklearn.cluster import KMeans

    scaled = standardise(vectors)[0]
    points = (scaled @ principal_axes(scaled)[1][:, :_COMPONENTS]).numpy()
    posteriors = []
    for number, each in enumerate(_CLUSTERS_PER_CLASS * _CLUSTERINGS):
        count = int(np.clip(each * classes, 1, max(1, min(len(labels) // 20, 256))))
        clusters = KMeans(
            count, max_iter=30, random_state=(100 * seed + number) % 2**32
        ).fit_predict(points)
        fellows = refine_groups(leaders(units, len(labels)), clusters)
        own = cross_counts(fellows, labels, (fellows.max() + 1, classes))[fellows]
        others = cross_counts(clusters, labels, (count, classes))[clusters] - own + 2 / classes
        posteriors.append(others / others.sum(1, keepdims=True))
    return np.mean(posteriors, axis=0)
