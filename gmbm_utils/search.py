"""The baselines' loss weights: a small search on the development split, stored for reuse."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from gmbm_utils import experiments, launch, measures
from gmbm_utils.config import Profile, Workspace
from gmbm_utils.files import write_text
from gmbm_utils.results import read_stored_csv

FORMAT_VERSION = 1
FILE = "searches.csv"


def stored(folder: Path) -> pd.DataFrame | None:
    """Every trial of the folder's search, if it has one."""
    path = folder / FILE
    if not path.exists():
        return None
    return read_stored_csv(path, FORMAT_VERSION, {"weight": float, "code": str})


def chosen_weights(folder: Path) -> experiments.Weights:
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
    specs = experiments.search_plan(profile, dataset)
    titles = {f"{dataset} {method}, weight {weight:g}": s for (method, weight), s in specs.items()}
    launch.train_all(titles, workspace)
    rows = []
    for (method, weight), spec in specs.items():
        run = launch.locate(spec, workspace)
        rows.append(
            {
                "dataset": dataset,
                "method": method,
                "weight": weight,
                "development_unbiased": round(measures.outcomes(run).summary()["unbiased"], 2),
                "q": spec.data.q,
                "epochs": spec.recipe.epochs,
                "seed": spec.seed,
                "n_train": run.record["n_train"],
                "n_development": run.record["n_test"],
                "code": run.record["code"],
                "format_version": FORMAT_VERSION,
            }
        )
    return pd.DataFrame(rows).astype({"q": float})
