"""Files, folds, weights and caches that once gave a wrong result in silence."""

import errno
import gzip
import html
import json
import shlex
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx
from safetensors.torch import load_file, save_file

from gmbm_utils import InputError, audit, discover, embed, fit, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.core import files
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.engine.methods.dfr import balanced_rows
from gmbm_utils.engine.networks import backbones, devices, embeddings
from gmbm_utils.tools.data import table_files
from gmbm_utils.tools.output import folder as output_folder


@pytest.fixture
def people():
    y = np.arange(40) % 2
    return pd.DataFrame(
        {"id": [f"scan_{i}" for i in range(40)], "y": y, "p": y, "g": np.repeat(["F", "M"], 20)}
    )


def audited(table, **options):
    return audit(table, "y", **{"prediction": "p", "bias": "g"} | options)


def kinds(notes):
    return {note.kind: note.facts for note in notes}


def checked(table, bias=None, **options):
    options = {"backbone": "small", "check_only": True} | options
    return kinds(fit(table, "file", "y", bias, **options).checks)


# Tables


def test_labels_are_never_scored_against_themselves(people):
    said = people[["id"]].assign(y=1 - people["y"])
    assert audited(people, prediction="y", predictions=said, on="id").to_dict()["accuracy"] == 0
    for column in ("y", "Y"):
        with pytest.raises(InputError, match="against itself|two roles"):
            audited(people, prediction=column)


@pytest.mark.parametrize("form", ["images/{}.jpg", "C:\\data\\{}.PNG", "{}.jpeg"])
def test_ids_join_as_file_names_do(form, people):
    said = pd.DataFrame({"image": people["id"].str.upper().map(form.format), "p": people["p"]})
    report = audited(people.drop(columns="p"), predictions=said[::-1], on="id=image").to_dict()
    assert (report["n"], report["accuracy"]) == (40, 100)


def test_a_namesake_is_never_joined(people):
    truth = people.assign(id=["a/" + name for name in people["id"]])
    said = truth[["id", "p"]].replace("a/scan_0", "b/scan_0")
    options = {"predictions": said, "on": "id"}
    with pytest.raises(InputError, match="1 of the 40 rows .* no prediction.*drop_blank"):
        audited(truth.drop(columns="p"), **options)
    assert audited(truth.drop(columns="p"), **options, drop_blank=True).to_dict()["n"] == 39


@pytest.mark.parametrize(
    ("code", "others", "is_warned"),
    [
        (-1, [1, 2, 3], True),
        (999, [20, 30, 40], True),
        (-1, [1, 1, 1], False),
        (-1, [-3, 0, 3], False),
    ],
)
def test_a_code_for_unknown_is_warned_of(code, others, is_warned, people):
    notes = kinds(audited(people.assign(g=np.repeat([code, *others], 10))).notes())
    assert ("looks_missing" in notes) == is_warned


def test_missing_acts_or_says_why_not(people):
    people["who"] = ["?"] * 10 + list("abc") * 10
    assert "missing_not_found" in kinds(audited(people, missing=["unsure"]).notes())
    assert "missing_not_applied" in kinds(audited(people, missing=["?"], subject="who").notes())
    notes = kinds(audited(people, missing=["who=?"], subject="who").notes())
    assert notes["subjects_allowed_for"] == {"subjects": 13}


@pytest.mark.parametrize("form", ["{:03}Y", "{} kg", "${}", "{}%"])
def test_numbers_with_a_unit_are_binned(form, people):
    people["g"] = [form.format(age) for age in range(30, 70)]
    with pytest.raises(InputError, match=r"`bins={'g': 4}`"):
        audited(people)
    values = audited(people, bins={"g": [40]}).to_dict()["attributes"]["g"]["values"]
    assert {name: each["n"] for name, each in values.items()} == {"under 40": 10, "40 and over": 30}
    people.loc[3, "g"] = "006M"
    with pytest.raises(InputError, match="row 4 is '006M'"):
        audited(people, bins={"g": 2})


