"""An exported model: a folder with the backbone and head, and all that is needed to use them."""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gmbm_utils import __version__, models
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest, file_digest, write_bytes, write_json
from gmbm_utils.core.images import SIXTEEN_BITS, Window, read_image
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS, Network
from gmbm_utils.models import Preprocessing, backbones, devices
from gmbm_utils.models.classifier import trunk_width
from gmbm_utils.models.embeddings import Embedder, Frozen, preprocessing_at
from gmbm_utils.models.precision import FLOAT32, INT8, fastest
from gmbm_utils.own_data.export.decision import Decision
from gmbm_utils.own_data.export.ownership import current
from gmbm_utils.training.runs import Run

FORMAT_VERSION = 3
WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"
_UNSAID_BY_VERSION_1 = {
    "activation": "relu", "linear": False, "width": 0, "resample": "bilinear",
    "window": SIXTEEN_BITS,
}  # fmt: skip


class Model(nn.Module):
    """From RGB bytes [n, size, size, 3] to logits. `config` is the folder's config.json.

    One that was fitted on the user's own embeddings reads those instead.
    """

    def __init__(
        self,
        config: dict[str, Any],
        trunk: nn.Sequential,
        classifier: models.Classifier,
        embedding: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.embedding = embedding
        self.backbone = nn.Sequential(*trunk, *classifier.backbone)
        self.head = classifier.head
        self._logits = classifier.logits
        self._embedders: dict[torch.device, Embedder] = {}

    @property
    def reads_images(self) -> bool:
        return self.config.get("backbone") != GIVEN_EMBEDDINGS

    @property
    def is_before_version_3(self) -> bool:
        """Such a model answers as it did then: with no int8, and no second look at close calls."""
        return self.config["format_version"] < 3

    def read(self, path: Path) -> np.ndarray:
        """A file as this model's training read its own."""
        config = self.config
        is_drafted = self.embedding is not None
        return read_image(path, config["size"], config["window"], config["resample"], is_drafted)

    def forward(self, pixels: Tensor) -> Tensor:
        return self._logits(self.backbone(self._inputs(pixels)))

    def frozen(self) -> Frozen | None:
        """The backbone that embeds, if there is one."""
        config, module = self.config, self.embedding
        if module is None:
            return None
        steps = Preprocessing(
            config["size"], tuple(config["mean"]), tuple(config["std"]), config["resample"]
        )
        name = config["backbone"]
        if name.startswith("custom/"):  # its code is not in the folder, and may have changed
            name = backbones.register_backbone(module, steps)
        return Frozen(name, config["sha256"], steps, lambda: module)

    @torch.no_grad()
    def from_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return self._logits(self.backbone(torch.from_numpy(vectors))).numpy()

    def _inputs(self, pixels: Tensor) -> Tensor:
        if not self.reads_images:
            return pixels.float()
        config, device = self.config, pixels.device
        if self.embedding is None:
            mean, std = (torch.tensor(config[name], device=device) for name in ("mean", "std"))
            return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
        if device not in self._embedders:
            steps = Preprocessing(config["size"], config["mean"], config["std"])
            is_exact = self.is_before_version_3 and fastest(device) == INT8
            precision = FLOAT32 if is_exact else None
            self._embedders[device] = Embedder(self.embedding, steps, device, precision)
        return self._embedders[device](pixels)

    @property
    def decision(self) -> Decision:
        return Decision.from_config(self.config)

    def probabilities(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return map(self.decision.probabilities, self.logits(chunks))

    @torch.no_grad()
    def logits(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        device = devices.pick_device()
        self.to(device)
        for chunk in chunks:
            for batch in torch.from_numpy(chunk).split(32):
                yield self(batch.to(device)).cpu().numpy()


def write_model(run: Run, method: str, folder: Path, window: Window, decision: Decision) -> None:
    spec, schema = run.spec, run.schema
    network, size = spec.network, spec.data.size
    mean, std = models.pixel_statistics(network)
    steps = Preprocessing(size, tuple(mean), tuple(std))
    embedding = None
    if network.embeds and network.name != GIVEN_EMBEDDINGS:
        embedding, steps = backbones.load(network, size), preprocessing_at(network, size)
    classifier = run.classifier()
    model = Model({}, models.frozen_trunk(network), classifier, embedding)
    # Copies, because a user's module may tie two names to one tensor.
    tensors = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
    write_bytes(folder / WEIGHTS, save(tensors))
    convolutions = [layer for layer in model.backbone if isinstance(layer, nn.Conv2d)]
    config = {
        "format_version": FORMAT_VERSION,
        "backbone": network.name,
        "tuned_stages": network.tuned_stages,
        "width": trunk_width(network) if network.embeds else 0,
        "convolutions": [
            [c.out_channels, c.kernel_size[0], c.stride[0], c.padding[0]] for c in convolutions
        ],
        **asdict(classifier.readout),
        **asdict(steps),
        "window": window,
        **decision.to_config(),
        "labels": schema.classes,
        "target": schema.target,
        "biases": schema.attributes,
        "method": method,
        "options": {stage.method: stage.options for stage in spec.stages()},
        "seed": spec.seed,
        "made_by": f"gmbm-utils {__version__}",
        "sha256": file_digest(folder / WEIGHTS),
    }
    write_json(folder / CONFIG, config | {"checksum": digest(config)})


def load_model(folder: str | Path, backbone: nn.Module | None = None) -> Model:
    """`backbone` is the architecture of a model that was fitted on the user's own module."""
    folder = Path(folder).expanduser()
    try:
        config = json.loads(current(folder, CONFIG).read_text(encoding="utf-8-sig"))
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release. Upgrade gmbm-utils.")
        _verify(folder, config)
        model = _bare(_UNSAID_BY_VERSION_1 | config, backbone)
        weights = load_file(current(folder, WEIGHTS))
        if not all(x.isfinite().all() for x in weights.values()) or _is_blank(config, weights):
            raise ValueError("its weights are damaged")
        model.load_state_dict(weights)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a whole model folder ({str(error).splitlines()[0]}). It needs the "
            f"{CONFIG} and {WEIGHTS} that `gmbm fit` wrote: copy them again, or fit again."
        ) from None
    return model.eval()


def _verify(folder: Path, config: dict[str, Any]) -> None:
    if config["format_version"] == 1:
        return
    if config["checksum"] != digest({k: v for k, v in config.items() if k != "checksum"}):
        raise ValueError(f"{CONFIG} is damaged or edited: it fails its checksum")
    if config["sha256"] != file_digest(current(folder, WEIGHTS)):
        raise ValueError(f"{WEIGHTS} is damaged: it fails its checksum")


def _is_blank(config: dict[str, Any], weights: dict[str, Tensor]) -> bool:
    """Version 1 has no checksum, but a copy that was cut short shows as a matrix of zeros."""
    return config["format_version"] == 1 and any(
        x.ndim > 1 and not x.any() for x in weights.values()
    )


def _bare(config: dict[str, Any], own: nn.Module | None) -> Model:
    network = Network(config["backbone"], "", config["tuned_stages"], config["width"])
    readout = models.Readout(config["unit_features"], config["activation"], config["linear"])
    classifier = models.Classifier(network, len(config["labels"]), False, readout)
    embedding = None
    if own is not None:
        embedding = copy.deepcopy(own)
    elif network.name.startswith("custom/") and network.name not in backbones.CUSTOM:
        raise InputError(
            f"This model stands on your own module, {network.name}, whose code is not stored. "
            "From Python, call predict(..., backbone=module); its weights are in the folder."
        )
    elif network.embeds and network.name != GIVEN_EMBEDDINGS:
        embedding = backbones.load(network, config["size"], pretrained=False)
    return Model(config, models.frozen_trunk(network, pretrained=False), classifier, embedding)
