"""Each report answers the question that was asked, and a gate can rest on it."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import simulations
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from simulations import Shape

from gmbm_utils import InputError, audit, fit
from gmbm_utils.cli import main
from gmbm_utils.tools.audit.figures import group_name, percent


def world(n, seed=0, sites=4, **models):
    """Each model is its true accuracy, or a function from the rows to that."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"y": np.arange(n) % 2, "site": np.arange(n) // 2 % sites})
    table = table.assign(sex=rng.choice(list("FM"), n), age=rng.choice(["old", "young"], n))
    for name, truth in models.items():
        is_right = rng.random(n) < (truth(table) if callable(truth) else truth)
        table[name] = np.where(is_right, table["y"], 1 - table["y"])
    return table.assign(site=table["site"].map("s{}".format))


def compared(table, **options):
    return audit(table, "y", ["old", "new"], "site", **options)


@pytest.mark.parametrize(
    ("n", "new", "decision", "start"),
    [
        (4000, 0.7, "worse", "'new' does worse than 'old'"),
        (4000, 0.94, "better", "'new' can replace 'old'"),
        (4000, lambda t: np.where(t["site"] == 0, 0.6, 0.97), "trade-off", "Against 'old'"),
        (200, 0.85, "undecided", "These rows cannot tell whether 'new' is better"),
        (8000, 0.85, "alike", "'new' does about as well"),
    ],
)
def test_a_comparison_leads_with_its_decision(n, new, decision, start):
    result = compared(world(n, old=0.85, new=new))
    assert result.comparisons["new"]["decision"] == decision and str(result).startswith(start)
    assert ("site = s0 fell" in result.findings()[0]) == (decision == "trade-off")
    assert ("gain" in result.next_step()) == (decision == "trade-off")
    assert (" rose from " in str(result)) == (decision in ("better", "trade-off"))


def test_every_site_that_fell_is_named_and_no_class_is_blamed():
    result = compared(world(8000, sites=16, old=0.9, new=lambda t: 0.9 - 0.25 * (t["site"] < 6)))
    told = " ".join(
        x for x in result.findings() if x.kind == "moved" or x.facts.get("verb") == "fell"
    )
    assert [f"site = s{i}" in told for i in range(10)] == [True] * 6 + [False] * 4
    assert "y = " not in told


def test_a_class_that_fell_at_every_site_is_told_as_that_class():
    result = compared(world(8000, old=0.9, new=lambda t: 0.9 - 0.2 * t["y"]))
    assert [(x["label"], x["values"]) for x in result.comparisons["new"]["leading"]] == [("1", {})]


@pytest.mark.parametrize("label", [None, 1])
def test_a_pair_of_attributes_is_named_as_that_pair(label):
    rule = "sex == 'F' and age == 'old'" + (" and y == 1" if label else "")
    table = world(3200, p=lambda t: 0.9 - 0.35 * t.eval(rule))
    (group,) = audit(table, "y", "p", ["sex", "age", "site"]).to_dict()["leading"]
    assert (group["label"], group["values"]) == (label and "1", {"sex": "F", "age": "old"})


def test_the_grave_group_leads_and_not_the_large_one():
    table = world(20_000, sites=2, p=lambda t: np.where(t.index < 60, 0.27, 0.9 - 0.08 * t["site"]))
    table.loc[:59, "site"] = "small"
    leading = audit(table, "y", "p", "site").to_dict()["leading"]
    assert [group["values"]["site"] for group in leading] == ["small", "s1"]


def test_weak_classes_do_not_crowd_out_a_site():
    rng = np.random.default_rng(0)
    y, site = np.arange(20_000) % 200, rng.integers(2, size=20_000)
    is_right = rng.random(20_000) < rng.beta(3, 1.2, 200)[y] - 0.04 * site
    table = pd.DataFrame({"y": y, "site": site, "p": np.where(is_right, y, (y + 1) % 200)})
    assert str(audit(table, "y", "p", "site")).startswith("'p' does worse on site = 1:")


def test_a_label_that_is_never_predicted_is_a_finding():
    table = pd.DataFrame({"y": ["a;b", "b", "a;c", "c"] * 50, "site": [0] * 100 + [1] * 100})
    result = audit(table.assign(p=table["y"].str.replace("c", "")), "y", "p", "site", separator=";")
    assert str(result).startswith("'p' is wrong on all 100 rows where y = c: present")