def test_ids_that_look_like_numbers_stay_apart(people):
    people["who"] = ["1.1", "1.10", "1e2", "100"] * 10
    assert kinds(audited(people, subject="who").notes())["subjects_allowed_for"]["subjects"] == 4
    assert len(audited(people, bias="who", categorical="who").schema.values[0]) == 4


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.zip", "csv.bz2", "tsv.xz"])
def test_a_compressed_table_gives_the_plain_ones_result(suffix, people, tmp_path):
    people.to_csv(tmp_path / f"t.{suffix}", index=False)
    assert audited(tmp_path / f"t.{suffix}").to_dict() == audited(people).to_dict()


def test_the_limit_holds_for_what_a_table_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MOST_BYTES", 10_000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"y,p,g\n" + b"0,0,0\n" * 10_000))
    with pytest.raises(InputError, match="limit of 10,000 bytes when unpacked"):
        audited(tmp_path / "t.csv.gz")


def test_an_equal_column_twice_and_rs_row_names(people, tmp_path):
    people[["y", "p", "g", "p"]].to_csv(tmp_path / "twice.csv", index=False)
    people.to_csv(tmp_path / "r.tsv", sep="\t", index_label=False)
    for name in ("twice.csv", "r.tsv"):
        assert (
            audited(tmp_path / name).to_dict()["attributes"]
            == audited(people).to_dict()["attributes"]
        )


def test_another_code_page_can_be_given_and_an_assumed_one_is_named(people, tmp_path):
    path = tmp_path / "t.csv"
    people.replace({"F": "женщина"}).to_csv(path, index=False, encoding="cp1251")
    assert "encoding_assumed" in kinds(audited(path).notes())
    assert "женщина" in audited(path, encoding="cp1251").schema.values[0]
    people.replace({"F": "féminin"}).to_csv(path, index=False, encoding="cp1252")
    assert kinds(audited(path).notes())["encoding_assumed"] == {"encoding": "cp1252"}


def test_several_labels_in_a_cell_are_scored_apart(people):
    people["y"] = ["cough|rash", "cough", "rash", ""] * 10
    people["p"] = ["rash | Cough", "cough|rash", "rash", ""] * 10
    with pytest.raises(InputError, match="separator='|'"):
        audited(people, drop_blank=True)
    cells = audited(people, separator="|").groups("p", ()).frame.set_index("y")["Accuracy"]
    assert cells.astype(float).to_dict() == {
        "rash: absent": 50,
        "rash: present": 100,
        "cough: absent": 100,
        "cough: present": 100,
    }


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "csv.gz"])
@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_file_cut_short_is_named_in_one_line(suffix, share, people, tmp_path):
    path = tmp_path / f"t.{suffix}"
    {"xlsx": people.to_excel, "parquet": people.to_parquet}.get(suffix, people.to_csv)(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"^[^\n]*t.{suffix} cannot be read[^\n]*$"):
        audited(path)


def test_a_long_cell_is_cut_short_in_messages(people):
    with pytest.raises(InputError) as caught:
        audited(people.assign(s="x" * 100_000), prediction=None, score="s")
    assert len(str(caught.value)) < 300
    assert len(str(audited(people.assign(g=["x" * 100_000, "b"] * 20)))) < 10_000


def test_a_split_of_0_and_1_is_asked_about_where_1_may_mean_training(pictures):
    frame = pd.read_csv(table := pictures())
    frame.assign(part=[1] * 18 + [0] * 6, fold=[0] * 18 + [1] * 6).to_csv(table, index=False)
    with pytest.raises(InputError, match="1 on 18 rows and 0 on 6 rows. Which is training"):
        checked(table, split="part")
    assert checked(table, split="fold")["sizes"]["train"] == 18


