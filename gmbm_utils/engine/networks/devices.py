"""Which device trains, and how many processes share one run."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.errors import InputError, check_choice

_log = logging.getLogger(__name__)
_Answer = TypeVar("_Answer")
_TOO_OLD = (
    "this GPU is older than any that this PyTorch was built for. pytorch.org has other builds."
)
# A user's own process group is not ours to use: its other ranks may never call us.
_shares_runs = ContextVar("shares_runs", default=False)


def pick_device() -> torch.device:
    """CUDA when present, else the CPU. `GMBM_DEVICE` overrides the choice."""
    name = os.environ.get("GMBM_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    check_choice("GMBM_DEVICE", name, ("cpu", "cuda"))
    if name == "cpu":
        if "GMBM_DEVICE" not in os.environ:
            _mention_unused_gpu()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("GMBM_DEVICE is cuda, but PyTorch sees no GPU. Unset it to use the CPU.")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"Process {index} has no GPU: PyTorch sees {torch.cuda.device_count()}. "
            "Lower --nproc-per-node."
        )
    if _has_kernels(index):
        return torch.device("cuda", index)
    if "GMBM_DEVICE" in os.environ:
        raise InputError(f"GMBM_DEVICE is cuda, but {_TOO_OLD}")
    return torch.device("cpu")


@lru_cache
def _has_kernels(index: int) -> bool:
    """Whether this build of PyTorch has code for the GPU. It may see one that it cannot run on."""
    built = [int(x) for arch in torch.cuda.get_arch_list() for x in re.findall(r"sm_(\d+)", arch)]
    if not built or divmod(min(built), 10) <= torch.cuda.get_device_capability(index):
        return True
    if "GMBM_DEVICE" not in os.environ:
        _log.warning("The CPU trains, since %s", _TOO_OLD)
    return False


@lru_cache
def _mention_unused_gpu() -> None:
    if torch.backends.mps.is_available():
        _log.warning("Apple's MPS backend is not supported; training runs on the CPU.")
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        if listing.stdout.startswith("GPU"):
            _log.warning(
                "This machine has a GPU that PyTorch %s cannot use, so the CPU trains. Install a "
                "build that suits its driver, from pytorch.org.",
                torch.__version__,
            )


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def free_memory(device: torch.device) -> int:
    """A GPU's free bytes, divided among the runs that may share it."""
    # The driver counts blocks that PyTorch keeps for reuse as taken.
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] // int(os.environ.get("GMBM_RUNS_PER_GPU", 1)) + kept


@lru_cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether it has the instructions. Emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def to_device(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Move a module, in the channels-last layout that convolutions run fastest in."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def rank() -> int:
    return dist.get_rank() if _shares_runs.get() else 0


def processes() -> int:
    return dist.get_world_size() if _shares_runs.get() else 1


def barrier() -> None:
    if processes() > 1:
        dist.barrier()


def assign(state: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
    """Set `state[..., index] = values` in every process, for the share of each.

    DistributedDataParallel copies rank 0's buffers to the others, which would undo their updates.
    """
    if processes() == 1:
        state[..., index] = values
        return
    for owner in range(processes()):
        marked = torch.zeros_like(state)
        marked[..., index] = 1
        theirs = state.clone()
        theirs[..., index] = values
        both = torch.stack([marked, theirs])
        dist.broadcast(both, owner)
        state.copy_(torch.where(both[0] > 0, both[1], state))


def first_rank_says(answer: _Answer) -> _Answer:
    """Rank 0's answer on every rank, so that all take the same branch."""
    shared = [answer]
    if processes() > 1:
        dist.broadcast_object_list(shared)
    return shared[0]


@contextmanager
def torchrun_group() -> Iterator[None]:
    """Join the other processes if `torchrun` started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _shares_runs.set(True)
    try:
        yield
    finally:
        _shares_runs.set(False)
        dist.destroy_process_group()


@contextmanager
def isolate(device: torch.device, threads: int) -> Iterator[None]:
    """Use `threads` threads (0: all allowed), then restore the caller's count and random state."""
    previous = torch.get_num_threads()
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(threads or (int(allowed) if allowed.isdigit() else 0) or cores())
    # Gradients of well-fitted samples fall to denormals, which CPUs handle very slowly.
    was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(previous)


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch TF32 off.

    GPUs otherwise round to TF32 inside convolutions, which moves a probability by 4e-3.
    """
    # Only the old switches can be read by `cudnn.flags`, which a user's forward may call.
    switches: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
    newer = [switches[0].conv, switches[1]] if hasattr(switches[0], "conv") else []  # from 2.9 on
    before = [x.fp32_precision == "tf32" for x in newer] or [x.allow_tf32 for x in switches]
    try:
        for switch in switches:
            switch.allow_tf32 = False
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.allow_tf32 = value


def mixed_precision(device: torch.device, is_large: bool) -> torch.autocast:
    """bfloat16 for a large network, where the device has it. A small one is no faster by it.

    It keeps float32's range, so losses need no scaling.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled=is_large and has_bfloat16(device))
