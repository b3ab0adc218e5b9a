"""ResNets, cut into a frozen trunk and the stages that train."""

import copy
from collections import OrderedDict
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import ALL_STAGES, Network
from gmbm_utils.engine.networks.weights import (
    load_whole,
    read_weights,
    weights_digest,
    wrong_weights,
)
from gmbm_utils.errors import InputError

TRUNK_VERSION = 1  # raise it when the frozen trunk computes something else, to drop cached outputs


class _PoolBothSides(nn.Module):
    """Pool the last stage's input and its output: frozen, the two carry more than either."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps.mean((2, 3)), self.stage(maps).mean((2, 3))], dim=1)


class _SmallMapConvolution(nn.Conv2d):
    """A padded 3 × 3 convolution. On a 2 × 2 map over half of its products are with the padding."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] != (2, 2):
            return super().forward(maps)
        weight, values = self.weight.permute(0, 2, 3, 1), maps.permute(0, 2, 3, 1).flatten(1)
        if torch.is_autocast_enabled(maps.device.type):
            weight = weight.to(maps.dtype)  # once, and not for each place
        places = [weight[:, i : i + 2, j : j + 2].flatten(1) for i in (1, 0) for j in (1, 0)]
        outputs = torch.stack([F.linear(values, each) for each in places], dim=1)
        return outputs.unflatten(1, (2, 2)).permute(0, 3, 1, 2)


def last_channels(network: Network) -> int:
    return 2048 if network.name == "resnet50" else 512


def last_block(backbone: nn.Sequential, scope: str) -> nn.Module:
    """Find the last residual block of the last stage or, for that `scope`, of the one before."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    stages = [
        [part for part in stage.modules() if isinstance(part, BasicBlock | Bottleneck)]
        for stage in backbone
    ]
    needed = 1 if scope == "last-block" else 2
    if len(stages := list(filter(None, stages))) < needed:
        raise InputError(f"The scope {scope} needs a ResNet with at least {needed} tuned stages.")
    return stages[-needed][-1]


def frozen_stages(network: Network, pretrained: bool = True) -> list[nn.Module]:
    return _stages(network, pretrained)[: ALL_STAGES - network.tuned_stages]


def tuned_stages(network: Network, pretrained: bool = True) -> list[nn.Module]:
    if not network.tuned_stages:
        return []
    return _stages(network, pretrained)[-network.tuned_stages :]


def _stages(network: Network, pretrained: bool = True) -> list[nn.Module]:
    weights = network.weights if pretrained else None
    resnet = copy.deepcopy(_resnet(network.name, weights, weights and weights_digest(weights)))
    stem = OrderedDict(
        (name, getattr(resnet, name)) for name in ("conv1", "bn1", "relu", "maxpool")
    )
    *early, last = (resnet.get_submodule(f"layer{number}") for number in range(1, 5))
    return [nn.Sequential(stem), *early, _PoolBothSides(last) if network.has_frozen_trunk else last]


@lru_cache(maxsize=1)
def _resnet(name: str, weights: str | None, content: str | None) -> nn.Module:
    import torchvision

    # Whether this call is cached must not change the random numbers that follow it.
    with torch.random.fork_rng(devices=[]):
        resnet = torchvision.models.get_model(name, weights=None)
    del resnet.fc
    for layer in resnet.layer4.modules():
        if isinstance(layer, nn.Conv2d) and (layer.kernel_size, layer.stride) == ((3, 3), (1, 1)):
            layer.__class__ = _SmallMapConvolution
    if weights is not None:
        try:
            state = read_weights(weights)
            load_whole(resnet, state, [name for name in state if name.startswith("fc.")])
        except InputError:
            raise
        except Exception as error:  # each format and each mismatch has its own exception
            raise wrong_weights(weights, name, error) from error
    return resnet
