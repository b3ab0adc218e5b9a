import json
import shutil

import pandas as pd
import pytest
from PIL import Image
from pytest import approx

from gmbm_utils import audit, fit, load_model, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.errors import InputError
from gmbm_utils.tools import examples

BIASES = ["background", "foreground"]
COLUMNS = ["--image", "file", "--label", "digit", "--bias", "background", "--bias", "foreground"]


@pytest.fixture
def table(tmp_path, dataset):
    return examples.write_image_table(dataset, tmp_path / "my images", 120)


def edit(table, change):
    change(pd.read_csv(table)).to_csv(table, index=False)


def checks(table, **options):
    return "\n".join(
        fit(
            table, "file", "digit", BIASES, "unused", backbone="small", check_only=True, **options
        ).checks
    )


def test_fit_learns_and_debiases(tmp_path, workspace):
    dataset = load_dataset(DataSpec("fb-cmnist", 0.9, stand_in=True), workspace)
    table = examples.write_image_table(dataset, tmp_path, 1600)
    options = {"backbone": "small", "size": 28, "epochs": 8, "split": "split", "compare": True}
    report = fit(
        table, "file", "digit", BIASES, tmp_path / "out", method="gmbm-plus", **options
    ).audit.to_dict()
    assert report["models"]["gmbm-plus"]["unbiased"] > max(
        60, report["models"]["erm-sampler"]["unbiased"] + 10
    )


def test_fit_then_predict_then_audit(table, tmp_path):
    edit(table, lambda t: t.assign(digit=t["digit"].replace({"one": "=1+1", "two": "<b>"})))
    out = tmp_path / "model"
    command = [
        "fit",
        str(table),
        *COLUMNS,
        "--out",
        str(out),
        "--backbone",
        "small",
        "--epochs",
        "3",
        "--compare",
        "--method",
        "gmbm",
    ]
    assert main(command) == 0
    assert "<b>" not in (out / "README.md").read_text() + (out / "report.html").read_text()

    assert main(["predict", str(out), str(table.parent), "--out", str(tmp_path / "p.csv")]) == 0
    predicted, held_out = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(out / "predictions.csv")
    assert len(predicted) == 120 and list(predicted)[:2] == ["image", "prediction"]
    assert predicted.iloc[:, 2:].sum(axis=1).tolist() == approx([1] * 120, abs=1e-5)
    again = predicted.set_index("image").loc[
        [str(table.parent / name) for name in held_out["image"]]
    ]
    assert again["prediction"].tolist() == held_out["prediction"].tolist()

    ours = json.loads((out / "metrics.json").read_text())
    assert list(ours["models"]) == ["erm", "erm-sampler", "gmbm"]
    assert ours["unbiased"] == ours["models"]["gmbm"]["unbiased"]
    assert audit(out / "predictions.csv", "digit", "prediction", BIASES).to_dict()[
        "unbiased"
    ] == approx(ours["unbiased"])

    (out / "notes.txt").write_text("mine")
    assert main(command) == main(["predict", str(out), str(table.parent), "--out", str(table)]) == 2
    assert main([*command, "--overwrite"]) == 0 and (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("backbone", "stages", "method"),
    [
        ("resnet18", 0, "fairkl"),
        ("resnet18", 0, "dfr"),
        ("resnet18", 5, "erm"),
        ("timm/resnet18", 0, "erm"),
    ],
)
def test_a_loaded_model_gives_what_predict_does(
    backbone, stages, method, table, tmp_path, resnet_weights
):
    options = {
        "backbone": backbone,
        "weights": resnet_weights,
        "tuned_stages": stages,
        "method": method,
    }
    fit(table, "file", "digit", "background", tmp_path / "m", size=32, epochs=1, **options)
    photo = next(table.parent.glob("images/*"))
    model = load_model(tmp_path / "m")
    probabilities = model(model.preprocess(Image.open(photo))[None]).softmax(1)[0].tolist()
    expected = predict(tmp_path / "m", photo).iloc[0, 2:].tolist()
    assert probabilities == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, ("frozen", 100)), ({"encoders": "joint", "weight": 0.01}, ("joint", 0.01))],
)
def test_gmbm_settings_on_a_frozen_trunk(given, expected, table, tmp_path, resnet_weights):
    fit(
        table,
        "file",
        "digit",
        BIASES,
        tmp_path / "m",
        weights=resnet_weights,
        tuned_stages=0,
        size=32,
        epochs=1,
        method="gmbm",
        options=given,
    )
    options = json.loads((tmp_path / "m" / "config.json").read_text())["options"]
    assert (options["abil"]["encoders"], options["gsft"]["weight"]) == expected


def test_unreadable_images_are_all_listed_before_training(table, workspace, capsys):
    first, second = sorted(table.parent.glob("images/*"))[:2]
    first.unlink()
    second.write_bytes(b"")
    assert (
        main(["fit", str(table), *COLUMNS, "--backbone", "small", "--out", str(table.parent / "o")])
        == 2
    )
    message = capsys.readouterr().err
    assert f"{first.name}: missing" in message and f"{second.name}: empty" in message
    assert not workspace.runs.exists() and not (table.parent / "o").exists()


def test_leaks_tiny_groups_and_shortcut_strength_are_reported(table):
    files = pd.read_csv(table)["file"]
    shutil.copy(table.parent / files.iloc[0], table.parent / files.iloc[-1])
    report = checks(table, split="split")
    assert "Left 1 row out of training for having the same picture as a test row (rows 2)" in report
    assert "groups of 'background' have under 10 training images" in report
    assert "'foreground' alone names the class of" in report


def test_a_seeded_split_keeps_subjects_and_copies_together(table):
    edit(table, lambda t: pd.concat([t, t]).assign(person=[i // 3 for i in range(240)]))
    assert "out of training" not in checks(table, subject="person", split="none")
    edit(table, lambda t: t.assign(person=1))
    with pytest.raises(InputError, match="every training row has .* the same 'person'"):
        checks(table, subject="person")


def test_waterbirds_style_split_and_windows_paths(table):
    edit(table, lambda t: t.assign(split=[0, 0, 1, 2] * 30, file=t["file"].str.replace("/", "\\")))
    assert "60 training and 30 test images" in checks(table, split="split")
    with pytest.raises(InputError, match="'digit' has 'eight' .* Which is training"):
        checks(table, split="digit")


@pytest.mark.parametrize(
    "option", [{"method": "gmbn"}, {"backbone": "vgg"}, {"epochs": 0}, {"size": 4}, {"seed": -1}]
)
def test_bad_options_are_refused_before_reading(option, tmp_path):
    with pytest.raises(InputError, match=next(iter(option))):
        fit(tmp_path / "absent.csv", "file", "digit", BIASES, tmp_path / "out", **option)


@pytest.mark.parametrize(
    ("config", "message"),
    [("{", "not a whole model folder"), ('{"format_version": 6}', "later release")],
)
def test_a_bad_model_folder_is_named(config, message, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=message):
        predict(tmp_path, "photo.jpg")
