"""The authors' released set-ups, and planning a run of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gmbm_utils import InputError, Study, losses
from gmbm_utils.cli import main
from gmbm_utils.engine.core.settings import Network
from gmbm_utils.engine.datasets import load_dataset
from gmbm_utils.engine.training import forecast, loop
from gmbm_utils.engine.training.cache import train
from gmbm_utils.study import release
from gmbm_utils.study.report import as_released
from gmbm_utils.study.results import Entry, Key, Results, merge


@pytest.fixture
def released(tiny, workspace):
    """The released recipe on our network, with four epochs of the second stage, and its data."""
    setup = replace(release.on_digits(tiny, Network()), tuning_epochs=4)
    return setup, load_dataset(setup.base.data, workspace)


def test_validation_digits_are_a_tenth_of_the_training_digits_in_other_colours(released, dataset):
    _, repainted = released
    pixels, validation = repainted.images.array, repainted.validation

    def shapes(split):
        return {(x != x[0, 0]).any(2).tobytes() for x in pixels[split.rows]}

    assert len(validation) == 25 and shapes(validation) <= shapes(repainted.train)
    assert np.mean(validation.biases == validation.labels[:, None]) < 0.2
    assert np.array_equal(pixels[:-25], dataset.images.array)


def test_the_second_stage_tunes_the_head_and_last_norm_and_moves_every_statistic(
    released, workspace
):
    setup, dataset = released
    run = train(setup.gmbm(), dataset, workspace)
    before, after = run.parent.weights(), run.weights()
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    tuned = {f"classifier.{x}.{y}" for x in ("head", "backbone.16") for y in ("weight", "bias")}
    statistics = {
        x for x in after if x.startswith("classifier") and ("running" in x or "num_" in x)
    }
    assert changed == tuned | statistics


def test_the_best_epoch_is_kept_also_by_a_run_that_was_killed_after_it(
    released, workspace, monkeypatch
):
    setup, dataset = released
    two_epochs = train(
        replace(setup, tuning_epochs=2, tuning_keep="last").gmbm(), dataset, workspace
    )
    last = train(replace(setup, tuning_keep="last").gmbm(), dataset, workspace)
    scores = iter([50.0, 70.0, 70.0, 60.0])
    monkeypatch.setattr(loop.Trainer, "_validation_accuracy", lambda *_: next(scores))

    def kill(spec, epoch):
        if epoch["epoch"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(setup.gmbm(), dataset, workspace, kill)
    best = train(setup.gmbm(), dataset, workspace)
    assert best.record["kept_epoch"] == 2 and np.array_equal(best["logits"], two_epochs["logits"])
    assert np.array_equal(best["last_epoch_predictions"], last["predictions"])


def test_the_best_epoch_cannot_be_chosen_without_validation_rows(tiny, dataset, workspace):
    with pytest.raises(InputError, match="no validation rows"):
        train(tiny.base.with_recipe(keep="best"), dataset, workspace)


@pytest.mark.parametrize("script", ["digits", "celeba", "coco"])
def test_a_released_penalty_and_its_gradients_against_autograd(script):
    torch.manual_seed(0)
    h = torch.rand(6, 5, dtype=torch.float64, requires_grad=True)
    b, head = torch.rand(6, 2, 5, dtype=torch.float64), torch.nn.Linear(5, 3).double()
    labels = torch.arange(6) % 3
    loss = F.cross_entropy(head(h), labels)
    (g,) = torch.autograd.grad(loss, h, retain_graph=True, create_graph=script == "coco")

    def along(u, v):
        return F.normalize(v) * (u * F.normalize(v)).sum(1, keepdim=True)

    expected = loss + sum(
        {
            "digits": -((g * (along(h, each) - h)).sum(1).mean() ** 2),
            "celeba": (g * (each - along(each, h))).sum(1).mean(),
            "coco": (g * (each - along(h, each))).sum() ** 2,
        }[script]
        for each in b.unbind(1)
    )
    found = losses.gsft(
        h, head, labels, b, 1.0, lambda *given: losses.penalties(f"released-{script}", *given)
    )["loss"]
    ours, theirs = ((x, *torch.autograd.grad(x, [h, head.weight])) for x in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


def test_the_paper_profiles_digits_are_the_released_runs():
    for method in ("erm", "abil", "gmbm"):
        assert Study("paper").spec(method) == Study("full").spec(f"{method}-release")


@pytest.mark.parametrize(
    ("dataset", "stages"),
    [
        ("fb-cmnist", [(80, 1e-3, "constant", "last"), (30, 1e-4, "constant", "best")]),
        ("celeba", [(20, 1e-3, "steps", "last"), (20, 1e-3, "constant", "last")]),
        ("coco", [(20, 1e-4, "quarters", "last"), (1, 1e-5, "constant", "last")]),
    ],
)
def test_the_paper_profile_has_the_releases_schedules_and_gives_erm_the_same(dataset, stages):
    _, first, second = Study("paper").spec("gmbm", dataset).stages()
    recipes = first.recipe, second.recipe
    assert [(x.epochs, x.learning_rate, x.schedule, x.keep) for x in recipes] == stages
    assert Study("paper").spec("erm", dataset) == first.using("erm")
    assert not first.recipe.weight_decay


@pytest.mark.parametrize(
    ("dataset", "tuned"), [("celeba", ("head", "backbone.3.1.")), ("coco", ("head",))]
)
def test_a_released_second_stage_on_photographs_tunes_its_own_layers(
    dataset, tuned, tiny, workspace, resnet_weights
):
    base = replace(tiny.base, network=Network("resnet18", resnet_weights, 5))
    setup = release.SETUPS[dataset](replace(tiny, base=base)).with_data(limit=4)
    setup = replace(setup.with_recipe(epochs=1), tuning_epochs=1, encoder_epochs=1)
    run = train(setup.gmbm(), load_dataset(setup.base.data, workspace), workspace)
    before, after = run.parent.classifier().state_dict(), run.classifier().named_parameters()
    changed = {name for name, value in after if not torch.equal(value, before[name])}
    assert changed == {x for x, _ in run.classifier().named_parameters() if x.startswith(tuned)}


def test_the_verdict_names_one_seed_and_goes_either_way(tmp_path):
    assert "not run" in as_released.verdict(Results(tmp_path))
    record = {"run": "a", "n_train": 100, "n_test": 10, "note": ""}
    scores = {"erm-release": 45.5, "abil-release": 68.0, "gmbm-release": 60.0}
    merge(
        tmp_path,
        [Entry(Key("fb-cmnist", 0.99, m, 0), {"unbiased": x}, record) for m, x in scores.items()],
    )
    erm, abil, gmbm = as_released.verdict(Results(tmp_path)).splitlines()
    assert "on one seed, 20.0 points above the published 25.5, which is another figure" in erm
    assert "1.5 points below the published 69.5, which luck can explain" in abil
    assert "14.6 points below the published 74.6, which is another figure" in gmbm


def test_the_table_by_seed_tells_a_failed_run_from_one_that_was_not_run(tmp_path):
    assert set(as_released.by_seed(Results(tmp_path)).frame["Seed 0"]) == {"not run"}
    record = {"run": "a", "n_train": 100, "n_test": 10, "note": ""}
    scores = {
        ("erm", 0): {"unbiased": 45.54},
        ("erm", 1): {"failed": 1},
        ("abil", 1): {"unbiased": 7},
    }
    merge(
        tmp_path,
        [
            Entry(Key("fb-cmnist", 0.99, f"{m}-release", s), x, record)
            for (m, s), x in scores.items()
        ],
    )
    rows = as_released.by_seed(Results(tmp_path)).frame.to_numpy().tolist()
    assert rows[:2] == [["ERM", "45.5", "failed"], ["First stage", "not run", "7.0"]]


def test_a_dry_run_lists_what_is_missing_and_trains_nothing(workspace, capsys):
    Study("tiny").run("erm")
    before = set(workspace.runs.iterdir())
    capsys.readouterr()
    assert main("reproduce --profile tiny --only abil gsft celeba --dry-run".split()) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "has 2 runs to train" in said and "gmbm seed 0" in said and "erm seed 0" not in said
    assert "on the CPU" in said and "Not run: CelebA" in said
    assert set(workspace.runs.iterdir()) == before


def test_a_forecasts_time_follows_the_timed_step(tiny, workspace, monkeypatch):
    monkeypatch.setattr(forecast, "_profile", forecast._profile.__wrapped__)
    monkeypatch.setattr(forecast, "_seconds", lambda *_: 10.0)
    found = forecast.forecast([tiny.base], workspace)  # two epochs of four steps
    assert found.wall_seconds == pytest.approx(8 * 10, rel=0.35)


def test_a_forecasts_disk_is_about_what_the_runs_take(tiny, dataset, workspace):
    stages = tiny.gmbm().stages()
    found = forecast.forecast(stages, workspace)
    train(stages[-1], dataset, workspace)
    used = sum(path.stat().st_size for path in workspace.store.rglob("*") if path.is_file())
    assert used <= found.cache_bytes + found.run_bytes < 2 * used
