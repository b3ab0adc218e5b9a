"""`gmbm bench`: our speed beside the alternatives, measured in one run."""

import copy
import itertools
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision import transforms
from torchvision.models import resnet18

from gmbm_utils import losses
from gmbm_utils.digits import draw_weights
from gmbm_utils.engine.core import workspace
from gmbm_utils.engine.core.dataset import Dataset, Images
from gmbm_utils.engine.core.settings import DataSpec, Network, chosen_precision
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices, fourier
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.networks.devices import to_device
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.models import WIDTH
from gmbm_utils.study import plan
from gmbm_utils.study.bench.audit import audit_bench
from gmbm_utils.study.bench.embedding import embedding_bench
from gmbm_utils.study.bench.fitting import fit_bench, repair_bench
from gmbm_utils.study.bench.timing import Step, in_turns
from gmbm_utils.study.profiles import PROFILES, RELEASE_DIGIT_RECIPE

_DIGITS, _BATCH = 60_000, 128


def _on_threads(threads: int, step: Step) -> Step:
    def threaded() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        step()

    return threaded


class _PerImage(torch.utils.data.Dataset):
    """The usual pipeline: each image through PIL, with the same warp as ours."""

    def __init__(self, dataset: Dataset) -> None:
        self.pixels, self.labels = dataset.images.array[dataset.train.rows], dataset.train.labels
        warp = transforms.RandomAffine(
            17, (2 / 28, 2 / 28), (0.85, 1.15), interpolation=Image.Resampling.BILINEAR
        )
        self.transform = transforms.Compose(
            [warp, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        )

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


class _Bench:
    def __init__(self, scratch: Path, scale: float) -> None:
        self.workspace, self.device = Workspace(scratch, scratch, scratch), devices.pick_device()
        # Speed does not depend on what the pixels show, so nothing is downloaded.
        self.data = DataSpec("fb-cmnist", 0.99, stand_in=True)
        self.weights = scratch / "resnet18.safetensors"
        self.dataset, self.scale = load_dataset(self.data, self.workspace), scale
        setup = plan.setup(PROFILES["full"], "fb-cmnist", 0.99, 0)
        self.full = replace(setup, base=replace(setup.base, data=self.data))

    def time(self, steps: dict[str, Step], rounds: int, repeats: int) -> dict[str, float]:
        return in_turns(
            steps, self.device, *(max(1, round(n * self.scale)) for n in (rounds, repeats))
        )

    def ours(self, spec: RunSpec, dataset: Dataset | None = None) -> Step:
        """The real training step, with its sampling, augmentation and bookkeeping."""
        parent, dataset = None, dataset or self.dataset
        if spec.parent:
            parent = train(spec.parent.with_recipe(epochs=1), dataset, self.workspace)
        trainer = Trainer(
            spec.with_recipe(epochs=10_000), dataset, self.workspace.cache, self.device, parent
        )
        batches = (index for seed in itertools.count() for index in trainer.order(seed))
        return lambda: trainer.step(next(batches))

    def plain(
        self, batches: Iterator[tuple[Tensor, Tensor]], tuned: bool, network: Network | None = None
    ) -> Step:
        """A textbook loop. `tuned` gives it our memory layout, precision and optimiser."""
        model = Classifier(network or self.full.base.network, 10, False).to(self.device)
        if tuned:
            to_device(model, self.device)
        optimiser = torch.optim.Adam(model.parameters(), fused=tuned or None)

        def step() -> None:
            inputs, labels = (tensor.to(self.device) for tensor in next(batches))
            with devices.mixed_precision(self.device, tuned and bool(network)):
                loss = F.cross_entropy(model(inputs), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        return step

    def bare(self) -> Step:
        inputs = torch.randn(_BATCH, 28, 28, 3, device=self.device).permute(0, 3, 1, 2)
        return self.plain(
            itertools.repeat((inputs, torch.arange(_BATCH, device=self.device) % 10)), True
        )

    def usual(self, workers: int) -> Step:
        train = self.dataset.train
        weights = draw_weights(train.labels, train.biases, 10)
        sampler = WeightedRandomSampler(weights.tolist(), 1000 * _BATCH)
        loader = DataLoader(_PerImage(self.dataset), _BATCH, sampler=sampler, num_workers=workers)
        return self.plain(iter(loader), False)

    def penalty(self, closed_form: bool) -> Step:
        head, labels = (
            torch.nn.Linear(WIDTH, 10).to(self.device),
            torch.arange(_BATCH, device=self.device) % 10,
        )
        features = torch.rand(_BATCH, WIDTH, device=self.device, requires_grad=True)
        bias_features = torch.rand(_BATCH, 2, WIDTH, device=self.device)

        def step() -> None:
            logits = head(features)
            loss = F.cross_entropy(logits, labels, reduction="sum")
            if closed_form:
                gradient = losses.feature_gradient(logits, labels, head.weight)
            else:
                (gradient,) = torch.autograd.grad(loss, features, create_graph=True)
            (
                loss + losses.penalties("gradient", features, bias_features, gradient).sum()
            ).backward()

        return step


def _fine_tuning(b: _Bench) -> float:
    """The trial's step, with its crops and bookkeeping, beside its ResNet's on ready tensors."""
    base = plan.setup(PROFILES["full"], plan.CONTROL, None, 0).base
    network, batch = (
        replace(base.network, weights=str(b.weights)),
        max(2, round(_BATCH * min(b.scale, 1))),
    )
    save_file(resnet18().state_dict(), b.weights)  # nor does speed depend on the weights
    spec = replace(base, data=b.data, network=network).with_recipe(batch_size=batch)
    pixels = np.tile(np.asarray(b.dataset.images.array), (1, 3, 3, 1))[:, :64, :64].copy()
    dataset = replace(b.dataset, images=Images("tiled", lambda: pixels))
    inputs = torch.randn(batch, 64, 64, 3, device=b.device).permute(0, 3, 1, 2)
    ready = itertools.repeat((inputs, torch.arange(batch, device=b.device) % 10))
    steps = {"ours": b.ours(spec, dataset), "bare": b.plain(ready, True, network)}
    seconds = b.time(steps, rounds=10, repeats=2)
    return seconds["bare"] / seconds["ours"]


def _release_steps(b: _Bench) -> dict[str, float]:
    """Seconds for a batch on the authors' network: by `nn.Conv2d` in float32, and by our route."""
    batch = max(2, round(_BATCH * min(b.scale, 1)))
    plain = to_device(Classifier(Network("release"), 10), b.device)
    ours = copy.deepcopy(plain)
    fourier.speed_up(ours, Network("release"), b.device)
    inputs = torch.randn(batch, 28, 28, 3, device=b.device).permute(0, 3, 1, 2)
    steps: dict[str, Step] = {
        "conv2d": lambda: plain(inputs).square().mean().backward(),
        "ours": lambda: ours(inputs).square().mean().backward(),
    }
    seconds = in_turns(steps, b.device, rounds=2, repeats=max(1, round(2 * b.scale)))
    return {name: each * _BATCH / batch for name, each in seconds.items()}


def _against_dataloaders(b: _Bench) -> dict[str, float]:
    """Ours on one core and on all, in turn with the usual pipeline at several worker counts."""
    cores = workspace.cores()
    ours = b.ours(b.full.base)
    steps = {"one": _on_threads(1, ours), "all": _on_threads(cores, ours)}
    steps["usual"] = _on_threads(1, b.usual(0))
    workers = {str(w): w for w in sorted({0, 1, cores // 2, min(cores, 8)})}
    steps |= {name: _on_threads(max(cores - w, 1), b.usual(w)) for name, w in workers.items()}
    with devices.isolate(b.device, threads=1):
        seconds = b.time(steps, rounds=3, repeats=25)
    best = min(workers, key=seconds.__getitem__)
    fastest_usual = min(seconds[best], seconds["usual"])
    return {
        "images_per_second_all_cores": _BATCH / seconds["all"],
        "speedup_over_dataloader": fastest_usual / min(seconds["one"], seconds["all"]),
        "speedup_over_dataloader_one_core": seconds["usual"] / seconds["one"],
        "dataloader_best_workers": workers[best],
    }


def bench(scale: float = 1.0, precision: str | None = None) -> dict[str, Any]:
    """Measure all that `gmbm bench` reports. `scale` multiplies the number of timed steps."""
    with tempfile.TemporaryDirectory() as scratch:
        b = _Bench(Path(scratch), scale)
        with devices.isolate(b.device, threads=1):
            specs = {"erm": b.full.base, "abil": b.full.abil(), "gsft": b.full.gmbm()}
            contenders = {"bare": b.bare()} | {name: b.ours(spec) for name, spec in specs.items()}
            one = b.time(contenders, rounds=50, repeats=3)
            penalty = b.time({"closed": b.penalty(True), "double": b.penalty(False)}, 20, 50)
            fine_tuning = _fine_tuning(b)
            release = _release_steps(b)
        loaders = _against_dataloaders(b)
    on_gpu = b.device.type == "cuda"
    steps = _DIGITS // _BATCH
    # Caching the activations costs less than one more ABIL epoch, which is what we charge for it.
    ours = steps * (
        (b.full.base.recipe.epochs + 1) * one["abil"] + b.full.tuning_epochs * one["gsft"]
    )
    theirs = (
        steps * RELEASE_DIGIT_RECIPE.epochs * release["conv2d"]
    )  # their second stage is left out
    return {
        "device": torch.cuda.get_device_name(b.device) if on_gpu else platform.machine(),
        "cores": workspace.cores(),
        "torch": str(torch.__version__),
        "images_per_second_one_core": _BATCH / one["erm"],
        "share_of_bare_step": one["bare"] / one["erm"],
        "fine_tuning_share_of_bare_step": fine_tuning,
        **loaders,
        "gmbm_step_over_erm_step": one["abil"] / one["erm"],
        "closed_form_speedup_over_double_backward": penalty["double"] / penalty["closed"],
        "release_step_speedup_over_conv2d": release["conv2d"] / release["ours"],
        "gmbm_run_seconds_extrapolated": ours,
        "release_run_seconds_extrapolated": theirs,
        "speedup_over_release_extrapolated": theirs / ours,
        **embedding_bench(scale, chosen_precision(precision) == "float32"),
        **fit_bench(scale),
        **audit_bench(scale),
        **repair_bench(scale),
    }