def test_one_stray_row_makes_no_headline():
    table = world(8000, p=1.0)
    result = audit(pd.concat([table, table[:1].assign(site="typo", p=1)]), "y", "p", "site")
    assert result.findings()[0].kind == "even" and "'typo' (1)" in str(result)


def rare(n=8000, seed=0):
    """Two calibrated scores of a rare class. The new one ranks better."""
    rng = np.random.default_rng(seed)
    y = 1 * (rng.random(n) < 0.03)
    table = pd.DataFrame({"y": y, "site": rng.integers(2, size=n)})
    for name, gap in (("old", 1.2), ("new", 2.0)):
        table[name] = expit(gap * (rng.normal(size=n) + gap * y) - gap**2 / 2 + np.log(0.03 / 0.97))
    return table


def test_a_gap_between_the_classes_points_to_the_threshold_and_claims_no_cause():
    result = audit(rare(), "y", score="old", bias="site")
    assert result.findings()[0].kind == "at_threshold" and "sensitivity=" in result.next_step()
    table = rare().assign(new=lambda t: expit(np.log(t["new"] / (1 - t["new"])) + 3))
    result = audit(table, "y", score=["old", "new"], bias="site")
    assert result.comparisons["new"]["direction"] == -1
    assert "at one `sensitivity=`" in result.next_step() and "cause" not in str(result)


def test_a_threshold_is_not_chosen_on_the_rows_that_it_judges():
    # Chosen on all ten positives, the threshold would find them all.
    table = pd.DataFrame({"y": [0] * 90 + [1] * 10, "risk": np.arange(100) / 100, "site": 0})
    assert (
        audit(table, "y", score="risk", bias="site", sensitivity=0.9).to_dict()["sensitivity"] == 90
    )


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0, 0.5))
def test_every_finding_is_told_or_counted_and_no_sentence_defies_its_interval(seed, harm):
    rng = np.random.default_rng(seed)
    shape = Shape.drawn(rng)
    table = shape.table(rng)
    is_hit = (table["a0"] == "v0") & (rng.random(len(table)) < harm)
    result = shape.audit(table.assign(new=table["new"].mask(is_hit, table["y"].iloc[-1])))
    named = [x.facts["group"] for x in result.findings() if x.kind in ("difference", "moved")]
    named += [
        x for line in result.findings() if line.kind == "more_groups" for x in line.facts["groups"]
    ]
    change, own = result.comparisons["new"], result.main.summary
    every = [x for key in ("differences", "conflicts", "weak_classes") for x in own[key]]
    every += [x for key in ("surely_worse", "conflicts", "surely_better") for x in change[key]]
    assert sorted(group_name(result.schema, x) for x in named) == sorted(
        group_name(result.schema, x) for x in every
    )
    lead, overall = result.findings()[0], change["overall"]["accuracy"]
    assert "accuracy rose" not in lead or overall["low"] > 0
    assert "accuracy fell" not in lead or overall["high"] < 0
    assert (overall["high"] >= 0) or change["decision"] in ("worse", "trade-off")
    assert f"[{overall['low']:+.1f}, {overall['high']:+.1f}]" in lead


def test_over_many_shapes_few_audits_see_what_is_not_there_and_few_gates_pass_wrongly():
    assert simulations.over_shapes(60).max() <= 0.05


@pytest.mark.parametrize("rule", [{"floor": 0.7}, {"margin": 0.3}])
def test_a_group_just_beyond_the_limit_seldom_passes(rule):
    def verdict(seed):
        table = world(800, seed, 2, old=1.0, new=lambda t: 1 - 0.301 * t["y"] * t["site"])
        return compared(table, **rule).gate["verdict"]

    assert [verdict(seed) for seed in range(100)].count("pass") <= 5


