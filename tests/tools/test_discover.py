"""The candidates of `discover`, and its page."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from gmbm_utils import discover, predict
from gmbm_utils.tools.discover import candidates

pytestmark = pytest.mark.usefixtures("dinov2")


def saved(images, tmp_path, **columns):
    for i, pixels in enumerate(images):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{i}.png")
    pd.DataFrame({"image": [f"{i}.png" for i in range(len(images))], **columns}).to_csv(
        tmp_path / "t.csv", index=False
    )
    return tmp_path / "t.csv"


def agreement(sides, truth):
    return max(np.mean((sides == "B") == truth), np.mean((sides == "A") == truth))


def test_a_kind_of_patch_is_a_candidate_with_a_map_and_a_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "_splits", lambda *_: [])  # on so plain a task, they would win
    monkeypatch.setattr(candidates, "along", lambda *_: [])
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    has_it = (rng.random(300) < 0.85) == y
    images = np.kron(rng.uniform(0, 130, (300, 4, 4, 3)), np.ones((1, 14, 14, 1)))
    for i in np.flatnonzero(has_it):
        top, left = 14 * rng.integers(3, size=2)
        images[i, top : top + 28, left : left + 28] = (255, 255, 0)
    found = discover(saved(images, tmp_path, label=y), out=tmp_path / "found", size=56)
    first = found.shortcuts[0]
    assert first.candidate.kind is not None and len(found.maps[first.name]) == 8
    assert agreement(found.attributes[first.name], has_it) > 0.97
    sides = predict(tmp_path / "found", [tmp_path / f"{i}.png" for i in range(300)])
    assert list(sides[first.name]) == list(found.attributes[first.name])


def test_a_mark_and_a_blur_on_one_class_are_both_found(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    mark, blur = (rng.random((2, 300)) < 0.9) == y
    images = rng.integers(40, 200, (300, 32, 32, 3), np.uint8)
    images[blur] = [Image.fromarray(x).filter(ImageFilter.GaussianBlur(1)) for x in images[blur]]
    images[mark, :8, :8] = (255, 0, 0)
    found = discover(saved(images, tmp_path, label=y), backbone="small").attributes
    for truth in (mark, blur):
        assert max(agreement(found[f"shortcut_{i}"], truth) for i in (1, 2)) > 0.97


def test_the_class_itself_and_a_handful_do_not_come_first():
    rng, y = np.random.default_rng(0), np.arange(800) % 2
    colour = (rng.random(800) < 0.7) == y
    vectors = rng.normal(size=(800, 12))
    vectors[:, :2] += np.column_stack([12 * y, 6 * colour])
    for wrong in (40, 7):
        rows = pd.DataFrame({"image": "absent", "label": y ^ (np.arange(800) < wrong)})
        found = discover(rows, embeddings=vectors)
        assert agreement(found.attributes["shortcut_1"], colour) > 0.99
        assert agreement(found.attributes["shortcut_2"], y) == 1 and any(found.shortcuts[1].doubts)
