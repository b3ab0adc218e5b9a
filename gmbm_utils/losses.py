"""The paper's two losses, `abil` and `gsft`, and then the baselines', as functions of tensors.

Shapes: n images, k attributes, d features. So `features` (the paper's h) are [n, d], and
`bias_features` (its b) are [n, k, d]. Every loss computes in float32 at least, even under
autocast, and none waits for the device.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.errors import check_choice

__all__ = [
    "abil", "adjusted_cross_entropy", "attention", "bias_contrastive", "end_terms", "fairkl",
    "feature_gradient", "flac", "fuse", "generalised_cross_entropy", "gsft", "penalties",
    "reweight",
]  # fmt: skip

Fusion = Literal["softmax", "negative", "scaled", "mean"]
Penalty = Literal[
    "gradient", "alternative", "similarity", "cosine",
    "released-digits", "released-celeba", "released-coco",
]  # fmt: skip
LastingPenalty = Literal["unit-error", "head"]
FUSIONS, PENALTIES = get_args(Fusion), get_args(Penalty)
BETA = 0.2  # the weight of the bias encoders' loss (Table 1)
LAMBDA = 0.01  # of GSFT's penalty
GROUP_DRO_STEP = 0.01
LFF_GAMMA = 0.7
Head = Callable[[Tensor], Tensor]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def two_or_more(logits: Tensor) -> Tensor:
    """Pad a single logit, as [n] or [n, 1], so that it stands for the second of two classes."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def in_float32(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Widen half-precision arguments, and turn autocast off for the call."""

    def widen(value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
        return value.float() if is_half else value

    @functools.wraps(function)
    def precise(*arguments: Any, **named: Any) -> _Result:
        first = next(x for x in (*arguments, *named.values()) if isinstance(x, Tensor))
        with torch.autocast(first.device.type, enabled=False):
            return function(*map(widen, arguments), **{k: widen(x) for k, x in named.items()})

    return precise


# Stage 1: Adaptive Bias-Integrated Learning


@in_float32
def attention(features: Tensor, bias_features: Tensor, fusion: Fusion = "softmax") -> Tensor:
    """Compute ABIL's weight of each bias feature.

        alpha_j = softmax_j(cos(h, b_j))

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    bias_features : Tensor of shape (n, k, d)
        One feature for each of k attributes, b.
    fusion : {"softmax", "negative", "scaled", "mean"}
        The formula above; the same of -cos; |h| / |b_j|; or 1 / k, which is BAdd's.

    Returns
    -------
    Tensor of shape (n, k)
        The weights, alpha.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Eqs. S2, S4 and S6.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    >>> attention(h, b)
    tensor([[0.7311, 0.2689]])
    """
    check_choice("fusion", fusion, FUSIONS)
    if fusion == "mean":
        return torch.full_like(bias_features[..., 0], 1 / bias_features.shape[1])
    if fusion == "scaled":
        return features.norm(dim=1, keepdim=True) / bias_features.norm(dim=2).clamp(min=1e-6)
    similarity = F.cosine_similarity(features[:, None], bias_features, dim=2)
    return (-similarity if fusion == "negative" else similarity).softmax(dim=1)


@in_float32
def fuse(features: Tensor, bias_features: Tensor, weights: Tensor) -> Tensor:
    """Add the weighted bias features to the backbone's.

        h' = h + sum_j alpha_j b_j

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    bias_features : Tensor of shape (n, k, d)
        One feature for each of k attributes, b.
    weights : Tensor of shape (n, k)
        The weights, alpha, as `attention` gives them.

    Returns
    -------
    Tensor of shape (n, d)
        What the head reads in the first stage, h'.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1, line 7.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    >>> fuse(h, b, torch.tensor([[0.5, 0.5]]))
    tensor([[2., 2.]])
    """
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
    """Compute the loss of GMBM's first stage, Adaptive Bias-Integrated Learning.

        CE(head(h'), y) + beta sum_j CE(bias_head_j(b_j), a_j)

    Parameters
    ----------
    fused : Tensor of shape (n, d)
        The output of `fuse`, h'.
    head : callable
        From features to the classes' logits.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    bias_features : Tensor of shape (n, k, d)
        One feature for each of k attributes, b.
    bias_heads : iterable of callables, or None
        Each names its attribute's value from its bias feature. Frozen encoders need none.
    biases : Tensor of shape (n, k)
        The attributes' values, a, numbered from 0.
    beta : float
        The weight of the bias heads' loss.

    Returns
    -------
    dict of Tensor
        The `loss` to minimise, and its terms `main_loss` and, with heads, `bias_loss`.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1, lines 8 to 10.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    >>> labels, biases = torch.tensor([0]), torch.tensor([[0, 1]])
    >>> abil(fuse(h, b, attention(h, b, "mean")), torch.nn.Identity(), labels, b, None, biases)
    {'loss': tensor(0.6931), 'main_loss': tensor(0.6931)}
    """
    main = F.cross_entropy(head(fused), labels)
    if bias_heads is None:
        return {"loss": main, "main_loss": main}
    named = bias_loss(bias_heads, bias_features, biases)
    return {"loss": main + beta * named, "main_loss": main, "bias_loss": named}


# Stage 2: Gradient-Suppression Fine-Tuning


@in_float32
def feature_gradient(logits: Tensor, labels: Tensor, head_weight: Tensor) -> Tensor:
    """Compute each sample's gradient of its own cross-entropy by h, under a linear head.

        g = W^T (softmax(z) - onehot(y))

    It is differentiable, and needs no second backward pass.

    Parameters
    ----------
    logits : Tensor of shape (n, classes)
        The classifier's outputs, z.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    head_weight : Tensor of shape (classes, d)
        The head's weights, W.

    Returns
    -------
    Tensor of shape (n, d)
        The gradients, g.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1.

    Examples
    --------
    >>> import torch
    >>> feature_gradient(torch.zeros(1, 2), torch.tensor([0]), torch.eye(2))
    tensor([[-0.5000,  0.5000]])
    """
    return (logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])) @ head_weight


