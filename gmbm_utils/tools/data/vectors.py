"""Embeddings that users bring in place of their images."""

from pathlib import Path
from typing import Any

import numpy as np

from gmbm_utils.engine.core.notes import plural, some
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data.request import as_array

MOST_WIDTH = 16_384


def given_embeddings(source: Any, rows: int | None = None) -> np.ndarray:
    """The user's own [rows, width] array or .npy file, checked, in float32."""
    name = str(source) if isinstance(source, str | Path) else "The array of embeddings"
    array: np.ndarray
    try:
        if isinstance(source, str | Path):
            array = np.lib.format.open_memmap(Path(source).expanduser(), mode="r")
        else:
            array = np.asarray(source) if isinstance(source, list) else as_array(source)
    except (OSError, ValueError, EOFError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be read ({error}). Save one array of numbers with numpy.save."
        ) from None
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
        raise InputError(
            f"{name} holds {array.dtype} {array.shape}. It needs numbers, one row an image."
        )
    if array.shape[1] > MOST_WIDTH:
        raise InputError(f"{name} is over the limit of {MOST_WIDTH:,} values a row. Pool them.")
    if rows is not None and len(array) != rows:
        raise InputError(
            f"{name} has {len(array):,} rows, but the table has {rows:,}. Give one for each, in "
            "the table's order."
        )
    vectors = np.array(array, np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise InputError(
            f"{name} has NaN or infinity in {plural(len(bad), 'row')} ({some(bad)}, counting from "
            "0). Embed those images again, or drop them from both files."
        )
    return vectors
