"""Scores by group, their uncertainty, and what the evidence supports. Nothing here has words."""

from gmbm_utils import _moved

__getattr__ = _moved.forwarder(__name__)
