"""The audit's scores, comparisons, intervals and page."""

import json

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, true_negative_rate
from pytest import approx
from sklearn.metrics import (
    confusion_matrix,
    precision_score,
    recall_score,
    roc_auc_score,
    roc_curve,
)

from gmbm_utils import audit
from gmbm_utils.cli import main
from gmbm_utils.errors import InputError
from gmbm_utils.tools.audit import rates, uncertainty
from gmbm_utils.tools.audit.rates import COUNTS
from gmbm_utils.tools.audit.uncertainty import Groups


@pytest.fixture
def clinic():
    """Two models' scores. The old one misses sick women at site C, and the new one men at A."""
    rng, n = np.random.default_rng(0), 2400
    table = pd.DataFrame(
        {
            "id": [f"r{i}" for i in range(n)],
            "y": rng.choice(["sick", "well"], n),
            "sex": rng.choice(list("FM"), n),
            "site": rng.choice(list("ABC"), n),
            "age": rng.choice(["young", "old"], n),
            "scanner": rng.choice(["one", "two"], n),
        }
    )
    for name, missed in (
        ("old", "sex == 'F' and site == 'C'"),
        ("new", "sex == 'M' and site == 'A'"),
    ):
        signal = np.where(
            table["y"] == "sick", 2 - (3 if name == "old" else 1.7) * table.eval(missed), -2
        )
        table[name] = (1 / (1 + np.exp(-signal - rng.normal(size=n)))).round(2)
    return table


def scored(table, score="old", bias=("sex", "site"), **options):
    return audit(table, "y", bias=bias, score=score, positive="sick", **options)


def test_rates_agree_with_scikit_learn_and_fairlearn(clinic):
    report = scored(clinic, threshold=0.4).to_dict()
    truth, called = clinic["y"] == "sick", clinic["old"] >= 0.4
    assert report["auroc"] == approx(100 * roc_auc_score(truth, clinic["old"]))
    metrics = {
        "sensitivity": recall_score,
        "specificity": true_negative_rate,
        "ppv": precision_score,
        "npv": lambda truth, called: precision_score(~truth, ~called),
    }
    theirs = MetricFrame(
        metrics=metrics, y_true=truth, y_pred=called, sensitive_features=clinic["site"]
    )
    for site, rows in clinic.groupby("site"):
        ours = report["attributes"]["site"]["values"][site]
        assert ours["n"] == len(rows)
        counts = confusion_matrix(truth[rows.index], called[rows.index]).ravel()[::-1]
        assert [ours[name] for name in COUNTS] == list(counts)
        assert ours["auroc"] == approx(100 * roc_auc_score(truth[rows.index], rows["old"]))
        assert [ours[name] for name in metrics] == approx(
            100 * theirs.by_group.loc[site].to_numpy()
        )


def test_the_roc_curve_runs_through_scikit_learns_points(clinic):
    truth, scores = (clinic["y"] == "sick").to_numpy(), clinic["old"].to_numpy()
    theirs = 100 * np.column_stack(roc_curve(truth, scores, drop_intermediate=False)[:2])
    ours = np.array(rates.roc_curve(truth, scores))
    assert np.abs(ours[:, None] - theirs).max(2).min(1).max() < 1e-9
    assert len(ours) > 50 and ours[[0, -1]].tolist() == [[100, 100], [0, 0]]


def test_the_answer_comes_first_and_a_tiny_group_does_not_pose_as_it(clinic):
    stray = clinic[:2].assign(y="sick", site="D", old=0.0)
    result = scored(pd.concat([clinic, stray]))
    report = result.to_dict()
    assert (report["worst"]["label"], report["worst"]["values"]) == (
        "sick",
        {"sex": "F", "site": "C"},
    )
    assert report["worst_group"] == 0 < report["worst"]["low"]
    assert report["matters_most"]["attribute"] == "site"
    assert str(result).startswith("'old' does worse on y = sick, sex = F, site = C")
    assert "'site' has values with hardly any rows: 'D' (2)" in str(result)
    tiny = report["attributes"]["site"]["values"]["D"]
    assert tiny["too_small"] and tiny["auroc"] is tiny["specificity"] is tiny["ppv"] is None


def test_two_models_are_compared_on_the_same_rows(clinic):
    result = scored(clinic, ["old", "new"])
    found = result.to_dict()["comparisons"]["new"]
    old, new = (
        ((clinic[name] >= 0.5) == (clinic["y"] == "sick")).mean() for name in ("old", "new")
    )
    assert found["accuracy"]["change"] == approx(100 * (new - old)) and found["accuracy"]["low"] > 0
    assert found["worse"][0]["values"] == {"sex": "M", "site": "A"}
    decision, fall, gain = result.findings()[:3]
    assert "trade-off" in decision and "y = sick, sex = M, site = A fell" in fall
    assert "y = sick, sex = F, site = C rose" in gain


