"""Multi-attribute bias mitigation (GMBM), and the metrics that judge it.

`__all__` is what is offered, and docs/api.md describes it. Every other name is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gmbm_utils import _moved

if TYPE_CHECKING:
    from gmbm_utils import losses, nn
    from gmbm_utils.core.dataset import Dataset
    from gmbm_utils.core.errors import InputError, TrainingError
    from gmbm_utils.core.settings import Range
    from gmbm_utils.core.table import Table
    from gmbm_utils.datasets import Published, register_dataset
    from gmbm_utils.methods import Method, register_method
    from gmbm_utils.metrics import maba, sba
    from gmbm_utils.models import Preprocessing, register_backbone
    from gmbm_utils.models.feed import Batch
    from gmbm_utils.own_data.commands.auditing import audit
    from gmbm_utils.own_data.commands.discovering import Discovery, discover
    from gmbm_utils.own_data.commands.embedding import embed
    from gmbm_utils.own_data.commands.fitting import Fitted, fit
    from gmbm_utils.own_data.commands.predicting import predict
    from gmbm_utils.own_data.commands.repairing import Repaired, repair
    from gmbm_utils.own_data.commands.tagging import Tagged, tag
    from gmbm_utils.own_data.export.plain_model import export_onnx, load_model
    from gmbm_utils.own_data.pages.audit_report import Audit
    from gmbm_utils.paper.results import Results
    from gmbm_utils.paper.study import Study
    from gmbm_utils.report.compare import compare
    from gmbm_utils.report.our_tables import comparison
    from gmbm_utils.training.runs import Run

__version__ = "0.3.0"

# Imported on first use, so that an audit never pays for PyTorch.
_HOMES = {
    "Audit": "own_data.pages.audit_report",
    "Batch": "models.feed",
    "Dataset": "core.dataset",
    "Discovery": "own_data.commands.discovering",
    "Fitted": "own_data.commands.fitting",
    "InputError": "core.errors",
    "Method": "methods",
    "Preprocessing": "models",
    "Published": "datasets",
    "Range": "core.settings",
    "Repaired": "own_data.commands.repairing",
    "Results": "paper.results",
    "Run": "training.runs",
    "Study": "paper.study",
    "Table": "core.table",
    "Tagged": "own_data.commands.tagging",
    "TrainingError": "core.errors",
    "audit": "own_data.commands.auditing",
    "compare": "report.compare",
    "comparison": "report.our_tables",
    "discover": "own_data.commands.discovering",
    "embed": "own_data.commands.embedding",
    "export_onnx": "own_data.export.plain_model",
    "fit": "own_data.commands.fitting",
    "load_model": "own_data.export.plain_model",
    "maba": "metrics",
    "predict": "own_data.commands.predicting",
    "register_backbone": "models",
    "register_dataset": "datasets",
    "register_method": "methods",
    "repair": "own_data.commands.repairing",
    "sba": "metrics",
    "tag": "own_data.commands.tagging",
}
__all__ = [
    "Audit", "Batch", "Dataset", "Discovery", "Fitted", "InputError", "Method", "Preprocessing",
    "Published", "Range", "Repaired", "Results", "Run", "Study", "Table", "Tagged", "TrainingError",
    "audit", "compare", "comparison", "discover", "embed", "export_onnx", "fit", "load_model",
    "losses", "maba", "nn", "predict", "register_backbone", "register_dataset", "register_method",
    "repair", "sba", "tag",
]  # fmt: skip

_moved.install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gmbm_utils.{_HOMES[name]}"), name)
    return _moved.forwarder(__name__)(name)
