"""The manual's commands and links. Its Python examples run in test_extending.py."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from gmbm_utils.cli import main
from gmbm_utils.study.report.gallery import _anchor
from gmbm_utils.study.report.style import Plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    text = re.sub(r"\\\n|\n +(?=--)", " ", page.read_text("utf-8"))
    return [shlex.split(line) for line in re.findall(r"^    gmbm (.*)", text, re.M)]


def python_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.fixture
def users_files(pictures, tmp_path, monkeypatch):
    """Under the names that the manual uses."""
    rows = pd.read_csv(pictures(80, agreement=0.8))
    rows = rows.assign(species=np.where(rows["y"], "gull", "finch"), background=rows["mark"])
    rows.to_csv(tmp_path / "photos.csv", index=False)
    for file, species in zip(rows["file"], rows["species"], strict=True):
        (tmp_path / "photos" / species).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / file, tmp_path / "photos" / species)
    shutil.copytree(tmp_path / "photos/gull", tmp_path / "new_photos")
    marks = {"image": rows["file"][:4], "attribute": "scene", "value": "indoors"}
    pd.DataFrame(marks).to_csv(tmp_path / "marks.csv", index=False)
    is_sick = np.arange(1600) % 2
    truth, risk = np.where(is_sick, "sick", "well"), 0.2 + 0.6 * is_sick
    answers = dict.fromkeys(["y", "y_hat", "current", "candidate"], truth) | {
        "old": risk,
        "new": risk,
    }
    people = {"sex": list("ffmm") * 400, "site": np.repeat(["a", "b"], 800)}
    pd.DataFrame(answers | people).to_csv(tmp_path / "test.csv", index=False)
    for name, code in zip(
        ("sharp", "spectral"), python_of(ROOT / "docs/extending.md"), strict=False
    ):
        (tmp_path / f"{name}.py").write_text(code.partition("study = ")[0])
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.stem)
def test_every_command_runs(
    page, users_files, dinov2, siglip, briefly, own_registries, resnet_weights, monkeypatch
):
    monkeypatch.setenv("GMBM_TEXT_MODEL", siglip)
    monkeypatch.setenv("GMBM_WEIGHTS", resnet_weights)
    monkeypatch.setattr(Plot, "save", lambda *_: None)
    if page.stem == "own-model":
        main("fit photos --method erm --backbone mlp --size 28 --epochs 1 --out model".split())
    for words in commands(page):
        if words[0] in ("compare", "reproduce"):  # at the least size
            text = re.sub(r" --(profile|trials) \S+", "", shlex.join(words))
            less = "--trials 1 --seeds 1" if words[0] == "compare" else "--only abil"
            less += " --size 28" * ("--table" in words)
            words = shlex.split(f"{text} --profile tiny {less}")
        assert main([*words, *["--overwrite"] * (words[0] == "audit")]) == 0, words


def test_the_readmes_python_runs(dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(40, 3, 8, 8), torch.arange(40) % 2)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    exec(*python_of(PAGES[0]), {"data": data, "model": model})
    assert (tmp_path / "found/report.html").exists()


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem
)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in map(_anchor, headings), link
