"""The methods by name. Each file holds one method beside its loss, as pure tensor functions."""

from gmbm_utils.methods.abil import ABIL, PretrainEncoders
from gmbm_utils.methods.base import Context, Method
from gmbm_utils.methods.bc_bb import BCBB
from gmbm_utils.methods.end import EnD
from gmbm_utils.methods.fairkl import FairKL
from gmbm_utils.methods.flac import FLAC
from gmbm_utils.methods.group_dro import GroupDRO
from gmbm_utils.methods.gsft import GSFT
from gmbm_utils.methods.logit_adjustment import LogitAdjustment
from gmbm_utils.methods.plus import GMBMPlus

__all__ = ["METHODS", "Context", "Method"]

METHODS: dict[str, type[Method]] = {
    "erm": Method,
    "bias-encoders": PretrainEncoders,
    "abil": ABIL,
    "badd": ABIL,
    "gsft": GSFT,
    "bc-bb": BCBB,
    "end": EnD,
    "flac": FLAC,
    "fairkl": FairKL,
    "group-dro": GroupDRO,
    "logit-adjustment": LogitAdjustment,
    "gmbm-plus": GMBMPlus,
}
