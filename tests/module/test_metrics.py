import itertools
import math

import numpy as np
import pytest
from fairlearn.metrics import MetricFrame
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score

from gmbm_utils.errors import InputError
from gmbm_utils.metrics import Outcomes, attribute_subsets, conditional_entropy, sba, wilson

seeds = st.integers(0, 10_000)


def random_outcomes(seed, k=2, classes=3, n=60):
    rng = np.random.default_rng(seed)
    labels, predictions, train = (rng.integers(classes, size=size) for size in (n, n, 2 * n))
    biases, train_biases = (rng.integers(3, size=(size, k)) for size in (n, 2 * n))
    return Outcomes(labels, predictions, biases, classes, train, train_biases)


def dense_counts(o):
    """The definitions, spelt out: actual, predicted and training counts as [members, classes]."""
    rows, k = [], o.biases.shape[1]
    for subset in (list(s) for r in range(1, k + 1) for s in itertools.combinations(range(k), r)):
        for value in {tuple(row) for row in o.biases[:, subset]}:
            test, train = ((b[:, subset] == value).all(1) for b in (o.biases, o.train_biases))
            groups = (o.labels[test], o.predictions[test], o.train_labels[train])
            rows.append([np.bincount(g, minlength=o.classes) for g in groups])
    return np.array(rows).transpose(1, 0, 2)


def test_worked_case(worked_case):
    o = Outcomes(worked_case[:, 0], worked_case[:, 1], worked_case[:, 2:], 2)
    summary, a, b = o.summary(), o.attribute(0), o.attribute(1)
    assert (summary["accuracy"], summary["worst_group"]) == (81.25, 0)
    assert summary["sba"] == approx(6.7242, abs=5e-5)
    assert [a["unbiased"], a["conflicting"], a["worst_group"]] == approx([75, 50, 33.33], abs=0.01)
    assert [b["unbiased"], b["conflicting"], b["worst_group"]] == approx([75, 58.33, 50], abs=0.01)


def test_maba_known_value():
    # Training shares (0.8, 0.2) and (0.3, 0.7); predicted shares (0.9, 0.1) and (0.5, 0.5).
    biases = np.repeat([0, 1], 10)[:, None]
    train, predicted = np.repeat([0, 1, 0, 1], [8, 2, 3, 7]), np.repeat([0, 1, 0, 1], [9, 1, 5, 5])
    o = Outcomes(train, predicted, biases, 2, train, biases)
    paper = {"base": 15, "base_variance": 225, "min_support": 15, "min_support_variance": 225}
    assert o.maba("paper") == approx(paper | {"weighted": 7.5})
    assert o.maba("release")["base"] == approx(15)
    assert o.maba("release")["base_variance"] == approx(250)


@given(seeds, st.integers(1, 3), st.integers(2, 4))
def test_sba_and_maba_follow_their_definitions(seed, k, classes):
    o = random_outcomes(seed, k, classes)
    actual, predicted, train = dense_counts(o)
    n = actual.sum(1, keepdims=True)
    gap = 100 * (predicted - actual) / n
    scaled = gap / np.sqrt(n + 1)
    expected = {
        "sba": abs(scaled).mean(),
        "sba_variance": scaled.var(),
        "mean_gap": abs(gap).mean(),
    }
    assert o.sba() == approx(expected)

    seen = train.sum(1) > 0
    train, members = train[seen], seen.sum()
    totals = train.sum(1, keepdims=True)
    share = train / totals
    delta = 100 * ((predicted / n)[seen] - share)
    paper, release = o.maba("paper"), o.maba("release")
    assert paper["base"] == approx(abs(delta[share > 1 / classes]).sum() / members)
    assert paper["base_variance"] == approx(delta[share > 1 / classes].var())
    assert paper["min_support"] == approx(abs(delta[train > 5]).sum() / members)
    assert paper["weighted"] == approx(abs(train / train.sum() * delta).sum() / members)
    kept = delta[(totals >= 5) & (100 * share > 1 / classes)]
    assert [release["base"], release["base_variance"]] == approx([abs(delta).mean(), delta.var()])
    assert [release["min_support"], release["min_support_variance"]] == approx(
        [abs(kept).mean(), kept.var()]
    )
    assert release["weighted"] == approx(np.average(abs(delta).mean(1), weights=totals[:, 0]))


