"""The search that every method gets, and the table that reports it."""

import logging
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from gmbm_utils import (
    Dataset,
    Method,
    Published,
    Range,
    Study,
    TrainingError,
    compare,
    register_dataset,
    register_method,
)
from gmbm_utils.cli import main
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework import registry
from gmbm_utils.metrics import Outcomes
from gmbm_utils.study import tuning
from gmbm_utils.study.results import Entry, Key, merge

pytestmark = pytest.mark.usefixtures("own_registries")


def noise(name="noise", spoil_test=False, **options):
    @register_dataset(name, backbone="mlp", **options)
    def load(spec, workspace):
        rng = np.random.default_rng(0)
        labels, is_test = np.arange(200) % 2, np.random.default_rng(spec.seed).random(200) < 0.2
        images = rng.integers(0, 200, (200, 28, 28, 3), np.uint8)
        images[labels == 1, :3] += 20
        if spoil_test:
            images[is_test], labels[is_test] = 0, 1 - labels[is_test]
        return Dataset.from_arrays(images, labels, rng.integers(2, size=200), is_test)


def scaled(choices):
    @register_method("scaled", "Mine & $yours")
    class Scaled(Method):
        @dataclass(frozen=True)
        class Options(Method.Options):
            scale: float = 1.0
            count: int = 2

        ranges = choices

        def forward(self, batch):
            return {"loss": self.options.scale * super().forward(batch)["loss"]}


def searches(study, methods, dataset="fb-cmnist", trials=16, rule="mean-skewed"):
    return study._searches(methods, [(dataset, 0.99)], trials, rule)


def stamps(workspace):
    return {path: path.stat().st_mtime_ns for path in workspace.runs.glob("*/*")}


def test_every_method_gets_the_same_rates_and_decays_and_its_usual_settings_first():
    study = Study("tiny")
    every = searches(study, registry.offered())
    rates = [[(x["learning_rate"], x["weight_decay"]) for x in s.settings[1:]] for s in every]
    assert all(each == rates[0] for each in rates) and len(set(rates[0])) == 15
    assert 1e-3 <= min(rates[0])[0] < 2e-3 and 5e-2 < max(rates[0])[0] <= 1e-1
    for each in every:
        assert len({trial.spec.stages()[0].recipe for trial in each.trials}) == 16
        assert each.trials[0].spec.options == study.spec(each.method).options
        assert all(stage.data.development for t in each.trials for stage in t.spec.stages())
    own = {each.method: set(each.settings[1]) - {"learning_rate", "weight_decay"} for each in every}
    assert (own["erm"], own["gmbm"], own["bc-bb"]) == (set(), {"beta", "weight"}, {"weight"})
    assert (
        searches(study, ["jtt"], trials=4)[0].settings == searches(study, ["jtt"])[0].settings[:4]
    )


@pytest.mark.parametrize("rule", tuning.RULES)
def test_the_validation_rows_are_as_the_rule_says(rule, workspace):
    (search,) = searches(Study("tiny"), ["erm"], rule=rule)
    rows = load_dataset(search.trials[0].spec.data, workspace).test
    agreement = (rows.biases == rows.labels[:, None]).mean()
    assert len(rows) == 40 and (agreement < 0.2 if "balanced" in rule else agreement > 0.8)


@pytest.mark.parametrize(
    ("rule", "score"), [("mean-skewed", 62.5), ("worst-balanced", 0), ("no-labels", 75)]
)
def test_a_rules_score(rule, score, monkeypatch):
    # Rows of label, prediction and attribute. The groups have 100, 0, 50 and 100% right.
    rows = np.array([(0, 0, 0)] * 3 + [(0, 1, 1), (1, 1, 0), (1, 0, 0)] + [(1, 1, 1)] * 3)
    monkeypatch.setattr(tuning, "outcomes", lambda _: Outcomes(*rows.T[:2], rows[:, 2:], 2))
    assert tuning.RULES[rule].scores(SimpleNamespace())[0] == score


def test_a_search_is_the_same_whatever_the_test_rows_hold():
    noise(), noise("spoilt", spoil_test=True), scaled({"count": Range(1, 9)})
    study = Study("tiny")
    clean, spoilt = (study.search(["scaled"], name, trials=3) for name in ("noise", "spoilt"))
    assert clean.drop(columns="dataset").equals(spoilt.drop(columns="dataset"))
    assert clean["score"][clean["chosen"]].item() == clean["score"].max()
    assert clean["learning_rate"][0] == study.spec("scaled", "noise").recipe.learning_rate
    assert study.results.rows.empty


def test_seeds_with_their_own_test_rows_get_their_own_search(workspace):
    noise(seeded=True)
    for search in searches(Study("tiny", seeds=3), ["erm"], "noise", 1):
        trial = load_dataset(search.trials[0].spec.data, workspace)
        tested = load_dataset(search._experiment({}, search.seed).spec.data, workspace).test
        assert not {*trial.train.rows, *trial.test.rows} & set(tested.rows)


