import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from gmbm_utils import audit
from gmbm_utils.cli import main
from gmbm_utils.cli.run_all import _only_shown
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.engine.training.cache import train
from gmbm_utils.errors import InputError
from gmbm_utils.study.report import notebook_outputs

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PROSE = """() => {
    const main = document.querySelector("main").cloneNode(true);
    main.querySelectorAll("pre, code, style, script").forEach(element => element.remove());
    return main.textContent;
}"""


def run_all(*arguments, cwd, root=ROOT):
    """Run the script in this environment, so that it installs nothing."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [root / "run_all.sh", *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


def copy_checkout(copy):
    for name in ("gmbm_utils", "notebooks", "figures/full"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    return copy


def follow_the_try_line(path):
    """Edit a notebook as its last line says: set a parameter, change some code, or run more."""
    notebook = nbformat.read(path, 4)
    advice = notebook.cells[-1].source.partition("**Try:** ")[2]
    first, *rest = (cell for cell in notebook.cells if cell.cell_type == "code")
    steps = re.findall(r"\b(set|change|run) `(.+?)`(?: to `(.+?)`)?", advice)
    assert steps, path.name
    for verb, code, replacement in steps:
        if verb == "set":
            line = rf"^{code.split()[0]} = .*"
            first.source, count = re.subn(line, code, first.source, flags=re.M)
            assert count == 1, path.name
        elif verb == "change":
            (cell,) = (cell for cell in rest if code in cell.source)
            assert cell.source.count(code) == 1, path.name
            cell.source = cell.source.replace(code, replacement)
        else:
            notebook.cells.append(nbformat.v4.new_code_cell(code))
    nbformat.write(notebook, path)


def printed(path):
    outputs = (x for cell in nbformat.read(path, 4).cells for x in cell.get("outputs", []))
    return "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs)


def test_every_notebook_runs(
    tmp_path, workspace, make_celeba, make_coco, resnet_weights, monkeypatch
):
    """Each runs with its "Try" line followed to the letter, since a second pass is too slow."""
    copy = copy_checkout(tmp_path / "checkout")
    for path in NOTEBOOKS:
        follow_the_try_line(copy / "notebooks" / path.name)
    make_celeba(tmp_path / "my data=1" / "celeba")
    make_coco(tmp_path / "my data=1" / "coco")
    impostor = tmp_path / "jupyter" / "kernels" / "python3"
    impostor.mkdir(parents=True)
    (impostor / "kernel.json").write_text('{"argv": ["false"], "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("GMBM_WORKERS", "1")  # starting workers takes longer than such runs

    options = "--profile", "tiny", "--data", "my data=1", "--weights", resnet_weights
    done = run_all(*options, cwd=tmp_path, root=copy)
    assert done.returncode == 0, done.stderr
    said = ["in all", "gmbm seed 0: unbiased", "badd seed 0: unbiased", "[22/22] 12_tables"]
    assert (places := [done.stdout.index(words) for words in said]) == sorted(places)
    folder = workspace.figures / "tiny"
    tables = [f"table_{n}" for n in [*range(1, 10), *(f"s{n}" for n in range(1, 11))]]
    expected = [f"{name}.{kind}" for name in tables for kind in ("csv", "md", "tex")]
    expected += [
        f"figure_{n}.{kind}" for n in ("1", "2", "s1", "s1a", "s2") for kind in ("png", "pdf")
    ]
    expected += ["claims.md", *(f"report/{path.stem}.html" for path in NOTEBOOKS)]
    assert [name for name in expected if not (folder / name).exists()] == []
    results = pd.read_csv(folder / "results.csv")
    digits = {"fb-cmnist", "tmp-mnist", "biased-mnist", "multi-color-mnist"}
    streams = {"changing-stream", "steady-stream"}
    digits |= {"shortcuts-2", "shortcuts-4", "shortcuts-6"}
    assert set(results["dataset"]) == digits | streams | {"celeba", "celeba-tuned", "coco"}
    assert results["value"].notna().all()
    assert "not run" not in "".join((folder / f"table_{n}.md").read_text() for n in (4, "gsft"))
    assert (folder / "claims.md").read_text().startswith("# The tiny profile gives no verdicts")
    assert "Committed (full)" in (folder / "report/26_extra_photographs.html").read_text()
    assert "This run" in (folder / "report/index.html").read_text()
    assert "jupyter.widget" not in (folder / "report/00_explore.html").read_text()
    promised = {
        "02": "the weights are tensor([0.2689, 0.7311])",
        "10": "100.0",
        "12": r"\label{tab:gmbm-3}",
        "21": "logit-adjustment",
        "26": "aligned: 0.69\nconflicting: 0.69",
    }
    for number, words in promised.items():
        assert words in printed(next(folder.glob(f"report/{number}_*.ipynb")))


@pytest.mark.parametrize(("number", "caption"), [("06", "Table 4."), ("07", "Table 5.")])
def test_the_photograph_notebooks_show_no_empty_cell_of_their_tables(number, caption):
    stored = next(x for x in NOTEBOOKS if x.name.startswith(number)).read_text("utf-8")
    assert caption in stored and "not run" not in stored


def test_the_papers_notebooks_come_first_with_no_gaps_and_end_with_the_tables():
    papers = [path.stem for path in NOTEBOOKS if "_extra_" not in path.name]
    assert [int(name[:2]) for name in papers] == list(range(len(papers)))
    assert NOTEBOOKS[len(papers) - 1].stem == papers[-1] == "12_tables_and_figures"


def test_a_quick_run_executes_an_addition_only_once_it_is_edited(tmp_path):
    edited = tmp_path / NOTEBOOKS[-1].name
    edited.write_text(NOTEBOOKS[-1].read_text("utf-8").replace("import ", "import  "), "utf-8")
    assert _only_shown([*NOTEBOOKS, edited], "quick") == NOTEBOOKS[13:]
    assert _only_shown(NOTEBOOKS, "full") == []


def test_the_first_notebooks_cells_agree_with_the_module(monkeypatch):
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)  # it would outlast the test
    for path in NOTEBOOKS[1:5]:
        scope = run(path.name, profile="tiny")
    assert scope["scores"]["Perfect"]["SBA"] == 0 and scope["check"]


def test_a_percentage_for_q_is_refused_before_anything_is_saved(workspace):
    with pytest.raises(AssertionError, match="q is a share"):
        run("01_fb_cmnist.ipynb", profile="tiny", q=99)
    assert not list(workspace.store.rglob("*.pt"))


def test_a_users_audit_stays_out_of_the_site_when_the_examples_cell_is_skipped(tmp_path):
    cells = nbformat.read(ROOT / "notebooks/22_extra_audit_your_model.ipynb", 4).cells
    scope = run("22_extra_audit_your_model.ipynb", profile="tiny")
    scope["example"].to_csv(tmp_path / "mine.csv", index=False)
    scope["table"] = tmp_path / "mine.csv"
    for cell in cells[5:]:
        exec(cell.source if cell.cell_type == "code" else "", scope)
    assert scope["page"] == tmp_path / "audit/audit.html"


def test_the_site_builds_from_what_is_committed_and_keeps_a_users_files(
    tmp_path, browser_page, monkeypatch
):
    clone = tmp_path / "clone"
    for name in ("notebooks", "figures/full", "docs"):
        shutil.copytree(ROOT / name, clone / name)
    (clone / "data").mkdir()
    for name in ("run_all.sh", "data/README.md"):
        shutil.copy(ROOT / name, clone / name)
    for words in ("init", "add .", "-c user.name=t -c user.email=t@example.org commit -m all"):
        subprocess.run(["git", *words.split()], cwd=clone, check=True, capture_output=True)
    used = clone / "notebooks/22_extra_audit_your_model.ipynb"
    used.write_text(used.read_text("utf-8").replace("background", "my patients"), "utf-8")
    monkeypatch.setattr("gmbm_utils.engine.core.workspace._CHECKOUT", clone)
    assert main(["site", "--out", str(tmp_path / "site")]) == 0
    assert "my patients" not in (tmp_path / f"site/{used.stem}.html").read_text("utf-8")
    check_site(tmp_path / "site", browser_page)
    shown = (tmp_path / "site/gallery.html").read_text("utf-8")
    assert all(f'href="{x}"' in shown for x in ("table_3.tex", "figure_1.pdf", "manual-audit.html"))
    assert "<title>Table S7. " in (tmp_path / "site/table_s7.html").read_text("utf-8")
    browser_page.goto((tmp_path / "site/index.html").as_uri())
    assert browser_page.locator("h1").bounding_box()["y"] < 150
    browser_page.locator("nav summary").press("Enter")
    assert browser_page.locator("nav a").last.is_visible()
    (tmp_path / "index.html").write_text("mine")
    assert main(["site", "--out", str(tmp_path)]) == 2


def test_an_audits_chart_still_reads_without_its_styles_and_drawings(browser_page):
    rows = pd.DataFrame({"y": [0, 1] * 20, "guess": [0, 1, 0, 0] * 10, "site": list("aabb") * 10})
    html = audit(rows, "y", "guess", "site")._repr_html_()
    browser_page.set_content(re.sub(r"<(style|script|svg).*?</\1>", "", html, flags=re.S))
    lines = browser_page.inner_text("table.plot").splitlines()
    assert "y = 1, site = b\t10" in "\n".join(lines[:4])
    lowest, *_, highest = (x.bounding_box() for x in browser_page.locator(".dot").all())
    assert lowest["width"] == 8 and highest["x"] - lowest["x"] > 100


def test_an_audits_chart_reads_in_a_dark_theme(browser_page):
    rows = pd.DataFrame({"y": [0, 1] * 20, "guess": [0, 1, 0, 0] * 10, "site": list("aabb") * 10})
    theme = "<style>.lab table { color: white }</style>"
    browser_page.set_content(
        f"<div class=lab>{audit(rows, 'y', 'guess', 'site')._repr_html_()}</div>{theme}"
    )
    colour = browser_page.locator("td.name").last.evaluate("x => getComputedStyle(x).color")
    assert colour == "rgb(26, 26, 26)"


def test_a_run_shows_its_method_settings_and_scores(tiny, dataset, workspace):
    run = train(tiny.gmbm(weight=2.0), dataset, workspace)
    accuracy = 100 * (run["labels"] == run["predictions"]).mean()
    assert all(x in repr(run) for x in ("abil then gsft", "weight=2.0", f"accuracy {accuracy:.1f}"))


def check_site(report, page):
    pages = [path for path in report.glob("*.html") if not path.name.startswith(("audit", "table"))]
    assert len(pages) == len(NOTEBOOKS) + len([*ROOT.glob("docs/*.md")]) + 4
    page.set_viewport_size({"width": 390, "height": 800})
    for path in pages:
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)"), path
        assert "No description has been provided" not in page.content(), path
        assert not re.search(r"\$|\\[a-z]{3,}", page.evaluate(PROSE)), path
        assert page.locator("body > nav a").count() == len(pages)
        for link in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
            file, _, anchor = link.partition("#")
            assert link.startswith("https://") or (report / (file or path.name)).exists(), link
            assert file or page.locator(f"[id='{anchor}']").count(), link
    page.goto((report / "index.html").as_uri())
    assert "reproduction report" in page.locator("h1").inner_text()
    page.goto((report / "02_abil.html").as_uri())
    assert page.locator("math").count() > 3 and not page.faults


def run(name, **parameters):
    cells = json.loads((ROOT / "notebooks" / name).read_text(encoding="utf-8"))["cells"]
    first, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(first, scope := {"display": print})
    scope.update(parameters)
    for source in rest:
        exec(source, scope)
    return scope


def test_the_repair_notebook_takes_saved_weights_and_leaves_batch_norm_alone(
    pictures, dinov2, briefly, tmp_path
):
    import timm
    import torch
    from safetensors.torch import load_file, save_file
    from torchvision.transforms.functional import to_tensor

    rows = pd.read_csv(pictures(300, agreement=0.85))
    for file, label in zip(rows["file"], rows["y"], strict=True):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        (tmp_path / file).rename(tmp_path / f"photos/{label}/{file}")
    torch.manual_seed(0)
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    save_file(state, tmp_path / "mine.safetensors")
    mine = {"model": tmp_path / "mine.safetensors", "images": tmp_path / "photos"}
    with pytest.raises(InputError, match="set `architecture`"):
        run("23_extra_repair_your_model.ipynb", **mine)
    mine |= {"architecture": "test_resnet", "classes": ["0", "1"]}
    with pytest.raises(InputError, match="preprocess"):
        run("23_extra_repair_your_model.ipynb", **mine)
    mine["preprocess"] = to_tensor
    scope = run("23_extra_repair_your_model.ipynb", **mine, ticked=["shortcut_1"])
    assert all(torch.equal(x, state[name]) for name, x in scope["module"].state_dict().items())
    repaired = load_file(tmp_path / "repair/repaired/model.safetensors")
    changed = {name for name, x in state.items() if not torch.equal(x, repaired[name])}
    assert changed == {"fc.weight", "fc.bias"} and scope["found"].maps["shortcut_1"]


def test_the_own_data_notebooks_work_twice_on_a_users_table(pictures, tmp_path):
    mine = {"table": pictures(48), "label": "y", "biases": ["mark"], "backbone": "small"}
    for folder in ("model", "model-2"):
        fitted = run("21_extra_fit_your_images.ipynb", **mine, options={"epochs": 1})["fitted"]
        assert fitted.folder == tmp_path / folder and "auto" in fitted.audit.models
    with pytest.raises(InputError, match="pass `overwrite = True`"):
        run("21_extra_fit_your_images.ipynb", **mine, out=fitted.folder)
    checked = run("21_extra_fit_your_images.ipynb", **mine, options={"check_only": True})["fitted"]
    assert checked.audit is None
    twice = run(
        "21_extra_fit_your_images.ipynb", **mine, seeds=2, method="erm", options={"epochs": 1}
    )
    assert "over 2 seeds" in str(twice["fitted"])
    mine |= {"table": fitted.folder / "predictions.csv", "predictions": ["prediction"]}
    first, second = (run("22_extra_audit_your_model.ipynb", **mine) for _ in range(2))
    assert first["result"].to_dict()["n"] == 12 and first["page"] != second["page"]


def test_a_photo_notebook_finishes_without_its_data(tmp_path, workspace):
    done = run_all("--profile", "tiny", "--only", "6", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "img_align_celeba.zip" in done.stdout
    assert "This run (tiny)" not in (workspace.figures / "tiny/report/06_celeba.html").read_text()


def test_a_failed_notebook_is_named_and_leaves_nothing_stale(tmp_path, workspace):
    copy = copy_checkout(tmp_path / "a checkout")
    broken = copy / "notebooks" / "10_theory.ipynb"
    broken.write_text(broken.read_text().replace("import pandas as pd", "1 / 0"))
    stale = workspace.figures / "tiny/report/10_theory.html"
    stale.parent.mkdir(parents=True)
    stale.touch()
    slow = copy / "notebooks" / "01_fb_cmnist.ipynb"
    slow.write_text(
        slow.read_text().replace("bench = Workbench(", "__import__('time').sleep(600); (")
    )
    numbers = ["1", "10"] if cores() > 1 else ["10"]
    done = run_all("--profile", "tiny", "--only", *numbers, cwd=tmp_path, root=copy)
    assert done.returncode == 1 and "10_theory.ipynb failed. ZeroDivisionError" in done.stderr
    assert [path.name for path in stale.parent.iterdir()] == ["failed_10_theory.ipynb"]
    assert "Unbiased" not in done.stdout and len(done.stderr.splitlines()) == 2


@pytest.mark.parametrize(
    "arguments",
    ["--profil full", "--profile fast", "--seeds 0", "--only 99", "--data nowhere", "tests"],
)
def test_a_mistyped_option_is_refused_before_anything_runs(arguments, tmp_path, workspace):
    done = run_all(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and arguments.split()[-1] in done.stderr
    assert not workspace.figures.exists()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_small_and_its_outputs_match_its_cells(path, tmp_path):
    text = path.read_text(encoding="utf-8")
    cells = json.loads(text)["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", []) for cell in cells) == 1
    assert notebook_outputs.is_current(path), "Run ./run_all.sh --store-outputs"
    modules = set(re.findall(r"from gmbm_utils\.([\w.]+) import", text))
    allowed = {"study.inside", "study.show", "digits", "losses", "metrics", "models", "nn"}
    is_the_papers = "01" <= path.stem < "13"
    assert modules <= (allowed if is_the_papers else allowed | {"study.additions"})
    assert len(text) < 700_000 and str(ROOT) not in text
    assert '"stderr"' not in text
    (tmp_path / "edited.ipynb").write_text(text.replace("import ", "import  "), "utf-8")
    assert not notebook_outputs.is_current(tmp_path / "edited.ipynb")
