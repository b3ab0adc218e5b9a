"""Candidate shortcuts: two-sided splits of the embeddings that go with the class.

A shortcut varies within a class, and the class itself does not. So directions are first found by
ICA with each class's mean removed. Each is then turned until the images fall most clearly into two
sides along it. Natural things, such as hair or a wall, have no such sides, so each kind of patch is
a candidate too.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import chdtrc, chdtri, expit, logit, ndtri

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.framework.heads import principal_axes, standardise
from gmbm_utils.metrics import cross_counts
from gmbm_utils.tools.discover import description

MOST_CANDIDATES = 8
_COMPONENTS = 48
SPLITS_OF_A_VIEW = _COMPONENTS + 2 * MOST_CANDIDATES
_SHARPENED_IN = 192  # principal components
_TURNS = 15
_ROWS_PER_COMPONENT = 6
_MOST_ICA_ROWS = 20_000
_LEAST_SEPARATION = 4.0  # deviations between the sides; one cloud cut in two gives about 3.3
_LEAST_ALONG = 3.0  # a direction that was named beforehand needs less
_DEPTH = 0.25  # of the separation; the middle of a side lies at a half
_CLEAR = 8.0  # more separation than this makes a candidate no better
_LEAST_DIFFERENCE = 0.15  # between a class's share of a side and the other classes'
_FEWEST_CONFLICTS = 5  # a split that no class straddles is only the classes
_CHANCE = 0.001  # of reporting anything when the labels are random
_OF_THE_SUBJECT, _VAGUE = 0.6, 0.35
_CRISP = 6.0
MOST_OVERLAP = 0.45  # with an earlier candidate, as a correlation within the classes
_MOST_OVERLAP_OF_A_KIND = 0.65


@dataclass(frozen=True)
class Candidate:
    """A split of the images in two, by a boundary in one view's vectors."""

    position: np.ndarray  # each image's distance from the boundary, in deviations
    separation: float
    difference: float
    view: int = 0  # which of the views it was found in
    weight: np.ndarray | None = None  # with `offset`, from that view's vector to a position
    offset: float = 0.0
    goes_with_class: bool = True  # if not, it goes with a model's guesses
    kind: int | None = None  # of patch, if side B is the images that have it
    is_inner: bool = False  # whether that kind is the subject's
    was_searched: bool = False  # whether its direction was searched for, and not named beforehand

    def positions(self, vectors: np.ndarray) -> np.ndarray:
        """Place other images along this split."""
        return vectors @ self.weight + self.offset

    @property
    def sides(self) -> np.ndarray:
        return (self.position > 0).astype(np.int64)

    @property
    def is_deep(self) -> np.ndarray:
        """Whether each image is plainly on its side."""
        return np.abs(self.position) >= _DEPTH * min(self.separation, _CLEAR)


def candidates(
    views: Sequence[torch.Tensor],
    labels: np.ndarray,
    seed: int = 0,
    units: np.ndarray | None = None,
    guesses: np.ndarray | None = None,
    proposed: Sequence[Candidate] = (),
    ranked: Callable[[list[Candidate]], list[Candidate]] | None = None,
) -> list[Candidate]:
    """The splits of any view that are clear, go with the class and differ, best first.

    With a model's `guesses`, a split may go with those instead, as it does in a balanced test set.
    Splits that were `proposed` in other ways compete with them. Of two that overlap, the one that
    is `ranked` first is kept.
    """
    splits = [
        replace(split, view=view, was_searched=True)
        for view, vectors in enumerate(views)
        for split in _splits(vectors, labels, seed, guesses)
        if split.separation >= _LEAST_SEPARATION
    ]
    tests = len(views) * SPLITS_OF_A_VIEW + len(proposed)
    # One subject's rows go together anyway, so only one of them counts as evidence.
    independent = np.unique(leaders(units, len(labels)))

    def difference(classes: np.ndarray, sides: np.ndarray) -> float:
        counts = cross_counts(classes, sides, (classes.max() + 1, 2))
        evidence = cross_counts(classes[independent], sides[independent], counts.shape)
        is_sure = np.ptp(classes) and _p_value(evidence) < _CHANCE / tests
        return gap if is_sure and (gap := _difference(counts)) >= _LEAST_DIFFERENCE else 0.0

    found = []
    for split in (*splits, *proposed):
        counts = cross_counts(labels, split.sides, (labels.max() + 1, 2))
        if counts.min(1).sum() < _FEWEST_CONFLICTS:
            continue
        if gap := difference(labels, split.sides):
            found.append(replace(split, difference=gap))
        elif guesses is not None and (gap := difference(guesses, split.sides)):
            found.append(replace(split, difference=gap, goes_with_class=False))
    kept: list[Candidate] = []
    for candidate in ranked(found) if ranked else sorted(found, key=_clarity, reverse=True):
        if not any(_repeats(candidate, other, labels) for other in kept):
            kept.append(candidate)
    return kept[: MOST_CANDIDATES if guesses is None else 3 * MOST_CANDIDATES]


