"""Our repair of ABIL for a frozen trunk: bias features that say nothing of their own image."""

from dataclasses import dataclass, replace
from typing import Literal

from gmbm_utils.core.settings import Option
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods.abil import ABIL


@register_method("abil-per-value", "ABIL, per-value features")
class PerValueABIL(ABIL):
    """Frozen encoders, each value's mean feature, and more of it. There is no second stage."""

    @dataclass(frozen=True)
    class Options(ABIL.Options):
        encoders: Literal["joint", "frozen", "balanced"] = "frozen"
        features: Literal["per-image", "shuffled", "per-value"] = "per-value"
        scale: float = 3.0

    version = 1
    splits_over_processes = False  # the means are those of a process's own share

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return super().stages(replace(setup, encoder_training=setup.frozen_encoders), **options)
