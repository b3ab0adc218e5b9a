"""The networks that train. A feature extractor is an `nn.Sequential` ending in a flat feature."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils import models
from gmbm_utils.engine.core.settings import MLPS, Network
from gmbm_utils.engine.networks import patches, resnet
from gmbm_utils.engine.networks.backbones import IMAGENET, describe
from gmbm_utils.engine.networks.patches import Kinds
from gmbm_utils.models import WIDTH


@dataclass(frozen=True)
class Readout:
    """How a classifier ends. It is stored with the weights, which mean nothing without it."""

    unit_features: bool = False  # the head reads h / |h|
    activation: Literal["relu", "tanh"] = "relu"  # the backbone's last
    linear: bool = False  # the head stands straight on a frozen trunk
    pools_subject: bool = False  # it reads DINOv2's patches, and keeps those of the subject
    keeps_whole: bool = False  # and, before them, the whole image's vector


_PLAIN = Readout()


class Classifier(models.Classifier):
    """The classifier of a named network."""

    def __init__(
        self, network: Network, classes: int, pretrained: bool = True, readout: Readout = _PLAIN
    ) -> None:
        if readout.pools_subject:
            width = patches.WIDTH + readout.keeps_whole * trunk_width(network)
            super().__init__(nn.Sequential(Kinds(readout.keeps_whole)), width, classes)
        elif readout.linear:
            super().__init__(nn.Sequential(), trunk_width(network), classes)
        else:
            super().__init__(backbone(network, pretrained), feature_width(network), classes)
        self.readout = readout
        if readout.activation == "tanh":
            _end_in_tanh(self.backbone)

    def logits(self, features: Tensor) -> Tensor:
        """The one way from a backbone's feature to a prediction."""
        if self.readout.unit_features:
            features = F.normalize(features.to(self.head.weight.dtype))
        return super().logits(features)


def bias_encoders(network: Network, attributes: int) -> models.BiasEncoders:
    # Above a frozen trunk, only the backbone tunes stages. The encoders share them, frozen.
    shared = resnet.tuned_stages(network) if network.has_frozen_trunk else []
    return models.BiasEncoders([_encoder(network) for _ in range(attributes)], shared)


def feature_width(network: Network) -> int:
    if network.name in MLPS:
        return models.MLP_WIDTH
    return resnet.last_channels(network) if network.is_fine_tuned else WIDTH


def trunk_width(network: Network) -> int:
    """The length of the vector that a frozen trunk gives for an image."""
    if network.embeds:
        return network.width or describe(network.name).width
    return resnet.last_channels(network) * 3 // 2


def backbone(network: Network, pretrained: bool = True) -> nn.Sequential:
    """The part that trains. It reads images or, above a frozen trunk, the trunk's output."""
    if network.name in MLPS:
        return models.mlp()
    if not network.pretrained:
        return models.convolutions(models.SMALL if network.name == "small" else models.RELEASE)
    ending = _neck(network) if network.has_frozen_trunk else [models.Pool()]
    return nn.Sequential(*resnet.tuned_stages(network, pretrained), *ending)


def frozen_trunk(network: Network, pretrained: bool = True) -> nn.Sequential:
    """A ResNet's part that never trains, whose output is cached. Empty for other networks."""
    is_resnet = network.pretrained and not network.embeds
    stages = resnet.frozen_stages(network, pretrained) if is_resnet else []
    return nn.Sequential(*stages).requires_grad_(False).eval()


def pixel_statistics(network: Network) -> tuple[list[float], list[float]]:
    """The mean and deviation by which pixels in [0, 1] are normalised."""
    if not network.normalises:
        return [0.0] * 3, [1.0] * 3
    if network.pretrained:
        return list(IMAGENET.mean), list(IMAGENET.std)
    if network.name == "mlp-faint":
        return [0.0] * 3, [255.0] * 3
    return [0.5] * 3, [0.5] * 3


def normalise(pixels: Tensor, network: Network) -> Tensor:
    """Bytes [n, h, w, 3] to floats [n, 3, h, w], stored channels-last."""
    mean, deviation = _row_statistics(network, pixels.shape[2], pixels.device)
    rows = pixels.flatten(2).float().sub_(mean).div_(deviation)
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


@lru_cache
def _row_statistics(network: Network, width: int, device: torch.device) -> list[Tensor]:
    """Give the pixels' mean and deviation, for `normalise`.

    Repeated along an image row: broadcasting over three channels is several times slower.
    """
    return [torch.tensor(x, device=device).repeat(width) * 255 for x in pixel_statistics(network)]


def _encoder(network: Network) -> nn.Sequential:
    if network.has_frozen_trunk:
        return nn.Sequential(*_neck(network))
    return (
        models.convolutions(models.SMALL_ENCODER) if network.name == "small" else backbone(network)
    )


def _neck(network: Network) -> list[nn.Module]:
    width = trunk_width(network)
    neck = [nn.Dropout(0.2), nn.Linear(width, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()]
    # An embedding's values may lie on any scale.
    return [nn.BatchNorm1d(width, affine=False), *neck] if network.embeds else neck


def _end_in_tanh(extractor: nn.Sequential) -> None:
    """Replace the last ReLU. A ResNet's lies inside its last block, so there Tanh follows it."""
    places = [i for i, layer in enumerate(extractor) if isinstance(layer, nn.ReLU)]
    if places:
        extractor[places[-1]] = nn.Tanh()
    else:
        extractor.append(nn.Tanh())
