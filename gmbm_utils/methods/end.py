"""EnD: entangling and disentangling (Tartaglione, Barbano and Grangetto, CVPR 2021)."""

import torch
from torch import Tensor

from gmbm_utils.batches import Batch
from gmbm_utils.methods.base import cosines, masked_mean, same
from gmbm_utils.methods.regularised import Regularised


def end_terms(features: Tensor, labels: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Disentangle images that share a bias value; entangle those that share only the label."""
    similarity = cosines(features)
    pairs = torch.ones_like(similarity, dtype=torch.bool).tril(-1)
    same_bias = pairs & same(bias)
    per_image = (similarity * same_bias).sum(1)
    per_value = per_image.new_zeros(int(bias.max()) + 1).index_add(0, bias, per_image)
    disentangle = per_value.abs().sum() / same_bias.sum().clamp(min=1)
    return disentangle, masked_mean((1 - similarity) / 2, pairs & same(labels) & ~same_bias)


class EnD(Regularised):
    unit_features = True

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [torch.add(*end_terms(features, batch.labels, bias)) for bias in batch.biases.T]