@in_float32
def residual(vectors: Tensor, direction: Tensor) -> Tensor:
    """What is left of `vectors` once their part along `direction` is removed (Eq. 1)."""
    along = (vectors * direction).sum(-1, keepdim=True)
    return vectors - along / direction.square().sum(-1, keepdim=True).clamp(min=1e-8) * direction


@in_float32
def penalties(kind: Penalty, features: Tensor, bias_features: Tensor, gradient: Tensor) -> Tensor:
    """Compute GSFT's penalty for each attribute, as a mean over the batch.

        (g . l_j)^2, where l_j = b_j - (b_j . h) h / |h|^2

    Parameters
    ----------
    kind : str
        "gradient" is the formula above. "alternative" swaps h and b_j in l_j. "similarity" is
        h . b_j, and "cosine" their cosine. "released-digits", "released-celeba" and
        "released-coco" are those of the authors' three scripts.
    features : Tensor of shape (n, d)
        The backbone's features, h.
    bias_features : Tensor of shape (n, k, d)
        One feature for each of k attributes, b.
    gradient : Tensor of shape (n, d)
        The output of `feature_gradient`, g.

    Returns
    -------
    Tensor of shape (k,)
        The penalties.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Eqs. 1 and S7 to S9.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    >>> penalties("gradient", h, b, torch.tensor([[0.5, 0.5]]))
    tensor([0., 4.])
    """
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
    """Compute the loss of GMBM's second stage, Gradient-Suppression Fine-Tuning.

        CE(head(h), y) + lambda sum_j (g . l_j)^2

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    head : torch.nn.Linear
        The classifier's last layer.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    bias_features : Tensor of shape (n, k, d)
        One feature for each of k attributes, b.
    weight : float, or Tensor of shape (k,)
        lambda, for all attributes or for each.
    penalty : callable, optional
        From h, b and g to one number for each attribute. The default is the paper's: see
        `penalties`.

    Returns
    -------
    dict of Tensor
        The `loss` to minimise, and its terms `main_loss` and `penalty`.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Algorithm 1, lines 14 to 21.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    >>> terms = gsft(h, torch.nn.Linear(2, 2), torch.tensor([0]), b)
    >>> terms["loss"].backward()
    >>> list(terms)
    ['loss', 'main_loss', 'penalty']
    """
    logits = head(features)
    gradient = feature_gradient(logits, labels, head.weight)
    penalty = penalty or functools.partial(penalties, "gradient")
    each = penalty(features, bias_features, gradient)
    main = F.cross_entropy(logits, labels)
    return {"loss": main + (weight * each).sum(), "main_loss": main, "penalty": each.sum()}


