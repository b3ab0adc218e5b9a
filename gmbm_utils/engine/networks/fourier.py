"""Convolutions on a CPU: the same numbers as `nn.Conv2d`, from as little as a tenth of the work.

A padded convolution is a product at each frequency. With maps laid out as [row, column, image,
channel], each Fourier transform is a plain matrix product, and nothing is transposed.
docs/performance.md has the timings.
"""

import ctypes
import platform
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import Network
from gmbm_utils.models import Pool

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_FEWEST_IMAGES = 32  # with fewer, transforming a ResNet's kernels costs more than it saves


def speed_up(module: nn.Module, network: Network, device: torch.device) -> None:
    """Send each such `network` in `module` by the Fourier route, if it gains. No weight changes."""
    if device.type != "cpu" or not (network.name == "release" or network.is_fine_tuned):
        return
    for part in module.modules():
        if network.is_fine_tuned:
            if type(part) is nn.Conv2d and (part.kernel_size, part.stride) == ((3, 3), (1, 1)):
                part.__class__ = _FourierConv2d
        elif type(part) is nn.Sequential and len(part) and isinstance(part[-1], Pool):
            part.__class__ = _FourierSequential
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory in the process: faulting it in again at each step costs a third more.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class _FourierSequential(nn.Sequential):
    """Convolutions that keep the size of square maps, between layers that treat pixels alike."""

    def forward(self, images: Tensor) -> Tensor:
        # Batch norm takes [row, channel, column, image] for channels-last, so nothing is copied.
        maps = images.permute(2, 3, 0, 1).contiguous().permute(0, 3, 1, 2)
        for layer in self:
            if isinstance(layer, Pool):
                return maps.permute(0, 2, 3, 1).mean((0, 1))
            if isinstance(layer, nn.Conv2d):
                maps = _Convolution.apply(maps.permute(0, 2, 3, 1), layer.weight)
                maps = maps.permute(0, 3, 1, 2)
            else:
                maps = layer(maps)
        return maps.permute(3, 1, 0, 2)


class _FourierConv2d(nn.Conv2d):
    """A ResNet's 3 × 3 convolution, which gains only on small maps with many channels."""

    def forward(self, maps: Tensor) -> Tensor:
        images, channels, rows, columns = maps.shape
        gains = 4 <= rows == columns <= channels // 4 and images >= _FEWEST_IMAGES
        if not (gains and self.training) or torch.is_autocast_enabled("cpu"):
            return super().forward(maps)
        maps = _Convolution.apply(maps.permute(2, 3, 0, 1).contiguous(), self.weight)
        return maps.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class _Basis(NamedTuple):
    """Discrete Fourier transforms as real matrices. A pixel's padding is shared with the far edge.

    The maps are real, so only half of the column frequencies f are kept, beside all the rows' g.
    """

    columns: Tensor  # [(f, re/im), column]
    columns_back: Tensor  # [column, (f, re/im)]
    rows: Tensor  # [(re/im, g), (re/im, row)]
    kernel_columns: Tensor  # [(f, re/im), tap]
    kernel_rows: Tensor  # [(re, re + im, im - re; g), (re/im, tap)]


