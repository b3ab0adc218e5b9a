"""What `fit` exports and says: probabilities, thresholds, unseen sites and the card."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from gmbm_utils import InputError, __version__, fit, predict
from gmbm_utils.tools.fit.calibration import calibrated


def clinic(n, seed=0):
    """One row in twenty is sick, and the true log-odds are known."""
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < 0.05).astype(int)
    x = rng.normal(size=(n, 8)).astype(np.float32)
    x[:, 0] += 1.5 * y
    table = pd.DataFrame({"image": range(n), "y": y, "b": rng.integers(2, size=n)})
    return table, x, expit(1.5 * x[:, 0] - 1.5**2 / 2 + np.log(0.05 / 0.95))


@pytest.fixture
def fitted(tmp_path):
    def run(table, x, bias="b", **options):
        options = {"method": "auto", "overwrite": True} | options
        return fit(table, "image", "y", bias, tmp_path / "m", embeddings=x, **options)

    return run


def test_calibration_recovers_a_known_temperature_and_offset():
    rng = np.random.default_rng(0)
    odds = rng.normal(-2, 2, 20_000)
    labels = (rng.random(20_000) < expit(odds)).astype(int)
    found = calibrated(np.c_[0 * odds, 4 * odds + 6], labels, np.bincount(labels) / 20_000)
    assert (found.scale, np.diff(found.offsets)[0]) == approx((0.25, -1.5), rel=0.05)


@pytest.mark.parametrize("method", ["auto", "dfr", "group-weights", "unlabelled"])
def test_probabilities_are_those_of_the_training_rows(method, fitted):
    table, x, _ = clinic(3000)
    model = fitted(table, x, method=method)
    _, new, truth = clinic(20_000, 1)
    said = predict(model.folder, new)
    assert said["probability_1"].mean() == approx(table["y"].mean(), abs=0.012)
    assert np.abs(said["probability_1"] - truth).mean() < 0.025
    # The method's own rule still finds the sick, whom the likeliest class would mostly miss.
    assert (said["prediction"] == "1").mean() > 2 * (said["probability_1"] > 0.5).mean()
    assert "calibrated on" in (model.folder / "README.md").read_text("utf-8")


def test_prevalence_moves_the_probabilities_by_bayes_rule_and_no_prediction(fitted):
    table, x, _ = clinic(1500)
    before = predict(fitted(table, x, method="dfr").folder, x)
    model = fitted(table, x, method="dfr", prevalence=0.3)
    after = predict(model.folder, x)
    assert after["prediction"].equals(before["prediction"])
    ratios = [each["probability_1"] / each["probability_0"] for each in (before, after)]
    trained = table["y"].drop(pd.read_csv(model.folder / "predictions.csv")["image"]).mean()
    assert (ratios[1] / ratios[0]).to_numpy() == approx(
        0.3 / 0.7 * (1 - trained) / trained, rel=1e-3
    )


@pytest.mark.parametrize(("rate", "label"), [("sensitivity", 1), ("specificity", 0)])
def test_a_threshold_holds_on_new_rows_and_sees_no_test_row(rate, label, fitted):
    table, x, _ = clinic(6000)
    table["split"] = np.where(table.index < 5000, "train", "test")
    options = {"method": "dfr", "split": "split", rate: 0.9}
    model = fitted(table, x, **options)
    new, vectors, _ = clinic(40_000, 1)
    said = predict(model.folder, vectors)["prediction"].astype(int)
    assert (said[new["y"] == label] == label).mean() == approx(0.9, abs=0.04)
    held_out = pd.read_csv(model.folder / "predictions.csv")["prediction"]
    assert held_out.tolist() == predict(model.folder, x[5000:])["prediction"].astype(int).tolist()
    config = (model.folder / "config.json").read_text()
    table.loc[5000:, "y"] = 1 - table["y"]
    assert (fitted(table, x, **options).folder / "config.json").read_text() == config


def test_a_rate_needs_to_know_the_positive_class(fitted):
    table, x, _ = clinic(200)
    with pytest.raises(InputError, match="Pass `positive=` with one of: sick, well"):
        fitted(table.assign(y=table["y"].map({0: "well", 1: "sick"})), x, sensitivity=0.9)


def test_each_site_is_scored_by_models_that_never_saw_it(fitted):
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=900), np.array(list("ABC")).repeat(300)
    x = rng.normal(size=(900, 8)).astype(np.float32)
    x[:, 0] += 5 * y * (site != "C")
    x[:, 1] += 5 * y * (site == "C")  # only site C shows the class this way
    table = pd.DataFrame({"image": range(900), "y": y, "site": site})
    model = fitted(table, x, "site", method="dfr", hold_out="site")
    report = json.loads((model.folder / "metrics.json").read_text())
    sites = {each["value"]: each for each in report["hold_out"]["sites"]}
    assert report["accuracy"] > 90 and [each["n"] for each in sites.values()] == [300] * 3
    for name in ("dfr", "erm"):
        assert sites["A"][name]["accuracy"] > 90 > 62 > sites["C"][name]["accuracy"]
    for text in (str(model), (model.folder / "README.md").read_text("utf-8")):
        assert "Unseen values of 'site'" in text and "does worse on y = 1, site = C" in text
    with pytest.raises(InputError, match="under two classes"):
        fitted(table.assign(site=y), x, "site", hold_out="site")


def test_a_class_that_one_site_has_does_not_count_against_that_site(fitted):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [160, 160, 80])
    table = pd.DataFrame({"image": range(400), "y": y, "site": rng.integers(3, size=400) * (y < 2)})
    model = fitted(
        table, rng.normal(size=(400, 3)) + 9 * np.eye(3)[y], None, method="erm", hold_out="site"
    )
    report = json.loads((model.folder / "metrics.json").read_text())["hold_out"]["audit"]
    assert report["n"] == 320 and report["accuracy"] > 95
    assert "no training row is '2'" in " ".join(model.checks)


def test_a_sensitivity_that_the_positives_cannot_support_is_refused(fitted):
    table, x, _ = clinic(400)
    table = table.assign(y=1 * (table.index < 12), split=np.where(table.index % 4, "train", "test"))
    with pytest.raises(InputError, match="9 positive rows, which support a sensitivity of 0.9 "):
        fitted(table, x, sensitivity=0.99)


def test_the_card_opens_with_the_outcome_and_has_erms_column_and_its_origin(fitted, skewed):
    table, x = skewed(900, agreement=0.97)
    model = fitted(table, x, "a")
    report = json.loads((model.folder / "metrics.json").read_text())
    card = (model.folder / "README.md").read_text("utf-8")
    _, verdict, *_, step = card.strip().split("\n\n")
    assert model.outcome == report["outcome"] == "helped" and "mean over groups rose" in verdict
    assert step.startswith("Next:") and "predict" in step
    worst = [f"{report['models'][name]['worst_group']:.1f}" for name in ("erm", "auto")]
    assert "| Metric | erm | auto |" in card and f"| Worst group | {' | '.join(worst)} |" in card
    assert f"{date.today()} by gmbm-utils {__version__}" in card and "digest" in card


def test_auroc_needs_no_positive_class_and_erms_scores_are_saved(fitted, skewed):
    table, x = skewed(600)
    model = fitted(table.assign(y=table["y"].map({0: "cat", 1: "dog"})), x, "a")
    written = pd.read_csv(model.folder / "predictions.csv")
    (erms,) = [name for name in written if name.startswith("erm_probability_")]
    positive, report = erms.rpartition("_")[2], model.audit.to_dict()["models"]
    for name, column in (("erm", erms), ("auto", f"probability_{positive}")):
        area = 100 * roc_auc_score(written["y"] == positive, written[column])
        assert report[name]["auroc"] == approx(area) and f"{area:.1f}" in str(model)


@pytest.mark.parametrize("is_split_given", [True, False])
def test_with_no_attributes_only_a_split_of_ours_is_said_to_share_the_shortcuts(
    is_split_given, fitted, skewed
):
    table, x = skewed(900)
    model = fitted(table, x, None, method="unlabelled", split="split" if is_split_given else "none")
    assert ("share any shortcut" in str(model)) != is_split_given
    assert "None" not in str(model).splitlines()  # the paper's scores need attributes
    assert "`discover`" in model.audit.next_step() and "`predict`" in model.audit.next_step()


@pytest.mark.parametrize("method", ["auto", "unlabelled"])
def test_erm_is_never_compared_with_itself(method, fitted, skewed):
    table, x = skewed(300, agreement=0.5)
    x[:, 0] += 40 * table["y"]
    model = fitted(table, x, "a", method=method, options={} if method == "auto" else {"price": 0})
    pages = [(model.folder / name).read_text("utf-8") for name in ("README.md", "report.html")]
    for text in (str(model), *pages):
        assert "plain ERM" in text and "'erm'" not in text and "&#39;erm&#39;" not in text
        assert "better than plain" not in text
