"""Runs on disk: finished ones, ready to score, and the checkpoints of the rest."""

import hashlib
import io
import json
import subprocess
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.files import atomic, digest, file_digest, write_bytes, write_json
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.classifier import Classifier, Readout
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import Outcomes

FORMAT_VERSION = 5
RECORD = "run.json"
WEIGHTS = "weights.safetensors"
OUTPUTS = "outputs.npz"
CHECKPOINT = "checkpoint"  # of the last epoch, until the run is finished
DIVERGED = "diverged"  # marks a search's trial that could not finish
_PACKAGE = Path(__file__).parents[2]


class Run:
    """One finished stage of training, on disk.

    Index it for a stored array of the test images: "predictions", "logits", "labels",
    "biases", "features" or "rows". `run.json` is written last, so a folder that has it is
    finished.

    Parameters
    ----------
    folder : Path
        One of those in data/runs.

    Attributes
    ----------
    history : DataFrame
        Each epoch's mean losses, norms, cosines, attention weights and seconds.
    spec : RunSpec
        Its data, network, recipe, seed, method and options.
    parent : Run or None
        The stage before it.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> study = Study("tiny")  # a few steps, for examples. Start from "quick"
    >>> run = study.run("gmbm")
    >>> run.parent.spec.method, run["logits"].shape
    ('abil', (400, 10))
    """

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        if not (self.folder / RECORD).exists():
            return f"An unfinished run, in {self.folder.name}"
        spec, record = self.spec, self.record
        stages = " then ".join(stage.method for stage in spec.stages())
        data = spec.data.name + ("" if spec.data.q is None else f" at q = {spec.data.q}")
        recipe = {x: getattr(spec.recipe, x) for x in ("epochs", "learning_rate", "batch_size")}
        settings = {"network": spec.network.name, **recipe, **spec.options}
        scored = Outcomes(
            self["labels"],
            self["predictions"],
            self["biases"],
            len(self.schema.classes),
            max_order=1,
        )
        scores = scored.summary()
        names = ("accuracy", "unbiased", "worst_group")
        return (
            f"Run of {stages} on {data}, seed {spec.seed}\n"
            f"Settings: {', '.join(f'{name}={value}' for name, value in settings.items())}\n"
            f"On {record['n_test']:,} test images, in percent: "
            + ", ".join(f"{name.replace('_', ' ')} {scores[name]:.1f}" for name in names)
        )

    def is_finished(self) -> bool:
        """Whether every file is there and matches its checksum."""
        try:
            record = self._read_record()
            content = {name: value for name, value in record.items() if name != "checksum"}
            return record["checksum"] == digest(content) and all(
                file_digest(self.folder / name) == record["files"][name]
                for name in (WEIGHTS, OUTPUTS)
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def has_diverged(self) -> bool:
        return (self.folder / DIVERGED).exists()

    def save(
        self, outputs: dict[str, Any], weights: dict[str, Tensor], record: dict[str, Any]
    ) -> None:
        with atomic(self.folder / OUTPUTS) as partial:
            np.savez(partial, **outputs)
        write_bytes(
            self.folder / WEIGHTS, save({k: v.cpu().contiguous() for k, v in weights.items()})
        )
        self.finish(record)

    def finish(self, record: dict[str, Any]) -> None:
        files = {name: file_digest(self.folder / name) for name in (WEIGHTS, OUTPUTS)}
        record = {"format_version": FORMAT_VERSION, **record, "files": files}
        write_json(self.folder / RECORD, record | {"checksum": digest(record)})

    def _read_record(self) -> dict[str, Any]:
        record = json.loads((self.folder / RECORD).read_text())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.folder} was written by a later release. Upgrade gmbm-utils.")
        return record

    @cached_property
    def record(self) -> dict[str, Any]:
        record = self._read_record()
        # What version 1 left unsaid.
        readout = {"unit_features": record["spec"]["method"] in ("end", "fairkl")}
        unsaid: dict[str, Any] = {"findings": {"notes": []}, "device_name": None, "precision": None}
        return {"readout": readout, **unsaid} | record

    @property
    def spec(self) -> RunSpec:
        return RunSpec.from_dict(self.record["spec"])

    @property
    def schema(self) -> Schema:
        return Schema.from_dict(self.record["schema"])

    @property
    def history(self) -> pd.DataFrame:
        """Per epoch: mean losses, norms, cosines and attention weights, seconds and the seed."""
        return pd.DataFrame(self.record["history"]).set_index("epoch")

    @property
    def parent(self) -> "Run | None":
        return Run(self.folder.with_name(self.record["parent"])) if self.record["parent"] else None

    def stages(self) -> list["Run"]:
        """List the stages before this one, and then itself."""
        return [*(self.parent.stages() if self.parent else []), self]

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / WEIGHTS)

    def classifier(self) -> Classifier:
        """Load the backbone and head, for a `Batch`'s inputs. For images, use `load_model`."""
        readout = Readout(**self.record["readout"])
        model = Classifier(self.spec.network, len(self.schema.classes), False, readout)
        weights = self.weights()
        model.load_state_dict({name: weights[f"classifier.{name}"] for name in model.state_dict()})
        return model.eval()

    def __getitem__(self, name: str) -> np.ndarray:
        """An array of `outputs.npz`; docs/formats.md lists them."""
        with np.load(self.folder / OUTPUTS) as outputs:
            return outputs[name]


@lru_cache
def commit() -> str | None:
    """The checkout's commit, marked if the package has uncommitted changes. None if installed."""
    if not (_PACKAGE.parent / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=_PACKAGE, text=True, stderr=subprocess.DEVNULL
        ).strip()

    try:
        changed = git("status", "--porcelain", "--untracked-files=no", ".")
        return git("rev-parse", "--short=12", "HEAD") + ("+changes" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def outcomes(run: Run, rows: np.ndarray | None = None, max_order: int | None = None) -> Outcomes:
    """The run's saved test predictions, or some rows of them, ready to score."""
    labels, predictions, biases = (
        run[name] if rows is None else run[name][rows]
        for name in ("labels", "predictions", "biases")
    )
    training = run["train_labels"], run["train_biases"]
    return Outcomes(labels, predictions, biases, len(run.schema.classes), *training, max_order)


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_bytes(path, hashlib.sha256(buffer.getbuffer()).digest() + buffer.getvalue())


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """The saved state, or None if there is none or it is damaged."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        return None
    return torch.load(io.BytesIO(content[32:]), map_location="cpu", weights_only=True)
