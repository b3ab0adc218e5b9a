"""Each image is embedded once, and as the plain module would."""

import shutil

import pandas as pd
import pytest
import torch
from pytest import approx
from torch import nn

from gmbm_utils import Preprocessing, embed, fit, predict, register_backbone
from gmbm_utils.cli import main
from gmbm_utils.engine.networks import backbones, devices, embeddings
from gmbm_utils.errors import InputError


def module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2)]
    layers[1].running_mean += 0.5
    return nn.Sequential(*layers, nn.Flatten()).eval()


@pytest.fixture
def backbone():
    return register_backbone(module(), Preprocessing(32))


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