def test_a_class_with_no_training_row_is_left_out_by_name(pictures):
    frame = pd.read_csv(table := pictures()).assign(
        part=["train"] * 14 + ["val"] * 4 + ["test"] * 6
    )
    frame.assign(y=frame["y"].mask(frame.index == 15, 7)).to_csv(table, index=False)
    notes = checked(table, split="part")
    assert notes["classes_without_training"]["classes"] == ["7"] and notes["sizes"]["classes"] == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: audit([1, 2], "y", "p", "g"),
        lambda: audit("t.csv", "y", "p", "g", bins=4),
        lambda: audit("t.csv", "y", bias="g", score="s", threshold="high"),
        lambda: audit("t.csv", "y", "p", "g", drop_blanks=True),
        lambda: fit(None, out="m"),
        lambda: fit("t.csv", out="m", backbone=3),
        lambda: fit("t.csv", out="m", options=["weight"]),
        lambda: discover("t.csv", seed="one"),
        lambda: predict(3, "a.png"),
        lambda: embed(3),
    ],
)
def test_a_wrong_type_is_an_input_error(call):
    with pytest.raises(InputError, match="takes|no option|whole number|must be"):
        call()


# Images


@pytest.fixture
def folders(pictures, tmp_path):
    def make(*layout):
        pictures(4 * len(layout))
        for i, path in enumerate(sorted(tmp_path.glob("*.png"))):
            (folder := tmp_path / "pics" / layout[i // 4]).mkdir(parents=True, exist_ok=True)
            path.rename(folder / path.name)
        return tmp_path / "pics"

    return make


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("all/Train Set", "all/val2017"),
    ],
)
def test_split_folders_under_any_usual_name(train, test, folders):
    layout = folders(f"{train}/cat", f"{train}/dog", f"{test}/cat")
    assert checked(layout)["sizes"] == {"train": 8, "test": 4, "classes": 2}


def test_unsorted_test_images_are_left_out_and_a_train_may_be_a_class(folders, tmp_path):
    notes = checked(folders("train/cat", "train/dog", "val/images", "test"))
    assert notes["unsorted_left_out"]["images"] == 4 and notes["sizes"] == {
        "train": 6,
        "test": 2,
        "classes": 2,
    }
    shutil.rmtree(tmp_path / "pics")
    assert checked(folders("train", "bus", "car"))["sizes"]["classes"] == 3


def test_what_is_only_partly_read_or_labelled_twice_is_warned_of(pictures, tmp_path, caplog):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    table = pictures()
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"\0" + b"\x0f\xff" * 6)) + chunk(b"IEND", b"")
    (tmp_path / "p000.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + body)
    page = Image.new("L", (9, 9), 7)
    page.save(tmp_path / "p001.png", "TIFF", save_all=True, append_images=[page])
    with pytest.raises(InputError, match="p001.png.*pages"):
        checked(table)
    page.save(tmp_path / "p001.png", "TIFF", save_all=True, append_images=[page.reduce(3)])
    shutil.copy(tmp_path / "p002.png", tmp_path / "p003.png")
    notes = checked(table)
    assert notes["deep_colour"]["files"] == ["p000.png"]
    assert notes["picture_with_two_labels"]["rows"] == ["4 = 5"]
    caplog.clear()
    predict(Path(__file__).with_name("released") / "model", tmp_path)
    assert "16-bit colour" in caplog.text


@pytest.mark.parametrize("wrap", [lambda x: {"bytes": x, "path": None}, lambda x: x])
def test_images_held_in_a_table_give_their_files_model(wrap, pictures, tmp_path):
    frame = pd.read_csv(table := pictures())
    frame.assign(file=[wrap((tmp_path / x).read_bytes()) for x in frame["file"]]).to_parquet(
        tmp_path / "t.parquet"
    )
    for source in (table, tmp_path / "t.parquet"):
        fit(
            source,
            "file",
            "y",
            "mark",
            tmp_path / source.suffix[1:],
            method="erm",
            backbone="small",
            epochs=1,
        )
    assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in ("csv", "parquet")}) == 1


def test_a_file_edited_during_a_pass_is_not_cached_as_it_was(pictures, tmp_path, monkeypatch):
    pictures(2)
    first, second = sorted(tmp_path.glob("*.png"))
    module, original = (
        torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()),
        first.read_bytes(),
    )
    build = embeddings.Frozen.embedder
    with monkeypatch.context() as patch:
        patch.setattr(
            embeddings.Frozen, "embedder", lambda *x: shutil.copy(second, first) and build(*x)
        )
        with pytest.raises(InputError, match="changed while it was being read"):
            embed([first], module)
    first.write_bytes(original)
    one, other = embed([first, second], module)
    assert not np.allclose(one, other)


