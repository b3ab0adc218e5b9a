"""What each method computes on tiny data. `python tests/pins.py` writes pins.json again,
with the digest of the small module that computed it.

A method whose values change must first get a higher `version`, so that it is trained again.

The runs are in float64. In float32, Adam magnifies a change in the weights' last bit to several
percent of the loss within 24 steps, so no pin could be both tight and the same on every CPU.
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from pytest import approx

from gmbm_utils import digits
from gmbm_utils.engine.core.dataset import Images
from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import classifier
from gmbm_utils.engine.training import keys
from gmbm_utils.engine.training.cache import train
from gmbm_utils.study import plan, variants

FILE = Path(__file__).with_name("pins.json")
TOLERANCE = 1e-9
# These need a frozen trunk, for which thumbnails stand. The tuned ResNet pair is ERM and GMBM.
ON_VECTORS = ["auto", "auto-tenth", "erm-linear", "dfr", "unlabelled", "xrm", "gmbm"]
NAMES = [f"{name} on vectors" for name in ON_VECTORS]
NAMES += [f"auto:{name} on vectors" for name in ("group-weights", "logit-adjustment")]
NAMES += [f"{name} on the mlp" for name in ("gmbm", "gmbm-plus", "unlabelled")]
NAMES += ["badd, balanced"]
# These run the same code as another that is pinned, for longer or at other weights.
AGAIN = {
    *variants.SWEEPS,
    *variants.RELEASE_ENCODERS,
    *variants.RELEASE,
    *variants.ENCODER_TRIALS,
    *variants.PARTLY_LABELLED,
    *variants.PENALTY_CONTROLS,
    "erm-long",
    "unlabelled-long",
    "unlabelled-uncapped",
    "gmbm-as-printed-long",
    "abil-as-printed-long",
    "erm-as-printed-long",
} - {
    "unit-error-last-norm-0.1",
    "head-all-0.1",
    "similarity-0-0",
    "similarity-0.01-1",
    "alternative-0.01-0.1",
}
NAMES += sorted(plan.planned_methods() - {*ON_VECTORS[:4], *AGAIN, "words", "erm-siglip"})


def _dropout(x, p, training, inplace):
    """PyTorch's own draws other masks in other releases."""
    return x * (torch.rand(x.shape) >= p) / (1 - p) if training else x


@contextmanager
def in_float64():
    def start_in(dtype):
        torch.set_default_dtype(dtype)
        digits._unit_grid.cache_clear()
        classifier._row_statistics.cache_clear()

    start_in(torch.float64)
    try:
        with (
            mock.patch.multiple(torch.Tensor, float=torch.Tensor.double, half=torch.Tensor.double),
            mock.patch("torch.nn.functional.dropout", _dropout),
        ):
            yield
    finally:
        start_in(torch.float32)


def values(run):
    """Every epoch's loss, over all the stages, and then the length of the test logits."""
    losses = [x for stage in run.stages() for x in stage.history["loss"]]
    return [*losses, float((run["logits"] ** 2).sum() ** 0.5)]


def trained(name, workspace):
    data = DataSpec("fb-cmnist", 0.9, limit=256, stand_in=True)
    method, on_vectors, _ = name.partition(" on vectors")
    base = RunSpec(data, recipe=Recipe(epochs=2, batch_size=64))
    if on_vectors:
        base = replace(base, network=Network("embeddings", width=48))
    method, on_mlp, _ = method.partition(" on the mlp")
    if on_mlp:
        base = replace(base, data=replace(data, name="multi-color-mnist"), network=Network("mlp"))
    method, _, candidate = method.partition(":")
    options = {"candidates": candidate} if candidate else {}
    method, is_balanced, _ = method.partition(", balanced")
    if is_balanced:
        base, options = base.with_recipe(augment="crop"), {"encoders": "balanced"}
    spec = variants.build(method, Setup(base, tuning_epochs=2), **options)
    dataset = load_dataset(spec.data, workspace)
    if on_vectors:
        vectors = dataset.images.array.reshape(-1, 4, 7, 4, 7, 3).mean((2, 4)).reshape(-1, 48)
        dataset = replace(dataset, images=Images("thumbnails", lambda: vectors, None, vectors))
    with in_float64():
        return train(spec, dataset, workspace)


def pin(run):
    versions = {stage.method: METHODS[stage.method].version for stage in run.spec.stages()}
    return {"versions": versions, "values": values(run)}


if __name__ == "__main__":
    before = json.loads(FILE.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: pin(trained(name, Workspace(*[Path(scratch)] * 3))) for name in NAMES}
    for name in found.keys() & before.keys():
        old, new = before[name], found[name]
        if new["values"] != approx(old["values"], rel=TOLERANCE):
            if new["versions"] == old["versions"]:
                sys.exit(f"{name} computes something else now. Raise its method's version.")
        else:
            new["values"] = old["values"]
    lines = [f"{json.dumps(name)}: {json.dumps(pinned)}" for name, pinned in found.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pinned = [keys.small_module_code(), *keys.small_module_members()]
    keys.PINNED_CODE.write_text("\n".join(pinned) + "\n")
