"""What `repair` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor, nn

from gmbm_utils.engine.core.files import write_bytes, write_json, write_text
from gmbm_utils.losses import two_or_more
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.audit.comparison import Outcome
from gmbm_utils.tools.audit.report import Audit, plain
from gmbm_utils.tools.model.folder import WEIGHTS
from gmbm_utils.tools.output import folder as output_folder
from gmbm_utils.tools.user_model.module import deep_copy, scores_in, unwrap_module


@dataclass(frozen=True)
class Repaired:
    """What `repair` returns. Print it for the verdict.

    Attributes
    ----------
    model : torch.nn.Module
        The repaired copy, of your own class.
    classes : list of str
        What its outputs mean.
    outcome : {"helped", "unclear", "harmed"}
        Against your model.
    before, after : Audit
        Of your model on the held-out rows, and of the copy beside it.
    findings : list of str
        What was done and found. The first is the verdict.
    held_out : ndarray
        The held-out rows' places in the data.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(60, 3, 16, 16) / 2, torch.arange(60) % 2
    >>> images[labels == 1, 2] += 0.5  # the second class is blue
    >>> from gmbm_utils import repair
    >>> from torch import nn
    >>> model = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3, 2))
    >>> _ = model[2].weight.data.zero_()  # a model that only guesses
    >>> repaired = repair(model, (images, labels), bias=torch.arange(60) // 30, backbone=None)
    >>> (repaired.save("repaired") / "model.safetensors").exists()
    True
    """

    model: nn.Module
    classes: list[str]  # of its outputs
    outcome: Outcome
    before: Audit
    after: Audit
    findings: list[str]
    next_step: str
    held_out: np.ndarray  # their places in the data
    evidence: dict[str, Any]  # behind the outcome
    _unlink: Callable[[Tensor], Tensor] = field(repr=False)
    _sample: Tensor = field(repr=False)

    def __str__(self) -> str:
        told = "\n".join(self.findings + self.after.warnings())
        return "\n\n".join(map(str, [told, self.after.summary(brief=True), self.next_step]))

    def __repr__(self) -> str:
        return str(self)

    @command
    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the copy's `state_dict` as model.safetensors, with report.html and metrics.json."""
        folder = Path(folder).expanduser()
        output_folder.check(folder, (WEIGHTS, "report.html", "metrics.json"), overwrite)
        # Copies, because a module may tie two names to one tensor.
        state = {name: x.cpu().contiguous().clone() for name, x in self.model.state_dict().items()}
        facts = {"outcome": self.outcome, "evidence": self.evidence, "classes": self.classes}
        with output_folder.writing(folder, overwrite) as incoming:
            write_bytes(incoming / WEIGHTS, save(state))
            write_text(incoming / "report.html", self.after.to_html())
            write_json(incoming / "metrics.json", self.after.to_dict() | plain(facts))
        return folder

    def portable(self) -> tuple[nn.Module, Tensor]:
        """A float32 copy on the CPU that gives plain logits, and three inputs for it."""
        module = _Logits(deep_copy(unwrap_module(self.model)).cpu().float(), self._unlink)
        sample = self._sample[[0, len(self._sample) // 2, -1]].cpu()
        return module, sample.float() if sample.is_floating_point() else sample


class _Logits(nn.Module):
    def __init__(self, module: nn.Module, unlink: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.module = module
        self._unlink = unlink

    def forward(self, images: Tensor) -> Tensor:
        return two_or_more(self._unlink(scores_in(self.module(images), images.shape[0])))
