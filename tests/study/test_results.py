import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from scipy import stats

from gmbm_utils import Study, comparison
from gmbm_utils.cli import main
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.training import keys
from gmbm_utils.errors import InputError
from gmbm_utils.study import plan, search, theory
from gmbm_utils.study.bench import timing
from gmbm_utils.study.bench.training import bench
from gmbm_utils.study.profiles import PROFILES
from gmbm_utils.study.report import published, result_plots, verdicts
from gmbm_utils.study.report.claims import claims_page
from gmbm_utils.study.report.findings import report, summary
from gmbm_utils.study.report.grid import cell
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.style import Plot
from gmbm_utils.study.report.tables import TABLES, table
from gmbm_utils.study.results import Entry, Key, Results, merge
from gmbm_utils.study.study import _share

ROOT = Path(__file__).parents[2]
FULL = ROOT / "figures" / "full"


def entry(value, seed=0, n_train=100, run="a", method="erm", metric="unbiased"):
    record = {"run": run, "n_train": n_train, "n_test": 10, "note": ""}
    return Entry(Key("celeba-tuned", None, method, seed), {metric: value}, record)


def shown(folder, method="erm", metric="unbiased"):
    return cell(Results(folder), "celeba-tuned", None, method, metric)


def test_results_merge_run_by_run(tmp_path):
    assert shown(tmp_path) == "not run"
    merge(tmp_path, [entry(70)])
    assert shown(tmp_path) == "70.0 (1 seed)"
    merge(tmp_path, [entry(74, seed=1), entry(5, metric="probe")])
    assert (shown(tmp_path), shown(tmp_path, metric="probe")) == (
        "72.0 ± 2.8 (2 seeds)",
        "5.0 (1 seed)",
    )
    merge(tmp_path, [entry(74, run="retrained")])
    assert (shown(tmp_path), shown(tmp_path, metric="probe")) == ("74.0 ± 0.0 (2 seeds)", "not run")


def test_less_data_neither_replaces_nor_joins_more(tmp_path, caplog):
    merge(tmp_path, [entry(70), entry(60, method="gmbm")])
    merge(tmp_path, [entry(99, n_train=5, run="b")])
    assert shown(tmp_path) == "70.0 (1 seed)" and "less data" in caplog.text
    merge(tmp_path, [entry(80, n_train=1000, run="c")])
    assert (shown(tmp_path), shown(tmp_path, "gmbm")) == ("80.0 (1 seed)", "not run")
    assert len(Results(tmp_path).rows) == 2


def test_damaged_results_are_never_written_over(tmp_path):
    (tmp_path / "results.csv").write_text("<<<<<<< HEAD")
    with pytest.raises(InputError, match="results.csv is damaged"):
        merge(tmp_path, [entry(70)])
    assert (tmp_path / "results.csv").read_text() == "<<<<<<< HEAD"


@pytest.mark.parametrize(
    ("ours", "theirs", "by", "verdict"),
    [
        ([81, 79, 80], [78, 77, 77.5], 0, "holds"),
        ([81, 79, 80], [78, 77, 77.5], 3, "unresolved"),  # in the interval, but not reached
        ([81, 79, 80], [78, 77, 77.5], 5, "does not hold"),
        ([81, 79, 80], [78, 78, 78], 0, "unresolved"),  # 2 ± 2.48, though over two standard errors
        ([81, 79, 80], [20, 20], 0, "unresolved"),
        ([50], [80], 0, "unresolved"),
        ([80], [], 0, "not run"),
    ],
)
def test_the_verdict_rule(ours, theirs, by, verdict):
    assert (
        verdicts.exceeds("", pd.Series(ours), pd.Series(theirs, dtype=float), by).verdict == verdict
    )


@pytest.mark.parametrize("seeds", [3, 5])
def test_a_true_tie_is_called_a_win_once_in_forty(seeds):
    rng = np.random.default_rng(0)
    shared, noise = 3 * rng.normal(size=(2000, 1, seeds)), rng.normal(size=(2000, 2, seeds))
    found = [verdicts.exceeds("", *map(pd.Series, pair)).verdict for pair in shared + noise]
    assert 0.015 < found.count("holds") / 2000 < 0.035


