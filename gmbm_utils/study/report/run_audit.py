"""Finished runs as an audit."""

from collections.abc import Mapping, Sequence

from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.metrics import affordable_order
from gmbm_utils.tools.audit.report import Audit


def audit_runs(runs: Mapping[str, Run], notes: Sequence[str] = ()) -> Audit:
    """Compare runs that share a test set, as `gmbm audit` would."""
    first = next(iter(runs.values()))
    schema = first.schema
    max_order = affordable_order(
        len(schema.attributes), first.record["n_train"] + first.record["n_test"]
    )
    models = {name: outcomes(run, max_order=max_order) for name, run in runs.items()}
    return Audit(schema, models, tuple(notes))
