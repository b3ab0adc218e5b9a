"""Timing contenders side by side."""

import itertools
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]


def in_turns(
    steps: dict[str, Step], device: torch.device, rounds: int, repeats: int
) -> dict[str, float]:
    """Mean seconds a step. The contenders take turns, so that a busy moment hits them all."""

    def seconds(step: Step, times: int) -> float:
        started = time.perf_counter()
        for _ in range(times):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    for step in steps.values() if rounds * repeats > 1 else ():
        seconds(step, min(repeats, 5))  # a warm-up
    totals = dict.fromkeys(steps, 0.0)
    for _, name in itertools.product(range(rounds), steps):
        totals[name] += seconds(steps[name], repeats)
    return {name: total / (rounds * repeats) for name, total in totals.items()}
