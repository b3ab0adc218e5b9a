"""FLAC: suppressing attribute-class associations (Sarridis et al., TPAMI 2025)."""

import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.batches import Batch
from gmbm_utils.methods.base import Context, masked_mean, same
from gmbm_utils.methods.regularised import Regularised


def _kernel(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=1)
    gram = unit @ unit.T
    lengths = gram.diagonal()
    squared_distance = (lengths[:, None] + lengths - 2 * gram).clamp(min=0)
    return 1 / (1 + (squared_distance + 1e-6).sqrt().sqrt())


def flac(features: Tensor, bias_features: Tensor, labels: Tensor) -> Tensor:
    """Make feature similarity follow bias dissimilarity, on pairs where label and bias disagree."""
    bias, model = _kernel(bias_features), _kernel(features)
    middle = (bias.max() + bias.min()) / 2
    pairs = (same(labels) & (bias < middle)) | (~same(labels) & (bias > middle))
    p, q = (
        (scores / ((scores * pairs).sum(1, keepdim=True) + 1e-7)).where(pairs, 1.0)
        for scores in (1 - bias, model)
    )
    return masked_mean((p - q) * (p.log() - q.log()), pairs)


class FLAC(Regularised):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.encoders = self.inherited_encoders()

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        assert self.encoders is not None
        return [flac(features, b, batch.labels) for b in self.encoders(batch.inputs).unbind(1)]
