import json
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gmbm_utils import audit
from gmbm_utils.cli import main
from gmbm_utils.engine.core import table
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data import table_files
from gmbm_utils.tools.data import tables as reader

OPTIONS = ["--label", "y", "--prediction", "p", "--bias", "a", "--bias", "b"]


@pytest.fixture
def frame(worked_case):
    table = pd.DataFrame(worked_case, columns=["y", "p", "a", "b"])
    return table.assign(
        a=table["a"].map({0: "café", 1: "None"}), b=table["b"].map({0: "001", 1: "1"})
    )


def scores(source, **options):
    report = audit(source, "y", "p", ["a", "b"], **options).to_dict()
    # Leave out what holds the values' own spellings.
    for each in report["attributes"].values():
        del each["values"]
    kept = "n accuracy unbiased conflicting worst_group sba mean_gap cells attributes".split()
    return {name: report[name] for name in kept}


def csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def test_the_command_prints_the_worked_case_without_torch(frame, tmp_path):
    (tmp_path / "t.csv").write_text(csv(frame), encoding="utf-8")
    code = "import sys; from gmbm_utils.cli import main; main(); assert 'torch' not in sys.modules"
    arguments = ["audit", "t.csv", *OPTIONS, "--train", "t.csv", "--json", "--html", "r.html"]
    report = json.loads(
        subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path)
    )
    assert [report[k] for k in ("n", "accuracy", "worst_group", "sba")] == approx(
        [16, 81.25, 0, 6.7242], abs=1e-4
    )
    assert report["attributes"]["b"]["conflicting"] == approx(58.33, abs=0.01)
    assert {"base", "min_support", "weighted"} <= set(report["maba"]["paper"])
    assert "drive SBA" in (tmp_path / "r.html").read_text(encoding="utf-8")


SAVED_AS = {
    "semicolons": lambda f: csv(f, sep=";").encode(),
    "tabs, UTF-16": lambda f: csv(f, sep="\t").encode("utf-16"),
    "UTF-16 without a mark": lambda f: csv(f).encode("utf-16-le"),
    "byte-order mark, CRLF": lambda f: csv(f).replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": lambda f: csv(f).encode("cp1252"),
    "title, empty rows": lambda f: (
        "Results, 2026\n\n" + csv(f).replace("\n", "\n\n,,,\n")
    ).encode(),
    "spaces, case": lambda f: (
        csv(f).replace(",", " , ").replace("y", "Y").replace("café", "CAFÉ", 2).encode()
    ),
    "1.0 for 1": lambda f: csv(f.assign(p=f["p"] * 1.0)).encode(),
    "1,0 for 1": lambda f: csv(f.assign(p=f["p"] * 1.0), sep=";", decimal=",").encode(),
    "-1/1 beside 0/1": lambda f: csv(f.assign(y=f["y"] * 2 - 1)).encode(),
    "words": lambda f: csv(
        f.assign(y=f["y"].map({0: "cat", 1: "NA"}), p=f["p"].map({0: "Cat", 1: "NA"}))
    ).encode(),
    "joined files": lambda f: (csv(f[:5]) + csv(f[5:])).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_same_scores_however_it_was_saved(form, frame, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[form](frame))
    assert scores(tmp_path / "t.csv") == scores(frame)


def test_a_workbook_with_a_title_on_its_second_sheet(frame, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    for row in [["Results"], [], list(frame), *frame.to_numpy().tolist()]:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert scores(tmp_path / "t.xlsx") == scores(frame)


def test_values_are_kept_as_written_and_merges_are_told(frame):
    frame.loc[[0, 2], "a"] = "CAFÉ", "ｃａｆé"
    result = audit(frame, "y", "p", ["a", "b"])
    assert result.schema.values == (("café", "None"), ("1", "001"))
    assert any("'café' = 'CAFÉ'" in note for note in result.notes())
    frame.loc[1, "a"] = "café."
    assert audit(frame, "y", "p", "a").schema.values == (("café", "None"),)
    assert any("judged from the audited rows" in note for note in result.notes())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,p,a,b\n1,1,0,0\n\n0,0,,1\n", "column 'a' is blank in row 4"),
        ("y,p,a\n1,1,0\n", "no column 'b'. Choose from: y, p, a"),
        ("y,p,a,b,b\n1,1,0,0,1\n", "2 columns called 'b'"),
        ("y,p,a,b\n1,1,x,y,0\n", "row 2 has 5 cells"),
        ('y,p,a,b\n1,1,0,"0\n0,0,1,1\n', "row 2 is never closed"),
        ('y,p,a,b\n1,1,0,"big\n0,0,1,1\n1,0,1,"small\n', "quotation mark in row 2"),
        ("y,p,a,b\ncat,1,0,0\ndog,0,1,1\n", "shares no value"),
        ("y,p,a,b\n1,0.93,0,0\n0,0,1,1\n", "holds scores"),
        ("y,p,a,b\n", "no complete row"),
        ("", "is empty"),
        ("PK\x03\x04", "cannot be read as a workbook"),
    ],
)
def test_bad_input_exits_with_one_message(content, message, tmp_path, capsys):
    (tmp_path / "t.csv").write_text(content)
    assert main(["audit", str(tmp_path / "t.csv"), *OPTIONS]) == 2
    output = capsys.readouterr()
    assert message in output.err and "t.csv" in output.err
    assert output.err.count("\n") == 1 and not output.out


