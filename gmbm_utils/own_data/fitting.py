"""`gmbm fit`: train a debiased classifier on a table of the user's own images."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gmbm_utils.core.console import duration, show_progress
from gmbm_utils.core.dataset import Dataset
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import refuse_existing, write_json, write_text
from gmbm_utils.core.settings import (
    ALL_STAGES,
    DataSpec,
    Network,
    Option,
    Recipe,
    check_choice,
    check_whole,
)
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.methods.pipelines import Setup
from gmbm_utils.methods.spec import RunSpec
from gmbm_utils.own_data import image_table, model_folder
from gmbm_utils.own_data.audit_report import Audit
from gmbm_utils.own_data.categories import Bins, column_list
from gmbm_utils.own_data.reader import Source, read_table
from gmbm_utils.own_data.run_audit import audit_runs
from gmbm_utils.paper import variants
from gmbm_utils.training import costs
from gmbm_utils.training.cache import train
from gmbm_utils.training.runs import Run

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    """`audit` scores the held-out images. It is None after `check_only`."""

    folder: Path
    checks: list[str]
    audit: Audit | None


def fit(
    table: Source,
    image: str,
    label: str,
    bias: str | Sequence[str],
    out: str | Path,
    *,
    method: str = "gmbm",
    backbone: str = "resnet18",
    weights: str = "",
    tuned_stages: int = 0,
    size: int | None = None,
    epochs: int | None = None,
    augment: str | None = None,
    encoders: str | None = None,
    penalty_weight: float | None = None,
    seed: int = 0,
    split: str | None = None,
    subject: str | None = None,
    bins: Bins | None = None,
    categorical: Sequence[str] = (),
    drop_blank: bool = False,
    compare: bool = False,
    check_only: bool = False,
    overwrite: bool = False,
) -> Fitted:
    """Check the table, train, and write a model, its held-out predictions and a report to `out`.

    Image paths are relative to the table's folder or, for a data frame, to the current one.
    docs/own-data.md describes every option.
    """
    show_progress()
    out, network = Path(out), Network(backbone, str(weights), tuned_stages)
    data = DataSpec("own", size=(128 if network.pretrained else 32) if size is None else size)
    check_choice("method", method, variants.METHODS)
    check_whole("seed", seed, 0)
    gmbm_settings = _gmbm_settings(network, encoders, penalty_weight)
    _recipe(network, 1000, epochs, augment)  # refuse bad options before the images are read
    if not check_only:
        refuse_existing(out, overwrite, folder=True)

    workspace = Workspace.locate()
    columns = image_table.Columns(
        image, label, column_list(bias, "bias"), split, subject, bins, categorical
    )
    rows = read_table(table, columns.names(), drop_blank)
    folder = Path.cwd() if isinstance(table, pd.DataFrame) else Path(table).parent
    dataset, checks = image_table.load(rows, columns, folder, data.size, seed, workspace.cache)

    recipe = _recipe(network, len(dataset.train), epochs, augment)
    setup = Setup(
        RunSpec(data, "erm", network, recipe, seed), min(3, recipe.epochs), **gmbm_settings
    )
    specs = {name: variants.build(name, setup) for name in ["erm"] * compare + [method]}
    seconds = costs.trunk_seconds(setup.base, len(rows.frame)) + sum(
        costs.training_seconds(stage, len(dataset.train))
        for spec in specs.values()
        for stage in spec.stages()
    )
    for line in [
        *checks,
        f"Training takes about {duration(seconds)} on one CPU core, less what is cached.",
    ]:
        _log.info("%s", line)
    if check_only:
        return Fitted(out, checks, None)

    runs = {name: train(spec, dataset, workspace, _log_epoch) for name, spec in specs.items()}
    audit = audit_runs(runs, checks)
    model_folder.export(runs[method], method, out, audit.summary(), checks)
    write_text(
        out / "predictions.csv", to_csv(_predictions(rows.frame[image], dataset, runs, method))
    )
    write_text(out / "report.html", audit.to_html())
    write_json(out / "metrics.json", audit.to_dict())
    return Fitted(out, checks, audit)


def _gmbm_settings(
    network: Network, encoders: str | None, weight: float | None
) -> dict[str, Option]:
    """The paper's settings, except on a frozen trunk, where they do worse than ERM.

    There, joint encoders can learn the label itself, and a weak penalty lets stage 2 undo stage 1.
    """
    settings: dict[str, Option] = {}
    if network.has_frozen_trunk:
        settings = {"encoder_training": "frozen", "penalty_weight": 100.0}
    if encoders is not None:
        check_choice("encoders", encoders)
        settings["encoder_training"] = encoders
    if weight is not None:
        if not 0 <= weight < math.inf:
            raise InputError(f"--penalty-weight must be a number of at least 0, not {weight}.")
        settings["penalty_weight"] = float(weight)
    return settings


def _recipe(network: Network, images: int, epochs: int | None, augment: str | None) -> Recipe:
    """The benchmarks' recipe, with more epochs for a small table so that it gets enough steps."""
    batch_size = 128 if images >= 4000 else 64
    if not network.pretrained:
        steps, rate = 2000, Recipe().learning_rate
    else:
        steps, rate = 300, 1e-4 if network.tuned_stages == ALL_STAGES else 1e-3
    if epochs is None:
        epochs = min(max(6, math.ceil(steps * batch_size / images)), 100)
    if augment is None:
        augment = "mirror" if network.pretrained else "warp"
    if network.has_frozen_trunk:
        check_choice("With a frozen trunk, --augment", augment, ("mirror", "none"))
    # Small networks gain little from more threads; tuned ResNet stages do.
    threads = 0 if network.tuned_stages else 1
    return Recipe(epochs, rate, batch_size=batch_size, augment=augment, threads=threads)


def _log_epoch(spec: RunSpec, epoch: dict[str, float]) -> None:
    if (spec.recipe.epochs - epoch["epoch"]) % math.ceil(spec.recipe.epochs / 6) == 0:
        _log.info(
            "%s: epoch %d/%d, loss %.3f",
            spec.method,
            epoch["epoch"],
            spec.recipe.epochs,
            epoch["loss"],
        )


def _predictions(
    images: pd.Series, dataset: Dataset, runs: dict[str, Run], method: str
) -> pd.DataFrame:
    """The held-out rows, in a form that `gmbm audit` reads."""
    schema, test, classes = dataset.schema, dataset.test, np.array(dataset.schema.classes)
    columns = {"image": images.to_numpy()[test.rows]}
    for name, run in runs.items():
        columns["prediction" if name == method else f"prediction_{name}"] = classes[
            run["predictions"]
        ]
    truth = [(schema.target, classes[test.labels])]
    truth += [
        (a, np.array(schema.values[j])[test.biases[:, j]]) for j, a in enumerate(schema.attributes)
    ]
    for name, values in truth:
        columns[f"true_{name}" if name in columns else name] = values
    return pd.DataFrame(columns)
