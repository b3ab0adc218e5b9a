"""`gmbm fit`: train a debiased classifier on the user's own images."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.engine.core.console import duration
from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.files import write_json, write_text
from gmbm_utils.engine.core.notes import Level, level_of, note, unused_option
from gmbm_utils.engine.core.settings import (
    GIVEN_EMBEDDINGS,
    RESNETS,
    Network,
    Option,
    check_whole,
    chosen_precision,
)
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.engine.training import costs
from gmbm_utils.engine.training.keys import one_request
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.arguments import check_share, command
from gmbm_utils.tools.audit.comparison import Outcome
from gmbm_utils.tools.audit.report import Audit
from gmbm_utils.tools.audit.scores import Target
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.classes import positive_class
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.marks import Marks
from gmbm_utils.tools.data.request import (
    Reading,
    Roles,
)
from gmbm_utils.tools.fit.calibration import Goal
from gmbm_utils.tools.fit.card import card, predict_command
from gmbm_utils.tools.fit.hold_out import HoldOut
from gmbm_utils.tools.fit.plan import Plan, chosen_method
from gmbm_utils.tools.fit.report import FitReport
from gmbm_utils.tools.fit.trained import (
    Trained,
    calibration_runs,
    surroundings_shown,
    train_and_score,
)
from gmbm_utils.tools.model.folder import CARD, CONFIG, WEIGHTS, write_model
from gmbm_utils.tools.networks import check_weights, image_size, named_network
from gmbm_utils.tools.output import folder as output_folder
from gmbm_utils.tools.phrases import descriptions

_log = logging.getLogger(__name__)

_OUTPUTS = (WEIGHTS, CONFIG, CARD, "predictions.csv", "report.html", "metrics.json")


@dataclass(frozen=True)
class Fitted:
    """`audit` scores the held-out images. It is None after `check_only`."""

    folder: Path
    checks: list[str]
    audit: Audit | None
    held_out: Sequence[Path] = ()  # the images of predictions.csv, in its order
    decision: Sequence[str] = ()  # what the probabilities are, and how the prediction is made
    outcome: Outcome = "unclear"  # against ERM

    def __str__(self) -> str:
        if self.audit is None:
            return "\n".join(self.checks)
        warnings = [line for line in self.audit.warnings() if line not in self.checks]
        parts = [
            "\n".join(self.audit.findings() + warnings),
            *self.audit.beside,
            self.audit.summary(brief=True),
            "\n".join(
                x for x in self.decision if self.audit.target or level_of(x) is Level.WARNING
            ),
            f"The model, predictions.csv and report.html are in {self.folder}.",
            self.audit.next_step(),
        ]
        return "\n\n".join(filter(None, map(str, parts)))


@one_request()
@command
def fit(
    table: Any,
    image: str = "image",
    label: Any = "label",
    bias: Any = None,
    out: str | Path | None = None,
    *,
    marks: str | Path | pd.DataFrame | None = None,
    method: str | None = None,
    options: Mapping[str, Option] | None = None,
    words: bool = False,
    describe: Mapping[object, str] | None = None,
    text_model: str | Path | None = None,
    backbone: str | nn.Module | None = None,
    weights: str | Path = "",
    tuned_stages: int = 0,
    size: int | None = None,
    precision: str | None = None,
    embeddings: Any = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    augment: str | None = None,
    seed: int = 0,
    seeds: int = 1,
    split: Any = None,
    subject: Any = None,
    hold_out: Any = None,
    positive: object = None,
    prevalence: float | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
    compare: bool = False,
    check_only: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Fitted:
    """Check the data, train, and write a model, its held-out predictions and a report to `out`.

    `table` may also be a folder of classes or a dataset. Image paths are relative to the table's
    folder or, for a data frame, to the current one.
    docs/options.md and docs/inputs.md describe every option.
    """
    roles = Roles.of(table, image, label, bias, split, subject, hold_out)
    check_whole("seed", seed, 0)
    check_whole("seeds", seeds, 1, 100)
    check_share("prevalence", prevalence, may_be_all=False)
    target = Target.of(sensitivity, specificity)
    given = None if marks is None else Marks.read(marks)
    words = words or bool(describe) or method == "words"
    chosen = chosen_method(method, [*roles.biases, *(given.attributes if given else ())], words)
    unused = [unused_option("text_model", f"without {option('words', True)}")] * bool(text_model)
    if words:
        if embeddings is not None or tuned_stages:
            raise InputError("Words need the images, and a frozen backbone.")
        reader = ImageText(Workspace.locate().cache, text_model, chosen_precision(precision))
        others = {"backbone": backbone is not None, "weights": weights, "size": size}
        why = "with words, whose model stands on the image-text model's own backbone"
        unused = [unused_option(name, why) for name, is_given in others.items() if is_given]
        network, size = reader.network, reader.size
    elif embeddings is None:
        usual = RESNETS[0] if tuned_stages else METHODS[chosen].default_backbone or RESNETS[0]
        network = named_network(
            usual if backbone is None else backbone, weights, tuned_stages, precision
        )
        size = image_size(network, size)
        check_weights(network, size)
    elif backbone is not None or weights or tuned_stages or size:
        raise InputError(
            f"{option('embeddings')} takes the backbone's place. Drop the backbone's options."
        )
    else:
        network = Network(GIVEN_EMBEDDINGS)
    plan = Plan(chosen, network, size, epochs, learning_rate, augment, options or {}, compare)
    if out is None and not check_only:
        raise InputError(f"Name a folder for the model with {option('out')}.")
    folder = Path(out or ".").expanduser()
    if not check_only:
        output_folder.check(folder, _OUTPUTS, overwrite, [table, marks])

    data = training_rows.usable_rows(table, roles, Reading(**reading), given, embeddings)
    plan = replace(plan, method=chosen_method(method, data.schema.attributes, words))
    if data.vectors is not None:
        plan = replace(plan, network=replace(network, width=data.vectors.shape[1]))
    data = training_rows.split_up(data, seed, is_blind=not METHODS[plan.method].reads_biases)
    dataset = training_rows.as_dataset(data, size)
    data.notes.extend(training_rows.notes_on(dataset) + plan.unused() + unused)
    if dataset.validation and not METHODS[plan.last_stage].reads_validation:
        text = f"{len(dataset.validation):,} validation rows are not used by this method."
        data.notes.append(note("validation_unused", text, rows=len(dataset.validation)))
    if words:
        plan = plan.describing(list(descriptions(describe or {}, data.schema.classes).values()))
    goal = _goal(dataset, positive, prevalence, target)
    sites = HoldOut.of(dataset, data) if roles.hold_out else None
    times = seeds + len(sites.datasets if sites else ())
    for line in [*data.notes, _forecast(plan, dataset, times)]:
        _log.info("%s", line)
    if check_only:
        return Fitted(folder, data.notes, None)

    report = _train_all(plan, data, dataset, goal, range(seed, seed + seeds), sites)
    _write(folder, overwrite, report)
    tested = report.tested.take(report.tested.places.argsort())
    held_out = tested.paths if embeddings is None else ()
    return Fitted(folder, data.notes, report.audit, held_out, report.decision, report.outcome)


def _goal(dataset: Dataset, named: object, prevalence: float | None, target: Target | None) -> Goal:
    classes, labels = dataset.schema.classes, dataset.train.labels
    positive = positive_class(classes, named, is_needed=bool(target or prevalence))
    if positive is None and len(classes) == 2:  # AUROC is the same for either
        positive = int(np.bincount(labels)[1] <= np.bincount(labels)[0])
    if target:
        seen = dataset.train.joined(dataset.validation) if dataset.validation else dataset.train
        target.check(seen.labels == positive)
    return Goal(positive, prevalence, target)


def _forecast(plan: Plan, dataset: Dataset, times: int) -> str:
    images, classes = len(dataset.train), len(dataset.schema.classes)
    specs = plan.specs(images, 0)
    stages = {stage for spec in specs.values() for stage in spec.stages()}
    seconds = times * sum(costs.training_seconds(stage, images, classes) for stage in stages)
    twins = calibration_runs(specs[plan.method]) * specs[plan.method].stages()
    seconds += sum(costs.training_seconds(stage, 2 * images // 3, classes) for stage in twins)
    after = ""
    if plan.network.has_frozen_trunk and dataset.images.files:
        after = ", once the images have passed through the backbone"
    return (
        f"Training on {devices.name(devices.pick_device())}. One CPU core takes about "
        f"{duration(seconds)}{after}."
    )


def _train_all(
    plan: Plan, data: Data, dataset: Dataset, goal: Goal, seeds: range, sites: HoldOut | None
) -> FitReport:
    def each_model(rows: Dataset, seed: int, exports: bool = False) -> dict[str, Trained]:
        models = {}
        # The method goes first, since its pass over the images may serve ERM too.
        for name, spec in reversed(plan.specs(len(rows.train), seed).items()):
            _log.info("Training %s, seed %d.", name, seed)
            models[name] = train_and_score(spec, rows, goal, exports and name == plan.method)
        return dict(reversed(models.items()))

    models = {seed: each_model(dataset, seed, exports=seed == seeds[0]) for seed in seeds}
    unseen = None
    if sites:
        unseen = Audit(
            sites.schema,
            sites.outcomes(lambda rows: each_model(rows, seeds[0])),
            subjects=data.take(sites.rows).subjects,
            headline=plan.method,
        )
    tested = data.take(dataset.test.rows)
    return FitReport(models, plan.method, dataset, tested, goal.positive, goal.target, unseen)


def _write(folder: Path, overwrite: bool, report: FitReport) -> None:
    audit = replace(
        report.audit,
        remarks=(*report.audit.remarks, *report.decision),
        command=predict_command(report, shlex.quote(str(folder))),
        surroundings=surroundings_shown(report.exported.run, report.dataset),
    )
    assert report.exported.model
    with output_folder.writing(folder, overwrite) as incoming:
        write_model(report.exported.model, report.method, incoming)
        write_text(incoming / CARD, card(report))
        write_text(incoming / "predictions.csv", to_csv(report.predictions()))
        write_text(incoming / "report.html", audit.to_html())
        write_json(incoming / "metrics.json", report.to_dict())
