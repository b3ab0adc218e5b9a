"""What notebooks 01 to 04 need around their own code: MNIST, a place for files, and a check."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.digits import draw_weights
from gmbm_utils.engine.core.files import atomic, file_digest
from gmbm_utils.engine.datasets.digits import source_digits
from gmbm_utils.engine.datasets.mnist import Digits
from gmbm_utils.errors import InputError
from gmbm_utils.study.profiles import ProfileName
from gmbm_utils.study.study import Study

_RESTS_ON = "rests_on"
_LAYERS: list[Any] = [kind for kind in vars(nn).values() if isinstance(kind, type)]


class Workbench:
    """The notebooks hand their work on through files, each under its own number."""

    def __init__(self, profile: ProfileName, data: str | Path | None, check: bool) -> None:
        self._study = Study(profile, data=data)
        self._folder = self._study.workspace.store / "examples" / profile
        self._checks = check
        self._loaded: dict[str, str] = {}  # the digest of each notebook's file, when it was read

    def mnist(self) -> Digits:
        return source_digits(self._study.setup().base.data, self._study.workspace)

    def digits(self) -> dict[str, Any]:
        """Notebook 01's training and test digits or, if it has not run, the module's."""
        if self._path("01").exists():
            return self.load("01")
        print("Notebook 01 has not run, so these digits are the module's own.")
        self._loaded["01"] = ""
        dataset = self._study.dataset()
        found = {
            name: {"images": dataset.images.array[x.rows], "labels": x.labels, "colours": x.biases}
            for name, x in (("train", dataset.train), ("test", dataset.test))
        }
        found["train"]["weights"] = draw_weights(dataset.train.labels, dataset.train.biases, 10)
        return _as_tensors(found)

    def save(self, notebook: str, **work: Any) -> None:
        """Store a notebook's work, with the digest of each earlier file that it rests on."""
        with atomic(self._path(notebook)) as partial, partial.open("wb") as stream:
            torch.save(_as_tensors(work) | {_RESTS_ON: self._loaded}, stream)

    def load(self, notebook: str) -> dict[str, Any]:
        """Read a notebook's work, unless an earlier notebook has changed its own since."""
        if not self._path(notebook).exists():
            raise InputError(f"This needs the work of notebook {notebook}. Run that one first.")
        try:
            with torch.serialization.safe_globals(_LAYERS):
                work = torch.load(self._path(notebook), weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"Notebook {notebook} saved something other than tensors and torch.nn's own "
                "layers. Build its networks from those, and run it again."
            ) from None
        for earlier, then in work.pop(_RESTS_ON, {}).items():
            if self._digest(earlier) != then:
                raise InputError(
                    f"Notebook {earlier} has changed its work since notebook {notebook} ran. Run "
                    f"the notebooks after {earlier} again, up to {notebook}."
                )
        self._loaded[notebook] = self._digest(notebook)
        print(f"Loaded from notebook {notebook}: {', '.join(work)}.")
        return work

    def _digest(self, notebook: str) -> str:
        path = self._path(notebook)
        return file_digest(path) if path.exists() else ""

    def check(self, name: str, yours: Any, modules: Any) -> None:
        """Stop if a cell and the module disagree, unless the reader has switched that off."""
        if not self._checks:
            return
        one, other = (
            np.asarray(x.detach() if isinstance(x, Tensor) else x) for x in (yours, modules)
        )
        if one.shape != other.shape or not np.allclose(one, other, rtol=1e-4, atol=1e-4):
            raise InputError(
                f"This notebook's {name} differs from that of gmbm_utils. If you changed either "
                "on purpose, set `check = False` in the first cell, and run all the cells again."
            )

    def _path(self, notebook: str) -> Path:
        return self._folder / f"notebook_{notebook}.pt"


def _as_tensors(work: Any) -> Any:
    if isinstance(work, dict):
        return {name: _as_tensors(part) for name, part in work.items()}
    return torch.from_numpy(work) if isinstance(work, np.ndarray) else work
