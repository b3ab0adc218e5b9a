"""GMBM, the paper's method: ABIL, then GSFT."""

from dataclasses import dataclass

from torch import Tensor

from gmbm_utils.engine.core.settings import Option
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.abil import ABIL
from gmbm_utils.engine.methods.gsft import GSFT
from gmbm_utils.engine.networks.feed import Batch

# A subclass that defines nothing else can start from GMBM's own first stage.
_OF_STAGE_TWO = {"penalty", "Options", "ranges", "name", "title", "offered"}


@register_method("gmbm", "GMBM")
class GMBM(GSFT, ABIL):
    """The paper's method, as a base class for a variant of it.

    Override `attention` or `fuse` for the first stage, and `penalty` for the second. They are
    described in `losses`. A subclass is trained twice, once as each stage.

    Parameters
    ----------
    context : Context
        The run's `spec` and `dataset`. The trainer gives it.

    Examples
    --------
    >>> from gmbm_utils import Study, register_method
    >>> @register_method("gmbm-sharp")
    ... class Sharp(GMBM):
    ...     def attention(self, features, bias_features):
    ...         return (10 * super().attention(features, bias_features).log()).softmax(dim=1)
    >>> [stage.method for stage in Study().spec("gmbm-sharp").stages()]
    ['gmbm-sharp', 'gmbm-sharp']
    """

    @dataclass(frozen=True)
    class Options(GSFT.Options, ABIL.Options):
        """The options of both stages."""

    options: Options
    version = 1
    ranges = ABIL.ranges | GSFT.ranges

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        # Defaults that a subclass changes count as if they were given.
        usual = vars(GMBM.Options())
        options = {k: x for k, x in vars(cls.Options()).items() if x != usual.get(k)} | options
        of_abil, of_gsft = (_among(options, stage) for stage in (ABIL, GSFT))
        first = setup.abil(**of_abil)
        second = setup.tuned(first, **of_gsft)
        if cls is GMBM:
            return second
        own = {name: x for name, x in options.items() if name not in of_abil | of_gsft}
        own |= first.options
        defined = {name for kind in cls.__mro__ if kind not in GMBM.__mro__ for name in vars(kind)}
        if any(name == "__init__" or name[:2] != "__" for name in defined - _OF_STAGE_TWO):
            first = first.using(cls.name, first.parent, **own)
        return second.using(cls.name, first, **own | second.options)

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ABIL.unused(spec) + GSFT.unused(spec)

    @classmethod
    def cost(cls, spec: RunSpec) -> float:
        return (GSFT if _is_stage_two(spec) else ABIL).cost(spec)

    def __init__(self, context: Context) -> None:
        Method.__init__(self, context)
        self.is_stage_two = _is_stage_two(context.spec)
        if self.is_stage_two:
            self._start_gsft()
        else:
            self._start_abil()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return GSFT.forward(self, batch) if self.is_stage_two else ABIL.forward(self, batch)


def _among(options: dict[str, Option], stage: type[Method]) -> dict[str, Option]:
    return {name: x for name, x in options.items() if name in vars(stage.Options())}


def _is_stage_two(spec: RunSpec) -> bool:
    return spec.parent is not None and spec.parent.method in (ABIL.name, spec.method)
