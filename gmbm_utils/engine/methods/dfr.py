"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, ICLR 2023)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.framework.base import Method, Solved
from gmbm_utils.engine.framework.heads import Head, standardise
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.groups import ERM
from gmbm_utils.engine.networks.classifier import Classifier, Readout
from gmbm_utils.engine.networks.feed import Feed

STRENGTHS = (1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
_FEWEST_ROWS = 10  # of a group that may set the size of the samples


def _large(members: list[np.ndarray], least: int) -> list[np.ndarray]:
    return [rows for rows in members if len(rows) >= least] or [max(members, key=len)]


def balanced_rows(
    groups: np.ndarray, rng: np.random.Generator, most: int | None = None
) -> np.ndarray:
    """As many rows of each group as the smallest has, or fewer to keep within `most` in all.

    A handful of rows do not starve the other groups: they are taken as they are.
    """
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    size = min(map(len, _large(members, _FEWEST_ROWS)))
    if most:
        size = min(size, max(1, most // len(members)))
    return np.concatenate(
        [rng.choice(rows, min(size, len(rows)), replace=False) for rows in members]
    )


def _sparse_head(features: Tensor, labels: np.ndarray, classes: int, strength: float) -> Head:
    """L1 logistic regression, each class against the rest."""
    from sklearn.linear_model import LogisticRegression

    weight = torch.zeros(classes, features.shape[1])
    bias = torch.zeros(classes)
    for label in [1] if classes == 2 else range(classes):
        is_it = labels == label
        if is_it.all() or not is_it.any():
            bias[label] = 10 if is_it.all() else -10
            continue
        model = LogisticRegression(C=strength, l1_ratio=1, solver="liblinear", random_state=0)
        model.fit(features.numpy(), is_it)
        weight[label] = torch.from_numpy(model.coef_[0])
        bias[label] = float(model.intercept_[0])
    return Head(weight, bias)


def reweighted_head(
    features: Tensor,
    rows: Split,
    classes: int,
    seed: int,
    repeats: int = 20,
    most: int | None = None,
) -> Head:
    """The mean of heads fitted on balanced samples, at the strength with the best worst group."""
    rng = np.random.default_rng(seed)
    groups = rows.groups()
    scaled, mean, deviation = standardise(features)

    def head_on(some: np.ndarray, strength: float) -> Head:
        return _sparse_head(scaled[some], rows.labels[some], classes, strength)

    fitting = rows.folds(2, seed) == 0
    sample = np.flatnonzero(fitting)[balanced_rows(groups[fitting], rng, most)]

    judged = [np.flatnonzero(~fitting & (groups == group)) for group in np.unique(groups)]

    def worst_group(strength: float) -> float:
        right = head_on(sample, strength)(scaled).argmax(1).numpy() == rows.labels
        return min(
            right[each].sum() / max(len(each), 1) for each in _large(judged, _FEWEST_ROWS // 2)
        )

    strength = max(STRENGTHS, key=worst_group)
    heads = [head_on(balanced_rows(groups, rng, most), strength) for _ in range(repeats)]
    weight = torch.stack([head.weight for head in heads]).mean(0) / deviation
    return Head(weight, torch.stack([head.bias for head in heads]).mean(0) - weight @ mean)


@register_method("dfr", "DFR")
class DFR(Solved):
    """Fit the last layer again, on balanced groups of rows that the features never saw.

    A frozen trunk saw none of them. Any other network first trains with ERM, leaving out a fifth
    of the training rows unless the dataset has validation rows.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        repeats: int = 20

    options: Options
    version = 1
    reads_validation = True

    @torch.no_grad()
    def solve(self, feed: Feed) -> float:
        spec, dataset = self.context.spec, self.context.dataset
        rows = dataset.validation
        if spec.network.reads_vectors:
            rows = dataset.train.joined(rows) if rows else dataset.train
            self.classifier = Classifier(spec.network, self.classes, readout=Readout(linear=True))
        else:
            if not rows:
                aside = dataset.train.folds(5, spec.seed) == 0
                rows = dataset.train.take(aside)
                dataset = replace(dataset, train=dataset.train.take(~aside))
            with torch.enable_grad():
                self.classifier = self.fit(spec.using(ERM.name), dataset).classifier
        features = torch.cat([self.classifier.backbone(x).cpu() for x in feed.in_order(rows)])
        head = reweighted_head(features, rows, self.classes, spec.seed, self.options.repeats)
        self.classifier.head.load_state_dict(vars(head))
        return float(F.cross_entropy(head(features), torch.from_numpy(rows.labels)))
