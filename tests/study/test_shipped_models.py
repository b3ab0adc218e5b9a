"""The digit models that come with the package, and any run as a model."""

import json
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from pytest import approx

from gmbm_utils import InputError, Study, export_onnx, load_model, predict, unbiased_accuracy
from gmbm_utils.study import playground, shipping
from gmbm_utils.tools.model.folder import SHIPPED

ROOT = Path(__file__).parents[2]


def inputs_of(dataset):
    return torch.tensor(dataset.images.array[dataset.test.rows]).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("name", sorted(each.name for each in SHIPPED.iterdir()))
def test_a_shipped_model_has_its_committed_scores(name, real_data):
    dataset = Study("full", data=real_data("mnist")).dataset()
    with torch.no_grad():
        answers = torch.cat([*map(load_model(name), inputs_of(dataset).split(256))]).argmax(1)
    scores = json.loads((SHIPPED / name / shipping.SCORES).read_text())
    found = unbiased_accuracy(dataset.test.labels, answers, dataset.test.biases)
    assert found == approx(scores["unbiased"], abs=0.05) and len(answers) == scores["n_test"]


@pytest.mark.parametrize("method", ["badd", "gmbm"])
def test_the_command_ships_the_model_that_it_scored_and_stores_no_result(method, tmp_path):
    study = Study("tiny")
    shipping.ship(study, [method], tmp_path / "shipped")
    dataset = study.dataset()
    (home,) = (tmp_path / "shipped").iterdir()
    with torch.no_grad():
        answers = load_model(home)(inputs_of(dataset)).argmax(1).numpy()
    scores = json.loads((home / shipping.SCORES).read_text())
    assert (home / shipping.ENCODERS).exists() == (method == "gmbm")
    assert scores["accuracy"] == approx(100 * np.mean(answers == dataset.test.labels), abs=0.01)
    assert study.results.rows.empty


@pytest.mark.parametrize(
    ("method", "name"), [("gmbm", "fb-cmnist"), ("end", "fb-cmnist"), ("erm", "multi-color-mnist")]
)
def test_a_run_opens_as_a_model_that_gives_its_stored_logits(method, name):
    study = Study("tiny")
    run = study.run(method, name)
    model, pixels = load_model(run), study.dataset(name).images.array[run["rows"][:20]]
    inputs = torch.stack([model.preprocess(Image.fromarray(each)) for each in pixels])
    assert model(inputs).detach().numpy() == approx(run["logits"][:20], abs=1e-3)


def test_a_run_exports_to_onnx(tmp_path):
    import onnxruntime

    study = Study("tiny")
    run = study.run("erm")
    session = onnxruntime.InferenceSession(export_onnx(run, tmp_path / "erm.onnx"))
    _, answers = session.run(None, {"images": inputs_of(study.dataset()).numpy()})
    assert np.mean(answers == run["predictions"]) > 0.99


def test_a_mistyped_name_is_answered_with_the_shipped_ones():
    with pytest.raises(InputError, match="fb-cmnist-badd, fb-cmnist-erm, fb-cmnist-gmbm"):
        load_model("gmbm")


def test_a_damaged_run_is_refused():
    run = Study("tiny").run("erm")
    (run.folder / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="unfinished or damaged"):
        load_model(run.folder)


def test_predict_takes_a_name_but_a_users_folder_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (28, 28), "red").save("red.png")
    shipped = {name: predict(f"fb-cmnist-{name}", "red.png") for name in ("erm", "gmbm")}
    shutil.copytree(SHIPPED / "fb-cmnist-erm", "fb-cmnist-gmbm")
    assert predict("fb-cmnist-gmbm", "red.png").equals(shipped["erm"])
    assert not shipped["gmbm"].equals(shipped["erm"])


def test_the_attention_is_two_weights_that_depend_on_the_picture(dataset):
    weights = playground.attention(load_model("fb-cmnist-gmbm"), inputs_of(dataset))
    assert weights.sum(1).numpy() == approx(1, abs=1e-5) and weights[:, 0].std() > 0.005


@pytest.fixture
def jupyterlab(tmp_path):
    """The address of the first notebook, under the tiny profile, in a server of our own."""
    text = (ROOT / "notebooks/00_explore.ipynb").read_text("utf-8")
    (tmp_path / "play.ipynb").write_text(text.replace(r"\"quick\"", r"\"tiny\""), "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = f"--ip=127.0.0.1 --port={port} --IdentityProvider.token={token} --no-browser"
    options += " --allow-root --LabApp.expose_app_in_browser=True --LabApp.news_url=None"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CONFIG", "DATA", "RUNTIME"):
            patch.setenv(f"JUPYTER_{name}_DIR", str(tmp_path / name))
        command = [sys.executable, "-m", "jupyterlab", *options.split()]
        server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        for _ in range(240):
            try:
                build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/api").close()
                break
            except URLError:
                time.sleep(0.25)
        yield f"http://127.0.0.1:{port}/lab/tree/play.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def test_moving_the_widgets_in_jupyterlab_changes_the_answer(browser_page, jupyterlab):
    page = browser_page.context.browser.new_page(viewport={"width": 1280, "height": 4000})
    page.set_default_timeout(120_000)
    page.goto(jupyterlab)
    page.get_by_text("| Idle").wait_for()
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    page.get_by_label("Digit", exact=True).wait_for()
    answer = page.locator(".widget-html-content")
    for digit in (0, 1):
        page.get_by_label("Digit", exact=True).select_option(index=digit)
        page.get_by_label("Background").select_option(index=digit)
        page.get_by_label("Stroke").select_option(index=digit)
        expect(answer).to_contain_text(f"ERM says {digit},", timeout=120_000)
    assert page.locator("img.widget-image").evaluate("image => image.naturalWidth") > 500