@in_float32
def lasting_penalties(
    kind: LastingPenalty, features: Tensor, head: nn.Linear, labels: Tensor, bias_features: Tensor
) -> Tensor:
    """Compute our two controls for GSFT's penalty, ((p - y) . W l_j)^2, which a good fit removes.

    "unit-error" scales p - y to length 1. "head" drops it, and takes |W l_j|^2 about its mean.
    """
    shifts = residual(bias_features, features[:, None]) @ head.weight.T  # of the logits
    if kind == "head":
        return (shifts - shifts.mean(2, keepdim=True)).square().sum(2).mean(0)
    truth = F.one_hot(labels, head.out_features)
    # This has the direction of p - y, and does not round to 0 as p nears y.
    error = head(features).masked_fill(truth.bool(), -torch.inf).softmax(dim=1) - truth
    return (F.normalize(error)[:, None] * shifts).sum(2).square().mean(0)


@in_float32
def prune(gradient: Tensor, directions: Tensor) -> Tensor:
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
    """Compute the cosine of every pair of features: [n, n]."""
    unit = F.normalize(features, dim=1)
    return unit @ unit.T


@in_float32
def adjusted_cross_entropy(logits: Tensor, prior: Tensor, labels: Tensor) -> Tensor:
    """Compute the loss of logit adjustment. Predictions use the plain logits.

        CE(z + log P(y | b), y)

    Parameters
    ----------
    logits : Tensor of shape (n, classes)
        The classifier's outputs, z.
    prior : Tensor of shape (n, classes)
        log P(y | b): what each image's attributes tell of its class.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.

    Returns
    -------
    Tensor of shape ()
        The mean loss.

    References
    ----------
    Menon et al., ICLR 2021; Hong and Yang, NeurIPS 2021, who call it BB.

    Examples
    --------
    >>> import torch
    >>> prior = torch.tensor([[0.9, 0.1]]).log()
    >>> adjusted_cross_entropy(torch.zeros(1, 2), prior, torch.tensor([1]))
    tensor(2.3026)
    """
    return F.cross_entropy(logits + prior, labels)


@in_float32
def bias_contrastive(features: Tensor, labels: Tensor, bias: Tensor, tau: float = 0.07) -> Tensor:
    """Compute BC, which pulls together images that share the class but not the attribute.

        -mean_i mean_p log(exp(s_ip / tau) / sum_{m != i} exp(s_im / tau))

    Here s is the cosine, and p runs over the images with i's class and another value.

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    bias : Tensor of shape (n,)
        The values of one attribute, numbered from 0.
    tau : float
        The temperature.

    Returns
    -------
    Tensor of shape ()
        The loss.

    References
    ----------
    Hong and Yang, NeurIPS 2021.

    Examples
    --------
    >>> import torch
    >>> labels, bias = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    >>> by_class, by_bias = torch.eye(2)[labels], torch.eye(2)[bias]
    >>> bias_contrastive(by_class, labels, bias) < bias_contrastive(by_bias, labels, bias)
    tensor(True)
    """
    scores = cosines(features) / tau
    itself = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    log_probability = scores - scores.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True)
    positive = same(labels) & ~same(bias)
    return -((log_probability * positive).sum(1) / positive.sum(1).clamp(min=1)).mean()