@pytest.mark.parametrize(
    ("n", "new", "rule", "status"),
    [
        (4000, 0.9, "--floor 0.8", 0),
        (4000, 0.9, "--floor 0.8 --margin 0.08", 0),
        (4000, lambda t: 0.9 - 0.23 * (t["site"] == 1), "--floor 0.8", 1),
        (4000, lambda t: 0.9 - 0.23 * (t["site"] == 1), "--margin 0.05 --floor 0.2", 1),
        (4000, 0.9, "--floor 0.89", 3),
        (40, 1.0, "--floor 0.1", 3),
        (40, 1.0, "--margin 0.9", 3),
    ],
)
def test_the_gates_exit_status(n, new, rule, status, tmp_path, capsys):
    world(n, old=0.9, new=new).to_csv(tmp_path / "t.csv")
    options = f"--label y --prediction old --prediction new --bias site --json {rule}".split()
    assert main(["audit", str(tmp_path / "t.csv"), *options]) == status
    report = json.loads(capsys.readouterr().out)
    assert report["gate"]["verdict"] == {0: "pass", 1: "fail", 3: "undecided"}[status]
    assert {0: "passes:", 1: "fails the rule", 3: "cannot tell"}[status] in report["findings"][0]


def test_a_group_with_no_row_never_passes():
    table = world(4000, old=1.0, new=1.0).query("not (y == 1 and site == 's2')")
    assert "there is no scored row of y = 1, site = s2" in compared(table, floor=0.5).findings()[0]


@pytest.mark.parametrize("rule", [{"floor": 80}, {"floor": 0}, {"margin": -0.1}, {"margin": 0.1}])
def test_a_gate_that_makes_no_sense_is_refused(rule):
    with pytest.raises(InputError, match=next(iter(rule))):
        audit(world(40, p=1.0), "y", "p", "site", **rule)


@pytest.mark.parametrize("gap", [0, 0.1])
@pytest.mark.parametrize("question", ["one model", "two models", "floor", "margin"])
def test_the_rows_that_are_asked_for_settle_the_question(question, gap):
    rule = {"floor": {"floor": 0.8}, "margin": {"margin": 0.05}}.get(question, {})

    def asked(rows_each, seed):
        table = world(
            8 * rows_each, seed, old=0.85, new=lambda t: 0.85 - gap * t["y"] * (t["site"] == 0)
        )
        result = audit(
            table, "y", "new" if question == "one model" else ["old", "new"], "site", **rule
        )
        if "cannot tell" in result.findings()[0]:
            return int(result.next_step().split("about ")[1].split()[0].replace(",", ""))

    first = {seed: rows for seed in range(20) if (rows := asked(25, seed))}
    settled = [asked(rows, 100 + seed) is None for seed, rows in first.items()]
    assert len(settled) > 15 and np.mean(settled) >= 0.8


def test_the_rows_that_fit_asks_for_allow_for_its_own_split(skewed, tmp_path):
    def fitted(n):
        table, x = skewed(n, agreement=0.8)
        options = {"embeddings": x, "method": "dfr", "split": "none"}
        return fit(table, "image", "y", "a", tmp_path / str(n), **options)

    first = fitted(200)
    rows_each = json.loads((first.folder / "metrics.json").read_text())["evidence"]["groups"][
        "rows_each"
    ]
    asked = int(first.audit.next_step().split("about ")[1].split()[0].replace(",", ""))
    assert first.outcome == "unclear" and 4 * rows_each <= asked <= 4.4 * rows_each
    assert "bring each group" not in fitted(round(asked / 0.15)).audit.next_step()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_table_of_groups_compiles(tmp_path):
    table = world(400, old=0.8, new=0.9).replace({"s0": "50%_{x}"})
    result = compared(table, tex=tmp_path / "groups.tex")
    text = (tmp_path / "groups.tex").read_text("utf-8")
    assert text.count("site = ") == 8 and f"{result.to_dict()['worst_group']:.1f}" in text
    page = r"\documentclass{article}\usepackage{array,booktabs}"
    page += r"\begin{document}\input{groups}\end{document}"
    subprocess.run(
        ["pdflatex", "-halt-on-error", page], cwd=tmp_path, check=True, capture_output=True
    )


def test_a_share_near_its_end_is_not_rounded_to_it():
    assert [percent(x) for x in (0.5, 0.99996, 0.00012)] == ["50.0%", "99.9960%", "0.012%"]


def test_a_page_shows_an_option_as_code_and_a_users_text_as_text():
    table = world(800, p=lambda t: 0.9 - 0.5 * (t["site"] == 0)).replace({"s0": "`<b>`"})
    page = audit(table, "y", "p", "site").to_html()
    assert "<code>fit</code>" in page and "<b>" not in page
