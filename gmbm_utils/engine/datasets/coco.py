"""COCO, labelled by the gendered words of its captions, with two kinds of object as biases."""

import contextlib
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Schema
from gmbm_utils.engine.core.files import digest, lock
from gmbm_utils.engine.core.images import content_digests
from gmbm_utils.engine.core.settings import ALL_STAGES, FINE_TUNING_SIZE, DataSpec, Network, Recipe
from gmbm_utils.engine.core.stores import open_memo
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import register_dataset
from gmbm_utils.errors import MissingDataError

_YEARS = (2017, 2014)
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
        raise photos.damage_error(path, "is cut short or is not a COCO annotation file") from None


def annotation_table(
    data: Path, split: str, strict: bool = False, year: int | None = None, cache: Path | None = None
) -> pd.DataFrame | None:
    """The gendered images of "train" or "val": path, male, sports, kitchen. None if absent.

    With a `cache`, the annotation files are parsed once: the whole training set's take 3 GB.
    """
    names = [f"annotations/captions_{split}{y}.json" for y in ([year] if year else _YEARS)]
    captions = photos.first_existing(photos.search_roots(data, "coco"), names)
    if captions is None:
        return None
    subset = captions.stem.removeprefix("captions_")
    instances = captions.with_name(f"instances_{subset}.json")
    if cache is None:
        rows = _parse(captions, instances, strict)
    else:
        rules = [strict, sorted(MALE_WORDS), sorted(FEMALE_WORDS), OBJECTS]
        key = digest(content_digests([captions, instances], cache), rules)
        with lock(cache / "coco"), open_memo(cache / "coco.sqlite") as memo:
            if not (stored := memo.get(key)):
                stored = json.dumps(_parse(captions, instances, strict)).encode()
                memo.put([(key, stored)])
        rows = json.loads(stored)
    folder = _image_folder(captions.parents[1], subset)
    paths = [(folder / name, *annotations) for name, *annotations in rows]
    return pd.DataFrame(paths, columns=["path", "male", *OBJECTS])


def _parse(captions_file: Path, instances_file: Path, strict: bool) -> list[tuple[Any, ...]]:
    captions, instances = _read(captions_file), _read(instances_file)
    showing = [
        {image for kind in instances.getCatIds(list(kinds)) for image in instances.catToImgs[kind]}
        for kinds in OBJECTS.values()
    ]
    rows = []
    for image, record in sorted(captions.imgs.items()):
        male = caption_gender((note["caption"] for note in captions.imgToAnns[image]), strict)
        if male is not None:
            rows.append((record["file_name"], male, *(int(image in s) for s in showing)))
    return rows


def _image_folder(root: Path, subset: str) -> Path:
    return photos.first_existing([root], [subset, f"images/{subset}", "images"]) or root / subset


def _has_images(data: Path, split: str, year: int) -> bool:
    """Whether a split's captions and images are present.

    Told without parsing anything. Only 2014's file names say which split they are in.
    """
    name = f"annotations/captions_{split}{year}.json"
    captions = photos.first_existing(photos.search_roots(data, "coco"), [name])
    if captions is None:
        return False
    folder = _image_folder(captions.parents[1], f"{split}{year}")
    pattern = "*.jpg"
    if folder.name == "images":
        pattern = f"COCO_{split}2014_*.jpg" if year == 2014 else "[0-9]*.jpg"
    return any(folder.glob(pattern))


def _recipe(shared: Recipe, network: Network) -> Recipe:
    """A third of the faces' epochs, since there are four times as many images."""
    return Recipe(max(1, shared.epochs // 3), 3e-4, sampler=False, augment="none")


def by_strict_captions(dataset: Dataset, workspace: Workspace) -> np.ndarray:
    """Tell which test images the release's rule keeps too."""
    assert dataset.images.files
    paths = dataset.images.files.take(dataset.test.rows).paths
    table = annotation_table(workspace.data, "val", True, _year(workspace.data), workspace.cache)
    assert table is not None
    return pd.Index([path.name for path in paths]).isin([path.name for path in table["path"]])


def _year(data: Path) -> int:
    return max(_YEARS, key=lambda y: (_has_images(data, "val", y), _has_images(data, "train", y)))


@register_dataset(
    "coco",
    "COCO",
    backbone="resnet18",
    size=FINE_TUNING_SIZE,
    recipe=_recipe,
    columns={x: x.title() for x in OBJECTS},
    metric="unbiased",
    tuned_stages=ALL_STAGES,
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Train on the train split and test on val. With val alone, split that.

    Both come from one year, because 2017 trains on most of 2014's validation images.
    """
    data, year = workspace.data, _year(workspace.data)
    val = annotation_table(data, "val", spec.strict_captions, year, workspace.cache)
    if val is None or not any(path.exists() for path in val["path"]):
        raise MissingDataError(
            f"COCO is not in {workspace.data / 'coco'}. Download annotations_trainval2017.zip, "
            "val2017.zip and train2017.zip from https://cocodataset.org and unpack them there."
        )
    train = None
    if _has_images(data, "train", year):
        train = annotation_table(data, "train", spec.strict_captions, year, workspace.cache)
    notes = []
    if train is not None and any(path.exists() for path in train["path"]):
        table = pd.concat([train, val], ignore_index=True)
        is_train = np.arange(len(table)) < len(train)
    else:
        table = val
        is_train = photos.random_train_mask(len(val))
        notes.append("a seeded 70/30 split of the validation set")
    used = np.array([path.exists() for path in table["path"]])
    if not used.all():
        notes.insert(0, f"a sample: {used.sum():,} of {len(used):,} gendered images")
    schema = Schema("gender", ("female", "male"), tuple(OBJECTS), (("no", "yes"),) * len(OBJECTS))
    paths, annotations = list(table["path"][used]), table.drop(columns="path").to_numpy()[used]
    return photos.photo_dataset(spec, workspace, schema, paths, annotations, is_train[used], notes)
