"""Faster arithmetic for frozen backbones, kept only where a probe shows that it does no harm."""

import copy
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from gmbm_utils.engine.networks import devices

FLOAT32, BFLOAT16, INT8 = "float32", "bfloat16", "int8"
_LEAST_MEAN_COSINE, _LEAST_COSINE = 0.98, 0.96
_SLOWEST = 1.1  # times float32's time
_FEWEST_LINEAR_WEIGHTS = 10_000_000  # with fewer, rounding the inputs costs more than it saves


def has_int8() -> bool:
    """Whether the CPU has 8-bit dot products. Without them, AVX2 still gains a little."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.cpu._is_vnni_supported() or any(map(features.get, ("avx_vnni", "dot")))


def fastest(device: torch.device) -> str:
    """The precision that is worth probing on this device."""
    if devices.has_bfloat16(device):
        return BFLOAT16
    is_able = has_int8() or torch.cpu._is_avx2_supported()
    return INT8 if device.type == "cpu" and is_able else FLOAT32


class Int8Linear(nn.Module):
    """A linear layer in integers, with a scale for each output and for each token.

    The weights keep 7 bits, so that no instruction set overflows and all give the same sums.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        whole = (weight / self.scales[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        self.sums = whole.sum(1) * self.scales
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        low = inputs.amin(-1, keepdim=True)
        step = (inputs.amax(-1, keepdim=True) - low).clamp(min=1e-6) / 255
        levels = torch.addcmul(0.5 - low / step, inputs, 1 / step).to(torch.uint8)
        sums = torch.ops.onednn.qlinear_pointwise(
            *(levels, 1.0, 0, self.packed, self.scales, self.zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return torch.addcmul(self.bias, sums, step, out=sums).addcmul_(low, self.sums)


def _linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: x for name, x in module.named_modules() if name and type(x) is nn.Linear}


def convert(module: nn.Module, precision: str) -> nn.Module:
    if precision == FLOAT32:
        return module
    module = copy.deepcopy(module)
    if precision == BFLOAT16:
        return module.bfloat16()
    for name, layer in _linear_layers(module).items():
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, Int8Linear(layer))
    return module


def dtype_of(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == BFLOAT16 else torch.float32


def probe_pixels(size: int) -> Tensor:
    """Eight crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    crops = [
        Image.fromarray(photo[top : top + 300, left : left + 300]).resize((size, size))
        for photo in load_sample_images().images
        for top, left in ((0, 0), (120, 110), (0, 220), (120, 330))
    ]
    return torch.from_numpy(np.array(crops))


def centred_cosines(vectors: Tensor, exact: Tensor) -> Tensor:
    """Compute cosines about the mean vector, since a raw one is mostly of what images share."""
    return F.cosine_similarity(vectors - exact.mean(0), exact - exact.mean(0))


@torch.no_grad()
def probe_precision(module: nn.Module, probe: Tensor) -> str:
    """The fastest precision in which `module` still tells the probe's images apart as it did."""
    precision = fastest(probe.device)
    weights = sum(layer.weight.numel() for layer in _linear_layers(module).values())
    if precision == FLOAT32 or (precision == INT8 and weights < _FEWEST_LINEAR_WEIGHTS):
        return FLOAT32

    def timed(precision: str) -> tuple[Tensor, float]:
        network, inputs = convert(module, precision), probe.to(dtype_of(precision))
        network(inputs[:4])
        started = time.thread_time()
        vectors = torch.cat([network(part).float() for part in inputs.split(4)])
        return vectors, time.thread_time() - started

    with devices.isolate(probe.device, threads=1):
        exact, usual = timed(FLOAT32)
        try:
            vectors, seconds = timed(precision)
        except (AttributeError, RuntimeError, TypeError):  # any module may come here
            return FLOAT32
    cosines = centred_cosines(vectors, exact)
    is_faithful = cosines.mean() >= _LEAST_MEAN_COSINE and cosines.min() >= _LEAST_COSINE
    # A build of PyTorch with no integer kernel for this CPU falls back on a very slow one.
    is_slow = precision == INT8 and seconds > _SLOWEST * usual
    return precision if is_faithful and not is_slow else FLOAT32
