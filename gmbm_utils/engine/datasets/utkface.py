"""UTKFace, skewed so that the annotated gender goes with the annotated race and age."""

import re
from functools import partial

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Schema
from gmbm_utils.engine.core.images import content_digests
from gmbm_utils.engine.core.settings import ALL_STAGES, DINOV2, FINE_TUNING_SIZE, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import Published, register_dataset
from gmbm_utils.errors import MissingDataError

YOUNGEST = 20
OLDER = 35
KEPT_PER_CONFLICT = 0.05
_NAME = re.compile(r"(\d+)_([01])_([0-4])_\d+\.jpg.*")
PHRASES = {"classes": ["a woman", "a man"]}
PUBLISHED = Published(
    "Hong and Yang, NeurIPS 2021, and later papers",
    "a fine-tuned ResNet-18 at 64 pixels, on a random split that is not ours",
    {"ERM": 87.4, "BC+BB": 91.0, "FLAC": 92.0, "BAdd": 92.2},
    "We have not confirmed those figures in the papers.",
)


def _files(workspace: Workspace) -> pd.DataFrame:
    """List the files whose names have every field: path, age, and whether male and white."""
    roots = photos.search_roots(workspace.data, "utkface")
    folders = [folder for root in roots for folder in (root / "UTKFace", root)]
    paths = next(filter(None, (sorted(folder.glob("*_*_*.jpg")) for folder in folders)), [])
    fields = [(p, *map(int, found.groups())) for p in paths if (found := _NAME.fullmatch(p.name))]
    if not fields:
        raise MissingDataError(
            f"UTKFace is not in {workspace.data / 'utkface'}. Download the aligned and cropped "
            "faces from https://susanqq.github.io/UTKFace/ and unpack UTKFace.tar.gz there."
        )
    table = pd.DataFrame(fields, columns=["path", "age", "gender", "race"])
    return table.assign(male=table["gender"] == 0, white=table["race"] == 0)


def annotation_table(workspace: Workspace) -> pd.DataFrame:
    """Each adult's path and male, white and older as 0 or 1, with one row for identical files."""
    table = _files(workspace)
    table = table.assign(
        older=table["age"] >= OLDER,
        content=content_digests(table["path"], workspace.cache),
    )
    annotations = ["male", "white", "older"]
    agree = (table.groupby("content")[annotations].transform("nunique") == 1).all(axis=1)
    table = table[agree & (table["age"] >= YOUNGEST)].drop_duplicates("content")
    return table[["path", *annotations]]


@register_dataset("utkface", "UTKFace", backbone=DINOV2, size=112, seeded=True, phrases=PHRASES)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Load UTKFace with two shortcuts, race and age.

    A fifth is the test set, as it is. The rest is thinned until male means White and older.
    """
    table = annotation_table(workspace)
    codes = table.drop(columns="path").to_numpy(np.int64)
    is_test = photos.seeded_share(len(table), 1 / 5, spec.seed)
    conflicts = (codes[:, 1:] != codes[:, :1]).sum(1)
    chance = np.random.default_rng([spec.seed, 1]).random(len(table))
    used = is_test | (chance < KEPT_PER_CONFLICT**conflicts)
    values = (("not White", "White"), (f"under {OLDER}", f"{OLDER} and over"))
    schema = Schema("gender", ("female", "male"), ("race", "age"), values)
    paths = list(table["path"][used])
    return photos.photo_dataset(spec, workspace, schema, paths, codes[used], ~is_test[used], [])


@register_dataset(
    "utkface-race",
    "Biased UTKFace",
    backbone=DINOV2,
    size=168,
    seeded=True,
    develops=True,
    metric="unbiased",
    published=PUBLISHED,
)
def load_race(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Load Biased UTKFace, with race as the shortcut.

    Hong and Yang's recipe. As there, identical files stay, and may be on both sides.
    """
    table = _files(workspace)
    table = table.iloc[np.random.default_rng(spec.seed).permutation(len(table))]
    parts = np.digitize(np.arange(len(table)) / len(table), [0.8, 0.9])
    codes = table[["male", "white"]].to_numpy(np.int64)
    conflicts, used = codes[:, 0] != codes[:, 1], np.ones(len(table), bool)
    for white in (0, 1):
        pool = (parts == 0) & (codes[:, 1] == white)
        used[np.flatnonzero(pool & conflicts)[(pool & ~conflicts).sum() // 10 :]] = False
    schema = Schema("gender", ("female", "male"), ("race",), (("not White", "White"),))
    paths = list(table["path"][used])
    return photos.official_dataset(spec, workspace, schema, paths, codes[used], parts[used])


# The same rows, under a backbone that learns, as it does in the paper.
_register_tuned = partial(
    register_dataset,
    backbone="resnet18",
    size=FINE_TUNING_SIZE,
    seeded=True,
    tuned_stages=ALL_STAGES,
)
_register_tuned("utkface-tuned", "UTKFace, fine-tuned")(load)
_register_tuned(
    "utkface-race-tuned",
    "Biased UTKFace, fine-tuned",
    columns={"race": "Race"},
    develops=True,
    metric="unbiased",
    published=PUBLISHED,
)(load_race)
