"""The one training loop."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from gmbm_utils import checkpoints, devices, store
from gmbm_utils.batches import Feed, to_device
from gmbm_utils.config import Recipe, RunSpec, Workspace
from gmbm_utils.data import Dataset
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.files import atomic, lock, write_bytes
from gmbm_utils.methods import METHODS, Context, Method
from gmbm_utils.store import Run

OnEpoch = Callable[[RunSpec, dict[str, float]], None]


def find(spec: RunSpec, fingerprint: str, workspace: Workspace) -> Run:
    """The folder that `spec` has, or will have, on this kind of device."""
    key = store.run_key(spec, fingerprint, devices.pick_device().type, devices.processes())
    return Run(workspace.runs / key)


def train(
    spec: RunSpec, dataset: Dataset, workspace: Workspace, on_epoch: OnEpoch | None = None
) -> Run:
    """Return the finished run of `spec`, training or resuming it and its parents as needed."""
    run = find(spec, dataset.fingerprint, workspace)
    if devices.first_rank_says(run.is_finished()):
        return run
    parent = train(spec.parent, dataset, workspace, on_epoch) if spec.parent else None
    device = devices.pick_device()
    try:
        with lock(run.folder) if devices.rank() == 0 else contextlib.nullcontext():
            # Another process may have finished it while this one waited for the lock.
            if not devices.first_rank_says(run.is_finished()):
                with devices.isolated(device, spec.recipe.threads):
                    Trainer(spec, dataset, workspace.cache, device, parent).fit(run, on_epoch)
    except OSError as error:
        raise TrainingError(
            f"{run.folder.name} stopped: {error}. Free some space or fix the permissions in "
            f"{workspace.store}, then run again. Finished runs and epochs are kept."
        ) from error
    return run


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _schedule(
    optimiser: torch.optim.Optimizer, recipe: Recipe, steps: int
) -> lr_scheduler.LRScheduler:
    if recipe.schedule == "one-cycle":
        return lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, total_steps=steps)
    factor = 0.1 if recipe.schedule == "steps" else 1.0
    return lr_scheduler.StepLR(optimiser, math.ceil(steps / 3), factor)


class Trainer:
    """A method with its optimiser and data.

    Each epoch starts from a seed made of the run's seed and the epoch's number. That seed is the
    whole random state, so an epoch replays exactly from the checkpoint before it.
    """

    def __init__(
        self,
        spec: RunSpec,
        dataset: Dataset,
        cache: Path,
        device: torch.device,
        parent: Run | None = None,
    ) -> None:
        self.spec, self.dataset, self.device, self.parent = spec, dataset, device, parent
        self.batch_size = min(spec.recipe.batch_size, len(dataset.train))
        self.steps = len(dataset.train) // self.batch_size
        if self.batch_size < 2 * devices.processes():
            raise InputError(f"A batch of {self.batch_size} is too small for this many processes.")
        torch.manual_seed(_seed(spec.seed))
        inherited = (parent.weights(), parent.folder.name) if parent else ()
        self.method: Method = METHODS[spec.method](Context(spec, dataset, *inherited))
        to_device(self.method, device).train()
        self.feed = Feed(dataset, spec.network, cache, device)
        self.optimiser = torch.optim.Adam(
            [parameter for parameter in self.method.parameters() if parameter.requires_grad],
            spec.recipe.learning_rate,
            weight_decay=spec.recipe.weight_decay,
            fused=True,
        )
        self.scheduler = _schedule(self.optimiser, spec.recipe, self.steps * spec.recipe.epochs)
        self._forward = (
            DistributedDataParallel(self.method) if devices.processes() > 1 else self.method
        )
        self._sampling_weights = self.method.sampling_weights()

    def order(self, seed: int) -> Tensor:
        """This process's share of an epoch's batches, as [steps, images] of training positions."""
        rng, n, weights = (
            np.random.default_rng(seed),
            len(self.dataset.train),
            self._sampling_weights,
        )
        drawn = (
            rng.permutation(n) if weights is None else rng.choice(n, n, p=weights / weights.sum())
        )
        batches = torch.from_numpy(drawn[: self.steps * self.batch_size]).view(self.steps, -1)
        return batches[:, devices.rank() :: devices.processes()].to(self.device)

    def step(self, index: Tensor) -> dict[str, Tensor]:
        batch = self.method.draw(self.feed, index)
        with devices.mixed_precision(self.device):
            record = self._forward(batch)
        self.optimiser.zero_grad()
        record["loss"].backward()
        self.optimiser.step()
        self.scheduler.step()
        return record

    def epoch(self, number: int) -> dict[str, float]:
        wall, cpu, seed = time.perf_counter(), time.process_time(), _seed(self.spec.seed, number)
        torch.manual_seed(seed + devices.rank())
        totals = torch.zeros((), device=self.device)
        for index in self.order(seed):
            record = self.step(index)
            totals = totals + torch.stack([value.detach().float() for value in record.values()])
        if devices.processes() > 1:
            torch.distributed.all_reduce(totals)
        if not totals.isfinite().all() or not all(
            p.isfinite().all() for p in self.method.parameters()
        ):
            raise TrainingError(
                f"The loss of {self.spec.method} on {self.spec.data.name} was not finite in epoch "
                f"{number}. Lower the learning rate or the loss weights. Finished runs are kept."
            )
        means = dict(zip(record, (totals / self.steps / devices.processes()).tolist(), strict=True))
        times = {"seconds": time.perf_counter() - wall, "core_seconds": time.process_time() - cpu}
        return {"epoch": number, "seed": seed, **times, **means}

    def fit(self, run: Run, on_epoch: OnEpoch | None) -> None:
        checkpoint, leads = run.folder / "checkpoint", devices.rank() == 0
        parts: dict[str, Any] = {
            "method": self.method,
            "optimiser": self.optimiser,
            "scheduler": self.scheduler,
        }
        history = []
        if state := checkpoints.load(checkpoint):
            history = state["history"]
            for name, part in parts.items():
                part.load_state_dict(state[name])
        # Build any cache now, so that the epochs' seconds are training alone.
        self.method.draw(self.feed, self.order(0)[0])
        devices.barrier()
        for number in range(len(history) + 1, self.spec.recipe.epochs + 1):
            history.append(self.epoch(number))
            if leads:
                state = {name: part.state_dict() for name, part in parts.items()}
                checkpoints.save(checkpoint, state | {"history": history})
                if on_epoch:
                    on_epoch(self.spec, history[-1])
        if leads:
            self._save(run, history)
            for leftover in (checkpoint, *run.folder.glob(".*")):
                leftover.unlink(missing_ok=True)
        devices.barrier()

    @torch.no_grad()
    def _test_outputs(self) -> dict[str, np.ndarray]:
        method = self.method.eval()
        chunks: dict[str, list[Tensor]] = {"features": [], "logits": [], "bias_features": []}
        for inputs in self.feed.in_order(self.dataset.test):
            features = method.classifier.backbone(inputs)
            chunks["features"].append(features.half().cpu())
            chunks["logits"].append(method.logits(features).cpu())
            if method.encoders is not None:
                chunks["bias_features"].append(method.encoders(inputs).half().cpu())
        outputs = {name: torch.cat(parts).numpy() for name, parts in chunks.items() if parts}
        return outputs | {"predictions": outputs["logits"].argmax(1)}

    def _save(self, run: Run, history: list[dict[str, float]]) -> None:
        train, test = self.dataset.train, self.dataset.test
        outputs: dict[str, Any] = self._test_outputs()
        outputs |= {"rows": test.rows, "labels": test.labels, "biases": test.biases}
        outputs |= {"train_labels": train.labels, "train_biases": train.biases}
        with atomic(run.folder / store.OUTPUTS) as partial:
            np.savez(partial, **outputs)
        weights = {
            name: value.cpu().contiguous() for name, value in self.method.state_dict().items()
        }
        write_bytes(run.folder / store.WEIGHTS, save(weights))
        run.finish(
            {
                "spec": self.spec.to_dict(),
                "parent": self.parent and self.parent.folder.name,
                "schema": asdict(self.dataset.schema),
                "n_train": len(train),
                "n_test": len(test),
                "note": self.dataset.note,
                "data_fingerprint": self.dataset.fingerprint,
                "code": store.code_digest(self.spec.method),
                "commit": store.commit(),
                "torch": str(torch.__version__),
                "device": self.device.type,
                "processes": devices.processes(),
                "history": history,
            }
        )