@lru_cache
def _basis(side: int, kernel: int, dtype: torch.dtype) -> _Basis:
    period = side + kernel // 2
    every, half = torch.arange(period), torch.arange(period // 2 + 1)
    pixels, taps = torch.arange(side), kernel // 2 - torch.arange(kernel)

    def waves(frequencies: Tensor, places: Tensor) -> Tensor:
        return torch.exp(-2j * torch.pi * torch.outer(frequencies, places).double() / period)

    def of_real(places: Tensor) -> Tensor:
        return torch.view_as_real(waves(half, places)).mT.flatten(0, 1)

    def of_complex(places: Tensor) -> tuple[Tensor, Tensor]:
        wave = waves(every, places)
        return torch.cat([wave.real, -wave.imag], 1), torch.cat([wave.imag, wave.real], 1)

    counts = torch.where(2 * half % period == 0, 1, 2).repeat_interleave(2)  # with the mirror image
    real, imaginary = of_complex(taps)
    matrices = (
        of_real(pixels),
        of_real(pixels).T * counts / period**2,
        torch.cat(of_complex(pixels)),
        of_real(taps),
        torch.cat([real, real + imaginary, imaginary - real]),
    )
    return _Basis(*(matrix.to(dtype).contiguous() for matrix in matrices))


def _staggered(like: Tensor, *shape: int) -> Tensor:
    """An empty tensor with a gap after each row: rows a power of two apart evict each other."""
    return like.new_empty(*shape[:-1], shape[-1] + 16)[..., : shape[-1]]


def _to_frequencies(matrix: Tensor, maps: Tensor) -> Tensor:
    """Transform the columns of [row, column, ...], giving [f, (re/im, row), rest]."""
    maps = maps.flatten(2)
    out = _staggered(maps, len(matrix), len(maps), maps.shape[2])
    for row, values in enumerate(maps):  # one row at a time fits the cache
        torch.mm(matrix, values, out=out[:, row])
    return out.view(len(matrix) // 2, 2 * len(maps), -1)


def _to_pixels(matrix: Tensor, spectrum: Tensor) -> Tensor:
    """Transform frequencies back to pixels, giving [row, column, rest]."""
    spectrum = spectrum.view(matrix.shape[1], -1, spectrum.shape[2])
    out = spectrum.new_empty(spectrum.shape[1], len(matrix), spectrum.shape[2])
    for row, values in enumerate(out):
        torch.mm(matrix, spectrum[:, row], out=values)
    return out


class _Convolution(torch.autograd.Function):
    """A convolution as a matrix product at each frequency, with its gradients.

    Each column frequency is finished while it is in the cache.

    Gauss's three real products stand for a complex one's four:
    (a + ib)(c + id) = (a + b)c - b(c + d) + i((a + b)c + a(d - c)).
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        side, _, images, inputs = maps.shape
        outputs, _, kernel, _ = weight.shape
        basis = _basis(side, kernel, maps.dtype)
        period = len(basis.rows) // 2
        halfway = _to_frequencies(basis.columns, maps)
        kernels = _to_frequencies(basis.kernel_columns, weight.permute(2, 3, 1, 0))
        mixed = _staggered(maps, len(halfway), 2 * side, images * outputs)
        product = maps.new_empty(2, period, images, outputs)
        spectra = []
        for f in range(len(halfway)):
            spectra.append((basis.rows @ halfway[f]).view(2, period, images, inputs))
            a, b = spectra[f]
            c, c_plus_d, d_minus_c = (basis.kernel_rows @ kernels[f]).view(3, period, inputs, -1)
            real, imaginary = product
            imaginary.copy_(torch.bmm(a + b, c, out=real))
            real.baddbmm_(b, c_plus_d, alpha=-1)
            imaginary.baddbmm_(a, d_minus_c)
            torch.mm(basis.rows.T, product.view(2 * period, -1), out=mixed[f])
        ctx.basis = basis
        ctx.save_for_backward(kernels, *spectra)
        return _to_pixels(basis.columns_back, mixed).view(side, side, images, outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        basis, (kernels, *spectra) = ctx.basis, ctx.saved_tensors
        side, _, images, outputs = gradient.shape
        _, period, _, inputs = spectra[0].shape
        halfway = _to_frequencies(basis.columns_back.T, gradient)
        by_kernels = torch.empty_like(kernels)
        by_halfway = _staggered(gradient, len(halfway), 2 * side, images * inputs)
        by_factors = gradient.new_empty(3, period, inputs, outputs)
        by_spectrum = torch.empty_like(spectra[0])
        for f, (a, b) in enumerate(spectra):
            p, q = (basis.rows @ halfway[f]).view(2, period, images, outputs)
            both = p + q
            torch.bmm((a + b).mT, both, out=by_factors[0])
            by_factors[1].baddbmm_(b.mT, p, beta=0, alpha=-1)
            torch.bmm(a.mT, q, out=by_factors[2])
            torch.mm(basis.kernel_rows.T, by_factors.view(3 * period, -1), out=by_kernels[f])
            if ctx.needs_input_grad[0]:
                factors = (basis.kernel_rows @ kernels[f]).view(3, period, inputs, outputs)
                c, c_plus_d, d_minus_c = factors.mT
                by_a, by_b = by_spectrum
                by_b.copy_(torch.bmm(both, c, out=by_a))
                by_a.baddbmm_(q, d_minus_c)
                by_b.baddbmm_(p, c_plus_d, alpha=-1)
                torch.mm(basis.rows.T, by_spectrum.view(2 * period, -1), out=by_halfway[f])
        by_weight = _to_pixels(basis.kernel_columns.T, by_kernels).unflatten(2, (inputs, outputs))
        by_weight = by_weight.permute(3, 2, 0, 1)
        if not ctx.needs_input_grad[0]:
            return None, by_weight
        return _to_pixels(basis.columns.T, by_halfway).view(side, side, images, inputs), by_weight
