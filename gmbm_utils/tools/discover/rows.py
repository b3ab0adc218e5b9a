"""Which rows `discover` looks at, and which it learns from."""

import logging

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.notes import note
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.request import NONE
from gmbm_utils.tools.data.splitting import TEST, TRAIN

_log = logging.getLogger(__name__)

_MANY_IMAGES = 5000


def take_sample(data: Data, size: int | None, seed: int) -> Data:
    """Training rows, taken from each class in turn, whatever their order."""
    if not size or size >= len(data):
        if len(data) > _MANY_IMAGES:
            offer = option("sample", 2000)
            _log.info("There are %s images. For a quicker look, pass %s.", f"{len(data):,}", offer)
        return data
    luck = [digest(seed, text) for text in data.texts(data.roles.image)]
    pool = pd.DataFrame({"label": data.labels, "luck": luck})
    pool = (pool if data.parts is None else pool[data.parts == TRAIN]).sort_values("luck")
    rows = pool.groupby("label").cumcount().sort_values(kind="stable").index[:size]
    text = (
        f"Looked at a sample of {len(rows):,} of the {len(data):,} rows. The others' columns are "
        "blank."
    )
    data.notes.append(note("sampled", text, size=len(rows), rows=len(data)))
    return data.take(np.sort(rows))


def learnt_from(data: Data, has_model: bool) -> Split:
    """The training rows, but for stray classes. A model is judged on validation rows too."""
    is_learnt = np.isin(data.places, training_rows.without_leaks(data).places)
    if data.parts is not None:
        is_learnt &= data.parts != TEST if has_model else data.parts == TRAIN
    if not (rows := int(is_learnt.sum())):
        raise InputError(
            f"{data.cells.name} has no usable training row, and nothing is learnt from test rows. "
            f"To use them all the same, pass {option('split', NONE)}."
        )
    if rows < len(data):
        text = (
            f"The candidates come from the {rows:,} training rows alone, and were then applied to "
            f"the other {len(data) - rows:,}."
        )
        data.notes.append(note("learnt_from_training", text, train=rows, others=len(data) - rows))
    is_learnt &= ~np.isin(data.labels, training_rows.stray_classes(data.labels[is_learnt]))
    if len(np.unique(data.labels[is_learnt])) < 2:
        raise InputError(f"{data.cells.name} has training images of one class, but needs two.")
    return training_rows.annotations(data, is_learnt)
