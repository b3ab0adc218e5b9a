import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from gmbm_utils.core.settings import DataSpec, Recipe
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.datasets import load_dataset
from gmbm_utils.methods.pipelines import Setup
from gmbm_utils.methods.spec import RunSpec

ROOT = Path(__file__).parents[1]
# Read before the fixture below hides it.
REAL_DATA = Path(os.environ.get("GMBM_DATA") or ROOT / "data").resolve()

os.environ["OMP_NUM_THREADS"] = "1"  # two test processes share two cores
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test writes to a folder of its own, on the CPU, without the model hub."""
    for name in ("GMBM_DATA", "GMBM_WEIGHTS", "GMBM_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GMBM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GMBM_DEVICE", "cpu")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Workspace.locate()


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
