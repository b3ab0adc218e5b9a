"""Several processes, bfloat16, and GPUs. Tests marked `cuda` skip where there is none."""

import gc
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gmbm_utils import Study, fit, predict
from gmbm_utils.cli import main
from gmbm_utils.engine.core import files
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.framework import registry
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.training import pool
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.study.entries import time_used
from gmbm_utils.study.report.style import Plot
from gmbm_utils.study.results import Results

ROOT = Path(__file__).parents[2]
STEPWISE = [name for name in registry.offered() if not issubclass(METHODS[name], Solved)]
CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# Writes one step's gradients for each method. Batch norm uses its running statistics, since each
# process would otherwise have its own.
GRADIENTS = """
import sys, torch
from gmbm_utils import Study
from gmbm_utils.cli import main
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.loop import Trainer

def gradients(names):
    study, found = Study("tiny"), {}
    for name in names:
        spec = study.setup(q=0.5).with_recipe(augment="none").build(name)
        dataset = study.dataset(q=0.5)
        parent = spec.parent and train(spec.parent, dataset, study.workspace)
        trainer = Trainer(spec, dataset, study.workspace.cache, torch.device("cpu"), parent)
        for part in trainer.method.modules():
            part.training = type(part).__name__ == "GroupDROLoss"
        trainer.step(trainer.order(0)[0])
        found[name] = [p.grad for p in trainer.method.parameters() if p.grad is not None]
        found[name] += [b for n, b in trainer.method.named_buffers() if n.endswith("weights")]
    return found

if __name__ == "__main__":
    from gmbm_utils.study.report.style import Plot

    Plot.save = lambda *_: None  # other tests draw
    with devices.torchrun_group():
        torch.save(gradients(sys.argv[1:]), f"rank{devices.rank()}.pt")
        assert main(["reproduce", "--profile", "tiny", "--only", "abil", "gsft"]) == 0
        # Every image of an epoch has a running loss, whichever process saw it.
        study = Study("tiny")
        spec = study.setup().with_recipe(batch_size=100).build("lff")
        assert (train(spec, study.dataset(), study.workspace).weights()["running"] >= 0).all()
"""


def trainer_of(spec, dataset, workspace, device=CPU):
    parent = spec.parent and train(spec.parent, dataset, workspace)
    return Trainer(spec, dataset, workspace.cache, device, parent)


def test_two_processes_update_as_one_and_a_plain_process_finds_their_runs(
    tmp_path, workspace, monkeypatch
):
    monkeypatch.setattr(Plot, "save", lambda _, stem: stem.with_suffix(".png").touch())
    names = [name for name in STEPWISE if METHODS[name].splits_over_processes]
    (tmp_path / "script.py").write_text(GRADIENTS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "script.py", *names], cwd=tmp_path, check=True, timeout=400
    )
    exec(GRADIENTS, scope := {"__name__": "alone"})
    alone = scope["gradients"](names)
    assert {"erm", "gmbm", "group-dro"} <= set(alone)
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"rank{rank}.pt"), alone, atol=1e-5, rtol=1e-3)

    for figure in (workspace.figures / "tiny").glob("*.png"):
        figure.unlink()
    stamps = {path: path.stat().st_mtime_ns for path in workspace.runs.glob("*/*")}
    assert main(["reproduce", "--profile", "tiny", "--only", "abil", "gsft"]) == 0
    assert stamps == {path: path.stat().st_mtime_ns for path in workspace.runs.glob("*/*")}
    drawn = {path.stem for path in (workspace.figures / "tiny").glob("*.png")}
    assert {
        "figure_s1",
        "figure_s1a",
        "tmp_mnist_samples",
        "accuracy_by_cell",
        "embedding",
    } <= drawn
    assert Study("tiny").cached_run("gmbm").record["processes"] == 2


def test_the_docs_say_which_methods_split_over_processes():
    page = (ROOT / "docs/clusters.md").read_text(encoding="utf-8")
    same, other = (
        next(x for x in page.splitlines() if x.startswith(s)) for s in ("| The same", "| Not")
    )
    for name in STEPWISE:
        assert f"`{name}`" in (same if METHODS[name].splits_over_processes else other)


