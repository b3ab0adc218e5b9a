"""The time and the disk that some stages will need, from a few steps timed on this device."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache

import torch

from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import backbones, devices, fourier
from gmbm_utils.engine.networks.classifier import Classifier, frozen_trunk, normalise
from gmbm_utils.engine.networks.feed import to_inputs
from gmbm_utils.engine.training import costs, pool

_MOST_STEPS, _ENOUGH_SECONDS = 20, 0.3
_PIXELS_ON_A_CPU = 32 * 64**2  # a whole batch of photographs would take seconds
_PATCH_BYTES = 56_000  # of an image


@dataclass(frozen=True)
class Forecast:
    seconds: dict[RunSpec, float]  # of each stage, in one worker
    wall_seconds: float  # of all, with the workers that they would get
    cache_bytes: int
    run_bytes: int


@dataclass(frozen=True)
class _Profile:
    """One network on one device."""

    step_seconds: float  # an image, in an ERM step
    trunk_seconds: float  # an image, through the frozen part
    cached_bytes: int  # an image
    weight_bytes: int
    width: int


def forecast(work: Collection[RunSpec], workspace: Workspace) -> Forecast:
    """Time each network once, and scale that by the epochs, the images and the method's cost."""
    seconds, run_bytes = {}, 0
    caches: dict[object, tuple[int, float]] = {}
    for spec in sorted(work, key=lambda spec: repr(spec.data)):  # so that each loads once
        dataset, network = load_dataset(spec.data, workspace), spec.network
        train, test = len(dataset.train), len(dataset.test)
        images = train + test + len(dataset.validation or ())
        found = _profile(network, spec.data.size, spec.recipe.batch_size, spec.recipe.augment)
        classes = len(dataset.schema.classes)
        seconds[spec] = costs.training_seconds(spec, train, classes, 1000 * found.step_seconds)
        seconds[spec] *= pool.share_left(spec, workspace)
        # With bias encoders, a run holds a network and a test feature for each attribute too.
        has_encoders = spec.parent or "encoders" in spec.options or "encoders" in spec.method
        copies = 1 + len(dataset.schema.attributes) if has_encoders else 1
        run_bytes += copies * (found.weight_bytes + 2 * found.width * test + 8 * train)
        source = spec.data.name, spec.data.size
        caches[source, network] = images * found.cached_bytes, images * found.trunk_seconds
        if network.pretrained and not network.embeds:
            caches[source] = images * 3 * spec.data.size**2, 0
        if METHODS[spec.method].reads_patches:
            caches[source, "patches"] = (images + test) * _PATCH_BYTES, 0
        if spec.parent and "encoders" in spec.parent.options:  # stored activations or features
            caches[spec.parent] = images * copies * 2 * found.width, 0
    wall = sum(trunk for _, trunk in caches.values())
    for stages, workers in pool.queues(work):
        longest = max(sum(seconds.get(x, 0) for x in spec.stages()) for spec in stages)
        wall += max(sum(seconds[spec] for spec in stages) / len(workers), longest)
    return Forecast(seconds, wall, sum(size for size, _ in caches.values()), run_bytes)


@lru_cache
def _profile(network: Network, size: int, batch_size: int, augment: str) -> _Profile:
    device = devices.pick_device()
    if network.pretrained and device.type == "cpu":
        batch_size = min(batch_size, max(8, _PIXELS_ON_A_CPU // size**2))
    with devices.isolate(device, threads=0 if network.tuned_stages else 1):
        pixels = torch.randint(256, (batch_size, size, size, 3), dtype=torch.uint8, device=device)
        trunk = backbones.load(network, size, False) if network.embeds else None
        trunk = devices.to_device(trunk or frozen_trunk(network, pretrained=False), device)
        model = Classifier(network, 2, pretrained=False)
        devices.to_device(model, device)
        fourier.speed_up(model, network, device)
        optimiser = torch.optim.Adam(model.parameters(), fused=True)
        cached, trunk_seconds = None, 0.0
        if network.has_frozen_trunk:
            cached = trunk(normalise(pixels, network))
            trunk_seconds = _seconds(lambda: trunk(normalise(pixels, network)), device)

        def step() -> None:
            inputs = to_inputs(pixels, network, augment) if cached is None else cached
            with devices.mixed_precision(device, network.is_fine_tuned):
                loss = model(inputs).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        step_seconds = _seconds(step, device)
    views = 1 if network.embeds else 2  # a ResNet's trunk also sees the mirror image
    return _Profile(
        step_seconds / batch_size,
        views * trunk_seconds / batch_size,
        0 if cached is None else cached[0].nbytes,
        sum(x.nbytes for x in model.state_dict().values()),
        model.head.in_features,
    )


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    """The fastest of a few calls, after one that warms up."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < _ENOUGH_SECONDS and len(times) <= _MOST_STEPS):
        started = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])