# Only what we wrote


def test_clearing_removes_all_of_ours_and_nothing_else(pictures, tmp_path, workspace):
    fit(pictures(), "file", "y", "mark", tmp_path / "m", method="gmbm", backbone="small", epochs=1)
    run = next(workspace.runs.glob("*/run.json")).parent
    mine = [
        workspace.cache / "notes.txt",
        workspace.cache / "pixels-mine.bin",
        run / "plot.png",
        workspace.runs / "march/run.json",
        workspace.cache / "mnist/train-images-idx3-ubyte",
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert main(["cache", "--clear", "--runs"]) == 0
    assert {path for path in workspace.store.rglob("*") if path.is_file()} == set(mine)


def test_of_two_writers_into_one_new_folder_the_second_is_refused(skewed, tmp_path, monkeypatch):
    table, x = skewed(90)
    options = {"embeddings": x, "method": "dfr", "out": tmp_path / "m"}
    fit(table, "image", "y", "a", **options)
    weights = (tmp_path / "m/model.safetensors").read_bytes()
    check, calls = output_folder.check, iter([False])
    # The second looked at the folder before the first had written to it.
    monkeypatch.setattr(output_folder, "check", lambda *x: next(calls, True) and check(*x))
    with pytest.raises(InputError, match="overwrite"):
        fit(table, "image", "y", "a", seed=1, **options)
    assert (tmp_path / "m/model.safetensors").read_bytes() == weights


def test_an_output_is_never_one_of_the_images(pictures, tmp_path):
    pictures(4)
    before = (image := tmp_path / "p000.png").read_bytes()
    with pytest.raises(InputError):
        predict(Path(__file__).with_name("released") / "model", tmp_path, image, overwrite=True)
    assert image.read_bytes() == before


def test_a_name_with_a_dot_or_a_tilde_is_written_where_it_says(people, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    audited(people, html="~/page.html").summary().save("~/res_q0.99")
    assert (tmp_path / "page.html").exists() and (tmp_path / "res_q0.99.md").exists()


# One splitter


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1), st.integers(2, 5))
def test_no_fold_parts_a_unit_and_every_group_is_spread(pairs, count):
    groups, units = np.array(pairs).T
    folds = stratified_folds(groups, count, 0, units)
    assert all(len(set(folds[units == unit])) == 1 for unit in units)
    folds = stratified_folds(groups, count, 0)
    assert all(np.ptp(np.bincount(folds[groups == g], minlength=count)) <= 1 for g in groups)


@pytest.mark.parametrize("by", ["subject", "copy"])
def test_validation_says_chance_where_the_label_is_random_by_patient(by, tmp_path):
    rng = np.random.default_rng(0)
    who = np.arange(600) // 5
    x = rng.normal(size=(120, 128))[who] + (by == "subject") * 0.2 * rng.normal(size=(600, 128))
    y, b = rng.integers(2, size=(2, 120))[:, who]
    table = pd.DataFrame({"image": range(600), "y": y, "b": b, "who": who})
    fit(
        table,
        "image",
        "y",
        "b",
        tmp_path,
        embeddings=x,
        method="auto",
        subject="who" if by == "subject" else None,
    )
    report = json.loads((tmp_path / "metrics.json").read_text())
    assert all(each["accuracy"] < 68 for each in report["training"]["candidates"])
    assert np.abs(predict(tmp_path, x)["probability_1"] - 0.5).mean() < 0.2