def _repeats(candidate: Candidate, earlier: Candidate, labels: np.ndarray) -> bool:
    """Whether a candidate overlaps an earlier one too much to be shown.

    A crisp split often holds just the plainest images of a kind, which then still tells more.
    """
    is_wider = candidate.kind is not None and earlier.kind is None
    most = _MOST_OVERLAP_OF_A_KIND if is_wider else MOST_OVERLAP
    return overlap(candidate.sides, earlier.sides, labels) >= most


def _clarity(candidate: Candidate) -> float:
    """Score a candidate for ranking, by its separation and its tie to the class.

    Less for what may well be the class: the subject's kinds, and vague likenesses of it.
    """
    weight = _OF_THE_SUBJECT if candidate.is_inner else 1
    if candidate.was_searched and candidate.separation < _CRISP and candidate.difference > 0.5:
        weight = _VAGUE
    return weight * candidate.difference * (min(candidate.separation, _CLEAR) - 1.5)


def of_kinds(amounts: np.ndarray, is_inner: np.ndarray, view: int) -> list[Candidate]:
    """Make a candidate of each kind of patch.

    A natural thing comes in all amounts, so these need no clear sides.
    """
    every = _cuts(amounts, np.eye(amounts.shape[1]), view)
    return [replace(x, kind=kind, is_inner=is_inner[kind]) for kind, x in every.items()]


def _cuts(vectors: np.ndarray, axes: np.ndarray, view: int) -> dict[int, Candidate]:
    """Make a candidate of each axis along which the images fall into two clusters."""
    found = {}
    for number, (axis, column) in enumerate(zip(axes, axes @ vectors.T, strict=True)):
        position, separation = cut(column)
        if separation:
            scale = position.std() / column.std()
            offset = float(position.mean() - scale * column.mean())
            found[number] = Candidate(position, separation, 0.0, view, scale * axis, offset)
    return found


def along(vectors: np.ndarray, axes: np.ndarray, labels: np.ndarray, view: int) -> list[Candidate]:
    """The clear splits along given directions [k, d], such as a measured property or a phrase."""
    found = []
    for split in _cuts(vectors, axes, view).values():
        # Along a mere trace of the class, the rows on the unusual side lie just across the line.
        is_deep = split.is_deep[description.conflicting(split.sides, labels)]
        if split.separation >= _LEAST_ALONG and is_deep.sum() > len(is_deep) / 2:
            found.append(split)
    return found


