"""From a model's scores to its classes, by a threshold that is given or chosen for a rate."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gmbm_utils.engine.core.folds import stratified_folds
from gmbm_utils.engine.core.notes import note, quote
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.arguments import check_share
from gmbm_utils.tools.data.data import Data

_FOLDS = 10


@dataclass(frozen=True)
class Target:
    rate: Literal["sensitivity", "specificity"]
    share: float

    @classmethod
    def of(cls, sensitivity: float | None, specificity: float | None) -> "Target | None":
        check_share("sensitivity", sensitivity)
        check_share("specificity", specificity)
        if sensitivity is not None and specificity is not None:
            raise InputError(
                f"One threshold sets both {option('sensitivity')} and {option('specificity')}. "
                "Give one of them."
            )
        if sensitivity is not None:
            return cls("sensitivity", float(sensitivity))
        return None if specificity is None else cls("specificity", float(specificity))

    def check(self, truth: np.ndarray) -> None:
        """Refuse a share that too few rows can support.

        A new row falls beyond all of n earlier ones once in n + 1 times.
        """
        kind = "positive" if self.rate == "sensitivity" else "negative"
        rows = int(np.sum(truth == (kind == "positive")))
        if self.share > rows / (rows + 1):
            raise InputError(
                f"The threshold would be chosen on {rows:,} {kind} rows, which support a "
                f"{self.rate} of {math.floor(1000 * rows / (rows + 1)) / 1000:g} at most, and not "
                f"{self.share:g}. Lower {option(self.rate)}, or add {kind} rows."
            )

    def threshold(self, truth: np.ndarray, scores: np.ndarray) -> float:
        """Choose the threshold that, on average, just reaches the share on new rows."""
        is_positive = self.rate == "sensitivity"
        own = np.sort(scores[truth == is_positive])
        if not len(own):
            raise InputError(
                f"{option(self.rate)} needs rows of both classes, of several subjects."
            )
        kept = min(math.ceil(self.share * (len(own) + 1) - 1e-9), len(own))
        if is_positive:
            return float(own[-kept])
        higher = scores[scores > own[kept - 1]]
        return float(higher.min() if len(higher) else np.nextafter(own[-1], np.inf))

    def cross_fitted(
        self, truth: np.ndarray, scores: np.ndarray, subjects: np.ndarray | None
    ) -> np.ndarray:
        """Choose a threshold for each row without its fold."""
        self.check(truth)
        order = np.lexsort([scores, truth])  # so that the rows' order changes nothing
        folds = np.empty(len(order), np.int64)
        units = None if subjects is None else subjects[order]
        folds[order] = stratified_folds(truth[order], _FOLDS, 0, units)
        chosen = [self.threshold(truth[folds != k], scores[folds != k]) for k in range(_FOLDS)]
        return np.array(chosen)[folds]


def against_the_rest(data: Data, positive: int) -> tuple[Data, int]:
    """Join all classes but the positive one, which is all that a score tells apart."""
    if len(data.schema.classes) == 2:
        return data, positive
    chosen = data.schema.classes[positive]
    text = f"The scores are judged as {quote(chosen)} against all other classes together."
    data.notes.append(note("one_against_rest", text, positive=chosen))

    def recode(codes: np.ndarray) -> np.ndarray:
        return (codes == positive).astype(np.int64)

    return replace(
        data,
        schema=replace(data.schema, classes=(f"not {chosen}", chosen)),
        labels=recode(data.labels),
        predicted={name: recode(codes) for name, codes in data.predicted.items()},
        training=data.training and replace(data.training, labels=recode(data.training.labels)),
    ), 1


def refuse_confidences(data: Data) -> None:
    """Refuse a score that looks like the top class's confidence.

    The confidence in whichever class came first is never below an even share.
    """
    least = 1 / max(len(data.schema.classes), 2)
    for name, scores in data.scores.items():
        is_high = least <= scores.min() < scores.max() <= 1
        if is_high and np.ptp(data.labels) and not data.reading.is_as_written(name):
            raise InputError(
                f"{quote(name)} is never below {least:.2g}, so it looks like the confidence in "
                "the predicted class, and not one class's probability. Audit the predicted classes "
                f"alone, with {option('prediction')}. If it is the positive class's score, pass "
                f"{option('as_written', [name])}."
            )


def decided(data: Data, positive: int, threshold: float | None, target: Target | None) -> Data:
    """Turn each score into a predicted class, of two."""
    found = dict(data.predicted)
    truth = data.labels == positive
    cut: float | np.ndarray = 0.5 if threshold is None else threshold
    for name, scores in data.scores.items():
        if target:
            cut = target.cross_fitted(truth, scores, data.subjects)
            chosen = target.threshold(truth, scores)
            text = (
                f"For a {target.rate} of {100 * target.share:g}%, use {quote(name)} with a "
                f"threshold of {chosen:g}. Here, each row was judged by a threshold that was "
                "chosen without it."
            )
            facts = {"model": name, "threshold": chosen, "rate": target.rate, "share": target.share}
            data.notes.append(note("threshold_chosen_here", text, **facts))
        elif threshold is None and not 0 <= scores.min() <= scores.max() <= 1:
            raise InputError(
                f"{quote(name)} runs from {scores.min():g} to {scores.max():g}, so it is no "
                f"probability. Pass {option('threshold')} with 0 for logits, or 50 for percentages."
            )
        found[name] = np.where(scores >= cut, positive, 1 - positive)
    if not target:
        name = data.schema.classes[positive]
        text = f"A score of {cut:g} or more predicts {quote(name)}."
        data.notes.append(note("threshold_used", text, threshold=cut, positive=name))
    return replace(data, predicted=found)
