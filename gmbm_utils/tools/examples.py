"""Example inputs for `fit` and `audit`, in the form that users bring their own."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.files import write_text
from gmbm_utils.engine.core.table import to_csv

_WORDS = np.array("zero one two three four five six seven eight nine".split())
COLOUR_NAMES = {  # in the order of the digits that own them
    "background": "red green blue yellow magenta cyan orange pink purple grey".split(),
    "foreground": "green blue yellow magenta cyan orange pink purple black red".split(),
}


def photo_table(dataset: Dataset) -> pd.DataFrame:
    """A benchmark of photographs as a user would hold it: file, label, attributes and split."""
    assert dataset.images.files
    schema, every = dataset.schema, dataset.train.joined(dataset.test)
    columns = {
        "file": [str(dataset.images.files.paths[row]) for row in every.rows],
        "label": np.array(schema.classes)[every.labels],
        "split": np.repeat(["train", "test"], [len(dataset.train), len(dataset.test)]),
    }
    for name, values, codes in zip(schema.attributes, schema.values, every.biases.T, strict=True):
        columns[name] = np.array(values)[codes]
    return pd.DataFrame(columns)


def write_image_table(
    dataset: Dataset, folder: Path, images: int = 4000, test_share: float = 0.25
) -> Path:
    """Write some of FB-CMNIST as PNG files beside a table that lists them, and return the table."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    parts = []
    for name, split in (
        ("train", dataset.train.sample(images - int(images * test_share))),
        ("test", dataset.test.sample(int(images * test_share))),
    ):
        files = [f"images/{dataset.images.fingerprint[:6]}-{row}.png" for row in split.rows]
        for file, pixels in zip(files, dataset.images.array[split.rows], strict=True):
            if not (folder / file).exists():  # a rewritten file would make `fit` train again
                Image.fromarray(pixels).save(folder / file)
        columns = {"digit": _WORDS[split.labels]}
        for attribute, codes in zip(dataset.schema.attributes, split.biases.T, strict=True):
            columns[attribute] = np.array(COLOUR_NAMES[attribute])[codes]
        parts.append(pd.DataFrame(columns).assign(file=files, split=name))
    write_text(folder / "table.csv", to_csv(pd.concat(parts)))
    return folder / "table.csv"


def write_fours_and_nines(dataset: Dataset, folder: Path, images: int = 3000) -> Path:
    """Nearly every four on red and nine on blue, but for the test images. Returns their table."""
    folder.mkdir(parents=True, exist_ok=True)
    split = dataset.train.take(np.isin(dataset.train.labels, (4, 9))).sample(images)
    is_test = np.arange(len(split)) % 3 == 0
    agrees = np.random.default_rng(0).random(len(split)) < np.where(is_test, 0.5, 0.98)
    colours = np.where(agrees == (split.labels == 4), "red", "blue")
    files = [f"{row}-{colour}.png" for row, colour in zip(split.rows, colours, strict=True)]
    for file, pixels, colour in zip(files, dataset.images.array[split.rows], colours, strict=True):
        if not (folder / file).exists():
            picture = Image.new("RGB", (28, 28), colour)
            picture.paste("white", mask=Image.fromarray((pixels != pixels[0, 0]).any(2)))
            picture.save(folder / file)
    columns = {"file": files, "digit": _WORDS[split.labels], "background": colours}
    rows = pd.DataFrame(columns).assign(split=np.where(is_test, "test", "train"))
    write_text(folder / "table.csv", to_csv(rows))
    return folder / "table.csv"


def write_noisy_labels(dataset: Dataset, folder: Path, images: int = 1000) -> Path:
    """Zeros and ones in black and white, with one label in twenty wrong. Returns their table."""
    folder.mkdir(parents=True, exist_ok=True)
    split = dataset.train.take(dataset.train.labels < 2).sample(images)
    files = [f"{row}.png" for row in split.rows]
    for file, pixels in zip(files, dataset.images.array[split.rows], strict=True):
        Image.fromarray((pixels != pixels[0, 0]).any(2)).save(folder / file)
    labels = split.labels ^ (np.arange(len(split)) % 20 == 0)
    write_text(folder / "table.csv", to_csv(pd.DataFrame({"file": files, "digit": _WORDS[labels]})))
    return folder / "table.csv"