@given(seeds)
def test_row_order_and_the_names_of_classes_do_not_matter(seed):
    o, order = random_outcomes(seed), np.random.default_rng(seed).permutation(60)
    moved = Outcomes(
        2 - o.labels[order],
        2 - o.predictions[order],
        o.biases[order],
        3,
        2 - o.train_labels,
        o.train_biases,
    )
    assert moved.summary() == approx(o.summary())


@given(seeds)
def test_a_perfect_classifier_amplifies_nothing(seed):
    o = random_outcomes(seed)
    summary = Outcomes(o.labels, o.labels, o.biases, 3).summary()
    assert (summary["sba"], summary["unbiased"], summary["worst_group"]) == (0, 100, 100)


def test_group_accuracies_agree_with_fairlearn():
    o = random_outcomes(0, k=3, n=150)
    groups = np.column_stack([o.labels, o.biases])
    theirs = MetricFrame(
        metrics=accuracy_score, y_true=o.labels, y_pred=o.predictions, sensitive_features=groups
    )
    assert theirs.by_group.isna().any()  # empty cells are missing for both
    assert o.cells(range(3))["accuracy"].tolist() == approx(
        (100 * theirs.by_group.dropna()).tolist()
    )


def test_training_data_decide_which_cells_conflict():
    labels, biases = np.array([0, 0, 1, 1]), np.array([[0], [1], [0], [1]])
    o = Outcomes(labels, labels, biases, 2, labels, 1 - labels[:, None])
    assert o.cells([0])["conflicting"].tolist() == [True, False, False, True]


@pytest.mark.parametrize(("correct", "n"), [(1, 1), (0, 7), (81, 263)])
def test_wilson_agrees_with_scipy(correct, n):
    interval = binomtest(correct, n).proportion_ci(method="wilson")
    assert wilson(correct, n) == approx((100 * interval.low, 100 * interval.high), abs=1e-4)


def test_conditional_entropy():
    labels = np.array([0, 0, 1, 1])
    assert conditional_entropy(labels, labels) == 0
    assert conditional_entropy(labels, np.array([0, 1, 0, 1])) == approx(1)
    assert conditional_entropy(labels, np.array([0, 0, 0, 1])) == approx(0.75 * math.log2(3) - 0.5)


def test_subsets_have_a_limit():
    assert len(attribute_subsets(10)) == 1023
    assert len(attribute_subsets(40, max_order=2)) == 820
    with pytest.raises(InputError, match="max_order="):
        attribute_subsets(200)


def test_sba_and_maba_take_arrays_lists_and_tensors(worked_case):
    import torch

    from gmbm_utils.metrics import maba, sba

    labels, predictions, biases = worked_case[:, 0], worked_case[:, 1], worked_case[:, 2:]
    for convert in (np.asarray, np.ndarray.tolist, torch.tensor, lambda x: x.astype(str)):
        assert sba(*map(convert, (labels, predictions, biases))) == pytest.approx(6.7242, abs=1e-4)
    assert maba([0, 1, 0, 1], [0, 0, 0, 1], list("aabb"), [0, 1, 0, 1], list("aabb")) == 25


@given(st.integers(0, 10_000), st.integers(1, 3))
def test_the_formula_of_sba_and_the_fast_path_agree(seed, attributes):
    rng = np.random.default_rng(seed)
    labels, predictions = np.r_[0, 1, 2, rng.integers(3, size=40)], rng.integers(3, size=43)
    biases = rng.integers(3, size=(43, attributes))
    fast = Outcomes(labels, predictions, biases, 3).sba()["sba"]
    assert sba(labels, predictions, biases) == approx(fast)
