"""The parts that the notebooks open up to explain. It changes with them, and is no promise."""

from gmbm_utils.datasets import digits
from gmbm_utils.datasets.coco import caption_gender
from gmbm_utils.framework import priors, tagging
from gmbm_utils.methods import gating
from gmbm_utils.paper import latent, plan, search, theory, variants
from gmbm_utils.tools import examples, notebooks
from gmbm_utils.training import pool
from gmbm_utils.training.cache import train
from gmbm_utils.training.loop import Trainer
from gmbm_utils.training.scores import outcomes

__all__ = [
    "Trainer", "caption_gender", "digits", "examples", "gating", "latent", "notebooks", "outcomes",
    "plan", "pool", "priors", "search", "tagging", "theory", "train", "variants",
]  # fmt: skip
