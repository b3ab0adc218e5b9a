"""Metrics and losses give the right number or a refusal, for what an ordinary loop holds."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from gmbm_utils import InputError, conflicting_accuracy, maba, sba, unbiased_accuracy
from gmbm_utils.nn import ABILLoss, GroupDROLoss

RNG = np.random.default_rng(0)
Y, TRAIN_Y = RNG.integers(2, size=(2, 200))
B, TRAIN_B = (
    pd.DataFrame(
        {"sex": np.where(RNG.random(200) < q, y, 1 - y), "site": RNG.integers(3, size=200)}
    )
    for y, q in ((Y, 0.6), (TRAIN_Y, 0.95))
)
P = np.where(RNG.random(200) < 0.8, Y, B["sex"])


@pytest.mark.parametrize(
    "collect",
    [
        lambda x: list(torch.tensor(x)),
        lambda x: tuple(map(np.array, x)),
        lambda x: torch.tensor(x).float().requires_grad_(),
        lambda x: pd.Series(list(torch.tensor(x))) if x.ndim == 1 else x,
        lambda x: dict(zip("ab", torch.tensor(x).T, strict=True)) if x.ndim == 2 else x == 1,
    ],
)
def test_sba_is_the_same_however_a_loop_collected_its_rows(collect):
    assert sba(*map(collect, (Y, P, B.to_numpy()))) == pytest.approx(sba(Y, P, B))


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        (Y, np.clip(P + RNG.normal(0, 0.2, 200), 0, 1), "fractions"),
        (2 * Y - 1, Y, r"\(0, 1\) and the labels \(-1, 1\)"),
        (Y, 2 * Y - 1, "do not name the classes alike"),
        (B["site"] + 1, B["site"], "do not name the classes alike"),
        (Y, Y.astype(str), "do not name the classes alike"),
        (list(torch.tensor(Y).split(50)), list(torch.tensor(P).split(50)), "list of batches"),
        (list(torch.tensor(Y).split(64)), list(torch.tensor(P).split(64)), "list of batches"),
    ],
)
def test_predictions_that_are_no_classes_of_the_labels_are_refused(labels, predictions, message):
    with pytest.raises(InputError, match=message):
        sba(labels, predictions, B)


def test_a_predicted_class_that_no_label_has_is_scored():
    # Of three rows, one goes from class 1 to class 2: two gaps of 1/3, over three classes.
    assert sba([0, 1, 1], [0, 1, 2], ["a"] * 3) == pytest.approx(100 * (2 / 3) / 3 / 2)


def test_maba_matches_the_training_columns_by_name():
    assert maba(Y, P, B, TRAIN_Y, TRAIN_B[["site", "sex"]]) == maba(Y, P, B, TRAIN_Y, TRAIN_B)


@pytest.mark.parametrize("train", [TRAIN_B.rename(columns={"sex": "age"}), TRAIN_B.astype(str)])
def test_maba_refuses_training_attributes_that_are_others(train):
    with pytest.raises(InputError, match="train_biases"):
        maba(Y, P, B, TRAIN_Y, train)


LABELS, MARKS = torch.arange(64) % 2, torch.arange(64) // 48
LOGITS = nn.functional.one_hot(LABELS) * torch.where(MARKS == LABELS, 1.0, 0.5)[:, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_group_dro_moves_its_weights_alike_after_a_cast_to_half_precision(dtype):
    wide, half = GroupDROLoss(LABELS, MARKS), nn.ModuleList([GroupDROLoss(LABELS, MARKS)]).to(dtype)
    for _ in range(50):
        expected, found = wide(LOGITS, LABELS, MARKS), half[0](LOGITS.to(dtype), LABELS, MARKS)
    assert found == expected and torch.equal(half[0].weights, wide.weights)


def test_a_batch_that_overflows_leaves_no_trace_in_group_dro():
    hit, spared = GroupDROLoss(LABELS, MARKS), GroupDROLoss(LABELS, MARKS)
    assert not hit(LOGITS.index_fill(0, torch.tensor(0), torch.inf), LABELS, MARKS).isfinite()
    assert hit(LOGITS, LABELS, MARKS) == spared(LOGITS, LABELS, MARKS)


def test_the_papers_accuracies_on_the_worked_case(worked_case):
    labels, predictions, a, b = worked_case.T
    assert unbiased_accuracy(labels, predictions, worked_case[:, 2:]) == pytest.approx(75)
    found = [conflicting_accuracy(labels, predictions, x, labels, x) for x in (a, b)]
    assert found == pytest.approx([50, 58.33], abs=0.01)


def test_abil_loss_shows_its_terms_and_its_attention():
    criterion, images = ABILLoss(4, B.to_numpy(), beta=0.5), torch.rand(6, 3, 28, 28)
    batch = torch.tensor(Y[:6]), torch.tensor(B.to_numpy()[:6])
    loss = criterion(torch.rand(6, 4), nn.Linear(4, 2), images, *batch)
    terms = criterion.terms
    torch.testing.assert_close(loss, terms["main_loss"] + 0.5 * terms["bias_loss"])
    torch.testing.assert_close(criterion.attention.sum(1), torch.ones(6))
