"""Train the runs that are missing, in parallel: one on each core, or several on each GPU."""

import graphlib
import logging
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import lru_cache
from pathlib import Path
from typing import Any

import loky
import torch
from loky.backend import get_context

from gmbm_utils.engine.core.files import write_text
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.core.workspace import Workspace, cores
from gmbm_utils.engine.datasets import BENCHMARKS, benchmark, load_dataset
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.training import costs
from gmbm_utils.engine.training.cache import find, train_stage
from gmbm_utils.engine.training.keys import code_name, one_request, small_module_code, was_read
from gmbm_utils.engine.training.loop import OnEpoch
from gmbm_utils.engine.training.runs import CHECKPOINT, DIVERGED, Run, load_checkpoint
from gmbm_utils.errors import DivergedError, InputError, TrainingError

_log = logging.getLogger(__name__)
MOST_WORKERS = 8  # each takes about 1 GB
_SMALL_RUNS_PER_GPU = 4
_IDLE_SECONDS = 120  # after which a worker ends, so that none outlives a killed launcher
_launcher: dict[str, Any] = {}  # in a worker: its launcher's process id and queue


@lru_cache(maxsize=256)
def _summary(data: DataSpec, workspace: Workspace, version: object) -> tuple[str, int]:
    dataset = load_dataset(data, workspace)
    return dataset.fingerprint, len(dataset.train)


def locate(spec: RunSpec, workspace: Workspace) -> Run:
    """The run of `spec`, finished or not."""
    return find(
        spec, _summary(spec.data, workspace, benchmark(spec.data.name).version())[0], workspace
    )


def share_left(spec: RunSpec, workspace: Workspace) -> float:
    """The share of an unfinished stage's epochs that its checkpoint does not hold."""
    state = load_checkpoint(locate(spec, workspace).folder / CHECKPOINT)
    return 1 - len(state["history"]) / spec.recipe.epochs if state else 1


@one_request()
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
            _, images = _summary(stage.data, workspace, benchmark(stage.data.name).version())
            work[stage] = costs.training_seconds(stage, images) * share_left(stage, workspace)
    return work


def _count(variable: str, default: int) -> int:
    """Read a positive whole number from an environment variable."""
    wanted = os.environ.get(variable, str(default))
    if not wanted.isdigit() or int(wanted) < 1:
        raise InputError(f"{variable} must be a whole number of at least 1, not {wanted!r}.")
    return int(wanted)


def _fills_device(spec: RunSpec) -> bool:
    if devices.pick_device().type == "cuda":
        return bool(spec.network.tuned_stages)
    return spec.recipe.threads == 0


def queues(work: Collection[RunSpec]) -> list[tuple[list[RunSpec], list[dict[str, str]]]]:
    """Part the small stages from those that fill a device, and give each queue its workers.

    A worker is the environment that sets it apart: its GPU, if any, as PyTorch numbers them.
    """
    found = []
    for is_large in (False, True):
        if stages := [spec for spec in work if _fills_device(spec) == is_large]:
            found.append((stages, _environments(is_large)[: len(stages)]))
    return found


