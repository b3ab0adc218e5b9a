"""A verdict never contradicts a figure beside it, and names who is worse off."""

import re

import numpy as np
import pandas as pd

from gmbm_utils import audit, fit


def groups(*rows):
    """Each is (class, site, rows, how many the old model gets right, how many the new one)."""
    return pd.DataFrame(
        {"y": y, "site": site, "old": y if i < old else 1 - y, "new": y if i < new else 1 - y}
        for y, site, n, old, new in rows
        for i in range(n)
    )


def tone(report):
    return re.search(r'class="answer (\w+)"', report.to_html())[1]


LARGE = [(y, site, 600, 460, 560) for y in (0, 1) for site in "ab"]


def test_a_small_group_that_fell_is_named_and_the_box_is_not_green():
    report = audit(groups(*LARGE, (1, "c", 3, 3, 0)), "y", ["old", "new"], "site")
    said = "y = 1, site = c fell from 100.0 to 0.0, but is too small to judge (n = 3)"
    assert said in report.findings()[0].headline and tone(report) != "good"


def test_without_that_group_the_box_is_green():
    report = audit(groups(*LARGE), "y", ["old", "new"], "site")
    assert "too small" not in report.findings()[0] and tone(report) == "good"


def test_a_low_small_group_is_named_beside_groups_that_are_alike():
    table = groups(*LARGE, (0, "c", 2, 2, 2), (1, "c", 2, 2, 1))
    report = audit(table, "y", "new", "site")
    assert "site = c has 50.0%, but is too small to judge" in report.findings()[0].headline
    assert tone(report) != "good"


def test_where_every_group_falls_alike_none_is_singled_out():
    table = groups(*((y, site, 600, 540, 450) for y in (0, 1) for site in "ab"))
    headline = audit(table, "y", ["old", "new"], "site").findings()[0].headline
    assert "fell from 90.0 to 75.0" in headline and "y =" not in headline


def test_a_fall_names_who_is_worse_off():
    same = [(y, site, 300, 252, 252) for y, site in ((0, "a"), (0, "b"), (1, "a"))]
    report = audit(groups(*same, (1, "b", 300, 252, 150)), "y", ["old", "new"], "site")
    assert "y = 1, site = b fell from 84.0 to 50.0" in report.findings()[0].headline


def test_conflicting_accuracy_is_unknown_on_a_balanced_test_set():
    table = groups(*((y, b, 50, 0, 50 if y == b else 20) for y in (0, 1) for b in (0, 1)))
    report = audit(table, "y", "new", "site")
    assert report.to_dict()["conflicting"] is None
    assert "conflicts_unknown" in [note.kind for note in report.notes()]
    train = table[(table["y"] == table["site"]) | (table.index % 10 == 0)]
    assert audit(table, "y", "new", "site", train=train).to_dict()["conflicting"] == 40


def test_fit_says_what_weighing_unequal_classes_alike_costs(tmp_path):
    rng = np.random.default_rng(0)
    y = 1 * (rng.random(2000) < 0.1)
    vectors = rng.normal(size=(2000, 32)) + 0.55 * y[:, None] * (np.arange(32) < 8)
    table = pd.DataFrame({"image": range(2000), "label": y})
    fitted = fit(table, out=tmp_path / "m", embeddings=vectors)
    written = pd.read_csv(fitted.folder / "predictions.csv")
    old, new = ((written[x] == written["label"]).mean() for x in ("prediction_erm", "prediction"))
    assert f"costs {100 * (old - new):.1f} points of accuracy" in str(fitted)
    assert "costs nothing" not in str(fitted) and "'unlabelled'" not in str(fitted)


def test_a_model_that_is_not_shown_to_beat_guessing_has_helped_no_one(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1200)
    site = np.where(rng.random(1200) < 0.9, y, 1 - y)
    vectors = rng.normal(size=(1200, 8))
    vectors[:, 0] += 6 * site  # the shortcut shows, and the class does not
    table = pd.DataFrame({"image": range(1200), "label": y, "site": site})
    table["split"] = ["train"] * 800 + ["test"] * 400
    table.loc[800:, "label"] = np.where(rng.random(400) < 0.8, 1 - site[800:], site[800:])
    fitted = fit(table, bias="site", out=tmp_path / "m", embeddings=vectors)
    assert fitted.audit.comparisons["auto"]["overall"]["accuracy"]["low"] > 0
    assert fitted.outcome != "helped"


def test_fit_writes_its_model_though_no_test_row_has_the_attribute(skewed, tmp_path):
    table, vectors = skewed()
    table["a"] = table["a"].astype(str).mask(table["split"] == "test", "")
    fitted = fit(table, "image", "y", "a", tmp_path / "m", embeddings=vectors, keep_blank=True)
    assert (fitted.folder / "model.safetensors").exists()
    assert "'a' is known on none of the scored rows" in str(fitted)
    assert "unknown&nbsp;→" not in (fitted.folder / "report.html").read_text()
