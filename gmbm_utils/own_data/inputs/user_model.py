"""A user's own classifier: its answers, its last linear layer, and what that layer reads."""

import copy
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.images import attempt, open_upright, to_rgb, unreadable
from gmbm_utils.core.words import option, quoted, short, some
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.held_data import described
from gmbm_utils.own_data.inputs.held_images import is_array

Preprocess = Callable[[Any], Any]


def two_or_more(logits: Tensor) -> Tensor:
    """A single logit stands for the second of two classes."""
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


class UserModel:
    """It works on a copy. `see` gathers the `logits` and `features` of each chunk of pictures."""

    def __init__(
        self, model: nn.Module, preprocess: Preprocess | None = None, layer: str | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"{option('model')} takes an nn.Module, not {described(model)}.")
        try:
            self.module = copy.deepcopy(model).eval()
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The model cannot be copied ({short(error, 120)}), and yours is never changed. "
                "Build it afresh, and load its state_dict."
            ) from None
        self._preprocess = preprocess or getattr(model, "preprocess", None)
        self._linear = {n: x for n, x in self.module.named_modules() if isinstance(x, nn.Linear)}
        if layer is not None and layer not in self._linear:
            raise InputError(
                f"The model has no nn.Linear called {quoted(layer)}. Its last ones are: "
                f"{some(list(self._linear)[::-1]) or 'none'}."
            )
        self.layer = layer
        self._is_settled = False
        self._last = ""  # the module that ran last
        self._seen: list[tuple[Tensor, Tensor | None]] = []

    @property
    def head(self) -> nn.Linear:
        if self.layer is None:
            raise InputError(
                f"The model's outputs do not come straight from an nn.Linear: it ends in "
                f"{self._last}. Name the layer that gives the classes with {option('layer')}, or "
                "train a new model with `fit`."
            )
        return self._linear[self.layer]

    @property
    def logits(self) -> np.ndarray:
        return torch.cat([logits for logits, _ in self._seen]).numpy()

    @property
    def features(self) -> np.ndarray | None:
        parts = [features for _, features in self._seen if features is not None]
        return torch.cat(parts).numpy() if parts else None

    def batches(self, pictures: Sequence[Any]) -> list[Tensor]:
        """In order, as the model takes them. Only neighbours of one shape share a batch."""
        usual = next((x for x in self.module.parameters() if x.is_floating_point()), torch.ones(1))
        runs = itertools.groupby(map(self._tensor, pictures), key=lambda x: x.shape)
        stacks = (torch.stack(list(run)).to(usual.device) for _, run in runs)
        return [x.to(usual.dtype) if x.is_floating_point() else x for x in stacks]

    def _tensor(self, picture: Any) -> Tensor:
        if self._preprocess and not isinstance(picture, Tensor):
            picture = self._preprocess(_opened(picture))
            if isinstance(picture, Mapping):  # from an image processor of transformers
                picture = picture["pixel_values"][0]
        if not is_array(picture):
            raise InputError(
                f"The model needs a tensor, but an image is {described(picture)}. Give "
                f"{option('preprocess')} your function from a PIL image to the model's input."
            )
        return torch.as_tensor(picture)

    def run(self, batch: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits [n, classes], and what the last linear layer read, if there is one."""
        calls: dict[str, tuple[Tensor, Tensor]] = {}

        def recorder(name: str) -> Callable[..., None]:
            def record(module: nn.Module, inputs: Any, output: Any) -> None:
                self._last = type(module).__name__
                if name in self._linear and inputs:
                    calls.pop(name, None)
                    calls[name] = inputs[0], output.clone()

            return record

        watched: Iterable[tuple[str, nn.Module]] = (
            [(self.layer, self.head)] if self.layer is not None else []
        )
        if not self._is_settled and not isinstance(self.module, torch.jit.ScriptModule):
            watched = [
                (n, x)
                for n, x in self.module.named_modules()
                if n in self._linear or not list(x.children())
            ]
        hooks = [module.register_forward_hook(recorder(name)) for name, module in watched]
        try:
            outputs = self._outputs(batch)
        finally:
            for hook in hooks:
                hook.remove()
        if not self._is_settled:
            self._settle(calls, outputs)
        if self.layer is None:
            is_chance = outputs.shape[1] == 1 and 0 <= outputs.min() <= outputs.max() <= 1
            return two_or_more(outputs.logit(1e-6) if is_chance else outputs), None
        features, logits = calls[self.layer]
        return two_or_more(logits.flatten(1)), features.flatten(1)

    def _outputs(self, batch: Tensor) -> Tensor:
        try:
            found = self.module(batch)
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"The model failed on a batch of {batch.dtype} {tuple(batch.shape)} "
                f"({short(' '.join(str(error).split()), 200)}). The data must give images as the "
                "model takes them."
            ) from error
        outputs = found.get("logits") if isinstance(found, Mapping) else found
        outputs = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
        if (
            not isinstance(outputs, Tensor)
            or outputs.shape[:1] != batch.shape[:1]
            and outputs.numel() != len(batch)
            or outputs.shape[2:].numel() != 1
        ):
            raise InputError(
                f"For {len(batch)} images, the model gave {described(found)}. It must give one "
                f"score for each class: a tensor of shape ({len(batch)}, classes)."
            )
        if not outputs.isfinite().all():
            raise InputError("The model gave scores that are not finite. Check it, and its inputs.")
        return outputs.reshape(len(batch), -1)

    def _settle(self, calls: dict[str, tuple[Tensor, Tensor]], outputs: Tensor) -> None:
        """The head is the last linear layer that gives the outputs, bare or as probabilities."""
        self._is_settled = True

        def gives_outputs(name: str) -> bool:
            if name not in calls or calls[name][1].numel() != outputs.numel():
                return False
            z = calls[name][1].reshape(outputs.shape)
            readings = (z, z.softmax(1), z.log_softmax(1), z.sigmoid())
            is_scaled = z.shape[1] > 1 and torch.equal(z.argsort(1), outputs.argsort(1))
            return any(torch.allclose(x, outputs, atol=1e-5) for x in readings) or (
                name == self.layer and is_scaled
            )

        if self.layer is None:
            self.layer = next(filter(gives_outputs, reversed(calls)), None)
        elif not gives_outputs(self.layer):
            raise InputError(
                f"{quoted(self.layer)} does not give the model's {outputs.shape[1]} outputs. "
                f"{option('layer')} must name the linear layer that does."
            )

    @torch.no_grad()
    def see(self, pictures: Sequence[Any]) -> None:
        for logits, features in map(self.run, self.batches(pictures)):
            kept = None if features is None else features.float().cpu().clone()
            self._seen.append((logits.float().cpu(), kept))

    @torch.no_grad()
    def check(self, picture: Any) -> None:
        """Find the last layer, and refuse a model that cannot read the data, before any work."""
        self.run(*self.batches([picture, picture]))

    @torch.no_grad()
    def answers(self, chunks: Iterable[Sequence[Any]]) -> np.ndarray:
        batches = (batch for pictures in chunks for batch in self.batches(pictures))
        return torch.cat([self.run(batch)[0].argmax(1).cpu() for batch in batches]).numpy()

    @torch.no_grad()
    def answers_from(self, features: np.ndarray) -> np.ndarray:
        logits = self.head(torch.from_numpy(features).to(self.head.weight))
        return two_or_more(logits).argmax(1).cpu().numpy()

    def classes(
        self, labels: pd.Series, stated: Sequence[str] | None, notes: list[str]
    ) -> list[str]:
        """What each output stands for, as `labels` spell it. `stated` are the dataset's names."""
        count = self._seen[0][0].shape[1]
        present = sorted(set(labels))
        titles = getattr(getattr(self.module, "config", None), "id2label", None) or {}
        own = getattr(self.module, "classes", None)
        own = list(own) if isinstance(own, list | tuple) else [titles[i] for i in sorted(titles)]
        for names in (stated or (), own, range(count), (False, True)):
            if len(names) == count and set(present) <= set(map(str, names)):
                return list(map(str, names))
        if len(present) == count and not stated and not all(x.isdigit() for x in present):
            notes.append(said.outputs_named(present))
            return present
        raise InputError(
            f"The model has {count:,} outputs, but the data's classes are "
            f"{some(stated or present)}. It needs one output for each, and a label is its "
            "output's number, from 0."
        )


def _opened(picture: Any) -> Image.Image:
    if isinstance(picture, Mapping):
        picture = picture["bytes"] or picture["path"]
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, bytes):
        return to_rgb(open_upright(io.BytesIO(picture)))
    if isinstance(found := attempt(lambda path: to_rgb(open_upright(path)), Path(picture)), str):
        raise unreadable([found], 1)
    return found
