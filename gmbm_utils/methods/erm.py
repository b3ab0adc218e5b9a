"""Empirical risk minimisation: plain cross-entropy, under the shared recipe."""

from gmbm_utils.framework.base import Method
from gmbm_utils.framework.registry import register_method


@register_method("erm", "ERM")
class ERM(Method):
    version = 1
    relative_cost = 1.0
