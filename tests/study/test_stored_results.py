"""Stored results survive a kill, never mix unmarked, and spare files that are not ours."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from gmbm_utils import Dataset, InputError, Study, losses, register_dataset
from gmbm_utils.cli import main
from gmbm_utils.engine.core.notes import cause_of
from gmbm_utils.engine.core.settings import Recipe
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.training import keys
from gmbm_utils.study import search, weight_search
from gmbm_utils.study.report import render
from gmbm_utils.study.report.tables import table
from gmbm_utils.study.results import Entry, Key, Results, merge
from gmbm_utils.study.workbench import Workbench

FULL = Path(__file__).parents[2] / "figures/full"


def entry(method="erm", sizes=(70, 30), fingerprint="a", code=None, stages=5):
    spec = Study("tiny").spec(method, "celeba-tuned")
    spec = replace(spec, network=replace(spec.network, tuned_stages=stages))
    record = {"run": fingerprint, "n_train": sizes[0], "n_test": sizes[1], "note": ""}
    record |= {"spec": spec.to_dict(), "code": code or keys.code_name(spec.method)}
    values = {"unbiased:Wearing_Lipstick": 80.0}
    return Entry(
        Key("celeba-tuned", None, method, 0), values, record | {"data_fingerprint": fingerprint}
    )


def test_another_sample_of_the_same_size_replaces_the_stored_run(tmp_path):
    merge(tmp_path, [entry()])
    merge(tmp_path, [entry(sizes=(66, 34), fingerprint="b")])
    assert Results(tmp_path).stored_runs == {Key("celeba-tuned", None, "erm", 0): "b"}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, None),
        ({"fingerprint": "b"}, "older data"),
        ({"code": "version 0"}, "(older code): BAdd"),
        ({"stages": 0}, "(older network): BAdd"),
    ],
)
def test_a_table_says_when_its_rows_come_from_other_data_or_code(change, said, tmp_path):
    merge(tmp_path, [entry(), entry("badd", **change)])
    notes = " ".join(table(4, Results(tmp_path)).notes)
    assert said in notes if said else "older" not in notes


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("lost", ["results.csv", "runs.json"])
def test_training_again_restores_a_file_that_a_kill_lost(lost, missing):
    study = Study("tiny")
    study.train("gsft")
    before = (study.folder / lost).read_text()
    (study.folder / lost).unlink()
    study.train("gsft", missing=missing)
    assert (study.folder / lost).read_text() == before


def test_a_table_without_runs_json_names_that_file(tmp_path):
    shutil.copy(FULL / "results.csv", tmp_path)
    with pytest.raises(InputError, match="runs.json has no record"):
        table(3, Results(tmp_path))


def test_a_users_own_pages_are_never_rewritten(workspace, monkeypatch):
    monkeypatch.setattr(render, "FIGURES", {})
    monkeypatch.setattr(render, "claims_page", lambda *_: "")
    pages = [workspace.figures / "README.md", workspace.figures.parent / "docs/report.md"]
    for page in pages:
        page.parent.mkdir(parents=True)
        page.write_text("# My thesis")
    render.render(Study("full"))
    assert [page.read_text() for page in pages] == ["# My thesis"] * 2


@pytest.mark.parametrize("options", ["--only celeba", "--shard 0/2"])
def test_a_job_without_its_dataset_is_refused(options, capsys):
    assert main(f"reproduce --profile tiny {options}".split()) == 2
    assert "The part celeba cannot be trained" in capsys.readouterr().err


def test_the_baselines_weights_are_searched_until_the_winner_is_inside(workspace, monkeypatch):
    def row(trial, *given):
        weight = trial.spec.options["weight"]
        return usual(trial, *given) | {"development_unbiased": -abs(np.log10(weight) - 1)}

    usual, study = weight_search._row, Study("tiny")
    monkeypatch.setattr(weight_search, "_row", row)
    monkeypatch.setattr(weight_search, "_DECADES", (0.1, 1.0, 10.0))
    weight_search.run_grid(study.profile, workspace, study.folder, "fb-cmnist", "end")
    trials = search.stored(study.folder)
    assert list(trials) == list(search.stored(FULL)) and set(trials["n_development"]) == {40}
    assert list(trials["weight"]) == [0.1, 1, 10, 100] and study.spec("end").options["weight"] == 10


def test_a_new_function_in_losses_changes_no_built_in_methods_code(monkeypatch):
    before = keys.code_name("gmbm")
    monkeypatch.setattr(losses, "newcomer", lambda x: 2 * x, raising=False)
    assert keys.code_name("gmbm") == before


def test_a_new_setting_changes_a_key_only_away_from_its_default(tiny, monkeypatch):
    @dataclass(frozen=True)
    class Longer(METHODS["abil"].Options):
        temperature: float = 1.0

    before = keys.run_key(tiny.abil(), "data")
    monkeypatch.setattr(METHODS["abil"], "Options", Longer)
    assert (
        keys.run_key(tiny.abil(), "data")
        == before
        != keys.run_key(tiny.abil(temperature=2), "data")
    )
    assert keys.run_key(replace(tiny.base, recipe=Recipe(keep="best")), "") != keys.run_key(
        replace(tiny.base, recipe=Recipe()), ""
    )


def test_a_dataset_is_loaded_again_once_a_file_that_it_names_changes(tmp_path, own_registries):
    @register_dataset("mine")
    def mine(spec, workspace):
        images, rows = np.zeros((8, 28, 28, 3), np.uint8), np.arange(8)
        return Dataset.from_arrays(images, np.load(tmp_path / "y.npy"), rows % 2, rows > 5)

    for labels in ([0, 1] * 4, [0, 0, 1, 1] * 2):
        np.save(tmp_path / "y.npy", labels)
        assert list(Study("tiny").dataset("mine").train.labels) == labels[:6]


def test_a_notebook_stops_if_what_it_loads_predates_an_earlier_change():
    def notebook():
        return Workbench("tiny", None, check=True)

    notebook().save("01", train=np.zeros(2))
    second = notebook()
    second.digits()
    second.save("02", model=np.ones(2))
    notebook().save("01", train=np.zeros(2))
    assert list(notebook().load("02")) == ["model"]
    notebook().save("01", train=np.ones(2))
    with pytest.raises(InputError, match="01 has changed its work since notebook 02 ran"):
        notebook().load("02")


def test_a_librarys_error_is_told_without_the_login_in_an_address():
    said = cause_of(ValueError("Unknown scheme for proxy URL 'socks://me:s3cret@127.0.0.1:9'"))
    assert said == "ValueError: Unknown scheme for proxy URL 'socks://127.0.0.1:9'"
