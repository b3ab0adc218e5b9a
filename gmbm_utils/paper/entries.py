"""From a finished run to the named numbers of `results.csv`. Changing one retrains nothing."""

import math
from collections.abc import Mapping

import numpy as np

from gmbm_utils.core.dataset import Split
from gmbm_utils.datasets import BENCHMARKS
from gmbm_utils.training.runs import Run
from gmbm_utils.training.scores import outcomes

_GEOMETRY = ("norm", "cosine", "attention")
_MOST_GROUPS_LISTED = 200


def time_used(run: Run) -> dict[str, float]:
    """`core_seconds` for the stages that a CPU trained, and `gpu_seconds` for a GPU's."""
    used: dict[str, float] = {}
    for stage in run.stages():
        on_gpu = stage.record["device"] == "cuda"
        name, clock = ("gpu_seconds", "seconds") if on_gpu else ("core_seconds", "core_seconds")
        used[name] = used.get(name, 0) + stage.history[clock].sum() * stage.record["processes"]
    return used


def own_scores(run: Run) -> Mapping[str, float]:
    """Those that the run's benchmark defines for itself."""
    source = BENCHMARKS.get(run.spec.data.name)
    if source is None or source.scores is None:
        return {}
    labels = run["train_labels"]
    train = Split(np.arange(len(labels)), labels, run["train_biases"])
    test = Split(run["rows"], run["labels"], run["biases"])
    return source.scores(train, test, run["predictions"] == test.labels)


def measure(run: Run, brief: bool = False) -> dict[str, float]:
    """Every metric of a run. A name such as `unbiased:sports` belongs to one attribute."""
    scored = outcomes(run)
    values = scored.summary()
    values |= own_scores(run)
    if len(run.schema.classes) == 2 and np.ptp(run["labels"]):
        from sklearn.metrics import roc_auc_score  # a second to import, and few runs need it

        values["auroc"] = 100 * roc_auc_score(run["labels"], np.diff(run["logits"]).ravel())
    if not brief:
        for j, attribute in enumerate(run.schema.attributes):
            values |= {f"{name}:{attribute}": x for name, x in scored.attribute(j).items()}
        for convention in ("paper", "release") if run.schema.attributes else ():
            values |= {
                f"maba_{convention}_{name}": x for name, x in scored.maba(convention).items()
            }
        values |= time_used(run)
    if run.spec.method == "abil":
        # Table S5: the mean and variance, over epochs, of each epoch's training mean.
        for name, series in run.history.items():
            if name.startswith(_GEOMETRY):
                values |= {name: series.mean(), f"{name}_variance": series.var(ddof=0)}
                values[f"{name}_last"] = series.iloc[-1]
    groups = scored.cells(range(scored.biases.shape[1]))
    if not brief and run.spec.data.q is None and len(groups) <= _MOST_GROUPS_LISTED:
        for cell in groups.to_dict("records"):
            codes = [cell[name] for name in cell if name.startswith(("label", "value"))]
            values[f"group_size:{'-'.join(map(str, codes))}"] = cell["n"]
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
