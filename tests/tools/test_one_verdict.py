"""`audit`, `audit --train`, `fit` and `repair` read one comparison."""

import json

import numpy as np
import pandas as pd
import pytest
import simulations
from pytest import approx

from gmbm_utils import audit, fit


def paired(cells):
    """A cell has its class and attributes, then its rows that are right twice, lost and gained."""
    rows = [
        (y, *values, old, new)
        for y, *values, both, lost, gained in cells
        for old, new in [(y, y)] * both + [(y, 1 - y)] * lost + [(1 - y, y)] * gained
    ]
    return pd.DataFrame(rows, columns=["y", *"ab"[: len(rows[0]) - 3], "old", "new"])


def compared(table, **options):
    return audit(table, "y", ["old", "new"], [x for x in "ab" if x in table], **options)


def test_eight_gained_here_and_ten_lost_there_is_a_trade_off_with_both_figures():
    cells = [(y, a, b, 60, 1, 1) for y in (0, 1) for a in "ld" for b in "oy"]
    cells[2], cells[7] = (0, "d", "o", 10, 0, 8), (1, "d", "y", 30, 10, 0)
    for options in ({}, {"train": paired(cells)}):
        headline = compared(paired(cells), **options).findings()[0].headline
        assert "trade-off" in headline and " rose from " in headline and " fell from " in headline


def test_the_rows_that_go_with_a_shortcut_are_tested_for_a_fall():
    cells = [(y, y, 190, 28, 10) for y in (0, 1)] + [(y, 1 - y, 24, 2, 34) for y in (0, 1)]
    found = compared(paired(cells)).comparisons["new"]
    assert found["decision"] == "trade-off" and found["overall"]["agreeing"]["high"] < 0


def test_a_gain_with_a_small_group_in_doubt_is_no_replacement():
    cells = [(y, a, 58, 1, 19) for y in (0, 1) for a in ("a", "b", "St. Mary")]
    result = compared(paired([*cells[:-1], (1, "St. Mary", 5, 5, 0)]))
    found, lead = result.comparisons["new"], result.findings()[0]
    assert (found["decision"], found["can_replace"]) == ("better", False)
    assert "unsettled for y = 1, a = St. Mary (n = 10)" in lead.headline
    assert f"<p>{lead.headline}</p>".replace("'", "&#39;") in result.to_html()
    assert "keep 'old'" in result.next_step()


def test_over_drawn_shapes_the_reports_agree_and_a_replacement_needs_evidence():
    disagree, after_a_fall, after_gains = simulations.replacements(20)
    assert disagree == 0 and after_a_fall <= 0.05 and after_gains >= 0.9


@pytest.mark.parametrize("agreement", [0.5, 0.93])
def test_an_audit_of_fits_predictions_says_what_fit_said(skewed, tmp_path, agreement):
    table, vectors = skewed(900, agreement)
    fitted = fit(table, "image", "y", "a", tmp_path / "m", embeddings=vectors, method="dfr")
    report = json.loads((fitted.folder / "metrics.json").read_text())
    again = audit(fitted.folder / "predictions.csv", "y", ["prediction_erm", "prediction"], "a")
    (ours,), (theirs,) = report["comparisons"].values(), again.to_dict()["comparisons"].values()
    assert report["evidence"]["decision"] == ours["decision"] == theirs["decision"]
    assert ours["group_mean"] == approx(theirs["group_mean"])
    # The box and the table give one value under one name.
    assert report["evidence"]["groups"]["worst_after"] == report["worst_group"]
    assert report["evidence"]["groups"]["after"] == approx(report["group_mean"])


def test_a_figure_says_how_many_rows_it_rests_on():
    table = paired([(y, a, 40, 2, 3) for y in (0, 1) for a in "uv"])
    table.loc[table.index % 12 != 0, "a"] = ""
    body = compared(table, keep_blank=True).findings()[0].body
    assert "On 180 rows" in body and "on the 15 rows with every attribute" in body


def test_the_fairness_gaps_are_fairlearns():
    from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference

    table = paired(
        [(0, "u", 50, 9, 3), (0, "v", 20, 1, 0), (1, "u", 30, 2, 1), (1, "v", 70, 20, 2)]
    )
    result = audit(table, "y", "new", "a")
    theirs = [
        100 * gap(table["y"], table["new"], sensitive_features=table["a"])
        for gap in (demographic_parity_difference, equalized_odds_difference)
    ]
    assert list(result.to_dict()["attributes"]["a"]["fairness"].values()) == approx(theirs)
    assert "equalised odds" in result.to_html()


@pytest.mark.parametrize(
    ("lost", "gained", "tone"), [(0, 60, "good"), (60, 0, "bad"), (1, 1, "unsure")]
)
def test_the_top_box_has_a_colour_and_three_figures(lost, gained, tone):
    page = compared(paired([(y, a, 200, lost, gained) for y in (0, 1) for a in "uv"])).to_html()
    box = page.split(f'class="answer {tone}"')[1].split("<h2>")[0]
    assert box.count("&nbsp;→") == 3 and "<h1>y: 0 or 1, by a</h1>" in page
    assert page.count("<details") <= 7


def fair_subtypes(n=1800):
    """The kind of a row is plain to see, and is fair evidence of its class."""
    rng = np.random.default_rng(0)
    kind = rng.integers(8, size=n)
    y = np.where(rng.random(n) < 0.85, kind % 2, 1 - kind % 2)
    vectors = (rng.normal(size=(8, 32))[kind] + rng.normal(size=(n, 32))).astype("f4")
    vectors[:, 0] += y
    return pd.DataFrame({"image": range(n), "label": y}), vectors


def test_the_price_is_capped_and_0_gives_erms_model(tmp_path):
    table, vectors = fair_subtypes()

    def fitted(**options):
        out = tmp_path / str(options.get("price"))
        result = fit(table, out=out, embeddings=vectors, options=options)
        held = pd.read_csv(out / "predictions.csv")
        right = held[["prediction_erm", "prediction"]].eq(held["label"], axis=0).mean()
        return result, held, -100 * right.diff().iloc[-1]

    capped, _, loss = fitted()
    assert loss < 3 and "the cap is 2" in str(capped) and "options={'price': " in str(capped)
    _, held, _ = fitted(price=0)
    (erms,) = held.filter(like="erm_probability")
    assert held[erms].tolist() == held[erms.removeprefix("erm_")].tolist()
    lifted, _, loss = fitted(price=100)
    assert loss > 6 and lifted.outcome == "harmed" and "does worse than" in str(lifted)
