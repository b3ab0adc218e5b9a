"""`unlabelled` on vectors alone: logit adjustment, with clusters of images as the attribute."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.heads import (
    Objective,
    held_out_logits,
    linear_classifier,
    principal_axes,
    solve_heads,
    standardised,
)
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.auto import Auto
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.metrics import cross_counts, refine_groups

_CLUSTERS_PER_CLASS = (4, 8, 16)
_CLUSTERINGS = 3  # of each size
_COMPONENTS = 64
_ADJUSTED_L2 = 0.03
_LEAST_EXPLAINED = 0.02  # of the label's entropy
# The more of the label the clusters explain, the likelier that they are the class itself.
_EXPLAINED, _STRENGTH = (0.4, 0.7), (1.0, 0.4)


@register_method("unlabelled-head", offered=False)
class UnlabelledHead(Solved):
    version = 2  # the same head, with its held-out logits
    default_backbone = DINOV2
    reads_biases = False
    holds_out = True

    def solve(self, feed: Feed) -> float:
        spec = self.context.spec
        train = self.context.dataset.train
        labels = train.labels
        vectors = feed.vectors(train)
        by_cluster = np.log(
            cluster_posterior(vectors, labels, self.classes, spec.seed, train.units)
        )
        by_class = np.log(np.bincount(labels, minlength=self.classes).clip(min=0.5) / len(labels))
        explained = 1 - by_cluster[np.arange(len(labels)), labels].mean() / by_class[labels].mean()
        note = f"Clusters of similar images explain {max(explained, 0):.0%} of the label. "
        self.findings["adjusted"] = bool(_LEAST_EXPLAINED <= explained <= _EXPLAINED[1])
        if self.findings["adjusted"]:
            strength = np.interp(explained, _EXPLAINED, _STRENGTH)
            prior = torch.from_numpy(by_class + strength * (by_cluster - by_class)).float()
            task = vectors, labels, self.classes, [Objective(_ADJUSTED_L2, prior)]
            (head,) = solve_heads(*task)
            self.held_out = held_out_logits(*task, spec.seed, train.units)[0].numpy(), labels
            self.classifier = linear_classifier(spec.network, head)
            note += "The head was adjusted for the classes' sizes and for the clusters"
            if strength < 1:
                note += f" (by {strength:.0%} only, since they may be the class itself)"
            note += ". `gmbm discover` shows what lies behind them."
        else:
            plain = self.fit(spec.using(Auto.name, candidates="erm"), self.context.dataset)
            self.classifier, self.held_out = plain.classifier.cpu(), plain.held_out
            why = "That is weak evidence of a shortcut"
            if explained > _LEAST_EXPLAINED:
                why = "They may be the class itself, and adjusting for that would do harm"
            note += f"{why}, so this is plain ERM's head."
        self.findings["notes"].append(note)
        with torch.no_grad():
            return float(F.cross_entropy(self.classifier(vectors), torch.from_numpy(labels)))


def cluster_posterior(
    vectors: Tensor, labels: np.ndarray, classes: int, seed: int, units: np.ndarray | None = None
) -> np.ndarray:
    """P(y | cluster) from the members outside each image's unit, over several clusterings."""
    from sklearn.cluster import KMeans

    scaled = standardised(vectors)[0]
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
