"""The parts that the notebooks open up to explain. It changes with them, and is no promise."""

from gmbm_utils.engine.datasets.coco import caption_gender
from gmbm_utils.engine.framework import priors, tagging
from gmbm_utils.engine.methods import gating
from gmbm_utils.engine.training import pool
from gmbm_utils.study import latent, plan, search, theory, variants
from gmbm_utils.study.workbench import Workbench

__all__ = [
    "Workbench", "caption_gender", "gating", "latent", "plan", "pool",
    "priors", "search", "tagging", "theory", "variants",
]  # fmt: skip
