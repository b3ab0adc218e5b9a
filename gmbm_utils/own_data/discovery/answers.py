"""The answers of the model whose failures are looked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.framework.heads import Objective, held_out_logits
from gmbm_utils.framework.selection import margins
from gmbm_utils.own_data.inputs import predictions
from gmbm_utils.own_data.inputs.reader import UserTable

_L2 = 0.01


@dataclass(frozen=True)
class Answers:
    correct: np.ndarray
    guesses: np.ndarray | None = None  # coded as the labels are; None for a model of our own
    margins: np.ndarray | None = None  # of the true class over its best rival

    def take(self, rows: np.ndarray) -> "Answers":
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if x is not None})

    def coded_by(self, classes: np.ndarray, labels: np.ndarray) -> "Answers":
        """With guesses as places in `classes`. One that is none of them points to no other."""
        assert self.guesses is not None
        is_known = np.isin(self.guesses, classes)
        return replace(
            self, guesses=np.where(is_known, np.searchsorted(classes, self.guesses), labels)
        )


def of_plain_head(
    vectors: np.ndarray, labels: np.ndarray, seed: int, units: np.ndarray | None
) -> Answers:
    (logits,) = held_out_logits(
        torch.from_numpy(vectors), labels, labels.max() + 1, [Objective(_L2)], seed, units
    )
    return Answers(logits.argmax(1).numpy() == labels)


def _in_labels_codes(guesses: np.ndarray, truth: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`truth` and `labels` code the same rows' classes, and `guesses` are coded as the first."""
    return pd.Series(guesses).map(dict(zip(truth, labels, strict=True))).fillna(-1).to_numpy(int)


def of_logits(
    logits: np.ndarray, outputs: Sequence[str], texts: pd.Series, labels: np.ndarray
) -> Answers:
    """`outputs` names the logits' columns, as `texts` spell each row's class."""
    truth = pd.Index(outputs).get_indexer(texts)
    guesses = _in_labels_codes(logits.argmax(1), truth, labels)
    if (guesses < 0).mean() > 0.5:
        raise InputError(
            f"The model has {len(outputs):,} outputs, and mostly answers with one that is no class "
            f"of the data ({some(sorted(set(texts)))}). Check that it was trained on these classes."
        )
    return Answers(logits.argmax(1) == truth, guesses, margins(logits, truth))


def of_column(
    table: UserTable,
    label: str,
    column: str,
    labels: np.ndarray,
    notes: list[str],
    is_score: bool = False,
    positive: object = None,
    threshold: float | None = None,
) -> Answers:
    """From predicted classes or scores, read as `audit` reads them."""
    said: list[str] = []
    classes = predictions.classes_of([table], label, [] if is_score else [column], said, False)
    lead = None
    if is_score:
        if len(classes.names) != 2:
            raise InputError(
                f"{option('score')} tells two classes apart, but {quoted(label)} has "
                f"{len(classes.names):,}. Name the predicted classes with {option('prediction')}."
            )
        classes = replace(
            classes, positive=predictions.positive_class(classes.names, positive, True)
        )
        classes = predictions.with_scores(classes, table, [column], said)
        classes = predictions.decided(classes, threshold, None, said)
        lead = np.where(classes.labels[0] == classes.positive, 1, -1) * classes.scores[column]
    notes += [note for note in said if note not in notes]
    guesses, truth = classes.predicted[column], classes.labels[0]
    return Answers(guesses == truth, _in_labels_codes(guesses, truth, labels), lead)
