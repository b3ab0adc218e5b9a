"""Attributes that are known on some rows only: the rest are predicted from the images."""

from dataclasses import replace

import numpy as np
import torch

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.framework.heads import Objective, held_out_logits, solve_heads
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import UNKNOWN, cross_counts

_L2 = 0.03
_LABEL_SHARE = 0.5  # of the label's log-odds; with all of them, few conflicting rows are found
_FEWEST_KNOWN = 10


def fill_attributes(dataset: Dataset, feed: Feed, seed: int) -> tuple[Dataset, list[str]]:
    """The dataset with every training attribute filled in, and how reliable each guess is."""
    if dataset.validation is not None:
        known = (dataset.validation.biases != UNKNOWN).all(1)
        dataset = replace(dataset, validation=dataset.validation.take(known))
    train, schema = dataset.train, dataset.schema
    if (train.biases != UNKNOWN).all():
        return dataset, []
    vectors = feed.vectors(train)
    biases = train.biases.copy()
    notes = []
    for j, attribute in enumerate(schema.attributes):
        known = biases[:, j] != UNKNOWN
        if known.all():
            continue
        if known.sum() < _FEWEST_KNOWN:
            raise InputError(
                f"'{attribute}' is known on {known.sum()} training rows. Label {_FEWEST_KNOWN} at "
                "least, or leave it out."
            )
        values = biases[known, j]
        count = len(schema.values[j])
        # Given what the label tells of the attribute, the head must look for the attribute itself.
        counts = cross_counts(train.labels[known], values, (len(schema.classes), count)) + 1
        prior = torch.from_numpy(np.log(counts)[train.labels]).float()
        objective = [Objective(_L2, prior[known])]
        (head,) = solve_heads(vectors[known], values, count, objective)
        biases[~known, j] = (head(vectors[~known]) + _LABEL_SHARE * prior[~known]).argmax(1)
        units = train.take(known).units
        (logits,) = held_out_logits(vectors[known], values, count, objective, seed, units)
        right = (logits + _LABEL_SHARE * prior[known]).argmax(1).numpy() == values
        unusual = prior[known].argmax(1).numpy() != values
        notes.append(
            f"'{attribute}' is known on {known.sum():,} training rows, and was predicted on "
            f"{(~known).sum():,}. Held out, the prediction is right for {right.mean():.0%} of the "
            f"known rows, and for {right[unusual].sum():,} of the {unusual.sum():,} whose value is "
            "not their class's commonest."
        )
    return dataset.with_attributes(biases), notes
