"""Train the runs that are missing, in parallel: one per core or GPU."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from gmbm_utils import costs, devices
from gmbm_utils.config import DataSpec, RunSpec, Workspace
from gmbm_utils.datasets import load_dataset
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.store import Run
from gmbm_utils.train import find, train

_log = logging.getLogger(__name__)
MOST_WORKERS = 8  # each takes about 1 GB


@lru_cache(maxsize=256)
def _summary(data: DataSpec, workspace: Workspace) -> tuple[str, int]:
    dataset = load_dataset(data, workspace)
    return dataset.fingerprint, len(dataset.train)


def locate(spec: RunSpec, workspace: Workspace) -> Run:
    """The run of `spec`, finished or not."""
    return find(spec, _summary(spec.data, workspace)[0], workspace)


def missing_work(specs: list[RunSpec], workspace: Workspace) -> dict[RunSpec, float]:
    """Each stage that still has to train, parents first, with a guess of its core-seconds."""
    work: dict[RunSpec, float] = {}
    for spec in specs:
        unfinished = []
        for stage in reversed(spec.stages()):
            if stage in work or locate(stage, workspace).is_finished():
                break
            unfinished.append(stage)
        for stage in reversed(unfinished):
            work[stage] = costs.training_seconds(stage, _summary(stage.data, workspace)[1])
    return work


class _Progress:
    def __init__(
        self, work: dict[RunSpec, float], titles: dict[RunSpec, str], workers: int
    ) -> None:
        self._work, self._titles, self._workers = work, titles, workers
        self._done = dict.fromkeys(work, 0.0)
        self._expected = self._spent = 0.0
        self._shown = 0.0

    def __call__(self, spec: RunSpec, epoch: dict[str, float]) -> None:
        epochs = spec.recipe.epochs
        self._done[spec] = epoch["epoch"] / epochs
        # Scale the guesses by how this machine has compared with them so far.
        self._expected += self._work[spec] / epochs
        self._spent += epoch["seconds"]
        if time.monotonic() - self._shown < 5:
            return
        self._shown = time.monotonic()
        left = [seconds * (1 - self._done[stage]) for stage, seconds in self._work.items()]
        wall = max(sum(left) / self._workers, *left) * self._spent / self._expected
        _log.info(
            "%s: epoch %d/%d, loss %.3f | %d of %d stages done, about %s left",
            *(self._titles[spec], epoch["epoch"], epochs, epoch["loss"]),
            *(sum(share == 1 for share in self._done.values()), len(left), costs.duration(wall)),
        )


def _environments(work: dict[RunSpec, float]) -> list[dict[str, str]]:
    """What sets each worker apart: its GPU, if any."""
    if devices.pick_device().type == "cuda":
        every = ",".join(map(str, range(torch.cuda.device_count())))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus][: len(work)]
    wanted = os.environ.get("GMBM_WORKERS", str(min(devices.cores(), MOST_WORKERS)))
    if not wanted.isdigit() or int(wanted) < 1:
        raise InputError(f"GMBM_WORKERS must be a whole number of at least 1, not {wanted!r}.")
    uses_every_core = any(spec.recipe.threads == 0 for spec in work)
    return [{}] * min(1 if uses_every_core else int(wanted), len(work))


def train_all(
    specs: Mapping[str, RunSpec],
    workspace: Workspace,
    on_finish: Callable[[RunSpec], None] = lambda spec: None,
) -> None:
    """Train whatever of `specs` is not finished. The keys are titles for the progress lines."""
    work = missing_work(list(specs.values()), workspace)
    titles = {
        stage: f"{title} ({stage.method})" for title, s in specs.items() for stage in s.stages()
    }
    titles |= {spec: title for title, spec in specs.items()}
    environments = _environments(work)
    # A worker takes seconds to start, and under torchrun the processes exist already.
    here = len(environments) < 2 or sum(work.values()) < 30 or devices.processes() > 1
    progress = _Progress(work, titles, 1 if here else len(environments))
    if here:
        for spec in work:
            train(spec, load_dataset(spec.data, workspace), workspace, progress)
            on_finish(spec)
        return
    events: queue.Queue[tuple[_Worker, dict[str, Any]]] = queue.Queue()
    workers = [_Worker(workspace, environment, events) for environment in environments]
    try:
        _dispatch(list(work), workers, events, progress, on_finish)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(
        self, workspace: Workspace, environment: dict[str, str], events: queue.Queue
    ) -> None:
        self.spec: RunSpec | None = None
        # The worker must import this copy of the package, installed or not.
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gmbm_utils._worker", *map(str, vars(workspace).values())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        threading.Thread(target=self._listen, args=[events], daemon=True).start()

    def start(self, spec: RunSpec) -> None:
        self.spec = spec
        print(json.dumps(spec.to_dict()), file=self._process.stdin, flush=True)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listen(self, events: queue.Queue) -> None:
        for line in self._process.stdout or ():
            events.put((self, json.loads(line)))
        status = self._process.wait()
        events.put((self, {"error": f"A training process ended with status {status}."}))


def _dispatch(
    waiting: list[RunSpec],
    workers: list[_Worker],
    events: queue.Queue,
    progress: _Progress,
    on_finish: Callable[[RunSpec], None],
) -> None:
    unfinished = set(waiting)
    while unfinished:
        for worker in workers:
            ready = next((spec for spec in waiting if spec.parent not in unfinished), None)
            if worker.spec is None and ready is not None:
                waiting.remove(ready)
                worker.start(ready)
        worker, message = events.get()
        if "error" in message:
            raise (InputError if message.get("bad_input") else TrainingError)(message["error"])
        if "epoch" in message:
            progress(worker.spec, message["epoch"])
        else:
            finished, worker.spec = worker.spec, None
            unfinished.remove(finished)
            on_finish(finished)
