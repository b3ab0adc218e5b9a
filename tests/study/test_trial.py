"""The fine-tuned trial: its crops, encoders and pooled intervals, and runs that fail."""

import numpy as np
import torch
from pytest import approx

from gmbm_utils import Method, Study, comparison, register_method
from gmbm_utils.engine.networks.augmentations import crop
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.study import entries, pooled
from gmbm_utils.study.report import trial
from gmbm_utils.study.report.findings import summary
from gmbm_utils.study.results import Results


def test_a_crop_shows_from_60_to_100_percent_and_half_are_mirrored():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 32)
    places = torch.stack([ramp.expand(32, 32), ramp[:, None].expand(32, 32)])
    cropped = crop(places.expand(2000, 2, 32, 32))
    width, height = (cropped[:, :, -1, -1] - cropped[:, :, 0, 0]).T
    area = width.abs() * height
    assert 0.58 < area.min() < 0.62 and 0.95 < area.max() < 1.001
    assert (width < 0).float().mean() == approx(0.5, abs=0.05)


def test_each_balanced_encoder_sees_every_pair_about_as_often(tiny, dataset, workspace):
    trainer = Trainer(tiny.encoders("balanced"), dataset, workspace.cache, torch.device("cpu"))
    batch = trainer.method.draw(trainer.feed, torch.zeros(6000, dtype=torch.long))
    train = dataset.train
    for j, rows in enumerate(batch.index.chunk(2)):
        pairs = 10 * train.labels + train.biases[:, j]
        shares = np.unique(pairs[rows], return_counts=True)[1] / 6000
        assert shares == approx(1 / len(np.unique(pairs)), rel=0.5)


def test_the_pooled_lead_against_hand_calculation():
    labels, values = (
        np.repeat([0, 0, 1, 1], [10, 2, 4, 20]),
        np.repeat([0, 1, 0, 1], [10, 2, 4, 20]),
    )
    worse = labels.copy()
    worse[[10, 12]] ^= 1  # one of two, and one of four
    ours, theirs = ([pooled.packed(labels, values[:, None], x)] * 3 for x in (labels, worse))
    assert pooled.lead(ours, theirs, [0])[0] == approx((50 + 25) / 4)


def test_the_pooled_interval_covers_the_true_lead():
    rng, hits = np.random.default_rng(0), 0
    cells = np.array(list(np.ndindex(2, 2, 2))).repeat([300, 20, 9, 60, 50, 7, 30, 300], axis=0)
    labels, biases = cells[:, 0], cells[:, 1:]
    for _ in range(150):
        ours, theirs = (
            [pooled.packed(labels, biases, labels ^ (rng.random(len(labels)) > x))]
            for x in (0.9, 0.8)
        )
        _, low, high = pooled.lead(ours, theirs, [0, 1])
        hits += low <= 10 <= high
    assert 0.92 <= hits / 150 < 1


def test_without_its_control_the_trial_judges_nothing(tmp_path):
    results = Results(tmp_path)
    assert trial.celeba_verdict(results, "erm").verdict == "unjudged"
    assert "On photographs it is unjudged" in summary(results)


def test_a_run_that_did_not_train_has_no_score(own_registries, monkeypatch):
    @register_method("stuck")
    class Stuck(Method):
        def forward(self, batch):
            return {
                "loss": torch.nn.functional.cross_entropy(
                    0 * self.classifier(batch.inputs), batch.labels
                )
            }

    monkeypatch.setattr(entries, "_FEWEST_STEPS", 1)
    study = Study("tiny")
    assert "where guessing has 2.30" in entries.failure(study.run("stuck"))
    assert study.results.values("fb-cmnist", 0.99, "stuck", "unbiased").isna().tolist() == [True]
    assert "failed" in str(comparison(study.results))
