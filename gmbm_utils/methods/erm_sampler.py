"""ERM with the release's sampler, which photographs otherwise go without."""

from gmbm_utils.core.settings import Option
from gmbm_utils.framework.base import Method
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec


@register_method("erm-sampler", "ERM with the sampler")
class SampledERM(Method):
    version = 1
    relative_cost = 1.0

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return super().stages(setup.with_recipe(sampler=True), **options)
