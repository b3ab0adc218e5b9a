"""What the notebooks show: tables, verdicts and plots. It changes with them, and is no promise."""

from gmbm_utils.study.report import (
    as_released,
    diagrams,
    explanations,
    result_plots,
    run_plots,
    samples,
    trial,
    verdicts,
)
from gmbm_utils.study.report.claims import claim_tables, tally
from gmbm_utils.study.report.our_tables import beside_committed
from gmbm_utils.study.report.render import render

__all__ = [
    "as_released", "beside_committed", "claim_tables", "diagrams", "explanations", "render",
    "result_plots", "run_plots", "samples", "tally", "trial", "verdicts",
]  # fmt: skip
