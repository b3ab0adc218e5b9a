"""A user's rows as a table to write, with columns added."""

import pandas as pd

from gmbm_utils.tools.data.cells import fold
from gmbm_utils.tools.data.data import Data


def free_name(frame: pd.DataFrame, name: str) -> str:
    taken = set(map(fold, frame))
    names = (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3)))
    return next(x for x in names if fold(x) not in taken)


def as_table(data: Data, with_whole_paths: bool) -> pd.DataFrame:
    """Whole paths let it work wherever it is written. The paths as they were given are kept."""
    frame, image = data.cells.frame.astype(object), str(data.roles.image)
    whole = [str(path.absolute()) for path in data.paths] if with_whole_paths else None
    if whole in (None, list(frame[image])):
        return frame
    return frame.assign(**{free_name(frame, f"{image}_as_given"): frame[image], image: whole})
