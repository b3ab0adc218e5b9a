"""A user's own datasets and model: `discover`, `repair`, the losses, and shipping a model."""

import copy
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from gmbm_utils import (
    InputError,
    Preprocessing,
    audit,
    discover,
    embed,
    fit,
    load_model,
    predict,
    register_backbone,
    repair,
)
from gmbm_utils.cli import main
from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.framework.base import Context
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.nn import ABILLoss, GroupDROLoss, GSFTLoss, LogitAdjustedLoss
from gmbm_utils.tools.discover import answers, heat_maps
from gmbm_utils.tools.discover.report import DiscoveryReport
from gmbm_utils.tools.discover.views import View, Viewer

MEAN, STD = (torch.tensor(x)[:, None, None] for x in (Preprocessing().mean, Preprocessing().std))


def drawn(n=400, agreement=0.9, seed=0):
    """Bytes [n, 32, 32, 3]. The class brightens the foot a little, and a mark sits at the top."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 2
    marks = np.where(rng.random(n) < agreement, labels, 1 - labels)
    pixels = rng.integers(40, 160, (n, 32, 32, 3)).astype(float)
    pixels[:, 16:, :, 2] += (14 * labels + rng.normal(0, 4, n))[:, None, None]
    pixels[:, :8, :8, 0] += 90 * marks[:, None, None]
    return pixels.astype(np.uint8), labels, marks


def tensors(pixels, labels):
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    return TensorDataset((images - MEAN) / STD, torch.tensor(labels))


class Leaning(nn.Module):
    """Its features hold the class, but its head reads the mark alone."""

    def __init__(self, outputs=2, bias=True):
        super().__init__()
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())
        self.out = nn.Linear(48, outputs, bias)
        self.spare = nn.Linear(48, outputs)  # declared last, and never used
        with torch.no_grad():
            self.out.weight.zero_()[-1, 0] = 1
            if bias:
                self.out.bias.zero_()[-1] = -0.35

    def forward(self, images):
        return self.out(self.pool(images))


@pytest.fixture
def backbone():
    return register_backbone(
        nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten()), Preprocessing(32)
    )


def agreement(sides, truth):
    return max(share := np.mean((np.asarray(sides) == "B") == truth), 1 - share)


def worst_group(model):
    pixels, labels, marks = drawn(400, 0.5, seed=9)
    logits = model.eval()(tensors(pixels, labels).tensors[0])
    right = (F.pad(logits, (2 - logits.shape[1], 0)).argmax(1).numpy() == labels) * 100
    return pd.Series(right).groupby([labels, marks]).mean().min()


def test_every_way_of_holding_images_gives_the_same_vectors(backbone, tmp_path):
    import datasets

    pixels, labels, _ = drawn(6)
    images = [Image.fromarray(x) for x in pixels]
    for i, image in enumerate(images):
        image.save(tmp_path / f"{i}.png")
    expected = embed(tmp_path, backbone)
    hub = datasets.Dataset.from_dict({"image": images, "label": labels})
    hub.to_parquet(tmp_path / "all.parquet")

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(zip(images, labels, strict=True))

    forms = [
        *(images, pixels, pixels / 255, torch.tensor(pixels).permute(0, 3, 1, 2)),
        *(tensors(pixels, labels), DataLoader(tensors(pixels, labels), 4, shuffle=True)),
        *(hub, hub.with_format("torch"), hub.to_iterable_dataset(), Stream(), iter(images)),
        tmp_path / "all.parquet",
    ]
    for form in forms:
        assert embed(form, backbone) == approx(expected), type(form)
    assert embed(images[2], backbone) == approx(expected[2:3])


def test_fit_and_predict_take_a_hub_dataset_with_its_names_and_splits(backbone, tmp_path):
    import datasets

    pixels, labels, marks = drawn(120)
    rows = datasets.Dataset.from_dict(
        {"img": list(map(Image.fromarray, pixels)), "label": labels, "mark": marks}
    ).cast_column("label", datasets.ClassLabel(names=["dark", "blue"]))
    parts = datasets.DatasetDict(train=rows.select(range(90)), test=rows.select(range(90, 120)))
    options = {"backbone": backbone, "method": "auto", "options": {"candidates": "linear"}}
    fit(parts, bias="mark", out=tmp_path / "m", **options)
    written = pd.read_csv(tmp_path / "m/predictions.csv")
    assert list(written["image"]) == list(range(90, 120))
    assert list(written["label"]) == ["dark", "blue"] * 15
    assert list(predict(tmp_path / "m", parts["test"])["prediction"]) == list(written["prediction"])
    split = np.where(np.arange(120) < 90, "train", "test")
    names = np.array(["dark", "blue"])[labels]
    fit((pixels, names), bias=marks, split=split, out=tmp_path / "n", **options)
    assert list(pd.read_csv(tmp_path / "n/predictions.csv")["prediction"]) == list(
        written["prediction"]
    )


def test_a_dataset_is_streamed(backbone):
    import weakref

    alive, most = weakref.WeakSet(), []

    class Counted(torch.utils.data.Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, index):
            alive.add(image := torch.full((3, 32, 32), index / 300))
            most.append(len(alive))
            return image, index % 2

    assert len(embed(Counted(), backbone)) == 300 <= len(most) < 400 and max(most) < 100


def test_discover_finds_what_a_model_leans_on_and_applies_it_to_new_images(
    backbone, tmp_path, monkeypatch
):
    pixels, labels, marks = drawn(600)
    model, data = Leaning().train(), tensors(pixels, labels)
    given = copy.deepcopy(model.state_dict())
    found = discover(data, model=model, out=tmp_path / "found", backbone=backbone)
    assert agreement(found.attributes["shortcut_1"], marks) == 1
    assert "Your model does worse where the class conflicts with shortcut_1." in found.verdict

    assert (
        "repair(model, data, bias=found.attributes[[" in found.html and "gmbm fit" not in found.html
    )
    assert all(torch.equal(x, given[name]) for name, x in model.state_dict().items())

    new, new_labels, new_marks = drawn(40, 0.5, seed=1)
    (tmp_path / "new").mkdir()
    for i, image in enumerate(new):
        Image.fromarray(image).save(tmp_path / f"new/{i:02}.png")
    monkeypatch.chdir(tmp_path)
    assert main(["predict", "found", "new", "--out", "sides.csv"]) == 0
    sides = pd.read_csv("sides.csv")
    is_same_way = (found.attributes["shortcut_1"][0] == "B") == marks[0]
    assert list((sides["shortcut_1"] == "B") == is_same_way) == list(new_marks)
    result = audit(sides.assign(y=new_labels, guess=new_marks), "y", "guess", "shortcut_1")
    assert "model_labelled" in [note.kind for note in result.warnings()]


def test_repair_lifts_the_worst_group_by_the_last_layer_of_a_copy(backbone):
    pixels, labels, marks = drawn(600)
    model, data = Leaning().train(), tensors(pixels, labels)
    given = copy.deepcopy(model.state_dict())
    repaired = repair(model, data, bias=pd.Series(np.where(marks, "B", "A")), backbone=backbone)
    assert type(repaired.model) is Leaning and list(repaired.model.state_dict()) == list(given)
    assert model.training and repaired.model.training
    assert all(torch.equal(x, given[name]) for name, x in model.state_dict().items())
    changed = [k for k, x in repaired.model.state_dict().items() if not torch.equal(x, given[k])]
    assert changed == ["out.weight", "out.bias"]
    assert worst_group(model) == 0 == repaired.before.to_dict()["worst_group"]
    assert worst_group(repaired.model) > 75 and repaired.outcome == "helped"
    right = repaired.model(data.tensors[0]).argmax(1).numpy() == labels
    assert repaired.after.to_dict()["accuracy"] == approx(100 * right[repaired.held_out].mean())


def report_on(labels, vectors, guesses):
    return DiscoveryReport(
        *(Schema("y", ("0", "1"), (), ()), labels, None, {View.GIVEN: vectors.astype("f")}),
        *(Viewer(None, 28), [], pd.DataFrame(index=range(len(labels)))),
        answers=answers.Answers(guesses == labels, guesses),
    )


@pytest.mark.parametrize("share", [0.9, 0.5])
@pytest.mark.parametrize("used", [0, 1])
def test_the_split_that_this_model_leans_on_comes_first_even_in_balanced_rows(used, share):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=800)
    both = np.where(rng.random((2, 800)) < share, labels, 1 - labels)
    vectors = rng.normal(size=(800, 10)) + np.c_[9 * both.T, np.zeros((800, 8))]
    guesses = np.where(rng.random(800) < 0.7, both[used], labels)
    first, *rest = report_on(labels, vectors, guesses).shortcuts
    assert abs(np.corrcoef(first.candidate.sides, both[used])[0, 1]) > 0.99
    assert first.is_leant_on and not any(each.is_leant_on for each in rest)


def test_a_model_whose_errors_are_chance_is_not_said_to_lean_on_anything():
    alarms = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        labels = rng.integers(2, size=300)
        both = np.where(rng.random((2, 300)) < 0.8, labels, 1 - labels)
        vectors = rng.normal(size=(300, 8)) + np.c_[9 * both.T, np.zeros((300, 6))]
        found = report_on(labels, vectors, labels ^ (rng.random(300) < 0.15)).shortcuts
        assert found
        alarms += any(each.is_leant_on for each in found)
    assert alarms <= 1


def test_discover_reads_scores_and_embeddings_and_a_sample(pictures, tmp_path, monkeypatch, capsys):
    rows = pd.read_csv(pictures(240, agreement=0.8))
    rows.assign(risk=0.2 + 0.6 * rows["mark"]).to_csv(tmp_path / "t.csv", index=False)
    vectors = np.random.default_rng(0).normal(size=(240, 6)) + 9 * rows[["mark"]].to_numpy()
    np.save(tmp_path / "own.npy", vectors)
    monkeypatch.chdir(tmp_path)
    words = "discover t.csv --image file --label y --backbone small --score risk --out found"
    assert main([*words.split(), "--embeddings", "own.npy", "--sample", "200"]) == 0
    assert "'risk' does worse where the class conflicts with shortcut_1" in capsys.readouterr().out
    sides = pd.read_csv("found/attributes.csv")["shortcut_1"]
    assert len(sides) == 240 and sides.notna().sum() == 200
    assert agreement(sides.dropna(), rows["mark"][sides.notna()]) > 0.95
    command = Path("found/report.html").read_text().split("<pre>")[1].split("<span")[0]
    assert main([*shlex.split(command)[1:], "--bias", "shortcut_1", "--check-only"]) == 0

    alone = discover(rows.assign(file="absent"), "file", "y", "alone", embeddings=vectors)
    assert agreement(alone.attributes["shortcut_1"], rows["mark"]) == 1
    assert agreement(predict("alone", vectors)["shortcut_1"], rows["mark"]) == 1
    with pytest.raises(InputError, match="only from your own embeddings"):
        predict("alone", "p000.png")


@pytest.mark.parametrize("kind", ["transformer", "convolutions"])
def test_the_heat_map_falls_on_a_planted_mark(kind):
    import timm

    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    if kind == "transformer":
        shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
        module = timm.models.VisionTransformer(num_classes=0, global_pool="avg", **shape)
    rng = np.random.default_rng(0)
    pixels, sides = rng.integers(90, 130, (40, 32, 32, 3), np.uint8), np.arange(40) % 2
    places = rng.integers(4, size=(40, 2))
    for image, (row, column) in zip(pixels[1::2], 8 * places[1::2], strict=True):
        image[row : row + 8, column : column + 8] = (255, 0, 0)
    vectors = module.eval().requires_grad_(False)(tensors(pixels, sides).tensors[0]).numpy()
    weight = heat_maps.direction(vectors, sides, np.zeros(40, int))
    maps = heat_maps.as_shares(
        heat_maps.of_backbone(module, Preprocessing(32), pixels, weight, sides)
    )
    assert list(maps[1::2].reshape(20, -1).argmax(1)) == list(places[1::2] @ [4, 1])
    assert maps[::2].max() < 0.25


def test_the_page_has_maps_and_its_pictures_enlarge_by_keyboard(backbone, tmp_path, browser_page):
    pixels, labels, _ = drawn(200, 0.8)
    discover((pixels, labels), out=tmp_path / "found", backbone=backbone)
    browser_page.set_viewport_size({"width": 390, "height": 800})
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    assert browser_page.locator(".maps").first.locator("img").count() == 8
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 390
    browser_page.locator(".zoom").first.press("Enter")
    assert browser_page.locator("dialog img").bounding_box()["width"] > 300
    browser_page.keyboard.press("Escape")
    assert "--bias" not in browser_page.inner_text("pre")
    browser_page.get_by_role("checkbox").first.check()
    assert browser_page.inner_text("pre").endswith(" --bias shortcut_1")
    assert not browser_page.locator("dialog").is_visible() and not browser_page.faults


@pytest.mark.parametrize("shape", [{"outputs": 1}, {"bias": False}])
def test_a_single_logit_or_no_bias_is_repaired_too(shape):
    pixels, labels, marks = drawn(600)
    model = Leaning(**shape)
    repaired = repair(model, tensors(pixels, labels), marks, backbone=None)
    assert worst_group(repaired.model) > 70
    assert list(repaired.model.state_dict()) == list(model.state_dict())


def test_repair_audits_rows_with_no_subject_as_strangers():
    pixels, labels, marks = drawn(200)
    subjects = ["Ann", "ann ", *[None] * 198]
    after = repair(Leaning(), tensors(pixels, labels), marks, subject=subjects, backbone=None).after
    assert len(set(after.subjects)) >= len(after.subjects) - 1


@pytest.mark.parametrize("library", ["torchvision", "timm", "transformers"])
@pytest.mark.parametrize("method", ["auto", "unlabelled", "gmbm"])
def test_each_librarys_classifier_is_repaired(library, method):
    torch.manual_seed(0)
    if library == "torchvision":
        import torchvision

        model, head = torchvision.models.shufflenet_v2_x0_5(num_classes=2), "fc"
    elif library == "timm":
        import timm

        model, head = timm.create_model("test_vit", num_classes=2, img_size=32), "head"
    else:
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
        model, head = ResNetForImageClassification(ResNetConfig(**sizes)), "classifier.1"
    pixels, labels, marks = drawn(64, 0.7)
    given = copy.deepcopy(model.state_dict())
    options = {"epochs": 1} if method == "gmbm" else {}
    bias = None if method == "unlabelled" else pd.DataFrame({"mark": marks})
    fixed = repair(
        model, tensors(pixels, labels), bias, method=method, backbone=None, **options
    ).model
    assert type(fixed) is type(model) and list(fixed.state_dict()) == list(given)
    assert all(torch.equal(x, given[name]) for name, x in model.state_dict().items())
    changed = {k for k, x in fixed.state_dict().items() if not torch.equal(x, given[k])}
    last = {f"{head}.weight", f"{head}.bias"}
    assert changed > last if method == "gmbm" else changed == last
    assert all(x.requires_grad and x.grad is None for x in fixed.parameters())


def test_features_without_the_class_are_named_and_no_gain_is_claimed(backbone):
    pixels, labels, marks = drawn(600)
    blind = nn.Sequential(nn.ZeroPad2d((0, 0, 0, -16)), Leaning())  # it never sees the foot
    repaired = repair(blind, tensors(pixels, labels), marks, backbone=backbone)
    assert "hold too little of the class, and a general backbone would do better" in str(repaired)
    assert repaired.outcome != "helped"
    unseen = repair(blind, tensors(pixels, labels), backbone=None)
    assert unseen.outcome == "unclear" and "discover" in unseen.next_step


GOOD = tensors(*drawn(40)[:2])


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten()), GOOD, {}, "no one last layer.*`fit`"),
        (nn.Conv2d(3, 2, 3), GOOD, {}, r"gave Tensor of shape \(32, 2, 30, 30\).*\(32, classes\)"),
        (
            Leaning(5),
            GOOD,
            {"classes": [0, 4, 2, 3, 1]},
            "5 outputs, but the training rows have no image of 4, 2, 3",
        ),
        (Leaning(), tensors(drawn(40)[0], np.arange(40) % 3), {}, "2 outputs.*are 0, 1, 2"),
        (Leaning(), GOOD, {"layer": "fc"}, "called 'fc'.*spare, out"),
        (Leaning(), GOOD, {"layer": "spare"}, "'spare' does not give the model's outputs"),
        (Leaning(), [1, 2, 3], {}, r"An item of the data is int.*\(image, label\)"),
        (Leaning(), GOOD.tensors[0], {}, "but no 'label'"),
        (
            Leaning(),
            [(torch.rand(3, 8, 8), torch.ones(2))],
            {},
            r"label is Tensor of shape \(2,\)",
        ),
        (Leaning(), [(Image.new("RGB", (8, 8)), 0)], {}, "needs a tensor.*`preprocess=`"),
        (Leaning(), [(torch.rand(5, 8, 8), 0)], {}, "failed on a batch of"),
        (Leaning(), GOOD, {"bias": [0, 1]}, "has 2 values, but the data have 40"),
        (Leaning(), GOOD, {"method": "gmbm"}, "needs a column for `bias=`"),
        (Leaning(), [], {}, "hold no item"),
        (Leaning().state_dict(), GOOD, {}, "takes a Module, not a dictionary"),
        (Leaning(), "photos/", {}, "photos"),
    ],
)
def test_bad_input_says_what_was_found_and_what_is_needed(model, data, options, message):
    with pytest.raises(InputError, match=message):
        repair(model, data, **options)


def test_the_losses_agree_with_the_methods(tiny, dataset, workspace):
    setup, train = tiny.with_recipe(sampler=False), dataset.train
    feed = Feed(dataset, setup.base.network, workspace.cache, torch.device("cpu"))
    batches = [feed.batch(index, "none") for index in torch.arange(96).split(32)]

    def same(method, ours):
        for batch in batches:
            values = method(batch)["loss"], ours(batch)
            one, other = (torch.autograd.grad(x, method.classifier.head.weight)[0] for x in values)
            assert values[0].item() == approx(values[1].item(), rel=1e-5)
            assert torch.allclose(one, other, atol=1e-5)

    for name, kind in (("logit-adjustment", LogitAdjustedLoss), ("group-dro", GroupDROLoss)):
        method = METHODS[name](Context(setup.build(name), dataset))
        loss = kind(train.labels, train.biases)
        same(method, lambda b, m=method, f=loss: f(m.classifier(b.inputs), b.labels, b.biases))
    assert torch.allclose(loss.weights, method.loss.weights) and loss.weights.std() > 0
    assert loss.sampling_weights.numpy() == approx(method.sampling_weights())

    first = METHODS["abil"](Context(setup.abil(), dataset))
    abil = ABILLoss(128, train.biases, first.encoders.each)
    abil.bias_heads, net = first.bias_heads.each, first.classifier
    same(first, lambda b: abil(net.backbone(b.inputs), net.head, b.inputs, b.labels, b.biases))
    spec = setup.gmbm(scope="all", weight=5.0)
    second = METHODS["gsft"](Context(spec, dataset, first.state_dict())).train()
    gsft, net = GSFTLoss(abil.encoders, 5.0).train(), second.classifier
    same(second, lambda b: gsft(net.backbone(b.inputs), net.head, b.inputs, b.labels))


@pytest.mark.parametrize("kind", [LogitAdjustedLoss, GroupDROLoss])
def test_a_loss_takes_one_logit_and_refuses_a_group_that_it_has_not_seen(kind):
    labels, marks, logit = torch.arange(8) % 2, torch.arange(8) // 3, torch.randn(8, 1)
    one, two = (kind(labels, marks)(x, labels, marks) for x in (logit, F.pad(logit, (1, 0))))
    assert one.item() == approx(two.item()) and one > 0
    with pytest.raises(InputError, match=r"attributes \[3\], a group that this loss was not"):
        kind(labels, marks)(logit, labels, marks + 1)


def test_the_losses_keep_float32_under_autocast():
    pixels, labels, marks = drawn(16)
    images, labels = tensors(pixels, labels).tensors
    marks, body, head = torch.tensor(marks), Leaning().pool, nn.Linear(48, 2)
    abil = ABILLoss(48, marks)

    def every():
        features = body(images)
        return [
            LogitAdjustedLoss(labels, marks)(head(features), labels, marks),
            GroupDROLoss(labels, marks)(head(features), labels, marks),
            abil(features, head, images, labels, marks),
            GSFTLoss(abil.encoders, 10)(features, head, images, labels),
        ]

    with torch.autocast("cpu", torch.bfloat16):
        halved = every()
    assert {x.dtype for x in halved} == {torch.float32}
    assert torch.stack(halved).tolist() == approx(torch.stack(every()).tolist(), rel=0.03)


DISTRIBUTED = """
import json, sys, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from gmbm_utils.nn import *

