"""One model of `fit`: its run, and the decision that turns its logits into answers."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from gmbm_utils.core.dataset import UNKNOWN, Dataset, Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.framework.heads import FOLDS
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models import devices, precision
from gmbm_utils.models.embeddings import embed_files
from gmbm_utils.models.feed import Feed
from gmbm_utils.own_data.export.decision import Decision
from gmbm_utils.own_data.fitting.calibration import Goal
from gmbm_utils.training.cache import train
from gmbm_utils.training.runs import Run

_log = logging.getLogger(__name__)
_FEWEST_VALIDATION_ROWS = 20  # of each class, for them to calibrate on their own


@dataclass(frozen=True)
class Trained:
    run: Run
    decision: Decision = Decision()
    settled: np.ndarray | None = None  # the test logits, with the close calls in float32

    @property
    def logits(self) -> np.ndarray:
        return self.run["logits"] if self.settled is None else self.settled

    @property
    def predictions(self) -> np.ndarray:
        return self.decision.classes(self.logits)

    @torch.no_grad()
    def as_predict_would(self, dataset: Dataset, workspace: Workspace) -> "Trained":
        files, logits = dataset.images.files, self.logits.copy()
        close = self.decision.close_calls(logits)
        if not files or not len(close) or self.run.record["precision"] in (None, precision.FLOAT32):
            return self
        files = replace(
            files, paths=[files.paths[i] for i in dataset.test.rows[close]], digests=None
        )
        with precision.using(precision.FLOAT32):
            chunks = embed_files(
                files, self.run.spec.network, workspace.cache, devices.pick_device()
            )
            logits[close] = self.run.classifier()(torch.from_numpy(np.concatenate(list(chunks))))
        return replace(self, settled=logits)


def trained(
    spec: RunSpec, dataset: Dataset, workspace: Workspace, goal: Goal, is_exported: bool = False
) -> Trained:
    """It is calibrated if it is exported, or if its answers need a threshold."""
    spare = None if METHODS[spec.method].reads_validation else dataset.validation
    dataset = _blind_to_test_rows(replace(dataset, validation=None) if spare else dataset)
    run = train(spec, dataset, workspace, _log_epoch)
    if not (is_exported or goal.target):
        return Trained(run)
    try:
        logits, labels = _held_out(run, spec, dataset, spare, workspace)
    except InputError:  # a part of the rows is too few to train on
        if goal.target or goal.prevalence:
            raise
        return Trained(run)
    shares = np.bincount(dataset.train.labels, minlength=logits.shape[1]).clip(min=0.5)
    return Trained(run, goal.decision(logits, labels, shares / shares.sum()))


def calibration_runs(spec: RunSpec) -> int:
    """How often a model trains again for that. Where training is slow, one fold must do."""
    if METHODS[spec.method].holds_out:
        return 0
    return FOLDS if spec.network.reads_vectors else 1


def _held_out(
    run: Run, spec: RunSpec, dataset: Dataset, spare: Split | None, workspace: Workspace
) -> tuple[np.ndarray, np.ndarray]:
    """Logits and labels of rows that the model which gave them never saw. None is a test row."""
    if not calibration_runs(spec):
        return run["held_out_logits"], run["held_out_labels"]
    classes = len(dataset.schema.classes)
    if spare and np.bincount(spare.labels, minlength=classes).min() >= _FEWEST_VALIDATION_ROWS:
        device = devices.pick_device()
        classifier = run.classifier().to(device)
        batches = Feed(dataset, spec.network, workspace.cache, device).in_order(spare)
        with torch.no_grad():
            return torch.cat([classifier(x) for x in batches]).cpu().numpy(), spare.labels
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


def _blind_to_test_rows(dataset: Dataset) -> Dataset:
    """Without the attribute values that only test rows have, which would shape the encoders."""
    seen = dataset.train.joined(dataset.validation) if dataset.validation else dataset.train
    kept = [np.setdiff1d(column, [UNKNOWN]) for column in seen.biases.T]

    def recoded(split: Split) -> Split:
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
        train=recoded(dataset.train),
        test=recoded(dataset.test),
        validation=dataset.validation and recoded(dataset.validation),
    )


def _log_epoch(spec: RunSpec, epoch: dict[str, float]) -> None:
    epochs = spec.recipe.epochs
    if (epochs - epoch["epoch"]) % math.ceil(epochs / 3) == 0:
        _log.info("%s: epoch %d/%d, loss %.3f", spec.method, epoch["epoch"], epochs, epoch["loss"])
