"""A researcher's own method, dataset and backbone, and the one path from an image to its logits."""

import importlib
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image
from pytest import approx
from safetensors.torch import load_file
from scipy.special import softmax

import gmbm_utils
from gmbm_utils import Dataset, Study, comparison, fit, predict, register_dataset
from gmbm_utils.cli import main, run_all
from gmbm_utils.engine.core.files import file_digest
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework import registry
from gmbm_utils.engine.training.keys import code_name
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError
from gmbm_utils.study.report.tables import table
from gmbm_utils.tools.model.folder import load_model

DOCS = Path(__file__).parents[2] / "docs"
SPECTRAL = """
import torch.nn.functional as F
from gmbm_utils import Method, Study, register_method

@register_method("spectral", title="Spectral decoupling")
class Spectral(Method):
    def forward(self, batch):
        logits = self.classifier(batch.inputs)
        return {"loss": F.cross_entropy(logits, batch.labels) + 0.1 * logits.square().mean()}
"""


pytestmark = pytest.mark.usefixtures("own_registries")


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
        float(rows[name]) > 0
        for name in ("ERM with the sampler", "Spectral decoupling", "GMBM (weight=1.0)")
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
    assert list(fitted.audit.models) == ["erm", "spectral"]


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
        return code_name("spectral")

    first = key("first", SPECTRAL)
    assert (
        key("moved", SPECTRAL.replace("        logits =", "        # why\n        logits ="))
        == first
    )
    assert key("edited", SPECTRAL.replace("0.1", "0.2")) != first


