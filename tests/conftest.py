import json
import os
import runpy
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

from gmbm_utils.engine.core.settings import DataSpec, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import BENCHMARKS, load_dataset
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS

ROOT = Path(__file__).parents[1]
# Read before the fixture below hides it.
REAL_DATA = Path(os.environ.get("GMBM_DATA") or ROOT / "data").resolve()
STARTUP = ROOT / "tests/startup"

runpy.run_path(str(STARTUP / "sitecustomize.py"))
# Two test processes share two cores, so a thread that waits must not spin.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that the other process is not left waiting for it."""
    items.sort(key=lambda item: item.name != "test_every_notebook_runs")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test writes to a folder of its own, on the CPU, without the model hub."""
    for name in ("GMBM_DATA", "GMBM_WEIGHTS", "GMBM_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GMBM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GMBM_DEVICE", "cpu")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{STARTUP}")
    return Workspace.locate()


@pytest.fixture
def own_registries():
    """What a test registers is gone after it."""
    before = [(registry, dict(registry)) for registry in (METHODS, BENCHMARKS)]
    yield
    for each, contents in before:
        each.clear()
        each.update(contents)


@pytest.fixture
def briefly(monkeypatch):
    """For a test of anything but learning: a small table gets two epochs, and not a hundred."""
    from gmbm_utils.tools.fit import plan

    usual = plan.own_recipe
    for module in (plan, import_module("gmbm_utils.study.compare")):
        monkeypatch.setattr(module, "own_recipe", lambda *given: replace(usual(*given), epochs=2))


@pytest.fixture
def real_data():
    """Give it a path below GMBM_DATA (or data/). The test is skipped if that is absent."""

    def folder(needed):
        if not (REAL_DATA / needed).exists():
            pytest.skip(f"needs the real {needed} in GMBM_DATA")
        return REAL_DATA

    return folder


@pytest.fixture
def tiny():
    data = DataSpec("fb-cmnist", 0.9, limit=256, stand_in=True)
    return Setup(RunSpec(data, recipe=Recipe(epochs=2, batch_size=64)), tuning_epochs=2)


@pytest.fixture
def dataset(tiny, workspace):
    return load_dataset(tiny.base.data, workspace)


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    """Seeded random weights in a local file, standing in for the hub's."""
    import torch
    import torchvision
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(torchvision.models.resnet18().state_dict(), path)
    return str(path)


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """A tiny model of the real architecture, with random weights."""
    import sentencepiece
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("siglip")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a photo of the quick brown fox jumps with lazy dogs"]),
        model_prefix=folder / "spiece",
        model_type="char",
        minloglevel=2,
    )
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 3}
    settings["image_processor_type"] = "SiglipImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    config = transformers.SiglipConfig(
        text_config=small | {"vocab_size": 64, "max_position_embeddings": 48},
        vision_config=small | {"image_size": 32, "patch_size": 8},
    )
    transformers.SiglipModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def dinov2(monkeypatch):
    """In its place, a layer whose vector for a patch says what that patch's own pixels show."""
    import torch

    from gmbm_utils.engine.networks import backbones

    class Local(torch.nn.Conv2d):
        def forward_features(self, images):
            tokens = self(torch.nn.functional.avg_pool2d(images, 7)).tanh().flatten(2).mT
            return torch.cat([tokens.mean(1, keepdim=True), tokens], dim=1)

    def build(*_):
        torch.manual_seed(0)
        return backbones._ClassAndMeanToken(Local(3, 384, 2, 2))

    monkeypatch.setattr(backbones, "_dinov2", build)
    monkeypatch.setattr(backbones, "weights_digest", str)


