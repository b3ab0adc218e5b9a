"""The networks: a classifier, its bias encoders, and the backbones for digits.

Notebook 02 builds the compact ones by hand.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 128  # of a feature: the paper's d
MLP_WIDTH = 100
_SIDE = 28
# Each convolution as (channels, kernel, stride, padding). Without padding, a 28-pixel digit
# shrinks to one position, which halves the cost of a step.
Layers = tuple[tuple[int, int, int, int], ...]
SMALL: Layers = (
    (16, 4, 2, 0), (32, 3, 2, 0), (32, 3, 1, 0), (64, 3, 1, 0), (128, 2, 1, 0), (WIDTH, 1, 1, 0),
)  # fmt: skip
SMALL_ENCODER: Layers = ((16, 4, 4, 0), (32, 3, 2, 0), (WIDTH, 3, 1, 0))
RELEASE: Layers = tuple((channels, 7, 1, 3) for channels in (16, 32, 64, WIDTH))  # the authors'


class Classifier(nn.Module):
    """All that inference needs: a backbone, from an image to its feature h, and a linear head."""

    def __init__(self, backbone: nn.Sequential, width: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.backbone(inputs))

    def logits(self, features: Tensor) -> Tensor:
        """Apply the head in its own precision, even under autocast."""
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.to(self.head.weight.dtype))


class BiasEncoders(nn.Module):
    """One encoder per attribute, giving features [n, k, d], above any frozen `shared` layers."""

    def __init__(self, encoders: Iterable[nn.Module], shared: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.shared = nn.Sequential(*shared).requires_grad_(False).eval()
        self.each = nn.ModuleList(encoders)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.shared.eval()(inputs)
        return torch.stack([encoder(inputs) for encoder in self.each], dim=1)

    def __iter__(self) -> Iterator[nn.Module]:
        return (nn.Sequential(self.shared, encoder) for encoder in self.each)


class BiasHeads(nn.Module):
    """A linear head for each attribute, which reads its value from that encoder's feature."""

    def __init__(self, width: int, sizes: Iterable[int]) -> None:
        super().__init__()
        self.each = nn.ModuleList(nn.Linear(width, size) for size in sizes)


class Pool(nn.Module):
    """Global average pooling, whose gradient keeps the channels-last layout."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).mean((1, 2))


def convolutions(layers: Layers) -> nn.Sequential:
    """From RGB images to features [n, d]."""
    modules: list[nn.Module] = []
    previous = 3
    for channels, kernel, stride, padding in layers:
        convolution = nn.Conv2d(previous, channels, kernel, stride, padding, bias=False)
        if layers == RELEASE:
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        modules += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        previous = channels
    return nn.Sequential(*modules, Pool())


class _Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != _SIDE:
            images = F.interpolate(images, _SIDE, mode="bilinear")
        return images.permute(0, 2, 3, 1).flatten(1)


def mlp() -> nn.Sequential:
    """Multi-Color MNIST's backbone: three fully connected layers on the pixels."""
    # Feature statistics are swapped after a backbone's first module: here, in the image itself.
    modules = [nn.Identity(), _Pixels()]
    for inputs in (3 * _SIDE**2, MLP_WIDTH, MLP_WIDTH):
        modules += [nn.Linear(inputs, MLP_WIDTH), nn.ReLU(inplace=True)]
    return nn.Sequential(*modules)
