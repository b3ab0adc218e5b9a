"""FairKL's released regulariser with cross-entropy (Barbano et al., ICLR 2023)."""

from torch import Tensor

from gmbm_utils.batches import Batch
from gmbm_utils.methods.base import cosines, masked_mean, same
from gmbm_utils.methods.regularised import Regularised


def fairkl(features: Tensor, labels: Tensor, bias: Tensor, kappa: float = 1.0) -> Tensor:
    """Match the similarities of pairs that share a bias value to those of pairs that do not."""
    similarity, positive, aligned = cosines(features), same(labels), same(bias)
    sets = (positive & aligned, positive & ~aligned, ~positive & aligned, ~positive & ~aligned)
    pa, pc, na, nc = (masked_mean(similarity, members) for members in sets)
    # The small term keeps the gradient finite when a set is empty.
    spa, spc, sna, snc = (((similarity * members).var() + 1e-16).sqrt() for members in sets)
    return (pa - pc) ** 2 + (na - nc) ** 2 - pc + na + kappa * ((spa - spc) ** 2 + (sna - snc) ** 2)


class FairKL(Regularised):
    unit_features = True

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        return [fairkl(features, batch.labels, bias) for bias in batch.biases.T]