def trained(rank, processes):
    wrap = DistributedDataParallel if processes > 1 else lambda module: module
    torch.manual_seed(0)
    x, y, b = torch.randn(32, 6), torch.arange(32) % 2, torch.randint(3, (32,))
    body, head, abil = nn.Linear(6, 5), nn.Linear(5, 2), ABILLoss(5, b, [nn.Linear(6, 5)])
    adjusted, dro = LogitAdjustedLoss(y, b), GroupDROLoss(y, b, 0.5)
    gsft = GSFTLoss(abil.encoders, 1)
    optimiser = torch.optim.SGD(nn.ModuleList([body, head, abil]).parameters(), 0.1)
    body, shared, abil = wrap(body), wrap(head), wrap(abil)
    x, y, b = (each.chunk(processes)[rank] for each in (x, y, b))
    for _ in range(3):
        h = body(x)
        z = shared(h)
        optimiser.zero_grad()
        (adjusted(z, y, b) + dro(z, y, b) + abil(h, head, x, y, b) + gsft(h, head, x, y)).backward()
        optimiser.step()
    state = [*optimiser.param_groups[0]["params"], dro.weights]
    return torch.cat([each.flatten() for each in state]).tolist()

alone = trained(0, 1)
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
print(json.dumps([alone, trained(dist.get_rank(), 2)]))
dist.destroy_process_group()
"""


def test_two_processes_take_the_steps_of_one(tmp_path):
    command = [sys.executable, "-c", DISTRIBUTED]
    jobs = [
        subprocess.Popen([*command, rank, tmp_path / "meet"], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    for job in jobs:
        alone, together = json.loads(job.communicate(timeout=200)[0].splitlines()[-1])
        assert together == approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "small", "method": "end", "epochs": 1},
        {"backbone": "timm/test_vit", "size": 32, "method": "dfr", "sensitivity": 0.8},
    ],
)
def test_load_model_and_onnx_agree_with_predict(options, pictures, tmp_path):
    import onnxruntime
    import timm
    from safetensors.torch import save_file

    if "size" in options:
        save_file(timm.create_model("test_vit").state_dict(), tmp_path / "w.safetensors")
        options = options | {"weights": tmp_path / "w.safetensors"}
    fitted = fit(pictures(80), "file", "y", "mark", tmp_path / "m", **options)
    expected = predict(fitted.folder, fitted.held_out)
    model = load_model(fitted.folder)
    inputs = torch.stack([model.preprocess(Image.open(path)) for path in fitted.held_out])
    assert model(inputs).softmax(1).detach().numpy() == approx(
        expected.iloc[:, 2:].to_numpy(), abs=1e-4
    )
    assert [model.classes[i] for i in model.decide(model(inputs))] == list(expected["prediction"])

    command = ["export", str(fitted.folder), "--onnx", str(tmp_path / "m.onnx")]
    assert (main(command), main(command)) == (0, 2)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    probabilities, classes = session.run(None, {"images": inputs.numpy()})
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    assert probabilities == approx(expected.iloc[:, 2:].to_numpy(), abs=1e-4)
    assert [labels[i] for i in classes] == list(expected["prediction"])
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
