"""Folders of images, and images inside a table."""

import shutil
import struct
import zlib
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from gmbm_utils import InputError, fit, predict


def kinds(notes):
    return {note.kind: note.facts for note in notes}


def checked(table, bias=None, **options):
    options = {"backbone": "small", "check_only": True} | options
    return kinds(fit(table, "file", "y", bias, **options).checks)


@pytest.fixture
def folders(pictures, tmp_path):
    def make(*layout):
        pictures(4 * len(layout))
        for i, path in enumerate(sorted(tmp_path.glob("*.png"))):
            (folder := tmp_path / "pics" / layout[i // 4]).mkdir(parents=True, exist_ok=True)
            path.rename(folder / path.name)
        return tmp_path / "pics"

    return make


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("all/Train Set", "all/val2017"),
    ],
)
def test_split_folders_under_any_usual_name(train, test, folders):
    layout = folders(f"{train}/cat", f"{train}/dog", f"{test}/cat")
    assert checked(layout)["sizes"] == {"train": 8, "test": 4, "classes": 2}


def test_unsorted_test_images_are_left_out_and_a_train_may_be_a_class(folders, tmp_path):
    notes = checked(folders("train/cat", "train/dog", "val/images", "test"))
    assert notes["unsorted_left_out"]["images"] == 4 and notes["sizes"] == {
        "train": 6,
        "test": 2,
        "classes": 2,
    }
    shutil.rmtree(tmp_path / "pics")
    assert checked(folders("train", "bus", "car"))["sizes"]["classes"] == 3


def test_what_is_only_partly_read_or_labelled_twice_is_warned_of(pictures, tmp_path, caplog):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    table = pictures()
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"\0" + b"\x0f\xff" * 6)) + chunk(b"IEND", b"")
    (tmp_path / "p000.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + body)
    page = Image.new("L", (9, 9), 7)
    page.save(tmp_path / "p001.png", "TIFF", save_all=True, append_images=[page])
    with pytest.raises(InputError, match="p001.png.*pages"):
        checked(table)
    page.save(tmp_path / "p001.png", "TIFF", save_all=True, append_images=[page.reduce(3)])
    shutil.copy(tmp_path / "p002.png", tmp_path / "p003.png")
    notes = checked(table)
    assert notes["deep_colour"]["files"] == ["p000.png"]
    assert notes["picture_with_two_labels"]["rows"] == ["4 = 5"]
    caplog.clear()
    predict(Path(__file__).parents[1] / "released" / "model", tmp_path)
    assert "16-bit colour" in caplog.text


@pytest.mark.parametrize("wrap", [lambda x: {"bytes": x, "path": None}, lambda x: x])
def test_images_held_in_a_table_give_their_files_model(wrap, pictures, tmp_path):
    frame = pd.read_csv(table := pictures())
    frame.assign(file=[wrap((tmp_path / x).read_bytes()) for x in frame["file"]]).to_parquet(
        tmp_path / "t.parquet"
    )
    for source in (table, tmp_path / "t.parquet"):
        fit(
            source,
            "file",
            "y",
            "mark",
            tmp_path / source.suffix[1:],
            method="erm",
            backbone="small",
            epochs=1,
        )
    assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in ("csv", "parquet")}) == 1
