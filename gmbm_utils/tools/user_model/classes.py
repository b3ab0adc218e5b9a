"""What a model's outputs mean."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import nn

from gmbm_utils.engine.core.notes import note, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import cross_counts
from gmbm_utils.tools.data.categories import value_key
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.user_model.module import unwrap_module

_FAR_BETTER = 0.4  # in the mean accuracy of the classes that would move
_SURE = 4.0  # deviations


def output_names(
    module: nn.Module, logits: np.ndarray, data: Data, given: Sequence[object] | None
) -> list[str]:
    """For each output, its class as the data spell it."""
    count, present = logits.shape[1], [data.schema.classes[y] for y in np.unique(data.labels)]
    stated = _own_names(module, count) if given is None else list(map(str, given))
    if stated and (len(set(stated)) != count or len(stated) != count):
        raise InputError(
            f"The model has {count:,} outputs, but {option('classes')} has {some(stated)}. Give a "
            "different name for each, in order."
        )
    if matched := _spelt_as(stated, present):
        return matched
    numbered = _spelt_as(list(map(str, range(count))), present)
    if stated and not numbered:
        raise InputError(
            f"The model's outputs are {some(stated)}, but the data's classes are {some(present)}. "
            f"Give {option('classes')} the data's name for each output, in order."
        )
    own_order = list(data.cells.stated.get(str(data.roles.label), ()))
    orders = [own_order, numbered, ["false", "true"]]
    names = next(filter(None, (_spelt_as(x, present) for x in orders if len(x) == count)), None)
    if names is None and len(present) == count and not all(map(str.isdigit, present)):
        names = sorted(present)
        text = f"The model's outputs were taken to be the classes in sorted order: {some(names)}."
        data.notes.append(note("outputs_named", text, names=names))
    if names is None:
        raise InputError(
            f"The model has {count:,} outputs, but the data's classes are {some(present)}. Name "
            f"each output's class, in order, with {option('classes')}."
        )
    truth = np.array([names.index(x) if x in names else -1 for x in data.schema.classes])
    _refuse_better_order(names, truth[data.labels], logits.argmax(1))
    return names


def _own_names(module: nn.Module, count: int) -> list[str]:
    module = unwrap_module(module)
    titles = getattr(getattr(module, "config", None), "id2label", None) or {}
    names = getattr(module, "classes", None)
    if not isinstance(names, list | tuple):
        names = [titles[key] for key in sorted(titles, key=int)]
    is_placeholder = all(name == f"LABEL_{i}" for i, name in enumerate(names))
    return [] if is_placeholder or len(set(names)) != count else list(map(str, names))


def _spelt_as(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """`names` in the spelling of the classes that are `present`. Empty unless it has them all."""
    spellings = {value_key(name): name for name in present}
    found = [name if name in present else spellings.get(value_key(name), name) for name in names]
    return found if set(present) <= set(found) and len(set(found)) == len(found) else []


def _refuse_better_order(names: list[str], truth: np.ndarray, answers: np.ndarray) -> None:
    counts = cross_counts(truth, answers, (len(names),) * 2)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    classes, outputs = linear_sum_assignment(shares + 1e-9 * np.eye(len(names)), maximize=True)
    moved = classes[(classes != outputs) & counts.any(1)]
    if not len(moved):
        return
    now, better = counts[moved, moved].sum(), counts[moved, outputs[moved]].sum()
    gain = (shares[moved, outputs[moved]] - shares[moved, moved]).mean()
    if gain >= _FAR_BETTER and better - now >= _SURE * np.sqrt(better + now):
        order = [names[i] for i in np.argsort(outputs)]
        raise InputError(
            f"The model is right on {np.trace(counts) / len(truth):.0%} of the rows, but on "
            f"{counts[classes, outputs].sum() / len(truth):.0%} with its classes in another order. "
            f"If that is what its outputs mean, pass `classes={order}`. If not, pass "
            f"`classes={names}`."
        )


def if_nearly_perfect(correct: np.ndarray) -> list[str]:
    errors, rows = int((~correct).sum()), len(correct)
    text = (
        f"the model gets only {errors:,} of these {rows:,} images wrong. If it was trained on "
        "them, they hide its failures: use images that it has never seen."
    )
    return (
        [warning("nearly_perfect", text, errors=errors, rows=rows)] if errors < rows / 200 else []
    )