@pytest.mark.parametrize("method", STEPWISE)
def test_a_step_is_float32_under_bfloat16_and_never_waits_for_the_host(
    method, tiny, dataset, workspace, monkeypatch
):
    trainer = trainer_of(tiny.build(method), dataset, workspace)
    index = trainer.order(0)[0]
    trainer.method.draw(trainer.feed, index)
    calls = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            name = operation.__name__.split(".")[0]
            masks = name.startswith("index") and isinstance(arguments[1], list)
            calls.add(
                "mask"
                if masks and any(getattr(x, "dtype", 0) == torch.bool for x in arguments[1])
                else name
            )
            return operation(*arguments, **options or {})

    monkeypatch.setattr(
        devices, "mixed_precision", lambda *_: torch.autocast("cpu", torch.bfloat16)
    )
    # Only on a CPU does one_hot read its input back, to check it.
    monkeypatch.setattr("torch.nn.functional.one_hot", lambda x, n: torch.eye(n).long()[x])
    with Spy():
        record = trainer.step(index)
    assert {value.dtype for value in record.values()} == {torch.float32}
    assert not calls & {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "_unique2",
        "bincount",
        "mask",
    }


def test_losses_keep_their_precision_under_autocast():
    from gmbm_utils import losses

    generator = torch.Generator().manual_seed(0)
    h = (torch.rand(64, 128, generator=generator) + 3).bfloat16()
    b = (torch.rand(64, 2, 128, generator=generator) + 3).bfloat16()
    y, a = torch.arange(64) % 2, torch.arange(64) % 3

    def measured(h, b):
        return [
            losses.bias_contrastive(h, y, a),
            losses.fairkl(h, y, a),
            *losses.geometry(h, b).values(),
        ]

    with torch.autocast("cpu", torch.bfloat16):
        halved = measured(h, b)
    assert_close(halved, measured(h.float(), b.float()), atol=1e-6, rtol=1e-6)


def test_a_gpus_time_is_not_called_core_seconds(tiny, dataset, workspace):
    run = train(tiny.base, dataset, workspace)
    assert list(time_used(run)) == ["core_seconds"]
    run.record.update(device="cuda", processes=2)
    assert time_used(run) == {"gpu_seconds": approx(2 * run.history["seconds"].sum())}


def test_workers_are_started_for_the_gpus_that_pytorch_sees(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,7,8")
    monkeypatch.setattr(devices, "pick_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(pool, "cores", lambda: 6)
    work = {replace(tiny.base, seed=seed): 1.0 for seed in range(20)}
    ((_, workers),) = pool.queues(work)
    assert [each["LOCAL_RANK"] for each in workers] == list("010101")


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(devices, "pick_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(pool, "cores", lambda: 8)


def test_a_resnet_in_the_queue_leaves_small_runs_their_workers(tiny, one_gpu):
    work = [replace(tiny.base, seed=seed) for seed in range(9)]
    work += [replace(spec, network=Network("resnet18", tuned_stages=5)) for spec in work[:2]]
    assert [(len(specs), len(workers)) for specs, workers in pool.queues(work)] == [(9, 4), (2, 1)]


def test_gmbm_workers_limits_a_gpus_workers_too(tiny, one_gpu, monkeypatch):
    monkeypatch.setenv("GMBM_WORKERS", "1")
    assert len(pool.queues([replace(tiny.base, seed=seed) for seed in range(9)])[0][1]) == 1


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "cpu"), ((8, 9), "cuda")])
def test_a_gpu_without_kernels_in_this_build_is_passed_over(capability, expected, monkeypatch):
    facts = {
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_80", "sm_120", "compute_120"],
        "get_device_capability": capability,
    }
    for name, fact in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, fact=fact: fact)
    monkeypatch.setattr(devices, "_has_kernels", devices._has_kernels.__wrapped__)
    monkeypatch.delenv("GMBM_DEVICE")
    assert devices.pick_device().type == expected


def test_a_run_that_may_take_every_core_obeys_omp_num_threads(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 8)
    with devices.isolate(CPU, threads=0):
        assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])


def test_a_finished_trainer_is_freed_without_the_garbage_collector(tiny, dataset, workspace):
    trainer = trainer_of(tiny.gmbm(), dataset, workspace)
    trainer.epoch(1)
    gc.disable()
    try:
        method = weakref.ref(trainer.method)
        del trainer
        assert method() is None
    finally:
        gc.enable()


