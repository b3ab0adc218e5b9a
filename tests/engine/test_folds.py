"""Nothing is learnt from the rows that judge it."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gmbm_utils import fit, predict
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.methods.dfr import balanced_rows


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
