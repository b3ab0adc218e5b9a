"""Tables that could give a wrong result in silence."""

import gzip

import numpy as np
import pandas as pd
import pytest

from gmbm_utils import InputError, audit, discover, embed, fit, predict
from gmbm_utils.tools.data import table_files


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
    with pytest.raises(InputError, match="'0' on 6 rows, '1' on 18 rows. Which is training"):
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
