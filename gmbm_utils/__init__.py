"""Multi-attribute bias mitigation (GMBM), and the metrics that judge it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gmbm_utils import _moved

if TYPE_CHECKING:
    from gmbm_utils.core.dataset import Dataset
    from gmbm_utils.datasets import register_dataset
    from gmbm_utils.methods import Method, register_method
    from gmbm_utils.models import Preprocessing, register_backbone
    from gmbm_utils.own_data.commands.auditing import audit
    from gmbm_utils.own_data.commands.discovering import discover
    from gmbm_utils.own_data.commands.embedding import embed
    from gmbm_utils.own_data.commands.fitting import fit
    from gmbm_utils.own_data.commands.predicting import predict
    from gmbm_utils.paper.study import Study

__all__ = [
    "Dataset", "Method", "Preprocessing", "Study", "audit", "discover", "embed", "fit", "predict",
    "register_backbone", "register_dataset", "register_method",
]  # fmt: skip
__version__ = "0.2.0"

# Imported on first use, so that an audit never pays for PyTorch.
_HOMES = {
    "Dataset": "core.dataset",
    "Method": "methods",
    "Preprocessing": "models",
    "Study": "paper.study",
    "audit": "own_data.commands.auditing",
    "discover": "own_data.commands.discovering",
    "embed": "own_data.commands.embedding",
    "fit": "own_data.commands.fitting",
    "predict": "own_data.commands.predicting",
    "register_backbone": "models",
    "register_dataset": "datasets",
    "register_method": "methods",
}

_moved.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gmbm_utils.{_HOMES[name]}"), name)
    return _moved.forwarder(__name__)(name)
