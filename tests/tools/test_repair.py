"""`repair` reports the model that it returns, and knows whether that helped."""

import json

import numpy as np
import pytest
import simulations
import torch
from pytest import approx
from safetensors.torch import load_file
from test_user_model import Leaning, drawn, tensors
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import TensorDataset

from gmbm_utils import (
    InputError,
    Preprocessing,
    discover,
    embed,
    export_onnx,
    register_backbone,
    repair,
)


def of_torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=2, **options)


def of_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=2, **options)


def of_transformers(name, head="ForImageClassification", **sizes):
    import transformers

    config = getattr(transformers, f"{name}Config")(**sizes)
    return getattr(transformers, name + head)(config)


VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
SMALL_DEIT = {"img_size": 32, "embed_dim": 24, "depth": 1}
REPAIRED = {
    "resnet": lambda: of_torchvision("resnet18"),
    "squeezenet": lambda: of_torchvision("squeezenet1_1"),
    "regnet": lambda: of_torchvision("regnet_x_400mf"),
    "dla": lambda: of_timm("dla46_c"),
    "resnetv2": lambda: of_timm("resnetv2_18"),
    "convnext": lambda: of_timm("test_convnext"),
    "vit": lambda: of_timm("test_vit", img_size=32),
    "hub vit": lambda: of_transformers("ViT", **VIT),
    "hub dinov2": lambda: of_transformers("Dinov2", **VIT, patch_size=8),
    "hub convnext": lambda: of_transformers("ConvNext", hidden_sizes=[8] * 4, depths=[1] * 4),
}
TWO_HEADS = {
    "distilled deit": lambda: of_timm("deit_tiny_distilled_patch16_224", **SMALL_DEIT),
    "repvit": lambda: of_timm("repvit_m0_9"),
    "hub deit": lambda: of_transformers("DeiT", "ForImageClassificationWithTeacher", **VIT),
}


def check_scores(repaired, model, data, dtype=torch.float32):
    images, labels = (x[repaired.held_out] for x in data.tensors)
    for module, report in ((model, repaired.before), (repaired.model, repaired.after)):
        with torch.no_grad():
            outputs = module.eval()(images.to(dtype))
        said = getattr(outputs, "logits", outputs).argmax(1)
        assert sorted(report.main.outcomes.predictions) == sorted(said.tolist())
        assert report.to_dict()["accuracy"] == approx(100 * (said == labels).double().mean().item())


@pytest.mark.parametrize("name", REPAIRED)
def test_the_scores_are_those_of_the_returned_module(name):
    torch.manual_seed(0)
    pixels, labels, marks = drawn(80, 0.7)
    model, data = REPAIRED[name](), tensors(pixels, labels)
    check_scores(repair(model, data, marks, classes=[0, 1], backbone=None), model, data)


@pytest.mark.parametrize("name", TWO_HEADS)
def test_a_model_with_two_heads_is_refused_with_advice(name):
    pixels, labels, marks = drawn(40, 0.7)
    with pytest.raises(InputError, match="mix those of.*`fit`"):
        repair(TWO_HEADS[name](), tensors(pixels, labels), marks)


def normalised(how):
    model = Leaning()
    model.out.weight.data += 1e-3
    how(model.out)
    return model


