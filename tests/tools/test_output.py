"""What is written and cached never costs the user a file."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from gmbm_utils import InputError, audit, embed, fit, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.networks import embeddings
from gmbm_utils.tools.output import folder as output_folder


@pytest.fixture
def people():
    y = np.arange(40) % 2
    return pd.DataFrame(
        {"id": [f"scan_{i}" for i in range(40)], "y": y, "p": y, "g": np.repeat(["F", "M"], 20)}
    )


def audited(table, **options):
    return audit(table, "y", **{"prediction": "p", "bias": "g"} | options)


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
        predict(Path(__file__).parents[1] / "released" / "model", tmp_path, image, overwrite=True)
    assert image.read_bytes() == before


def test_a_name_with_a_dot_or_a_tilde_is_written_where_it_says(people, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    audited(people, html="~/page.html").summary().save("~/res_q0.99")
    assert (tmp_path / "page.html").exists() and (tmp_path / "res_q0.99.md").exists()
