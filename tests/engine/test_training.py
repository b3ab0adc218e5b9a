import errno
import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gmbm_utils.engine.core.settings import DataSpec, Network, Recipe
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.weights import weights_file
from gmbm_utils.engine.training import forecast, pool, runs
from gmbm_utils.engine.training.cache import find, train
from gmbm_utils.engine.training.keys import run_key
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.study import variants

# Trains a run. With a method's name as its second argument, it dies in that stage's second epoch.
SCRIPT = """
import json, os, signal, sys
from gmbm_utils.engine.core import settings
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine import datasets
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.training import loop
from gmbm_utils.engine.training.cache import train
spec, workspace = RunSpec.from_dict(json.loads(sys.argv[1])), Workspace.locate()
step = loop.Trainer.step
def deadly_step(self, index):
    if [self.spec.method] == sys.argv[2:] and self.scheduler.last_epoch == self.steps + 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, index)
loop.Trainer.step = deadly_step
with devices.torchrun_group():
    dataset = datasets.load_dataset(spec.data, workspace)
    train(spec, dataset, workspace, lambda s, e: print(s.method, e["epoch"], flush=True))
"""


@pytest.fixture
def elsewhere(workspace, tmp_path):
    return replace(workspace, store=tmp_path / "elsewhere")


def start(spec, *arguments):
    command = [sys.executable, "-c", SCRIPT, json.dumps(spec.to_dict()), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def assert_same(first, second):
    assert_close(first.weights(), second.weights(), rtol=0, atol=0)
    assert (first["logits"] == second["logits"]).all()


def changed(before, after):
    before, after = before.weights(), after.weights()
    return {name for name in after if name in before and not torch.equal(before[name], after[name])}


class Interrupted(Exception):
    pass


def interrupt(spec, epoch):
    raise Interrupted


@pytest.mark.parametrize("method", list(variants.REGISTERED))
def test_each_method_trains_on_three_attributes_and_resumes_exactly(
    method, tiny, workspace, elsewhere
):
    data = replace(tiny.base.data, name="tmp-mnist")
    spec, dataset = (
        variants.build(method, replace(tiny, base=replace(tiny.base, data=data))),
        load_dataset(data, workspace),
    )
    whole = train(spec, dataset, workspace)
    assert whole["predictions"].shape == (256,) and whole["features"].shape == (256, 128)
    if issubclass(METHODS[spec.method], Solved):
        assert_same(train(spec, dataset, elsewhere), whole)
        feed = Feed(dataset, spec.network, workspace.cache, torch.device("cpu"))
        logits = torch.cat([whole.classifier()(x) for x in feed.in_order(dataset.test)])
        assert_close(logits, torch.from_numpy(whole["logits"]), atol=1e-4, rtol=1e-4)
        assert len(set(whole["predictions"])) > 1
        return
    initial = Trainer(spec, dataset, workspace.cache, torch.device("cpu"), whole.parent)
    assert not torch.equal(initial.method.classifier.head.weight, whole.classifier().head.weight)
    for _ in range(sum(stage.recipe.epochs for stage in spec.stages())):
        with pytest.raises(Interrupted):
            train(spec, dataset, elsewhere, interrupt)
    assert_same(train(spec, dataset, elsewhere), whole)


def test_the_run_record(tiny, dataset, workspace):
    run = train(tiny.gmbm(), dataset, workspace)
    assert run.spec == tiny.gmbm() and run.schema == dataset.schema
    history = run.parent.history
    assert {"loss", "bias_loss", "norm", "norm_2", "cosine_1", "cosine_1_2", "seed"} <= set(history)
    assert (history["attention_1"] + history["attention_2"]).tolist() == pytest.approx([1, 1])
    # The saved classifier alone, from images alone, gives the saved predictions.
    feed = Feed(dataset, Network(), workspace.cache, torch.device("cpu"))
    logits = torch.cat([run.classifier()(inputs) for inputs in feed.in_order(dataset.test)])
    assert_close(logits, torch.from_numpy(run["logits"]), atol=1e-4, rtol=1e-4)


def test_the_seed_decides_and_test_labels_do_not(tiny, dataset, workspace):
    state = torch.get_rng_state()
    run = train(tiny.gmbm(), dataset, workspace)
    assert torch.equal(state, torch.get_rng_state())
    permuted = replace(
        dataset.test, labels=np.random.default_rng(0).permutation(dataset.test.labels)
    )
    again = train(tiny.gmbm(), replace(dataset, test=permuted), workspace)
    assert again.folder != run.folder
    assert_same(again, run)
    assert changed(run.parent, train(replace(tiny.abil(), seed=1), dataset, workspace))


def test_lambda_changes_the_weights_and_scope_limits_which(tiny, dataset, workspace):
    def tuned(**options):
        return train(tiny.gmbm(**options), dataset, workspace)

    parent, head = tuned().parent, {"classifier.head.weight", "classifier.head.bias"}
    assert head <= changed(tuned(weight=0.0), tuned())
    assert changed(tuned(), tuned(second_weight=1.0))
    assert changed(parent, tuned(scope="head")) == head
    assert changed(parent, tuned()) - head == {
        "classifier.backbone.16.weight",
        "classifier.backbone.16.bias",
    }
    everything = changed(parent, tuned(scope="all"))
    assert "classifier.backbone.0.weight" in everything and not any(
        "encoders" in n for n in everything
    )
    assert len(list(workspace.cache.glob("activations*.bin"))) == 1


def test_cached_activations_give_the_live_features(tiny, dataset, workspace):
    parent, spec = train(tiny.abil(), dataset, workspace), tiny.gmbm().with_recipe(augment="none")
    cached, live = (
        Trainer(spec, dataset, workspace.cache, torch.device("cpu"), parent) for _ in "12"
    )
    live.method._cut = None
    assert_close(cached.step(torch.arange(64)), live.step(torch.arange(64)), atol=1e-2, rtol=1e-2)


def test_badd_adds_the_mean_of_frozen_encoders(tiny, dataset, workspace):
    first = train(variants.build("badd", tiny), dataset, workspace).parent
    assert not any("encoders" in name for name in changed(first.parent, first))
    assert first.history["attention_1"].tolist() == [0.5, 0.5]


def test_keys_follow_the_settings_and_the_data(tiny):
    specs = [tiny.base, tiny.abil(), tiny.abil(beta=0.3), tiny.gmbm()]
    specs.append(tiny.with_recipe(sampler=False).gmbm())
    assert len({run_key(spec, data) for spec in specs for data in "ab"}) == 10
    assert run_key(tiny.gmbm(weight=1), "a") == run_key(tiny.gmbm(weight=np.float32(1)), "a")


def test_a_methods_version_is_in_its_keys_and_in_those_of_its_later_stages(tiny, monkeypatch):
    specs = {"erm": tiny.base, "abil": tiny.abil(), "gmbm": tiny.gmbm()}
    before = {name: run_key(spec, "a") for name, spec in specs.items()}
    monkeypatch.setattr(METHODS["abil"], "version", METHODS["abil"].version + 1)
    assert [x for x in specs if run_key(specs[x], "a") != before[x]] == ["abil", "gmbm"]


def test_killed_in_either_stage_a_run_resumes_to_the_same_predictions(
    tiny, dataset, workspace, elsewhere
):
    for stage, trained in (("abil", "abil 1\n"), ("gsft", "abil 2\ngsft 1\n")):
        process = start(tiny.gmbm(), stage)
        assert process.communicate()[0] == trained and process.returncode == -signal.SIGKILL
    epochs = []
    resumed = train(tiny.gmbm(), dataset, workspace, lambda _, epoch: epochs.append(epoch["epoch"]))
    assert epochs == [2]
    assert_same(resumed, train(tiny.gmbm(), dataset, elsewhere))


def test_two_processes_train_one_run_once(tiny, dataset, workspace):
    spec = tiny.with_recipe(epochs=15).base
    processes = [start(spec), start(spec)]
    assert sorted(len(process.communicate()[0].splitlines()) for process in processes) == [0, 15]
    assert [process.returncode for process in processes] == [0, 0]
    assert find(spec, dataset.fingerprint, workspace).is_finished()


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "outputs.npz"])
def test_a_damaged_run_is_rebuilt(name, tiny, dataset, workspace):
    run = train(tiny.base, dataset, workspace)
    logits, content = run["logits"], bytearray((run.folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    (run.folder / name).write_bytes(content)
    assert not run.is_finished()
    assert (train(tiny.base, dataset, workspace)["logits"] == logits).all() and run.is_finished()


def test_a_damaged_checkpoint_starts_its_run_again(tiny, dataset, workspace, elsewhere, caplog):
    with pytest.raises(Interrupted):
        train(tiny.base, dataset, workspace, interrupt)
    (checkpoint,) = workspace.runs.glob("*/checkpoint")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert pool.share_left(tiny.base, workspace) == 1
    assert_same(train(tiny.base, dataset, workspace), train(tiny.base, dataset, elsewhere))
    assert caplog.text.count("is damaged") == 1


def test_the_time_left_counts_only_the_epochs_after_a_checkpoint(
    tiny, dataset, workspace, monkeypatch
):
    spec, steps = tiny.with_recipe(epochs=3).base, []
    monkeypatch.setattr(pool.costs, "training_seconds", lambda *_: 12)
    monkeypatch.setattr(pool.Progress, "update", lambda _, seconds: steps.append(seconds))
    assert pool.missing_work([spec], workspace) == {spec: 12}
    with pytest.raises(Interrupted):
        train(spec, dataset, workspace, interrupt)
    assert pool.missing_work([spec], workspace) == {spec: pytest.approx(8)}
    assert forecast.forecast([spec], workspace).wall_seconds == pytest.approx(8)
    pool.train_all({"erm": spec}, workspace)
    assert steps == pytest.approx([4, 4])


def test_a_full_disk_and_a_wild_loss_keep_what_was_finished(tiny, dataset, workspace, monkeypatch):
    parent = train(tiny.abil(), dataset, workspace)
    with pytest.raises(TrainingError, match="not finite in epoch 1"):
        train(tiny.gmbm(weight=float("inf")), dataset, workspace)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(runs, "write_bytes", full_disk)
    with pytest.raises(TrainingError, match="No space left.*Free some space"):
        train(tiny.gmbm(), dataset, workspace)
    assert parent.is_finished()


def test_workers_give_the_same_runs_and_report_failure(
    tiny, dataset, workspace, elsewhere, monkeypatch
):
    monkeypatch.setenv("GMBM_WORKERS", "2")
    monkeypatch.setattr(pool.costs, "training_seconds", lambda *_: 100)
    specs, finished = {"erm": tiny.base, "gmbm": tiny.gmbm()}, []
    pool.train_all(specs, workspace, finished.append)
    assert set(finished) == {tiny.base, tiny.abil(), tiny.gmbm()}
    assert pool.missing_work(list(specs.values()), workspace) == {}
    assert_same(pool.locate(tiny.gmbm(), workspace), train(tiny.gmbm(), dataset, elsewhere))
    with pytest.raises(TrainingError, match="not finite"):
        pool.train_all(
            {"wild": tiny.gmbm(weight=1e300 * 1e300), "fine": tiny.gmbm(weight=0.0)}, workspace
        )


@pytest.mark.parametrize(
    ("stages", "moves"), [(0, "1.weight"), (1, "0.stage.0.conv1.weight"), (5, "0.conv1.weight")]
)
def test_tuning_none_one_or_all_of_a_resnet(
    stages, moves, tmp_path, make_celeba, resnet_weights, workspace
):
    data, network = DataSpec("celeba", size=32), Network("resnet18", resnet_weights, stages)
    dataset = load_dataset(data, replace(workspace, data=make_celeba(tmp_path / "celeba")))
    setup = Setup(RunSpec(data, "erm", network, Recipe(1, 1e-3, "constant", augment="mirror")), 1)
    run = train(setup.gmbm(), dataset, workspace)
    initial = Trainer(
        setup.abil(), dataset, workspace.cache, torch.device("cpu")
    ).method.state_dict()
    name = f"classifier.backbone.{moves}"
    assert not torch.equal(initial[name], run.weights()[name])
    assert len(changed(run.parent, run)) == 4  # the head and the last batch norm
    assert run["features"].shape[1] == (512 if stages == 5 else 128)


def test_bad_weights_never_become_random_ones(tmp_path, tiny, dataset, workspace):
    (tmp_path / "page.safetensors").write_text("<html>")
    spec = replace(tiny.base, network=Network("resnet18", str(tmp_path / "page.safetensors")))
    with pytest.raises(InputError, match="does not hold resnet18 weights"):
        train(spec, dataset, workspace)
    with pytest.raises(InputError, match="does not exist"):
        weights_file(str(tmp_path / "gone.pth"))
    with pytest.raises(InputError, match="could not be fetched"):
        weights_file("not/a/hub/name")


@pytest.mark.parametrize("options", [{"fusoin": "mean"}, {"fusion": "max"}, {"beta": "1e-3"}])
def test_mistyped_options_are_refused(tiny, options):
    with pytest.raises(InputError, match="cannot be"):
        tiny.abil(**options)