def compiled():
    model = torch.compile(Leaning(), backend="eager")
    model(torch.zeros(32, 3, 32, 32))
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        lambda: normalised(parametrizations.weight_norm),
        lambda: normalised(nn.utils.weight_norm),
        lambda: nn.DataParallel(Leaning()),
        lambda: Leaning().double(),
        lambda: Leaning().half(),
        compiled,
    ],
    ids=["parametrised", "weight_norm", "parallel", "double", "half", "compiled"],
)
def test_a_wrapped_or_retyped_model_is_repaired(make):
    pixels, labels, marks = drawn(300)
    model, data = make(), tensors(pixels, labels)
    repaired = repair(model, data, marks, backbone=None)
    check_scores(repaired, model, data, next(model.parameters()).dtype)
    assert repaired.outcome == "helped" and list(repaired.model.state_dict()) == list(
        model.state_dict()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_retyped_model_is_fine_tuned_in_its_own_type(dtype):
    pixels, labels, marks = drawn(100)
    model, data = Leaning().to(dtype), tensors(pixels, labels)
    repaired = repair(model, data, marks, method="gmbm", epochs=1, backbone=None)
    check_scores(repaired, model, data, dtype)
    assert repaired.model.out.weight.dtype == dtype and repaired.evidence["n"] == 25


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_a_backbone_may_flatten_with_view(precision):
    class Viewing(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    module, (pixels, labels, _) = Viewing(3, 4, 16, 16), drawn(4)
    found = embed(pixels, register_backbone(module, Preprocessing(32)), precision=precision)
    images = tensors(pixels, labels).tensors[0].contiguous()
    assert found == approx(module(images).detach().numpy(), abs=0.03)


def test_a_tied_head_is_refused_by_name():
    class Tied(Leaning):
        def __init__(self):
            super().__init__()
            self.spare.weight = self.out.weight

        def forward(self, images):
            features = self.pool(images)
            return self.out(features + self.spare(features) @ self.out.weight)

    pixels, labels, marks = drawn(200)
    with pytest.raises(InputError, match="tied to another layer"):
        repair(Tied(), tensors(pixels, labels), marks, backbone=None)


def test_outputs_keep_their_meaning():
    pixels, labels, marks = drawn(400)
    names = np.array(["dog", "cat"])[labels]  # the model's order is not the sorted one
    data = tensors(pixels, labels).tensors[0], names
    for call in (lambda: repair(Leaning(), data, marks), lambda: discover(data, model=Leaning())):
        with pytest.raises(InputError, match=r"another order.*classes=\['dog', 'cat'\]"):
            call()
    named = Leaning()
    named.config = type("Config", (), {"id2label": {0: "Dog", 1: "Cat"}})
    for model, options in ((named, {}), (Leaning(), {"classes": ["dog", "cat"]})):
        repaired = repair(model, data, marks, backbone=None, **options)
        assert (repaired.model(data[0]).argmax(1).numpy() == labels).mean() > 0.85


def test_the_copy_is_calibrated_for_equal_shares_and_is_saved_and_exported(tmp_path):
    import onnxruntime

    rng = np.random.default_rng(0)
    labels, marks = 1 * (rng.random(3000) < 0.2), rng.integers(2, size=3000)
    x = torch.tensor(rng.normal(size=(3000, 2, 3)), dtype=torch.float32)
    x[:, 0, 0] += 2 * torch.tensor(labels)
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 2))
    repaired = repair(
        model, TensorDataset(x, torch.tensor(labels)), marks, classes=[0, 1], backbone=None
    )
    chances = repaired.model(x).softmax(1).detach()
    assert (chances[:, 1] - torch.sigmoid(2 * x[:, 0, 0] - 2)).abs().mean() < 0.04

    folder = repaired.save(tmp_path / "r")
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert torch.equal(model(x), repaired.model(x)) and (folder / "report.html").exists()
    assert json.loads((folder / "metrics.json").read_text())["outcome"] == repaired.outcome
    with pytest.raises(InputError, match="overwrite"):
        repaired.save(folder)
    session = onnxruntime.InferenceSession(export_onnx(repaired, tmp_path / "r.onnx"))
    assert session.run(None, {"images": x.numpy()})[0] == approx(chances.numpy(), abs=1e-4)


def test_a_gain_of_30_points_on_50_rows_is_seen_and_none_is_made_up():
    assert simulations.helped_given_gain(200) >= 0.8
    assert simulations.helped_given_gain(200, before=0.9, after=0.9, usual=(0.9, 0.9)) <= 0.05


@pytest.mark.parametrize(("lean", "outcome"), [(1.0, "helped"), (0.0, "unclear")])
def test_a_whole_repair_of_1000_rows_knows_whether_it_helped(lean, outcome):
    repaired = simulations.repaired(0, lean)
    assert repaired.outcome == outcome and repaired.evidence["n"] == 1000
    assert repaired.next_step.startswith("Next:")


def test_a_refit_that_does_harm_says_so():
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    x = torch.tensor(rng.normal(size=(120, 2, 400)), dtype=torch.float32)
    x[:, 0] += 0.2 * torch.tensor(labels)[:, None] - 0.1  # too faint to learn from so few rows
    model = nn.Sequential(nn.Flatten(), nn.Linear(800, 2, bias=False))
    model[1].weight.data.zero_()[1, :400] = 1
    repaired = repair(
        model, TensorDataset(x, torch.tensor(labels)), rng.integers(2, size=120), backbone=None
    )
    assert repaired.outcome == "harmed" and "keep your model" in str(repaired)
