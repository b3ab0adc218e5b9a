"""`gmbm fit`: train a debiased classifier on the user's own images."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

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
    Augment,
    Network,
    Option,
    Precision,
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
    ReadingOptions,
    Roles,
)
from gmbm_utils.tools.fit.calibration import Goal
from gmbm_utils.tools.fit.card import card, predict_command
from gmbm_utils.tools.fit.hold_out import HoldOut
from gmbm_utils.tools.fit.plan import Plan, chosen_method, stages_to_tune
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
    """What `fit` returns. Print it for the verdict.

    Attributes
    ----------
    folder : Path
        Where the model is.
    checks : list of str
        What was noted about the data.
    audit : Audit or None
        The scores on the held-out images. None after `check_only`.
    held_out : list of Path
        The images of predictions.csv, in its order.
    decision : list of str
        What the probabilities are, and how the prediction is made.
    outcome : {"helped", "unclear", "harmed"}
        Against ordinary training.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from gmbm_utils import fit
    >>> table = pd.DataFrame({"image": range(80), "label": [0, 1] * 40, "site": list("aabb") * 20})
    >>> vectors = np.random.default_rng(0).normal(size=(80, 4)) + 9 * table[["label"]].to_numpy()
    >>> fitted = fit(table, bias="site", embeddings=vectors, method="dfr", out="model")
    >>> (fitted.folder / "report.html").exists()
    True
    """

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
            self.audit.papers_scores(),
            "\n".join(
                x for x in self.decision if self.audit.target or level_of(x) is Level.WARNING
            ),
            f"The model, predictions.csv and report.html are in {self.folder}.",
            self.audit.next_step(),
        ]
        return "\n\n".join(map(str, filter(None, parts)))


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
    tuned_stages: int | None = None,
    size: int | None = None,
    precision: Precision | None = None,
    embeddings: Any = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    augment: Augment | None = None,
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
    **reading: Unpack[ReadingOptions],
) -> Fitted:
    """Train a classifier that leans less on shortcuts, and compare it with ordinary training.

    It checks the data, holds out about a quarter unless there is a split, and resumes if it
    was killed. `out` gets the model, its held-out predictions and a report.

    Parameters
    ----------
    table : path, DataFrame or dataset
        A table with a row for each image, a folder with one for each class, or a torch or
        Hugging Face dataset. Image paths are relative to the table's folder or, for a data
        frame, to the current one.
    image : str
        The column of the images.
    label : str, or one value a row
        The column of the classes.
    bias : str, list of str, or values for each row, optional
        The attributes that should not decide the class. With `keep_blank`, blank cells are
        predicted, and only known rows are scored by group.
    out : path
        The folder for the model.
    marks : path or DataFrame, optional
        Your corrections of attributes, with the columns image, attribute and value.
    method : str, optional
        The default is "auto", which tries several, or "unlabelled" with no attribute. "gmbm"
        is the paper's, and "gmbm-plus" on the backbone "small" suits colour and texture. `gmbm
        fit --list-methods` names them all.
    options : dict, optional
        The method's own. With no attribute, {"price": P} sets the points that it may pay: 2 by
        default, 0 for ERM's model, and 100 for no cap.
    words : bool
        Start from what the classes are called, on SigLIP's backbone.
    describe : dict, optional
        By class, a better phrase than its name. It implies `words`.
    text_model : str or path, optional
        Another SigLIP model than google/siglip-base-patch16-224, or a folder that holds one.
    backbone : str or module, optional
        "facebook/dinov2-small", any "timm/NAME" or your own module, frozen; "resnet18",
        "resnet34" or "resnet50"; or "small", "release" or "mlp", from scratch. The default is
        DINOv2 for "auto" and "unlabelled", and else "resnet18".
    weights : str or path
        The backbone's: a hub name, a model's folder, or a .safetensors or .pth file, which may
        be a training checkpoint.
    tuned_stages : int, optional
        How many of a ResNet's stages train, from 0 to 5. The default is all 5 for "gmbm", and
        else 0.
    size : int, optional
        Each whole image is resized to this square. The default is 168 for DINOv2, a timm
        model's own, 64 for a ResNet that trains whole, 128 for another, and else 32.
    precision : {"auto", "float32", "fast"}, optional
        The frozen backbone's arithmetic. By default, rows that are scored get float32, and the
        rest may get bfloat16 or int8.
    embeddings : array or .npy file, optional
        Features that you have, one row for each. No image is opened, and `predict` then takes
        such features.
    epochs : int, optional
        Of the first stage. The default is 6, and more for a small table.
    learning_rate : float, optional
        The first stage's peak.
    augment : str, optional
        "none" (the default on a frozen trunk), "mirror", "crop" (the default if a whole ResNet
        trains; it mirrors too), or "warp" (the default from scratch).
    seed : int
        Of the split and the training.
    seeds : int
        Train so many times on one split, and show the spread. The first is exported.
    split : str, or one value a row, optional
        The column that says which rows are the test. By default it is looked for, and "none"
        ignores it.
    subject : str, or one value a row, optional
        The column of patients or the like, whose rows stay together. By default it is looked
        for, and "none" ignores it.
    hold_out : str, or one value a row, optional
        Also train without each of this column's 2 to 30 values in turn, such as each site, and
        score that value.
    positive : value, optional
        The class that the next three are about, unless it is 1, True or yes.
    prevalence : float, optional
        Calibrate the probabilities for this share of the positive class.
    sensitivity, specificity : float, optional
        Predict by the threshold that reaches this share on held-out training rows. n such rows
        support n / (n + 1) at most.
    compare : bool
        If the method draws rare groups more often, also train ERM so.
    check_only : bool
        Stop after the checks.
    overwrite : bool
        Replace our earlier output. A file that we did not write, or that you edited, is never
        replaced.
    **reading
        The options that say how a table is read.

    Returns
    -------
    Fitted
        Print it for the verdict.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from gmbm_utils import fit
    >>> table = pd.DataFrame({"image": range(80), "label": [0, 1] * 40, "site": list("aabb") * 20})
    >>> vectors = np.random.default_rng(0).normal(size=(80, 4)) + 9 * table[["label"]].to_numpy()
    >>> fitted = fit(table, bias="site", embeddings=vectors, method="dfr", out="model")
    >>> fitted.audit.to_dict()["accuracy"]
    100.0
    """
    roles = Roles.of(table, image, label, bias, split, subject, hold_out)
    check_whole("seed", seed, 0)
    check_whole("seeds", seeds, 1, 100)
    check_share("prevalence", prevalence, may_be_all=False)
    target = Target.of(sensitivity, specificity)
    given = None if marks is None else Marks.read(marks)
    words = words or bool(describe) or method == "words"
    chosen = chosen_method(method, [*roles.biases, *(given.attributes if given else ())], words)
    unused: list[str] = []
    if words:
        if embeddings is not None or tuned_stages:
            raise InputError("Words need the images, and a frozen backbone.")
        unused = _unused_with_words(backbone=backbone is not None, weights=weights, size=size)
        reader = ImageText(Workspace.locate().cache, text_model, chosen_precision(precision))
        network, size = reader.network, reader.size
    elif embeddings is None:
        network, size = _choose_backbone(chosen, backbone, weights, tuned_stages, size, precision)
    elif backbone is not None or weights or tuned_stages or size:
        raise InputError(
            f"{option('embeddings')} takes the backbone's place. Drop the backbone's options."
        )
    else:
        network = Network(GIVEN_EMBEDDINGS)
    if text_model and not words:
        unused.append(unused_option("text_model", f"without {option('words', True)}"))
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
    data, dataset = _split(data, plan, seed, unused)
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


def _unused_with_words(**given: object) -> list[str]:
    why = "with words, whose model stands on the image-text model's own backbone"
    return [unused_option(name, why) for name, value in given.items() if value]


def _choose_backbone(
    method: str,
    backbone: str | nn.Module | None,
    weights: str | Path,
    tuned_stages: int | None,
    size: int | None,
    precision: str | None,
) -> tuple[Network, int]:
    """Fill in the default network and image size, and check that its weights fit."""
    tuned_stages = stages_to_tune(tuned_stages, [method], backbone)
    usual = RESNETS[0] if tuned_stages else METHODS[method].default_backbone or RESNETS[0]
    network = named_network(
        usual if backbone is None else backbone, weights, tuned_stages, precision
    )
    size = image_size(network, size)
    check_weights(network, size)
    return network, size


def _split(data: Data, plan: Plan, seed: int, unused: list[str]) -> tuple[Data, Dataset]:
    """Split the rows, and note their sizes and all that will go unused."""
    data = training_rows.split_up(data, seed, is_blind=not METHODS[plan.method].reads_biases)
    dataset = training_rows.as_dataset(data, plan.size)
    data.notes.extend(training_rows.notes_on(dataset) + plan.unused() + unused)
    if dataset.validation and not METHODS[plan.last_stage].reads_validation:
        text = f"{len(dataset.validation):,} validation rows are not used by this method."
        data.notes.append(note("validation_unused", text, rows=len(dataset.validation)))
    return data, dataset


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
