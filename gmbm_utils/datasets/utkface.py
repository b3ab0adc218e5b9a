"""UTKFace, skewed so that the annotated gender goes with the annotated race and age."""

import re

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Dataset, Schema
from gmbm_utils.core.errors import MissingDataError
from gmbm_utils.core.images import content_digests
from gmbm_utils.core.settings import DINOV2, DataSpec
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.datasets import photos
from gmbm_utils.datasets.registry import register_dataset

YOUNGEST = 20
OLDER = 35
KEPT_PER_CONFLICT = 0.05
_NAME = re.compile(r"(\d+)_([01])_([0-4])_\d+\.jpg.*")
# The four races are those that the dataset's own annotations name.
PHRASES: dict[str, list[object]] = {
    "classes": ["a woman", "a man"],
    "attributes": [
        ["a White person", "a Black person", "an Asian person", "an Indian person"],
        ["a young adult", "a middle-aged or old person"],
    ],
}


def annotation_table(workspace: Workspace) -> pd.DataFrame:
    """Each adult's path and male, white and older as 0 or 1, with one row for identical files."""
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
    table = table.assign(
        male=table["gender"] == 0,
        white=table["race"] == 0,
        older=table["age"] >= OLDER,
        content=content_digests(table["path"], workspace.cache),
    )
    annotations = ["male", "white", "older"]
    agree = (table.groupby("content")[annotations].transform("nunique") == 1).all(axis=1)
    table = table[agree & (table["age"] >= YOUNGEST)].drop_duplicates("content")
    return table[["path", *annotations]]


@register_dataset("utkface", "UTKFace", backbone=DINOV2, size=112, seeded=True, phrases=PHRASES)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """A fifth is the test set, as it is. The rest is thinned until male means White and older."""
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
