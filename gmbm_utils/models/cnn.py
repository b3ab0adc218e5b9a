"""The digit networks: our compact one, and the release's."""

from torch import Tensor, nn

WIDTH = 128
# Each convolution as (channels, kernel, stride, padding). Without padding, a 28-pixel digit
# shrinks to one position, which halves the cost of a step.
Layers = tuple[tuple[int, int, int, int], ...]
SMALL: Layers = (
    (16, 4, 2, 0), (32, 3, 2, 0), (32, 3, 1, 0), (64, 3, 1, 0), (128, 2, 1, 0), (WIDTH, 1, 1, 0),
)  # fmt: skip
SMALL_ENCODER: Layers = ((16, 4, 4, 0), (32, 3, 2, 0), (WIDTH, 3, 1, 0))
RELEASE: Layers = tuple((channels, 7, 1, 3) for channels in (16, 32, 64, WIDTH))


class Pool(nn.Module):
    """Global average pooling, whose gradient keeps the channels-last layout."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).mean((1, 2))


def convolutions(layers: Layers) -> nn.Sequential:
    modules: list[nn.Module] = []
    previous = 3
    for channels, kernel, stride, padding in layers:
        convolution = nn.Conv2d(previous, channels, kernel, stride, padding, bias=False)
        if layers == RELEASE:
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        modules += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        previous = channels
    return nn.Sequential(*modules, Pool())
