"""An exported model as an ordinary PyTorch module, and as an ONNX file."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from gmbm_utils.core.errors import InputError, TrainingError
from gmbm_utils.core.files import atomic, refuse_existing
from gmbm_utils.core.images import resized, upright
from gmbm_utils.own_data.export import model_folder
from gmbm_utils.own_data.export.output_folder import refuse_input

_AGREEMENT = 1e-4


class ImageClassifier(nn.Module):
    """From images [n, 3, size, size] between 0 and 1 to logits, whose softmax is calibrated."""

    def __init__(self, stored: model_folder.Model) -> None:
        super().__init__()
        self.config = stored.config
        self.classes: list[str] = list(stored.config["labels"])
        self.features = nn.Sequential(stored.embedding or nn.Identity(), stored.backbone)
        self.head = stored.head
        self.decision = stored.decision
        self._reads_images = stored.reads_images
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(stored.config[name]).view(3, 1, 1))
        calibration = self.decision.calibration
        offsets = calibration.offsets if calibration else [0.0] * len(self.classes)
        self.offsets = nn.Buffer(torch.tensor(offsets))
        with torch.no_grad():
            self.head.weight *= calibration.scale if calibration else 1
            self.head.bias.mul_(calibration.scale if calibration else 1).add_(self.offsets)

    def preprocess(self, image: Image.Image) -> Tensor:
        """One PIL image as `forward` takes it: upright, in RGB, and resized whole."""
        config = self.config
        if not self._reads_images:
            raise InputError("This model was fitted on your own embeddings. Give it those.")
        pixels = resized(upright(image), config["size"], config["window"], config["resample"])
        return torch.tensor(pixels).permute(2, 0, 1) / 255

    def forward(self, images: Tensor) -> Tensor:
        inputs = (
            (images - self.get_buffer("mean")) / self.get_buffer("std")
            if self._reads_images
            else images
        )
        features = self.features(inputs)
        return self.head(F.normalize(features) if self.config["unit_features"] else features)

    def decide(self, logits: Tensor) -> Tensor:
        """The numbers of the classes that `predict` gives, which need not be the likeliest."""
        if (threshold := self.decision.threshold) is None:
            return (logits - self.offsets).argmax(1)
        is_positive = torch.arange(len(self.classes), device=logits.device) == threshold.positive
        odds = logits[:, threshold.positive] - logits.masked_fill(is_positive, -1e30).logsumexp(1)
        others = (logits - self.offsets).masked_fill(is_positive, -1e30).argmax(1)
        return others.masked_fill(odds >= threshold.log_odds, threshold.positive)


def load_model(folder: str | Path, backbone: nn.Module | None = None) -> ImageClassifier:
    """What `fit` wrote, in float32, with `.preprocess`, `.classes` and `.decide`.

    `backbone` is the architecture of a model that was fitted on your own module.
    """
    return ImageClassifier(model_folder.load_model(folder, backbone)).requires_grad_().eval()


class _Answers(nn.Module):
    def __init__(self, classifier: ImageClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(images)
        return logits.softmax(1), self.classifier.decide(logits)


def export_onnx(
    model: str | Path,
    onnx: str | Path,
    *,
    overwrite: bool = False,
    backbone: nn.Module | None = None,
) -> Path:
    """Write one file that gives `probabilities` and `prediction`, once ONNX Runtime agrees."""
    path = Path(onnx).expanduser()
    refuse_existing(path, overwrite)
    refuse_input(path, Path(model).expanduser().glob("*") if path.suffix != ".onnx" else ())
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError(
            'ONNX needs more packages. In your clone, run: pip install ".[onnx]"'
        ) from None
    classifier = load_model(model, backbone)
    config, answers = classifier.config, _Answers(classifier).eval()
    shape = (3, config["size"], config["size"]) if classifier._reads_images else (config["width"],)
    sample = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            *(answers, (sample[:2],)),
            input_names=["images"],
            output_names=["probabilities", "prediction"],
            dynamic_shapes=({0: torch.export.Dim("n")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    for name in ("labels", "size", "resample", "window"):
        program.model.metadata_props[name] = json.dumps(config[name])
    with atomic(path) as partial, torch.no_grad():
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        error = np.abs(
            session.run(None, {"images": sample.numpy()})[0] - answers(sample)[0].numpy()
        )
        if not error.max() <= _AGREEMENT:
            raise TrainingError(
                f"In ONNX Runtime the probabilities differ by {error.max():.2g}, so nothing was "
                "written. Use `load_model`, or upgrade torch and onnxruntime."
            )
    return path
