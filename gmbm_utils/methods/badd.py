"""BAdd (Sarridis et al., 2024): add the plain mean of frozen encoders' features."""

from dataclasses import dataclass
from typing import Literal

from gmbm_utils.core.settings import Option
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods.abil import ABIL


@register_method("badd", "BAdd")
class BAdd(ABIL):
    @dataclass(frozen=True)
    class Options(ABIL.Options):
        fusion: Literal["mean"] = "mean"
        encoders: Literal["frozen", "balanced"] = "frozen"

    version = 1
    relative_cost = 1.3

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        """It gets GMBM's second stage, with no penalty."""
        encoders = options.setdefault("encoders", setup.frozen_encoders)
        first = setup.base.using(cls.name, setup.encoders(encoders), **options)
        if setup.has_one_attribute and cls is BAdd:
            # Its weight is 1 under either fusion, so the two methods can share this stage.
            first = setup.abil(**options | {"fusion": "softmax"})
        return setup.tuned(first, weight=0.0)
