import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def run_all(*arguments, cwd, root=ROOT):
    """Run the script in this environment, so that it installs nothing."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [root / "run_all.sh", *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


def test_every_notebook_runs(
    tmp_path, workspace, make_celeba, make_coco, resnet_weights, monkeypatch
):
    make_celeba(tmp_path / "my data=1" / "celeba")
    make_coco(tmp_path / "my data=1" / "coco")
    impostor = tmp_path / "jupyter" / "kernels" / "python3"
    impostor.mkdir(parents=True)
    (impostor / "kernel.json").write_text('{"argv": ["false"], "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))

    done = run_all(
        "--profile", "tiny", "--data", "my data=1", "--weights", resnet_weights, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "Unbiased accuracy of GMBM at q = 0.99" in done.stdout and "left in all" in done.stdout
    folder = workspace.figures / "tiny"
    tables = [f"table_{n}" for n in [*range(1, 10), *(f"s{n}" for n in range(1, 11))]]
    expected = [f"{name}.{kind}" for name in tables for kind in ("csv", "md", "tex")]
    expected += [
        f"figure_{n}.{kind}" for n in ("1", "2", "s1", "s1a", "s2") for kind in ("png", "pdf")
    ]
    expected += ["claims.md", *(f"report/{path.stem}.html" for path in NOTEBOOKS)]
    assert [name for name in expected if not (folder / name).exists()] == []
    results = pd.read_csv(folder / "results.csv")
    assert set(results["dataset"]) == {"fb-cmnist", "tmp-mnist", "celeba", "coco"}
    assert results["value"].notna().all()
    assert (
        "not run"
        not in (folder / "table_4.md").read_text() + (folder / "table_controls.md").read_text()
    )


def test_photo_notebooks_finish_without_their_data(tmp_path, workspace):
    done = run_all("--profile", "tiny", "--only", "08", "9", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "img_align_celeba.zip" in done.stdout and "val2017.zip" in done.stdout
    assert "not run" in (workspace.figures / "tiny/report/08_celeba.html").read_text()


def test_a_failed_notebook_is_named_and_leaves_nothing_stale(tmp_path, workspace):
    copy = tmp_path / "a checkout"
    for name in ("gmbm_utils", "notebooks"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    broken = copy / "notebooks" / "11_theory.ipynb"
    broken.write_text(broken.read_text().replace("import pandas as pd", "1 / 0"))
    stale = workspace.figures / "tiny/report/11_theory.html"
    stale.parent.mkdir(parents=True)
    stale.touch()
    done = run_all("--profile", "tiny", "--only", "11", cwd=tmp_path, root=copy)
    assert done.returncode == 1 and "11_theory.ipynb failed. ZeroDivisionError" in done.stderr
    assert not stale.exists() and "Unbiased" not in done.stdout


@pytest.mark.parametrize(
    "arguments",
    ["--profil full", "--profile fast", "--seeds 0", "--only 99", "--data nowhere", "tests"],
)
def test_a_mistyped_option_is_refused_before_anything_runs(arguments, tmp_path, workspace):
    done = run_all(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and arguments.split()[-1] in done.stderr
    assert not workspace.figures.exists()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_have_one_parameters_cell_and_no_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", []) for cell in cells) == 1
    assert not any(cell.get("outputs") for cell in cells)