@in_float32
def end_terms(features: Tensor, labels: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the two terms of EnD, from the cosines s of pairs of features.

        disentangle = sum_v |sum of s over pairs with the value v| / number of such pairs
        entangle = mean of (1 - s) / 2 over pairs with one class and two values

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    bias : Tensor of shape (n,)
        The values of one attribute, numbered from 0.

    Returns
    -------
    disentangle, entangle : Tensor of shape ()
        Both are to be minimised.

    References
    ----------
    Tartaglione, Barbano and Grangetto, CVPR 2021.

    Examples
    --------
    >>> import torch
    >>> labels, bias = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    >>> by_class, by_bias = torch.eye(2)[labels], torch.eye(2)[bias]
    >>> end_terms(by_bias, labels, bias)
    (tensor(1.), tensor(0.5000))
    """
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
    """Compute FairKL, which makes pairs equally alike whether or not they share a value.

        (pa - pc)^2 + (na - nc)^2 - pc + na + kappa (the same two squares, of deviations)

    Each is a mean cosine: of pairs with one class (p) or two (n), and one value (a) or two
    (c).

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    bias : Tensor of shape (n,)
        The values of one attribute, numbered from 0.
    kappa : float
        The weight of the standard deviations' term.

    Returns
    -------
    Tensor of shape ()
        The regulariser.

    References
    ----------
    Barbano et al., ICLR 2023, as their code computes it.

    Examples
    --------
    >>> import torch
    >>> labels, bias = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    >>> by_class, by_bias = torch.eye(2)[labels], torch.eye(2)[bias]
    >>> fairkl(by_class, labels, bias) < fairkl(by_bias, labels, bias)
    tensor(True)
    """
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
    """Compute FLAC, which makes features alike where their bias features are not.

        mean of (p - q)(log p - log q)

    Here p is 1 less a kernel of two bias features, and q that kernel of the features. Both are
    normalised by row, over the pairs on which class and bias disagree.

    Parameters
    ----------
    features : Tensor of shape (n, d)
        The backbone's features, h.
    bias_features : Tensor of shape (n, d)
        Those of one attribute's frozen encoder.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.

    Returns
    -------
    Tensor of shape ()
        The regulariser.

    References
    ----------
    Sarridis et al., IEEE TPAMI 2025.

    Examples
    --------
    >>> import torch
    >>> h, b = torch.rand(2, 16, 8)
    >>> flac(h, b, torch.arange(16) % 2) >= 0
    tensor(True)
    """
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
    """Take GroupDRO's step, which moves weight to the groups with the highest loss.

        w' = softmax(log w + step * loss)

    Parameters
    ----------
    weights : Tensor of shape (groups,)
        The present weights, w, which sum to 1.
    group_losses : Tensor of shape (groups,)
        Each group's mean loss.
    step : float
        The step size.

    Returns
    -------
    Tensor of shape (groups,)
        The new weights.

    References
    ----------
    Sagawa et al., ICLR 2020.

    Examples
    --------
    >>> import torch
    >>> reweight(torch.tensor([0.5, 0.5]), torch.tensor([0.0, 1.0]), step=1.0)
    tensor([0.2689, 0.7311])
    """
    return (weights.log() + step * group_losses.detach()).softmax(0)


@in_float32
def generalised_cross_entropy(logits: Tensor, labels: Tensor, gamma: float = LFF_GAMMA) -> Tensor:
    """Compute LfF's loss for its biased network, which gives up on hard images.

        gamma p_y^gamma CE(z, y), with no gradient through p_y

    Parameters
    ----------
    logits : Tensor of shape (n, classes)
        The classifier's outputs, z.
    labels : Tensor of shape (n,)
        The classes, numbered from 0.
    gamma : float
        How soon it gives up, from 0 to 1.

    Returns
    -------
    Tensor of shape ()
        The mean loss.

    References
    ----------
    Zhang and Sabuncu, NeurIPS 2018; Nam et al., NeurIPS 2020.

    Examples
    --------
    >>> import torch
    >>> generalised_cross_entropy(torch.zeros(1, 2), torch.tensor([0]), gamma=1.0)
    tensor(0.3466)
    """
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
