"""What notebook 00 and our additions take from the tools. It is no promise."""

from gmbm_utils.study import playground
from gmbm_utils.study.report import discovery_plots
from gmbm_utils.tools import examples, notebooks

__all__ = ["discovery_plots", "examples", "notebooks", "playground"]
