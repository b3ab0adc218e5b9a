"""`Model`: what `fit` scores, `predict` calls, `load_model` returns and ONNX exports."""

import copy
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import Files
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import Window, attempt_in_chunks, read_image, resize, upright
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.settings import GIVEN_EMBEDDINGS
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.networks import classifier as classifiers
from gmbm_utils.engine.networks.backbones import Preprocessing
from gmbm_utils.engine.networks.classifier import trunk_width
from gmbm_utils.engine.networks.embeddings import Frozen, preprocessing_at
from gmbm_utils.engine.networks.patches import Tokens
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError
from gmbm_utils.tools.model.decision import Decision

_BATCH = 32


class Model(nn.Module):
    """From images [n, 3, size, size] between 0 and 1 to logits, whose softmax is calibrated.

    One that was fitted on the user's own embeddings reads those instead.
    """

    def __init__(
        self,
        config: dict[str, Any],
        embedding: nn.Module | None,
        backbone: nn.Sequential,
        head: nn.Linear,
        identity: str,
    ) -> None:
        """`identity` changes whenever the weights of `embedding` may have."""
        super().__init__()
        self.config = config
        self.classes: list[str] = list(config["labels"])
        self.decision = Decision.from_config(config)
        self.embedding = embedding
        self.backbone = backbone
        self.head = copy.deepcopy(head)
        self.mean, self.std = (
            nn.Buffer(torch.tensor(config[name]).view(3, 1, 1), persistent=False)
            for name in ("mean", "std")
        )
        self._identity = identity
        self._stored_head = {f"head.{name}": x for name, x in head.state_dict().items()}
        # Inside the head, so that the model ends in a plain linear layer as any other does.
        if calibration := self.decision.calibration:
            self.head.weight.data *= calibration.scale
            self.head.bias.data.mul_(calibration.scale).add_(torch.tensor(calibration.offsets))
        self.eval()

    @classmethod
    def of(cls, run: Run, decision: Decision, window: Window) -> "Model":
        spec, schema, classifier = run.spec, run.schema, run.classifier()
        network, size = spec.network, spec.data.size
        mean, std = classifiers.pixel_statistics(network)
        steps, embedding, identity = Preprocessing(size, tuple(mean), tuple(std)), None, ""
        if network.embeds and network.name != GIVEN_EMBEDDINGS:
            steps, embedding = preprocessing_at(network, size), backbones.load(network, size)
            identity = backbones.identity(network)
        backbone = nn.Sequential(*classifiers.frozen_trunk(network), *classifier.backbone)
        if classifier.readout.pools_subject:
            embedding, backbone = subject_embedding(embedding, backbone), nn.Sequential()
            identity = digest(identity, run.record["files"])
        convolutions = [layer for layer in backbone if isinstance(layer, nn.Conv2d)]
        config = {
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
            "options": {stage.method: stage.options for stage in spec.stages()},
            "seed": spec.seed,
        }
        return cls(config, embedding, backbone, classifier.head, identity)

    def stored_weights(self) -> dict[str, Tensor]:
        """Collect the weights for model.safetensors.

        With the head as it was trained. Copies, since a module may tie two names to one.
        """
        state = self.state_dict() | self._stored_head
        return {name: value.cpu().contiguous().clone() for name, value in state.items()}

    @property
    def reads_images(self) -> bool:
        return self.config["backbone"] != GIVEN_EMBEDDINGS

    @property
    def window(self) -> Window:
        return self.config["window"] and tuple(self.config["window"])

    def preprocess(self, image: Image.Image) -> Tensor:
        """One PIL image as `forward` takes it: upright, in RGB, and resized whole."""
        if not self.reads_images:
            raise InputError("This model was fitted on your own embeddings. Give it those.")
        pixels = resize(upright(image), self.config["size"], self.window, self.config["resample"])
        return _as_inputs(pixels[None])[0]

    def forward(self, images: Tensor) -> Tensor:
        with devices.true_float32():
            inputs = ((images - self.mean) / self.std).contiguous() if self.reads_images else images
            return self._logits(inputs if self.embedding is None else self.embedding(inputs))

    def _logits(self, inputs: Tensor) -> Tensor:
        features = self.backbone(inputs)
        return self.head(F.normalize(features) if self.config["unit_features"] else features)

    def decide(self, logits: Tensor) -> Tensor:
        """The numbers of the classes that `predict` gives, which need not be the likeliest."""
        return self.decision.classes(logits)

    @torch.no_grad()
    def logits_of(
        self, source: Files | np.ndarray, is_exact: bool = True
    ) -> tuple[Tensor, dict[int, str]]:
        """Compute the logits of embeddings or of readable files, and list the others' faults."""
        device = devices.pick_device()
        self.to(device)
        chunks: Iterable[Any]
        if isinstance(source, np.ndarray):
            return torch.cat(
                [self(x.to(device)).cpu() for x in torch.tensor(source).split(4096)]
            ), {}
        if self.embedding is None:
            read = partial(read_image, size=self.config["size"], window=self.window)
            chunks = attempt_in_chunks(read, source.paths)
        else:  # the cache holds what `embedding` gave for the images that it has seen
            chunks = self._frozen(is_exact).vectors(source, Workspace.locate().cache, device)
        progress = Progress("Predicting", len(source.paths))
        logits, done = [torch.empty(0, len(self.classes))], 0
        faults: dict[int, str] = {}
        for chunk in chunks:
            faults |= {done + i: item for i, item in enumerate(chunk) if isinstance(item, str)}
            whole = [item for item in chunk if not isinstance(item, str)]
            for start in range(0, len(whole), _BATCH):
                batch = np.stack(whole[start : start + _BATCH])
                if self.embedding is None:
                    logits.append(self(_as_inputs(batch).to(device)).cpu())
                else:
                    logits.append(self._logits(torch.from_numpy(batch).to(device)).cpu())
            done += len(chunk)
            if self.embedding is None:  # embedding tells of its own progress
                progress.update(len(chunk))
        return torch.cat(logits), faults

    @torch.no_grad()
    def logits_of_tokens(self, chunks: Iterable[Tensor]) -> Tensor:
        """Compute the logits of a model that pools the subject, from cached tokens."""
        assert isinstance(self.embedding, nn.Sequential)
        pooling = self.to("cpu").embedding[1:]  # type: ignore[index]
        return torch.cat([self._logits(pooling(tokens)) for tokens in chunks])

    def _frozen(self, is_exact: bool) -> Frozen:
        config, module = self.config, self.embedding
        assert module is not None
        steps = Preprocessing(
            config["size"], tuple(config["mean"]), tuple(config["std"]), config["resample"]
        )
        name = config["backbone"]
        if name.startswith("custom/"):  # its code is not in the folder, and may have changed
            name = backbones.register_backbone(module, steps)
        return Frozen(name, self._identity, steps, lambda: module, is_exact)


def subject_embedding(dinov2: nn.Module | None, pooling: nn.Sequential) -> nn.Module:
    """Join DINOv2 and its pooling, so that what is cached for an image is one short vector."""
    assert dinov2
    return nn.Sequential(Tokens(dinov2), *pooling)


def _as_inputs(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255
