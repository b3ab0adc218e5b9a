"""Groups, splits and copies are found by their structure, and the gate accounts for every row."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.model_selection import StratifiedGroupKFold

from gmbm_utils import InputError, audit, fit
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.request import Reading, Roles
from gmbm_utils.tools.data.splitting import TEST

SEEDS = st.integers(0, 2**32 - 1)
TITLES = st.text("abcdefghijklmnopqrstuvwxyz_", min_size=2, max_size=12).filter(
    lambda title: title.strip("_") == title and title not in ("image", "label", "split")
)


def split(table, vectors=None, **reading):
    """Each row's part, in the table's order, and the rows."""
    roles = Roles.of(table, "image", "label", None, None, None)
    rows = training_rows.usable_rows(table, roles, Reading(**reading), None, vectors)
    rows = training_rows.split_up(rows, 0, is_blind=True)
    return pd.Series(rows.parts, rows.places).sort_index(), rows


def parted(groups, parts):
    return (parts.groupby(np.asarray(groups)[parts.index]).nunique() > 1).sum()


def hidden_groups(rng, most):
    """Each group's label is drawn at random, so only knowing the group can tell it."""
    classes = rng.integers(2, 5)
    count = rng.integers(3 * classes, most)
    groups = np.arange(count).repeat(rng.integers(3, rng.integers(5, 12), count))
    return groups, rng.permutation(np.arange(count) % classes)[groups]


def noise(rng, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)


@settings(max_examples=60)
@given(SEEDS, TITLES, st.sampled_from(["{}", "P-{:03}", "{}.5", "x{:x}"]))
def test_a_hidden_group_in_a_table_is_never_parted_without_a_refusal(seed, title, style):
    rng = np.random.default_rng(seed)
    groups, labels = hidden_groups(rng, 80)
    names = [style.format(x) for x in rng.permutation(1000)[groups]]
    table = pd.DataFrame({"image": range(len(groups)), title: names, "label": labels})
    with suppress(InputError):
        parts, _ = split(table, rng.normal(size=(len(table), 4)))
        assert not parted(groups, parts)


@settings(max_examples=12)
@given(SEEDS, TITLES, st.booleans())
def test_a_hidden_group_in_folders_is_never_parted_without_a_refusal(
    tmp_path_factory, seed, name, is_above
):
    rng, root = np.random.default_rng(seed), tmp_path_factory.mktemp("tree")
    groups, labels = hidden_groups(rng, 20)
    for i, (group, label) in enumerate(zip(groups, labels, strict=True)):
        levels = [f"class {label}", f"{name}{group}"][:: -1 if is_above else 1]
        noise(rng, root.joinpath(*levels, f"{group}-{i}.png"))
    with suppress(InputError):
        _, rows = split(root)
        owners = [path.name.split("-")[0] for path in rows.paths]
        assert not parted(owners, pd.Series(rows.parts))


@settings(max_examples=60)
@given(SEEDS, st.lists(TITLES, min_size=6, max_size=6, unique=True))
def test_harmless_spare_columns_are_never_refused(seed, titles):
    rng = np.random.default_rng(seed)
    n, classes = rng.integers(60, 900), rng.integers(2, 6)
    labels = rng.integers(classes, size=n)
    columns = [
        rng.normal(size=n).round(1),
        rng.integers(18, 90, n) + 5 * labels,
        np.where(rng.random(n) < 0.9, labels % 2, 1 - labels % 2),
        rng.choice(list("abcdefgh"), n),
        [f"kind {x}" for x in labels],
        rng.permutation(n),
    ]
    table = pd.DataFrame(
        {"image": range(n), "label": labels, **dict(zip(titles, columns, strict=True))}
    )
    parts, _ = split(table, rng.normal(size=(n, 4)))
    assert 0.2 < (parts == TEST).mean() < 0.3


def test_a_finer_label_is_asked_about_and_either_answer_is_taken(tmp_path):
    breed = np.arange(600) % 6
    table = pd.DataFrame({"image": range(600), "label": breed % 2, "breed": breed})
    options = {"embeddings": np.random.default_rng(0).normal(size=(600, 4)), "check_only": True}
    with pytest.raises(InputError, match="subject='breed'.*subject='none'"):
        fit(table, **options)
    assert not any("breed" in x for x in fit(table, subject="none", **options).checks)


