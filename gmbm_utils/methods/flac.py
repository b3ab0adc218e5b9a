"""FLAC: suppressing attribute-class associations (Sarridis et al., TPAMI 2025)."""

from dataclasses import dataclass, replace

from torch import Tensor

from gmbm_utils.core.settings import Option, Range
from gmbm_utils.framework.base import Context
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.regularised import Regularised
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.losses import flac
from gmbm_utils.models.feed import Batch


@register_method("flac", "FLAC")
class FLAC(Regularised):
    @dataclass(frozen=True)
    class Options(Regularised.Options):
        weight: float = 100.0

    version = 1
    ranges = {"weight": Range(10, 1e7, log=True)}  # the authors' ratio on CelebA is 2e6
    pretrained_defaults = {"weight": 1e5}

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return replace(super().stages(setup, **options), parent=setup.encoders())

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.encoders = self.inherited_encoders()

    def regularisers(self, features: Tensor, batch: Batch) -> list[Tensor]:
        assert self.encoders is not None
        return [flac(features, b, batch.labels) for b in self.encoders(batch.inputs).unbind(1)]
