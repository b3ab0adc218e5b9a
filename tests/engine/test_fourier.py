"""The Fourier route of the authors' network and of a ResNet, against `nn.Conv2d`."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gmbm_utils import models
from gmbm_utils.engine.core.settings import ALL_STAGES, Network
from gmbm_utils.engine.networks import fourier, resnet

CPU = torch.device("cpu")
FINE_TUNED = Network("resnet18", "", ALL_STAGES)


def both_routes(network):
    fast = copy.deepcopy(network)
    fourier.speed_up(fast, Network("release"), CPU)
    assert type(fast) is not nn.Sequential
    return network, fast


def features_and_gradients(network, images):
    images = images.clone().requires_grad_()
    features = network(images)
    weights = torch.linspace(-1, 2, features.numel(), dtype=images.dtype).view_as(features)
    return features, *torch.autograd.grad(features, [images, *network.parameters()], weights)


@pytest.mark.parametrize("is_training", [True, False])
def test_the_authors_network_has_the_same_features_gradients_and_statistics(is_training):
    torch.manual_seed(0)
    plain, fast = both_routes(models.convolutions(models.RELEASE).double().train(is_training))
    images = torch.randn(2, 3, 28, 28, dtype=torch.float64)
    expected, found = (features_and_gradients(route, images) for route in (plain, fast))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-10)


def test_float32_differs_by_rounding_alone():
    torch.manual_seed(0)
    plain, fast = both_routes(models.convolutions(models.RELEASE))
    images = torch.randn(4, 3, 28, 28)
    torch.testing.assert_close(fast(images), plain(images), rtol=0, atol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(7, 16), st.sampled_from([1, 3, 5, 7]), st.integers(1, 4), st.integers(1, 3))
def test_any_size_of_image_kernel_and_batch_gives_the_same(side, kernel, channels, n):
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, channels, kernel, padding=kernel // 2, bias=False)
    routes = both_routes(nn.Sequential(convolution, nn.Tanh(), models.Pool()).double())
    images = torch.randn(n, 3, side, side, dtype=torch.float64)
    torch.testing.assert_close(*(features_and_gradients(route, images) for route in routes))


def test_a_slice_of_the_layers_gives_the_same_maps():
    torch.manual_seed(0)
    plain, fast = both_routes(models.convolutions(models.RELEASE).double())
    images = torch.randn(2, 3, 12, 12, dtype=torch.float64)
    torch.testing.assert_close(fast[:4](images), plain[:4](images))
    torch.testing.assert_close(fast[4:](plain[:4](images)), plain(images))


@pytest.fixture
def transformed(monkeypatch):
    """The side of each map that took the Fourier route."""
    sides, apply = [], fourier._Convolution.apply
    monkeypatch.setattr(
        fourier._Convolution, "apply", lambda maps, w: sides.append(len(maps)) or apply(maps, w)
    )
    return sides


def resnet_routes():
    torch.manual_seed(0)
    plain = nn.Sequential(*resnet.tuned_stages(FINE_TUNED, pretrained=False)[:3], models.Pool())
    fast = copy.deepcopy(plain)
    fourier.speed_up(fast, FINE_TUNED, CPU)
    return plain, fast


def test_a_fine_tuned_resnet_has_the_same_features_gradients_and_weights(transformed):
    plain, fast = (route.double() for route in resnet_routes())
    images = torch.randn(32, 3, 32, 32, dtype=torch.float64)
    expected, found = (features_and_gradients(route, images) for route in (plain, fast))
    assert transformed == [8] * 4 + [4] * 3
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-10)


def test_a_resnet_is_scored_by_the_route_that_users_get(transformed):
    plain, fast = (route.eval() for route in resnet_routes())
    images = torch.randn(32, 3, 32, 32)
    assert torch.equal(fast(images), plain(images))
    assert not transformed
