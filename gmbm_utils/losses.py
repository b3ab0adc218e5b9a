"""The paper's two losses, `abil` and `gsft`, and then the baselines', as functions of tensors.

Shapes: n images, k attributes, d features. So `features` (the paper's h) are [n, d], and
`bias_features` (its b) are [n, k, d]. Every loss computes in float32 at least, even under
autocast, and none waits for the device.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.errors import check_choice

FUSIONS = ("softmax", "negative", "scaled", "mean")
PENALTIES = (
    "gradient",
    "alternative",
    "similarity",
    "cosine",
    "released-digits",
    "released-celeba",
    "released-coco",
)
BETA = 0.2  # the weight of the bias encoders' loss (Table 1)
LAMBDA = 0.01  # of GSFT's penalty
GROUP_DRO_STEP = 0.01
LFF_GAMMA = 0.7
Head = Callable[[Tensor], Tensor]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def two_or_more(logits: Tensor) -> Tensor:
    """A single logit, as [n] or [n, 1], stands for the second of two classes."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def in_float32(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Widen half-precision arguments, and turn autocast off for the call."""

    def widened(value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
        return value.float() if is_half else value

    @functools.wraps(function)
    def precise(*arguments: Any, **named: Any) -> _Result:
        first = next(x for x in (*arguments, *named.values()) if isinstance(x, Tensor))
        with torch.autocast(first.device.type, enabled=False):
            return function(*map(widened, arguments), **{k: widened(x) for k, x in named.items()})

    return precise


# Stage 1: Adaptive Bias-Integrated Learning


@in_float32
def attention(features: Tensor, bias_features: Tensor, fusion: str = "softmax") -> Tensor:
    """The weights alpha [n, k] of bias features [n, k, d] (Eqs. S2, S4 and S6)."""
    check_choice("fusion", fusion, FUSIONS)
    if fusion == "mean":
        return torch.full_like(bias_features[..., 0], 1 / bias_features.shape[1])
    if fusion == "scaled":
        return features.norm(dim=1, keepdim=True) / bias_features.norm(dim=2).clamp(min=1e-6)
    similarity = F.cosine_similarity(features[:, None], bias_features, dim=2)
    return (-similarity if fusion == "negative" else similarity).softmax(dim=1)


@in_float32
def fuse(features: Tensor, bias_features: Tensor, weights: Tensor) -> Tensor:
    """h' = h + sum_j alpha_j b_j (Algorithm 1, line 7)."""
    return features + (weights[..., None] * bias_features).sum(dim=1)


@in_float32
def bias_loss(bias_heads: Iterable[Head], bias_features: Tensor, biases: Tensor) -> Tensor:
    """L_bias: each encoder's feature must name its attribute's value (Algorithm 1, line 9)."""
    each = zip(bias_heads, bias_features.unbind(1), biases.T, strict=True)
    return torch.stack([F.cross_entropy(head(b), values) for head, b, values in each]).sum()


@in_float32
def abil(
    fused: Tensor,
    head: Head,
    labels: Tensor,
    bias_features: Tensor,
    bias_heads: Iterable[Head] | None,
    biases: Tensor,
    beta: float = BETA,
) -> dict[str, Tensor]:
    """L_main + beta L_bias, with the head reading h' (lines 8 to 10).

    Frozen encoders need no `bias_heads`.
    """
    main = F.cross_entropy(head(fused), labels)
    if bias_heads is None:
        return {"loss": main, "main_loss": main}
    named = bias_loss(bias_heads, bias_features, biases)
    return {"loss": main + beta * named, "main_loss": main, "bias_loss": named}


# Stage 2: Gradient-Suppression Fine-Tuning


@in_float32
def feature_gradient(logits: Tensor, labels: Tensor, head_weight: Tensor) -> Tensor:
    """Each sample's gradient of its own cross-entropy by h: W^T (softmax - onehot).

    It is differentiable, and needs no second backward pass.
    """
    return (logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])) @ head_weight


@in_float32
def residual(vectors: Tensor, direction: Tensor) -> Tensor:
    """What is left of `vectors` once their part along `direction` is removed (Eq. 1)."""
    along = (vectors * direction).sum(-1, keepdim=True)
    return vectors - along / direction.square().sum(-1, keepdim=True).clamp(min=1e-8) * direction


