"""COCO, labelled by the gendered words of its captions, with two kinds of object as biases."""

import contextlib
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.config import DataSpec, Workspace
from gmbm_utils.data import Dataset, Schema
from gmbm_utils.datasets import photos
from gmbm_utils.errors import MissingDataError

# The supplement's lists (section 1.3).
MALE_WORDS = frozenset("male boy man gentleman boys men males gentlemen father boyfriend".split())
FEMALE_WORDS = frozenset(
    "female girl woman lady girls women females ladies mother girlfriend".split()
)
OBJECTS = {
    "sports": (
        "sports ball", "baseball bat", "skateboard", "suitcase",
        "frisbee", "skis", "surfboard", "tennis racket",
    ),
    "kitchen": ("oven", "refrigerator", "sink", "cup", "fork", "knife", "spoon", "bowl"),
}  # fmt: skip


def caption_gender(captions: Iterable[str], strict: bool = False) -> int | None:
    """1 for male words alone, 0 for female words alone, else None.

    `strict` is the release's rule: every caption must have words of exactly one list, and the
    majority decides. A tie counts as 0.
    """
    words = [set(re.findall(r"\w+", caption.lower())) for caption in captions]
    male, female = ([bool(w & listed) for w in words] for listed in (MALE_WORDS, FEMALE_WORDS))
    if strict:
        decided = words and all(m != f for m, f in zip(male, female, strict=True))
        return int(sum(male) > sum(female)) if decided else None
    return None if any(male) == any(female) else int(any(male))


def _read(path: Path) -> Any:
    from pycocotools.coco import COCO

    if not path.exists():
        raise MissingDataError(f"{path} is missing. Unpack COCO's whole annotations archive there.")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return COCO(str(path))
    except (ValueError, AssertionError, KeyError):
        raise photos.damaged(path, "is cut short or is not a COCO annotation file") from None


def annotation_table(data: Path, split: str, strict: bool = False) -> pd.DataFrame | None:
    """The gendered images of "train" or "val": path, male, sports, kitchen. None if absent."""
    names = [f"annotations/captions_{split}{year}.json" for year in (2017, 2014)]
    path = photos.first_existing(photos.search_roots(data, "coco"), names)
    if path is None:
        return None
    root, subset = path.parents[1], path.stem.removeprefix("captions_")
    folder = photos.first_existing([root], [subset, f"images/{subset}", "images"]) or root / subset
    captions, instances = _read(path), _read(path.with_name(f"instances_{subset}.json"))
    showing = [
        {image for kind in instances.getCatIds(list(kinds)) for image in instances.catToImgs[kind]}
        for kinds in OBJECTS.values()
    ]
    rows = []
    for image, record in sorted(captions.imgs.items()):
        male = caption_gender((note["caption"] for note in captions.imgToAnns[image]), strict)
        if male is not None:
            rows.append((folder / record["file_name"], male, *(int(image in s) for s in showing)))
    return pd.DataFrame(rows, columns=["path", "male", *OBJECTS])


def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Train on the train split and test on val. With val alone, split that."""
    val = annotation_table(workspace.data, "val", spec.strict_captions)
    if val is None or not any(path.exists() for path in val["path"]):
        raise MissingDataError(
            f"COCO is not in {workspace.data / 'coco'}. Download annotations_trainval2017.zip, "
            "val2017.zip and train2017.zip from https://cocodataset.org and unpack them there."
        )
    train = annotation_table(workspace.data, "train", spec.strict_captions)
    notes = []
    if train is not None and any(path.exists() for path in train["path"]):
        table = pd.concat([train, val], ignore_index=True)
        is_train = np.arange(len(table)) < len(train)
    else:
        table, is_train = val, photos.random_train_mask(len(val))
        notes.append("a seeded 70/30 split of the validation set")
    used = np.array([path.exists() for path in table["path"]])
    if not used.all():
        notes.insert(0, f"a sample: {used.sum():,} of {len(used):,} gendered images")
    schema = Schema("gender", ("female", "male"), tuple(OBJECTS), (("no", "yes"),) * len(OBJECTS))
    paths, annotations = list(table["path"][used]), table.drop(columns="path").to_numpy()[used]
    return photos.photo_dataset(spec, workspace, schema, paths, annotations, is_train[used], notes)
