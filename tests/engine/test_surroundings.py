"""`unlabelled` on patches: the subject, its surroundings, and the cap on the price."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx

from gmbm_utils import discover, export_onnx, fit, load_model, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.networks import embeddings, patches
from gmbm_utils.engine.networks.patches import Kinds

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


def test_the_surroundings_are_passed_over_by_the_model_that_ships(scenes, tmp_path):
    import onnxruntime

    fitted = fit(scenes(), out=tmp_path / "m", size=56, options={"price": 20})
    ours, plain = accuracies(fitted)
    assert ours > max(0.9, plain + 0.1) and fitted.outcome == "helped"
    assert "75% of the average picture" in str(fitted)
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
    assert main(["cache", "--clear"]) == 0 and not list(tmp_path.rglob("tokens-*"))


def test_with_no_shortcut_nothing_is_lost(scenes, tmp_path):
    ours, plain = accuracies(fit(scenes(agreement=0.5), out=tmp_path / "m", size=56))
    assert ours > plain - 0.015


def test_a_class_that_lies_in_the_surroundings_is_kept(scenes, tmp_path):
    fitted = fit(scenes(agreement=0.5), label="place", out=tmp_path / "m", size=56)
    assert "the cap is 2" in str(fitted) and accuracies(fitted, "place")[0] >= 0.97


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
    assert kinds.subject(image)[0, :3].tolist() == approx([1, 2, 0], abs=2e-3)
    assert kinds.amounts(image)[0, :4].tolist() == approx([0.25, 0.25, 0.5, 0])


@given(st.integers(0, 2**32 - 1), st.floats(1e-3, 1e3))
def test_a_stored_patch_is_within_half_a_step(seed, scale):
    tokens = (scale * np.random.default_rng(seed).normal(size=(5, 384))).astype("f")
    for is_exact, steps in ((False, 253), (True, 64_000)):
        frozen = patches.FrozenTokens("", "", None, None, is_exact)
        back = frozen.unpacked(frozen._quantise(tokens))
        assert (np.abs(back - tokens) <= np.abs(tokens).max(1, keepdims=True) / steps).all()


def test_fit_and_then_discover_pass_each_image_once_for_each_precision(
    scenes, tmp_path, monkeypatch
):
    passes, stream = Counter(), embeddings.Embedder.stream

    def counted(embedder, paths, *rest):
        passes.update((path, embedder.is_exact) for path in paths)
        return stream(embedder, paths, *rest)

    monkeypatch.setattr(embeddings.Embedder, "stream", counted)
    fitted = fit(scenes(), out=tmp_path / "m", size=56, seeds=2)
    assert load_model(fitted.folder).config["pools_subject"] and passes.total() == 420
    discover(tmp_path / "t.csv", size=56)
    assert set(passes.values()) == {1}


def test_a_fine_tuned_network_is_held_to_the_price_too(scenes, tmp_path, resnet_weights):
    table = scenes(n=200)

    def fitted(price):
        options = {"size": 32, "epochs": 2, "tuned_stages": 5, "weights": resnet_weights}
        fit(table, out=tmp_path / str(price), options={"price": price}, **options)
        return json.loads((tmp_path / str(price) / "metrics.json").read_text())

    assert fitted(2)["training"]["price"]["paid"] <= 2
    models = fitted(0)["models"]
    assert models["unlabelled"]["auroc"] == models["erm"]["auroc"]
