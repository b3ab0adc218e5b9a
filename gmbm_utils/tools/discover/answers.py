"""The answers of the model whose failures are looked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from gmbm_utils.engine.core.notes import quote, some
from gmbm_utils.engine.framework.heads import Objective, held_out_logits
from gmbm_utils.engine.framework.selection import margins
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.audit import scores
from gmbm_utils.tools.data.classes import positive_class
from gmbm_utils.tools.data.data import Data

_L2 = 0.01


@dataclass(frozen=True)
class Answers:
    correct: np.ndarray
    guesses: np.ndarray | None = None  # coded as the labels are; None for a model of our own
    margins: np.ndarray | None = None  # of the true class over its best rival

    def take(self, rows: np.ndarray) -> "Answers":
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if x is not None})

    def coded_by(self, classes: np.ndarray, labels: np.ndarray) -> "Answers":
        """Number the guesses as places in `classes`. One that is none of them points nowhere."""
        assert self.guesses is not None
        is_known = np.isin(self.guesses, classes)
        return replace(
            self, guesses=np.where(is_known, np.searchsorted(classes, self.guesses), labels)
        )


def of_plain_head(
    vectors: np.ndarray, labels: np.ndarray, seed: int, units: np.ndarray | None
) -> Answers:
    """Find where a cross-validated linear head is right, for want of a user's model."""
    (logits,) = held_out_logits(
        torch.from_numpy(vectors), labels, labels.max() + 1, [Objective(_L2)], seed, units
    )
    return Answers(logits.argmax(1).numpy() == labels)


def of_logits(logits: np.ndarray, outputs: Sequence[str], data: Data) -> Answers:
    """Judge a model's answers from its logits.

    `outputs` names the logits' columns, as the classes are named.
    """
    classes = pd.Index(data.schema.classes)
    truth = pd.Index(outputs).get_indexer(classes)[data.labels]
    guesses = classes.get_indexer(outputs)[logits.argmax(1)]
    if (guesses < 0).mean() > 0.5:
        raise InputError(
            f"The model has {len(outputs):,} outputs, and mostly answers with one that is no class "
            f"of the data ({some(classes)}). Check that it was trained on these classes."
        )
    return Answers(guesses == data.labels, guesses, margins(logits, truth))


def of_column(data: Data, positive: object, threshold: float | None) -> Answers:
    """Read a model's answers from predicted classes or scores, as `audit` does."""
    (column,), lead = data.roles.answers, None
    if data.scores:
        if len(data.schema.classes) != 2:
            raise InputError(
                f"{option('score')} tells two classes apart, but {quote(data.roles.label)} has "
                f"{len(data.schema.classes):,}. Name the predicted classes with "
                f"{option('prediction')}."
            )
        if threshold is None:
            scores.refuse_confidences(data)
        chosen = positive_class(data.schema.classes, positive, is_needed=True) or 0
        data = scores.decided(data, chosen, threshold, None)
        lead = np.where(data.labels == chosen, 1, -1) * data.scores[column]
    return Answers(data.predicted[column] == data.labels, data.predicted[column], lead)
