"""CelebA in its official, torchvision and Kaggle layouts."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.config import DataSpec, Workspace
from gmbm_utils.data import Dataset, Schema
from gmbm_utils.datasets import photos
from gmbm_utils.errors import InputError, MissingDataError

TARGET = "Male"
ATTRIBUTES = ("Wearing_Lipstick", "Heavy_Makeup")
_IMAGES = 202_599
_TABLES = ("list_attr_celeba.txt", "Anno/list_attr_celeba.txt", "list_attr_celeba.csv")
_PARTITIONS = ("list_eval_partition.txt", "Eval/list_eval_partition.txt", "list_eval_partition.csv")
_FOLDERS = ("img_align_celeba/img_align_celeba", "img_align_celeba", "Img/img_align_celeba")


def _locate(data: Path, candidates: tuple[str, ...]) -> Path:
    if found := photos.first_existing(photos.search_roots(data, "celeba"), candidates):
        return found
    raise MissingDataError(
        f"CelebA's {Path(candidates[0]).name} is not in {data / 'celeba'}. Download "
        "list_attr_celeba.txt and img_align_celeba.zip from "
        "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html and unpack them there."
    )


@lru_cache(maxsize=1)
def attribute_table(data: Path) -> pd.DataFrame:
    """Every listed image, in file order, with its attributes as 0 or 1."""
    path = _locate(data, _TABLES)
    try:
        if path.suffix == ".csv":
            table = pd.read_csv(path, index_col=0, encoding="utf-8-sig")
            expected = len(table)
        else:
            with path.open(encoding="utf-8-sig") as stream:
                expected = int(stream.readline())
                table = pd.read_csv(stream, sep=r"\s+")
    except ValueError:
        raise photos.damaged(path, "is not CelebA's attribute table") from None
    if table.empty or len(table) != expected or not table.isin([-1, 0, 1]).all(axis=None):
        raise photos.damaged(path, "is cut short or damaged")
    return (table == 1).astype(np.int8)


def _official_partition(data: Path, names: pd.Index) -> np.ndarray:
    path = _locate(data, _PARTITIONS)
    lines = (
        line.replace(",", " ").split() for line in path.read_text(errors="replace").splitlines()
    )
    parts = names.map({line[0]: line[-1] for line in lines if line})
    if not parts.isin(["0", "1", "2"]).all():
        raise photos.damaged(path, "does not cover every image of the attribute table")
    return parts.to_numpy().astype(int)


def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Split the whole table first, then keep the images that are on disk."""
    table = attribute_table(workspace.data)
    columns = [spec.target or TARGET, *(spec.attributes or ATTRIBUTES)]
    if unknown := [name for name in columns if name not in table]:
        raise InputError(f"CelebA has no attribute {unknown[0]}. Choose from {', '.join(table)}.")
    folder = _locate(workspace.data, _FOLDERS)
    used = table.index.isin([path.name for path in folder.iterdir()])
    if not used.any():
        raise MissingDataError(
            f"{folder} holds no CelebA image. Unpack img_align_celeba.zip there."
        )
    notes = [f"a sample: {used.sum():,} of {_IMAGES:,} images"] if used.sum() < _IMAGES else []
    if spec.official_partition:
        parts = _official_partition(workspace.data, table.index)
        is_train, used = parts == 0, used & (parts != 1)
        notes.append("official partition")
    else:
        is_train = photos.random_train_mask(len(table))
    no_yes = ("no", "yes")
    schema = Schema(columns[0], no_yes, tuple(columns[1:]), (no_yes,) * len(columns[1:]))
    paths = [folder / name for name in table.index[used]]
    annotations = table[columns].to_numpy()[used]
    return photos.photo_dataset(spec, workspace, schema, paths, annotations, is_train[used], notes)
