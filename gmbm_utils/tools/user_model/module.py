"""Running a copy of a user's module, whole, on images as the user gives them."""

import copy
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import attempt, open_upright, to_rgb, unreadable
from gmbm_utils.engine.core.notes import kind_of, quote, some
from gmbm_utils.engine.networks import devices
from gmbm_utils.errors import InputError, option, short
from gmbm_utils.losses import two_or_more
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.pixels import is_array
from gmbm_utils.tools.data.request import as_array
from gmbm_utils.tools.user_model.last_layer import LastLayer, by_place, may_be_last

Preprocess = Callable[[Any], Any]

_CHUNK = 32
_INSTEAD = (
    "Train a new model on the same data with `fit`, or give yours one plain nn.Linear as its end."
)


@dataclass(frozen=True)
class Seen:
    """For each image: the model's logits, what its last layer read, and its input's digest."""

    logits: np.ndarray
    features: np.ndarray | None
    contents: np.ndarray

    def take(self, rows: np.ndarray) -> "Seen":
        features = None if self.features is None else self.features[rows]
        return Seen(self.logits[rows], features, self.contents[rows])


def unwrap_module(module: nn.Module) -> nn.Module:
    """Take off the wrappers that change only where or how fast it runs, and hide hooks."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    return (
        unwrap_module(inner)
        if isinstance(inner := module._modules.get("_orig_mod"), nn.Module)
        else module
    )


def deep_copy(model: nn.Module) -> nn.Module:
    # The older weight_norm keeps a computed tensor, which deepcopy refuses.
    tensors = (x for part in model.modules() for x in vars(part).values() if isinstance(x, Tensor))
    computed = {id(x): x.detach().clone() for x in tensors if not x.is_leaf}
    try:
        return copy.deepcopy(model, computed)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied ({short(error, 120)}), and yours is never changed. Build "
            "it afresh, and load its state_dict."
        ) from None


def scores_in(found: Any, rows: int) -> Tensor:
    """[rows, outputs], from whatever a model returned."""
    outputs = found.get("logits") if isinstance(found, Mapping) else found
    outputs = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    if not (
        isinstance(outputs, Tensor)
        and outputs.shape[2:].numel() == 1
        and (outputs.shape[:1] == (rows,) or outputs.numel() == rows)
    ):
        raise InputError(
            f"For {rows} images, the model gave {kind_of(found)}. It must give one score for "
            f"each class: a tensor of shape ({rows}, classes)."
        )
    return outputs.reshape(rows, -1)


class UserModel:
    """A copy of a user's module. `see` gathers what it makes of each chunk of pictures."""

    def __init__(
        self, model: nn.Module, preprocess: Preprocess | None = None, layer: str | None = None
    ) -> None:
        self.module = deep_copy(model).eval()
        self.last: LastLayer | None = None
        self.sample: Tensor | None = None  # the first batch
        self._preprocess = preprocess
        self._layers = {n: x for n, x in self.module.named_modules() if may_be_last(x)}
        if layer is not None:
            # A wrapper puts its own name before each layer's.
            inner = dict(unwrap_module(self.module).named_modules()).get(layer)
            named = {n: x for n, x in self._layers.items() if n == layer or x is inner}
            if not named:
                raise InputError(
                    f"The model has no nn.Linear or 1 × 1 convolution called {quote(layer)}. Its "
                    f"last ones are: {some(list(self._layers)[::-1]) or 'none'}."
                )
            self._layers = named
        self._named = layer
        self._alike: list[str] = []  # the layers that give as many outputs as the model
        self._seen: list[Seen] = []

    @property
    def head(self) -> LastLayer:
        if self.last:
            return self.last
        cause = "The model's outputs do not come straight from an nn.Linear or a 1 × 1 convolution"
        if self._named:
            cause = f"{quote(self._named)} does not give the model's outputs by itself"
        elif len(self._alike) > 1:
            cause = f"The model's outputs mix those of {some(map(quote, self._alike))}"
        raise InputError(f"{cause}, so there is no one last layer to refit. {_INSTEAD}")

    def batches(self, pictures: Iterable[Any]) -> Iterator[Tensor]:
        """Stack the pictures in order. Only neighbours of one shape share a batch."""
        usual = next((x for x in self.module.parameters() if x.is_floating_point()), torch.ones(1))
        for _, alike in itertools.groupby(map(self._tensor, pictures), key=lambda x: x.shape):
            while chunk := list(itertools.islice(alike, _CHUNK)):
                batch = torch.stack(chunk).to(usual.device)
                yield batch.to(usual.dtype) if batch.is_floating_point() else batch

    def _tensor(self, picture: Any) -> Tensor:
        own = None if isinstance(picture, Tensor) else getattr(self.module, "preprocess", None)
        if preprocess := self._preprocess or own:
            given = picture if isinstance(picture, Tensor) else _open(picture)
            try:
                picture = preprocess(given)
            except Exception as error:  # the user's code may raise anything
                raise InputError(
                    f"{option('preprocess')} failed on an image that is {kind_of(given)} "
                    f"({short(error, 120)}). Drop it if the data are ready for the model."
                ) from error
            if isinstance(picture, Mapping):  # from an image processor of transformers
                picture = picture["pixel_values"][0]
        if not is_array(picture):
            raise InputError(
                f"The model needs a tensor, but an image is {kind_of(picture)}. Give "
                f"{option('preprocess')} your function from a PIL image to the model's input."
            )
        return torch.as_tensor(picture)

    def run(self, batch: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits [n, classes] behind the model's own outputs, and its last layer's input."""
        calls: dict[str, tuple[Tensor, Tensor]] = {}

        def record(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
            calls.pop(name, None)
            if inputs and len(output) == len(batch):
                calls[name] = inputs[0], output.clone()  # a ReLU may work in place

        is_first = self.sample is None
        watched = (
            {self.last.name: self.last.module} if self.last else self._layers if is_first else {}
        )
        with ExitStack() as hooks:
            for name, layer in watched.items():
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
            outputs = self._outputs(batch)
        if is_first:
            self.sample = batch
            self._find_last(calls, outputs)
        if self.last:
            return two_or_more(self.last.unlink(outputs.float())), calls[self.last.name][0]
        is_chance = outputs.shape[1] == 1 and 0 <= outputs.min() <= outputs.max() <= 1
        return two_or_more(outputs.float().logit(1e-6) if is_chance else outputs.float()), None

    def _outputs(self, batch: Tensor) -> Tensor:
        try:
            with devices.true_float32(), ExitStack() as modes:
                if hasattr(torch.compiler, "set_stance") and self._has_compiled_part:
                    modes.enter_context(torch.compiler.set_stance("force_eager"))
                found = unwrap_module(self.module)(batch)
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"The model failed on a batch of {batch.dtype} {tuple(batch.shape)} "
                f"({short(' '.join(str(error).split()), 200)}). The data must give images as the "
                "model takes them."
            ) from error
        outputs = scores_in(found, len(batch))
        if not outputs.isfinite().all():
            raise InputError("The model gave scores that are not finite. Check it, and its inputs.")
        return outputs

    @property
    def _has_compiled_part(self) -> bool:
        return any("_orig_mod" in part._modules for part in unwrap_module(self.module).modules())

    def _find_last(self, calls: dict[str, tuple[Tensor, Tensor]], outputs: Tensor) -> None:
        layers: dict[str, Any] = self._layers
        found = (LastLayer.giving(x, layers[x], calls[x][1], outputs) for x in reversed(calls))
        self.last = next(filter(None, found), None)
        self._alike = [name for name in calls if len(layers[name].weight) == outputs.shape[1]]

    def features_in(self, inputs: Tensor) -> Tensor:
        return by_place(self.head.module, inputs).float().mean(1)

    @torch.no_grad()
    def outputs(self, pictures: Iterable[Any]) -> Seen:
        parts = []
        for batch in self.batches(pictures):
            logits, inputs = self.run(batch)
            features = None if inputs is None else self.features_in(inputs).cpu().numpy()
            contents = np.array([digest(row) for row in as_array(batch)])
            parts.append(Seen(logits.cpu().numpy(), features, contents))
        return _concatenate(parts)

    def see(self, pictures: Sequence[Any]) -> None:
        self._seen.append(self.outputs(pictures))

    def seen_in(self, data: Data) -> Seen:
        """Collect the model's outputs for the rows of `data`.

        A dataset was seen while it was read. Files are seen now.
        """
        if not data.held:
            return self.outputs(data.paths)
        return _concatenate(self._seen).take(data.places)

    @torch.no_grad()
    def rewrite(self, weight: Tensor, bias: Tensor) -> None:
        assert self.sample is not None
        _, inputs = self.run(self.sample)
        assert inputs is not None
        self.head.write(weight, bias, inputs)

    def refuse_other_logits(self, found: np.ndarray, planned: Tensor) -> None:
        """Refuse a rewritten model that does not give what its new head gives."""
        layer = self.head.module
        is_half = layer.weight.element_size() < 4
        error = (torch.from_numpy(found).softmax(1) - planned.softmax(1)).abs().amax(1).mean()
        if error <= (0.05 if is_half else 0.002):
            return
        names = [
            n for n, x in self.module.named_parameters(remove_duplicate=False) if x is layer.weight
        ]
        cause = "is used twice, or its weight is computed from others"
        if len(names) > 1:
            cause = f"is tied to another layer ({some(map(quote, names))})"
        elif is_half:
            cause += (
                f", or {layer.weight.dtype} rounds it too coarsely, which `model.float()` mends"
            )
        raise InputError(
            f"With {quote(self.head.name)} refitted, the model does not give the outputs that "
            f"were planned: that layer {cause}. {_INSTEAD}"
        )


def _concatenate(parts: Sequence[Seen]) -> Seen:
    if not parts:
        return Seen(np.empty(0), None, np.empty(0))
    features = [part.features for part in parts if part.features is not None]
    return Seen(
        np.concatenate([part.logits for part in parts]),
        np.concatenate(features) if features else None,
        np.concatenate([part.contents for part in parts]),
    )


def _open(picture: Any) -> Image.Image:
    if isinstance(picture, Mapping):
        # In its stored mode, as Hugging Face's datasets give it.
        return open_upright(io.BytesIO(picture["bytes"]) if picture["bytes"] else picture["path"])
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, bytes):
        return to_rgb(open_upright(io.BytesIO(picture)))
    if isinstance(found := attempt(lambda path: to_rgb(open_upright(path)), Path(picture)), str):
        raise unreadable([found], 1)
    return found
