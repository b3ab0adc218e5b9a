"""The baselines' loss weights: a small search on the development split, stored for reuse."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from gmbm_utils.core.files import write_text
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.paper import plan
from gmbm_utils.paper.profiles import Profile
from gmbm_utils.paper.results import read_stored_csv
from gmbm_utils.training import pool
from gmbm_utils.training.scores import outcomes

FORMAT_VERSION = 1
FILE = "searches.csv"
_MOST_WIDENINGS = 3


def stored(folder: Path) -> pd.DataFrame | None:
    """Every trial of the folder's search, if it has one."""
    path = folder / FILE
    if not path.exists():
        return None
    return read_stored_csv(path, FORMAT_VERSION, {"weight": float, "code": str})


def chosen_weights(folder: Path) -> plan.Weights:
    """The best stored weights. Empty without a search, so the defaults apply."""
    trials = stored(folder)
    if trials is None:
        return {}
    best = trials.loc[trials.groupby(["dataset", "method"])["development_unbiased"].idxmax()]
    return {(row.dataset, row.method): row.weight for row in best.itertuples()}


def search(profile: Profile, workspace: Workspace, datasets: Iterable[str]) -> None:
    """Train every trial and store the scores. Other datasets' stored trials are kept."""
    folder = workspace.figures / profile.name
    for dataset in datasets:
        trials = _trials(profile, workspace, dataset)
        if (earlier := stored(folder)) is not None:
            trials = pd.concat([earlier[earlier["dataset"] != dataset], trials])
        write_text(
            folder / FILE, trials.sort_values(["dataset", "method", "weight"]).to_csv(index=False)
        )


def _trials(profile: Profile, workspace: Workspace, dataset: str) -> pd.DataFrame:
    """The grids, each widened tenfold at a time for as long as its winner is at an edge."""
    specs, rows = plan.search_plan(profile, dataset), []
    for _ in range(1 + _MOST_WIDENINGS):
        rows += _scored(specs, workspace)
        specs = {}
        for method, trials in pd.DataFrame(rows).groupby("method"):
            if weight := _beyond_the_edge(trials.set_index("weight")["development_unbiased"]):
                specs[method, weight] = plan.search_trial(profile, dataset, method, weight)
    return pd.DataFrame(rows).astype({"q": float})


def _beyond_the_edge(scores: pd.Series) -> float | None:
    scores = scores.sort_index()
    if scores.iloc[1:-1].max() == scores.max():
        return None
    return float(f"{scores.idxmax() * (0.1 if scores.argmax() == 0 else 10):g}")


def _scored(specs: dict[tuple[str, float], RunSpec], workspace: Workspace) -> list[dict[str, Any]]:
    titles = {f"{s.data.name} {method}, weight {w:g}": s for (method, w), s in specs.items()}
    pool.train_all(titles, workspace)
    rows = []
    for (method, weight), spec in specs.items():
        run = pool.locate(spec, workspace)
        rows.append(
            {
                "dataset": spec.data.name,
                "method": method,
                "weight": weight,
                "development_unbiased": round(outcomes(run).summary()["unbiased"], 2),
                "q": spec.data.q,
                "epochs": spec.recipe.epochs,
                "seed": spec.seed,
                "n_train": run.record["n_train"],
                "n_development": run.record["n_test"],
                "code": run.record["code"],
                "format_version": FORMAT_VERSION,
            }
        )
    return rows
