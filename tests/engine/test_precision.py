"""The fast paths give what the plain ones do. Nothing here is timed."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx
from torch import nn

from gmbm_utils import InputError, Preprocessing, embed, fit, predict, register_backbone
from gmbm_utils.engine.networks import devices, precision
from gmbm_utils.engine.networks.embeddings import Embedder
from gmbm_utils.metrics import refine_groups
from gmbm_utils.tools.model.folder import load_model

CPU = torch.device("cpu")


@pytest.fixture
def int8(monkeypatch):
    """Force the path, whatever this CPU has and however small the module."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(precision, "has_int8", lambda: True)
    monkeypatch.setattr(precision, "_FEWEST_LINEAR_WEIGHTS", 0)
    monkeypatch.setattr(precision, "_SLOWEST", np.inf)


def layers():
    torch.manual_seed(0)
    pooled = [nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    return nn.Sequential(*pooled, nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 32, bias=False))


@torch.no_grad()
def test_an_integer_layer_is_within_its_rounding():
    torch.manual_seed(0)
    layer = nn.Linear(96, 40)
    inputs = torch.randn(3, 7, 96) * torch.logspace(-2, 2, 7)[:, None] + 1
    error = (precision.Int8Linear(layer)(inputs) - layer(inputs)).norm(dim=2)
    assert 0 < (error / layer(inputs).norm(dim=2)).max() < 0.02
    layer.weight.fill_(1)  # the largest sums, which overflow with 8-bit weights on AVX2
    extreme = torch.ones(1, 96).index_fill(1, torch.tensor([0]), 0)
    assert precision.Int8Linear(layer)(extreme).numpy() == approx(layer(extreme).numpy(), rel=1e-5)


def test_the_probe_refuses_a_module_that_rounding_ruins(int8):
    class Outlier(nn.Module):
        def forward(self, x):
            return x + 1e4 * (torch.arange(48) == 0)

    ruined = layers()
    ruined.insert(2, Outlier())
    ruined[3].weight.data[:, 0] = 0
    assert Embedder(layers(), Preprocessing(32), CPU).precision == "int8"
    assert Embedder(ruined, Preprocessing(32), CPU).precision == "float32"


def test_precisions_never_mix_and_an_image_is_rounded_alike_in_any_company(
    int8, pictures, tmp_path
):
    pictures(12)
    name, paths = register_backbone(layers(), Preprocessing(32)), sorted(tmp_path.glob("*.png"))
    some, exact = embed(paths[:4], name, precision="fast"), embed(paths, name)
    fast = embed(paths, name, precision="fast")
    assert (fast[:4] == some).all() and (fast != exact).any(1).all()
    assert precision.centred_cosines(torch.tensor(fast), torch.tensor(exact)).min() > 0.98
    embedder = Embedder(layers(), Preprocessing(32), CPU)
    assert (embedder(torch.tensor(embedder.read(paths[9]))[None]).numpy() == fast[9]).all()
    with pytest.raises(InputError, match="cannot be 'half'"):
        embed(paths, name, precision="half")


def test_what_fit_scores_is_what_the_model_gives_though_it_trained_in_int8(
    int8, pictures, tmp_path, workspace, monkeypatch
):
    options = {"backbone": register_backbone(layers(), Preprocessing(32))}
    options["options"] = {"candidates": "logit-adjustment"}
    fitted = fit(pictures(200), "file", "y", "mark", tmp_path / "m", **options)
    runs = [json.loads(path.read_text()) for path in workspace.runs.glob("*/run.json")]
    assert {run["precision"] for run in runs} == {"int8"}
    scored = pd.read_csv(fitted.folder / "predictions.csv")["probability_1"].to_numpy()
    model = load_model(fitted.folder)
    inputs = torch.stack([model.preprocess(Image.open(path)) for path in fitted.held_out])
    assert model(inputs).softmax(1)[:, 1].detach().numpy() == approx(scored, abs=1e-5)
    fast = predict(fitted.folder, fitted.held_out, precision="fast")["probability_1"].to_numpy()
    assert 1e-5 < np.abs(fast - scored).max() < 0.1
    monkeypatch.setattr(Embedder, "__call__", None)  # the cache has them
    assert predict(fitted.folder, fitted.held_out)["probability_1"].to_numpy() == approx(
        scored, abs=1e-5
    )


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=60))
def test_groups_are_numbered_in_sorted_order(pairs):
    assert list(refine_groups(*np.array(pairs).T)) == [sorted(set(pairs)).index(x) for x in pairs]