@pytest.mark.parametrize("method", ["auto", "dfr", "unlabelled", "gmbm", "xrm"])
def test_changing_the_test_rows_changes_no_weight(method, skewed, tmp_path):
    table, x = skewed(240)
    table = table.assign(
        age=np.arange(240) % 50, who=np.arange(240) // 6 + 100 * (table["split"] == "test")
    )

    def model(name):
        options = {"split": "split", "subject": "who", "bins": {"age": 2}, "epochs": 2}
        fit(
            table,
            "image",
            "y",
            ["a", "age"],
            tmp_path / name,
            embeddings=x,
            method=method,
            **options,
        )
        return json.loads((tmp_path / name / "config.json").read_text())

    before = model("before")
    is_test = (table["split"] == "test").to_numpy()
    table.loc[is_test, ["y", "age"]] = np.c_[np.arange(80) % 3, np.arange(80) + 500]
    table.loc[is_test, ["a", "who"]] = np.c_[np.arange(80) % 3 - 5, np.arange(80) // 2 + 900]
    x[is_test] = 100 * x[is_test] + 7
    assert model("after") == before  # which holds the weights' checksum, and the calibration


def test_one_large_feature_changes_nothing(skewed, tmp_path):
    table, x = skewed(400)
    said = []
    for name, column in (("plain", x[:, 5].copy()), ("seconds", 1.7e9 + 3e7 * x[:, 5])):
        x[:, 5] = column
        fit(
            table,
            "image",
            "y",
            "a",
            tmp_path / name,
            embeddings=x,
            method="auto",
            options={"candidates": "erm"},
            split="split",
        )
        said.append(predict(tmp_path / name, x)["probability_1"].to_numpy())
    # Rows are ordered by content, so the folds that calibrate differ a little.
    assert said[0] == approx(said[1], abs=0.1) and np.corrcoef(said)[0, 1] > 0.995


def test_one_row_does_not_starve_dfrs_sample():
    groups = np.repeat([0, 1, 2], [200, 40, 1])
    assert np.bincount(groups[balanced_rows(groups, np.random.default_rng(0))]).tolist() == [
        40,
        40,
        1,
    ]


# Discover


def test_discover_learns_from_training_rows_and_its_command_keeps_the_split(
    pictures, tmp_path, monkeypatch
):
    frame = pd.read_csv(table := pictures(400, agreement=0.8))
    frame = frame.assign(
        split=["train"] * 300 + ["test"] * 100,
        who=frame.index // 2,
        shortcut_1="mine",
        earlier_shortcut_1="too",
    )
    frame.loc[0, "y"] = 7  # a stray

    def found():
        frame.rename(columns={"y": "-the label"}).to_csv(table, index=False)
        return discover(
            table,
            "file",
            "-the label",
            tmp_path / "found",
            backbone="small",
            subject="who",
            overwrite=True,
        )

    first = found()
    assert first.shortcuts[0].schema.classes == ("0", "1")
    written = first.attributes
    assert (
        max(((written["shortcut_1"] == side) == frame["mark"])[300:].mean() for side in "AB") > 0.95
    )
    assert set(written["earlier_shortcut_1"] + written["earlier_shortcut_1_2"]) == {"toomine"}
    frame.loc[300:, "y"] = 0
    second = found()
    assert second.attributes["shortcut_1"].equals(written["shortcut_1"])

    words = shlex.split(html.unescape(second.html.split("<pre>")[1].split("<span")[0]))
    words += ["--bias", "shortcut_1", "--method", "erm"]
    assert ("--subject", "who") in zip(words, words[1:], strict=False)
    monkeypatch.chdir("/")
    assert [main([*words[1:], "--epochs", "1"]) for _ in range(2)] == [0, 0]
    assert len(pd.read_csv(tmp_path / "found/model/predictions.csv")) == 100


# Weights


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


# Machines


def test_a_disk_without_locks_still_works(tmp_path, monkeypatch, recwarn):
    def absent(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", absent)
    with files.lock(tmp_path / "x") as held:
        assert held.is_locked


def test_cores_follow_a_quota_and_are_shared_under_torchrun(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert cores() == 3


def test_memory_that_pytorch_keeps_counts_as_free(monkeypatch):
    for name, value in {
        "mem_get_info": (10, 100),
        "memory_reserved": 70,
        "memory_allocated": 20,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert devices.free_memory(torch.device("cuda")) == 60
