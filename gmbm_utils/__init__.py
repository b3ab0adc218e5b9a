"""Multi-attribute bias mitigation (GMBM), and the metrics that judge it.

The paper needs only the files beside this one: digits, models, losses, nn and metrics. They use
nothing from the folders. `__all__` is what is offered, and `help()` describes each name.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gmbm_utils import losses, nn
    from gmbm_utils.engine.core.dataset import Dataset
    from gmbm_utils.engine.core.settings import Range
    from gmbm_utils.engine.core.table import Table
    from gmbm_utils.engine.datasets import Published, register_dataset
    from gmbm_utils.engine.datasets.many_shortcuts import shortcut_digits
    from gmbm_utils.engine.methods import Method, register_method
    from gmbm_utils.engine.methods.gmbm import GMBM
    from gmbm_utils.engine.networks.backbones import Preprocessing, register_backbone
    from gmbm_utils.engine.networks.feed import Batch
    from gmbm_utils.engine.training.runs import Run
    from gmbm_utils.errors import InputError, TrainingError
    from gmbm_utils.metrics import conflicting_accuracy, maba, sba, unbiased_accuracy
    from gmbm_utils.study.compare import compare
    from gmbm_utils.study.excerpts import figure, table
    from gmbm_utils.study.report.our_tables import comparison
    from gmbm_utils.study.results import Results
    from gmbm_utils.study.study import Study
    from gmbm_utils.tools.audit.command import audit
    from gmbm_utils.tools.audit.report import Audit
    from gmbm_utils.tools.discover.command import Discovery, discover
    from gmbm_utils.tools.embed import embed
    from gmbm_utils.tools.export import export_onnx
    from gmbm_utils.tools.fit.command import Fitted, fit
    from gmbm_utils.tools.model.folder import load_model
    from gmbm_utils.tools.predict import predict
    from gmbm_utils.tools.repair.command import repair
    from gmbm_utils.tools.repair.repaired import Repaired
    from gmbm_utils.tools.tag.command import Tagged, tag

__version__ = "0.6.0"

# Imported on first use, so that an audit never pays for PyTorch.
_HOMES = {
    "Audit": "tools.audit.report",
    "Batch": "engine.networks.feed",
    "Dataset": "engine.core.dataset",
    "Discovery": "tools.discover.command",
    "Fitted": "tools.fit.command",
    "GMBM": "engine.methods.gmbm",
    "InputError": "errors",
    "Method": "engine.methods",
    "Preprocessing": "engine.networks.backbones",
    "Published": "engine.datasets",
    "Range": "engine.core.settings",
    "Repaired": "tools.repair.repaired",
    "Results": "study.results",
    "Run": "engine.training.runs",
    "Study": "study.study",
    "Table": "engine.core.table",
    "Tagged": "tools.tag.command",
    "TrainingError": "errors",
    "audit": "tools.audit.command",
    "compare": "study.compare",
    "comparison": "study.report.our_tables",
    "conflicting_accuracy": "metrics",
    "discover": "tools.discover.command",
    "embed": "tools.embed",
    "export_onnx": "tools.export",
    "figure": "study.excerpts",
    "fit": "tools.fit.command",
    "load_model": "tools.model.folder",
    "maba": "metrics",
    "predict": "tools.predict",
    "register_backbone": "engine.networks.backbones",
    "register_dataset": "engine.datasets",
    "register_method": "engine.methods",
    "repair": "tools.repair.command",
    "sba": "metrics",
    "shortcut_digits": "engine.datasets.many_shortcuts",
    "table": "study.excerpts",
    "tag": "tools.tag.command",
    "unbiased_accuracy": "metrics",
}
__all__ = [
    "Audit", "Batch", "Dataset", "Discovery", "Fitted", "GMBM", "InputError", "Method",
    "Preprocessing", "Published", "Range", "Repaired", "Results", "Run", "Study", "Table", "Tagged",
    "TrainingError", "audit", "compare", "comparison", "conflicting_accuracy", "discover", "embed",
    "export_onnx", "figure", "fit", "load_model", "losses", "maba", "nn", "predict",
    "register_backbone", "register_dataset", "register_method", "repair", "sba", "shortcut_digits",
    "table", "tag", "unbiased_accuracy",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gmbm_utils.{_HOMES[name]}"), name)
    if name in ("losses", "nn"):
        return import_module(f"gmbm_utils.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
