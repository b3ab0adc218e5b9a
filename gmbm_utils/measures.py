"""From a finished run to the named numbers of `results.csv`. Changing one retrains nothing."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gmbm_utils.audit_report import Audit
from gmbm_utils.metrics import MOST_ATTRIBUTES, Outcomes
from gmbm_utils.store import Run

_GEOMETRY = ("norm", "cosine", "attention")


def outcomes(run: Run, rows: np.ndarray | None = None, max_order: int | None = None) -> Outcomes:
    """The run's saved test predictions, or some rows of them, ready to score."""
    labels, predictions, biases = (
        run[name] if rows is None else run[name][rows]
        for name in ("labels", "predictions", "biases")
    )
    training = run["train_labels"], run["train_biases"]
    return Outcomes(labels, predictions, biases, len(run.schema.classes), *training, max_order)


def audit_runs(runs: Mapping[str, Run], notes: Sequence[str] = ()) -> Audit:
    """Compare runs that share a test set, as `gmbm audit` would."""
    schema = next(iter(runs.values())).schema
    max_order = None if len(schema.attributes) <= MOST_ATTRIBUTES else 1
    models = {name: outcomes(run, max_order=max_order) for name, run in runs.items()}
    return Audit(schema, models, tuple(notes))


def _stages(run: Run) -> list[Run]:
    return [*(_stages(run.parent) if run.parent else []), run]


def measure(run: Run, brief: bool = False) -> dict[str, float]:
    """Every metric of a run. A name such as `unbiased:sports` belongs to one attribute."""
    scored = outcomes(run)
    values = scored.summary()
    if not brief:
        for j, attribute in enumerate(run.schema.attributes):
            values |= {f"{name}:{attribute}": x for name, x in scored.attribute(j).items()}
        for convention in ("paper", "release"):
            values |= {
                f"maba_{convention}_{name}": x for name, x in scored.maba(convention).items()
            }
        values["core_seconds"] = sum(s.history["core_seconds"].sum() for s in _stages(run))
    if run.spec.method == "abil":
        # Table S5: the mean and variance, over epochs, of each epoch's training mean.
        for name, series in run.history.items():
            if name.startswith(_GEOMETRY):
                values |= {name: series.mean(), f"{name}_variance": series.var(ddof=0)}
                values[f"{name}_last"] = series.iloc[-1]
    if not brief and run.spec.data.q is None:
        for cell in scored.cells(range(scored.biases.shape[1])).to_dict("records"):
            codes = [cell[name] for name in cell if name.startswith(("label", "value"))]
            values[f"group_size:{'-'.join(map(str, codes))}"] = cell["n"]
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