def test_a_method_in_a_notebook_trains_in_workers_and_again_when_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("GMBM_WORKERS", "2")
    monkeypatch.setenv("JUPYTER_PATH", "")
    run_all._use_this_python(tmp_path)
    train = """
from gmbm_utils.study.report.tables import table
from gmbm_utils.engine.training import costs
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


EDITS = {
    "module": "criterion = nn.CrossEntropyLoss(label_smoothing=0.1)",
    "own module": "class Own(nn.Module):\n  def __init__(self, x):\n    super().__init__()\n"
    "    self.x = nn.Parameter(torch.tensor(x))\ncriterion = Own(0.1)",
    "own code": "class Own(nn.Module):\n  def forward(self): return 0.1\ncriterion = Own()",
    "namespace": "criterion = SimpleNamespace(inner=SimpleNamespace(weight=0.1))",
    "frame": "criterion = pd.DataFrame({'name': ['a'], 'weight': [0.1]})",
    "library function": "criterion = F.relu if 0.1 < 0.5 else F.gelu",
    "bound method": "criterion = nn.Dropout(0.1).forward",
    "closure": "criterion = (lambda w: torch.no_grad()(lambda: w))(0.1)",
}
IMPORTS = "import torch, pandas as pd\nfrom torch import nn\nfrom types import SimpleNamespace\n"
USES_CRITERION = SPECTRAL.replace(
    "        logits =", "        assert criterion is not None\n        logits ="
)


@pytest.mark.parametrize("edit", EDITS)
def test_editing_a_value_that_a_method_reads_changes_its_key(edit, import_text):
    def key(name, value):
        import_text(name, f"{IMPORTS}{USES_CRITERION}\n{EDITS[edit].replace('0.1', value)}\n")
        return code_name("spectral")

    assert key("first", "0.1") == key("again", "0.1") != key("edited", "0.9")


@pytest.mark.parametrize("decorator", ["", "@dataclass(frozen=True)"])
def test_editing_an_option_with_no_annotation_changes_the_key(decorator, import_text):
    def key(name, value):
        options = f"    {decorator}\n    class Options(Method.Options):\n        weight = {value}\n"
        import_text(name, f"from dataclasses import dataclass\n{SPECTRAL}\n{options}")
        return code_name("spectral")

    assert key("first", 1) == key("again", 1) != key("edited", 2)


def test_a_forward_that_returns_a_bare_tensor_is_told_what_to_return(import_text):
    import_text("mine", SPECTRAL.replace('{"loss": ', "(").replace(".mean()}", ".mean())"))
    with pytest.raises(InputError, match="must return a dictionary"):
        Study("tiny").run("spectral")


def test_a_library_is_only_named_wherever_pip_put_it(import_text, tmp_path, monkeypatch):
    (site := tmp_path / "cluster-module/helper-1.0.dist-info").mkdir(parents=True)
    (site.parent / "helper.py").write_text("handle = (x for x in '')\ndef help(): return handle")
    monkeypatch.syspath_prepend(site.parent)
    import_text("mine", f"{USES_CRITERION}\nfrom helper import help as criterion\n")
    assert code_name("spectral") == code_name("spectral")


def test_a_global_that_shares_a_locals_name_changes_nothing(import_text):
    import_text("first", SPECTRAL)
    before = code_name("spectral")
    import_text("second", SPECTRAL + "\nlogits, batch, labels = 1, (x for x in ''), 3\n")
    assert code_name("spectral") == before


def test_what_cannot_be_digested_trains_afresh_with_a_note(import_text, caplog):
    import_text("mine", f"{USES_CRITERION}\ncriterion = (x for x in '')\n")
    study = Study("tiny")
    first, second = study.run("spectral"), study.run_many(["spectral"])["spectral"][0]
    assert first.folder != second.folder and first.is_finished() and second.is_finished()
    assert "uses criterion" in caplog.text and "(code not checked)" in str(
        comparison(study.results)
    )


def test_rows_of_a_methods_older_code_are_marked(import_text):
    def titles():
        return comparison(study.results).frame["Method"].tolist()

    import_text("first", SPECTRAL)
    study = Study("tiny", seeds=2)
    study.run_many(["erm", "spectral"])
    import_text("edited", SPECTRAL.replace("0.1", "0.2"))
    study.run("spectral")
    assert titles() == ["ERM with the sampler", "Spectral decoupling (older code)"]
    study.run("spectral", seed=1)
    assert titles() == ["ERM with the sampler", "Spectral decoupling"]


def test_a_registered_dataset_owns_its_size_recipe_and_columns_and_hides_its_test_rows():
    shift = [0]

    def own(recipe, network):
        return replace(recipe, batch_size=16)

    @register_dataset("mine", size=32, recipe=own, columns={"bias_1": "Tint"})
    def load(spec, workspace):
        labels = (np.arange(100) + shift[0]) % 2
        images = np.random.default_rng(0).integers(0, 255, (100, 40, 40, 3), np.uint8)
        return Dataset.from_arrays(images, labels, np.arange(100) // 2 % 2, np.arange(100) >= 80)

    study = Study("tiny")
    assert study.dataset("mine").images.array.shape == (100, 32, 32, 3)
    assert study.run("erm", "mine").spec.recipe.batch_size == 16
    assert "Tint unbiased" in comparison(study.results, "mine").frame
    trial = load_dataset(study.setup("mine").with_data(development=True).base.data, study.workspace)
    assert sorted([*trial.train.rows, *trial.test.rows]) == list(range(80))
    shift[0] = 1
    assert study.dataset("mine").train.labels[0] == 1
    assert comparison(study.results, "mine").frame["Method"][0].endswith("(older data)")


def test_a_registered_dataset_names_its_attributes_and_the_sampler_is_named_once():
    @register_dataset("mine", columns={"tint": "Tint"})
    def load(spec, workspace):
        rows = np.arange(100)
        images = np.random.default_rng(0).integers(0, 255, (100, 28, 28, 3), np.uint8)
        biases = {"tint": rows // 2 % 2, "mark": rows // 4 % 2}
        return Dataset.from_arrays(images, rows % 2, biases, rows >= 80)

    study = Study("tiny")
    study.run("erm-sampler", "mine")
    (row,) = comparison(study.results, "mine").frame.to_dict("records")
    assert row["Method"] == "ERM with the sampler" and row["Tint unbiased"] != "not run"


def test_options_reach_a_method_and_idle_ones_are_named(skewed, tmp_path, capsys):
    table, vectors = skewed(120)
    table.to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "x.npy", vectors)
    command = ["fit", str(tmp_path / "t.csv"), "--embeddings", str(tmp_path / "x.npy")]
    command += ["--out", str(tmp_path / "m"), *"--label y --bias a --epochs 1 --overwrite".split()]
    command += ["--method", "gmbm"]
    assert (
        main([*command, *"--option weight=3 --option fusion=mean --option detach=true".split()])
        == 0
    )
    options = load_model(tmp_path / "m").config["options"]
    assert (options["gsft"]["weight"], options["abil"]["fusion"]) == (3, "mean")
    assert "Warning: --option detach=True has no effect" in (tmp_path / "m/README.md").read_text()
    assert main([*command, "--option", "wieght=3"]) == 2 and "weight" in capsys.readouterr().err
    given = {"epochs": 3, "learning_rate": 0.1, "skip_unreadable": True}
    checks = fit(
        table, "image", "y", "a", embeddings=vectors, method="dfr", check_only=True, **given
    ).checks
    assert {x.facts["name"] for x in checks if x.kind == "unused_option"} == set(given)


def test_a_message_names_an_option_as_its_reader_would_write_it(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("y,p,g\n0,0,\n")
    assert (
        main(["audit", str(tmp_path / "t.csv"), *"--label y --prediction p --bias g".split()]) == 2
    )
    assert "pass --drop-blank to" in capsys.readouterr().err
    with pytest.raises(InputError, match="pass `drop_blank=True` to"):
        gmbm_utils.audit(tmp_path / "t.csv", "y", "p", "g")


VARIANTS = """
from gmbm_utils import GMBM, register_method

@register_method("same")
class Same(GMBM):
    def fuse(self, features, bias_features, weights):
        return super().fuse(features, bias_features, weights)

