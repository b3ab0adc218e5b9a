"""The one splitter."""

import numpy as np
import pandas as pd

_MOST_PLACED = 300  # units that are given a fold one by one


def stratified_folds(
    strata: np.ndarray,
    count: int,
    seed: int,
    units: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Give each row a fold, with every stratum and class spread evenly over them.

    Rows that share a number in `units` stay together. In scikit-learn's terms, `strata` is y,
    and `units` is groups.
    """
    rng = np.random.default_rng(seed)
    unit_of = np.arange(len(strata)) if units is None else pd.factorize(units)[0]
    sizes = np.bincount(unit_of)
    if len(sizes) == len(strata):
        return np.lexsort([rng.random(len(strata)), strata]).argsort() % count
    # A row counts towards its stratum, its class and the whole.
    labels = strata if labels is None else labels
    margins = np.stack(
        [strata, strata.max() + 1 + labels, np.full_like(strata, strata.max() + labels.max() + 2)]
    )
    totals = np.bincount(margins.ravel()).clip(min=1)
    weights = np.bincount(unit_of, (1 / totals[margins]).sum(0)) * rng.uniform(0.8, 1.2, len(sizes))
    order = np.argsort(-weights)
    folds, held = np.full(len(sizes), -1), np.zeros((count, len(totals)))

    # StratifiedGroupKFold's rule: each unit, the weightiest first, goes where it evens them most.
    is_placed = np.isin(np.arange(len(sizes)), order[:_MOST_PLACED])[unit_of]
    members = pd.Series(unit_of[is_placed]).groupby(unit_of[is_placed]).indices
    placed = margins[:, is_placed]
    for unit in order[:_MOST_PLACED]:
        own = placed[:, members[unit]].ravel()
        folds[unit] = (held[:, own] @ totals[own] ** -2.0).argmin()
        np.add.at(held[folds[unit]], own, 1)

    # The rest are too light to matter one by one, so they fill each fold's lack of their stratum.
    stratum_of = np.empty(len(sizes), np.int64)
    stratum_of[unit_of] = strata
    rest = rng.permutation(order[_MOST_PLACED:])
    rest = rest[np.argsort(stratum_of[rest], kind="stable")]
    own, ends = stratum_of[rest], sizes[rest].cumsum()
    masses = np.bincount(own, sizes[rest], len(totals))
    places = (ends - (masses.cumsum() - masses)[own]) / masses[own] + rng.random(len(totals))[own]
    lacking = (totals / count - held).clip(min=1e-9).cumsum(0)
    folds[rest] = (places % 1 > (lacking / lacking[-1])[:-1, own]).sum(0)
    # With fewer units than folds, the first folds are the ones in use.
    used = np.unique(folds)
    return rng.permutation(len(used))[np.searchsorted(used, folds)][unit_of]
