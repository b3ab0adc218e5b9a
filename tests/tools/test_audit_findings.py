"""The sentences that people act on, where the truth is known."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import simulations
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from simulations import ALIKE, ONE_WEAK, World

from gmbm_utils import audit
from gmbm_utils.cli import main
from gmbm_utils.engine.core.notes import Level
from gmbm_utils.errors import InputError
from gmbm_utils.tools.audit import significance, uncertainty


def rows(*groups, **columns):
    """From (label, site, rows, right ones) for each group."""
    table = [
        (label, site, label if i < right else 1 - label)
        for label, site, n, right in groups
        for i in range(n)
    ]
    return pd.DataFrame(table, columns=["y", "site", "p"]).assign(**columns)


def audited(table, prediction="p", bias="site", **options):
    return audit(table, "y", prediction, bias, **options)


def kinds(result):
    return [line.kind for line in result.findings()]


@pytest.mark.parametrize("name", ALIKE)
def test_where_nothing_differs_few_audits_say_that_something_does(name):
    trials = 120 if len(ALIKE[name].sizes) < 100 else 40  # many groups are slow to audit
    assert simulations.false_alarms(ALIKE[name], trials) <= 0.05


def test_classes_that_differ_are_not_blamed_on_the_sites():
    world, rng = World((30,) * 28, 0.9, first_class=0.7), np.random.default_rng(0)
    reports = [next(world.models(rng)).summary for _ in range(40)]
    assert sum(bool(report["differences"]) for report in reports) <= 2
    assert all(report["weak_classes"][0]["label"] == "0" for report in reports)


@pytest.mark.parametrize("name", ONE_WEAK)
def test_one_weak_group_among_twenty_is_named(name):
    # With ten classes, only one other group shows that the class itself is not just hard.
    assert simulations.named(ONE_WEAK[name], 200) >= (0.8 if name == "10 classes" else 0.9)


@pytest.mark.parametrize("name", ["28 groups of 30", "200 groups of 20", "28 groups of 6 subjects"])
def test_the_intervals_of_the_lowest_group_and_of_means_cover(name):
    assert simulations.coverage(ALIKE[name], 100).min() >= 0.93


@pytest.mark.parametrize("n", [2, 3, 5, 10, 20, 44, 100, 1000])
def test_a_shares_interval_covers_93_percent_at_every_truth(n):
    hits, truths = np.arange(n + 1), np.linspace(0.001, 0.999, 999)
    low, high = (end[:, None] / 100 for end in uncertainty.bounds(hits / n, np.full(n + 1, n)))
    chances = stats.binom.pmf(hits[:, None], n, truths)
    assert (chances * ((low <= truths) & (truths <= high))).sum(0).min() >= 0.93


@pytest.mark.parametrize("area", [0.6, 0.9, 0.98])
@pytest.mark.parametrize("positives", [1, 2, 5, 10, 30])
def test_aurocs_interval_covers_or_is_withheld(positives, area):
    covered, given = simulations.auroc_coverage(positives, area, 2000, negatives=100)
    assert covered >= 0.93 and given == (positives > 1)


@pytest.mark.parametrize("subjects", [3, 10, 30])
@pytest.mark.parametrize("repeats", [1, 5])
def test_intervals_cover_with_few_subjects(subjects, repeats):
    assert min(simulations.paired_coverage(subjects, repeats, 2000)) >= 0.93


@given(st.lists(st.integers(1, 30), min_size=4, max_size=4))
def test_the_tests_are_fishers_and_mcnemars(counts):
    a, b, c, d = counts
    ours = significance.stratified_fisher_z(
        a, *(np.array([x]) for x in (a + b, a + c, sum(counts)))
    )
    theirs = stats.fisher_exact([[a, b], [c, d]], alternative="greater").pvalue
    assert stats.norm.sf(ours) == approx(theirs, rel=1e-6)
    ours = significance.mcnemar_z(np.repeat([-1, 1, 0], [a, b, c]))
    assert stats.norm.sf(ours) == approx(stats.binomtest(a, a + b, alternative="greater").pvalue)


def test_subjects_losses_are_tested_by_their_signs():
    # Of the eight ways to sign 3, 2 and 1, two lose as much as -3 - 2 + 1.
    assert stats.norm.sf(significance.mcnemar_z(np.array([-3, -2, 1]))) == approx(2 / 8)


@pytest.mark.parametrize("conflicts", [9, 3, 1])
def test_a_model_that_follows_its_shortcut_is_called_wrong(conflicts):
    result = audited(
        rows((0, "a", 150, 150), (1, "b", 150, 150), (0, "b", conflicts, 0), (1, "a", conflicts, 0))
    )
    assert str(result).startswith(
        f"'p' is wrong on all {2 * conflicts} rows where 'site' conflicts"
    )
    report = result.to_dict()
    assert [(x["n"], x["accuracy"]) for x in report["differences"][:2]] == [(conflicts, 0)] * 2
    assert report["worst"]["accuracy"] == report["worst"]["lowest"][0] == 0
    assert str(result).splitlines()[-1].startswith("Next: look at the errors")


def test_many_tiny_conflicting_groups_are_tested_together():
    y = np.arange(10).repeat(22)
    colour = np.where(np.arange(220) % 22 < 2, (y + 1 + np.arange(220) % 2) % 10, y)
    said = np.where((colour != y) | (np.arange(220) % 11 == 5), (y + 1) % 10, y)
    report = audited(pd.DataFrame({"y": y, "site": colour, "p": said})).to_dict()
    assert report["conflicts"] == [
        {"attributes": ["site"], "n": 20, "accuracy": 0, "rest": 90, "is_new": True}
    ]
    assert len(report["differences"]) == 20


def test_a_whole_site_is_found_though_none_of_its_groups_is():
    y, site = np.arange(1200) % 10, np.arange(1200) // 300
    is_wrong = np.arange(1200) // 10 % 30 < np.where(site == 2, 7, 3)
    table = pd.DataFrame({"y": y, "site": site, "p": (y + is_wrong) % 10})
    (found,) = audited(table).to_dict()["differences"]
    assert (found["label"], found["values"], found["n"]) == (None, {"site": "2"}, 300)


def test_a_site_is_not_blamed_for_having_more_of_the_hard_class():
    table = rows((0, "a", 900, 855), (1, "a", 100, 60), (0, "b", 100, 95), (1, "b", 900, 540))
    assert audited(table).to_dict()["differences"] == []


def test_four_patients_who_are_all_wrong_lead_with_a_wide_interval():
    table = rows(
        (0, "a", 60, 54),
        (1, "a", 60, 54),
        (0, "b", 60, 53),
        (1, "b", 60, 38),
        (0, "c", 30, 27),
        (1, "c", 20, 0),
    )
    spread = np.concatenate(
        [np.arange(n) % (n // 5) + 100 * i for i, n in enumerate([60] * 4 + [30, 20])]
    )
    verdict = audited(table.assign(who=spread), subject="who").findings()[0]
    assert verdict.facts["group"]["values"] == {"site": "c"} and verdict.facts["group"]["high"] > 60


@pytest.mark.parametrize(
    ("groups", "verdict"),
    [
        ([(0, "a", 50, 0), (1, "b", 50, 0)], "none_right"),
        ([(0, "a", 50, 5), (1, "a", 50, 5), (0, "b", 50, 5), (1, "b", 50, 5)], "no_skill"),
        ([(0, "a", 90, 90), (1, "a", 10, 0), (0, "b", 90, 90), (1, "b", 10, 0)], "no_skill"),
        ([(0, "a", 1, 1), (1, "a", 1, 1), (0, "b", 1, 1), (1, "b", 1, 1)], "skill_unknown"),
        ([(0, "a", 20, 19), (1, "a", 20, 19), (0, "b", 20, 19), (1, "b", 20, 18)], "undecided"),
        ([(0, "a", 900, 900), (1, "b", 900, 900)], "untested"),
        ([(0, "a", 900, 800), (1, "a", 900, 800)], "nothing_to_compare"),
        ([(y, site, 2000, 1800) for y in (0, 1) for site in "ab"], "even"),
    ],
)
def test_only_enough_rows_give_comfort(groups, verdict):
    result = audited(rows(*groups))
    assert kinds(result)[0] == verdict and result.findings()[0].level is Level.FINDING
    assert "'p'" in result.findings()[0] and ("even" in kinds(result)) == (verdict == "even")


def test_a_site_that_loses_is_named_in_a_comparison_and_its_chart():
    i = np.arange(4000)
    y, site = i % 2, i // 100
    old = np.where(i % 100 < 12 + site // 2, 1 - y, y)  # the first sites are the best
    new = np.where((site == 1) & (i % 100 < 40), 1 - y, np.where(site > 20, y, old))
    result = audited(
        pd.DataFrame({"y": y, "site": site, "old": old, "new": new}),
        ["old", "new"],
        categorical="site",
    )
    found = result.to_dict()["comparisons"]["new"]
    assert found["direction"] == 1 and found["decision"] == "trade-off"
    assert result.findings()[1].startswith("With 'new', site = 1 fell")
    assert [found["surely_worse"][0][key] for key in ("label", "n", "change")] == [None, 100, -28]
    assert 'Intervals of y = 0, site = 1"' in result.to_html()


def test_the_chart_keeps_every_group_without_a_right_answer():
    groups = [(y, f"s{i}", 40, 30) for y in (0, 1) for i in range(20)]
    page = audited(rows(*groups, *((1, f"tiny{i}", 1, 0) for i in range(25)))).to_html()
    assert len(re.findall(r"Intervals of y = 1, site = tiny", page)) == 25


@pytest.fixture
def risks():
    """True probabilities, but for site c, whose are too high."""
    rng = np.random.default_rng(0)
    odds, site = rng.normal(-1, 1.5, 3000), rng.choice(list("abc"), 3000)
    y = rng.random(3000) < 1 / (1 + np.exp(-odds))
    return pd.DataFrame({"y": y * 1, "site": site, "risk": 1 / (1 + np.exp(-odds - (site == "c")))})


def test_calibration_is_shown_by_group(risks, tmp_path, browser_page):
    result = audited(risks, None, score="risk")
    found = result.to_dict()["calibration"]["attributes"]["site"]
    assert [found[site]["is_off"] for site in "abc"] == [False, False, True]
    at_c = risks[risks["site"] == "c"]
    assert (found["c"]["mean_score"], found["c"]["share"]) == approx(
        tuple(100 * at_c[["risk", "y"]].mean())
    )
    assert [x.facts["where"] for x in result.warnings()] == ["where site = 'c'"]
    (tmp_path / "r.html").write_text(result.to_html(), encoding="utf-8")
    browser_page.set_viewport_size({"width": 390, "height": 800})
    browser_page.goto((tmp_path / "r.html").as_uri())
    assert browser_page.locator(".calibration polyline").count() == 3 and not browser_page.faults
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 390
    assert browser_page.locator(".plot .marks").last.bounding_box()["width"] > 180


def test_scores_that_are_off_everywhere_blame_no_site(risks):
    odds = np.log(risks["risk"] / (1 - risks["risk"])) + (risks["site"] != "c")
    result = audited(risks.assign(risk=1 / (1 + np.exp(-odds))), None, score="risk")
    assert [x.facts["where"] for x in result.warnings()] == ["on all rows"]


def test_a_score_that_runs_the_wrong_way_is_warned_of(risks):
    def warned(table):
        return "score_backwards" in [x.kind for x in audited(table, None, score="risk").warnings()]

    assert warned(risks.assign(risk=1 - risks["risk"])) and not warned(risks)


@pytest.mark.parametrize("rate", ["sensitivity", "specificity"])
def test_a_rate_takes_the_thresholds_place(rate, risks, tmp_path, capsys):
    risks.assign(risk=100 * risks["risk"]).to_csv(tmp_path / "t.csv", index=False)
    command = f"--label y --score risk --bias site --json --{rate} 0.9".split()
    assert main(["audit", str(tmp_path / "t.csv"), *command]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report[rate] == approx(90, abs=0.5) and "chosen without it" in " ".join(report["notes"])
    assert "other classes" not in str(report["findings"])
    for bad in (
        {rate: 90},
        {rate: 0.9, "threshold": 0.5},
        {"sensitivity": 0.9, "specificity": 0.9},
    ):
        with pytest.raises(InputError, match=rate):
            audited(risks, None, score="risk", **bad)
