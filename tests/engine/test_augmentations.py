"""The authors' augmentation of digits, against torchvision's on PIL images."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

from gmbm_utils.engine.networks.augmentations import as_released, resized_crop, rotate

PIXELS = np.random.default_rng(0).integers(1, 256, (28, 28, 3), np.uint8)


def as_batch(*pictures):
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize("box", [(0, 0, 28, 28), (3, 1, 22, 27), (0, 4, 28, 21)])
def test_a_crop_is_pillows_but_for_rounding(box):
    left, top, width, height = box
    theirs = functional.resized_crop(Image.fromarray(PIXELS), top, left, height, width, [28, 28])
    ours = resized_crop(as_batch(PIXELS), *torch.tensor(box).float().view(2, 1, 2))
    assert (ours - as_batch(theirs)).abs().max() <= 1.01


@pytest.mark.parametrize("degrees", [0.0, 7.3, -19.0])
def test_a_turn_takes_pillows_pixels(degrees):
    theirs = functional.rotate(Image.fromarray(PIXELS), degrees)
    ours = rotate(as_batch(PIXELS), torch.tensor([degrees]))
    assert (ours != as_batch(theirs)).float().mean() < 0.005  # ties between two nearest pixels


def test_images_change_as_often_and_as_much_as_under_torchvision():
    torch.manual_seed(0)
    ramps = np.stack([*np.mgrid[10:226:8, 10:226:8], np.full((27, 27), 200)], 2).astype(np.uint8)
    picture = Image.fromarray(ramps).resize((28, 28))
    steps = [
        transforms.RandomResizedCrop(28, scale=(0.75, 1)),
        transforms.RandomRotation(20),
        transforms.RandomAffine(20),
    ]
    varied = transforms.Compose([transforms.RandomApply([step]) for step in steps])
    theirs = as_batch(*(varied(picture) for _ in range(3000)))
    ours = as_released(as_batch(picture).expand(3000, -1, -1, -1))

    def summary(images):
        change = (images - as_batch(picture)).abs().mean((1, 2, 3))
        is_black = (images[:, 2] == 0).float()
        untouched = (change < 0.01).float().mean()
        cropped = change[is_black.sum((1, 2)) == 0].mean()
        return [float(x) for x in (untouched, is_black.mean(), change.mean(), cropped)]

    assert summary(ours) == pytest.approx(summary(theirs), rel=0.12)
