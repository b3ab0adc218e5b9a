"""Multi-attribute bias mitigation (GMBM), and the metrics that judge it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gmbm_utils.auditing import audit
    from gmbm_utils.fitting import fit
    from gmbm_utils.model_folder import predict
    from gmbm_utils.study import Study

__all__ = ["Study", "audit", "fit", "predict"]
__version__ = "0.1.0"

# Imported on first use, so that an audit never pays for PyTorch.
_HOMES = {"audit": "auditing", "fit": "fitting", "predict": "model_folder", "Study": "study"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gmbm_utils.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gmbm_utils' has no attribute {name!r}")
