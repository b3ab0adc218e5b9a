"""Surroundings, kinds of patch, and marks."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pytest import approx

from gmbm_utils import InputError, discover, export_onnx, fit, load_model, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.networks import embeddings, patches
from gmbm_utils.engine.networks.kinds import Kinds
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.discover import candidates
from gmbm_utils.tools.review import Column

pytestmark = pytest.mark.usefixtures("dinov2")


def saved(images, tmp_path, **columns):
    for i, pixels in enumerate(images):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{i}.png")
    pd.DataFrame({"image": [f"{i}.png" for i in range(len(images))], **columns}).to_csv(
        tmp_path / "t.csv", index=False
    )
    return tmp_path / "t.csv"


@pytest.fixture
def scenes(tmp_path):
    """The class tints a subject faintly. The place, which follows it in training, is plain."""

    def make(agreement=0.95, tint=14, n=420):
        rng = np.random.default_rng(0)
        y, is_test = np.arange(n) % 2, np.arange(n) >= 0.7 * n
        place = np.where(rng.random(n) < np.where(is_test, 0.5, agreement), y, 1 - y)
        images = np.kron(rng.normal(60, 14, (n, 8, 8, 3)), np.ones((1, 7, 7, 1)))
        images[..., 1] += 60 * place[:, None, None]
        subjects = np.kron(rng.normal(190, 14, (n, 4, 4, 3)), np.ones((1, 7, 7, 1)))
        subjects[..., 0] += tint * y[:, None, None]
        images[:, 14:42, 14:42] = subjects
        split = np.where(is_test, "test", "train")
        return saved(images, tmp_path, label=y, place=place, split=split)

    return make


def accuracies(fitted, label="label"):
    written = pd.read_csv(fitted.folder / "predictions.csv")
    return [(written[x] == written[label]).mean() for x in ("prediction", "prediction_erm")]


def test_with_no_options_the_surroundings_are_passed_over_by_the_model_that_ships(
    scenes, tmp_path, monkeypatch
):
    import onnxruntime

    counts, call = [], embeddings.Embedder.__call__
    monkeypatch.setattr(
        embeddings.Embedder, "__call__", lambda x, y: counts.append(len(y)) or call(x, y)
    )
    fitted = fit(scenes(), out=tmp_path / "m", size=56)
    ours, plain = accuracies(fitted)
    assert ours > max(0.9, plain + 0.1) and fitted.outcome == "helped"
    assert "75% of the average picture" in str(fitted)
    assert sum(counts) < 420 + 126 + 100  # one pass, the test rows again, and the probes
    page = (fitted.folder / "report.html").read_text("utf-8")
    assert "taken for surroundings" in page and page.count("<img") == 16

    scored = pd.read_csv(fitted.folder / "predictions.csv").filter(regex="^probability").to_numpy()
    model = load_model(fitted.folder)
    inputs = torch.stack([model.preprocess(Image.open(x)) for x in fitted.held_out])
    session = onnxruntime.InferenceSession(export_onnx(fitted.folder, tmp_path / "m.onnx"))
    for probabilities in (
        predict(fitted.folder, fitted.held_out).iloc[:, 2:].to_numpy(),
        model(inputs).softmax(1).detach().numpy(),
        session.run(None, {"images": inputs.numpy()})[0],
    ):
        assert probabilities == approx(scored, abs=1e-4)
    assert main(["cache", "--clear"]) == 0 and not list(tmp_path.rglob("patches-*"))


def test_with_no_shortcut_nothing_is_lost(scenes, tmp_path):
    ours, plain = accuracies(fit(scenes(agreement=0.5), out=tmp_path / "m", size=56))
    assert ours > plain - 0.015


def test_a_class_that_lies_in_the_surroundings_is_kept(scenes, tmp_path):
    fitted = fit(scenes(agreement=0.5), label="place", out=tmp_path / "m", size=56)
    assert "The class may lie there" in str(fitted) and accuracies(fitted, "place")[0] == 1


def test_a_subject_that_fills_the_picture_is_read_whole(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(240) % 2
    face = rng.uniform(30, 220, (4, 4, 3)) + rng.normal(0, 5, (240, 4, 4, 3))
    face[:, 0, 0, 0] += 30 * y
    table = saved(np.kron(face, np.ones((1, 14, 14, 1))), tmp_path, label=y)
    fitted = fit(table, out=tmp_path / "m", size=56)
    assert "The subject fills these pictures" in str(fitted)
    assert not load_model(fitted.folder).config["pools_subject"]


def test_the_pooled_vector_is_the_mean_of_the_subjects_patches():
    kinds, axes = Kinds(), torch.eye(384)
    kinds.centres.copy_(axes[:24].repeat(3, 1))
    kinds.is_inner.copy_((torch.arange(72) % 24 < 2).float())
    image = torch.stack([2 * axes[0], 4 * axes[1], 9 * axes[2], 9 * axes[2]])[None]
    assert kinds(image)[0, :3].tolist() == approx([1, 2, 0], abs=2e-3)
    assert kinds.amounts(image)[0, :4].tolist() == approx([0.25, 0.25, 0.5, 0])


@given(st.integers(0, 2**32 - 1), st.floats(1e-3, 1e3))
def test_a_stored_patch_is_within_half_a_step(seed, scale):
    tokens = (scale * np.random.default_rng(seed).normal(size=(5, 384))).astype("f")
    back = patches.FrozenPatches.unpacked(None, patches._rounded(tokens))
    assert (np.abs(back - tokens) <= np.abs(tokens).max(1, keepdims=True) / 253).all()


def agreement(sides, truth):
    return max(np.mean((sides == "B") == truth), np.mean((sides == "A") == truth))


def test_a_kind_of_patch_is_a_candidate_with_a_map_and_a_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "_splits", lambda *_: [])  # on so plain a task, they would win
    monkeypatch.setattr(candidates, "along", lambda *_: [])
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    has_it = (rng.random(300) < 0.85) == y
    images = np.kron(rng.uniform(0, 130, (300, 4, 4, 3)), np.ones((1, 14, 14, 1)))
    for i in np.flatnonzero(has_it):
        top, left = 14 * rng.integers(3, size=2)
        images[i, top : top + 28, left : left + 28] = (255, 255, 0)
    found = discover(saved(images, tmp_path, label=y), out=tmp_path / "found", size=56)
    first = found.shortcuts[0]
    assert first.candidate.kind is not None and len(found.maps[first.name]) == 8
    assert agreement(found.attributes[first.name], has_it) > 0.97
    sides = predict(tmp_path / "found", [tmp_path / f"{i}.png" for i in range(300)])
    assert list(sides[first.name]) == list(found.attributes[first.name])


def test_a_mark_and_a_blur_on_one_class_are_both_found(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    mark, blur = (rng.random((2, 300)) < 0.9) == y
    images = rng.integers(40, 200, (300, 32, 32, 3), np.uint8)
    images[blur] = [Image.fromarray(x).filter(ImageFilter.GaussianBlur(1)) for x in images[blur]]
    images[mark, :8, :8] = (255, 0, 0)
    found = discover(saved(images, tmp_path, label=y), backbone="small").attributes
    for truth in (mark, blur):
        assert max(agreement(found[f"shortcut_{i}"], truth) for i in (1, 2)) > 0.97


def test_the_class_itself_and_a_handful_do_not_come_first():
    rng, y = np.random.default_rng(0), np.arange(800) % 2
    colour = (rng.random(800) < 0.7) == y
    vectors = rng.normal(size=(800, 12))
    vectors[:, :2] += np.column_stack([12 * y, 6 * colour])
    for wrong in (40, 7):
        rows = pd.DataFrame({"image": "absent", "label": y ^ (np.arange(800) < wrong)})
        found = discover(rows, embeddings=vectors)
        assert agreement(found.attributes["shortcut_1"], colour) > 0.99
        assert agreement(found.attributes["shortcut_2"], y) == 1 and any(found.shortcuts[1].doubts)


def marks_of(rows, attribute="mark"):
    values = np.where(rows["mark"], "yes", "no")
    return pd.DataFrame({"image": rows["file"], "attribute": attribute, "value": values})


def test_marks_define_an_attribute_for_discover_and_fit(pictures, tmp_path):
    table = pictures(240, agreement=0.8)
    rows = pd.read_csv(table)
    rows.drop(columns="mark").to_csv(table, index=False)
    marks_of(rows[:60], "red corner").to_csv(tmp_path / "marks.csv", index=False)
    options = {"marks": tmp_path / "marks.csv", "backbone": "small"}
    found = discover(table, "file", "y", tmp_path / "found", **options)
    assert np.mean((found.attributes["red corner"] == "yes") == rows["mark"]) > 0.95
    assert "Kept your 60 marks of 'red corner'" in found.verdict
    fitted = fit(table, "file", "y", out=tmp_path / "m", method="dfr", epochs=1, **options)
    assert json.loads((fitted.folder / "config.json").read_text())["biases"] == ["red corner"]
    assert re.search(r"'red corner' is known on 4\d training rows", str(fitted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="value"), "has no column 'value'"),
        (lambda x: x.assign(value="yes"), "the one value 'yes'"),
        (lambda x: x.assign(image="q" + x["image"]), "no picture that is marked"),
        (lambda x: pd.concat([x, x[:1].assign(value="other")]), "a second value"),
        (lambda x: x.assign(attribute="y"), "which is the class"),
        (lambda x: x.assign(value=x["value"].where(x.index != 3)), "'value' in row"),
    ],
)
def test_bad_marks_are_refused(change, message, pictures):
    table = pictures(40)
    marks = change(marks_of(pd.read_csv(table), "corner"))
    with pytest.raises(InputError, match=message):
        fit(table, "file", "y", marks=marks, backbone="small", check_only=True)


def test_a_click_corrects_the_picture_that_was_clicked(pictures, tmp_path, browser_page):
    rows = pd.read_csv(pictures(200, agreement=0.8))
    for file, label in zip(rows["file"], rows["y"], strict=True):
        (tmp_path / f"all/{label}").mkdir(parents=True, exist_ok=True)
        (tmp_path / file).rename(tmp_path / f"all/{label}/=a,{file}")
    command = ["discover", str(tmp_path / "all"), "--backbone", "small", "--overwrite"]
    command += ["--out", str(tmp_path / "found")]
    assert main(command) == 0
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    browser_page.get_by_text("Correct its pictures").first.click()
    picture = browser_page.locator(".review figure").first
    name = picture.locator("figcaption").inner_text()
    picture.locator("select").select_option(label="B")
    with browser_page.expect_download() as download:
        browser_page.get_by_text("Save marks.csv").click()
    download.value.save_as(tmp_path / "marks.csv")
    assert pd.read_csv(tmp_path / "marks.csv").values.tolist() == [[name, "shortcut_1", "B"]]
    browser_page.locator(".checked").first.check()
    assert "--bias" not in browser_page.inner_text("pre")
    assert browser_page.get_by_text("New marks: 60.").is_visible()
    browser_page.locator(".tick").first.check()
    browser_page.goto("about:blank")
    browser_page.go_back()
    browser_page.wait_for_function("document.querySelector('pre').textContent.includes('--bias')")
    assert shlex.split(browser_page.inner_text("pre"))[-2:] == ["--bias", "shortcut_1"]
    assert not browser_page.faults

    before = pd.read_csv(tmp_path / "found/attributes.csv")
    assert main([*command, "--marks", str(tmp_path / "marks.csv")]) == 0
    after = pd.read_csv(tmp_path / "found/attributes.csv")
    changed = after["image"][after["shortcut_1"] != before["shortcut_1"]]
    assert any(path.endswith(name) for path in changed) and len(changed) < 10


def tagged(n, marked, seed=0):
    """Tags that are wrong on a cluster of a fifth of the images, and on a few others."""
    rng = np.random.default_rng(seed)
    truth, is_odd = rng.integers(2, size=n), rng.random(n) < 0.2
    vectors = rng.normal(size=(n, 24)).astype("f")
    vectors[:, :2] += np.column_stack([2 * truth, 6 * is_odd * (2 * truth - 1)])
    lead = np.where(is_odd, -2, 3) * (2 * truth - 1) + rng.normal(0, 2, n)
    marks = np.where(marked(truth, lead), truth, UNKNOWN)
    logits = np.outer(lead, [-0.5, 0.5]).astype("f")
    return Column.of("x", "ab", vectors, marks, np.ones(n, bool), logits), truth, is_odd


def test_marks_spread_to_similar_images_and_one_does_not_end_all_doubt():
    many, truth, is_odd = tagged(600, lambda truth, _: np.arange(600) < 60)
    assert (many.first == truth)[is_odd].mean() < 0.3 < 0.8 < (many.codes == truth)[is_odd].mean()
    first_error = np.flatnonzero(many.first != truth)[0]
    one, *_ = tagged(600, lambda *_: np.arange(600) == first_error)
    none, *_ = tagged(600, lambda *_: False)
    close = [(np.abs(np.diff(x.logits)) < 1.4).sum() for x in (one, none)]
    assert 0.5 < close[0] / close[1] < 2 and one.error_rate() is None


def test_marks_do_not_wipe_out_a_rare_value():
    rng, kept = np.random.default_rng(0), []
    for _ in range(5):
        truth = rng.random(1000) < 0.05
        lead = 1.8 * truth + rng.normal(size=1000) - 1  # most that it picks are wrong
        vectors = np.column_stack([lead, rng.normal(size=(1000, 23))]).astype("f")
        marks = np.full(1000, UNKNOWN)
        for shown in (np.flatnonzero(lead > 0)[:30], np.flatnonzero(lead <= 0)[:30]):
            marks[shown] = truth[shown]
        logits = np.outer(lead, [-1, 1]).astype("f")
        column = Column.of("x", "ab", vectors, marks, np.ones(1000, bool), logits)
        kept.append(column.codes[truth & ~column.is_marked].mean())
    assert np.mean(kept) > 1 / 3  # if each mark counts alike, about a quarter is left


def test_the_marks_error_rate_covers_the_true_one():
    covered = 0
    for seed in range(100):
        column, truth, _ = tagged(400, lambda *_: np.arange(400) < 60, seed)
        _, low, high = column.error_rate()
        covered += low <= 100 * (column.codes != truth)[60:].mean() <= high
    assert covered >= 92
