"""A run's name: it changes when, and only when, something that shapes the run does."""

from gmbm_utils.core.code import code_behind
from gmbm_utils.core.files import digest
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS, Network
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models import backbones
from gmbm_utils.models.weights import weights_digest
from gmbm_utils.training.loop import Trainer

_LOOP = (
    Trainer.__init__, Trainer._new_method, Trainer._fit_trial,
    Trainer.order, Trainer.step, Trainer.epoch, Trainer._steps,
)  # fmt: skip
# What these modules do is either no part of training, or is in the key as a setting or as data.
_NOT_TRAINING = {
    "console", "disk_array", "errors", "files", "images", "machine", "settings",
    "backbones", "devices", "embeddings", "weights", "pipelines", "registry", "spec",
}  # fmt: skip
_DECLARATIONS = (
    "Options", "name", "title", "offered", "grid", "stages", "pretrained_defaults",
    "former_defaults", "default_backbone", "relative_cost", "splits_over_processes",
    "reads_validation",
)  # fmt: skip


def run_key(spec: RunSpec, fingerprint: str, device_type: str = "", processes: int = 1) -> str:
    """The device and the process count are ignored: they are facts in the run's record."""
    settings = spec.to_dict()
    settings["parent"] = spec.parent and run_key(spec.parent, fingerprint)
    settings["network"]["weights"] = _weights_identity(spec.network)
    key = digest(settings, fingerprint, code_digest(spec.method))
    return f"{spec.data.name}-{spec.method}-{key}"


def _weights_identity(network: Network) -> str:
    if not network.pretrained or network.name == GIVEN_EMBEDDINGS:
        return ""
    return backbones.identity(network) if network.embeds else weights_digest(network.weights)


def code_digest(method: str) -> str:
    """A digest of the code that trains `method`, be it in a file or in a notebook's cell."""
    return digest(
        code_behind([METHODS[method], *_LOOP], _is_not_training, _DECLARATIONS, [METHODS, Trainer])
    )


def _is_not_training(module: str) -> bool:
    return module.startswith("gmbm_utils.") and module.rpartition(".")[2] in _NOT_TRAINING
