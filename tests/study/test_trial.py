"""Fine-tuning on photographs: its recipe, encoders and intervals, and runs that fail."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from gmbm_utils import (
    Method,
    Study,
    compare,
    comparison,
    fit,
    register_method,
    sba,
    unbiased_accuracy,
)
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.datasets import BENCHMARKS, load_dataset
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.augmentations import crop
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.study import answers, entries
from gmbm_utils.study.report import trial
from gmbm_utils.study.report.verdicts import difference, fact
from gmbm_utils.study.results import Results
from gmbm_utils.tools.fit.plan import Plan, stages_to_tune
from gmbm_utils.tools.networks import image_size, named_network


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


def test_the_images_noise_against_hand_calculation():
    labels = np.repeat([0, 1], 4)
    worse = labels ^ np.isin(np.arange(8), [0, 1])  # half of one class
    ours, theirs = ([answers.packed(labels, np.empty((8, 0), int), x)] * 2 for x in (labels, worse))
    # An image weighs 12.5 points, and four lie 0.5 from their class's mean change.
    spread, floor = 4 * (12.5 * 0.5) ** 2, 2 * 12.5**2 * 4 / 6
    assert answers.image_noise(ours, theirs, "aa", None) == approx((floor, spread))
    assert answers.image_noise(ours, theirs, "ab", None) == approx((floor + spread, 0))


@pytest.mark.parametrize("test_sets", ["aaa", "abc"])
@pytest.mark.parametrize("luck", [0, 0.03])
def test_a_leads_interval_covers_the_truth_whichever_noise_is_larger(test_sets, luck):
    """Each image is hard for a method on most seeds, which the seeds' spread cannot show."""
    rng, hits = np.random.default_rng(0), 0
    labels, values = np.array(list(np.ndindex(2, 2))).repeat([150, 20, 30, 150], axis=0).T
    for _ in range(60):
        hardness = {name: rng.random((2, len(labels))) for name in test_sets}
        rights = [
            [hardness[name][m] < skill + rng.normal(0, luck) for name in test_sets]
            for m, skill in enumerate((0.8, 0.7))
        ]
        scores = [
            pd.Series(unbiased_accuracy(labels, labels ^ ~x, values) for x in each)
            for each in rights
        ]
        packed = [
            [answers.packed(labels, values[:, None], labels ^ ~x) for x in each] for each in rights
        ]
        found = difference(*scores, answers.image_noise(*packed, test_sets, 0))
        hits += found.low <= 10 <= found.high
    assert hits >= 54


def test_without_its_control_the_photographs_judge_nothing(tmp_path):
    assert trial.controlled(Results(tmp_path), fact(True, "a lead")).verdict == "unjudged"


def test_gmbm_has_one_recipe_in_fit_in_compare_and_in_table_4(pictures, own_registries):
    network = named_network("resnet18", tuned_stages=stages_to_tune(None, ["gmbm"], None))
    fitted = Plan("gmbm", network, image_size(network, None)).specs(images=8069, seed=0)
    study = Study("full")

    def settings(spec):
        return [
            (x.method, x.options, x.network, x.data.size, replace(x.recipe, threads=1))
            for x in spec.stages()
        ]

    assert all(settings(fitted[x]) == settings(study.spec(x, "celeba-tuned")) for x in fitted)
    assert fitted["erm"].recipe == fitted["gmbm"].parent.recipe
    table = pictures(48)
    compare(study, ["erm", "gmbm"], table=table, image="file", label="y", bias="mark", train=False)
    small = Plan("gmbm", network, 64).specs(images=36, seed=0)
    own = list(BENCHMARKS)[-1]
    assert all(settings(small[x]) == settings(study.spec(x, own)) for x in small)


def test_fit_fine_tunes_gmbm_and_prints_the_papers_scores(
    pictures, tmp_path, resnet_weights, caplog
):
    caplog.set_level("INFO")
    options = {"method": "gmbm", "weights": resnet_weights, "size": 28, "epochs": 1}
    fitted = fit(pictures(48), "file", "y", "mark", tmp_path / "m", **options)
    assert caplog.text.index("takes about") < caplog.text.index("Training gmbm")
    assert json.loads((tmp_path / "m/config.json").read_text())["tuned_stages"] == 5
    rows = pd.read_csv(tmp_path / "m/predictions.csv")
    shown = fitted.audit.papers_scores().frame.set_index("Metric")["gmbm"]
    assert shown["SBA"] == f"{sba(rows['y'], rows['prediction'], rows['mark']):.2f}"
    assert all(x in str(fitted) for x in ("Unbiased accuracy: mark", "Conflicting", "MABA", "SBA"))


def test_cocos_controls_against_hand_calculation(tmp_path, workspace, make_coco):
    root = make_coco(tmp_path / "coco")
    path = root / "annotations/captions_val2017.json"
    content = json.loads(path.read_text())
    content["annotations"] += [{"id": 99 + i, "image_id": i, "caption": "A dog"} for i in range(20)]
    path.write_text(json.dumps(content))
    place, data = replace(workspace, data=tmp_path), DataSpec("coco", size=32)
    dataset = load_dataset(data, place)
    test = dataset.test
    is_strict = np.array([int(x.stem) >= 20 for x in dataset.images.files.take(test.rows).paths])
    # Right on the release's images alone, by less than the classes' log odds of 9 to 1.
    predictions = np.where(is_strict, test.labels, 1 - test.labels)
    run = type("Run", (dict,), {"spec": RunSpec(data)})(
        labels=test.labels,
        biases=test.biases,
        predictions=predictions,
        logits=np.eye(2)[predictions],
        train_labels=np.repeat([0, 1], [1, 9]),
    )
    found = entries.coco_controls(run, place)
    assert 0 < found["strict:images"] == is_strict.sum() < len(test)
    assert found["strict:unbiased"] == 100 and found["accuracy"] == approx(100 * is_strict.mean())
    assert found["moved_threshold:accuracy"] == approx(100 * np.mean(test.labels == 0))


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


@pytest.mark.parametrize(
    ("losses", "has_failed"),
    [
        ([0.66, 0.57], False),  # a hard task, cut short
        ([0.6], False),
        ([0.69, 0.5, 0.5], False),
        ([0.45, 0.45], False),
        ([0.6, 0.59], True),
        ([0.66, 0.6, 0.58, 0.57], True),
        ([0.68], True),
        ([0.9, 0.68], True),
    ],
)
def test_a_loss_that_still_falls_is_no_failure_unless_it_is_that_of_guessing(losses, has_failed):
    facts = {
        "spec": RunSpec(DataSpec("fb-cmnist")),
        "record": {"n_train": 60_000},
        "history": pd.DataFrame({"loss": losses}),
    }
    run = type("Run", (dict,), facts)(train_labels=np.arange(2), predictions=np.arange(2))
    assert bool(entries.failure(run)) == has_failed
