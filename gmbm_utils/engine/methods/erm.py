"""Empirical risk minimisation: plain cross-entropy, under the shared recipe."""

from gmbm_utils.engine.core.settings import Option
from gmbm_utils.engine.framework.base import Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec


@register_method("erm", "ERM")
class ERM(Method):
    version = 1
    relative_cost = 1.0


@register_method("erm-sampler", "ERM with the sampler")
class SampledERM(Method):
    version = 1
    relative_cost = 1.0

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return super().stages(setup.with_recipe(sampler=True), **options)
