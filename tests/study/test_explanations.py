"""The wedges, the sharpened attention, and the penalty's two controls."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from gmbm_utils import InputError, Study, losses, shortcut_digits
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.datasets import load_dataset, many_shortcuts
from gmbm_utils.engine.training.loop import Trainer


def test_each_wedge_has_its_own_strength_and_says_nothing_in_testing(workspace):
    dataset = load_dataset(DataSpec("shortcuts-6", stand_in=True), workspace)
    train, test = ((x.biases == x.labels[:, None]).mean(0) for x in (dataset.train, dataset.test))
    assert train == approx(many_shortcuts.STRENGTHS, abs=0.01) and test == approx(0.1, abs=0.03)


def test_a_shortcut_paints_its_own_sixth_and_leaves_the_digit_white():
    digits, biases = np.zeros((7, 28, 28), np.uint8), np.eye(7, 6, dtype=int)
    digits[:, 14, 14] = 255
    *changed, plain = many_shortcuts.paint(digits, biases)
    areas = (np.array(changed) != plain).any(3)
    assert areas.sum(0).max() == 1 and areas.mean((1, 2)) == approx(1 / 6, abs=0.025)
    assert plain[14, 14].tolist() == [255] * 3


@pytest.mark.parametrize("strengths", [[], [0.9] * 7, [90]])
def test_bad_strengths_are_refused(strengths, workspace):
    with pytest.raises(InputError, match="1 to 6 numbers from 0 to 1"):
        shortcut_digits(DataSpec("mine"), workspace, strengths)


def test_unlabelled_shortcuts_stay_in_the_images_and_are_measured():
    study = Study("tiny")
    run, whole = study.run("abil-two-labelled", "shortcuts-4"), study.dataset("shortcuts-4")
    part = load_dataset(run.spec.data, study.workspace)
    assert np.array_equal(part.images.array, whole.images.array)
    assert np.array_equal(run["train_biases"], whole.train.biases[:, [0, 2]])
    assert len(study.results.family("shortcuts-4", None, "abil-two-labelled", "pull")) == 4


def test_a_pull_against_hand_calculation():
    test = Split(np.arange(4), np.array([0, 0, 1, 1]), np.array([[0, 2], [3, 2], [3, 2], [4, 1]]))
    assert many_shortcuts.pulls(test, np.array([0, 3, 3, 1])) == approx([200 / 3, 0])


def test_sharpness_multiplies_the_cosines(tiny, dataset, workspace):
    method = Trainer(
        tiny.abil(sharpness=10.0), dataset, workspace.cache, torch.device("cpu")
    ).method
    h, b = torch.rand(5, 8), torch.rand(5, 3, 8)
    expected = (10 * F.cosine_similarity(h[:, None], b, dim=2)).softmax(1)
    torch.testing.assert_close(method.attention(h, b), expected)


def test_the_controls_against_autograd_and_they_outlast_a_perfect_fit():
    torch.manual_seed(0)
    head, h, b = torch.nn.Linear(6, 4), torch.rand(9, 6, requires_grad=True), torch.rand(9, 2, 6)
    labels, logits = head(h).argmax(1), head(h)
    gradient, error = torch.autograd.grad(
        F.cross_entropy(logits, labels, reduction="sum"), (h, logits)
    )
    unit_error = losses.penalties("gradient", h, b, gradient / error.norm(dim=1, keepdim=True))
    shifts = head(h[:, None] + losses.residual(b, h[:, None])) - logits[:, None]
    expected = {"unit-error": unit_error, "head": 3 * shifts.var(2).mean(0)}
    for kind, values in expected.items():
        torch.testing.assert_close(losses.lasting_penalties(kind, h, head, labels, b), values)

    with torch.no_grad():
        head.bias[0] += 200  # so every image is surely of class 0
    labels = torch.zeros_like(labels)
    assert losses.gsft(h, head, labels, b)["penalty"] == 0
    assert all(losses.lasting_penalties(x, h, head, labels, b).min() > 1e-3 for x in expected)
