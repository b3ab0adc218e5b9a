"""Finished runs on disk, and the keys that name them."""

import ast
import inspect
import json
import subprocess
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.torch import load_file
from torch import Tensor

from gmbm_utils.config import RunSpec
from gmbm_utils.data import Schema
from gmbm_utils.errors import InputError
from gmbm_utils.files import digest, file_digest, write_json
from gmbm_utils.methods import METHODS
from gmbm_utils.models import Classifier, weights_file

FORMAT_VERSION = 1
RECORD, WEIGHTS, OUTPUTS = "run.json", "weights.safetensors", "outputs.npz"
_PACKAGE = Path(__file__).parent
_SHARED_TRAINING_CODE = ("train.py", "batches.py", "models.py")


class Run:
    """A run's folder. `run.json` is written last, so a folder that has it is finished."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)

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
        return self._read_record()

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

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / WEIGHTS)

    def classifier(self) -> Classifier:
        """The backbone and head, ready for inference. Above a frozen trunk, it reads its output."""
        model = Classifier(self.spec.network, len(self.schema.classes), pretrained=False)
        weights = self.weights()
        model.load_state_dict({name: weights[f"classifier.{name}"] for name in model.state_dict()})
        return model.eval()

    def __getitem__(self, name: str) -> np.ndarray:
        """An array of `outputs.npz`; docs/formats.md lists them."""
        with np.load(self.folder / OUTPUTS) as outputs:
            return outputs[name]


def run_key(spec: RunSpec, fingerprint: str, device_type: str, processes: int) -> str:
    """A name that changes when, and only when, something that shapes the run does."""
    settings = spec.to_dict()
    settings["parent"] = spec.parent and run_key(spec.parent, fingerprint, device_type, processes)
    if spec.network.pretrained:
        settings["network"]["weights"] = _weights_digest(spec.network.weights)
    key = digest(settings, fingerprint, device_type, processes, code_digest(spec.method))
    return f"{spec.data.name}-{spec.method}-{key}"


@lru_cache
def _weights_digest(weights: str) -> str:
    return file_digest(weights_file(weights))


@lru_cache
def code_digest(method: str) -> str:
    """A digest of the code that trains `method`. Comments, docstrings and layout do not count."""
    pending = [Path(inspect.getfile(METHODS[method]))]
    pending += [_PACKAGE / name for name in _SHARED_TRAINING_CODE]
    sources: dict[str, str] = {}
    while pending:
        path = pending.pop()
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
                node
            ):
                del node.body[0]
            elif isinstance(node, ast.ImportFrom):
                package, _, name = (node.module or "").rpartition(".")
                if package == "gmbm_utils.methods" and name not in sources:
                    pending.append(_PACKAGE / "methods" / f"{name}.py")
        sources[path.stem] = ast.unparse(tree)
    return digest(sources)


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
