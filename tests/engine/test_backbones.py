"""Pretrained weights, and the embeddings that they give."""

import shutil

import pandas as pd
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from torch import nn

from gmbm_utils import InputError, embed, fit, predict
from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.networks import backbones
from gmbm_utils.engine.networks.weights import load_whole, read_weights


def kinds(notes):
    return {note.kind: note.facts for note in notes}


def checked(table, bias=None, **options):
    options = {"backbone": "small", "check_only": True} | options
    return kinds(fit(table, "file", "y", bias, **options).checks)


@pytest.mark.parametrize("backbone", ["resnet18", "timm/resnet18"])
def test_weights_are_loaded_whole_or_refused(backbone, resnet_weights, pictures, tmp_path):
    state, table = load_file(resnet_weights), pictures()
    wrong = {
        "other": {"encoder.weight": torch.zeros(4)},
        "part": {k: v for k, v in state.items() if "layer4" not in k},
        "deeper": state | {"layer1.2.conv1.weight": torch.zeros(4)},
    }
    for name, tensors in wrong.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
        with pytest.raises(InputError, match="does not hold"):
            checked(table, backbone=backbone, weights=tmp_path / f"{name}.safetensors", size=32)
    (tmp_path / "folder").mkdir()
    shutil.copy(resnet_weights, tmp_path / "folder/model.safetensors")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "c.pth"
    )
    save_file({f"net.{k}": v for k, v in state.items()}, net := tmp_path / "net.safetensors")
    forms = (resnet_weights, tmp_path / "folder", tmp_path / "c.pth", net)
    first, *others = (embed(tmp_path / "p000.png", backbone, size=32, weights=x) for x in forms)
    assert all((first == other).all() for other in others)


def test_a_pickle_is_not_read_by_a_pytorch_with_known_holes(tmp_path, monkeypatch):
    torch.save({}, tmp_path / "w.pth")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(InputError, match="can run code"):
        backbones.load(Network("timm/resnet18", str(tmp_path / "w.pth")), 32)


@pytest.mark.parametrize("backbone", ["resnet18", "timm/resnet18"])
def test_weights_replaced_under_one_name_are_read_again(
    backbone, resnet_weights, pictures, tmp_path
):
    table, state, said = pictures(), load_file(resnet_weights), []
    for sign in (1, -1):
        save_file(
            state | {"conv1.weight": sign * state["conv1.weight"]}, tmp_path / "w.safetensors"
        )
        options = {"backbone": backbone, "weights": tmp_path / "w.safetensors", "size": 32}
        model = fit(table, "file", "y", None, tmp_path / "m", overwrite=True, **options)
        said.append(pd.read_csv(model.folder / "predictions.csv")["probability_1"].to_numpy())
        assert predict(model.folder, model.held_out)["probability_1"].to_numpy() == approx(
            said[-1], abs=1e-4
        )
    assert said[0] != approx(said[1], abs=1e-4)


def test_a_size_that_a_timm_model_cannot_read_is_refused(pictures):
    with pytest.raises(InputError, match="cannot read images of 28 pixels. Its own `size=` is 224"):
        checked(pictures(), backbone="timm/convnext_atto", size=28)


@pytest.mark.parametrize("size", [56, 112])
def test_dinov2s_converted_weights_give_what_transformers_gives(size, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    theirs = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=70)).eval()
    for parameter in theirs.parameters():  # so that no two tensors can be swapped unseen
        parameter.data += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    images = torch.randn(2, 3, size, size)
    with torch.no_grad():
        tokens = theirs(images).last_hidden_state
    ours = backbones.load(Network(DINOV2, str(tmp_path)), size)(images)
    torch.testing.assert_close(
        ours, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-4, rtol=1e-4
    )


def test_a_backbone_is_found_under_a_checkpoints_key_and_prefix(tmp_path):
    own, fresh = (nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)) for _ in range(2))
    wrapper = nn.ModuleDict({"backbone": own, "head": nn.Linear(2, 5)})
    optimiser = torch.optim.Adam(wrapper.parameters())
    saved = {"epoch": 9, "net": wrapper.state_dict(), "optimiser": optimiser.state_dict()}
    torch.save(saved, tmp_path / "best.pth")
    load_whole(fresh, read_weights(str(tmp_path / "best.pth")))
    assert torch.equal(fresh[0].weight, own[0].weight)


def test_a_checkpoint_with_two_such_networks_is_refused_by_their_prefixes():
    pair = nn.ModuleDict({"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)})
    with pytest.raises(ValueError, match="student., teacher."):
        load_whole(nn.Linear(2, 2), pair.state_dict())
