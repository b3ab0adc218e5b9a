"""Stage 1, Adaptive Bias-Integrated Learning, and its relatives that also use bias encoders."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.batches import Batch
from gmbm_utils.methods.base import Context, Method
from gmbm_utils.models import feature_width


def attention(features: Tensor, bias_features: Tensor, fusion: str = "softmax") -> Tensor:
    """The weights alpha [n, k] of bias features [n, k, d] (Eqs. S2, S4 and S6)."""
    if fusion == "mean":
        return torch.full_like(bias_features[..., 0], 1 / bias_features.shape[1])
    if fusion == "scaled":
        return features.norm(dim=1, keepdim=True) / bias_features.norm(dim=2).clamp(min=1e-6)
    similarity = F.cosine_similarity(features[:, None], bias_features, dim=2)
    return (-similarity if fusion == "negative" else similarity).softmax(dim=1)


def fuse(features: Tensor, bias_features: Tensor, weights: Tensor) -> Tensor:
    """h' = h + sum_j alpha_j b_j (Algorithm 1, line 7)."""
    return features + (weights[..., None] * bias_features).sum(dim=1)


@torch.no_grad()
def geometry(features: Tensor, bias_features: Tensor) -> dict[str, Tensor]:
    """Mean norms and cosines of a batch, for Table S5. Attributes are numbered from 1."""
    vectors = torch.cat([features[:, None], bias_features], dim=1).float()
    norms = vectors.norm(dim=2)
    unit = vectors / norms.clamp(min=1e-6)[..., None]
    mean_norms, mean_cosines = norms.mean(0), torch.einsum("nid,njd->ij", unit, unit) / len(unit)
    numbers = range(1, vectors.shape[1])
    return {
        "norm": mean_norms[0],
        **{f"norm_{j}": mean_norms[j] for j in numbers},
        **{f"cosine_{j}": mean_cosines[0, j] for j in numbers},
        **{f"cosine_{i}_{j}": mean_cosines[i, j] for i, j in itertools.combinations(numbers, 2)},
    }


class _BiasHeads(nn.Module):
    """L_bias: the summed cross-entropy of a linear head on each encoder (Algorithm 1, line 9)."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        width, sizes = feature_width(context.spec.network), context.dataset.schema.cardinalities
        self.each = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, bias_features: Tensor, biases: Tensor) -> Tensor:
        losses = [
            F.cross_entropy(head(bias_features[:, j]), biases[:, j])
            for j, head in enumerate(self.each)
        ]
        return torch.stack(losses).sum()


class PretrainEncoders(Method):
    """Bias classifiers alone, for the methods that use them frozen. Its classifier is untrained."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.freeze(self.classifier)
        self.encoders, self.bias_heads = self.new_encoders(), _BiasHeads(context)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.encoders is not None
        return {"loss": self.bias_heads(self.encoders(batch.inputs), batch.biases)}


class ABIL(Method):
    """The head reads h plus the weighted bias features, so h gains nothing by copying them."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # BAdd has no options: it is the plain mean of frozen encoders.
        self.fusion = self.options.get("fusion", "mean")
        joint = self.options.get("encoders") == "joint"
        self.encoders = self.new_encoders() if joint else self.inherited_encoders()
        self.bias_heads = _BiasHeads(context) if joint else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.encoders is not None
        features, bias_features = (
            self.classifier.backbone(batch.inputs),
            self.encoders(batch.inputs),
        )
        weights = attention(features, bias_features, self.fusion)
        logits = self.classifier.head(fuse(features, bias_features, weights))
        main = F.cross_entropy(logits, batch.labels)
        record = {"loss": main, "main_loss": main, **geometry(features, bias_features)}
        record |= {f"attention_{j}": mean for j, mean in enumerate(weights.detach().mean(0), 1)}
        if self.bias_heads is not None:
            record["bias_loss"] = self.bias_heads(bias_features, batch.biases)
            record["loss"] = main + self.options["beta"] * record["bias_loss"]
        return record