@pytest.mark.parametrize("word", ["NA", "unknown", "-1"])
def test_a_placeholder_is_not_one_giant_subject(word):
    rows = np.arange(800)
    who = np.where(rows < 500, word, (rows // 3).astype(str))
    table = pd.DataFrame({"image": rows, "label": rows // 3 % 2, "patient_id": who})
    with suppress(InputError):
        parts, _ = split(table, np.random.default_rng(0).normal(size=(800, 4)))
        assert 0.2 < (parts == TEST).mean() < 0.3 and len(parts) == 800


@given(SEEDS)
def test_folds_are_about_as_even_as_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    units = np.arange(60).repeat(np.ceil(rng.lognormal(1, 1.2, 60)).astype(int))
    labels = 1 * (rng.permutation(60) < 9)[units]
    theirs = np.empty(len(units), int)
    for fold, (_, rows) in enumerate(StratifiedGroupKFold(4).split(units, labels, units)):
        theirs[rows] = fold
    ours = stratified_folds(labels, 4, seed, units)

    def unevenness(folds):
        return (pd.crosstab(folds, labels, normalize="columns") - 0.25).abs().max().max()

    assert not parted(units, pd.Series(ours)) and len(set(ours[labels == 1])) == 4
    assert unevenness(ours) <= unevenness(theirs) + 0.1


def test_mirrored_and_turned_copies_stay_together(tmp_path):
    rng, turns = np.random.default_rng(0), [None, *Image.Transpose][:5]
    for i in range(24):
        small = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        picture = small.resize((64, 64), Image.Resampling.BICUBIC)
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        for j, turn in enumerate(turns):
            copy = picture if turn is None else picture.transpose(turn)
            copy.save(tmp_path / "ab"[i % 2] / f"{i}-{j}.jpg", quality=95 - 5 * j)
    _, rows = split(tmp_path)
    assert not parted([path.name.split("-")[0] for path in rows.paths], pd.Series(rows.parts))


def answers(n=1200):
    rows = np.arange(n)
    return pd.DataFrame({"y": rows % 2, "site": rows // 2 % 2, "p": rows % 2})


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [("split", "trainval", "test"), ("split", "train", "held-out"), ("split", "1", "3"),
     ("split", "", "test"), ("is_valid", "False", "True")],
)  # fmt: skip
def test_a_split_is_read_or_asked_about_and_never_passed_over(title, train, test):
    table = answers().assign(**{title: [train] * 900 + [test] * 300})
    try:
        result = audit(table, "y", "p", "site")
    except InputError as error:
        assert ("test=" if train else "fill=") in str(error)
        advised = {"test": test} if train else {"fill": {title: "train"}}
        result = audit(table, "y", "p", "site", **advised)
    assert result.to_dict()["n"] == 300


@settings(max_examples=40)
@given(SEEDS, st.sampled_from(["", "-1", "n/a"]), st.sampled_from(["p", "site"]), st.booleans())
def test_blanking_a_models_answers_never_turns_a_fail_into_a_pass(seed, blank, column, drops):
    rng, table = np.random.default_rng(seed), answers()
    is_wrong = (rng.random(1200) < 0.5) & (table["site"] == 1)
    table["p"] ^= is_wrong
    assert audit(table, "y", "p", "site", floor=0.8).gate["verdict"] == "fail"
    # Mostly its errors, which is how blanks would help it.
    is_lost = rng.random(1200) < np.where(is_wrong, rng.uniform(0.8, 1.2), rng.uniform(0, 0.2))
    table[column] = table[column].astype(str).mask(is_lost, blank)
    with suppress(InputError):
        reading = {"drop_blank": drops, "missing": [blank] if blank else None}
        assert audit(table, "y", "p", "site", floor=0.8, **reading).gate["verdict"] != "pass"


def test_a_group_that_only_training_rows_show_stops_a_pass():
    table = answers()
    assert audit(table, "y", "p", "site", floor=0.8).gate["verdict"] == "pass"
    train = pd.concat([table, table[:40].assign(site=2)])
    gate = audit(table, "y", "p", "site", floor=0.8, train=train).gate
    assert (gate["verdict"], gate["group"]["values"]) == ("undecided", {"site": "2"})


def test_the_gate_judges_the_model_that_was_named_last():
    table = answers().assign(good=lambda t: 0.1 + 0.8 * t["y"], p=lambda t: 1 - t["y"])
    options = {"bias": "site", "floor": 0.8}
    assert audit(table, "y", score="good", prediction="p", **options).gate["verdict"] == "fail"
    assert audit(table, "y", prediction="p", score="good", **options).gate["verdict"] == "pass"


def test_a_full_stop_does_not_make_a_class():
    table = answers().assign(p=lambda t: t["y"].map({0: "<=50K", 1: ">50K"}))
    table["y"] = table["p"] + np.where(table.index < 600, ".", "")
    assert audit(table, "y", "p", "site").to_dict()["accuracy"] == 100


def test_grades_with_fractions_are_told_to_round_and_weights_are_mentioned():
    table = answers().assign(y=np.arange(1200) % 5, p=np.random.default_rng(0).uniform(0, 4, 1200))
    with pytest.raises(InputError, match="[Rr]ound"):
        audit(table.round(1), "y", "p", "site")
    notes = audit(answers().assign(sample_weight=np.arange(1200)), "y", "p", "site").notes()
    assert any("sample_weight" in note and "equally" in note for note in notes)
