"""The field's benchmarks, JTT and online gating."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pytest import approx

from gmbm_utils import InputError, Results, Study, compare, fit
from gmbm_utils.cli import main
from gmbm_utils.digits import BACKGROUNDS
from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.settings import DataSpec, Network
from gmbm_utils.engine.datasets import (
    BENCHMARKS,
    load_dataset,
    multi_color_mnist,
    urbancars,
    waterbirds,
)
from gmbm_utils.engine.methods.gating import alignment
from gmbm_utils.engine.methods.plus import colour_regions
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.loop import Trainer
from gmbm_utils.losses import swap_statistics
from gmbm_utils.study.report.tables import table

FULL = Path(__file__).parents[2] / "figures/full"
CPU = torch.device("cpu")


def split_of(rows):
    codes = np.array(rows)
    return Split(np.arange(len(codes)), codes[:, 0], codes[:, 1:])


def agreement(split):
    return (split.biases == split.labels[:, None]).mean(0)


def test_biased_mnist_is_a_white_digit_on_its_colour(workspace):
    data = load_dataset(DataSpec("biased-mnist", 0.9, stand_in=True), workspace)
    assert agreement(data.train) == approx([0.9], abs=0.01)
    assert agreement(data.test) == approx([0.1], abs=0.02)
    for image, (colour,) in zip(data.images.array[:50], data.train.biases, strict=False):
        assert set(map(tuple, image.reshape(-1, 3))) == {(255,) * 3, tuple(BACKGROUNDS[colour])}


def test_multi_color_mnist_follows_its_recipe(workspace):
    data = load_dataset(DataSpec("multi-color-mnist", stand_in=True), workspace)
    assert agreement(data.train) == approx([0.99, 0.95], abs=0.01)
    assert agreement(data.test) == approx([0.1, 0.1], abs=0.02)
    grey = np.full((4000, 28, 28), 90, np.uint8)
    images = multi_color_mnist.paint(grey, np.tile([2, 8], (4000, 1))).astype(float)
    # The left is 172, 118, 148 and the right 255 less 53, 100, 5; each plus 90, and clipped.
    assert images[:, :, :14].mean((0, 1, 2)) == approx([255, 208, 238], abs=0.1)
    assert images[:, :, 14:].mean((0, 1, 2)) == approx([255, 245, 255], abs=0.1)
    assert images[:, 0, 0, 1].std() == approx(255 * 0.005, rel=0.06)
    assert np.ptp(images[0, :, :14, 1]) == 0


def test_multi_color_mnist_has_its_authors_network_and_in_paper_their_recipe():
    base = Study("paper").setup("multi-color-mnist").base
    weights = [p.shape for p in Classifier(base.network, 10).parameters() if p.ndim == 2]
    assert weights == [(100, 2352), (100, 100), (100, 100), (10, 100)]
    recipe = base.recipe
    assert (recipe.epochs, recipe.learning_rate, recipe.batch_size) == (100, 1e-3, 256)
    assert not recipe.sampler and recipe.augment == "none"
    assert Classifier(Network("mlp"), 3)(torch.zeros(2, 3, 40, 40)).shape == (2, 3)


def test_blocks_count_equally_whatever_their_size():
    rows = [(0, 0, 0)] * 2 + [(0, 0, 1)] * 4 + [(0, 1, 0)] * 2 + [(0, 1, 1)] * 10 + [(1, 0, 0)]
    correct = np.array([1, 1] + [1, 1, 1, 0] + [1, 0] + [1] * 2 + [0] * 8 + [0], bool)
    scores = multi_color_mnist.scores(None, split_of(rows), correct)
    # Where both conflict, one group has 20% and the other none.
    blocks = {"block:none": 100, "block:right": 75, "block:left": 50, "block:left+right": 10}
    assert scores == approx(blocks | {"blocks": 58.75})


def test_waterbirds_average_weights_the_groups_by_their_training_sizes():
    groups = [(0, 0), (0, 1), (1, 0), (1, 1)]
    trained = split_of(np.repeat(groups, [3498, 184, 56, 1057], axis=0))
    correct = np.array([1, 1, 1, 0, 0, 0, 1, 1], bool)
    score = waterbirds.scores(trained, split_of(np.repeat(groups, 2, axis=0)), correct)
    assert score["train_weighted"] == approx(100 * (3498 + 92 + 1057) / 4795)


def test_urbancars_gaps_of_a_model_that_follows_the_background():
    test = split_of(list(itertools.product([0, 1], repeat=3)))
    scores = urbancars.scores(None, test, test.biases[:, 0] == test.labels)
    gaps = {"gap:background": -95, "gap:object": 5, "gap:background+object": -95}
    assert scores == approx({"train_weighted": 95} | gaps)


def picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def make_waterbirds(root):
    rows = pd.DataFrame(
        list(itertools.product([0, 0, 0, 1, 2, 2], [0, 1], [0, 1])), columns=["split", "y", "place"]
    )
    rows["img_filename"] = [f"001.Albatross/{i}.jpg" for i in rows.index]
    for i, name in enumerate(rows["img_filename"]):
        picture(root / name, i)
    rows.assign(img_id=rows.index, place_filename="x").to_csv(root / "metadata.csv", index=False)
    return rows


def make_urbancars(root):
    parts = {"bg-0.95_co_occur_obj-0.95/train": 3}
    parts |= {"bg-0.5_co_occur_obj-0.5/val": 1, "bg-0.5_co_occur_obj-0.5/test": 2}
    for number, (part, *kinds) in enumerate(itertools.product(parts, *[["urban", "country"]] * 3)):
        for i in range(parts[part]):
            group = "obj-{}_bg-{}_co_occur_obj-{}".format(*kinds)
            picture(root / part / group / f"{i}.jpg", 10 * number + i)
            picture(root / part / group / f"{i}_mask.png", 0)


@pytest.mark.parametrize(
    "below", ["waterbirds/" + waterbirds.FOLDER, waterbirds.FOLDER, "Waterbirds"]
)
def test_waterbirds_keeps_its_official_split(below, workspace):
    rows = make_waterbirds(workspace.data / below)
    data = load_dataset(DataSpec("waterbirds"), workspace)
    for part, split in enumerate((data.train, data.validation, data.test)):
        mine = rows[rows["split"] == part]
        assert split.labels.tolist() == mine["y"].tolist()
        assert split.biases.tolist() == mine[["place"]].to_numpy().tolist()
        names = [data.images.files.paths[row].name for row in split.rows]
        assert names == [f"{i}.jpg" for i in mine.index]
    development = load_dataset(DataSpec("waterbirds", development=True), workspace)
    assert (len(development.images.files.paths), len(development.test)) == (16, 4)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_waterbirds_saved_again_by_a_spreadsheet_reads_the_same(separator, workspace):
    rows = make_waterbirds(workspace.data / "waterbirds")
    path = workspace.data / "waterbirds/metadata.csv"
    saved = rows.reindex(range(len(rows) + 2)).rename(columns=lambda name: f"{name.title()} ")
    saved.to_csv(path, index=False, sep=separator, encoding="utf-8-sig", lineterminator="\r\n")
    test = load_dataset(DataSpec("waterbirds"), workspace).test
    expected = rows.loc[rows["split"] == 2, ["y", "place"]]
    assert np.column_stack([test.labels, test.biases]).tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "metadata.csv").write_text(""), "cannot be read"),
        (lambda root: (root / "001.Albatross/3.jpg").unlink(), "1 of the images.*3.jpg"),
        (lambda root: (root / "metadata.csv").write_text("<html>"), "web page"),
        (lambda root: (root / "metadata.csv").write_text("y,split\n1,0"), "img_filename"),
        (
            lambda root: (root / "metadata.csv").write_text("img_filename,y,split,place\na,1,7,0"),
            "column split",
        ),
    ],
)
def test_a_damaged_waterbirds_is_named(spoil, message, workspace):
    make_waterbirds(workspace.data / "waterbirds")
    spoil(workspace.data / "waterbirds")
    with pytest.raises(InputError, match=message):
        load_dataset(DataSpec("waterbirds"), workspace)


def test_urbancars_reads_its_groups_from_its_folders(workspace):
    make_urbancars(workspace.data / "urbancars")
    data = load_dataset(DataSpec("urbancars"), workspace)
    assert [len(split) for split in (data.train, data.validation, data.test)] == [24, 8, 16]
    for row, label, biases in zip(*data.test.columns(), strict=True):
        kinds = [data.schema.classes[code] for code in (label, *biases)]
        folder = data.images.files.paths[row].parent
        assert folder.match("test/obj-{}_bg-{}_co_occur_obj-{}".format(*kinds))


def test_biased_utkface_follows_the_published_recipe(workspace):
    (folder := workspace.data / "utkface/UTKFace").mkdir(parents=True)
    for i in range(400):
        Image.new("RGB", (8, 8), i).save(folder / f"{i % 90}_{i % 2}_{i // 2 % 2 * 3}_{i}.jpg")
    Image.new("RGB", (8, 8)).save(folder / "39_1_2017.jpg")  # it lacks its race
    data = Study("full").dataset("utkface-race")
    female, male = pd.crosstab(data.train.labels, data.train.biases[:, 0]).to_numpy()
    assert (male[0], female[1]) == (female[0] // 10, male[1] // 10) and male[1] > 70
    assert (len(data.validation), len(data.test)) == (40, 40)
    for row, label, (white,) in zip(*data.test.columns(), strict=True):
        assert data.images.files.paths[row].name.split("_")[1:3] == [str(1 - label), "30"[white]]


def test_the_trap_sets_use_the_images_on_disk_and_a_split_for_each_seed(workspace, resnet_weights):
    root, rng = workspace.data / "isic", np.random.default_rng(0)
    (root / "images").mkdir(parents=True), (root / "trap_sets").mkdir()
    rows = pd.DataFrame(rng.random((60, 4)), columns=["hair", "ruler", "gel_bubble", "dark_corner"])
    rows = rows.assign(image=[f"ISIC_{i}" for i in range(60)], label=np.arange(60) % 2)
    for name in rows["image"][10:]:
        Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(root / f"images/{name}.jpg")
    for part, some in {"train": rows[:30], "val": rows[30:40], "test": rows[40:]}.items():
        some.to_csv(root / f"trap_sets/{part}_bias_1_1.csv")
    study = Study("tiny", weights=resnet_weights)
    data = study.dataset("isic-trap")
    assert (len(data.train), len(data.test), data.note) == (20, 20, "a sample: 50 of 60 images")
    assert list(data.test.biases[:, data.schema.attributes.index("hair")]) == list(
        rows["hair"][40:] > 0.6
    )
    run = study.run("erm", "isic-trap")
    odds, is_sick = run["logits"] @ [-1, 1], run["labels"] == 1
    in_order = 100 * (odds[is_sick, None] > odds[~is_sick]).mean()
    assert study.results.values("isic-trap", None, "erm", "auroc").item() == approx(in_order)
    with pytest.raises(InputError, match="train_bias_1_2.csv is missing"):
        study.dataset("isic-trap", seed=1)


def test_the_photographs_are_not_run_until_they_are_there(workspace, resnet_weights):
    study = Study("tiny", seeds=1, weights=resnet_weights)
    make_urbancars(workspace.data / "urbancars")
    shown = compare(study, ["erm", "dfr"], ["waterbirds", "urbancars"], trials=0)
    cells = shown.frame.set_index("Method")
    assert cells.loc[["ERM", "Published: ERM"], "Waterbirds: worst group"].tolist() == [
        "not run",
        "72.6",
    ]
    run = study.run("dfr", "urbancars")
    right = pd.Series(100.0 * (run["predictions"] == run["labels"]))
    groups = right.groupby([run["labels"], *run["biases"].T]).mean()
    assert len(groups) == 8 and cells.loc["DFR", "UrbanCars: worst group"] == f"{groups.min():.1f}"
    assert study.results.values("urbancars", None, "dfr", "group_mean").item() == approx(
        groups.mean()
    )
    assert "DFR also read the validation rows" in str(shown)
    assert len(study.results.values("urbancars", None, "erm", "gap:background")) == 1


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(0, 99))
def test_regions_are_found_wherever_they_lie(count, seed):
    rng = np.random.default_rng(seed)
    layout = rng.permutation(np.arange(64) % count)
    images = rng.normal(size=(200, 3, count))[..., layout] + rng.normal(0, 0.2, (200, 3, 64))
    found = colour_regions(torch.tensor(images).float().view(200, 3, 8, 8))
    assert {tuple(mask) for mask in found.bool().tolist()} == {
        tuple(layout == each) for each in range(count)
    }


@pytest.mark.parametrize("make", [torch.zeros, torch.randn])
def test_blank_images_and_noise_are_one_region(make):
    assert len(colour_regions(make(300, 3, 8, 8))) == 1


def test_a_swap_by_regions_is_a_swap_of_each_region_alone():
    maps = torch.rand(5, 3, 4, 6, generator=torch.Generator().manual_seed(0)) ** 2
    donors, left = torch.tensor([1, 2, 0, 4, 4]), (torch.arange(24) % 6 < 2).float()
    apart = [swap_statistics(part, donors) for part in (maps[..., :2], maps[..., 2:])]
    together = swap_statistics(maps, donors, regions=torch.stack([left, 1 - left]))
    assert together.numpy() == approx(torch.cat(apart, 3).numpy(), abs=1e-5)


def test_jtt_draws_four_errors_of_a_hundred_as_if_there_were_296_rows(tiny, dataset, workspace):
    data = replace(dataset, train=dataset.train.take(np.arange(100)))
    spec = tiny.build("jtt")
    first = train(spec.parent, replace(data, test=data.train), workspace)
    labels = first["predictions"].copy()
    labels[[3, 14, 15, 92]] = (labels[[3, 14, 15, 92]] + 1) % 10
    data = replace(data, train=replace(data.train, labels=labels))
    method = Trainer(spec, data, workspace.cache, CPU, first).method
    weights = method.sampling_weights()
    assert weights.sum() == 296 and np.flatnonzero(weights == 50).tolist() == [3, 14, 15, 92]
    assert not spec.parent.recipe.sampler and spec.parent.recipe.epochs == 1
    assert not torch.equal(method.classifier.head.weight, first.classifier().head.weight)


def test_only_a_cluster_of_some_classes_closes_a_gate():
    counts = torch.full((2, 1), 100.0)
    # By feature: a shift in each class's own way, one that they share, and one within chance.
    offsets = torch.tensor([[300.0, 300, 20], [-300, 300, -20]])
    gradients = torch.tensor([[3.0, 1, 1], [-4, 1, -1]])
    assert alignment(offsets, gradients, counts).tolist() == approx([7 / 5 / 2**0.5, 0, 0])


def test_the_stream_arrives_once_in_order_and_the_gates_go_into_the_head(tiny, workspace):
    setup = tiny.with_data(name="changing-stream", limit=640)
    spec, data = setup.build("gating", strength=1.0), load_dataset(setup.base.data, workspace)
    assert (data.images.array[:384, 0, 0] == 0).all() and data.images.array[384:, 0, 0].any(1).all()
    trainer = Trainer(spec, data, workspace.cache, CPU, train(spec.parent, data, workspace))
    method, seen = trainer.method, []
    for index in trainer.order(0):
        batch = method.draw(trainer.feed, index)
        seen += batch.index.tolist()
        trainer.step(index)
    assert seen == list(range(128, 638)) and method.gates.min() < 1
    method.classifier.eval()
    gated = method.logits(method.classifier.backbone(batch.inputs) * method.gates).detach()
    assert method.eval().classifier(batch.inputs).detach() == approx(gated, abs=1e-5)


def test_gating_refuses_rows_sorted_by_class(tiny, dataset, workspace):
    data = replace(dataset, train=dataset.train.take(dataset.train.labels.argsort()))
    with pytest.raises(InputError, match="order of time"):
        train(tiny.build("gating"), data, workspace)


def test_fit_refuses_gating_since_it_reorders_the_rows(pictures, tmp_path):
    with pytest.raises(InputError, match="order of time.*register_dataset"):
        fit(pictures(), "file", "y", "mark", tmp_path / "m", method="gating", backbone="small")


def test_fit_lists_only_the_methods_that_it_takes(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--list-methods"])
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert "jtt" in listed and "gating" not in listed


@pytest.mark.parametrize("name", ["plus-short-unsigned", "plus-short-no-prior"])
def test_an_ablation_of_gmbm_plus_keeps_its_recipe_on_any_dataset(name):
    study = Study("tiny")
    whole, ablated = (study.spec(method, "biased-mnist") for method in ("plus-short", name))
    assert ablated.recipe == whole.recipe and ablated.options != whole.options


def test_no_method_names_a_dataset():
    package = Path(waterbirds.__file__).parents[1]
    for path in [*package.glob("methods/*.py"), *package.glob("framework/*.py")]:
        assert not [name for name in BENCHMARKS if f'"{name}"' in path.read_text("utf-8")], path


def test_the_committed_tables_keep_published_figures_apart():
    shown = table("field_digits", Results(FULL))
    measured, published = shown.frame[: shown.rule_before], shown.frame[shown.rule_before :]
    assert measured.iloc[:, 2:].stack().str.contains(r"±|\[").all()
    assert published["Method"].str.startswith("Published: ").all()
    assert published.iloc[0, 2:].tolist() == ["57.4", "72.4", "11.2"]
    photos = table("published_photos", Results(FULL))
    assert photos.notes[0].startswith("Biased UTKFace: facebook/dinov2-small was frozen.")
    assert "every layer of a ResNet-18" in table("fair_trial", Results(FULL)).caption


def test_erm_is_named_with_the_sampler_wherever_it_has_one():
    results = Results(FULL)
    for name, title in (("3", "ERM with the sampler"), ("utkface", "ERM"), ("field_digits", "ERM")):
        assert title in list(table(name, results).frame["Method"])
    assert "ERM" not in list(table("3", results).frame["Method"])
