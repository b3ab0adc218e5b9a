"""The baselines' loss weights: a small search on the development split, stored for reuse."""

from pathlib import Path

import pandas as pd

from gmbm_utils import experiments, launch, measures
from gmbm_utils.config import Profile, Workspace
from gmbm_utils.files import write_text

FORMAT_VERSION = 1
FILE = "searches.csv"


def stored(folder: Path) -> pd.DataFrame | None:
    return pd.read_csv(folder / FILE) if (folder / FILE).exists() else None


def chosen_weights(folder: Path) -> dict[str, float]:
    """Each baseline's best stored weight. Empty without a search, so the defaults apply."""
    trials = stored(folder)
    if trials is None:
        return {}
    best = trials.loc[trials.groupby("method")["development_unbiased"].idxmax()]
    return {row.method: float(row.weight) for row in best.itertuples()}


def search(profile: Profile, workspace: Workspace) -> pd.DataFrame:
    """Train every trial and store their scores. No test image is involved."""
    trials = experiments.search_plan(profile)
    titles = {
        f"search {method} weight {weight:g}": spec for (method, weight), spec in trials.items()
    }
    launch.train_all(titles, workspace)
    rows = []
    for (method, weight), spec in trials.items():
        run = launch.locate(spec, workspace)
        score = measures.outcomes(run).summary()["unbiased"]
        rows.append(
            {"method": method, "weight": weight, "development_unbiased": round(score, 2)}
            | {"q": spec.data.q, "epochs": spec.recipe.epochs, "seed": spec.seed}
            | {"n_train": run.record["n_train"], "n_development": run.record["n_test"]}
            | {"code": run.record["code"], "format_version": FORMAT_VERSION}
        )
    table = pd.DataFrame(rows)
    write_text(workspace.figures / profile.name / FILE, table.to_csv(index=False))
    return table
