"""The grid search behind searches.csv: each baseline's loss weight, on the development split."""

from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.files import lock, write_text
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.training import pool
from gmbm_utils.engine.training.runs import outcomes
from gmbm_utils.study import plan, search
from gmbm_utils.study.profiles import Profile

_TRIAL_EPOCHS = 2  # where every layer learns
# Each of CelebA's images is a test image in some fold, so its weights are chosen on other faces.
_STAND_INS = {"celeba-tuned": plan.CONTROL}
_DECADES = (0.01, 0.1, 1.0, 10.0, 100.0)  # times the default, where no grid is stored
_EXTENSIONS = 3


def run_grid(
    profile: Profile, workspace: Workspace, folder: Path, dataset: str, method: str
) -> None:
    """Train the stored grid again, extend it while its winner is at an end, and store it."""

    def for_a_trial(shared: Setup) -> Setup:
        epochs = shared.base.recipe.epochs
        if not shared.base.network.has_frozen_trunk:
            epochs = min(epochs, _TRIAL_EPOCHS)
        return shared.with_data(development=True).with_recipe(epochs=epochs)

    def trial(**options: float) -> plan.Experiment:
        place = _STAND_INS.get(dataset, dataset), plan.HARDEST_Q, 0
        return plan.experiment(profile, method, *place, {}, options, for_a_trial)

    weights = _stored_grid(folder, dataset, method)
    usual = trial().spec
    factors = _DECADES[1:-1] if usual.network.is_fine_tuned else _DECADES  # fine-tuning is slow
    weights = weights or [usual.options["weight"] * factor for factor in factors]
    for _ in range(_EXTENSIONS + 1):
        trials = [trial(weight=weight) for weight in weights]
        pool.train_all({str(x.key): x.spec for x in trials}, workspace, may_diverge=True)
        rows = pd.DataFrame(filter(None, (_row(x, method, workspace) for x in trials)))
        scores = rows.set_index("weight")["development_unbiased"].reindex(weights)
        if scores.iloc[1:-1].max() == scores.max():
            break
        is_lowest = scores.idxmax() == weights[0]
        weights = sorted([*weights, weights[0] / 10 if is_lowest else weights[-1] * 10])
    if devices.rank() == 0:
        _store(folder, rows.assign(dataset=dataset))


def _stored_grid(folder: Path, dataset: str, method: str) -> list[float]:
    if (stored := search.stored(folder)) is None:
        return []
    return sorted(stored["weight"][(stored["dataset"] == dataset) & (stored["method"] == method)])


def _row(trial: plan.Experiment, method: str, workspace: Workspace) -> dict[str, object] | None:
    run, spec = pool.locate(trial.spec, workspace), trial.spec
    if not run.is_finished():  # it diverged
        return None
    return {
        "dataset": trial.key.dataset,
        "method": method,
        "weight": spec.options["weight"],
        "development_unbiased": round(outcomes(run).summary()["unbiased"], 2),
        "q": spec.data.q,
        "epochs": spec.recipe.epochs,
        "seed": spec.seed,
        "n_train": run.record["n_train"],
        "n_development": run.record["n_test"],
        "code": run.record["code"],
        "format_version": search.FORMAT_VERSION,
    }


def _store(folder: Path, rows: pd.DataFrame) -> None:
    """Replace the trials of this dataset and method, and keep the others."""
    names = ["dataset", "method"]
    with lock(folder / "searches"):
        if (stored := search.stored(folder)) is not None:
            is_other = (stored[names] != rows[names].iloc[0]).any(axis=1)
            rows = pd.concat([stored[is_other], rows.astype({"q": float})])
        text = rows.sort_values([*names, "weight"]).to_csv(index=False, lineterminator="\n")
        write_text(folder / search.FILE, text)
