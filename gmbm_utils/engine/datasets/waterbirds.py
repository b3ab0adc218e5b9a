"""Waterbirds (Sagawa et al., ICLR 2020): the kind of bird, with the background as the shortcut."""

import csv

import numpy as np

from gmbm_utils.engine.core.dataset import Dataset, Schema, Split
from gmbm_utils.engine.core.settings import DINOV2, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import Published, register_dataset, train_weighted
from gmbm_utils.errors import MissingDataError

FOLDER = "waterbird_complete95_forest2water2"
_WILDS_FOLDER = "waterbirds_v1.0"
PUBLISHED = Published(
    "Sagawa et al., ICLR 2020; Kirichenko et al., ICLR 2023",
    "a fine-tuned ResNet-50, on the official split",
    {"ERM": 72.6, "GroupDRO": 91.4, "DFR": 92.9},
    "ERM's figure is probably from Liu et al., ICML 2021; we have not confirmed that.",
)
_CODES = {"y": (0, 1), "place": (0, 1), "split": (0, 1, 2)}


def scores(train: Split, test: Split, correct: np.ndarray) -> dict[str, float]:
    return {"train_weighted": train_weighted(train, test, correct)}


@register_dataset(
    "waterbirds",
    "Waterbirds",
    backbone=DINOV2,
    size=224,
    develops=True,
    scores=scores,
    published=PUBLISHED,
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    roots = photos.search_roots(workspace.data, "waterbirds")
    path = photos.first_existing(roots, [f"{x}/metadata.csv" for x in (FOLDER, _WILDS_FOLDER)])
    # Outside a folder of its own name, a metadata.csv may be any dataset's.
    named = roots if workspace.data.name in ("waterbirds", FOLDER, _WILDS_FOLDER) else roots[:-1]
    if not (path := path or photos.first_existing(named, ["metadata.csv"])):
        raise MissingDataError(
            f"Waterbirds is not in {workspace.data / 'waterbirds'}. Unpack {FOLDER}.tar.gz there; "
            "https://github.com/kohpangwei/group_DRO links to it."
        )
    try:
        table = photos.read_csv(path).rename(columns=str.lower)
    except (ValueError, csv.Error) as error:
        raise photos.damage_error(path, f"cannot be read ({error})") from None
    for column in ("img_filename", *_CODES):
        if list(table).count(column) != 1:
            raise photos.damage_error(path, f"needs one column named {column} in its first row")
    for column, codes in _CODES.items():
        if not table[column].isin(codes).all():
            raise photos.damage_error(
                path, f"has a value other than {codes} in its column {column}"
            )
    schema = Schema("bird", ("landbird", "waterbird"), ("place",), (("land", "water"),))
    paths = [path.parent / str(name) for name in table["img_filename"]]
    annotations, parts = table[["y", "place"]].to_numpy(int), table["split"].to_numpy(int)
    return photos.official_dataset(spec, workspace, schema, paths, annotations, parts)
