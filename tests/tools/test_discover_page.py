"""From a planted mark to the page, and on to `fit`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from gmbm_utils import Preprocessing, discover, fit, register_backbone
from gmbm_utils.cli import main
from gmbm_utils.tools.discover import candidates as shortcuts


def module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2)]
    layers[1].running_mean += 0.5
    return nn.Sequential(*layers, nn.Flatten()).eval()


@pytest.fixture
def backbone():
    return register_backbone(module(), Preprocessing(32))


@pytest.mark.parametrize("classes", [2, 4])
def test_discover_finds_a_planted_mark_and_fit_reads_its_table(
    classes, pictures, backbone, tmp_path
):
    table = pictures(240, agreement=0.85, classes=classes)
    found = discover(table, "file", "y", tmp_path / "found", backbone=backbone)
    written = pd.read_csv(tmp_path / "found/attributes.csv")
    assert [Path(name).name for name in written["file"]] == list(pd.read_csv(table)["file"])
    agreement = ((written["shortcut_1"] == "B") == written["mark"]).mean()
    assert max(agreement, 1 - agreement) > 0.95 and found.shortcuts[0].resembles == "mark"
    options = {"backbone": "small", "check_only": True}
    checks = fit(tmp_path / "found/attributes.csv", "file", "y", "shortcut_1", **options).checks
    assert "180 training and 60 test" in " ".join(checks)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_labels_give_no_shortcut(seed, skewed):
    table, vectors = skewed(seed=seed)
    views = [torch.from_numpy(vectors)]
    assert shortcuts.candidates(views, table["y"].to_numpy())
    assert not shortcuts.candidates(views, np.random.default_rng(seed + 9).permutation(table["y"]))


def test_the_discovery_page_works_offline_and_builds_the_command(pictures, tmp_path, browser_page):
    command = ["discover", str(pictures(300, agreement=0.8)), "--image", "file", "--label", "y"]
    assert main([*command, "--backbone", "small", "--out", str(tmp_path / "found")]) == 0
    browser_page.goto((tmp_path / "found/report.html").as_uri())
    browser_page.check("input[value=shortcut_1]")
    assert browser_page.inner_text("pre").endswith("--backbone small --bias shortcut_1")
    assert browser_page.evaluate("[...document.images].filter(x => x.naturalWidth).length") >= 20
    assert not browser_page.faults
