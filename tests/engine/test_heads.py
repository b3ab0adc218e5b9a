"""Linear heads: `auto`, and fitting with few bias labels or none."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from sklearn.linear_model import LogisticRegression

from gmbm_utils import fit
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.framework.heads import Objective, solve_heads
from gmbm_utils.engine.framework.selection import GroupScorer
from gmbm_utils.errors import InputError


@pytest.fixture
def fit_on(tmp_path):
    def run(table, vectors, bias="a", name="m", **options):
        options = {"split": "split", "overwrite": True} | options
        fitted = fit(table, "image", "y", bias, tmp_path / name, embeddings=vectors, **options)
        report = json.loads((fitted.folder / "metrics.json").read_text())
        return report, (fitted.folder / "model.safetensors").read_bytes(), str(fitted)

    return run


def test_a_head_agrees_with_scikit_learn(skewed):
    table, vectors = skewed()
    (head,) = solve_heads(
        torch.from_numpy(vectors), table["y"].to_numpy().copy(), 2, [Objective(0.1)]
    )
    scaled = (vectors - vectors.mean(0)) / vectors.std(0)
    # Two columns of weights are penalised half as much as their difference would be.
    theirs = LogisticRegression(C=2 / (0.1 * 600), tol=1e-8).fit(scaled, table["y"])
    ours = head(torch.from_numpy(vectors)).softmax(1).numpy()
    assert ours == approx(theirs.predict_proba(scaled), abs=5e-3)


def test_selection_sees_an_empty_group_that_two_shortcuts_would_sink():
    biases = np.repeat([[0, 0], [1, 0], [0, 1], [1, 1], [0, 1], [1, 0]], [400, 20, 20] * 2, axis=0)
    labels = np.repeat([0, 1], 440)
    conflicts = (biases != labels[:, None]).sum(1)
    noise = np.random.default_rng(0).normal(size=880)
    leaning, even = 6 - 4 * conflicts + noise, 1.3 + noise
    assert (leaning > 0)[conflicts == 1].mean() > (even > 0)[conflicts == 1].mean()
    scorer = GroupScorer(Split(np.arange(880), labels, biases))
    assert scorer.score(even) > scorer.score(leaning) + 50


def test_a_few_mislabelled_rows_do_not_make_guessing_win():
    labels, bias = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [3000, 3000, 5, 3000], axis=0).T
    noise = np.random.default_rng(0).normal(size=9005)
    sound = np.where((labels == 1) & (bias == 0), -2, 2) + noise
    scorer = GroupScorer(Split(np.arange(9005), labels, bias[:, None]))
    assert scorer.accuracies(sound).min() < 10 < scorer.accuracies(noise).min()
    assert scorer.score(sound) > scorer.score(noise) + 20


def test_the_selection_score_against_hand_calculation():
    labels, bias = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [990, 990, 30, 990], axis=0).T
    margin = np.where((labels == 1) & (bias == 0), -1.0, 1.0)
    # Three groups have 100% at a trust of 990 / (990 + 10), and one has 0% at 30 / (30 + 10).
    scorer = GroupScorer(Split(np.arange(3000), labels, bias[:, None]))
    assert scorer.score(margin) == approx(0.25 * 100 * 2.97 / (2.97 + 0.75))


def test_auto_beats_erm_and_never_looks_at_test_labels(skewed, fit_on):
    table, vectors = skewed(900)
    report, weights, shown = fit_on(table, vectors, method="auto")
    assert report["worst_group"] > report["models"]["erm"]["worst_group"] + 15
    assert report["comparisons"]["auto"]["group_mean"]["low"] > 0 and report["outcome"] == "helped"
    assert all(name in shown for name in ("Group weights", "Joint logit adjustment", "DFR", "GMBM"))
    is_test = table["split"] == "test"
    table.loc[is_test, "y"] = np.random.default_rng(0).permutation(table["y"][is_test])
    again, same_weights, _ = fit_on(table, vectors, method="auto")
    assert again["training"] == report["training"] and same_weights == weights


def test_auto_beats_erm_with_many_classes_and_values(fit_on):
    rng = np.random.default_rng(0)
    y, other = rng.integers(6, size=(2, 2400))
    is_test = np.arange(2400) % 2 == 0
    a = np.where(is_test | (rng.random(2400) < 0.1), other, y)
    vectors = np.hstack([2.5 * np.eye(6)[y], 8 * np.eye(6)[a]]) + rng.normal(size=(2400, 12))
    split = np.where(is_test, "test", "train")
    table = pd.DataFrame({"image": range(2400), "y": y, "a": a, "split": split})
    report, _, _ = fit_on(table, vectors, method="auto")
    assert report["group_mean"] > report["models"]["erm"]["group_mean"] + 10


def test_auto_says_when_nothing_beats_erm(skewed, fit_on):
    table, vectors = skewed(300, agreement=0.5)
    vectors[:, 0] += 40 * table["y"]
    assert "Nothing beat plain ERM" in fit_on(table, vectors, method="auto")[2]


def test_the_order_of_the_rows_changes_nothing(skewed, fit_on):
    table, vectors = skewed(200)
    order = np.random.default_rng(0).permutation(200)
    options = {"method": "dfr", "split": None, "seeds": 2}
    first = fit_on(table, vectors, **options)
    assert fit_on(table.iloc[order], vectors[order], **options) == first
    assert "over 2 seeds" in first[2]


def test_unlabelled_helps_and_ignores_the_bias_labels(skewed, fit_on):
    table, vectors = skewed(1500, agreement=0.88)
    report, _, shown = fit_on(table, vectors, method="unlabelled")
    assert report["worst_group"] > report["models"]["erm"]["worst_group"] + 5
    assert "adjusted" in shown
    shuffled = table.assign(a=np.random.default_rng(0).permutation(table["a"]))
    weights = [
        fit_on(rows, vectors, bias, method=method, split=None)[1]
        for rows, bias, method in (
            (table, "a", "unlabelled"),
            (shuffled, "a", "unlabelled"),
            (table, None, None),
        )
    ]
    assert weights[0] == weights[1] == weights[2]


@pytest.mark.parametrize("method", ["unlabelled", "lff", "xrm"])
def test_from_scratch_the_bias_labels_change_no_weight(method, tiny, dataset, workspace):
    from gmbm_utils.engine.training.cache import train

    shuffled = dataset.with_attributes(np.random.default_rng(0).permutation(dataset.train.biases))
    first, second = (train(tiny.build(method), rows, workspace) for rows in (dataset, shuffled))
    assert first.folder != second.folder and (first["logits"] == second["logits"]).all()


def test_on_labels_that_cannot_be_learnt_no_gain_is_claimed(skewed, fit_on):
    table, vectors = skewed()
    table["y"] = np.random.default_rng(1).permutation(table["y"])
    report, _, shown = fit_on(table, vectors, None)
    assert report["outcome"] == "unclear" and "can replace" not in shown
    assert "no better than guessing" in shown and "do not use this model" in shown


def test_an_attribute_known_on_some_rows_is_predicted_and_scored_where_known(skewed, fit_on):
    table, vectors = skewed(1200)
    table["a"] = table["a"].where(np.arange(1200) % 4 == 0)
    with pytest.raises(InputError, match="keep_blank=True"):
        fit_on(table, vectors, method="auto")
    report, _, shown = fit_on(table, vectors, method="auto", keep_blank=True)
    assert "known on 200 training rows, and was predicted on 600" in shown
    assert report["n"] == 400
    assert sum(value["n"] for value in report["attributes"]["a"]["values"].values()) == 100
    assert report["group_mean"] > report["models"]["erm"]["group_mean"] + 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:-1], "59 rows, but the table has 60"),
        (
            lambda x: np.where(np.arange(60)[:, None] == 7, np.nan, x),
            "NaN or infinity in 1 row \\(7",
        ),
        (lambda x: x.astype(object), "cannot be read"),
        (lambda x: x[:, 0], "one row an image"),
    ],
)
def test_bad_embeddings_are_refused(spoil, message, skewed, fit_on, tmp_path):
    table, vectors = skewed(60)
    np.save(tmp_path / "x.npy", spoil(vectors))
    with pytest.raises(InputError, match=message):
        fit_on(table, tmp_path / "x.npy")
    assert not (tmp_path / "m").exists()