def test_the_interval_is_scipys_and_uses_only_matched_seeds():
    ours, theirs = pd.Series([81.0, 79, 84, 50]), pd.Series([78.0, 77, 77.5])
    found = verdicts.difference(ours, theirs)
    expected = stats.ttest_rel(ours[:3], theirs).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected) and found.seeds == 3


def test_a_cell_has_all_its_seeds_and_a_comparison_only_the_shared_ones(tmp_path):
    values = {"erm": [10, 20, 30, 40, 50], "gmbm": [40, 50, 60], "abil": [1, 2, 3], "badd": [70]}
    merge(tmp_path, [entry(x, s, method=m) for m, xs in values.items() for s, x in enumerate(xs)])
    rows = table("trial_celeba", Results(tmp_path)).frame.set_index("Method")["Unbiased"]
    shown = ["30.0 ± 15.8 (5 seeds)", "50.0 ± 10.0", "70.0 (1 seed)"]
    assert rows[["ERM", "GMBM", "BAdd"]].tolist() == shown
    matched = comparison(Results(tmp_path), "celeba-tuned").frame["Unbiased"]
    assert matched.tolist() == ["1.0", "70.0", "10.0", "40.0"]


def test_a_plot_has_all_the_seeds_too(tmp_path):
    values = {"erm": [10, 20, 30, 40, 50], "gmbm": [40, 50, 60]}
    runs = [(m, seed, x) for m, xs in values.items() for seed, x in enumerate(xs)]
    record = entry(0).record
    merge(
        tmp_path, [Entry(Key("fb-cmnist", 0.99, m, s), {"unbiased": x}, record) for m, s, x in runs]
    )
    axis, _ = result_plots.accuracy_against_cost(Results(tmp_path)).axes
    assert [x for line in axis.lines for x in line.get_xdata() if not np.isnan(x)] == [30, 50]


@pytest.mark.parametrize("name", ["3", "4", "5", "s1", "s3", "s4"])
def test_the_papers_tables_have_its_rows_alone_each_above_its_published_one(name):
    titles = table(name, Results(FULL)).frame["Method"].str.removesuffix(" with the sampler")
    assert titles[1::2].tolist() == ("Published: " + titles[::2]).tolist()
    assert len(titles) == 2 * len(published.TABLES[name])


def test_a_panel_with_no_result_says_not_run(tmp_path):
    ours, _ = result_plots.accuracy_by_q(Results(tmp_path)).axes
    assert [text.get_text() for text in ours.texts] == ["not run"]


def test_committed_tables_and_claims_come_from_the_committed_results():
    results = Results(FULL)
    for name in TABLES:
        shown = table(name, results)
        assert shown.to_markdown() == (FULL / f"table_{name}.md").read_text(encoding="utf-8")
        assert shown.frame.shape[1] <= 10
    # The last sections hold simulations, whose final digits depend on the machine.
    ours, stored = claims_page(results), (FULL / "claims.md").read_text(encoding="utf-8")
    assert ours.split("## Mathematics")[0] == stored.split("## Mathematics")[0]


def test_the_report_the_readme_and_the_gallery_are_current_and_short():
    results = Results(FULL)
    page, readme, shown = (
        (ROOT / name).read_text("utf-8")
        for name in ("docs/report.md", "README.md", "figures/README.md")
    )
    assert page == report(results) and summary(results) in page and summary(results) in readme
    assert len(page.split()) <= 3000 and len(shown.split()) <= 7000
    assert (
        shown.count("Measured with the full profile, as mean ± deviation over seeds 0, 1, 2.") == 1
    )
    for name in set(TABLES) - {"headline", "settings", "s2"}:  # the last is simulated
        assert (
            f"table_{name}.md" in shown
            or table(name, results).to_markdown().split("\n\n")[1] in shown
        )
    assert shown.index("Table S6.") < shown.index("## Our additions")


@pytest.mark.parametrize(
    ("dataset", "q", "number", "notebook"),
    [
        ("fb-cmnist", 0.99, 3, "05_baselines"),
        ("celeba-tuned", None, 4, "06_celeba"),
        ("coco", None, 5, "07_coco"),
    ],
)
def test_a_headline_figure_is_the_same_on_every_page(dataset, q, number, notebook):
    results = Results(FULL)
    figures = [f"{results.values(dataset, q, x, 'unbiased').mean():.1f}" for x in ("erm", "gmbm")]
    figures.append(Pair("gmbm", "erm", dataset).shown(results))
    pages = "README.md", "docs/report.md", "figures/README.md", f"notebooks/{notebook}.ipynb"
    for page in pages:
        text = (ROOT / page).read_text("utf-8")
        assert [x for x in figures if x not in text] == [], page
    assert figures[-1] in table(number, results).caption


