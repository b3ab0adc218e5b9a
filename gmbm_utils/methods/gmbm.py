"""GMBM, the paper's method: ABIL, then GSFT."""

from dataclasses import dataclass, fields, replace

from gmbm_utils.core.settings import Option
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods.abil import ABIL
from gmbm_utils.methods.gsft import GSFT


@register_method("gmbm", "GMBM")
class GMBM(GSFT):
    @dataclass(frozen=True)
    class Options(GSFT.Options, ABIL.Options):
        """Those of both stages."""

    version = 1
    ranges = ABIL.ranges | GSFT.ranges

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        names = {field.name for field in fields(ABIL.Options)}
        first = setup.abil(**{name: x for name, x in options.items() if name in names})
        second = {name: x for name, x in options.items() if name not in names}
        second.setdefault("weight", setup.penalty_weight)
        second.setdefault("scope", setup.tuning_scope)
        # A subclass brings a second stage of its own.
        return replace(
            setup.tuned(first), method="gsft" if cls is GMBM else cls.name, options=second
        )
