"""ISIC trap sets (Bissoto et al., ECCV workshops 2022): melanoma, with four marks of the clinic.

Each mark goes with one class in training, and with the other in the test set.
"""

import csv
from dataclasses import replace
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Schema
from gmbm_utils.engine.core.settings import DINOV2, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import Published, register_dataset
from gmbm_utils.errors import InputError, MissingDataError

MARKS = ("dark_corner", "hair", "gel_bubble", "ruler")
_PRESENT = 0.6  # of the scores that the authors' own model gave each mark
PUBLISHED = Published(
    "Bissoto et al., ECCV workshops 2022",
    "a fine-tuned ResNet-50, on the trap splits of all 20,599 images",
    {"ERM": 58, "GroupDRO": 68},
    "We have not confirmed those figures in the paper.",
)


@register_dataset(
    "isic-trap",
    "ISIC trap",
    backbone=DINOV2,
    size=168,
    seeded=True,
    metric="auroc",
    published=PUBLISHED,
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """The authors' split number seed + 1. It is by image, so some lesions are on both sides."""
    folder = photos.first_existing(photos.search_roots(workspace.data, "isic"), ["trap_sets"])
    if not folder:
        raise MissingDataError(
            f"The ISIC trap sets are not in {workspace.data / 'isic'}. data/README.md says how to "
            "get trap_sets/ and images/."
        )
    names = (f"{part}_bias_1_{spec.seed + 1}.csv" for part in ("train", "val", "test"))
    listed = pd.concat(_rows(folder / name).assign(part=i) for i, name in enumerate(names))
    # ISIC 2019 ends some names in "_downsampled", and the trap sets need not.
    files = sorted(folder.parent.glob("images/*.jpg"))
    on_disk = {x.stem.removesuffix("_downsampled"): x for x in files} | {x.stem: x for x in files}
    table = listed[listed["image"].isin(on_disk)]
    schema = Schema("lesion", ("benign", "melanoma"), MARKS, (("absent", "present"),) * len(MARKS))
    annotations = (table[["label", *MARKS]] > _PRESENT).to_numpy(int)
    paths = [on_disk[name] for name in table["image"]]
    dataset = photos.official_dataset(
        spec, workspace, schema, paths, annotations, table["part"].to_numpy()
    )
    sample = (
        f"a sample: {len(table):,} of {len(listed):,} images" if len(table) < len(listed) else ""
    )
    return replace(dataset, note="; ".join(filter(None, [sample, dataset.note])))


def _rows(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise InputError(f"{path} is missing, and each seed needs its own split. Use fewer seeds.")
    try:
        return photos.read_csv(path)[["image", "label", *MARKS]].astype(
            dict.fromkeys(["label", *MARKS], float)
        )
    except (ValueError, KeyError, csv.Error) as error:
        raise photos.damage_error(path, f"cannot be read ({error})") from None