def _environments(is_large: bool) -> list[dict[str, str]]:
    """List the environment variables of each worker, which give it its GPU."""
    if devices.pick_device().type != "cuda":
        return [{}] * (1 if is_large else _count("GMBM_WORKERS", min(cores(), MOST_WORKERS)))
    gpus = torch.cuda.device_count()
    # One small run leaves most of a GPU idle, but keeps a core busy.
    default = 1 if is_large else min(_SMALL_RUNS_PER_GPU, max(1, cores() // gpus))
    each = _count("GMBM_RUNS_PER_GPU", default)
    return [
        {"LOCAL_RANK": str(slot % gpus), "GMBM_RUNS_PER_GPU": str(each)}
        for slot in range(min(gpus * each, _count("GMBM_WORKERS", gpus * each)))
    ]


@one_request()
def train_all(
    specs: Mapping[str, RunSpec],
    workspace: Workspace,
    on_finish: Callable[[RunSpec], None] = lambda spec: None,
    may_diverge: bool = False,
) -> None:
    """Train whatever of `specs` is not finished. The keys are titles for the progress lines.

    With `may_diverge`, a run whose loss is not finite is marked, and the others go on.
    """
    work = devices.first_rank_says(missing_work(list(specs.values()), workspace))
    if not work:
        return
    titles = {
        stage: f"{title} ({stage.method})" for title, s in specs.items() for stage in s.stages()
    }
    titles |= {spec: title for title, spec in specs.items()}
    # The launcher names every folder: a worker cannot read the source of a notebook's method.
    jobs = {
        spec: (
            spec,
            workspace,
            locate(spec, workspace).folder,
            locate(spec.parent, workspace).folder if spec.parent else None,
            code_name(spec.method),
            may_diverge,
        )
        for spec in work
    }
    # A worker takes seconds to start, and under torchrun the processes exist already.
    here = sum(work.values()) < 30 or devices.processes() > 1
    # What cannot be digested cannot be sent to a worker either.
    here = here or not all(was_read(code_name(spec.method)) for spec in work)
    every = queues(work)
    processes = devices.processes() if here else max(len(workers) for _, workers in every)
    if devices.rank() == 0:
        device = devices.name(devices.pick_device())
        _log.info("Training on %s. Stages: %d. Processes: %d.", device, len(work), processes)

    total, left = sum(work.values()), dict(work)
    progress = Progress("", total, "{desc} | {percentage:.0f}%, about {remaining} left")

    def on_epoch(spec: RunSpec, epoch: dict[str, float]) -> None:
        epochs = spec.recipe.epochs
        progress.desc = f"{titles[spec]}: epoch {epoch['epoch']}/{epochs}, loss {epoch['loss']:.3f}"
        done = left[spec] / (epochs - epoch["epoch"] + 1)
        left[spec] -= done
        if not progress.n:  # the first epoch waited for any embedding, so it sets no pace
            progress.start_t, progress.initial = time.time(), done
        progress.update(min(done, total - progress.n))

    for stages, workers in every:
        if here or len(workers) < 2:
            for spec in stages:
                _train(*jobs[spec], on_epoch)
                on_finish(spec)
        else:
            _in_parallel({spec: jobs[spec] for spec in stages}, workers, on_epoch, on_finish)


def _train(
    spec: RunSpec,
    workspace: Workspace,
    folder: Path,
    parent: Path | None,
    code: str,
    may_diverge: bool,
    on_epoch: OnEpoch,
) -> None:
    dataset = load_dataset(spec.data, workspace)
    before = Run(parent) if parent else None
    try:
        if may_diverge and before and before.has_diverged():
            raise DivergedError(f"The stage before {spec.method} diverged.")
        train_stage(spec, dataset, workspace, Run(folder), before, code, on_epoch)
    except DivergedError as error:
        if not may_diverge:
            raise
        write_text(folder / DIVERGED, f"{error}\n")


def _in_parallel(
    jobs: Mapping[RunSpec, tuple[Any, ...]],
    environments: list[dict[str, str]],
    on_epoch: OnEpoch,
    on_finish: Callable[[RunSpec], None],
) -> None:
    # loky takes a backbone that a worker has loaded for a leak, and starts that worker afresh.
    warnings.filterwarnings("ignore", "A worker was restarted")
    order = graphlib.TopologicalSorter({spec: {spec.parent} & jobs.keys() for spec in jobs})
    order.prepare()
    epochs = get_context().SimpleQueue()
    workers = [
        loky.ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, initializer=_join, initargs=(os.getpid(), epochs), env=env
        )
        for env in environments
    ]
    idle, ready = list(workers), set[Any]()
    running: dict[Future[None], tuple[RunSpec, Any]] = {}
    try:
        while order.is_active():
            ready.update(order.get_ready())
            for spec in [spec for spec in jobs if spec in ready][: len(idle)]:
                ready.remove(spec)
                worker = idle.pop()
                future = worker.submit(_work, _registrations(spec), small_module_code(), jobs[spec])
                running[future] = spec, worker
            done, _ = wait(running, 0.5, FIRST_COMPLETED)
            while not epochs.empty():
                on_epoch(*epochs.get())
            for future in done:
                spec, worker = running.pop(future)
                future.result()
                idle.append(worker)
                order.done(spec)
                on_finish(spec)
    except loky.BrokenProcessPool as error:
        raise TrainingError(f"A training process ended. Finished runs are kept. {error}") from None
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def _registrations(spec: RunSpec) -> tuple[dict[str, Any], ...]:
    """What a worker must be told to train `spec`, should it be defined in a notebook."""
    return (
        {spec.method: METHODS[spec.method]},
        {spec.data.name: BENCHMARKS[spec.data.name]},
        {name: found for name, found in backbones.CUSTOM.items() if name == spec.network.name},
    )


def _join(launcher: int, epochs: Any) -> None:
    _launcher.update(id=launcher, epochs=epochs)
    if (device := devices.pick_device()).type == "cuda":
        torch.cuda.set_device(device)


def _work(registered: tuple[dict[str, Any], ...], code: str, job: tuple[Any, ...]) -> None:
    """Train one job in a worker, once it has the caller's code and registrations."""
    if code != small_module_code():
        raise InputError(
            "The files of gmbm_utils differ from the code that is loaded. If you edited a file, "
            "restart Python. If you replaced a function in memory, set GMBM_WORKERS=1."
        )
    for registry, entries in zip((METHODS, BENCHMARKS, backbones.CUSTOM), registered, strict=True):
        registry.update(entries)  # type: ignore[attr-defined]
    _train(*job, _report)  # type: ignore[call-arg]


def _report(spec: RunSpec, epoch: dict[str, float]) -> None:
    if os.getppid() != _launcher["id"]:
        os._exit(1)  # the launcher was killed, and this epoch's checkpoint is safe
    _launcher["epochs"].put((spec, epoch))
