"""The supplement's propositions and its argument for SBA, put to numerical tests."""

from functools import lru_cache

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from gmbm_utils.digits import draw_attribute
from gmbm_utils.losses import attention, fuse
from gmbm_utils.metrics import Outcomes

METRIC_TITLES = {
    "base": "Base MABA",
    "min_support": "Min-support MABA",
    "weighted": "Weighted MABA",
    "sba": "SBA",
}


def proposition_1(samples: int = 1000, k: int = 2, width: int = 128) -> dict[str, float]:
    """The median relative error, against autograd, of the printed gradient and of the chain rule's.

    Features are random and non-negative like a ReLU's, with norms near Table S5's.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    h, b = draw(samples, width).relu().requires_grad_(), draw(samples, k, width).relu()
    alpha = attention(h, b)
    fused, head = fuse(h, b, alpha), draw(10, width) / width**0.5
    loss = F.cross_entropy(fused @ head.T, torch.arange(samples) % 10, reduction="sum")
    truth, outer = torch.autograd.grad(loss, [h, fused])

    wide = h.detach()[:, None]
    alpha, cosine = alpha.detach()[..., None], F.cosine_similarity(wide, b, dim=2)[..., None]
    along = (outer[:, None] * b).sum(2, keepdim=True)
    h_norm, b_norm = wide.norm(dim=2, keepdim=True), b.norm(dim=2, keepdim=True)
    cosine_gradient = b / (h_norm * b_norm) - cosine * wide / h_norm**2
    centred = along - (alpha * along).sum(1, keepdim=True)
    candidates = {
        "printed": outer - (alpha * (b - cosine * wide) * along).sum(1),
        "chain rule": outer + (alpha * centred * cosine_gradient).sum(1),
        "no attention term": outer,
    }
    return {
        name: float(((value - truth).norm(dim=1) / truth.norm(dim=1)).median())
        for name, value in candidates.items()
    }


def gap_variances(exponents: tuple[float, ...] = (-0.5, 0.0, 0.25, 0.5, 1.0)) -> pd.DataFrame:
    """Var[N^-a Δ] by group size N (rows) and exponent a (columns).

    Two equal classes; each prediction is wrong with probability 0.1; 20,000 draws a size.
    """
    rng, variances = np.random.default_rng(0), {}
    for n in (10, 30, 100, 300, 1000, 3000, 10000):
        _, gained, lost = rng.multinomial(n, [0.9, 0.05, 0.05], size=20_000).T
        variances[n] = {a: np.var(float(n) ** -a * (gained - lost) / n) for a in exponents}
    return pd.DataFrame(variances).T.rename_axis(index="N", columns="exponent")


def slopes(variances: pd.DataFrame) -> pd.Series:
    """The power of N by which each column grows."""
    return variances.apply(lambda column: np.polyfit(np.log(column.index), np.log(column), 1)[0])


def _scores(outcomes: Outcomes) -> dict[str, float]:
    """Compute MABA's variants and SBA for some predictions."""
    scores = outcomes.maba("release") | outcomes.sba()
    return {name: scores[name] for name in METRIC_TITLES}


@lru_cache
def metrics_under_shift(train_q: float = 0.99) -> pd.DataFrame:
    """Score two fixed classifiers while only the test set's q moves. MABA is the release's.

    One is perfect. The other answers with the first attribute for 30% of the images.
    """
    rng, rows = np.random.default_rng(0), []

    def population(n: int, q: float) -> tuple[np.ndarray, np.ndarray]:
        labels = np.arange(n) % 10
        return labels, np.stack([draw_attribute(labels, q, rng) for _ in range(2)], axis=1)

    train = population(60_000, train_q)
    for q in (train_q, 0.9, 0.7, 0.5, 0.3, 0.1):
        labels, biases = population(10_000, q)
        leaning = np.where(rng.random(len(labels)) < 0.3, biases[:, 0], labels)
        for classifier, predictions in (("perfect", labels), ("leans on a shortcut", leaning)):
            scores = _scores(Outcomes(labels, predictions, biases, 10, *train))
            rows.append({"test q": q, "classifier": classifier, **scores})
    return pd.DataFrame(rows)


def rare_group_effect() -> dict[str, float]:
    """How much each metric of a perfect classifier rises when one rare group is wrong.

    Two classes and 2,000 images, 2 of them in the rare group; test and training labels are equal.
    """
    labels = np.array([0, 1] * 999 + [0, 0])
    biases = np.array([0, 1] * 999 + [2, 2])[:, None]
    return _scores(
        Outcomes(labels, np.where(biases[:, 0] == 2, 1, labels), biases, 2, labels, biases)
    )


def sba_under_shift() -> pd.Series:
    """The SBA of the classifier that leans on a shortcut, by the test set's q."""
    scores = metrics_under_shift()
    return scores[scores["classifier"] != "perfect"].set_index("test q")["sba"]


def sba_of_guessing(n: int = 10_000) -> float:
    """The SBA of uniform guesses on labels and colours dealt as FB-CMNIST's test set's are."""
    rng = np.random.default_rng(0)
    labels = np.arange(n) % 10
    biases = np.stack([draw_attribute(labels, 0.1, rng) for _ in range(2)], axis=1)
    return Outcomes(labels, rng.integers(10, size=n), biases, 10).sba()["sba"]


def maba_ceiling(classes: int) -> float:
    """The release's base MABA when every group is predicted a class that it never had."""
    labels = np.arange(classes)
    biases = labels[:, None]
    wrong = Outcomes(labels, np.roll(labels, 1), biases, classes, labels, biases)
    return wrong.maba("release")["base"]