def _noise_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (20, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def make_celeba():
    def make(root, layout="torchvision", listed=48, present=40):
        names = [f"{i + 1:06}.jpg" for i in range(listed)]
        columns = ["Heavy_Makeup", "Male", "Wearing_Lipstick", "Young"]
        rows = [[n, *(str((i >> j & 1) * 2 - 1) for j in range(4))] for i, n in enumerate(names)]
        parts = [[name, str(i % 3)] for i, name in enumerate(names)]
        table, partition, images = {
            "official": ("Anno/list_attr_celeba.txt", "Eval/list_eval_partition.txt", "Img/"),
            "torchvision": ("list_attr_celeba.txt", "list_eval_partition.txt", ""),
            "kaggle": ("list_attr_celeba.csv", "list_eval_partition.csv", "img_align_celeba/"),
        }[layout]
        if layout == "kaggle":
            headers, gap = ([["image_id", *columns]], [["image_id", "partition"]]), ","
        else:
            headers, gap = ([[str(listed)], [*columns, ""]], []), " "
        for name, header, body in zip((table, partition), headers, (rows, parts), strict=True):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes("".join(gap.join(r) + "\r\n" for r in header + body).encode())
        for i, name in enumerate(names[:present]):
            _noise_image(root / images / "img_align_celeba" / name, i)
        return root

    return make


@pytest.fixture
def make_coco():
    def make(root, subset="val2017", below="", listed=40, present=36):
        prefix = f"COCO_{subset}_" if "2014" in subset else ""
        images = [{"id": i, "file_name": f"{prefix}{i:012}.jpg"} for i in range(listed)]
        texts = ["A woman.", "A MAN's hat", "Two girls", "A boy", "A snowman"]
        captions = [{"id": i, "image_id": i, "caption": texts[i % 5]} for i in range(listed)]
        shown = [(i, kind) for i in range(listed) for kind in (2, 3, 7) if i % kind == 0 and i]
        objects = [{"id": n, "image_id": i, "category_id": k} for n, (i, k) in enumerate(shown)]
        kinds = [{"id": 2, "name": "skis"}, {"id": 3, "name": "cup"}, {"id": 7, "name": "dog"}]
        (root / "annotations").mkdir(parents=True, exist_ok=True)
        for name, content in (
            ("captions", {"annotations": captions}),
            ("instances", {"annotations": objects, "categories": kinds}),
        ):
            path = root / "annotations" / f"{name}_{subset}.json"
            path.write_text(json.dumps({"images": images, **content}))
        for image in images[:present]:
            _noise_image(root / below / subset / image["file_name"], image["id"])
        return root

    return make


@pytest.fixture
def worked_case():
    """Rows of (label, prediction, a, b) whose metrics were worked out independently."""
    copies = {
        (0, 0, 0, 0): 4, (0, 0, 0, 1): 2, (0, 0, 1, 0): 1, (0, 1, 1, 0): 1, (0, 1, 1, 1): 1,
        (1, 0, 0, 0): 1, (1, 1, 0, 1): 2, (1, 1, 1, 0): 1, (1, 1, 1, 1): 3,
    }  # fmt: skip
    return np.array([row for row, n in copies.items() for _ in range(n)])


@pytest.fixture
def skewed():
    """Make a table and vectors in which a plain attribute goes with a harder label."""

    def make(n=600, agreement=0.93, seed=0):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=n)
        is_test = np.arange(n) % 3 == 0
        a = np.where(rng.random(n) < np.where(is_test, 0.5, agreement), y, 1 - y)
        vectors = rng.normal(size=(n, 12)).astype(np.float32)
        vectors[:, :2] += np.column_stack([2.2 * y, 7 * a])
        vectors = vectors @ np.linalg.qr(rng.normal(size=(12, 12)))[0].astype(np.float32)
        split = np.where(is_test, "test", "train")
        return pd.DataFrame({"image": np.arange(n), "y": y, "a": a, "split": split}), vectors

    return make


@pytest.fixture
def pictures(tmp_path):
    """Make a table of noisy pictures, bright for one class, with a corner mark for an attribute."""

    def make(n=24, suffix="png", agreement=0.5, classes=2, side=16):
        rng = np.random.default_rng(0)
        y = np.arange(n) % classes
        mark = np.where(rng.random(n) < agreement, y == 1, y != 1).astype(int)
        files = [f"p{i:03}.{suffix}" for i in range(n)]
        for file, label, marked in zip(files, y, mark, strict=True):
            pixels = rng.integers(0, 160, (side, side, 3)) + 3 * label
            pixels[: side // 4, : side // 4, 0] += 90 * marked
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / file)
        frame = pd.DataFrame({"file": files, "y": y, "mark": mark})
        frame.to_csv(tmp_path / "t.csv", index=False)
        return tmp_path / "t.csv"

    return make


@pytest.fixture
def browser_page():
    """A real browser with no network. Its `faults` lists console errors and outside requests."""
    from playwright.sync_api import sync_playwright

    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_context(offline=True, viewport={"width": 1280, "height": 720}).new_page()
        page.set_default_timeout(15_000)
        page.faults = []
        page.on("console", lambda m: m.type == "error" and page.faults.append(m.text))
        page.on("pageerror", lambda error: page.faults.append(str(error)))
        page.on("request", lambda r: r.url.startswith("http") and page.faults.append(r.url))
        yield page
        browser.close()
