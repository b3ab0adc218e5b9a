"""What the notebooks show: tables, verdicts and plots. It changes with them, and is no promise."""

from gmbm_utils.study.report import diagrams, result_plots, run_plots, samples, trial, verdicts
from gmbm_utils.study.report.claims import claim_tables, tally
from gmbm_utils.study.report.our_tables import beside_committed
from gmbm_utils.study.report.render import render
from gmbm_utils.study.report.run_audit import audit_runs
from gmbm_utils.study.report.tables import table

__all__ = [
    "audit_runs", "beside_committed", "claim_tables", "diagrams", "render",
    "result_plots", "run_plots", "samples", "table", "tally", "trial", "verdicts",
]  # fmt: skip
