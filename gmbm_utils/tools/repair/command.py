"""`repair`: a copy of the user's own module that leans less on its shortcuts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
import torch
from torch import nn

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.notes import some, unused_option
from gmbm_utils.engine.core.settings import DINOV2, GIVEN_EMBEDDINGS, Network, Option, check_whole
from gmbm_utils.engine.framework.heads import Head
from gmbm_utils.engine.training.keys import one_request
from gmbm_utils.errors import InputError, check_choice, option
from gmbm_utils.metrics import Outcomes, affordable_order
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.audit.comparison import Comparison
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.release_text import debiasing_verdict
from gmbm_utils.tools.audit.report import Audit
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.request import (
    Reading,
    ReadingOptionsButKeepBlank,
    Roles,
)
from gmbm_utils.tools.data.splitting import TEST, TRAIN
from gmbm_utils.tools.fit.plan import Plan, chosen_method
from gmbm_utils.tools.repair import repair_text
from gmbm_utils.tools.repair.fine_tuning import fine_tune
from gmbm_utils.tools.repair.refitting import for_equal_shares, general_answers, refit
from gmbm_utils.tools.repair.repaired import Repaired
from gmbm_utils.tools.user_model.classes import if_nearly_perfect, output_names
from gmbm_utils.tools.user_model.module import Preprocess, Seen, UserModel

_log = logging.getLogger(__name__)

_METHODS = ("auto", "unlabelled", "gmbm")
_GOOD_ENOUGH = 90.0  # percent, as a mean over groups; from there on no other backbone is tried
_CALIBRATION_FOLDS = 6  # fine-tuning leaves one of them out, to calibrate on


@one_request()
@command
def repair(
    model: nn.Module,
    data: Any,
    bias: Any = None,
    *,
    method: Literal["auto", "unlabelled", "gmbm"] | None = None,
    options: Mapping[str, Option] | None = None,
    classes: Sequence[object] | None = None,
    layer: str | None = None,
    preprocess: Preprocess | None = None,
    image: str = "image",
    label: Any = "label",
    split: Any = None,
    subject: Any = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    backbone: str | nn.Module | None = DINOV2,
    seed: int = 0,
    keep_blank: bool = True,
    **reading: Unpack[ReadingOptionsButKeepBlank],
) -> Repaired:
    """Make a copy of your model lean less on shortcuts, by refitting its last layer.

    Parameters
    ----------
    model : torch.nn.Module
        Your classifier. It is left as it is.
    data : dataset, path or DataFrame
        Images with classes, as `fit` takes them. It is best if the model has never seen them.
    bias : values for each row, DataFrame, or names of columns, optional
        The attributes that should not decide the class. With none, clusters of similar images
        stand for them.
    method : {"auto", "unlabelled", "gmbm"}, optional
        The default is "auto", or "unlabelled" with no attribute. "gmbm" fine-tunes every layer
        by the paper's first stage, and the last by its second.
    options : dict, optional
        With no attribute, {"price": P} sets the points that it may pay.
    classes : list, optional
        What your model's outputs mean, in order. The default is its own `config.id2label` or
        `classes`, or else the data's order. If another order fits far better, it is refused.
    layer : str, optional
        The last layer's name. By default it is the one that gives the outputs.
    preprocess : callable, optional
        From an image of the data to your model's input. Files are opened as PIL images.
    image : str
        The column of the images.
    label : str, or one value a row
        The column of the classes.
    split : str, or one value a row, optional
        The column that says which rows are the test. By default it is looked for, and "none"
        ignores it.
    subject : str, or one value a row, optional
        The column of patients or the like, whose rows stay together. By default it is looked
        for, and "none" ignores it.
    epochs : int, optional
        For "gmbm". The default is 3.
    learning_rate : float, optional
        For "gmbm". The default is 1e-4.
    backbone : str, module or None
        If the mean over groups stays under 90%, a head on this is tried on about 600 images,
        to tell whether your features hold too little of the class. None skips that.
    seed : int
        Of the folds and the training.
    keep_blank : bool
        Here it is on by default.
    **reading
        The options that say how a table is read.

    Returns
    -------
    Repaired
        Its `model` is the copy.

    Examples
    --------
    >>> import torch
    >>> images, labels = torch.rand(60, 3, 16, 16) / 2, torch.arange(60) % 2
    >>> images[labels == 1, 2] += 0.5  # the second class is blue
    >>> from gmbm_utils import repair
    >>> from torch import nn
    >>> model = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3, 2))
    >>> _ = model[2].weight.data.zero_()  # a model that only guesses
    >>> repaired = repair(model, (images, labels), bias=torch.arange(60) // 30, backbone=None)
    >>> torch.equal(repaired.model(images).argmax(1), labels)
    True
    """
    user = UserModel(model, preprocess, layer)
    source = list(data) if isinstance(data, Iterator) else data  # it is read twice
    roles = Roles.of(source, image, label, bias, split, subject)
    check_whole("seed", seed, 0)
    check_choice(option("method"), chosen_method(method, roles.biases), _METHODS)

    def watch(pictures: list[Any]) -> None:
        user.see(pictures)
        _ = user.head  # a model with no last layer is refused before the rest is read

    rows = training_rows.usable_rows(
        source, roles, Reading(keep_blank=keep_blank, **reading), watch=watch
    )
    chosen = chosen_method(method, rows.schema.attributes)
    is_tuned = chosen == "gmbm"
    if is_tuned and rows.held and not rows.held.can_draw_rows:
        raise InputError("Fine-tuning draws rows at random, so it needs a dataset with an index.")
    seen = user.seen_in(rows)
    plan = _refitting_plan(user, rows, options)
    if not is_tuned:
        rows.notes.extend(replace(plan, epochs=epochs, learning_rate=learning_rate).unused())
    names = output_names(user.module, seen.logits, rows, classes)
    answers = pd.Series(seen.logits.argmax(1), rows.places)

    assert seen.features is not None
    is_split_given = rows.parts is not None
    rows = rows.with_vectors(seen.features, seen.contents)
    rows = training_rows.split_up(rows, seed, is_blind=False)
    dataset = training_rows.as_dataset(rows)
    outputs = _outputs(names, rows)
    order = np.argsort(outputs)  # each output's class
    original = order[answers[rows.places]]
    rows.notes.extend(if_nearly_perfect(original == rows.labels))
    for line in rows.notes:
        _log.info("%s", line)

    tested = dataset.test.rows
    if is_tuned:
        head = _fine_tune_copy(user, rows, dataset, outputs, epochs, learning_rate, seed)
        done: list[str] = [repair_text.fine_tuned()]
    else:
        fitted = refit(plan, dataset, user.head, seed)
        head, done = fitted.head, [repair_text.refitted(user.head.name, chosen), *fitted.notes]
    repaired = np.zeros_like(original)
    repaired[tested] = _rewrite(user, head, outputs, rows, dataset, is_tuned)

    is_cross_fitted = not (is_tuned or is_split_given)
    judged = np.arange(len(rows)) if is_cross_fitted else tested
    if is_cross_fitted:
        _fill_in_other_quarters(repaired, plan, rows, user, seed)
    old, new = (_scores(rows.take(judged), each[judged]) for each in (original, repaired))
    compared = Comparison(old, new)
    evidence = compared.evidence(is_skewed_alike=not is_split_given)
    which = "rows, each scored by a refit that never saw it" if is_cross_fitted else "held-out rows"
    facts = rows.schema, compared.summary, evidence
    findings: list[str] = [
        *debiasing_verdict("the repaired copy", "your model", *facts, which),
        *done,
    ]
    if (score := evidence["groups"]["after"]) < _GOOD_ENOUGH and backbone is not None:
        findings.append(_doubt_features(score, backbone, plan, rows, dataset, repaired, seed))
    step = repair_text.next_step(evidence, chosen, 1 if is_split_given else len(judged) / len(rows))
    for ours, theirs in zip(user.module.modules(), model.modules(), strict=True):
        ours.training = theirs.training
    held_out = rows.take(tested)
    after = _audit(held_out, original=original[tested], repaired=repaired[tested])
    assert user.sample is not None
    return Repaired(
        user.module,
        list(map(str, names if classes is None else classes)),
        evidence["outcome"],
        _audit(held_out, original=original[tested]),
        replace(after, headline="repaired", opening=tuple(findings), closing=step),
        findings,
        step,
        np.sort(held_out.places),
        evidence,
        user.head.unlink,
        user.sample,
    )


def _refitting_plan(user: UserModel, rows: Data, options: Mapping[str, Option] | None) -> Plan:
    """Plan a linear head on the model's own features."""
    network = Network(GIVEN_EMBEDDINGS, width=user.head.width)
    plan = Plan("unlabelled", network, options=options or {})
    if not rows.schema.attributes:
        return plan
    if options:
        rows.notes.append(unused_option("options", "with attributes"))
    return Plan("auto", network, options={"candidates": "linear"})


def _rewrite(
    user: UserModel, head: Head, outputs: np.ndarray, rows: Data, dataset: Dataset, is_tuned: bool
) -> np.ndarray:
    """Put `head` into the copy, check the whole copy against it, and classify the test rows."""
    order, tested = np.argsort(outputs), dataset.test.rows
    user.rewrite(head.weight[order], head.bias[order])
    real = _run(user, rows, tested)
    features = real.features if is_tuned else dataset.images.array[tested]
    user.refuse_other_logits(real.logits[:, outputs], head(torch.from_numpy(np.asarray(features))))
    return order[real.logits.argmax(1)]


def _doubt_features(
    score: float,
    backbone: str | nn.Module,
    plan: Plan,
    rows: Data,
    dataset: Dataset,
    repaired: np.ndarray,
    seed: int,
) -> str:
    """Say whether a general backbone would do better, or why that could not be measured."""
    try:
        return _beside_general(backbone, plan, rows, dataset, repaired, seed)
    except InputError as error:
        return repair_text.features_doubted(score, str(error))


def _outputs(names: list[str], rows: Data) -> np.ndarray:
    """The model's output for each of the data's classes."""
    if lacking := [name for name in names if name not in rows.schema.classes]:
        raise InputError(
            f"The model has {len(names):,} outputs, but the training rows have no image of "
            f"{some(lacking)}. Its last layer is refitted whole, so it needs some of every class."
        )
    return pd.Index(names).get_indexer(rows.schema.classes)


def _run(user: UserModel, rows: Data, some_rows: np.ndarray) -> Seen:
    """Run the whole model on some rows' images, as they were given."""
    order = np.argsort(rows.places[some_rows])
    seen = user.outputs(rows.originals(some_rows[order]))
    if len(seen.logits) != len(order):
        raise InputError("The data cannot be read a second time. Give a dataset with an index.")
    return seen.take(np.argsort(order))


def _fine_tune_copy(
    user: UserModel,
    rows: Data,
    dataset: Dataset,
    outputs: np.ndarray,
    epochs: int | None,
    learning_rate: float | None,
    seed: int,
) -> Head:
    """Fine-tune the module, and return its last layer, calibrated."""
    is_spare = dataset.train.folds(_CALIBRATION_FOLDS, seed) == 0
    spare, train = dataset.train.take(is_spare), dataset.train.take(~is_spare)
    fine_tune(
        user,
        replace(dataset, train=train),
        lambda index: rows.originals(train.rows[index]),
        outputs,
        epochs,
        learning_rate,
        seed,
    )
    seen = _run(user, rows, spare.rows)
    weight, bias = (x.detach().cpu().float()[outputs] for x in user.head.read())
    head = for_equal_shares(Head(weight, bias), seen.logits[:, outputs], spare.labels)
    return Head(*user.head.as_it_can_hold(head.weight, head.bias, torch.tensor(seen.features)))


def _fill_in_other_quarters(
    answers: np.ndarray, plan: Plan, rows: Data, user: UserModel, seed: int
) -> None:
    """Cross-fit: answer each other quarter of the rows by a head from the remaining three."""
    quarters = training_rows.quarters(rows, seed, is_blind=False)
    assert rows.parts is not None and rows.vectors is not None
    for quarter in np.unique(quarters[rows.parts != TEST]):
        is_in = (quarters == quarter) & (rows.parts != TEST)
        dataset = training_rows.as_dataset(replace(rows, parts=np.where(is_in, TEST, TRAIN)))
        head = refit(plan, dataset, user.head, seed).head
        answers[is_in] = head(torch.from_numpy(rows.vectors[is_in])).argmax(1)


def _outcomes(rows: Data, answers: np.ndarray) -> Outcomes:
    order = affordable_order(len(rows.schema.attributes), len(rows))
    return Outcomes(rows.labels, answers, rows.biases, len(rows.schema.classes), max_order=order)


def _scores(rows: Data, answers: np.ndarray) -> ModelScores:
    return ModelScores(rows.schema, _outcomes(rows, answers), rows.subjects)


def _audit(rows: Data, **answers: np.ndarray) -> Audit:
    models = {name: _outcomes(rows, each) for name, each in answers.items()}
    return Audit(rows.schema, models, tuple(rows.notes), rows.subjects)


def _beside_general(
    backbone: str | nn.Module,
    plan: Plan,
    rows: Data,
    dataset: Dataset,
    repaired: np.ndarray,
    seed: int,
) -> str:
    """Say how the repair compares with a head on a general backbone."""
    places, general, name = general_answers(backbone, plan, rows, dataset, seed)
    scored = dataset.test.rows[places]
    own, other = (_scores(rows.take(scored), answers) for answers in (repaired[scored], general))
    gain = Comparison(own, other).summary["group_mean"]
    return repair_text.features_compared(name, gain["before"], gain["after"], gain)