def test_the_first_run_of_a_process_is_freed_without_a_collection_too():
    script = (
        "import gc, torch, gmbm_utils; gc.disable(); gmbm_utils.Study('tiny').run('erm'); "
        "print(sum(type(x) is torch.nn.Parameter for x in gc.get_objects()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "0"


def test_a_gpu_that_pytorch_cannot_use_is_mentioned(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some card'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    devices._mention_unused_gpu.__wrapped__()
    assert "cannot use" in caplog.text


def test_waiting_for_a_lock_is_said(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(files, "_SILENT_WAIT", 0.01)
    caplog.set_level(logging.INFO, "gmbm_utils")
    waiter = threading.Thread(target=lambda: files.lock(tmp_path / "x").__enter__().release())
    with files.lock(tmp_path / "x"):
        waiter.start()
        waiter.join(0.5)
    waiter.join()
    assert "Waiting for another process" in caplog.text


def job_array(*options, **variables):
    """Run two shards side by side. Returns the last job, which gives what it prints."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shared = os.environ | {"PATH": path, "PROFILE": "tiny", "SLURM_ARRAY_TASK_COUNT": "2"}
    shared |= variables
    command = ["bash", ROOT / "docs/slurm.sh", *options, "--seeds", "2"]
    jobs = [subprocess.Popen(command, env=shared | {"SLURM_ARRAY_TASK_ID": i}) for i in "01"]
    assert [job.wait() for job in jobs] == [0, 0]
    return lambda: subprocess.check_output(command, env=shared, encoding="utf-8")


def test_slurm_shards_run_side_by_side_and_merge(workspace, monkeypatch):
    job_array("--only", "abil", "gsft")
    monkeypatch.setattr(Plot, "save", lambda *_: None)
    assert main("reproduce --profile tiny --no-train --only abil gsft --seeds 2".split()) == 0
    assert len(Results(workspace.figures / "tiny").records) == 6
    assert "over seeds 0, 1" in (workspace.figures / "tiny/table_3.md").read_text(encoding="utf-8")


def test_slurm_shards_a_comparison_too(workspace):
    last_job = job_array(
        *"--methods erm gmbm --datasets fb-cmnist --trials 0".split(), COMMAND="compare"
    )
    assert len(Results(workspace.figures / "tiny").records) == 4
    assert "over seeds 0, 1" in last_job()


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("method", registry.offered())
def test_each_method_trains_on_a_gpu(method, tiny, dataset, workspace, monkeypatch):
    monkeypatch.setenv("GMBM_DEVICE", "cuda")
    run = train(tiny.build(method), dataset, workspace)
    assert run.is_finished() and run.record["device"] == "cuda" and "gpu_seconds" in time_used(run)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("is_resnet", [False, True])
def test_on_a_gpu_only_a_whole_resnet_steps_in_bfloat16(
    is_resnet, tiny, dataset, workspace, resnet_weights
):
    network = Network("resnet18", resnet_weights, 5) if is_resnet else Network("release")
    gpu, seen = torch.device("cuda", 0), set()
    trainer = Trainer(replace(tiny.base, network=network), dataset, workspace.cache, gpu)
    first = next(x for x in trainer.method.modules() if isinstance(x, torch.nn.Conv2d))
    first.register_forward_hook(lambda _, __, maps: seen.add(maps.dtype))
    assert trainer.step(trainer.order(0)[0])["loss"].isfinite()
    assert seen == {torch.bfloat16 if is_resnet and devices.has_bfloat16(gpu) else torch.float32}


@pytest.mark.cuda
@needs_gpu
def test_a_run_resumes_on_a_gpu(tiny, dataset, workspace, monkeypatch):
    def interrupt(spec, epoch):
        raise KeyboardInterrupt

    monkeypatch.setenv("GMBM_DEVICE", "cuda")
    with pytest.raises(KeyboardInterrupt):
        train(tiny.abil(), dataset, workspace, interrupt)
    epochs = []
    run = train(tiny.abil(), dataset, workspace, lambda _, epoch: epochs.append(epoch["epoch"]))
    assert epochs == [2] and len(run.history) == 2


@pytest.mark.cuda
@needs_gpu
def test_a_model_fitted_on_a_gpu_predicts_on_a_cpu(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("GMBM_DEVICE", "cuda")
    fitted = fit(
        pictures(), "file", "y", "mark", tmp_path / "m", method="gmbm", backbone="small", epochs=2
    )
    on_gpu = predict(fitted.folder, fitted.held_out).iloc[:, 2:].to_numpy()
    monkeypatch.setenv("GMBM_DEVICE", "cpu")
    assert predict(fitted.folder, fitted.held_out).iloc[:, 2:].to_numpy() == approx(
        on_gpu, abs=1e-4
    )
    assert json.loads((fitted.folder / "config.json").read_text())["method"] == "gmbm"
