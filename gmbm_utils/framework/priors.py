"""What the attributes tell of the label: the shared sampler's weights, and logit priors."""

import numpy as np
import torch
from torch import Tensor

from gmbm_utils.core.dataset import Split, cross_counts, group_ids

SAMPLER_CAP = 10.0


def _value_likelihoods(train: Split, classes: int) -> np.ndarray:
    """P(b_j | y) of each image's attribute values under every label y, as [k, n, classes]."""
    tables = []
    for values in train.biases.T:
        counts = cross_counts(values, train.labels, (values.max() + 1, classes))
        # Half a count for a pair never seen keeps its logarithm finite.
        tables.append((np.maximum(counts, 0.5) / np.maximum(counts.sum(0), 1))[values])
    return np.stack(tables)


def sampler_weights(train: Split, classes: int) -> np.ndarray:
    """w(y, b) = max_j 1 / P(b_j | y), capped, for each image under every label: [n, classes]."""
    weights = 1 / _value_likelihoods(train, classes).min(0)
    smallest = weights[np.arange(len(train)), train.labels].min()
    return weights.clip(max=SAMPLER_CAP * smallest)


def log_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """log P(y | b) as the batches show it, up to a constant per image: [n, classes].

    The attributes are taken as independent within a class.
    """
    frequencies = np.bincount(train.labels, minlength=classes).clip(min=0.5) / len(train)
    prior = np.log(frequencies) + np.log(_value_likelihoods(train, classes)).sum(0)
    if sampler:
        prior += np.log(sampler_weights(train, classes))
    return torch.from_numpy(prior).float()


def single_shortcut_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """log mean_j P(y | b_j): the prior if one shortcut is visible, and we do not know which.

    The full prior multiplies the attributes' evidence. With three strong shortcuts it explains
    nearly every image, which leaves the network no gradient. This one does not grow with k.
    """
    posteriors = []
    for values in train.biases.T:
        counts = cross_counts(values, train.labels, (values.max() + 1, classes)).clip(min=0.5)
        posteriors.append((counts / counts.sum(1, keepdims=True))[values])
    prior = np.mean(posteriors, axis=0) * (sampler_weights(train, classes) if sampler else 1)
    return torch.from_numpy(np.log(prior)).float()


def class_prior(train: Split, classes: int) -> Tensor:
    """log P(y), which allows for the classes' sizes alone: [n, classes]."""
    shares = np.bincount(train.labels, minlength=classes).clip(min=0.5) / len(train)
    return torch.from_numpy(np.log(shares)).float().expand(len(train), -1)


def joint_posterior(train: Split, classes: int) -> np.ndarray:
    """P(y | b) from the counts of each combination of values, plus one: [n, classes]."""
    values = group_ids(train.biases)
    counts = cross_counts(values, train.labels, (values.max() + 1, classes)) + 1
    return (counts / counts.sum(1, keepdims=True))[values]


def group_weights(train: Split) -> Tensor:
    """1 / (the size of its joint group + 5) for each image, scaled to a mean of 1."""
    groups = train.groups()
    weights = 1 / (np.bincount(groups)[groups] + 5)
    return torch.from_numpy(weights / weights.mean()).float()
