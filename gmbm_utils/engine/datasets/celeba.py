"""CelebA in its official, torchvision and Kaggle layouts."""

import csv
import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset, Schema
from gmbm_utils.engine.core.files import stamp
from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.core.settings import ALL_STAGES, DINOV2, FINE_TUNING_SIZE, DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import photos
from gmbm_utils.engine.datasets.registry import register_dataset
from gmbm_utils.errors import InputError, MissingDataError
from gmbm_utils.metrics import group_ids

TARGET = "Male"
ATTRIBUTES = ("Wearing_Lipstick", "Heavy_Makeup")
FOLDS = 3
_TITLES = dict(zip(ATTRIBUTES, ("Lipstick", "Makeup"), strict=True))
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


def attribute_table(data: Path) -> pd.DataFrame:
    """Every listed image, in file order, with its attributes as 0 or 1."""
    path = _locate(data, _TABLES)
    return _parse_table(path, stamp(path))


@lru_cache(maxsize=1)
def _parse_table(path: Path, version: object) -> pd.DataFrame:
    try:
        if path.suffix == ".csv":
            table = photos.read_csv(path, index_col=0)
            expected = len(table)
        else:
            with path.open(encoding="utf-8-sig") as stream:
                expected = int(stream.readline())
                table = pd.read_csv(stream, sep=r"\s+")
    except (ValueError, csv.Error):
        raise photos.damage_error(path, "is not CelebA's attribute table") from None
    if table.empty or len(table) != expected or not table.isin([-1, 0, 1]).all(axis=None):
        raise photos.damage_error(path, "is cut short or damaged")
    return (table == 1).astype(np.int8)


def _official_partition(data: Path, names: pd.Index) -> np.ndarray:
    path = _locate(data, _PARTITIONS)
    text = re.sub("[,;]", " ", path.read_text(encoding="utf-8-sig", errors="replace"))
    lines = (line.split() for line in text.splitlines())
    parts = names.map({line[0]: line[-1] for line in lines if line})
    if not parts.isin(["0", "1", "2"]).all():
        raise photos.damage_error(path, "does not cover every image of the attribute table")
    return parts.to_numpy().astype(int)


_register_papers_task = partial(
    register_dataset,
    backbone="resnet18",
    size=FINE_TUNING_SIZE,
    columns=_TITLES,
    metric="unbiased",
    tuned_stages=ALL_STAGES,
)


@_register_papers_task("celeba", "CelebA, 70/30 split")
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Split the whole table first, then keep the images that are on disk."""
    columns = [spec.target or TARGET, *(spec.attributes or ATTRIBUTES)]
    return _load(spec, workspace, columns, lambda used: photos.random_train_mask(len(used)))


@_register_papers_task("celeba-tuned", "CelebA", seeded=True)
def load_folds(spec: DataSpec, workspace: Workspace) -> Dataset:
    """The paper's task. Each seed tests on one of three folds, so each rare man is scored once."""
    columns = [TARGET, *ATTRIBUTES]

    def is_train(used: np.ndarray) -> np.ndarray:
        groups = group_ids(attribute_table(workspace.data)[columns].to_numpy()[used])
        mask = used.copy()
        mask[used] = stratified_folds(groups, FOLDS, seed=0) != spec.seed % FOLDS
        return mask

    return _load(spec, workspace, columns, is_train)


@register_dataset("celeba-blond", "CelebA blond hair", backbone=DINOV2, size=168, seeded=True)
def load_blond(spec: DataSpec, workspace: Workspace) -> Dataset:
    """Blond hair goes with women and with youth. A seeded quarter of the images is held out."""

    def is_train(used: np.ndarray) -> np.ndarray:
        mask = used.copy()
        mask[used] = ~photos.seeded_share(int(used.sum()), 1 / 4, spec.seed)
        return mask

    columns = [spec.target or "Blond_Hair", *(spec.attributes or ("Male", "Young"))]
    if not spec.target and not {"Blond_Hair", "Young"} <= set(attribute_table(workspace.data)):
        raise MissingDataError("This CelebA table lacks Blond_Hair or Young. Download it whole.")
    return _load(spec, workspace, columns, is_train)


def _load(
    spec: DataSpec,
    workspace: Workspace,
    columns: list[str],
    train_mask: Callable[[np.ndarray], np.ndarray],
) -> Dataset:
    table = attribute_table(workspace.data)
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
        is_train = parts == 0
        used &= parts != 1
        notes.append("official partition")
    else:
        is_train = train_mask(used)
    no_yes = ("no", "yes")
    schema = Schema(columns[0], no_yes, tuple(columns[1:]), (no_yes,) * len(columns[1:]))
    paths = [folder / name for name in table.index[used]]
    annotations = table[columns].to_numpy()[used]
    return photos.photo_dataset(spec, workspace, schema, paths, annotations, is_train[used], notes)