def test_a_trial_that_diverges_is_spent_and_never_chosen(workspace):
    noise(), scaled({"scale": [float("inf")]})
    study = Study("tiny")
    trials = study.search(["scaled"], "noise", trials=3)
    assert trials["score"].isna().tolist() == [False, True, True] and trials["chosen"][0]
    before = stamps(workspace)
    assert study.search("scaled", "noise", trials=3).equals(trials) and stamps(workspace) == before
    with pytest.raises(TrainingError, match="not finite"):
        study.run("scaled", "noise", scale=float("inf"))


def test_shards_train_the_trials_then_the_tested_runs_and_leave_the_usual_settings(workspace):
    noise(), scaled({"scale": Range(0.1, 10, log=True)})
    study = Study("tiny", seeds=2)
    usual = study.spec("scaled", "noise")

    def call(**options):
        return compare(study, ["erm", "scaled"], ["noise"], trials=2, rule="no-labels", **options)

    call(shard=(0, 2))
    assert len(list(workspace.runs.glob("*/run.json"))) == 2
    call(shard=(1, 2))
    assert len(list(workspace.runs.glob("*/run.json"))) == 4 and study.results.rows.empty
    call(shard=(0, 2)), call(shard=(1, 2))
    assert len(study.results.records) == 4
    before, shown = stamps(workspace), call()
    assert stamps(workspace) == before and study.spec("scaled", "noise") == usual
    assert "worst class, with no bias labels, on skewed validation rows" in str(shown)
    assert "2 trials" in str(shown) and r"Mine \& \$yours" in shown.to_latex()
    record = study.results.records["noise scaled(rule=no-labels, trials=2) seed 1"]
    assert len(record["search"]["trials"]) == 2 and "best of 2 by worst class" in record["title"]
    shutil.rmtree(workspace.runs)
    assert str(call(train=False)) == str(shown)


@pytest.mark.parametrize(
    "ours", [(60, 70, 80), (61, 73, 82), (0, 1, 0), (90,)], ids=["same", "above", "wrong", "one"]
)
def test_a_lead_is_the_paired_t_interval(ours):
    noise(published=Published("A paper", "a large network", {"Theirs": 88}), metric="accuracy")
    study, theirs = Study("tiny"), (60, 70, 80)
    for method, values in (("erm", theirs), ("lff", ours)):
        record = {"n_train": 9, "n_test": 9, "run": "r", "note": "", "code": "unread-"}
        record["spec"] = study.spec(method, "noise").to_dict()
        keys = [Key("noise", None, method, seed) for seed in range(len(values))]
        merge(study.folder, [Entry(k, {"accuracy": values[k.seed]}, record) for k in keys])
    shown = compare(study, ["erm", "lff"], "noise", trials=0, train=False)
    lead, published = shown.frame.iloc[2:, 2]
    assert published == "88.0" and shown.rule_before == 3 and "a large network" in str(shown)
    assert shown.frame["Bias labels"].tolist()[:2] == ["yes", "no"]  # ERM's sampler reads them
    if len(ours) == 1:
        assert lead == "+30.0" and "no verdict" in str(shown)
    elif ours == theirs:
        assert lead == "+0.0 [+0.0, +0.0]"
    else:
        low, high = stats.ttest_rel(ours, theirs).confidence_interval()
        assert lead == f"{np.mean(ours) - 70:+.1f} [{low:+.1f}, {high:+.1f}]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--datasets noise --trials 2 --rule mean-balanced", "no balanced validation rows"),
        ("--datasets noise --trials 2 --rule best", "mean-skewed"),
        ("--datasets noise --trials 0 --rule no-labels", "there are none"),
        ("--datasets noise --backbone resnet18", "go with --table"),
        ("", "at least one name in datasets"),
        ("--datasets noise --trials 99999", "from 0 to 1024"),
        ("--datasets noise:0.9", "has no q"),
        ("--datasets biased-mnist:99", "from 0 to 1"),
        ("--datasets biased-mnist:high", "comes q"),
        ("--datasets biased", "biased-mnist"),
        ("--datasets noise --include absent.py", "absent.py is not a file"),
        ("--datasets noise --methods scaled --trials 2", "must be a Range"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(arguments, message, workspace, capsys):
    noise(), scaled({"scale": (0.1, 10)})
    assert main(["compare", "--profile", "tiny", "--methods", "erm", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not workspace.runs.exists()


def test_the_command_takes_a_method_from_a_file_and_keeps_earlier_output(tmp_path, capsys):
    noise()
    (tmp_path / "mine.py").write_text(
        "from gmbm_utils import Method, register_method\n"
        "@register_method('mine')\n"
        "class Mine(Method):\n"
        "    reads_biases = False\n"
    )
    command = (
        "compare --profile tiny --methods erm mine --datasets noise --trials 0 --include".split()
    )
    command += [str(tmp_path / "mine.py"), "--out", str(tmp_path / "v1.2")]
    assert main(command) == 0 and "mine − ERM" in capsys.readouterr().out
    assert all((tmp_path / f"v1.2.{kind}").exists() for kind in ("md", "tex", "csv"))
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err


def test_with_no_options_a_comparison_has_three_seeds_and_a_search_and_says_how_long(caplog):
    noise()
    caplog.set_level(logging.INFO, "gmbm_utils")
    shown = str(compare(Study("tiny"), ["erm", "lff"], "noise"))
    assert "over seeds 0, 1, 2" in shown and "Each method had 8 trials" in shown
    assert caplog.messages[0].startswith("Training takes about")