@pytest.mark.parametrize("repeats", [1, 5])
def test_intervals_cover_about_95_percent(repeats):
    """2,000 trials at once, as groups. A subject's rows share most of their noise."""
    rng, trials, people = np.random.default_rng(0), 2000, 80
    subjects = np.arange(trials * people).repeat(repeats)
    groups = Groups(subjects // people, trials, subjects if repeats > 1 else None)

    def noise():
        return 0.8 * rng.normal(size=trials * people)[subjects] + 0.6 * rng.normal(
            size=len(subjects)
        )

    def covers(frame, truth):
        return ((frame["low"] <= truth) & (truth <= frame["high"])).mean()

    shared, positive = noise(), subjects % 2 == 0
    before, after = shared > -0.5244, 0.6 * shared + 0.8 * noise() > -0.8416  # 70% and 80%
    ranks = [(positive * gap + noise()).argsort().argsort() for gap in (1, 1.5)]
    coverages = [
        covers(uncertainty.share(before, groups), 70),
        covers(uncertainty.paired_change(before, after, groups), 10),
        covers(uncertainty.auroc(positive, ranks[0], groups), 76.02),
        covers(uncertainty.auroc_change(positive, *ranks, groups), 85.56 - 76.02),
    ]
    assert all(0.93 < share < 0.975 for share in coverages), coverages
    if repeats > 1:
        assert covers(uncertainty.share(before, Groups(groups.ids, trials)), 70) < 0.85


def test_copies_of_a_subject_narrow_no_interval(clinic):
    once = scored(clinic, ["old", "new"]).to_dict()
    copied = scored(pd.concat([clinic] * 4), ["old", "new"], subject="id").to_dict()
    for pick in (
        lambda r: r["worst"]["low"],
        lambda r: r["auroc_low"],
        lambda r: r["attributes"]["sex"]["unbiased_low"],
        lambda r: r["comparisons"]["new"]["accuracy"]["low"],
    ):
        assert pick(copied) == approx(pick(once), abs=0.3)


def test_the_train_weighted_average():
    test = pd.DataFrame({"y": [0, 0, 0, 0, 1, 1], "a": [0, 0, 1, 1, 1, 1], "p": [0, 0, 0, 1, 1, 1]})
    train = pd.DataFrame({"y": [0] * 7 + [1] * 3, "a": [0] * 5 + [1] * 5})
    assert audit(test, "y", "p", "a", train=train).to_dict()["train_weighted"] == approx(90)


def test_two_tables_are_joined_by_id(clinic, tmp_path, capsys):
    clinic.drop(columns="old").to_csv(tmp_path / "truth.csv", index=False)
    guesses = clinic[["id", "old"]][:0:-1]
    guesses.to_csv(tmp_path / "guesses.csv", index=False)
    command = ["audit", str(tmp_path / "truth.csv"), "--predictions", str(tmp_path / "guesses.csv")]
    command += "--on id --label y --score old --positive sick --bias sex --json".split()
    assert main(command) == 2 and "--drop-blank" in capsys.readouterr().err
    assert main(command := [*command, "--drop-blank"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["auroc"] == approx(scored(clinic[1:]).to_dict()["auroc"])
    assert any("went unscored: r0." in note for note in report["notes"])
    pd.concat([guesses, guesses[:1]]).to_csv(tmp_path / "guesses.csv", index=False)
    assert main(command) == 2 and "repeats 1 ids in 'id': r2399" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"positive": None}, "`positive=` with one of: sick, well"),
        ({}, {"positive": "ill"}, "cannot be 'ill'"),
        ({"old": 7.5}, {}, "Pass `threshold=`"),
        ({"old": "high"}, {}, "row 1 is 'high'"),
    ],
)
def test_bad_scores_are_named(change, options, message, clinic):
    with pytest.raises(InputError, match=message):
        audit(
            clinic.assign(**change), "y", bias="sex", score="old", **{"positive": "sick"} | options
        )


def test_the_page_is_short_offline_and_sortable(clinic, pictures, tmp_path, browser_page):
    pictures(5)
    clinic["file"] = [tmp_path / f"p{i % 5:03}.png" for i in range(len(clinic))]
    bias = ["sex", "site", "age", "scanner"]
    result = scored(clinic, ["old", "new"], bias, image="file", train=clinic)
    (tmp_path / "r.html").write_text(result.to_html(), encoding="utf-8")
    page = browser_page
    page.goto((tmp_path / "r.html").as_uri())
    for first_screen in (".answer", ".plot .dot"):
        box = page.locator(first_screen).first.bounding_box()
        assert box["y"] + box["height"] < 720
    assert "trade-off" in page.inner_text(".answer") and "Next:" in page.inner_text(".answer")
    assert "`" not in page.text_content(".gmbm").partition("for (const")[0]
    assert page.locator(".roc polyline").count() == 9 and "SBA" not in page.inner_text(".gmbm")
    assert page.evaluate("document.documentElement.scrollHeight") <= 3 * 720
    assert page.evaluate("[...document.images].filter(x => x.naturalWidth).length") == 16
    page.get_by_text("Every group", exact=True).click()
    table = page.locator("details[open] table", has_text="new: accuracy by sex and site")
    table.get_by_role("button", name="n", exact=True).click()
    sizes = list(map(int, table.locator("td:nth-child(6)").all_inner_texts()))
    assert len(sizes) == 48 and sizes == sorted(sizes) and not page.faults
