"""The baselines' loss weights behind the paper's tables: the winners of a stored grid search."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from gmbm_utils.study.results import read_stored_csv

FORMAT_VERSION = 1
FILE = "searches.csv"

Weights = Mapping[tuple[str, str], float]  # by dataset and method


def stored(folder: Path) -> pd.DataFrame | None:
    """Every trial of the folder's search, if it has one."""
    path = folder / FILE
    if not path.exists():
        return None
    return read_stored_csv(path, FORMAT_VERSION, {"weight": float, "code": str})


def chosen_weights(folder: Path) -> Weights:
    """The best stored weights. Empty without a search, so the defaults apply."""
    trials = stored(folder)
    if trials is None:
        return {}
    best = trials.loc[trials.groupby(["dataset", "method"])["development_unbiased"].idxmax()]
    return {(row.dataset, row.method): row.weight for row in best.itertuples()}