@register_method("other-fusion")
class OtherFusion(GMBM):
    def attention(self, features, bias_features):
        return -super().attention(features, bias_features)

@register_method("other-penalty")
class OtherPenalty(GMBM):
    def penalty(self, features, bias_features, gradient):
        return 1 + super().penalty(features, bias_features, gradient)
"""


def test_a_variant_of_gmbm_changes_just_the_stage_that_it_overrides(import_text, skewed, tmp_path):
    import_text("variants", VARIANTS)
    study = Study("tiny")

    def losses(method):
        return np.array([x.history["loss"].iloc[-1] for x in study.run(method).stages()])

    usual = losses("gmbm")
    assert losses("same") == approx(usual) and (losses("other-fusion") != usual).all()
    assert losses("other-penalty") == approx(usual + [0, 2 * 0.01], abs=1e-4)
    assert "other-fusion" in set(table(3, study.results).frame["Method"])
    rows, vectors = skewed(120)
    options = {"embeddings": vectors, "method": "other-fusion", "epochs": 1}
    assert "other-fusion" in fit(rows, "image", "y", "a", tmp_path / "m", **options).audit.models


def test_an_edit_to_the_small_module_trains_again_and_a_comment_does_not(tmp_path):
    copy = shutil.copytree(Path(gmbm_utils.__file__).parent, tmp_path / "gmbm_utils") / "losses.py"
    text, edits = re.subn(
        r"(def fuse\(.*?return \w+) \+ ", r"\1 - ", copy.read_text(), count=1, flags=re.S
    )
    ask = "from gmbm_utils.engine.training.keys import code_name; print(code_name('abil'))"

    def name_after(source):
        copy.write_text(source)
        return subprocess.check_output(
            [sys.executable, "-Bc", ask], cwd=tmp_path, text=True
        ).strip()

    assert name_after("# A remark.\n" + copy.read_text()) == code_name("abil")
    assert edits == 1 and name_after(text) != code_name("abil")


def test_a_dataset_that_shrinks_replaces_its_scores():
    study, rng = Study("tiny"), np.random.default_rng(0)
    for n in (200, 170):
        images, y = rng.integers(255, size=(n, 28, 28, 3), dtype=np.uint8), np.arange(n) % 2
        rows = Dataset.from_arrays(images, y, y, is_test=np.arange(n) < 40)
        register_dataset("mine")(lambda spec, workspace, rows=rows: rows)
        Study("tiny").run("erm", "mine")
    assert set(study.results.rows["n_train"]) == {130}


def test_the_api_page_lists_exactly_what_is_offered():
    page = (DOCS / "api.md").read_text("utf-8")
    rows = re.findall(r"^\|.*", page, re.M)
    listed = set(re.findall(r"`(\w+)`", " ".join(rows)))
    assert listed == set(gmbm_utils.__all__) and len(listed) < 60
    assert all(getattr(gmbm_utils, name) for name in listed)


def test_a_mistyped_option_names_the_valid_ones():
    with pytest.raises(InputError, match="cannot be 'wieght'.*weight, second_weight"):
        Study("tiny").run("gmbm", wieght=1.0)


@pytest.mark.parametrize("method", sorted(set(registry.offered()) - {"gating"}))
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
    stored = load_file(fitted.folder / "model.safetensors")["head.weight"]
    # After one step, the twin that calibrates can have the same head.
    whole = (r for r in runs if r.record["n_train"] == 48 - len(fitted.held_out))
    run = next(r for r in whole if torch.equal(r.classifier().head.weight, stored))
    paths = sorted(fitted.held_out, key=file_digest)  # the order of a run's rows
    inputs = torch.stack([model.preprocess(Image.open(path)) for path in paths])
    calibration = model.config["calibration"]
    expected = softmax(calibration["scale"] * run["logits"] + calibration["offsets"], axis=1)
    assert model(inputs).softmax(1).detach().numpy() == approx(expected, abs=1e-4)
    assert predict(fitted.folder, paths).iloc[:, 2:].to_numpy() == approx(expected, abs=1e-4)


@pytest.mark.parametrize("page", ["own-model", "architecture", "api", "extending"])
def test_the_docs_examples_run(page, import_text, pictures, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S)
    pictures(60).rename(tmp_path / "photos.csv")
    monkeypatch.chdir(tmp_path)
    assert blocks
    import_text(f"{page}_examples", "\n".join(blocks).replace('"quick"', '"tiny"'))


def test_help_loads_no_torch_and_run_all_only_the_standard_library():
    code = (
        "import sys, contextlib; import gmbm_utils.cli.run_all; from gmbm_utils.cli import main\n"
        "for words in ([], ['fit'], ['discover']):\n"
        "    with contextlib.suppress(SystemExit): main([*words, '--help'])\n"
        "assert not {'torch', 'numpy', 'pandas'} & set(sys.modules)"
    )
    assert "--embeddings" in subprocess.check_output([sys.executable, "-c", code], text=True)
