"""The one training loop."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.files import partial_files
from gmbm_utils.engine.core.notes import kind_of
from gmbm_utils.engine.core.settings import Recipe
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.completion import fill_attributes
from gmbm_utils.engine.framework.registry import is_built_in
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS, Context, Method
from gmbm_utils.engine.networks import devices, fourier
from gmbm_utils.engine.networks.embeddings import frozen_for
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.training.runs import (
    CHECKPOINT,
    Run,
    commit,
    load_checkpoint,
    save_checkpoint,
)
from gmbm_utils.errors import DivergedError, InputError
from gmbm_utils.nn import all_reduce_sum

_log = logging.getLogger(__name__)
OnEpoch = Callable[[RunSpec, dict[str, float]], None]
VALIDATION = "validation_accuracy"  # in a run's history, in percent


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _schedule(
    optimiser: torch.optim.Optimizer, recipe: Recipe, steps: int
) -> lr_scheduler.LRScheduler:
    if recipe.schedule == "one-cycle":
        return lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, total_steps=steps)
    parts = 4 if recipe.schedule == "quarters" else 3
    factor = 1.0 if recipe.schedule == "constant" else 0.1
    return lr_scheduler.StepLR(optimiser, math.ceil(steps / parts), factor)


@dataclass(frozen=True)
class _Trial:
    """What a stage that is trained in memory takes over: loaded images, and earlier weights."""

    feed: Feed
    weights: dict[str, Tensor] | None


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
        _trial: _Trial | None = None,
    ) -> None:
        self.spec = spec
        self.dataset = dataset
        self.device = device
        self.parent = parent
        self.batch_size = min(spec.recipe.batch_size, len(dataset.train))
        self.steps = len(dataset.train) // self.batch_size
        if self.batch_size < 2 * devices.processes():
            raise InputError(f"A batch of {self.batch_size} is too small for this many processes.")
        if spec.recipe.keep == "best" and not dataset.validation:
            raise InputError(f"{spec.data.name} has no validation rows to choose the best epoch.")
        self.feed = _trial.feed if _trial else Feed(dataset, spec.network, cache, device)
        if METHODS[spec.method].reads_patches and not _trial:
            self.feed.embed_with_patches()
        self.feed.inputs(torch.from_numpy(dataset.train.rows[:1]))  # loading is not timed
        self._times = {"seconds": 0.0, "core_seconds": 0.0}
        inherited = _trial.weights if _trial else None
        with self._timer():
            self.method = self._new_method(parent.weights() if parent else inherited)
        self.optimiser = torch.optim.Adam(
            [parameter for parameter in self.method.parameters() if parameter.requires_grad],
            spec.recipe.learning_rate,
            weight_decay=spec.recipe.weight_decay,
            fused=True,
        )
        self.scheduler = _schedule(self.optimiser, spec.recipe, self.steps * spec.recipe.epochs)
        self._forward: torch.nn.Module = self.method
        if devices.processes() > 1 and not isinstance(self.method, Solved):
            self._forward = DistributedDataParallel(self.method)
        self._sampling_weights = self.method.sampling_weights()

    def _new_method(self, inherited: dict[str, Tensor] | None) -> Method:
        kind = METHODS[self.spec.method]
        if not kind.reads_biases:
            shown, notes = self.dataset.without_attributes(), list[str]()
        else:
            shown, notes = fill_attributes(self.dataset, self.feed, self.spec.seed)
        self.feed = self.feed.of(shown)
        torch.manual_seed(_seed(self.spec.seed))
        key = self.parent.folder.name if self.parent else ""
        method = kind(Context(self.spec, shown, inherited, key, partial(_fit_trial, self.feed)))
        devices.to_device(method, self.device).train()
        # A user's method may hook a layer or differentiate twice, which that route cannot serve.
        if is_built_in(kind):
            fourier.speed_up(method, self.spec.network, self.device)
        method.findings["notes"] += notes
        method.store_bias_features(self.feed)
        method.prepare(self.feed)
        return method

    @property
    def epochs(self) -> int:
        return 1 if isinstance(self.method, Solved) else self.spec.recipe.epochs

    @contextmanager
    def _timer(self) -> Iterator[None]:
        wall = time.perf_counter()
        cpu = time.process_time()
        yield
        self._times["seconds"] += time.perf_counter() - wall
        self._times["core_seconds"] += time.process_time() - cpu

    def order(self, seed: int) -> Tensor:
        """Draw this process's share of an epoch's batches: [steps, images] of positions."""
        rng = np.random.default_rng(seed)
        n = len(self.dataset.train)
        if self._sampling_weights is None:
            drawn = rng.permutation(n)
        else:
            drawn = rng.choice(n, n, p=self._sampling_weights / self._sampling_weights.sum())
        batches = torch.from_numpy(drawn[: self.steps * self.batch_size]).view(self.steps, -1)
        return batches[:, devices.rank() :: devices.processes()].to(self.device)

    def step(self, index: Tensor) -> dict[str, Tensor]:
        batch = self.method.draw(self.feed, index)
        with devices.mixed_precision(self.device, self.spec.network.is_fine_tuned):
            record = self._forward(batch)
        if not (isinstance(record, dict) and isinstance(record.get("loss"), Tensor)):
            raise InputError(
                f"The forward of {self.spec.method} gave {kind_of(record)}. It must return a "
                'dictionary of scalar tensors, such as {"loss": loss}.'
            )
        self.optimiser.zero_grad()
        record["loss"].backward()
        self.optimiser.step()
        self.scheduler.step()
        return record

    def epoch(self, number: int) -> dict[str, float]:
        seed = _seed(self.spec.seed, number)
        with self._timer():
            if isinstance(self.method, Solved):
                torch.manual_seed(seed)
                means = {"loss": self.method.solve(self.feed)}
                devices.to_device(self.method, self.device)
            else:
                means = self._steps(seed)
        weights_are_finite = all(p.isfinite().all() for p in self.method.parameters())
        if not (weights_are_finite and all(map(math.isfinite, means.values()))):
            raise DivergedError(
                f"The loss of {self.spec.method} on {self.spec.data.name} was not finite in epoch "
                f"{number}. Lower the learning rate or the loss weights. Finished runs are kept."
            )
        times, self._times = self._times, dict.fromkeys(self._times, 0.0)
        if self.dataset.validation and not isinstance(self.method, Solved):
            means[VALIDATION] = self._validation_accuracy(self.dataset.validation)
        return {"epoch": number, "seed": seed, **times, **means}

    @torch.no_grad()
    @devices.true_float32()
    def _logits(self, split: Split) -> np.ndarray:
        classifier = self.method.eval().classifier
        logits = torch.cat([classifier(inputs) for inputs in self.feed.in_order(split)])
        self.method.train()
        return logits.cpu().numpy()

    def _validation_accuracy(self, validation: Split) -> float:
        return float(100 * np.mean(self._logits(validation).argmax(1) == validation.labels))

    def _steps(self, seed: int) -> dict[str, float]:
        """The means of what the steps record. They stay on the device until the epoch ends."""
        torch.manual_seed(seed + devices.rank())
        totals = torch.zeros((), device=self.device)
        for index in self.order(seed):
            record = self.step(index)
            totals = totals + torch.stack([value.detach().float() for value in record.values()])
        means = all_reduce_sum(totals, devices.processes()) / self.steps / devices.processes()
        return dict(zip(record, means.tolist(), strict=True))

    def fit(self, run: Run, on_epoch: OnEpoch | None, code: str = "") -> None:
        checkpoint = run.folder / CHECKPOINT
        leads = devices.rank() == 0
        parts: dict[str, Any] = {
            "method": self.method,
            "optimiser": self.optimiser,
            "scheduler": self.scheduler,
        }
        history, best = [], None
        if state := load_checkpoint(checkpoint):
            history, best = state["history"], state.get("best")
            for name, part in parts.items():
                part.load_state_dict(state[name])
        elif checkpoint.exists():
            _log.warning("%s is damaged, so its run starts again.", checkpoint)
        # Build any cache now, so that the epochs' seconds are training alone.
        self.method.draw(self.feed, self.order(0)[0])
        devices.barrier()
        for number in range(len(history) + 1, self.epochs + 1):
            history.append(self.epoch(number))
            if self._kept_epoch(history) == number and self.spec.recipe.keep == "best":
                best = copy.deepcopy(self.method.state_dict())
            if leads and not isinstance(self.method, Solved):
                state = {name: part.state_dict() for name, part in parts.items()}
                save_checkpoint(checkpoint, state | {"history": history, "best": best})
                if on_epoch:
                    on_epoch(self.spec, history[-1])
        if leads:
            outputs = {}
            if best:
                outputs["last_epoch_predictions"] = self._logits(self.dataset.test).argmax(1)
                self.method.load_state_dict(best)
            outputs |= self._outputs()
            run.save(outputs, self.method.state_dict(), self._record(history, code))
            for leftover in (checkpoint, *partial_files(run.folder)):
                leftover.unlink(missing_ok=True)
        devices.barrier()

    def _kept_epoch(self, history: list[dict[str, float]]) -> int:
        if self.spec.recipe.keep == "last" or isinstance(self.method, Solved):
            return len(history)
        return 1 + int(np.argmax([epoch[VALIDATION] for epoch in history]))

    @torch.no_grad()
    @devices.true_float32()
    def _outputs(self) -> dict[str, np.ndarray]:
        train, test = self.dataset.train, self.dataset.test
        method = self.method.eval()
        chunks: dict[str, list[Tensor]] = {"features": [], "logits": [], "bias_features": []}
        pools = method.classifier.readout.pools_subject
        for inputs in self.feed.tokens(test.rows) if pools else self.feed.in_order(test):
            features = method.classifier.backbone(inputs.to(self.device))
            chunks["features"].append(features.half().cpu())
            chunks["logits"].append(method.classifier.logits(features).cpu())
            if method.encoders is not None and method.stored_bias_features is None:
                chunks["bias_features"].append(method.encoders(inputs).half().cpu())
        if method.stored_bias_features is not None:
            chunks["bias_features"] = [
                method.stored_bias_features[torch.from_numpy(test.rows)].cpu()
            ]
        outputs = {name: torch.cat(parts).numpy() for name, parts in chunks.items() if parts}
        outputs["predictions"] = outputs["logits"].argmax(1)
        outputs |= {"rows": test.rows, "labels": test.labels, "biases": test.biases}
        if method.held_out:
            outputs["held_out_logits"], outputs["held_out_labels"] = method.held_out
        return outputs | {"train_labels": train.labels, "train_biases": train.biases}

    def _record(self, history: list[dict[str, float]], code: str) -> dict[str, Any]:
        return {
            "spec": self.spec.to_dict(),
            "parent": self.parent and self.parent.folder.name,
            "readout": asdict(self.method.classifier.readout),
            "findings": self.method.findings,
            "schema": asdict(self.dataset.schema),
            "n_train": len(self.dataset.train),
            "n_test": len(self.dataset.test),
            "note": self.dataset.note,
            "data_fingerprint": self.dataset.fingerprint,
            "code": code,
            "commit": commit(),
            "torch": str(torch.__version__),
            "precision": self._precision(),
            "device": self.device.type,
            "device_name": devices.name(self.device),
            "processes": devices.processes(),
            "history": history,
            "kept_epoch": self._kept_epoch(history),
        }

    def _precision(self) -> str | None:
        """Name the precision of the training rows' embeddings, if we made any."""
        images, network = self.dataset.images, self.spec.network
        if not network.embeds or images.embeddings is not None:
            return None
        return frozen_for(images, network).name_and_precision(self.feed.cache, self.device)[1]


def _fit_trial(feed: Feed, spec: RunSpec, dataset: Dataset) -> Method:
    """Train `spec` in memory, on other rows of `feed`'s images.

    It must not hold a trainer: that cycle would keep a finished stage's data on the device.
    """
    weights = None
    for stage in spec.stages():
        trial = _Trial(feed.of(dataset), weights)
        trainer = Trainer(stage, dataset, feed.cache, feed.device, None, trial)
        for number in range(1, trainer.epochs + 1):
            trainer.epoch(number)
        weights = trainer.method.state_dict()
    return trainer.method.eval()