@in_float32
def penalties(kind: str, features: Tensor, bias_features: Tensor, gradient: Tensor) -> Tensor:
    """The batch mean of each attribute's penalty: [k]."""
    check_choice("The penalty", kind, PENALTIES)
    h = features[:, None]
    if kind == "similarity":  # Eq. S7
        return (h * bias_features).sum(2).mean(0)
    if kind == "cosine":  # Eq. S7 as the release computes it
        return F.cosine_similarity(h, bias_features, dim=2).mean(0)
    if kind.startswith("released"):
        return _released_penalties(kind, h, bias_features, gradient[:, None] / len(gradient))
    # Eq. S8 is minus the residual of h against b; the square removes the sign.
    directions = residual(h, bias_features) if kind == "alternative" else residual(bias_features, h)
    return (gradient[:, None] * directions).sum(2).square().mean(0)


def _released_penalties(kind: str, h: Tensor, b: Tensor, gradient: Tensor) -> Tensor:
    """The authors' three scripts each have their own, on the gradient of the batch's mean loss."""
    if kind == "released-digits":
        return -(gradient.detach() * residual(h, b)).sum(2).mean(0).square()
    if kind == "released-celeba":
        return (gradient.detach() * residual(b, h)).sum(2).mean(0)
    return (gradient * (b - h + residual(h, b))).sum((0, 2)).square()


