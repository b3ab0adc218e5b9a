"""Finished runs as an audit."""

from collections.abc import Mapping, Sequence

from gmbm_utils.metrics import MOST_ATTRIBUTES
from gmbm_utils.own_data.pages.audit_report import Audit
from gmbm_utils.training.runs import Run
from gmbm_utils.training.scores import outcomes


def audit_runs(runs: Mapping[str, Run], notes: Sequence[str] = ()) -> Audit:
    """Compare runs that share a test set, as `gmbm audit` would."""
    schema = next(iter(runs.values())).schema
    max_order = None if len(schema.attributes) <= MOST_ATTRIBUTES else 1
    models = {name: outcomes(run, max_order=max_order) for name, run in runs.items()}
    return Audit(schema, models, tuple(notes))
