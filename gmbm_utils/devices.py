"""Which device trains, and how many processes share one run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
import torch.distributed as dist

from gmbm_utils.config import check_choice
from gmbm_utils.errors import InputError

_log = logging.getLogger(__name__)


def pick_device() -> torch.device:
    """CUDA when present, else the CPU. `GMBM_DEVICE` overrides the choice."""
    name = os.environ.get("GMBM_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    check_choice("GMBM_DEVICE", name, ("cpu", "cuda"))
    if name == "cpu":
        _mention_mps()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("GMBM_DEVICE is cuda, but PyTorch sees no GPU. Unset it to use the CPU.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@lru_cache
def _mention_mps() -> None:
    if torch.backends.mps.is_available():
        _log.warning("Apple's MPS backend is not supported; training runs on the CPU.")


def cores() -> int:
    """The cores that this process may use, which a cluster's scheduler can restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if processes() > 1:
        dist.barrier()


def first_rank_says(answer: bool) -> bool:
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
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def isolated(device: torch.device, threads: int) -> Iterator[None]:
    """Use `threads` threads (0: all), then give back the caller's count and random state."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads or cores())
    # Gradients of well-fitted samples fall to denormals, which CPUs handle very slowly.
    was_flushing = bool(torch.tensor(1e-30) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(previous)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 on GPUs that have it. It keeps float32's range, so losses need no scaling."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
