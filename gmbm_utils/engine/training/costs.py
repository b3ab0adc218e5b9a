"""Rough training times, for "time left" and for asking before a long run. Never a result."""

from gmbm_utils.engine.core.settings import MLPS, Network
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS

# Seconds per thousand images of an ERM step on one 2 GHz core: at 28 pixels for the digit
# networks, and for each tuned stage of a ResNet-18 at 128 pixels.
_DIGIT_NETWORKS = {"small": 0.17, "release": 5.0} | dict.fromkeys(MLPS, 0.04)
_NECK = 0.03
_EACH_LOGIT, _EACH_PRODUCT = 1e-6, 4e-9  # seconds, over all the steps of solving a linear head
_RESNET_STAGE = 14.0
_RESNET_FACTORS = {"resnet18": 1.0, "resnet34": 2.0, "resnet50": 2.5}


def training_seconds(
    spec: RunSpec, images: int, classes: int = 2, rate: float | None = None
) -> float:
    """Guess one stage's time on one core, or from the measured `rate` of a thousand ERM images."""
    network, method = spec.network, METHODS[spec.method]
    if network.reads_vectors and issubclass(method, Solved):
        logits = method.heads(spec, classes) * images * classes
        return 1 + logits * (_EACH_LOGIT + _EACH_PRODUCT * (network.width or 768))
    rate = rate or _usual_rate(network, spec.data.size)
    return 1 + rate * method.cost(spec) * spec.recipe.epochs * images / 1000


def _usual_rate(network: Network, size: int) -> float:
    if not network.pretrained:
        return _DIGIT_NETWORKS[network.name] * (size / 28) ** 2
    stages = network.tuned_stages * _RESNET_STAGE * _RESNET_FACTORS.get(network.name, 1.0)
    return _NECK + stages * (size / 128) ** 2


def trunk_seconds(spec: RunSpec, images: int) -> float:
    """Passing each image and its mirror through a frozen trunk, once, on one core."""
    if not spec.network.has_frozen_trunk:
        return 0.0
    if spec.network.embeds:
        return 0.03 * images * (spec.data.size / 168) ** 2
    return (
        0.035 * images * _RESNET_FACTORS.get(spec.network.name, 1.0) * (spec.data.size / 128) ** 2
    )