@in_float32
def gsft(
    features: Tensor,
    head: nn.Linear,
    labels: Tensor,
    bias_features: Tensor,
    weight: float | Tensor = LAMBDA,
    penalty: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> dict[str, Tensor]:
    """L_ce + lambda L_grad, with the head reading h alone (lines 14 to 21).

    `weight` is lambda, or one for each attribute. `penalty` takes the place of the paper's.
    """
    logits = head(features)
    gradient = feature_gradient(logits, labels, head.weight)
    penalty = penalty or functools.partial(penalties, "gradient")
    each = penalty(features, bias_features, gradient)
    main = F.cross_entropy(logits, labels)
    return {"loss": main + (weight * each).sum(), "main_loss": main, "penalty": each.sum()}


@in_float32
def pruned(gradient: Tensor, directions: Tensor) -> Tensor:
    """The gradient [n, d] without its part in the span of the directions [n, k, d]."""
    basis: list[Tensor] = []
    for direction in directions.unbind(1):
        for earlier in basis:
            direction = residual(direction, earlier)
        basis.append(direction)
        gradient = residual(gradient, direction)
    return gradient


@torch.no_grad()
@in_float32
def geometry(features: Tensor, bias_features: Tensor) -> dict[str, Tensor]:
    """Mean norms and cosines of a batch, for Table S5. Attributes are numbered from 1."""
    vectors = torch.cat([features[:, None], bias_features], dim=1)
    norms = vectors.norm(dim=2)
    unit = vectors / norms.clamp(min=1e-6)[..., None]
    mean_norms = norms.mean(0)
    mean_cosines = torch.einsum("nid,njd->ij", unit, unit) / len(unit)
    numbers = range(1, vectors.shape[1])
    return {
        "norm": mean_norms[0],
        **{f"norm_{j}": mean_norms[j] for j in numbers},
        **{f"cosine_{j}": mean_cosines[0, j] for j in numbers},
        **{f"cosine_{i}_{j}": mean_cosines[i, j] for i, j in itertools.combinations(numbers, 2)},
    }


# Baselines


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` holds, or 0 if it holds nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def same(codes: Tensor) -> Tensor:
    """Which pairs of a batch share a code: [n, n]."""
    return codes[:, None] == codes[None, :]


@in_float32
def cosines(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=1)
    return unit @ unit.T


@in_float32
def adjusted_cross_entropy(logits: Tensor, prior: Tensor, labels: Tensor) -> Tensor:
    """CE(z + log P(y | b), y). Predictions use the plain z."""
    return F.cross_entropy(logits + prior, labels)


@in_float32
def bias_contrastive(features: Tensor, labels: Tensor, bias: Tensor, tau: float = 0.07) -> Tensor:
    """Pull together images that share the label but not the bias value."""
    scores = cosines(features) / tau
    itself = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    log_probability = scores - scores.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True)
    positive = same(labels) & ~same(bias)
    return -((log_probability * positive).sum(1) / positive.sum(1).clamp(min=1)).mean()


@in_float32
def end_terms(features: Tensor, labels: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Disentangle images that share a bias value; entangle those that share only the label."""
    similarity = cosines(features)
    pairs = torch.ones_like(similarity, dtype=torch.bool).tril(-1)
    same_bias = pairs & same(bias)
    per_image = (similarity * same_bias).sum(1)
    # Each image carries an equal share of its value's sum, so the values need not be counted.
    shares = (same(bias) * per_image).sum(1).abs() / same(bias).sum(1)
    disentangle = shares.sum() / same_bias.sum().clamp(min=1)
    return disentangle, masked_mean((1 - similarity) / 2, pairs & same(labels) & ~same_bias)


@in_float32
def fairkl(features: Tensor, labels: Tensor, bias: Tensor, kappa: float = 1.0) -> Tensor:
    """Match the similarities of pairs that share a bias value to those of pairs that do not."""
    similarity, positive, aligned = cosines(features), same(labels), same(bias)
    sets = (positive & aligned, positive & ~aligned, ~positive & aligned, ~positive & ~aligned)
    pa, pc, na, nc = (masked_mean(similarity, members) for members in sets)
    # The small term keeps the gradient finite when a set is empty.
    spa, spc, sna, snc = (((similarity * members).var() + 1e-16).sqrt() for members in sets)
    return (pa - pc) ** 2 + (na - nc) ** 2 - pc + na + kappa * ((spa - spc) ** 2 + (sna - snc) ** 2)


def _kernel(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=1)
    gram = unit @ unit.T
    lengths = gram.diagonal()
    squared_distance = (lengths[:, None] + lengths - 2 * gram).clamp(min=0)
    return 1 / (1 + (squared_distance + 1e-6).sqrt().sqrt())


@in_float32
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


@in_float32
def reweight(weights: Tensor, group_losses: Tensor, step: float) -> Tensor:
    """Move the groups' weights towards those with the highest loss."""
    return (weights.log() + step * group_losses.detach()).softmax(0)


@in_float32
def generalised_cross_entropy(logits: Tensor, labels: Tensor, gamma: float = LFF_GAMMA) -> Tensor:
    """LfF's loss for its biased network: it gives up on the images that it finds hard."""
    each = F.cross_entropy(logits, labels, reduction="none")
    return (gamma * (-gamma * each.detach()).exp() * each).mean()


@in_float32
def relative_difficulty(biased: Tensor, debiased: Tensor) -> Tensor:
    """LfF's weight of an image, from the two networks' losses on it."""
    return biased / (biased + debiased + 1e-8)


@in_float32
def flip_probability(confidence: Tensor, classes: int) -> Tensor:
    """XRM's chance of taking the held-out twin's class as an image's label."""
    return (confidence - 1 / classes) * classes / (classes - 1)


# Ours


def swap_statistics(
    maps: Tensor, donors: Tensor, signed: bool = True, regions: Tensor | None = None
) -> Tensor:
    """Give image i's channels the mean and spread that they have in image `donors[i]`.

    A signed spread takes the sign of the channel's skew, so the swap also carries over whether
    the pattern lies above or below its surroundings. The usual unsigned swap leaves that behind.
    With `regions`, masks [k, h * w] that share out the positions, each has its own statistics.
    """

    def means(values: Tensor) -> Tensor:
        if regions is None:
            return values.mean(2, keepdim=True)
        return values @ (regions.T / regions.sum(1))

    def spread_out(statistics: Tensor) -> Tensor:
        return statistics if regions is None else statistics @ regions

    with torch.no_grad(), torch.autocast(maps.device.type, enabled=False):
        values = maps.float().flatten(2)
        values = values if regions is None else values.contiguous()
        mean = means(values)
        centred = values - spread_out(mean)
        squares = centred * centred
        spread = (means(squares) + 1e-5).sqrt()
        if signed:
            spread = spread.copysign(means(squares * centred))
        scale = spread[donors] / spread
        shift = mean[donors] - scale * mean
        shape = (*maps.shape[:2], 1, 1) if regions is None else maps.shape
        scale, shift = spread_out(scale).view(shape), spread_out(shift).view(shape)
    return torch.addcmul(shift, maps, scale).contiguous(memory_format=torch.channels_last)


def swap_some(
    backbone: nn.Sequential,
    images: Tensor,
    share: float,
    signed: bool = True,
    regions: Tensor | None = None,
) -> Tensor:
    """The backbone's features, the first `share` of them with statistics swapped after layer 1."""
    swapped = int(len(images) * share)
    if not swapped:
        return backbone(images)
    maps = backbone[0](images)
    donors = torch.arange(len(images), device=maps.device)
    donors[:swapped] = torch.randperm(len(images), device=maps.device)[:swapped]
    return backbone[1:](swap_statistics(maps, donors, signed, regions))