def cut(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Each value's distance from the line between two clusters, and theirs, in deviations."""
    if not np.ptp(values) > 1e-9:
        return np.zeros(len(values)), 0.0
    positions, separations = _two_sides(values[:, None].astype(float))
    return positions[:, 0], float(separations[0])


def least_difference(labels: np.ndarray) -> float:
    """Compute the difference of shares, in points, that is found with a power of 80%."""
    sizes = np.bincount(labels)
    smallest = sizes[sizes > 0].min()
    needed = np.sqrt(chdtri(np.count_nonzero(sizes) - 1, _CHANCE / (2 * _COMPONENTS))) + ndtri(0.8)
    gap = needed * 0.5 * np.sqrt(1 / smallest + 1 / (len(labels) - smallest))
    return 100 * float(np.clip(gap, _LEAST_DIFFERENCE, 1))


def _splits(
    vectors: torch.Tensor, labels: np.ndarray, seed: int, guesses: np.ndarray | None
) -> list[Candidate]:
    """Find candidates by ICA within the classes, and sharpen each with a Gaussian mixture."""
    scaled, mean, deviation = (x.numpy() for x in standardise(vectors))
    whitening = _whitening(scaled, _SHARPENED_IN)
    whitened = scaled @ whitening
    independent = _independent_components(scaled, labels, seed)
    if not independent.size:
        return []
    # With few images ICA is unsteady, and a plain shortcut lies along a leading axis anyway.
    leads = [independent, whitened[:, :MOST_CANDIDATES]]
    if guesses is not None and (guesses != labels).any():
        # So does the direction that tells a class's images apart by what the model calls them.
        mistaken = np.unique(guesses[guesses != labels])[:MOST_CANDIDATES]
        pulls = within_classes((guesses[:, None] == mistaken).astype(np.float32), labels)
        leads.append(
            whitened @ (whitened.T @ pulls) - np.square(whitened).sum(1, keepdims=True) * pulls
        )
    starts = _two_sides(np.column_stack(leads))[0] > 0
    positions, separations, directions = _fit_mixtures(whitened, starts.astype(np.float32))
    weights = (whitening @ directions).T / deviation
    return [
        Candidate(
            position, float(separation), 0.0, 0, weight, float(position.mean() - weight @ mean)
        )
        for position, separation, weight in zip(positions.T, separations, weights, strict=True)
    ]


def _fit_mixtures(
    whitened: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """EM for two Gaussians with one covariance, from each column of `upper` at once."""
    lengths = np.square(whitened).sum(1, keepdims=True)
    for _ in range(_TURNS):
        centred = upper - upper.mean(0)
        directions = whitened.T @ centred
        # Without its own part in the direction, an image cannot hold itself on a side.
        projections = whitened @ directions - lengths * centred
        positions, separations = _two_sides(projections, upper, steps=3)
        upper = expit(positions * separations)
    return positions, separations, directions * positions.std(0) / projections.std(0).clip(min=1e-9)


def _whitening(centred: np.ndarray, most: int) -> np.ndarray:
    """[d, r]: onto the leading principal axes, in deviations. Few rows allow few axes."""
    variances, axes = (x.numpy() for x in principal_axes(torch.from_numpy(centred)))
    rank = int((variances > 1e-4 * variances[0] + 1e-9).sum())
    count = min(most, rank, len(centred) // _ROWS_PER_COMPONENT)
    return axes[:, :count] / np.sqrt(variances[:count])


def within_classes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, values.shape[1]))
    np.add.at(sums, labels, values)
    return values - (sums / np.bincount(labels).clip(min=1)[:, None]).astype(values.dtype)[labels]


def _independent_components(scaled: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """[n, components]: the embeddings, class means and all, along each independent component."""
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    sample = np.random.default_rng(seed).permutation(len(labels))[:_MOST_ICA_ROWS]
    residuals = within_classes(scaled[sample], labels[sample])
    whitening = _whitening(residuals, _COMPONENTS)
    if not whitening.size:
        return scaled[:, :0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Gaussian directions never settle
        ica = FastICA(whiten=False, random_state=seed % 2**32).fit(residuals @ whitening)
    return scaled @ (whitening @ ica.components_.T)


def _two_sides(
    values: np.ndarray, upper: np.ndarray | None = None, steps: int = 30
) -> tuple[np.ndarray, np.ndarray]:
    """Fit two Gaussians of one variance to each column: the positions, and the separations."""
    values = (values - values.mean(0)) / values.std(0).clip(min=1e-9)
    weights = (values > 0).astype(values.dtype) if upper is None else upper
    for _ in range(steps):
        share = weights.mean(0).clip(1e-4, 1 - 1e-4)
        high = (weights * values).mean(0) / share
        low = -share * high / (1 - share)
        deviation = np.sqrt((1 - share * high**2 - (1 - share) * low**2).clip(min=1e-4))
        separations = ((high - low) / deviation).clip(min=1e-3)
        positions = (values - (high + low) / 2) / deviation + logit(share) / separations
        weights = expit(positions * separations)
    return positions, separations


def _difference(counts: np.ndarray) -> float:
    """The most by which one class's share of a side differs from that of all the others."""
    own, others = counts + 1, counts.sum(0) - counts + 1
    gaps = own[:, 1] / own.sum(1) - others[:, 1] / others.sum(1)
    return float(np.abs(gaps[counts.sum(1) >= 5]).max(initial=0))


def _p_value(counts: np.ndarray) -> float:
    """Compute the G-test of independence, which small cells mislead less than chi-square."""
    expected = counts.sum(1, keepdims=True) * counts.sum(0) / counts.sum()
    seen = counts > 0
    statistic = 2 * (counts[seen] * np.log(counts[seen] / expected[seen])).sum()
    return float(chdtrc(np.count_nonzero(counts.sum(1)) - 1, statistic))


def overlap(one: np.ndarray, other: np.ndarray, labels: np.ndarray) -> float:
    """The size of two columns' correlation within the classes."""
    both = within_classes(np.column_stack([one, other]).astype(float), labels)
    return float(abs(both[:, 0] @ both[:, 1]) / np.linalg.norm(both, axis=0).prod().clip(min=1e-9))
