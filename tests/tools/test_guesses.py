"""A guessed split or subject may make us more careful, and never less."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets

from gmbm_utils import InputError, audit, fit
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.read import read_data
from gmbm_utils.tools.data.request import Reading, Roles

SEEDS = st.integers(0, 2**32 - 1)


def read(table, label="label"):
    return read_data(table, Roles(label=label), Reading())


def parts(table):
    vectors = np.random.default_rng(0).normal(size=(len(table), 4))
    rows = training_rows.usable_rows(table, Roles("image", "label"), Reading(), None, vectors)
    rows = training_rows.split_up(rows, 0, is_blind=True)
    return list(rows.parts[rows.places.argsort()])


def checks(table):
    vectors = np.random.default_rng(0).normal(size=(len(table), 4))
    return " ".join(fit(table, embeddings=vectors, check_only=True).checks)


@st.composite
def tables_with_a_measurement(draw):
    """From no tie with the class to a perfect one, in whole numbers or with decimals."""
    rng, n = np.random.default_rng(draw(SEEDS)), draw(st.integers(200, 1500))
    labels = rng.integers(draw(st.integers(2, 4)), size=n)
    table = pd.DataFrame({"image": range(n), "label": labels, "site": rng.integers(2, size=n)})
    table["answer"] = np.where(rng.random(n) < 0.97 - 0.2 * table["site"], labels, 0)
    if draw(st.booleans()):
        table["patient_id"] = rng.integers(n // 3, size=n)
    gap, spread = draw(st.floats(0, 10)), draw(st.floats(3, 300))
    return table, (spread * (gap * labels + rng.normal(size=n))).round(draw(st.integers(0, 2)))


@given(tables_with_a_measurement())
def test_a_column_of_measurements_changes_no_split(example):
    table, measurement = example
    assert parts(table.assign(size=measurement)) == parts(table)


@settings(max_examples=15)
@given(tables_with_a_measurement())
def test_a_column_of_measurements_changes_no_score_or_verdict(example):
    table, measurement = example
    plain, measured = (
        audit(rows, "label", "answer", "site", floor=0.6).to_dict()
        for rows in (table, table.assign(size=measurement))
    )
    assert measured == plain


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
def test_scikit_learns_tables_have_no_subjects(name):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert read(table, "target").guesses["subject"] == []


@pytest.mark.parametrize("edges", [[40], [13, 30, 60]])
def test_utkfaces_ages_are_no_subjects(edges, real_data):
    faces = (real_data("utkface/UTKFace") / "utkface/UTKFace").iterdir()
    ages = np.array([int(path.name.partition("_")[0]) for path in faces])
    for rows in (ages, ages[:600]):
        table = pd.DataFrame({"age": rows, "label": np.digitize(rows, edges)})
        assert read(table).guesses["subject"] == []


@pytest.mark.parametrize(("title", "is_subject"), [("study_id", True), ("age", False)])
def test_numbers_in_the_classes_order_are_ids_only_by_their_title(title, is_subject):
    numbers = np.arange(60).repeat(5)
    table = pd.DataFrame({title: numbers, "label": numbers // 30})
    assert (read(table).subjects is not None) == is_subject


def crossed():
    """Each batch lies within one class, and spans several patients."""
    rng = np.random.default_rng(0)
    patients = np.arange(200).repeat(4)
    batches = [f"b{x % 2}-{rng.integers(40)}" for x in patients]
    table = {"image": range(800), "label": patients % 2, "patient_id": patients, "batch": batches}
    return pd.DataFrame(table)


def test_training_asks_which_of_two_crossed_columns_holds_the_subjects():
    with pytest.raises(InputError, match="'patient_id', 'batch' could each be the subjects"):
        checks(crossed())


def test_an_audit_does_not_chain_patients_through_a_guessed_column():
    table = crossed().assign(answer=0, site=np.arange(800) % 2)
    assert len(set(audit(table, "label", "answer", "site").subjects)) == 200


def test_lesions_stand_in_where_their_patient_is_blank():
    lesions = np.arange(120).repeat(3)
    patients = np.where(lesions < 60, (lesions // 2).astype(str), "")
    table = pd.DataFrame({"label": lesions % 2, "lesion_id": lesions, "patient_id": patients})
    assert len(set(read(table).subjects)) == 30 + 60


def test_the_held_out_share_is_the_measured_one():
    patients = np.arange(3).repeat(100)
    table = pd.DataFrame({"image": range(300), "label": [0, 1] * 150, "patient_id": patients})
    assert re.search(r"Held out 100 of the 300 rows \(33%\).* 200 training and 100", checks(table))


def test_one_folder_called_train_among_others_is_a_class(tmp_path):
    for i, folder in enumerate(f"{x}/{y}" for x in ("train", "bus", "car") for y in ("a", "b")):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8), i).save(tmp_path / folder / "0.png")
    with pytest.raises(InputError, match="the classes could be bus, car, train or a, b"):
        read_data(tmp_path, Roles("image", "label"), Reading())


def answers(is_right):
    rows = np.arange(len(is_right))
    labels = rows // 100 % 2
    return pd.DataFrame(
        {"y": labels, "site": rows % 2, "p": np.where(is_right, labels, 1 - labels)}
    )


def gate(table, **options):
    return audit(table, "y", "p", "site", floor=0.9, **options).gate


COLUMNS = {
    "split": lambda is_good, rng: np.where(is_good, "test", "train"),
    "cohort": lambda is_good, rng: np.where(is_good, "internal_test", "external_validation"),
    "is_test_positive": lambda is_good, rng: 1 * is_good,
    "patient_id": lambda is_good, rng: np.where(is_good, np.arange(len(is_good)), -2),
    "video_id": lambda is_good, rng: rng.integers(40, size=len(is_good)),
}


@settings(max_examples=25)
@given(SEEDS, st.floats(0.25, 0.8), st.sets(st.sampled_from(sorted(COLUMNS)), min_size=1))
def test_no_added_column_turns_a_gates_fail_into_a_pass(seed, share_right, titles):
    rng = np.random.default_rng(seed)
    is_right = rng.random(1200) < share_right
    table = answers(is_right)
    assert gate(table)["verdict"] == "fail"
    try:
        found = gate(table.assign(**{x: COLUMNS[x](is_right, rng) for x in sorted(titles)}))
    except InputError as error:
        assert "pass" in str(error) or "Name one" in str(error)
    else:
        assert found["verdict"] != "pass"


def test_a_gate_names_the_guess_that_it_hangs_on_and_takes_either_answer():
    is_right = np.arange(2400) % 7 < 3
    table = answers(is_right).assign(cohort=COLUMNS["cohort"](is_right, None))
    report = audit(table, "y", "p", "site", floor=0.9)
    assert report.gate["verdict"] == "undecided" and "'cohort'" in report.findings()[0]
    assert "split='cohort'" in report.next_step()
    assert [gate(table, split=x)["verdict"] for x in ("cohort", "none")] == ["pass", "fail"]


def test_a_gate_does_not_take_the_frames_of_twelve_clips_for_independent_rows():
    table = answers(np.ones(1200, bool)).assign(clip=[f"c{i // 100}" for i in range(1200)])
    assert gate(table)["guess"] == {"option": "subject", "column": "clip"}
    assert gate(table, subject="none")["verdict"] == "pass"


@pytest.mark.parametrize("has_training_answers", [True, False])
def test_a_good_model_still_passes_on_a_table_with_its_own_split(has_training_answers):
    table = answers(np.ones(2400, bool)).assign(split=["train"] * 1200 + ["test"] * 1200)
    if not has_training_answers:
        table["p"] = table["p"].astype(str).mask(table["split"] == "train", "")
    assert gate(table)["verdict"] == "pass"
