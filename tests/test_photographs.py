"""Backbones, embeddings, `auto`, and fitting with few bias labels or none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from sklearn.linear_model import LogisticRegression
from torch import nn

from gmbm_utils import Preprocessing, discover, embed, fit, predict, register_backbone
from gmbm_utils.cli import main
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework.heads import Objective, solve_heads
from gmbm_utils.engine.framework.selection import GroupScorer
from gmbm_utils.engine.networks import backbones, devices, embeddings
from gmbm_utils.errors import InputError
from gmbm_utils.tools.discover import candidates as shortcuts


def module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2)]
    layers[1].running_mean += 0.5
    return nn.Sequential(*layers, nn.Flatten()).eval()


@pytest.fixture
def backbone():
    return register_backbone(module(), Preprocessing(32))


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
    assert (
        report["comparisons"]["auto"]["group_mean"]["low"] > 0
        and "is better than plain ERM" in shown
    )
    assert all(name in shown for name in ("Group weights", "Logit adjustment", "DFR", "GMBM"))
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


def test_unlabelled_falls_back_to_erm_on_weak_evidence(skewed, fit_on):
    table, vectors = skewed()
    table["y"] = np.random.default_rng(1).permutation(table["y"])
    assert "so this is plain ERM" in fit_on(table, vectors, None)[2]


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


def test_embed_agrees_with_the_plain_module(pictures, backbone, tmp_path, monkeypatch):
    from PIL import Image
    from torchvision.transforms import functional

    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    pictures(3)
    steps = Preprocessing(32)
    images = [
        Image.open(p).resize((32, 32), Image.Resampling.BILINEAR)
        for p in sorted(tmp_path.glob("*.png"))
    ]
    inputs = torch.stack(
        [functional.normalize(functional.to_tensor(x), steps.mean, steps.std) for x in images]
    )
    assert embed(tmp_path, backbone) == approx(module()(inputs).detach().numpy(), abs=1e-4)


def test_each_image_is_embedded_once_and_a_killed_pass_resumes(
    pictures, backbone, tmp_path, monkeypatch
):
    pictures(40)
    paths = sorted(tmp_path.glob("*.png"))
    counts, call = [], embeddings.Embedder.__call__

    def counted(self, pixels):
        if sum(counts) == 8 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            raise KeyboardInterrupt
        counts.append(len(pixels))
        return call(self, pixels)

    monkeypatch.setattr(embeddings.Embedder, "__call__", counted)
    monkeypatch.setattr(embeddings, "_CHUNK", 8)
    monkeypatch.setattr(embeddings, "_CPU_BATCH_PIXELS", 4 * 32**2)
    with pytest.raises(KeyboardInterrupt):
        embed(paths[:30], backbone)
    first = embed(paths[:30], backbone)
    assert sum(counts) == 30
    assert (embed(paths[::-1], backbone)[::-1][:30] == first).all() and sum(counts) == 40


def test_a_damaged_cache_or_no_download_gives_the_remedy(
    pictures, backbone, tmp_path, workspace, capsys
):
    pictures(3)
    first = embed(tmp_path, backbone)
    next(workspace.cache.glob("embeddings-*.sqlite")).write_bytes(b"x" * 4096)
    with pytest.raises(InputError, match="is damaged.*gmbm cache --clear"):
        embed(tmp_path, backbone)
    assert main(["cache", "--clear"]) == 0 and "Removed" in capsys.readouterr().out
    assert (embed(tmp_path, backbone) == first).all()
    with pytest.raises(InputError, match="could not be fetched.*weights="):
        embed(tmp_path, weights="not/a/hub/name")


def test_a_model_on_ones_own_module_predicts_elsewhere(
    pictures, backbone, tmp_path, workspace, monkeypatch
):
    fitted = fit(pictures(40), "file", "y", "mark", tmp_path / "m", backbone=backbone, method="dfr")
    expected = pd.read_csv(fitted.folder / "predictions.csv", dtype=str)["prediction"].tolist()
    shutil.rmtree(workspace.store)
    monkeypatch.setattr(backbones, "CUSTOM", {})
    with pytest.raises(InputError, match="backbone=module"):
        predict(fitted.folder, fitted.held_out)
    blank = module()
    nn.init.zeros_(blank[0].weight)
    assert (
        predict(fitted.folder, fitted.held_out, backbone=blank)["prediction"].tolist() == expected
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_discover_finds_a_planted_mark_and_fit_reads_its_table(
    classes, pictures, backbone, tmp_path
):
    table = pictures(240, agreement=0.85, classes=classes)
    found = discover(table, "file", "y", tmp_path / "found", backbone=backbone)
    written = pd.read_csv(tmp_path / "found/attributes.csv")
    assert [Path(name).name for name in written["file"]] == list(pd.read_csv(table)["file"])
    agreement = ((written["shortcut_1"] == "B") == written["mark"]).mean()
    assert max(agreement, 1 - agreement) > 0.95 and found.shortcuts[0].resembles == "mark"
    options = {"backbone": "small", "check_only": True}
    checks = fit(tmp_path / "found/attributes.csv", "file", "y", "shortcut_1", **options).checks
    assert "180 training and 60 test" in " ".join(checks)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_labels_give_no_shortcut(seed, skewed):
    table, vectors = skewed(seed=seed)
    views = [torch.from_numpy(vectors)]
    assert shortcuts.candidates(views, table["y"].to_numpy())
    assert not shortcuts.candidates(views, np.random.default_rng(seed + 9).permutation(table["y"]))


def test_the_discovery_page_works_offline_and_builds_the_command(pictures, tmp_path, browser_page):
    command = ["discover", str(pictures(300, agreement=0.8)), "--image", "file", "--label", "y"]
    assert main([*command, "--backbone", "small", "--out", str(tmp_path / "found")]) == 0
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    browser_page.check("input[value=shortcut_1]")
    assert browser_page.inner_text("pre").endswith("--backbone small --bias shortcut_1")
    assert browser_page.evaluate("[...document.images].filter(x => x.naturalWidth).length") >= 20
    assert not browser_page.faults


def test_utkface_is_deduplicated_and_skewed_in_training_alone(tmp_path, workspace):
    from dataclasses import replace

    folder = tmp_path / "utkface/UTKFace"
    folder.mkdir(parents=True)
    for i in range(800):
        (folder / f"{25 + 20 * (i & 1)}_{i >> 1 & 1}_{i >> 2 & 1}_{i}.jpg.chip.jpg").write_text(
            str(i)
        )
    for name, content in {
        "9_0_0_1": "child",
        "30_0_2": "no race",
        "25_0_0_900": "0",
        "45_1_0_901": "1",
    }.items():
        (folder / f"{name}.jpg.chip.jpg").write_text(content)
    dataset = load_dataset(DataSpec("utkface"), replace(workspace, data=tmp_path))
    assert len(dataset.test) == round(799 / 5)  # one copy is kept, and a contradicted pair is not

    def aligned(split):
        return (split.biases == split.labels[:, None]).all(1).mean()

    assert aligned(dataset.train) > 0.85 and 0.15 < aligned(dataset.test) < 0.35
