"""The fast paths give what the plain ones do. Nothing here is timed."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn

from gmbm_utils import InputError, Preprocessing, audit, embed, fit, predict, register_backbone
from gmbm_utils.core.dataset import refine_groups
from gmbm_utils.core.files import digest
from gmbm_utils.models import devices, precision
from gmbm_utils.models.embeddings import Embedder
from gmbm_utils.tools.data import table_files
from gmbm_utils.tools.data import tables as reader
from gmbm_utils.tools.model import decision
from gmbm_utils.tools.model.folder import load_model

CPU = torch.device("cpu")


@pytest.fixture
def int8(monkeypatch):
    """Force the path, whatever this CPU has and however small the module."""
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(precision, "has_int8", lambda: True)
    monkeypatch.setattr(precision, "_FEWEST_LINEAR_WEIGHTS", 0)
    monkeypatch.setattr(precision, "_SLOWEST", np.inf)


def layers():
    torch.manual_seed(0)
    pooled = [nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    return nn.Sequential(*pooled, nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 32, bias=False))


@torch.no_grad()
def test_an_integer_layer_is_within_its_rounding():
    torch.manual_seed(0)
    layer = nn.Linear(96, 40)
    inputs = torch.randn(3, 7, 96) * torch.logspace(-2, 2, 7)[:, None] + 1
    error = (precision.Int8Linear(layer)(inputs) - layer(inputs)).norm(dim=2)
    assert 0 < (error / layer(inputs).norm(dim=2)).max() < 0.02
    layer.weight.fill_(1)  # the largest sums, which overflow with 8-bit weights on AVX2
    extreme = torch.ones(1, 96).index_fill(1, torch.tensor([0]), 0)
    assert precision.Int8Linear(layer)(extreme).numpy() == approx(layer(extreme).numpy(), rel=1e-5)


def test_the_probe_refuses_a_module_that_rounding_ruins(int8):
    class Outlier(nn.Module):
        def forward(self, x):
            return x + 1e4 * (torch.arange(48) == 0)

    ruined = layers()
    ruined.insert(2, Outlier())
    ruined[3].weight.data[:, 0] = 0
    assert Embedder(layers(), Preprocessing(32), CPU).precision == "int8"
    assert Embedder(ruined, Preprocessing(32), CPU).precision == "float32"


def test_precisions_never_mix_and_an_image_is_rounded_alike_in_any_company(
    int8, pictures, tmp_path
):
    pictures(12)
    name, paths = register_backbone(layers(), Preprocessing(32)), sorted(tmp_path.glob("*.png"))
    some, exact = embed(paths[:4], name), embed(paths, name, precision="float32")
    fast = embed(paths, name)
    assert (fast[:4] == some).all() and (fast != exact).any(1).all()
    assert precision.centred_cosines(torch.tensor(fast), torch.tensor(exact)).min() > 0.98
    embedder = Embedder(layers(), Preprocessing(32), CPU)
    assert (embedder(torch.tensor(embedder.read(paths[9]))[None]).numpy() == fast[9]).all()
    with pytest.raises(InputError, match="cannot be 'half'"):
        embed(paths, name, precision="half")


def test_a_model_gives_the_same_classes_in_any_precision_and_predict_uses_the_cache(
    int8, pictures, tmp_path, workspace, monkeypatch
):
    options = {"backbone": register_backbone(layers(), Preprocessing(32)), "method": "auto"}
    options["options"] = {"candidates": "logit-adjustment"}
    table = pictures(200)
    fitted = fit(table, "file", "y", "mark", tmp_path / "m", **options)
    fit(table, "file", "y", "mark", tmp_path / "exact", precision="float32", **options)
    runs = [json.loads(path.read_text()) for path in workspace.runs.glob("*/run.json")]
    assert sorted(run["precision"] for run in runs) == ["float32"] * 2 + ["int8"] * 2
    monkeypatch.setattr(Embedder, "__call__", None)
    fast, exact = (predict(fitted.folder, tmp_path, precision=x) for x in (None, "float32"))
    assert list(fast["prediction"]) == list(exact["prediction"]) and not fast.equals(exact)
    written = pd.read_csv(fitted.folder / "predictions.csv", dtype=str)
    assert list(predict(fitted.folder, fitted.held_out)["prediction"]) == list(
        written["prediction"]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_of_version_2_keeps_its_releases_arithmetic(
    dtype, int8, pictures, tmp_path, monkeypatch
):
    name = register_backbone(layers(), Preprocessing(32))
    fitted = fit(pictures(60), "file", "y", "mark", tmp_path / "m", backbone=name, method="dfr")
    config = json.loads((fitted.folder / "config.json").read_text()) | {"format_version": 2}
    config = {k: x for k, x in config.items() if k not in ("calibration", "threshold", "checksum")}
    (fitted.folder / "config.json").write_text(json.dumps(config | {"checksum": digest(config)}))
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: dtype == torch.bfloat16)
    monkeypatch.setattr(decision, "_ROUNDING", 1e6 if dtype == torch.bfloat16 else 0)
    model, paths = load_model(fitted.folder), fitted.held_out
    pixels = torch.tensor(np.stack([model.read(path) for path in paths]))
    vectors = Embedder(layers(), Preprocessing(32), CPU, str(dtype).removeprefix("torch."))(pixels)
    expected = torch.tensor(model.from_vectors(vectors.numpy())).softmax(1).numpy()
    assert predict(fitted.folder, paths).iloc[:, 2:].to_numpy() == approx(expected, abs=1e-5)


CELLS = st.sampled_from(
    [
        "a",
        "b",
        "1",
        "",
        " ",
        " a",
        "a ",
        '"a,b"',
        '"x\ny"',
        '"q""r"',
        "'=1",
        "y",
        "é",
        '"',
        'a"b',
        "\xa0a",
    ]
)


@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=4), min_size=1, max_size=4)
    | st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_reads_the_same_at_once_as_row_by_row(tmp_path_factory, rows, ending):
    path = tmp_path_factory.mktemp("tables") / "t.csv"
    path.write_bytes(ending.join(["y,p,s", "1,1,a", *map(",".join, rows)]).encode())

    def read(many):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table_files, "_MANY_LINES", many)
            try:
                table = reader.read_cells(path, ["y", "s"])
            except InputError as error:
                return str(error)
        return table.frame.to_dict(), table.notes

    assert read(0) == read(10**9)


def test_a_large_audit_is_the_same_by_either_reader(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    columns = {"y": rng.choice(["0", "1", "1.0", "NA"], 6000), "risk": rng.random(6000).round(4)}
    columns |= {"site": rng.choice(["a", "A", "b", ""], 6000), "age": rng.integers(90, size=6000)}
    pd.DataFrame(columns | {"who": rng.integers(900, size=6000)}).to_csv(
        tmp_path / "t.csv", index=False
    )
    options = {"bins": {"age": 3}, "missing": ["y=NA"], "fill": {"site": "c"}, "subject": "who"}

    def audited():
        return audit(
            tmp_path / "t.csv", "y", None, ["site", "age"], score="risk", **options
        ).to_dict()

    with monkeypatch.context() as patch:
        patch.setattr(reader, "_row_by_row", None)
        fast = audited()
    monkeypatch.setattr(table_files, "_MANY_LINES", 10**9)
    assert fast == audited()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=60))
def test_groups_are_numbered_in_sorted_order(pairs):
    assert list(refine_groups(*np.array(pairs).T)) == [sorted(set(pairs)).index(x) for x in pairs]
