"""Candidate shortcuts: two-sided splits of the embeddings that go with the class.

A shortcut varies within a class, and the class itself does not. So directions are found by ICA
with each class's mean removed, and then judged with the means put back.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import chdtrc, expit

from gmbm_utils.core.dataset import cross_counts
from gmbm_utils.methods.heads import principal_axes, standardised

MOST_CANDIDATES = 8
_COMPONENTS = 48
_ROWS_PER_COMPONENT = 10
_MOST_ICA_ROWS = 20_000
_LEAST_SEPARATION = 2.0  # deviations between the two sides' means
_LEAST_DIFFERENCE = 0.15  # between a class's share of a side and the other classes'
_CHANCE = 0.001  # of reporting anything when the labels are random
_MOST_OVERLAP = 0.45  # with an earlier candidate, as a correlation within the classes


@dataclass(frozen=True)
class Candidate:
    position: np.ndarray  # each image's distance from the boundary, in deviations
    separation: float
    difference: float

    @property
    def sides(self) -> np.ndarray:
        return (self.position > 0).astype(np.int64)


def candidates(vectors: torch.Tensor, labels: np.ndarray, seed: int = 0) -> list[Candidate]:
    """The splits that are clear, go with the class and differ from one another, best first."""
    found = []
    projections = _projections(vectors, labels, seed)
    for projection in projections.T:
        position, separation = _two_sides(projection)
        counts = cross_counts(labels, position > 0, (labels.max() + 1, 2))
        if separation < _LEAST_SEPARATION or counts.sum(0).min() < 5:
            continue
        difference = _difference(counts)
        if difference >= _LEAST_DIFFERENCE and _p_value(counts) < _CHANCE / projections.shape[1]:
            found.append(Candidate(position, separation, difference))
    kept: list[Candidate] = []
    for candidate in sorted(found, key=lambda c: -c.separation * c.difference):
        if all(_overlap(candidate, other, labels) < _MOST_OVERLAP for other in kept):
            kept.append(candidate)
    return kept[:MOST_CANDIDATES]


def _within_classes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, values.shape[1]))
    np.add.at(sums, labels, values)
    return values - (sums / np.bincount(labels).clip(min=1)[:, None]).astype(values.dtype)[labels]


def _projections(vectors: torch.Tensor, labels: np.ndarray, seed: int) -> np.ndarray:
    """[n, components]: the embeddings, class means and all, along each independent component."""
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    scaled = standardised(vectors)[0].numpy()
    sample = np.random.default_rng(seed).permutation(len(labels))[:_MOST_ICA_ROWS]
    residuals = _within_classes(scaled[sample], labels[sample])
    variances, axes = (x.numpy() for x in principal_axes(torch.from_numpy(residuals)))
    rank = int((variances > 1e-4 * variances[0] + 1e-9).sum())
    count = min(_COMPONENTS, rank, len(labels) // _ROWS_PER_COMPONENT)
    if count == 0:
        return scaled[:, :0]
    whitening = axes[:, :count] / np.sqrt(variances[:count])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Gaussian directions never settle
        ica = FastICA(whiten=False, random_state=seed % 2**32).fit(residuals @ whitening)
    return scaled @ (whitening @ ica.components_.T)


def _two_sides(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit two Gaussians of one variance. Gives each value's position, and their separation."""
    values = (values - values.mean()) / max(values.std(), 1e-9)
    values = values.astype(np.float64) * (1 if (values**3).mean() >= 0 else -1)
    upper = (values > 0).astype(np.float64)
    log_odds, separation = np.zeros_like(values), 0.0
    for _ in range(40):
        share = upper.mean()
        if not 1e-6 < share < 1 - 1e-6:
            return log_odds, 0.0
        high = upper @ values / upper.sum()
        low = -share * high / (1 - share)
        variance = max(1 - share * high**2 - (1 - share) * low**2, 1e-4)
        log_odds = (high - low) / variance * (values - (high + low) / 2) + np.log(
            share / (1 - share)
        )
        upper = expit(log_odds)
        separation = (high - low) / np.sqrt(variance)
    return log_odds / max(separation, 1e-9), float(separation)


def _difference(counts: np.ndarray) -> float:
    """The most by which one class's share of a side differs from that of all the others."""
    own, others = counts + 1, counts.sum(0) - counts + 1
    gaps = own[:, 1] / own.sum(1) - others[:, 1] / others.sum(1)
    return float(np.abs(gaps[counts.sum(1) >= 5]).max(initial=0))


def _p_value(counts: np.ndarray) -> float:
    """Of the G-test of independence, which small cells mislead less than they do chi-square."""
    expected = counts.sum(1, keepdims=True) * counts.sum(0) / counts.sum()
    seen = counts > 0
    statistic = 2 * (counts[seen] * np.log(counts[seen] / expected[seen])).sum()
    return float(chdtrc(len(counts) - 1, statistic))


def _overlap(one: Candidate, other: Candidate, labels: np.ndarray) -> float:
    both = _within_classes(np.column_stack([one.sides, other.sides]).astype(float), labels)
    norms = np.linalg.norm(both, axis=0).prod()
    # Two splits that no class straddles are both the class, and so the same.
    return float(abs(both[:, 0] @ both[:, 1]) / norms) if norms else 1.0
