"""From a model's scores to its predicted classes."""

from dataclasses import replace

import numpy as np

from gmbm_utils.engine.core.words import note, quoted
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.audit.thresholds import Target
from gmbm_utils.tools.data.data import Data


def against_the_rest(data: Data, positive: int) -> tuple[Data, int]:
    """Scores tell one class from the rest, so every other class becomes one."""
    if len(data.schema.classes) == 2:
        return data, positive
    chosen = data.schema.classes[positive]
    text = f"The scores are judged as {quoted(chosen)} against all other classes together."
    data.notes.append(note("one_against_rest", text, positive=chosen))

    def recoded(codes: np.ndarray) -> np.ndarray:
        return (codes == positive).astype(np.int64)

    return replace(
        data,
        schema=replace(data.schema, classes=(f"not {chosen}", chosen)),
        labels=recoded(data.labels),
        predicted={name: recoded(codes) for name, codes in data.predicted.items()},
        training=data.training and replace(data.training, labels=recoded(data.training.labels)),
    ), 1


def refuse_confidences(data: Data) -> None:
    """The confidence in whichever class came first is never below an even share."""
    least = 1 / max(len(data.schema.classes), 2)
    for name, scores in data.scores.items():
        is_high = least <= scores.min() < scores.max() <= 1
        if is_high and np.ptp(data.labels) and not data.reading.is_as_written(name):
            raise InputError(
                f"{quoted(name)} is never below {least:.2g}, so it looks like the confidence in "
                "the predicted class, and not one class's probability. Audit the predicted classes "
                f"alone, with {option('prediction')}. If it is the positive class's score, pass "
                f"{option('as_written', [name])}."
            )


def decided(data: Data, positive: int, threshold: float | None, target: Target | None) -> Data:
    """With a predicted class, of two, for each score."""
    found = dict(data.predicted)
    truth = data.labels == positive
    cut: float | np.ndarray = 0.5 if threshold is None else threshold
    for name, scores in data.scores.items():
        if target:
            cut = target.cross_fitted(truth, scores, data.subjects)
            chosen = target.threshold(truth, scores)
            text = (
                f"For a {target.rate} of {100 * target.share:g}%, use {quoted(name)} with a "
                f"threshold of {chosen:g}. Here, each row was judged by a threshold that was "
                "chosen without it."
            )
            facts = {"model": name, "threshold": chosen, "rate": target.rate, "share": target.share}
            data.notes.append(note("threshold_chosen_here", text, **facts))
        elif threshold is None and not 0 <= scores.min() <= scores.max() <= 1:
            raise InputError(
                f"{quoted(name)} runs from {scores.min():g} to {scores.max():g}, so it is no "
                f"probability. Pass {option('threshold')} with 0 for logits, or 50 for percentages."
            )
        found[name] = np.where(scores >= cut, positive, 1 - positive)
    if not target:
        name = data.schema.classes[positive]
        text = f"A score of {cut:g} or more predicts {quoted(name)}."
        data.notes.append(note("threshold_used", text, threshold=cut, positive=name))
    return replace(data, predicted=found)
