import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.testing import assert_close

from gmbm_utils.digits import sampler_weights, warp
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.framework.priors import log_prior, single_shortcut_prior
from gmbm_utils.losses import (
    adjusted_cross_entropy,
    attention,
    bias_contrastive,
    end_terms,
    fairkl,
    feature_gradient,
    flac,
    fuse,
    penalties,
    reweight,
    swap_statistics,
)
from gmbm_utils.study import theory
from gmbm_utils.study.latent import inter_group_cosine, probe_accuracy

seeds = st.integers(0, 10_000)
U = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
Y, B = torch.tensor([0, 0, 1]), torch.tensor([0, 1, 0])


def test_baselines_known_values():
    assert float(bias_contrastive(U, Y, B, tau=1)) == approx(0.668803, abs=1e-6)
    assert [float(term) for term in end_terms(U, Y, B)] == approx([1, 0.5])
    assert float(flac(U, F.one_hot(B).float(), Y)) == approx(0.567912, abs=1e-5)
    assert [float(fairkl(U, Y, B, kappa)) for kappa in (0, 1)] == approx([3, 31 / 9])
    weights = reweight(torch.tensor([0.5, 0.5]), torch.tensor([1.0, 0.0]), math.log(3))
    assert weights.tolist() == approx([0.75, 0.25])
    prior = torch.tensor([[0.9, 0.1]]).log()
    assert float(adjusted_cross_entropy(torch.zeros(1, 2), prior, Y[2:])) == approx(math.log(10))


@pytest.mark.parametrize("one_group", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        bias_contrastive,
        fairkl,
        lambda *a: sum(end_terms(*a)),
        lambda h, y, b: flac(h, F.one_hot(b).double(), y),
    ],
)
def test_baseline_gradients_match_finite_differences(loss, one_group):
    torch.manual_seed(0)
    h = torch.rand(8, 4, dtype=torch.float64, requires_grad=True)
    labels, bias = (torch.arange(8) % (1 if one_group else n) for n in (2, 3))
    assert torch.autograd.gradcheck(lambda h: loss(h, labels, bias), h, eps=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        ("softmax", [0.731059, 0.268941]),
        ("negative", [0.268941, 0.731059]),
        ("scaled", [0.5, 0.25]),
        ("mean", [0.5, 0.5]),
    ],
)
def test_fusion(fusion, expected):
    h, b = torch.tensor([[1.0, 0.0]]), torch.tensor([[[2.0, 0.0], [0.0, 4.0]]])
    weights = attention(h, b, fusion)
    assert weights[0].tolist() == approx(expected, abs=1e-6)
    assert fuse(h, b, weights)[0].tolist() == approx(
        [1 + 2 * expected[0], 4 * expected[1]], abs=1e-5
    )


@given(seeds, st.integers(1, 4))
def test_closed_form_penalty_matches_double_backward(seed, k):
    torch.manual_seed(seed)
    head, labels = torch.nn.Linear(6, 3).double(), torch.randint(3, (5,))
    h, b = torch.rand(5, 6).double().requires_grad_(), torch.rand(5, k, 6).double()
    (truth,) = torch.autograd.grad(
        F.cross_entropy(head(h), labels, reduction="sum"), h, create_graph=True
    )
    closed = feature_gradient(head(h), labels, head.weight)
    assert_close(closed, truth)

    by_definition = (
        sum(
            (truth[i] @ (b[i, j] - h[i] @ b[i, j] / (h[i] @ h[i]) * h[i])) ** 2
            for i in range(5)
            for j in range(k)
        )
        / 5
    )
    ours = penalties("gradient", h, b, closed).sum()
    assert_close(ours, by_definition)
    assert_close(
        *(torch.autograd.grad(penalty, [h, head.weight]) for penalty in (ours, by_definition))
    )


def test_other_penalties():
    h, b, gradient = (
        torch.tensor([[3.0, 4.0]]),
        torch.tensor([[[2.0, 0.0]]]),
        torch.tensor([[1.0, 0.5]]),
    )
    values = [float(penalties(k, h, b, gradient)) for k in ("similarity", "cosine", "alternative")]
    assert values == approx([6, 0.6, 4])


@given(seeds)
def test_swap_moves_statistics_and_keeps_layout(seed):
    torch.manual_seed(seed)
    maps, donors = torch.randn(4, 3, 5, 5).exp() * torch.randn(4, 3, 1, 1).sign(), torch.randperm(4)
    swapped = swap_statistics(maps, donors)
    assert_close(swapped.mean((2, 3)), maps[donors].mean((2, 3)), atol=1e-3, rtol=1e-3)
    assert_close(swapped.std((2, 3)), maps[donors].std((2, 3)), atol=1e-3, rtol=1e-3)
    centred = (x.flatten(2) - x.mean((2, 3))[..., None] for x in (maps, swapped))
    assert_close(F.cosine_similarity(*centred, dim=2).abs(), torch.ones(4, 3))