def test_limits_are_refused_before_reading(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="max_order="):
        audit(tmp_path / "absent.csv", "y", "p", [f"b{j}" for j in range(30)])
    monkeypatch.setattr(table_files, "MOST_BYTES", 3)
    (tmp_path / "t.csv").write_text("y,p,a,b")
    with pytest.raises(InputError, match="over the limit"):
        scores(tmp_path / "t.csv")


def test_a_maximum_order_keeps_only_single_attributes(frame):
    singles = [audit(frame, "y", "p", name).to_dict()["sba"] for name in "ab"]
    assert scores(frame, max_order=1)["sba"] == approx(np.mean(singles))


def test_blank_rows_are_dropped_on_request(frame):
    blanks = pd.concat([frame, frame[:2].assign(a=None)])
    assert scores(blanks, drop_blank=True) == scores(frame)
    assert "Dropped 2 rows" in str(audit(blanks, "y", "p", "a", drop_blank=True))


def test_empty_groups_single_rows_and_constant_predictions(frame):
    result = audit(frame.drop(index=9).assign(p=1), "y", "p", ["a", "b"])
    assert "7 of 8 cells" in str(result) and "only ever predicts '1'" in str(result)
    assert ["1", "100.0", "[20.7, 100.0]"] in result.groups("p").frame.iloc[
        :, 3:6
    ].to_numpy().tolist()
    assert result.to_dict()["unbiased"] == 50
    aligned = frame.assign(a=frame["y"])
    assert audit(aligned, "y", "p", "a").to_dict()["attributes"]["a"]["conflicting"] is None


def test_a_continuous_attribute_is_binned_on_request():
    table = pd.DataFrame({"y": [0, 1] * 20, "p": [0, 1] * 20, "age": np.arange(40) + 20.5})
    with pytest.raises(InputError, match="bins={.age.: 4}"):
        audit(table, "y", "p", "age")
    assert (
        audit(table, "y", "p", "age", bins={"age": 4}).groups("p").frame["n"].tolist() == ["5"] * 8
    )
    assert audit(table, "y", "p", "age", bins={"age": [30, 50]}).schema.values == (
        ("under 30", "30 to under 50", "50 and over"),
    )
    assert len(audit(table, "y", "p", "age", categorical=["age"]).schema.values[0]) == 40


def test_fixing_one_bias_can_worsen_another():
    # Twenty rows are rare for a, and twenty for b. The new model trades the ones for the others.
    y = np.array([0, 1] * 100)
    a, b = y.copy(), y.copy()
    a[:20], b[20:40] = 1 - y[:20], 1 - y[20:40]
    result = audit(
        pd.DataFrame({"y": y, "old": a, "new": b, "a": a, "b": b}), "y", ["old", "new"], ["a", "b"]
    )
    changes = result.to_dict()["changes"]["new"]
    assert changes["a"]["conflicting"] == 100 and changes["b"]["conflicting"] == -100
    assert result.comparisons["new"]["decision"] == "trade-off"
    assert "'b' conflicts with the class fell from 100.0% right to 0.0%" in str(result)
    assert "'a' conflicts with the class rose from 0.0% right to 100.0%" in str(result)


def test_labels_stay_text_in_every_format(tmp_path):
    labels = ["<b>", "a|b", "50%_x", "=1+1"]
    result = audit(pd.DataFrame({"y": labels, "p": labels[::-1], "a": ["<i>"] * 4}), "y", "p", "a")
    assert (
        "&lt;b&gt;" in result.to_html()
        and "<b>" not in result.to_html()
        and "<i>" not in result.to_html()
    )
    result.groups("p").save(tmp_path / "t")
    assert all(s in (tmp_path / "t.md").read_text() for s in ("&lt;b&gt;", r"a\|b", r"50%\_x"))
    assert all(s in (tmp_path / "t.tex").read_text() for s in (r"\textless{}b", r"50\%\_x"))
    assert "'=1+1" in (tmp_path / "t.csv").read_text()
    assert set(reader.read_table(tmp_path / "t.csv", ["y"]).frame["y"]) == set(labels)


@given(st.text("=+-@1.ab "))
def test_spreadsheet_quoting_can_be_undone(label):
    assert table.from_spreadsheet(table.spreadsheet(label)) == label
    assert not table.spreadsheet(label).startswith(("=", "@"))


def test_a_report_is_not_overwritten_unasked(frame, tmp_path):
    (tmp_path / "t.csv").write_text(csv(frame), encoding="utf-8")
    (tmp_path / "r.html").write_text("mine")
    assert (
        main(["audit", str(tmp_path / "t.csv"), *OPTIONS, "--html", str(tmp_path / "r.html")]) == 2
    )
    assert (tmp_path / "r.html").read_text() == "mine"


def test_a_models_name_does_not_move_its_warning_to_the_metrics(frame):
    result = audit(frame.assign(low_SBA=1), "y", "low_SBA", ["a", "b"])
    assert "Warning: 'low_SBA' only ever predicts '1'." in result.warnings()
    assert "mostly noise" in result.to_html() and "mostly noise" not in "".join(result.warnings())
