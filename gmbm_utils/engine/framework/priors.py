"""What the attributes tell of the label: the priors of logit adjustment, and groups' weights."""

import numpy as np
import torch
from torch import Tensor

from gmbm_utils.digits import sampler_weights
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.metrics import cross_counts, group_ids
from gmbm_utils.nn import log_shares_and_likelihoods


def log_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """Log P(y | b) as the batches show it, up to a constant per image: [n, classes]."""
    shares, likelihoods = log_shares_and_likelihoods(train.labels, train.biases, classes)
    prior = shares + likelihoods[np.arange(len(likelihoods)), train.biases].sum(1)
    if sampler:
        prior += np.log(sampler_weights(train.labels, train.biases, classes))
    return torch.from_numpy(prior).float()


def single_shortcut_prior(train: Split, classes: int, sampler: bool) -> Tensor:
    """Log mean_j P(y | b_j): the prior if one shortcut is visible, and we do not know which.

    The full prior multiplies the attributes' evidence. With three strong shortcuts it explains
    nearly every image, which leaves the network no gradient. This one does not grow with k.
    """
    posteriors = []
    for values in train.biases.T:
        counts = cross_counts(values, train.labels, (values.max() + 1, classes)).clip(min=0.5)
        posteriors.append((counts / counts.sum(1, keepdims=True))[values])
    prior = np.mean(posteriors, axis=0)
    if sampler:
        prior *= sampler_weights(train.labels, train.biases, classes)
    return torch.from_numpy(np.log(prior)).float()


def class_prior(train: Split, classes: int) -> Tensor:
    """Log P(y), which allows for the classes' sizes alone: [n, classes]."""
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
