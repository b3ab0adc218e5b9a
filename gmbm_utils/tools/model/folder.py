"""An exported model: a folder with the backbone and head, and all that is needed to use them."""

import copy
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gmbm_utils import __version__
from gmbm_utils.engine.core.files import digest, file_digest, write_bytes, write_json
from gmbm_utils.engine.core.images import SIXTEEN_BITS
from gmbm_utils.engine.core.settings import GIVEN_EMBEDDINGS, Network
from gmbm_utils.engine.networks import backbones
from gmbm_utils.engine.networks import classifier as classifiers
from gmbm_utils.engine.training.runs import RECORD, Run
from gmbm_utils.errors import InputError
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.model.decision import Decision
from gmbm_utils.tools.model.model import Model, subject_embedding
from gmbm_utils.tools.output.ownership import current

FORMAT_VERSION = 5
WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"
SHIPPED = Path(__file__).parents[2] / "shipped"
_UNSAID_BY_EARLIER_VERSIONS = {
    "activation": "relu", "linear": False, "width": 0, "resample": "bilinear",
    "window": SIXTEEN_BITS, "sha256": "", "pools_subject": False, "keeps_whole": False,
}  # fmt: skip


def write_model(model: Model, method: str, folder: Path) -> None:
    write_bytes(folder / WEIGHTS, save(model.stored_weights()))
    config = {
        "format_version": FORMAT_VERSION,
        **model.config,
        "method": method,
        "made_by": f"gmbm-utils {__version__}",
        "sha256": file_digest(folder / WEIGHTS),
    }
    write_json(folder / CONFIG, config | {"checksum": digest(config)})


@command
def load_model(folder: str | Path | Run, backbone: nn.Module | None = None) -> Model:
    """Open a shipped model, one that `fit` wrote, or a study's run, as a PyTorch module.

    Parameters
    ----------
    folder : path, str or Run
        A model's folder; a run, or its folder; or a digit model that comes with the package:
        "fb-cmnist-erm", "fb-cmnist-badd", "fb-cmnist-gmbm" or "fb-cmnist-gmbm-release".
    backbone : torch.nn.Module, optional
        For a model that was fitted on your own module, that module again.

    Returns
    -------
    torch.nn.Module
        It gives logits. Its `preprocess` makes an image its input, `decide` makes logits a
        class's number, and `classes` names those.

    Examples
    --------
    >>> from PIL import Image
    >>> model = load_model("fb-cmnist-gmbm")
    >>> model(model.preprocess(Image.new("RGB", (28, 28), "red"))[None]).shape
    torch.Size([1, 10])
    """
    folder = model_folder(folder)
    if (folder / RECORD).exists() and not current(folder, CONFIG).exists():
        return _model_of(Run(folder))
    try:
        config = json.loads(current(folder, CONFIG).read_text(encoding="utf-8-sig"))
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a later release. Upgrade gmbm-utils.")
        _verify(folder, config)
        weights = load_file(current(folder, WEIGHTS))
        if not all(x.isfinite().all() for x in weights.values()) or _is_blank(config, weights):
            raise ValueError("its weights are damaged")
        return _assemble(_UNSAID_BY_EARLIER_VERSIONS | config, weights, backbone).requires_grad_()
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        shipped = "" if folder.exists() else f" We ship {', '.join(_shipped_names())}."
        raise InputError(
            f"{folder} is not a whole model folder ({str(error).splitlines()[0]}). It needs the "
            f"{CONFIG} and {WEIGHTS} that `gmbm fit` wrote: copy them again, or fit again."
            + shipped
        ) from None


def model_folder(model: str | Path | Run) -> Path:
    """Find where a model lies. A folder of the user's own comes before a shipped model's name."""
    if isinstance(model, Run):
        return model.folder
    folder = Path(model).expanduser()
    return SHIPPED / model if model in _shipped_names() and not folder.exists() else folder


def _shipped_names() -> list[str]:
    return sorted(each.name for each in SHIPPED.iterdir())


def _model_of(run: Run) -> Model:
    if not run.is_finished():
        raise InputError(f"The run in {run.folder} is unfinished or damaged. Train it again.")
    return Model.of(run, Decision(), SIXTEEN_BITS).requires_grad_()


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


def _assemble(config: dict[str, Any], weights: dict[str, Tensor], own: nn.Module | None) -> Model:
    network = Network(config["backbone"], "", config["tuned_stages"], config["width"])
    readout = classifiers.Readout(
        **{field.name: config[field.name] for field in fields(classifiers.Readout)}
    )
    classifier = classifiers.Classifier(network, len(config["labels"]), False, readout)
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
    backbone = nn.Sequential(
        *classifiers.frozen_trunk(network, pretrained=False), *classifier.backbone
    )
    if readout.pools_subject:
        embedding, backbone = subject_embedding(embedding, backbone), nn.Sequential()
    parts = {"embedding": embedding, "backbone": backbone, "head": classifier.head}
    nn.ModuleDict({name: x for name, x in parts.items() if x is not None}).load_state_dict(weights)
    return Model(config, embedding, backbone, classifier.head, config["sha256"])
