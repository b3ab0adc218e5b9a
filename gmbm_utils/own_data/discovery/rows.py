"""Which of a table's rows `discover` looks at, and which it learns from."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import digest
from gmbm_utils.core.words import quoted
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.own_data.discovery import attributes
from gmbm_utils.own_data.inputs import image_paths, image_table, said, splitting
from gmbm_utils.own_data.inputs.image_dataset import with_units
from gmbm_utils.own_data.inputs.image_table import Columns, ImageRows
from gmbm_utils.own_data.inputs.options import TableOptions
from gmbm_utils.own_data.inputs.reader import UserTable

_log = logging.getLogger(__name__)
_MANY_IMAGES = 5000


def looked_at(
    every: UserTable,
    columns: Columns,
    home: Path,
    options: TableOptions,
    size: int,
    given: np.ndarray | None,
    sample: int | None,
    seed: int,
) -> tuple[pd.DataFrame, ImageRows]:
    """Every usable row with all its columns, and those rows that are looked at."""
    used = replace(every, frame=every.frame[list(dict.fromkeys(columns.names()))])
    kept = image_table.usable(used, columns, options.blanks)
    search = image_paths.folders(options.images)
    paths = pd.Series(image_paths.locate(kept.frame[columns.image], home, search), kept.frame.index)
    frame = every.frame.loc[kept.frame.index].assign(**dict(kept.frame.items()))
    if given is not None and not any(path.is_file() for path in paths):
        kept.notes.append(said.embeddings_alone())
        return frame, image_table.with_vectors(kept, given[every.frame.index.isin(frame.index)])
    if sample and sample < len(frame):
        kept = replace(kept, frame=kept.frame[_sampled(kept, columns, sample, seed)])
        kept.notes.append(said.sampled(len(kept.frame), len(frame)))
    elif len(frame) > _MANY_IMAGES:
        _log.info("%s", said.sample_offered(len(frame)))
    rows = image_table.with_images(
        *(kept, columns.image, home, size, Workspace.locate().cache, search),
        *(options.skip_unreadable, image_table.training_rows(kept, columns)),
    )
    readable = frame.index.difference(kept.frame.index.difference(rows.table.frame.index))
    return attributes.with_whole_paths(
        frame.loc[readable], columns.image, list(paths[readable])
    ), rows


def _sampled(table: UserTable, columns: Columns, size: int, seed: int) -> np.ndarray:
    """A mask over training rows, taken from each class in turn, whatever the table's order."""
    frame = table.frame
    is_train = image_table.training_rows(table, columns)
    luck = frame[columns.image].map(lambda text: digest(seed, text))
    pool = pd.DataFrame({"label": frame[columns.label], "luck": luck})
    pool = (pool if is_train is None else pool[is_train]).sort_values("luck")
    turns = pool.groupby("label").cumcount().sort_values(kind="stable")
    return frame.index.isin(turns.index[:size])


def learnt_from(
    rows: ImageRows, columns: Columns, everything: Split, notes: list[str], has_model: bool
) -> Split:
    """The training rows, but for stray classes. A model is judged on validation rows too."""
    train = everything
    if columns.split:
        is_train, is_validation, _ = splitting.given(rows.table, columns.split, [])
        train = everything.take(is_train | (is_validation & has_model))
    if not len(train):
        raise InputError(
            f"{rows.table.name} has no usable training row, and nothing is learnt from test rows. "
            f"To use them all the same, remove the column {quoted(columns.split)}."
        )
    if len(train) < len(everything):
        notes.append(said.learnt_from_training(len(train), len(everything) - len(train)))
    train = train.take(~np.isin(train.labels, image_table.stray_classes(train.labels)))
    if len(np.unique(train.labels)) < 2:
        raise InputError(f"{rows.table.name} has training images of one class, but needs two.")
    return with_units(train, rows, columns)
