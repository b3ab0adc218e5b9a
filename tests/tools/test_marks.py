"""A person's marks, on the pages and in the commands."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from gmbm_utils import InputError, discover, fit
from gmbm_utils.cli import main
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.request import Reading, Roles
from gmbm_utils.tools.discover.attributes import marks_of as marks_for
from gmbm_utils.tools.review import Column, Marked, block

pytestmark = pytest.mark.usefixtures("dinov2")


def agreement(sides, truth):
    return max(np.mean((sides == "B") == truth), np.mean((sides == "A") == truth))


def marks_of(rows, attribute="mark"):
    values = np.where(rows["mark"], "yes", "no")
    return pd.DataFrame({"image": rows["file"], "attribute": attribute, "value": values})


def test_marks_define_an_attribute_for_discover_and_fit(pictures, tmp_path):
    table = pictures(240, agreement=0.8)
    rows = pd.read_csv(table)
    rows.drop(columns="mark").to_csv(table, index=False)
    marks_of(rows[:60], "red corner").to_csv(tmp_path / "marks.csv", index=False)
    options = {"marks": tmp_path / "marks.csv", "backbone": "small"}
    found = discover(table, "file", "y", tmp_path / "found", **options)
    assert np.mean((found.attributes["red corner"] == "yes") == rows["mark"]) > 0.95
    assert "Kept your 60 marks of 'red corner'" in found.verdict
    fitted = fit(table, "file", "y", out=tmp_path / "m", method="dfr", epochs=1, **options)
    assert json.loads((fitted.folder / "config.json").read_text())["biases"] == ["red corner"]
    assert re.search(r"'red corner' is known on 4\d training rows", str(fitted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="value"), "has no column 'value'"),
        (lambda x: x.assign(value="yes"), "the one value 'yes'"),
        (lambda x: x.assign(image="q" + x["image"]), "no picture that is marked"),
        (lambda x: pd.concat([x, x[:1].assign(value="other")]), "a second value"),
        (lambda x: x.assign(attribute="y"), "which is the class"),
        (lambda x: x.assign(value=x["value"].where(x.index != 3)), "'value' in row"),
    ],
)
def test_bad_marks_are_refused(change, message, pictures):
    table = pictures(40)
    marks = change(marks_of(pd.read_csv(table), "corner"))
    with pytest.raises(InputError, match=message):
        fit(table, "file", "y", marks=marks, backbone="small", check_only=True)


def test_a_click_corrects_the_picture_that_was_clicked(
    pictures, tmp_path, browser_page, monkeypatch
):
    rows = pd.read_csv(pictures(200, agreement=0.8))
    for file, label in zip(rows["file"], rows["y"], strict=True):
        (tmp_path / f"all/{label}").mkdir(parents=True, exist_ok=True)
        (tmp_path / file).rename(tmp_path / f"all/{label}/=a,{file}")
    command = ["discover", str(tmp_path / "all"), "--backbone", "small"]
    command += ["--out", str(tmp_path / "found")]
    assert main(command) == 0
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    browser_page.get_by_text("Correct its pictures").first.click()
    picture = browser_page.locator(".review figure").first
    name = picture.locator("figcaption").inner_text()
    picture.locator("select").select_option(index=1)
    assert picture.locator("option").nth(1).inner_text().startswith("B: ")
    browser_page.reload()
    assert browser_page.get_by_text("New marks: 1.").is_visible()
    browser_page.get_by_text("Correct its pictures").first.click()
    with browser_page.expect_download() as download:
        browser_page.get_by_text("Save marks.csv").click()
    download.value.save_as(tmp_path / "marks.csv")
    assert pd.read_csv(tmp_path / "marks.csv").values[:, :3].tolist() == [[name, "shortcut_1", "B"]]
    browser_page.locator(".checked").first.check()
    assert browser_page.get_by_text("New marks: 60.").is_visible()
    browser_page.locator(".checked").first.uncheck()
    assert browser_page.locator("pre").is_hidden() and browser_page.locator(".copy").is_disabled()
    browser_page.locator(".tick").first.check()
    browser_page.goto("about:blank")
    browser_page.go_back()
    browser_page.wait_for_function("document.querySelector('pre').textContent.includes('--bias')")
    assert browser_page.inner_text("pre").endswith(" --bias shortcut_1 --marks marks.csv")
    assert not browser_page.faults

    before = pd.read_csv(tmp_path / "found/attributes.csv")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(browser_page.locator("code", has_text="--marks").inner_text())[1:]) == 0
    after = pd.read_csv(tmp_path / "found/attributes.csv")
    changed = after["image"][after["shortcut_1"] != before["shortcut_1"]]
    assert len(changed) == 1 and changed.iloc[0].endswith(name)


@pytest.mark.parametrize("from_a_page", [True, False])
def test_marks_of_another_split_are_refused_and_the_rest_are_shown(pictures, from_a_page):
    table = pictures(240, agreement=0.8)
    rows = pd.read_csv(table)[["file", "y"]].assign(
        file=lambda x: str(table.parent) + "/" + x["file"]
    )
    found = discover(rows, "file", "y", backbone="small")
    first = found.shortcuts[0]
    marks = pd.DataFrame({"image": list(map(str, found.paths)), "attribute": "shortcut_1"})
    marks = marks.assign(value=np.where(first.candidate.sides, "B", "A"))
    marks = marks.assign(position=first.candidate.position)[:60]
    corrected = marks.assign(value=marks["value"].mask(marks.index < 12, "B"))
    again = discover(rows, "file", "y", backbone="small", marks=corrected)
    sides = pd.crosstab(rows["y"], again.attributes["shortcut_1"]).to_numpy()
    assert (again.shortcuts[0].counts == sides).all() and (sides != first.counts).any()

    data = training_rows.usable_rows(rows, Roles.of(rows, "file", "y", None, None, None), Reading())
    order = pd.Index(found.paths).get_indexer(data.paths)
    moved = first.candidate.position[order]
    positions = {"shortcut_1": np.random.default_rng(0).permutation(moved), "shortcut_2": moved}
    given = Marks.read(marks if from_a_page else marks.drop(columns="position"))
    with pytest.raises(InputError, match="another split now"):
        marks_for("shortcut_1", given, data, positions)


def as_sample(codes):
    return Marked(codes, 1.0 * (codes != UNKNOWN), np.zeros(len(codes), bool))


def as_corrections(codes):
    return Marked(codes, np.zeros(len(codes)), codes != UNKNOWN)


def tagged(n, marked, seed=0, kind=as_sample):
    """Tags that are wrong on a cluster of a fifth of the images, and on a few others."""
    rng = np.random.default_rng(seed)
    truth, is_odd = rng.integers(2, size=n), rng.random(n) < 0.2
    vectors = rng.normal(size=(n, 24)).astype("f")
    vectors[:, :2] += np.column_stack([2 * truth, 6 * is_odd * (2 * truth - 1)])
    lead = np.where(is_odd, -2, 3) * (2 * truth - 1) + rng.normal(0, 2, n)
    marks = np.where(marked(truth, lead), truth, UNKNOWN)
    logits = np.outer(lead, [-0.5, 0.5]).astype("f")
    return Column.of("x", "ab", vectors, kind(marks), np.ones(n, bool), logits), truth, is_odd


def test_a_sample_spreads_to_similar_images_and_one_does_not_end_all_doubt():
    many, truth, is_odd = tagged(600, lambda truth, _: np.arange(600) < 60)
    assert (many.first == truth)[is_odd].mean() < 0.3 < 0.8 < (many.codes == truth)[is_odd].mean()
    first_error = np.flatnonzero(many.first != truth)[0]
    one, *_ = tagged(600, lambda *_: np.arange(600) == first_error)
    none, *_ = tagged(600, lambda *_: False)
    close = [(np.abs(np.diff(x.logits)) < 1.4).sum() for x in (one, none)]
    assert 0.5 < close[0] / close[1] < 2 and one.error_rate() is None


def test_marks_do_not_wipe_out_a_rare_value():
    rng, kept = np.random.default_rng(0), []
    for _ in range(5):
        truth = rng.random(1000) < 0.05
        lead = 1.8 * truth + rng.normal(size=1000) - 1  # most that it picks are wrong
        vectors = np.column_stack([lead, rng.normal(size=(1000, 23))]).astype("f")
        marks = np.full(1000, UNKNOWN)
        for shown in (np.flatnonzero(lead > 0)[:30], np.flatnonzero(lead <= 0)[:30]):
            marks[shown] = truth[shown]
        logits = np.outer(lead, [-1, 1]).astype("f")
        column = Column.of("x", "ab", vectors, as_sample(marks), np.ones(1000, bool), logits)
        kept.append(column.codes[truth & ~column.is_marked].mean())
    assert np.mean(kept) > 1 / 3  # if each mark counts alike, about a quarter is left


def test_the_marks_error_rate_covers_the_true_one():
    covered = 0
    for seed in range(100):
        column, truth, _ = tagged(400, lambda *_: np.arange(400) < 60, seed)
        _, low, high = column.error_rate()
        covered += low <= 100 * (column.codes != truth)[60:].mean() <= high
    assert covered >= 92


def test_bare_corrections_change_their_own_cells_and_give_no_error_rate():
    def is_wrong(truth, lead):
        return ((lead > 0) != truth) & (np.arange(600) < 200)

    column, truth, _ = tagged(600, is_wrong, kind=as_corrections)
    assert column.is_marked.sum() > 40 and column.error_rate() is None
    assert (column.codes == np.where(column.is_marked, truth, column.first)).all()


def test_the_error_rate_counts_each_mark_for_the_images_that_it_stands_for():
    first, marks = np.repeat([0, 1], 20), np.repeat([0, 1, 0], [20, 10, 10])
    weights = np.repeat([45.0, 5.0], 20)  # half of a value that a tenth of the images have
    column = Column("x", "ab", np.eye(2)[first], marks, weights, first, first, np.zeros(40))
    assert column.error_rate()[0] == pytest.approx(5)


def test_menus_show_the_part_of_the_phrases_that_differs(pictures):
    table = pictures(8)
    data = training_rows.usable_rows(table, Roles("file", "y"), Reading())
    phrases, nothing = ["a person who is young", "a person who is old"], np.full(8, UNKNOWN)
    column = Column.of("age", phrases, np.eye(8), as_sample(nothing), np.ones(8, bool))
    assert block(column, np.arange(8), data)["options"] == ["… young", "… old"]


def test_marks_of_a_column_that_is_not_named_are_not_adjusted_for(pictures):
    rows = pd.read_csv(table := pictures(40))
    rows.assign(other="no").to_csv(table, index=False)
    marks = pd.DataFrame({"image": rows["file"][:2], "attribute": ["mark", "other"], "value": "1"})
    given = Marks.read(marks)
    data = training_rows.usable_rows(table, Roles("file", "y", ["mark"]), Reading(), given)
    assert data.schema.attributes == ("mark",) and data.biases[0, 0] == 1
    assert "marks_not_adjusted_for" in [note.kind for note in data.notes]


def test_corrections_of_a_column_that_the_table_lacks_are_refused(pictures):
    marks = marks_of(pd.read_csv(table := pictures(40)), "corner").assign(kind="correction")
    with pytest.raises(InputError, match="corrects 'corner', which .* lacks"):
        fit(table, "file", "y", marks=marks, backbone="small", check_only=True)


def test_a_pages_marks_reach_fit_on_a_table_with_its_own_split(
    pictures, tmp_path, browser_page, monkeypatch, briefly
):
    rows = pd.read_csv(table := pictures(200, agreement=0.8)).drop(columns="mark")
    rows.assign(split=np.where(rows.index < 150, "train", "test")).to_csv(table, index=False)
    monkeypatch.chdir(tmp_path)
    columns = ["--image", "file", "--label", "y", "--backbone", "small"]
    assert main(["discover", str(table), *columns, "--out", "found"]) == 0
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    browser_page.get_by_text("Correct its pictures").first.click()
    browser_page.locator(".tick").first.check()
    browser_page.locator(".review select").first.select_option(index=1)

    def save():
        with browser_page.expect_download() as download:
            browser_page.get_by_text("Save marks.csv").click()
        download.value.save_as(tmp_path / "marks.csv")

    save()
    assert main([*shlex.split(browser_page.inner_text("pre"))[1:], "--method", "dfr"]) == 0
    sides = pd.read_csv("found/attributes.csv")["shortcut_1"][:150]
    runs = (tmp_path / "home/data/runs").glob("own-dfr-*/outputs.npz")
    assert max(np.load(run)["train_biases"].sum() for run in runs) == (sides == "B").sum() + 1

    browser_page.locator(".checked").first.check()
    assert browser_page.locator(".copy").is_disabled()
    save()
    options = ["--marks", "marks.csv", "--method", "dfr", "--out", "from_marks"]
    assert main(["fit", str(table), *columns, *options]) == 0
    notes = json.loads((tmp_path / "from_marks/metrics.json").read_text())["notes"]
    assert any("its groups could not be scored" in note for note in notes)
