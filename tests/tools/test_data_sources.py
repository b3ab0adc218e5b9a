"""The same rows, in every form and to every command, give the same split, subjects and labels."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from gmbm_utils import (
    InputError,
    Preprocessing,
    Study,
    audit,
    compare,
    discover,
    embed,
    fit,
    predict,
    register_backbone,
    repair,
    tag,
)
from gmbm_utils.cli import main
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.tools.data import read

pytestmark = pytest.mark.usefixtures("own_registries")
N = 64
LABELS = np.array(["cat", "dog"])[np.arange(N) // 2 % 2]
SPLIT = np.where(np.arange(N) < 45, "train", "test")  # rows 44 and 45 are one patient's
PATIENTS = np.arange(N) // 2
MARKS = np.arange(N) // 4 % 2


@pytest.fixture
def backbone():
    return register_backbone(
        nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()), Preprocessing(32)
    )


@pytest.fixture
def rows(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (N, 32, 32, 3), np.uint8)
    paths = [
        tmp_path / "pics" / s / y / f"{i:02}.png"
        for i, (s, y) in enumerate(zip(SPLIT, LABELS, strict=True))
    ]
    for path, picture in zip(paths, pixels, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    columns = {
        "label": LABELS,
        "mark": MARKS,
        "split": SPLIT,
        "patient_id": PATIENTS,
        "guess": LABELS,
    }
    return pd.DataFrame({"image": list(map(str, paths)), **columns})


def saved(rows, folder, suffix):
    path = folder / f"t.{suffix}"
    if suffix == "jsonl":
        rows.to_json(path, orient="records", lines=True)
    else:
        getattr(rows, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    return path


def items(rows, to_picture=Image.open):
    return [row | {"image": to_picture(row["image"])} for row in rows.to_dict("records")]


def hub(rows):
    import datasets

    found = datasets.Dataset.from_pandas(rows, preserve_index=False).cast_column(
        "image", datasets.Image()
    )
    return found.class_encode_column("label")


def hub_file(rows, folder):
    hub(rows).to_parquet(folder / "hub.parquet")
    return folder / "hub.parquet"


def hub_parts(rows, _):
    import datasets

    parts = {name: hub(part.drop(columns="split")) for name, part in rows.groupby("split")}
    return datasets.DatasetDict(train=parts["train"], test=parts["test"])


FORMS = {
    **{
        x: lambda rows, folder, x=x: saved(rows, folder, x)
        for x in ("csv", "xlsx", "jsonl", "parquet")
    },
    "frame": lambda rows, _: rows,
    "dictionaries": lambda rows, _: items(rows),
    "loader": lambda rows, _: DataLoader(
        items(rows, lambda x: transforms.ToTensor()(Image.open(x))), 5, True
    ),
    "hub dataset": lambda rows, _: hub(rows),
    "hub file": hub_file,
    "hub parts": hub_parts,
}


@pytest.fixture
def commands(backbone, tmp_path, monkeypatch):
    """Each is given nothing about the split or the subjects."""
    monkeypatch.setattr(ImageText, "__init__", lambda self, *_: setattr(self, "name", "a model"))
    monkeypatch.setattr(
        ImageText, "images", lambda _, files: np.eye(N, 2, dtype="f")[: len(files.paths)]
    )
    monkeypatch.setattr(ImageText, "phrases", lambda _, texts: np.eye(len(texts), 2, dtype="f"))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    own = {"backbone": backbone}

    def as_tensor(image):
        return image if isinstance(image, torch.Tensor) else transforms.ToTensor()(image)

    return {
        "audit": lambda x: audit(x, "label", "guess", "mark"),
        "discover": lambda x: discover(x, **own),
        "tag": lambda x: tag(x, attribute="scene=in,out", **own),
        "fit": lambda x: fit(x, bias="mark", out=tmp_path / "m", method="dfr", **own),
        "repair": lambda x: repair(model, x, "mark", preprocess=as_tensor, backbone=None),
        "compare": lambda x: compare(
            Study("tiny", 1), ["dfr"], table=x, bias="mark", trials=0, **own
        ),
    }


@pytest.mark.parametrize("form", FORMS)
def test_every_command_gets_the_same_rows_from_every_form(
    form, rows, commands, tmp_path, monkeypatch
):
    source, made, coded = FORMS[form](rows, tmp_path), [], read.replace

    def spy(value, **changes):
        found = coded(value, **changes)
        made.extend([found] if "held" in changes else [])
        return found

    monkeypatch.setattr(read, "replace", spy)
    results = {}
    for name, call in commands.items():
        results[name], data = call(source), made.pop()
        wanted = np.flatnonzero((SPLIT == "test") | (name != "audit"))
        assert list(data.places) == list(wanted) and not made, name
        assert list(pd.factorize(data.subjects)[0]) == list(pd.factorize(PATIENTS[wanted])[0]), name
        assert name == "audit" or list(data.parts == 2) == list(SPLIT == "test"), name
        assert name == "tag" or list(np.array(data.schema.classes)[data.labels]) == list(
            LABELS[wanted]
        )

    sizes = {note.kind: note.facts for note in results["fit"].checks}["sizes"]
    assert (sizes["train"], sizes["test"]) == (44, 19) and results["audit"].to_dict()["n"] == 19
    assert list(results["repair"].held_out) == list(range(45, N))
    assert "44 training and 19 test images" in str(results["compare"])
    scored = pd.read_csv(tmp_path / "m/predictions.csv")["probability_dog"].to_numpy()
    assert predict(tmp_path / "m", source)["probability_dog"][45:].to_numpy() == approx(
        scored, abs=1e-5
    )


def test_a_folder_and_arrays_give_the_tables_model(rows, backbone, tmp_path):
    pixels = np.stack([Image.open(path) for path in rows["image"]])
    for name, source, options in (
        ("table", rows, {"subject": "none"}),
        ("folder", tmp_path / "pics", {}),
        ("arrays", (pixels, LABELS), {"split": SPLIT}),
        ("one-hot", (pixels, np.eye(2)[1 * (LABELS == "dog")]), {"split": SPLIT}),
    ):
        fit(source, out=tmp_path / name, backbone=backbone, **options)
    first, *others = (
        predict(tmp_path / x, pixels).iloc[:, 3].to_numpy()
        for x in ("table", "folder", "arrays", "one-hot")
    )
    assert others[0] == approx(first, abs=1e-5)
    # Pictures in memory are other files, so they fall into other folds.
    assert (
        others[1] == approx(others[2], abs=1e-5) and abs(np.corrcoef(first, others[1])[0, 1]) > 0.95
    )


def test_with_no_options_fit_keeps_the_split_and_the_patients_apart(tmp_path):
    rng, who = np.random.default_rng(0), np.arange(900) // 6
    y, site = rng.integers(2, size=(2, 150))[:, who]  # only who it is tells the label
    np.save(
        tmp_path / "x.npy", rng.normal(size=(150, 200))[who] + 0.1 * rng.normal(size=(900, 200))
    )
    is_test = (who < 60) & (np.arange(900) % 2 == 0)
    table = {"image": range(900), "label": y, "site": site, "patient_id": who}
    pd.DataFrame(table | {"split": np.where(is_test, "test", "train")}).to_csv(tmp_path / "t.csv")
    command = [
        "fit",
        tmp_path / "t.csv",
        "--embeddings",
        tmp_path / "x.npy",
        "--out",
        tmp_path / "m",
    ]
    assert main([*map(str, command), "--bias", "site"]) == 0
    report = json.loads((tmp_path / "m/metrics.json").read_text())
    assert (report["method"], list(report["models"])) == ("auto", ["erm", "auto"])
    assert report["n"] == 180 and report["accuracy"] < 68 and report["outcome"] != "helped"
    assert "Left 180 rows out of training for having the same 'patient_id'" in " ".join(
        report["notes"]
    )


def test_with_no_options_a_model_can_tell_left_from_right(tmp_path, resnet_weights):
    pixels = np.random.default_rng(0).integers(0, 100, (160, 32, 32, 3), np.uint8)
    pixels[::2, :, :16] += 150
    pixels[1::2, :, 16:] += 150
    options = {"method": "erm", "weights": resnet_weights, "size": 64, "epochs": 20}
    assert (
        fit((pixels, np.arange(160) % 2), out=tmp_path / "m", **options).audit.to_dict()["accuracy"]
        > 90
    )


def tensors(rows):
    images = torch.stack([transforms.ToTensor()(Image.open(path)) for path in rows["image"]])
    return TensorDataset(images, torch.tensor(1 * (LABELS == "dog")))


def test_a_loader_gives_just_the_rows_that_it_yields_as_it_yields_them(rows, backbone):
    data = tensors(rows)
    every = embed(data, backbone)
    assert embed(
        DataLoader(data, 4, sampler=SubsetRandomSampler(range(10, 30))), backbone
    ) == approx(every[10:30])

    def mirrored(batch):
        images, labels = torch.utils.data.default_collate(batch)
        return images.flip(3), labels

    found = embed(DataLoader(Subset(data, range(8)), 4, collate_fn=mirrored), backbone)
    assert found == approx(every[:8].reshape(8, 3, 2, 2)[..., ::-1].reshape(8, 12), abs=1e-5)


def test_a_datasets_own_transforms_are_undone_or_refused(rows, backbone, tmp_path):
    def folder(*steps, **options):
        steps = transforms.Compose([transforms.ToTensor(), *steps])
        return ImageFolder(tmp_path / "pics/train", steps, **options)

    plain, own = embed(folder(), backbone), folder(transforms.Normalize(0.3, 0.2))
    assert embed(own, backbone) == approx(plain)
    stacked = torch.stack([image for image, _ in own])
    assert embed(stacked, backbone, normalised=(0.3, 0.2)) == approx(plain)
    with pytest.raises(InputError, match="normalised="):
        embed(stacked, backbone)
    with pytest.raises(InputError, match="random transform"):
        embed(folder(transforms.RandomHorizontalFlip()), backbone)
    swapped = fit(folder(target_transform=lambda y: 1 - y), out=tmp_path / "m", backbone=backbone)
    assert swapped.audit.schema.classes == ("0", "1")


def test_parts_that_number_their_classes_apart_keep_their_own_names(rows, backbone, tmp_path):
    import datasets

    parts = hub_parts(rows, None)
    flipped = parts["test"].map(lambda row: {"label": 1 - row["label"]})
    parts["test"] = flipped.cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))
    fit(parts, out=tmp_path / "m", backbone=backbone)
    assert list(pd.read_csv(tmp_path / "m/predictions.csv")["label"]) == list(LABELS[45:])


def test_a_constant_attribute_is_left_out_and_many_do_not_stop_the_model(skewed, tmp_path):
    table, x = skewed(200)
    many = {f"b{j}": np.random.default_rng(j).integers(2, size=200) for j in range(11)}
    table = table.assign(same=1, **many)
    fitted = fit(table, "image", "y", ["same", *many], tmp_path / "m", embeddings=x, method="dfr")
    assert fitted.audit.schema.attributes == tuple(many) and len(predict(fitted.folder, x)) == 200


def test_a_confidence_in_the_top_class_is_no_second_model():
    table = pd.DataFrame(
        {"y": [0, 1] * 20, "sure": np.linspace(0.5, 1, 40), "g": [0] * 20 + [1] * 20}
    )
    with pytest.raises(InputError, match="confidence in the predicted class"):
        audit(table.assign(p=table["y"]), "y", "p", "g", score="sure")
