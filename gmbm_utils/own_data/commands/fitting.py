"""`gmbm fit`: train a debiased classifier on a table of the user's own images."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import ArrayLike
from torch import nn

from gmbm_utils.core.console import duration, show_progress
from gmbm_utils.core.dataset import Dataset
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import write_json, write_text
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS, Network, check_choice, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework import registry
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models import devices
from gmbm_utils.own_data.export import model_folder, output_folder
from gmbm_utils.own_data.fitting.plan import Plan
from gmbm_utils.own_data.inputs import categories, image_table
from gmbm_utils.own_data.inputs.blanks import Blanks
from gmbm_utils.own_data.inputs.categories import Bins
from gmbm_utils.own_data.inputs.features import given_embeddings, image_size, named_network
from gmbm_utils.own_data.inputs.image_paths import folders
from gmbm_utils.own_data.inputs.reader import Source
from gmbm_utils.own_data.pages import fit_report
from gmbm_utils.own_data.pages.audit_report import Audit
from gmbm_utils.training import costs
from gmbm_utils.training.cache import train
from gmbm_utils.training.runs import Run

_log = logging.getLogger(__name__)
MOST_BIASES = 32
_OUTPUTS = (
    model_folder.WEIGHTS, model_folder.CONFIG, model_folder.CARD,
    "predictions.csv", "report.html", "metrics.json",
)  # fmt: skip


@dataclass(frozen=True)
class Fitted:
    """`audit` scores the held-out images. It is None after `check_only`."""

    folder: Path
    checks: list[str]
    audit: Audit | None
    held_out: Sequence[Path] = ()  # the images of predictions.csv, in its order

    def __str__(self) -> str:
        if self.audit is None:
            return "\n".join(self.checks)
        warnings = [line for line in self.audit.warnings() if line not in self.checks]
        parts = [
            *self.audit.beside,
            self.audit.summary(brief=True),
            "\n".join(self.audit.findings() + warnings),
            f"The model, predictions.csv and report.html are in {self.folder}.",
        ]
        return "\n\n".join(map(str, parts))


def fit(
    table: Source,
    image: str = "image",
    label: str = "label",
    bias: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    *,
    method: str | None = None,
    backbone: str | nn.Module | None = None,
    weights: str = "",
    embeddings: str | Path | ArrayLike | None = None,
    tuned_stages: int = 0,
    size: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    augment: str | None = None,
    encoders: str | None = None,
    penalty_weight: float | None = None,
    seed: int = 0,
    seeds: int = 1,
    split: str | None = None,
    subject: str | None = None,
    images: str | Path | Sequence[str | Path] = (),
    bins: Bins | None = None,
    categorical: Sequence[str] = (),
    as_written: Sequence[str] = (),
    drop_blank: bool = False,
    keep_blank: bool = False,
    missing: Sequence[object] = (),
    fill: Mapping[str, object] | None = None,
    skip_unreadable: bool = False,
    compare: bool = False,
    check_only: bool = False,
    overwrite: bool = False,
) -> Fitted:
    """Check the table, train, and write a model, its held-out predictions and a report to `out`.

    Image paths are relative to the table's folder or, for a data frame, to the current one.
    docs/own-data.md describes every option.
    """
    show_progress()
    biases = categories.listed_columns(bias, "bias")
    method = _method(method, biases)
    check_whole("seed", seed, 0)
    check_whole("seeds", seeds, 1, 100)
    if embeddings is None:
        default = METHODS[method].default_backbone or "resnet18"
        network = named_network(default if backbone is None else backbone, weights, tuned_stages)
    elif backbone is not None or weights or tuned_stages or size:
        raise InputError("--embeddings takes the backbone's place. Drop the backbone's options.")
    else:
        network = Network(GIVEN_EMBEDDINGS)
    size = image_size(network, size) if embeddings is None else 28
    plan = Plan(
        method, network, size, epochs, learning_rate, augment, encoders, penalty_weight, compare
    )
    if out is None and not check_only:
        raise InputError("Name a folder for the model with `out`.")
    folder = Path(out or ".").expanduser()
    if not check_only:
        output_folder.check(folder, _OUTPUTS, overwrite, [table])

    label = categories.one_column(label, "label")
    exact = sorted(categories.among(as_written, [label, *biases]))
    columns = image_table.Columns(image, label, biases, split, subject, bins, categorical, exact)
    every, columns, home = image_table.read(table, columns)
    usable = image_table.usable(every, columns, Blanks(drop_blank, keep_blank, missing, fill or {}))
    workspace = Workspace.locate()
    if embeddings is None:
        rows = image_table.with_images(
            usable, image, home, size, workspace.cache, folders(images), skip_unreadable
        )
    else:
        vectors = given_embeddings(embeddings, len(every.frame))
        rows = image_table.with_vectors(usable, vectors[every.frame.index.isin(usable.frame.index)])
        plan = replace(plan, network=replace(network, width=vectors.shape[1]))
    kind = METHODS[method]
    dataset, checks = image_table.to_dataset(
        rows, columns, seed, blind=not kind.reads_biases, validates=kind.reads_validation
    )
    for line in [*checks, _forecast(plan, dataset, seeds)]:
        _log.info("%s", line)
    if check_only:
        return Fitted(folder, checks, None)

    def trained(name: str, spec: RunSpec) -> Run:
        _log.info("Training %s, seed %d.", name, spec.seed)
        return train(spec, dataset, workspace, _log_epoch)

    runs = {
        each: {
            name: trained(name, spec) for name, spec in plan.specs(len(dataset.train), each).items()
        }
        for each in range(seed, seed + seeds)
    }
    subjects = None
    if subject:
        subjects = categories.encode_subjects(rows.table.frame[subject])[dataset.test.rows]
    report = fit_report.FitReport(runs, method, checks, subjects)
    predictions = report.predictions(rows.table.frame[image], dataset)
    _write(folder, report, dataset, to_csv(predictions))
    files = dataset.images.files
    in_order = dataset.test.rows[rows.table.frame.index[dataset.test.rows].argsort()]
    return Fitted(folder, checks, report.audit, [files.paths[i] for i in in_order] if files else ())


def _method(method: str | None, biases: list[str]) -> str:
    if method is None:
        method = "gmbm" if biases else "unlabelled"
    check_choice("method", method, registry.offered())
    if not biases and METHODS[method].reads_biases and method != "erm":
        raise InputError(
            f"--method {method} needs a --bias column. With none, use --method unlabelled, or let "
            "`gmbm discover` propose some."
        )
    if len(biases) > MOST_BIASES:
        raise InputError(f"That is over the limit of {MOST_BIASES} attributes. Give fewer --bias.")
    return method


def _forecast(plan: Plan, dataset: Dataset, seeds: int) -> str:
    images = len(dataset.train)
    stages = {stage for spec in plan.specs(images, 0).values() for stage in spec.stages()}
    seconds = seeds * sum(costs.training_seconds(stage, images) for stage in stages)
    after = ""
    if plan.network.has_frozen_trunk and dataset.images.files:
        after = ", once the images have passed through the backbone"
    return (
        f"Training on {devices.name(devices.pick_device())}. One CPU core takes about "
        f"{duration(seconds)}{after}."
    )


def _log_epoch(spec: RunSpec, epoch: dict[str, float]) -> None:
    epochs = spec.recipe.epochs
    if (epochs - epoch["epoch"]) % math.ceil(epochs / 3) == 0:
        _log.info("%s: epoch %d/%d, loss %.3f", spec.method, epoch["epoch"], epochs, epoch["loss"])


def _write(folder: Path, report: fit_report.FitReport, dataset: Dataset, predictions: str) -> None:
    audit = report.audit
    files = dataset.images.files
    with output_folder.writing(folder) as incoming:
        model_folder.export(
            report.exported,
            report.method,
            incoming,
            audit.summary(),
            audit.notes(),
            window=files.window if files else None,
            findings=audit.findings(),
        )
        write_text(incoming / "predictions.csv", predictions)
        write_text(incoming / "report.html", audit.to_html())
        write_json(incoming / "metrics.json", report.to_dict())
