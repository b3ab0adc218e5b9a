"""An exported model: a folder with the backbone and head, and all that is needed to use them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gmbm_utils import __version__, models
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import write_bytes, write_json, write_text
from gmbm_utils.core.settings import Network
from gmbm_utils.core.table import Table, markdown
from gmbm_utils.methods import METHODS
from gmbm_utils.paper import variants
from gmbm_utils.training.runs import Run

FORMAT_VERSION = 1
WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"


class Model(nn.Module):
    """From RGB bytes [n, size, size, 3] to logits. `config` is the folder's config.json."""

    def __init__(
        self, config: dict[str, Any], trunk: nn.Sequential, classifier: models.Classifier
    ) -> None:
        super().__init__()
        self.config = config
        self.backbone, self.head = nn.Sequential(*trunk, *classifier.backbone), classifier.head

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (
            torch.tensor(self.config[name], device=pixels.device) for name in ("mean", "std")
        )
        features = self.backbone(((pixels / 255 - mean) / std).permute(0, 3, 1, 2))
        return self.head(F.normalize(features) if self.config["unit_features"] else features)


def export(run: Run, method: str, folder: Path, scores: Table, notes: Iterable[str]) -> None:
    spec, schema = run.spec, run.schema
    mean, std = models.pixel_statistics(spec.network)
    model = Model({}, models.frozen_trunk(spec.network), run.classifier())
    convolutions = [layer for layer in model.backbone if isinstance(layer, nn.Conv2d)]
    config = {
        "format_version": FORMAT_VERSION,
        "backbone": spec.network.name,
        "tuned_stages": spec.network.tuned_stages,
        "convolutions": [
            [c.out_channels, c.kernel_size[0], c.stride[0], c.padding[0]] for c in convolutions
        ],
        "unit_features": METHODS[spec.method].unit_features,
        "size": spec.data.size,
        "mean": mean,
        "std": std,
        "labels": schema.classes,
        "target": schema.target,
        "biases": schema.attributes,
        "method": method,
        "options": {stage.method: stage.options for stage in spec.stages()},
        "seed": spec.seed,
        "made_by": f"gmbm-utils {__version__}",
    }
    tensors = {name: value.contiguous() for name, value in model.state_dict().items()}
    write_bytes(folder / WEIGHTS, save(tensors))
    write_text(folder / CARD, _card(run, method, scores, notes))
    write_json(folder / CONFIG, config)


def _card(run: Run, method: str, scores: Table, notes: Iterable[str]) -> str:
    spec, schema = run.spec, run.schema
    start = (
        f"pretrained weights {Path(spec.network.weights).name}"
        if spec.network.pretrained
        else "random weights"
    )
    epochs = " + ".join(str(stage.recipe.epochs) for stage in spec.stages())
    about = (
        f"Predicts '{schema.target}' ({', '.join(schema.classes)}) from an image alone. It was "
        f"trained with {variants.title(method)}, with {', '.join(schema.attributes)} named as "
        f"biases. The backbone is {spec.network.name} at {spec.data.size} pixels, from {start}; "
        f"{epochs} epochs, seed {spec.seed}."
    )
    card = [
        "# Model card",
        markdown(about),
        "## Use\n\n    gmbm predict THIS_FOLDER IMAGE_OR_FOLDER --out predictions.csv",
        "## Data\n\n" + "\n".join(f"- {markdown(note)}" for note in notes),
        "## Scores on the held-out images\n\n" + scores.to_markdown().strip(),
        "## Limits\n\nOnly the named biases were treated, and none is removed for certain. "
        "The scores come from one seed, and hold only for images like the held-out ones.",
    ]
    return "\n\n".join(card) + "\n"


def load_model(folder: str | Path) -> Model:
    folder = Path(folder)
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release. Upgrade gmbm-utils.")
        network = Network(config["backbone"], tuned_stages=config["tuned_stages"])
        classifier = models.Classifier(network, len(config["labels"]), pretrained=False)
        model = Model(config, models.frozen_trunk(network, pretrained=False), classifier)
        model.load_state_dict(load_file(folder / WEIGHTS))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a whole model folder ({str(error).splitlines()[0]}). It needs the "
            f"{CONFIG} and {WEIGHTS} that `gmbm fit` wrote."
        ) from None
    return model.eval()
