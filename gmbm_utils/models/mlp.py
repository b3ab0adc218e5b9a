"""Multi-Color MNIST's network: three fully connected layers on the pixels."""

import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 28
WIDTH = 100


class Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != SIDE:
            images = F.interpolate(images, SIDE, mode="bilinear")
        return images.permute(0, 2, 3, 1).flatten(1)


def layers() -> nn.Sequential:
    # Feature statistics are swapped after a backbone's first module: here, in the image itself.
    modules = [nn.Identity(), Pixels()]
    for inputs in (3 * SIDE**2, WIDTH, WIDTH):
        modules += [nn.Linear(inputs, WIDTH), nn.ReLU(inplace=True)]
    return nn.Sequential(*modules)
