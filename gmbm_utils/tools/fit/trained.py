"""One model of `fit`: trained, calibrated, and run on the test rows as `predict` would."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.images import unreadable
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.heads import FOLDS
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.patches import Kinds
from gmbm_utils.engine.training.cache import train
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError
from gmbm_utils.metrics import UNKNOWN
from gmbm_utils.tools.fit.calibration import Goal
from gmbm_utils.tools.model.decision import Decision
from gmbm_utils.tools.model.model import Model
from gmbm_utils.tools.output import web

_log = logging.getLogger(__name__)
_FEWEST_VALIDATION_ROWS = 20  # of each class, for them to calibrate on their own


@dataclass(frozen=True)
class Trained:
    run: Run
    predictions: np.ndarray
    probabilities: np.ndarray
    model: Model | None  # kept only if it is exported


def train_and_score(
    spec: RunSpec, dataset: Dataset, goal: Goal, is_exported: bool = False
) -> Trained:
    """Train one model, and score the test rows as `predict` would.

    It is calibrated if it is exported, if its answers need a threshold, or if that is free.
    """
    run = run_of(spec, dataset)
    decision = Decision()
    if is_exported or goal.target or not calibration_runs(spec):
        try:
            logits, labels = held_out(run, spec, dataset)
        except InputError:  # a part of the rows is too few to train on
            if goal.target or goal.prevalence:
                raise
        else:
            shares = np.bincount(dataset.train.labels, minlength=logits.shape[1]).clip(min=0.5)
            decision = goal.decision(logits, labels, shares / shares.sum())
    files, rows = dataset.images.files, dataset.test.rows
    model = Model.of(run, decision, files.window if files else None)
    if model.config["pools_subject"]:
        feed = Feed(dataset, spec.network, Workspace.locate().cache, devices.pick_device())
        scored = model.logits_of_tokens(feed.tokens(rows))
    else:
        source = files.take(rows) if files else dataset.images.array[rows]
        scored, faults = model.logits_of(source, spec.network.is_exact(is_scored=True))
        if faults:
            raise unreadable(list(faults.values()), len(rows))
    probabilities = scored.double().softmax(1).numpy()
    return Trained(run, model.decide(scored).numpy(), probabilities, model if is_exported else None)


def run_of(spec: RunSpec, dataset: Dataset) -> Run:
    return train(spec, _as_shown_to(spec, dataset), Workspace.locate(), _log_epoch)


def calibration_runs(spec: RunSpec) -> int:
    """Count the extra runs that calibration needs. Where training is slow, one must do."""
    if METHODS[spec.method].holds_out:
        return 0
    return FOLDS if spec.network.reads_vectors else 1


def held_out(run: Run, spec: RunSpec, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Logits and labels of rows that the model which gave them never saw. None is a test row."""
    if not calibration_runs(spec):
        return run["held_out_logits"], run["held_out_labels"]
    spare = None if METHODS[spec.method].reads_validation else dataset.validation
    dataset, workspace = _as_shown_to(spec, dataset), Workspace.locate()
    classes = len(dataset.schema.classes)
    if spare and spare.units is not None:
        spare = spare.take(~np.isin(spare.units, np.asarray(dataset.train.units)))
    if spare and np.bincount(spare.labels, minlength=classes).min() >= _FEWEST_VALIDATION_ROWS:
        device = devices.pick_device()
        classifier = run.classifier().to(device)
        batches = Feed(dataset, spec.network, workspace.cache, device).in_order(spare)
        with torch.no_grad():
            return torch.cat([classifier(x) for x in batches]).cpu().numpy(), spare.labels
    if not spec.network.reads_vectors:
        _log.info("Training again without some rows, to calibrate the probabilities on those.")
    rows = dataset.train
    shown = dataset if METHODS[spec.method].reads_biases else dataset.without_attributes()
    folds = shown.train.folds(FOLDS, spec.seed)
    if not folds.any():
        raise InputError("The training rows are all one subject's, so none can be held out.")
    twins = [
        train(
            spec,
            replace(dataset, train=rows.take(folds != fold), test=rows.take(folds == fold)),
            workspace,
        )
        for fold in np.unique(folds)[: calibration_runs(spec)]
    ]
    return np.concatenate([x["logits"] for x in twins]), np.concatenate(
        [x["labels"] for x in twins]
    )


def _as_shown_to(spec: RunSpec, dataset: Dataset) -> Dataset:
    """Hide the attribute values that only test rows have, which would shape the encoders."""
    if not METHODS[spec.method].reads_validation:
        dataset = replace(dataset, validation=None)
    seen = dataset.train.joined(dataset.validation) if dataset.validation else dataset.train
    kept = [np.setdiff1d(column, [UNKNOWN]) for column in seen.biases.T]

    def recode(split: Split) -> Split:
        biases = split.biases.copy()
        for column, codes in zip(biases.T, kept, strict=True):
            column[:] = np.where(np.isin(column, codes), np.searchsorted(codes, column), UNKNOWN)
        return replace(split, biases=biases)

    values = tuple(
        tuple(names[i] for i in codes)
        for names, codes in zip(dataset.schema.values, kept, strict=True)
    )
    return replace(
        dataset,
        schema=replace(dataset.schema, values=values),
        train=recode(dataset.train),
        test=recode(dataset.test),
        validation=dataset.validation and recode(dataset.validation),
    )


def _log_epoch(spec: RunSpec, epoch: dict[str, float]) -> None:
    epochs = spec.recipe.epochs
    if (epochs - epoch["epoch"]) % math.ceil(epochs / 3) == 0:
        _log.info("%s: epoch %d/%d, loss %.3f", spec.method, epoch["epoch"], epochs, epoch["loss"])


_PICTURES = 16


def surroundings_shown(run: Run, dataset: Dataset) -> tuple[dict[str, str], ...]:
    """Training images drawn at random. None, if the model reads the whole picture."""
    kinds = next((x for x in run.classifier().backbone if isinstance(x, Kinds)), None)
    if kinds is None or (files := dataset.images.files) is None:
        return ()
    shown = dataset.train.sample(_PICTURES)
    shown = shown.take(np.argsort(shown.labels, kind="stable"))
    feed = Feed(dataset, run.spec.network, Workspace.locate().cache, devices.pick_device())
    weights = kinds.weights(torch.cat(list(feed.patches(shown)))).numpy()
    side = math.isqrt(weights.shape[1])
    return tuple(
        {
            "name": files.paths[row].name,
            "label": dataset.schema.classes[label],
            "source": web.overlaid(files.paths[row], files.window, heat.reshape(side, side)),
        }
        for row, label, heat in zip(shown.rows, shown.labels, (1 - weights).clip(0, 1), strict=True)
    )