def test_only_the_signed_swap_moves_polarity():
    maps, donors = (
        torch.tensor([[0.0, 4, 0, 0], [9, 9, 9, 1]]).view(2, 1, 1, 4),
        torch.tensor([1, 0]),
    )
    assert swap_statistics(maps, donors)[0].flatten().tolist() == approx([9, 1, 9, 9], abs=1e-3)
    assert swap_statistics(maps, donors, False)[0].flatten().tolist() == approx(
        [5, 13, 5, 5], abs=1e-3
    )


def test_sampler_and_the_prior_that_it_creates():
    labels, values = (
        np.repeat([0, 0, 1, 1], [95, 5, 20, 30]),
        np.repeat([0, 1, 0, 1], [95, 5, 20, 30]),
    )
    train = Split(np.arange(150), labels, values[:, None])
    weights = sampler_weights(labels, train.biases, 2)[np.arange(150), labels]
    assert weights[[0, 95, 100, 120]] == approx([1 / 0.95, 10 / 0.95, 2.5, 1 / 0.6])  # 20 is capped
    for sampler, mass in ((True, weights), (False, np.ones(150))):
        drawn = [
            mass[(values == v) & (labels == 1)].sum() / mass[values == v].sum() for v in values
        ]
        for prior in (log_prior, single_shortcut_prior):  # equal when k = 1
            assert prior(train, 2, sampler).softmax(1)[:, 1].tolist() == approx(drawn, abs=1e-6)


def test_the_warp_changes_no_colour():
    torch.manual_seed(0)
    flat, noisy = torch.rand(8, 3, 1, 1).expand(8, 3, 28, 28), torch.rand(8, 3, 28, 28)
    assert_close(warp(flat), flat)
    assert not torch.allclose(warp(noisy), noisy, atol=0.1)


def test_latent_measures():
    rng = np.random.default_rng(0)
    features, groups = rng.random((400, 5)), rng.integers(3, size=400)
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    assert inter_group_cosine(features, groups) == approx(
        (unit @ unit.T)[groups[:, None] != groups].mean()
    )
    assert probe_accuracy(features, groups) < 45
    assert probe_accuracy(np.column_stack([features, np.eye(3)[groups]]), groups) == 100


def test_theory_checks_agree_with_the_algebra():
    assert theory.proposition_1()["chain rule"] < 1e-12
    slopes = theory.slopes(theory.gap_variances())
    assert slopes.tolist() == approx([-(1 + 2 * a) for a in slopes.index], abs=0.02)


def test_lff_and_xrm_known_values():
    from gmbm_utils import losses

    half = losses.generalised_cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    assert float(half) == pytest.approx(0.7 * 0.5**0.7 * math.log(2))
    assert float(losses.relative_difficulty(torch.tensor(0.9), torch.tensor(0.1))) == pytest.approx(
        0.9
    )
    flips = [float(losses.flip_probability(torch.tensor(p), k)) for p, k in ((0.8, 2), (0.55, 10))]
    assert flips == pytest.approx([0.6, 0.5])


def test_generalised_cross_entropy_has_the_gradient_of_its_definition():
    from gmbm_utils import losses

    logits = torch.randn(6, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.arange(6) % 3
    defined = (1 - logits.softmax(1)[range(6), labels] ** 0.7).mean()
    ours = losses.generalised_cross_entropy(logits, labels)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, defined)))


def test_a_pruned_gradient_is_the_least_squares_residual():
    from gmbm_utils import losses

    generator = torch.Generator().manual_seed(0)
    gradient, directions = (
        torch.randn(5, 8, generator=generator),
        torch.randn(5, 2, 8, generator=generator),
    )
    along = directions.mT @ torch.linalg.lstsq(directions.mT, gradient[..., None]).solution
    torch.testing.assert_close(
        losses.prune(gradient, directions), gradient - along[..., 0], atol=1e-4, rtol=0
    )


def test_a_mistyped_fusion_or_penalty_is_refused():
    h, b = torch.rand(4, 8), torch.rand(4, 2, 8)
    with pytest.raises(ValueError, match="Mean"):
        attention(h, b, "Mean")
    with pytest.raises(ValueError, match="similarty"):
        penalties("similarty", h, b, h)
