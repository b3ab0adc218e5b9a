"""A researcher's own method, dataset and backbone, and the one path from an image to its logits."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from pytest import approx

from gmbm_utils import Study, _run_all, fit, predict
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import file_digest
from gmbm_utils.datasets import BENCHMARKS
from gmbm_utils.framework import registry
from gmbm_utils.methods import METHODS
from gmbm_utils.models import normalise
from gmbm_utils.own_data.export.model_folder import load_model
from gmbm_utils.report.tables import table
from gmbm_utils.training.keys import code_digest
from gmbm_utils.training.runs import Run

DOCS = Path(__file__).parents[1] / "docs"
SPECTRAL = """
import torch.nn.functional as F
from gmbm_utils import Method, Study, register_method

@register_method("spectral", title="Spectral decoupling")
class Spectral(Method):
    def forward(self, batch):
        logits = self.classifier(batch.inputs)
        return {"loss": F.cross_entropy(logits, batch.labels) + 0.1 * logits.square().mean()}
"""


@pytest.fixture(autouse=True)
def _keep_the_registries():
    before = [(registry, dict(registry)) for registry in (METHODS, BENCHMARKS)]
    yield
    for each, contents in before:
        each.clear()
        each.update(contents)


@pytest.fixture
def import_text(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module(name)

    return load


def test_a_method_in_one_file_reaches_the_tables_and_fit(import_text, pictures, tmp_path):
    import_text("mine", SPECTRAL)
    study = Study("tiny")
    study.run("erm"), study.run("spectral"), study.run("gmbm", weight=1.0)
    rows = table(3, study.results).frame.set_index("Method")["q = 0.99"]
    assert all(
        float(rows[name]) > 0 for name in ("ERM", "Spectral decoupling", "GMBM (weight=1.0)")
    )
    fitted = fit(
        pictures(),
        "file",
        "y",
        "mark",
        tmp_path / "m",
        method="spectral",
        backbone="small",
        epochs=1,
    )
    assert list(fitted.audit.models) == ["spectral"]


@pytest.mark.parametrize("reads", [True, False])
def test_a_method_gets_validation_rows_if_it_asks(import_text, skewed, reads):
    import_text("mine", f"{SPECTRAL}\n    reads_validation = {reads}\n")
    rows, vectors = skewed(200)
    rows.loc[:19, "split"] = "validation"
    options = {"method": "spectral", "embeddings": vectors, "split": "split", "check_only": True}
    checks = fit(rows, "image", "y", "a", **options).checks
    assert ("20 validation rows are not used by this method." in checks) != reads


def test_an_edit_changes_the_key_but_a_comment_or_a_move_does_not(import_text):
    def key(name, text):
        import_text(name, text)
        return code_digest("spectral")

    first = key("first", SPECTRAL)
    assert (
        key("moved", SPECTRAL.replace("        logits =", "        # why\n        logits ="))
        == first
    )
    assert key("edited", SPECTRAL.replace("0.1", "0.2")) != first


def test_a_method_in_a_notebook_trains_in_workers_and_again_when_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("GMBM_WORKERS", "2")
    monkeypatch.setenv("JUPYTER_PATH", "")
    _run_all._use_this_python(tmp_path)
    train = """
from gmbm_utils.report.tables import table
from gmbm_utils.training import costs
costs.training_seconds = lambda *_: 100  # worth starting workers for
study = Study("tiny", seeds=2)
first = study.run_many(["erm", "spectral"])["spectral"][0]
print(table("headline", study.results))
"""
    again = 'assert study.run("spectral").history["loss"][1] != first.history["loss"][1]'
    sources = [SPECTRAL, train, SPECTRAL.replace("0.1", "5"), again]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, kernel_name="python3", timeout=240).execute()
    shown = "".join(output.get("text", "") for output in notebook.cells[1].outputs)
    assert "Processes: 2" in shown and re.search(r"Spectral decoupling .* \d+\.\d ± ", shown)


def test_a_mistyped_option_names_the_valid_ones():
    with pytest.raises(InputError, match="cannot be 'wieght'.*weight, second_weight"):
        Study("tiny").run("gmbm", wieght=1.0)


@pytest.mark.parametrize("method", registry.offered())
def test_training_the_run_the_export_and_predict_give_the_same_logits(
    method, pictures, tmp_path, workspace
):
    source = pictures(48)
    fitted = fit(
        source,
        "file",
        "y",
        "mark",
        tmp_path / "m",
        method=method,
        backbone="small",
        size=28,
        epochs=1,
    )
    model = load_model(fitted.folder)
    runs = [Run(path.parent) for path in workspace.runs.glob("*/run.json")]
    (run,) = [
        r
        for r in runs
        if torch.equal(r.classifier().head.weight, model.head.weight)
        and r.spec.method == list(model.config["options"])[-1]
    ]
    paths = sorted(fitted.held_out, key=file_digest)  # the order of a run's rows
    pixels = torch.from_numpy(np.stack([model.read(path) for path in paths]))
    with torch.no_grad():
        for logits in (run.classifier()(normalise(pixels, run.spec.network)), model(pixels)):
            assert logits.numpy() == approx(run["logits"], abs=1e-4)
    expected = torch.from_numpy(run["logits"]).softmax(1).numpy()
    assert predict(fitted.folder, paths).iloc[:, 2:].to_numpy() == approx(expected, abs=1e-4)


@pytest.mark.parametrize("page", ["architecture", "api", "extending"])
def test_the_docs_examples_run(page, import_text, pictures, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S)
    pictures(60).rename(tmp_path / "photos.csv")
    monkeypatch.chdir(tmp_path)
    assert blocks
    import_text(f"{page}_examples", "\n".join(blocks).replace('"quick"', '"tiny"'))


def test_help_loads_no_torch_and_run_all_only_the_standard_library():
    code = (
        "import sys, contextlib; import gmbm_utils._run_all; from gmbm_utils.cli import main\n"
        "for words in ([], ['fit'], ['discover']):\n"
        "    with contextlib.suppress(SystemExit): main([*words, '--help'])\n"
        "assert not {'torch', 'numpy', 'pandas'} & set(sys.modules)"
    )
    assert "--embeddings" in subprocess.check_output([sys.executable, "-c", code], text=True)
