"""What must stay as it is: each method's arithmetic, and whatever earlier releases wrote."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pins
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from gmbm_utils import audit, fit, predict
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.training import keys
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError
from gmbm_utils.study.report.grid import cell
from gmbm_utils.study.results import Results

RELEASED = Path(__file__).with_name("released")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
PINNED = json.loads(pins.FILE.read_text())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Workspace(*[tmp_path_factory.mktemp("store")] * 3)


@pytest.mark.parametrize("name", pins.NAMES)
def test_a_method_computes_what_its_version_did(name, store):
    found = pins.pin(pins.trained(name, store))
    advice = "If that is meant, raise the method's `version`, and run `python tests/pins.py`."
    assert found["values"] == approx(PINNED[name]["values"], rel=pins.TOLERANCE), advice
    assert found["versions"] == PINNED[name]["versions"], "Run `python tests/pins.py`."


def test_the_pins_were_last_held_against_this_code():
    assert keys.small_module_code() == keys.PINNED_CODE.read_text().split()[0], "Run tests/pins.py"


def test_the_released_methods_compute_what_they_did_then(tiny, dataset, store):
    then = {"end": {"activation": "relu"}, "fairkl": {"activation": "relu", "weight": 10}}
    for method, expected in json.loads((RELEASED / "losses.json").read_text()).items():
        with pins.in_float64():
            run = train(tiny.build(method, **then.get(method, {})), dataset, store)
        assert pins.values(run) == approx(expected, rel=pins.TOLERANCE), method


def test_a_pin_fails_for_every_method_that_computes_something_else():
    alike = {
        pair
        for pair in itertools.combinations(PINNED, 2)
        if PINNED[pair[0]]["values"] == approx(PINNED[pair[1]]["values"], rel=100 * pins.TOLERANCE)
    }
    assert alike == {
        ("erm", "erm-sampler"),  # FB-CMNIST always has the sampler
        ("gmbm", "gmbm-sampler"),
        ("gmbm-lambda-0", "similarity-0-0"),  # neither has a penalty
        ("logit-adjustment", "plus-short-no-swap"),  # two names of one run
    }


def test_a_released_model_predicts_the_same():
    found = predict(RELEASED / "model", RELEASED / "images").iloc[:, 2:].to_numpy()
    assert found == approx(np.array(EXPECTED["probabilities"]), abs=1e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_a_model_of_a_later_version_predicts_the_same(version):
    folder = RELEASED / f"model-{version}"  # as 74df4d3 and 7b254db wrote them
    expected = json.loads((folder / "expected.json").read_text())
    found = predict(folder, np.array(expected["vectors"]))
    assert list(found["prediction"]) == expected["predictions"]
    assert found.iloc[:, 2:].to_numpy() == approx(np.array(expected["probabilities"]), abs=1e-6)


def test_a_model_that_pools_the_subject_alone_predicts_the_same(dinov2):
    folder = RELEASED / "model-4"  # as 770673b wrote it
    found = predict(folder, sorted(folder.glob("*.png"))).iloc[:, 2:].to_numpy()
    assert found == approx(np.array(json.loads((folder / "expected.json").read_text())), abs=1e-5)


@pytest.mark.parametrize("value", [0, float("nan")])
def test_a_released_model_with_damaged_weights_is_refused(value, tmp_path):
    model = shutil.copytree(RELEASED / "model", tmp_path / "model")
    weights = load_file(RELEASED / "model/model.safetensors")
    weights["backbone.3.weight"][:] = value
    save_file(weights, model / "model.safetensors")
    with pytest.raises(InputError, match="damaged"):
        predict(model, RELEASED / "images")


def test_a_released_model_can_be_overwritten(tmp_path, skewed):
    model = shutil.copytree(RELEASED / "model", tmp_path / "model")
    table, vectors = skewed(90)
    fit(table, "image", "y", "a", model, embeddings=vectors, method="dfr", overwrite=True)
    assert len(predict(model, vectors)) == 90


def test_a_released_run_opens_whole_and_reads_unit_features():
    run = Run(RELEASED / "run")
    assert run.is_finished() and len(run.history) == 12
    assert run.spec.options == {"weight": 1.0, "activation": "relu"}
    logits = run.classifier().logits(torch.from_numpy(run["features"]))
    assert logits.detach().numpy() == approx(run["logits"], abs=5e-3)


def test_released_results_open():
    results = Results(RELEASED / "results")
    assert results.values("fb-cmnist", 0.99, "gmbm", "unbiased").tolist() == EXPECTED["gmbm"]
    assert cell(results, "fb-cmnist", 0.99, "gmbm", "unbiased") == "84.0 ± 2.3 (3 seeds)"
    assert {RunSpec.from_dict(r["spec"]).parent.method for r in results.records.values()} == {
        "abil"
    }


def test_every_released_key_of_an_audit_gives_what_it_gave():
    def check(then, now):
        for key, value in then.items():
            check(value, now[key]) if isinstance(value, dict) else same(value, now[key])

    def same(then, now):
        assert now == approx(then)

    table, training = RELEASED / "model/predictions.csv", RELEASED / "train.csv"
    check(EXPECTED["audit"], audit(table, "y", "prediction", "a", train=training).to_dict())


def test_a_released_folder_of_discover_gives_the_same_sides():
    expected = json.loads((RELEASED / "found/expected.json").read_text())
    found = predict(RELEASED / "found", sorted(RELEASED.glob("found/*.png")))
    assert found.drop(columns="image").to_dict("list") == expected