def test_the_report_says_not_run_where_there_is_no_result(tmp_path):
    page = report(Results(tmp_path))
    assert "**not run**" in page and "**holds**" not in page and "nan" not in page.split()


def test_the_gallerys_captions_say_no_more_than_the_intervals_allow():
    def lead(*pair):
        return Pair(*pair).difference(Results(FULL))

    assert lead("auto", "gmbm", "utkface", "worst_group").low > 0
    assert abs(lead("gmbm", "erm", "utkface", "worst_group").gain) < 1
    assert lead("gmbm", "gmbm-as-printed").low > 10 * lead("gmbm", "gmbm-lambda-100").high


def test_the_missed_metric_findings_against_hand_calculation():
    assert (theory.maba_ceiling(10), theory.maba_ceiling(2)) == (20, 100)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_tex_table_compiles_and_fits_a_page(tmp_path):
    tables = "".join(path.read_text("utf-8") + r"\clearpage" for path in sorted(FULL.glob("*.tex")))
    preamble = r"\documentclass[a4paper]{article}\usepackage{array,booktabs}\begin{document}"
    (tmp_path / "all.tex").write_text(preamble + tables + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    log = subprocess.check_output(command, cwd=tmp_path, text=True, errors="replace")
    assert "Overfull" not in log and "Float too large" not in log
    assert "adjustbox" not in tables and "{Table " not in tables


def test_each_grid_contains_its_winner():
    for place, trials in search.stored(FULL).groupby(["dataset", "method"]):
        scores = trials.sort_values("weight")["development_unbiased"]
        assert scores.iloc[1:-1].max() == scores.max(), place


def test_default_weights_are_the_searchs_winners():
    winners, quick = search.chosen_weights(FULL), Study("quick")
    for method in plan.PAPERS_BASELINES:
        assert quick.spec(method).options["weight"] == winners["fb-cmnist", method]


@pytest.mark.parametrize(
    ("content", "fault"), [("<<<<<<< HEAD", "damaged"), ("format_version\n2", "later release")]
)
def test_an_unreadable_search_is_named(tmp_path, content, fault):
    (tmp_path / search.FILE).write_text(content)
    with pytest.raises(InputError, match=f"searches.csv .*{fault}"):
        search.chosen_weights(tmp_path)


def test_the_committed_profile_is_complete():
    results = Results(FULL)
    parts = plan.plan(PROFILES["full"], search.chosen_weights(FULL))
    for run in (run for part in parts.values() for run in part):
        record = results.records.get(str(run.key))
        if record or run.key.dataset != "urbancars":  # of which we have no copy
            # docs/reproducing.md says that precisions differ.
            spec = json.dumps(record["spec"]).replace('"precision": "fast"', '"precision": "auto"')
            assert RunSpec.from_dict(json.loads(spec)) == run.spec


def test_one_version_of_each_methods_code_made_its_committed_runs_and_its_search():
    runs = [run for run in Results(FULL).records.values() if "spec" in run]
    made_by = pd.DataFrame({"method": run["spec"]["method"], "code": run["code"]} for run in runs)
    versions = pd.concat([made_by, search.stored(FULL)]).groupby("method")["code"].nunique()
    assert versions[versions > 1].index.tolist() == [], "Run these again on every dataset."
    older = [m for m, code in made_by.drop_duplicates().to_numpy() if keys.is_older(m, code)]
    assert not older, "Run `python tests/pins.py`, and train again what it names."


@pytest.mark.parametrize("name", ["3", "4", "5", "s1", "s3", "s7", "s8", "unlabelled_digits"])
def test_every_measured_cell_has_three_seeds(name):
    shown = table(name, Results(FULL))
    measured = shown.frame[~shown.frame.iloc[:, 0].str.startswith("Published")]
    assert "seeds 0, 1, 2" in shown.notes[0]
    assert measured.iloc[:, 1:].stack().str.contains(" ± ").all()


def test_shards_cover_every_run_once_and_keep_families_together():
    runs = plan.plan(PROFILES["full"], {})["ablations"]
    shards = [_share(runs, index, 3) for index in (1, 2, 3)]
    assert sorted(str(run.key) for shard in shards for run in shard) == sorted(
        str(run.key) for run in runs
    )
    roots = [{run.spec.stages()[0] for run in shard} for shard in shards]
    assert sum(map(len, roots)) == len(set().union(*roots))


def test_reproduce_in_shards_then_nothing_trains(workspace, capsys, monkeypatch):
    monkeypatch.setattr(Plot, "save", lambda *_: None)  # other tests draw
    command = ["reproduce", "--profile", "tiny", "--only", "abil", "gsft"]
    assert [main([*command, "--shard", f"{index}/2"]) for index in (0, 1)] == [0, 0]
    stamps = {path: path.stat().st_mtime_ns for path in workspace.runs.glob("*/*")}
    assert main(command) == 0 and "Unbiased accuracy" in capsys.readouterr().out
    assert stamps == {path: path.stat().st_mtime_ns for path in workspace.runs.glob("*/*")}
    shutil.rmtree(workspace.runs)
    assert main([*command, "--missing", "--shard", "0/1"]) == 0 and not workspace.runs.exists()
    results = Results(workspace.figures / "tiny")
    assert set(results.rows["method"]) == {"erm", "abil", "gmbm"}
    assert set(table(4, results).frame["Lipstick unbiased"][::2]) == {"not run"}


def test_the_paper_profile_asks_first_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(Study, "estimate", lambda *_: 360_000)
    monkeypatch.setattr("builtins.input", lambda _: "n")
    assert main(["reproduce", "--profile", "paper"]) == 2
    assert "100.0 h" in capsys.readouterr().out


def test_without_the_text_model_its_part_is_not_run(workspace, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GMBM_TEXT_MODEL", str(tmp_path))
    monkeypatch.setattr(Study, "lacks", lambda *_: None)
    workspace.runs.mkdir(parents=True)
    study = Study("full")
    assert study.estimate(["words"]) == 0
    study.train("words")
    assert caplog.text.count("Not run") == 1 and study.results.rows.empty


def test_bench_keeps_its_keys_and_each_ratio_is_the_right_way_up(monkeypatch):
    import timm

    usual = timm.create_model

    def shallow(name, **options):  # half of DINOv2's layers are still enough to be run in int8
        return usual(name, **options, **{"depth": 6} if "dinov2" in name else {})

    monkeypatch.setattr(timm, "create_model", shallow)

    report = bench(scale=0.02)
    names = ("audit", "audit_of_scores", "metric_frame")
    assert all(report[f"{name}_seconds_over_read_csv"] > 0.5 for name in names)
    assert report["speedup_over_release_extrapolated"] > 20
    assert report["release_step_speedup_over_conv2d"] > 0.2  # a batch of three gains little
    assert report["embedding_dinov2_least_cosine_with_float32"] > 0.99
    assert {"share_of_bare_step", "fine_tuning_share_of_bare_step", "has_int8"} <= set(report)
    assert report["repair_seconds_one_core"] < 30 and report["auto_seconds_one_core"] < 30
    assert 0.2 < report["patch_pass_over_plain_pass"] < 5


def test_contenders_are_timed_in_turn_after_a_warm_up(monkeypatch):
    clock = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    steps = {"slow": lambda: clock.append(3), "fast": lambda: clock.append(1)}
    assert timing.in_turns(steps, torch.device("cpu"), rounds=2, repeats=2) == {
        "slow": 3,
        "fast": 1,
    }
    assert clock == [3, 3, 1, 1] * 3


def test_every_dependency_has_a_pinned_version_within_its_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + sum(project["optional-dependencies"].values(), [])
    _, *lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(name): x for name, x in (line.split("==") for line in lines)}
    for each in map(Requirement, wanted):
        assert each.specifier.contains(pinned[canonicalize_name(each.name)]), each


def test_conda_and_pip_ask_for_the_same_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pip = project["dependencies"] + sum(project["optional-dependencies"].values(), [])
    pip.remove("torch>=2.6")  # conda gets every extra, and ONNX needs a later one
    *conda, through_pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    conda += [name for name in through_pip["pip"] if name != "--editable ."]
    assert {re.sub("^pytorch", "torch", d) for d in conda} == {
        *pip,
        "pip",
        f"python{project['requires-python']}",
    }
