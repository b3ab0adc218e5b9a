"""`gmbm fit`: train a debiased classifier on a table of the user's own images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import nn

from gmbm_utils.core.console import duration, show_progress
from gmbm_utils.core.dataset import Dataset
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import write_json, write_text
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS, Network, Option, check_choice, check_whole
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework import registry
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.methods.gating import Gating
from gmbm_utils.methods.words import Described, Words
from gmbm_utils.models import devices
from gmbm_utils.models import precision as precisions
from gmbm_utils.own_data.auditing.thresholds import Target
from gmbm_utils.own_data.export import model_folder, output_folder
from gmbm_utils.own_data.fitting.calibration import Goal
from gmbm_utils.own_data.fitting.hold_out import HoldOut
from gmbm_utils.own_data.fitting.plan import BASELINE, Plan, is_plain
from gmbm_utils.own_data.fitting.trained import Trained, calibration_runs, trained
from gmbm_utils.own_data.inputs import categories, image_table, said
from gmbm_utils.own_data.inputs.features import (
    check_weights,
    given_embeddings,
    image_size,
    named_network,
)
from gmbm_utils.own_data.inputs.held_data import Held, is_held
from gmbm_utils.own_data.inputs.image_dataset import to_dataset
from gmbm_utils.own_data.inputs.image_table import Columns
from gmbm_utils.own_data.inputs.options import TableOptions, check_share, check_types
from gmbm_utils.own_data.inputs.phrases import descriptions
from gmbm_utils.own_data.inputs.predictions import positive_class
from gmbm_utils.own_data.pages import card, fit_words
from gmbm_utils.own_data.pages.audit_cautions import lowest_small_group
from gmbm_utils.own_data.pages.audit_report import Audit
from gmbm_utils.own_data.pages.fit_report import FitReport
from gmbm_utils.training import costs
from gmbm_utils.training.keys import one_request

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
    decision: Sequence[str] = ()  # what the probabilities are, and how the prediction is made

    def __str__(self) -> str:
        if self.audit is None:
            return "\n".join(self.checks)
        warnings = [line for line in self.audit.warnings() if line not in self.checks]
        parts = [
            "\n".join(self.audit.findings() + warnings),
            *self.audit.beside,
            self.audit.summary(brief=True),
            "\n".join(self.decision),
            f"The model, predictions.csv and report.html are in {self.folder}.",
            self.audit.next_step(),
        ]
        return "\n\n".join(map(str, parts))


@one_request()
@precisions.as_option
def fit(
    table: Any,
    image: str = "image",
    label: Any = "label",
    bias: Any = None,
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
    options: Mapping[str, Option] | None = None,
    seed: int = 0,
    seeds: int = 1,
    split: Any = None,
    subject: Any = None,
    hold_out: Any = None,
    describe: Mapping[object, str] | None = None,
    text_model: str | None = None,
    precision: str | None = None,
    positive: object = None,
    prevalence: float | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    compare: bool = False,
    check_only: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Fitted:
    """Check the table, train, and write a model, its held-out predictions and a report to `out`.

    `table` may also be a folder of classes or a dataset. Image paths are relative to the table's
    folder or, for a data frame, to the current one.
    docs/own-data.md describes every option, and docs/inputs.md those for `reading` the table.
    """
    held = Held(table, image, label) if is_held(table) else None
    if held:
        label, bias = held.label, held.biases(bias)
        subject, hold_out = held.column(subject, "subject"), held.column(hold_out, "hold_out")
        split = held.column(split, "split") or held.split
        table = pd.DataFrame()
    check_types(locals())
    show_progress()
    table_options = TableOptions.of(reading)
    biases = categories.listed_columns(bias, "bias")
    method = chosen_method(method, biases, bool(describe))
    check_whole("seed", seed, 0)
    check_whole("seeds", seeds, 1, 100)
    check_share("prevalence", prevalence)
    target = Target.of(sensitivity, specificity)
    if embeddings is None:
        default = METHODS[method].default_backbone or "resnet18"
        network = named_network(default if backbone is None else backbone, weights, tuned_stages)
    elif backbone is not None or weights or tuned_stages or size:
        raise InputError(
            f"{option('embeddings')} takes the backbone's place. Drop the backbone's options."
        )
    else:
        network = Network(GIVEN_EMBEDDINGS)
    size = image_size(network, size) if embeddings is None else 28
    plan = Plan(
        *(method, network, size, epochs, learning_rate, augment),
        *(encoders, penalty_weight, compare, options or {}),
    )
    if out is None and not check_only:
        raise InputError(f"Name a folder for the model with {option('out')}.")
    folder = Path(out or ".").expanduser()
    if not check_only:
        output_folder.check(folder, _OUTPUTS, overwrite, [table])

    label = categories.one_column(label, "label")
    exact = sorted(categories.among(table_options.as_written, [label, *biases]))
    columns = Columns(
        *(str(image), label, biases, split, subject),
        *(table_options.bins, table_options.categorical, exact, hold_out),
    )
    notes: list[str] = []
    source = held.table(notes) if held else table
    every, columns, home = image_table.read(source, columns, encoding=table_options.encoding)
    every.notes.extend(notes)
    vectors = None if embeddings is None else given_embeddings(embeddings, len(every.frame))
    if vectors is not None:
        plan = replace(plan, network=replace(network, width=vectors.shape[1]))
    check_weights(plan.network, size)
    rows = image_table.checked_rows(every, columns, home, table_options, size, vectors)
    kind = METHODS[method]
    dataset, checks = to_dataset(rows, columns, seed, blind=not kind.reads_biases, validates=True)
    if dataset.validation and not kind.reads_validation:
        checks.append(said.validation_unused(len(dataset.validation)))
    checks += plan.unused()
    if describe:
        plan = plan.describing(descriptions(describe, dataset.schema.classes), text_model)
    elif text_model:
        checks.append(said.unused_option("text_model", f"without {option('describe')}"))
    is_needed = bool(target or prevalence)
    goal = Goal(positive_class(dataset.schema.classes, positive, is_needed), prevalence, target)
    sites = HoldOut.of(dataset, rows, columns) if hold_out else None
    for line in [*checks, _forecast(plan, dataset, seeds + len(sites.datasets if sites else ()))]:
        _log.info("%s", line)
    if check_only:
        return Fitted(folder, checks, None)

    subjects = categories.encode_subjects(rows.table.frame[subject]) if subject else None
    report = _trained(plan, dataset, goal, range(seed, seed + seeds), sites, subjects, checks)
    names = rows.table.frame[columns.image]
    if held:
        names = pd.Series(names.index - 1, names.index)
    _write(folder, report, dataset, to_csv(report.predictions(names, dataset)))
    files = dataset.images.files
    in_order = dataset.test.rows[rows.table.frame.index[dataset.test.rows].argsort()]
    held_out = [files.paths[i] for i in in_order] if files else ()
    decision = fit_words.decided(report.decision, dataset.schema.classes)
    return Fitted(folder, checks, report.audit, held_out, decision)


def fit_methods() -> list[str]:
    return [name for name in registry.offered() if name != Gating.name]


def chosen_method(method: str | None, biases: Sequence[str], is_described: bool = False) -> str:
    if is_described:
        if method not in (None, "auto", "unlabelled", Words.name, Described.name):
            raise InputError(
                f"{option('describe')} has a method of its own. Drop {option('method', method)}."
            )
        return Described.name if biases else Words.name
    if method in (Words.name, Described.name):
        raise InputError(
            f"{option('method', method)} needs a phrase for each class. Give {option('describe')}."
        )
    if method == Gating.name:
        raise InputError(
            f"{option('method', method)} needs rows in order of time, and `fit` does not keep "
            "their order. Give them to `register_dataset`, as docs/extending.md shows."
        )
    if method is None:
        method = "gmbm" if biases else "unlabelled"
    check_choice("method", method, fit_methods())
    if not biases and METHODS[method].reads_biases and not is_plain(method):
        raise InputError(
            f"{option('method', method)} needs a column for {option('bias')}. With none, use "
            f"{option('method', 'unlabelled')}, or let `discover` propose some."
        )
    if len(biases) > MOST_BIASES:
        raise InputError(
            f"That is over the limit of {MOST_BIASES} attributes. Give {option('bias')} fewer."
        )
    return method


def _forecast(plan: Plan, dataset: Dataset, times: int) -> str:
    images = len(dataset.train)
    specs = plan.specs(images, 0)
    stages = {stage for spec in specs.values() for stage in spec.stages()}
    seconds = times * sum(costs.training_seconds(stage, images) for stage in stages)
    twins = calibration_runs(specs[plan.method]) * specs[plan.method].stages()
    seconds += sum(costs.training_seconds(stage, 2 * images // 3) for stage in twins)
    after = ""
    if plan.network.has_frozen_trunk and dataset.images.files:
        after = ", once the images have passed through the backbone"
    return (
        f"Training on {devices.name(devices.pick_device())}. One CPU core takes about "
        f"{duration(seconds)}{after}."
    )


def _trained(
    plan: Plan,
    dataset: Dataset,
    goal: Goal,
    seeds: range,
    sites: HoldOut | None,
    subjects: np.ndarray | None,
    checks: list[str],
) -> FitReport:
    workspace = Workspace.locate()

    def each_model(
        specs: dict[str, RunSpec], rows: Dataset, exports: bool = False
    ) -> dict[str, Trained]:
        models = {}
        for name, spec in specs.items():
            _log.info("Training %s, seed %d.", name, spec.seed)
            models[name] = trained(spec, rows, workspace, goal, exports and name == plan.method)
        return models

    def beside_erm(rows: Dataset) -> dict[str, Trained]:
        specs = replace(plan, compare=True).specs(len(rows.train), seeds[0])
        return each_model({name: specs[name] for name in (BASELINE, plan.method)}, rows)

    images = len(dataset.train)
    models = {x: each_model(plan.specs(images, x), dataset, x == seeds[0]) for x in seeds}
    first = models[seeds[0]]
    first[plan.method] = first[plan.method].as_predict_would(dataset, workspace)
    unseen = None
    if sites:
        unseen = Audit(
            *(sites.schema, sites.outcomes(beside_erm)),
            subjects=None if subjects is None else subjects[sites.rows],
            headline=plan.method,
        )
    return FitReport(
        {seed: {name: model.run for name, model in each.items()} for seed, each in models.items()},
        plan.method,
        checks,
        None if subjects is None else subjects[dataset.test.rows],
        dataset,
        {(seed, name): x for seed, each in models.items() for name, x in each.items()},
        goal.positive,
        unseen,
    )


def _write(folder: Path, report: FitReport, dataset: Dataset, predictions: str) -> None:
    audit = report.audit
    files = dataset.images.files
    decision = fit_words.decided(report.decision, dataset.schema.classes)
    # The card names one worst group, which is that of the findings.
    notes = [x for x in audit.notes() if getattr(x, "kind", "") != lowest_small_group.__name__]
    with output_folder.writing(folder) as incoming:
        card.export(
            *(report.exported, report.method, incoming, report.card_scores(), notes),
            window=files.window if files else None,
            findings=audit.findings(),
            decision=report.decision,
            next_step=audit.next_step(),
            tables=report.site_table(),
        )
        write_text(incoming / "predictions.csv", predictions)
        write_text(
            incoming / "report.html", replace(audit, remarks=(*audit.remarks, *decision)).to_html()
        )
        write_json(incoming / "metrics.json", report.to_dict())
