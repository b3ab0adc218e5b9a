"""`repair`: a copy of the user's own module that leans less on its shortcuts."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.core.console import show_progress
from gmbm_utils.core.dataset import Dataset, Split
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.images import cached_images
from gmbm_utils.core.settings import DINOV2, GIVEN_EMBEDDINGS, Network, check_choice, check_whole
from gmbm_utils.core.words import option, some
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.metrics import MOST_ATTRIBUTES, Outcomes
from gmbm_utils.own_data.auditing.groupings import Kind
from gmbm_utils.own_data.auditing.uncertainty import Groups, paired_change
from gmbm_utils.own_data.commands.fitting import chosen_method
from gmbm_utils.own_data.fitting import last_layer
from gmbm_utils.own_data.fitting.calibration import Goal
from gmbm_utils.own_data.fitting.fine_tuning import fine_tune
from gmbm_utils.own_data.fitting.plan import Plan
from gmbm_utils.own_data.fitting.trained import trained
from gmbm_utils.own_data.inputs import image_table, said
from gmbm_utils.own_data.inputs.categories import encode_subjects
from gmbm_utils.own_data.inputs.features import image_size, named_network
from gmbm_utils.own_data.inputs.held_data import Held, Spool, described, is_held
from gmbm_utils.own_data.inputs.image_dataset import to_dataset
from gmbm_utils.own_data.inputs.image_table import Columns
from gmbm_utils.own_data.inputs.options import TableOptions, check_types
from gmbm_utils.own_data.inputs.user_model import Preprocess, UserModel
from gmbm_utils.own_data.pages import repair_words
from gmbm_utils.own_data.pages.audit_report import Audit
from gmbm_utils.training.keys import one_request
from gmbm_utils.training.runs import Run

_log = logging.getLogger(__name__)
_OPTIONS = {"auto": {"candidates": "linear"}, "unlabelled": {}, "gmbm": {}}  # by method
_GOOD_ENOUGH = 90.0  # percent, as a mean over groups; from there on no other backbone is tried
_SAMPLED = 400  # training rows for that trial, shared among the groups, and half as many to score
_TRIAL_SIZE = 112


@dataclass(frozen=True)
class Repaired:
    """`before` audits the given module on held-out rows, and `after` compares `model` with it."""

    model: nn.Module
    before: Audit
    after: Audit
    findings: list[str]
    held_out: np.ndarray  # their places in the data

    def __str__(self) -> str:
        parts = ["\n".join(self.findings + self.after.warnings()), self.after.summary(brief=True)]
        return "\n\n".join(map(str, parts))

    def __repr__(self) -> str:
        return str(self)


@one_request()
def repair(
    model: nn.Module,
    data: Any,
    bias: Any = None,
    *,
    method: str | None = None,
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
) -> Repaired:
    """Refit a copy's last linear layer or, with `method="gmbm"`, fine-tune the whole copy.

    `data` yields (image, label), best of images that the model has never seen. `bias` holds one
    value a row, or several attributes. If the result is weak, `backbone` is tried beside it.
    """
    user = UserModel(model, preprocess, layer)
    if not is_held(data):
        raise InputError(
            f"{option('data')} takes a dataset that yields (image, label), not {described(data)}. "
            "For a folder of classes, use torchvision's ImageFolder."
        )
    held = Held(data, image, label)
    biases = held.biases(bias)
    split, subject = held.column(split, "split") or held.split, held.column(subject, "subject")
    check_types(locals() | {"model": ""})
    check_whole("seed", seed, 0)
    method = method or ("auto" if biases else "unlabelled")
    check_choice(option("method"), method, _OPTIONS)
    chosen_method(method, biases)
    is_tuned = method == "gmbm"
    if is_tuned and not held.is_indexed:
        raise InputError("Fine-tuning draws rows at random, so it needs a dataset with an index.")
    show_progress()
    user.check(held.first[held.image])
    network = Network(GIVEN_EMBEDDINGS, width=user.head.in_features)
    plan = Plan(method, network, 28, epochs, learning_rate, options=_OPTIONS[method])

    notes = [] if is_tuned else plan.unused()
    frame = held.table(notes, user.see, keep=False)
    columns = Columns(held.image, held.label, biases, split, subject, as_written=[held.label])
    every, columns, home = image_table.read(frame, columns)
    rows = image_table.checked_rows(
        every, columns, home, TableOptions(keep_blank=True), 28, user.features
    )
    names = user.classes(rows.table.frame[held.label], held.names(held.label), notes)
    dataset, checks = to_dataset(rows, columns, seed, blind=method == "unlabelled", validates=True)
    places = rows.table.frame.index.to_numpy() - 1
    outputs = _outputs(names, rows.table.frame[held.label], dataset)
    order = np.argsort(outputs)
    held_out = places[dataset.test.rows]
    was_right = user.logits.argmax(1)[places] == pd.Index(names).get_indexer(
        rows.table.frame[held.label]
    )
    notes += said.if_nearly_perfect(was_right)
    original = order[user.logits[held_out].argmax(1)]
    for note in notes + checks:
        _log.info("%s", note)

    if is_tuned:
        in_training = places[dataset.train.rows]
        fine_tune(
            user,
            dataset,
            lambda i: held.pictures(in_training[i]),
            outputs,
            epochs,
            learning_rate,
            seed,
        )
        answers = user.answers(
            held.pictures(part) for part in np.array_split(held_out, len(held_out) // 32 + 1)
        )
        done = [repair_words.fine_tuned()]
    else:
        run = _fitted(plan, dataset, seed)
        features = dataset.images.array
        last_layer.rewrite(user.head, run.classifier().head, order, features[dataset.train.rows])
        answers = user.answers_from(features[dataset.test.rows])
        done = [repair_words.refitted(str(user.layer), method), *run.record["findings"]["notes"]]
    subjects = encode_subjects(rows.table.frame[subject]) if subject else None
    audited = _Audited(dataset, tuple(notes + checks), subjects)
    after = audited(dataset.test, original=original, repaired=order[answers])
    findings = [_outcome(after), *done]
    if (score := after.main.summary["group_mean"]) < _GOOD_ENOUGH:
        try:
            findings.append(_trial(backbone, audited, held, places, order[answers], seed))
        except InputError as error:
            findings.append(repair_words.features_doubted(score, str(error)))
    for ours, theirs in zip(user.module.modules(), model.modules(), strict=True):
        ours.training = theirs.training
    before = audited(dataset.test, original=original)
    return Repaired(user.module, before, after, findings, np.sort(held_out))


def _outputs(names: list[str], labels: pd.Series, dataset: Dataset) -> np.ndarray:
    """The model's output for each of the dataset's classes."""
    train = dataset.train
    _, first = np.unique(train.labels, return_index=True)
    outputs = pd.Index(names).get_indexer(labels.iloc[train.rows[first]])
    if lacking := [name for i, name in enumerate(names) if i not in outputs]:
        raise InputError(
            f"The model has {len(names):,} outputs, but the training rows have no image of "
            f"{some(lacking)}. Its last layer is refitted whole, so it needs some of every class."
        )
    return outputs


def _fitted(plan: Plan, dataset: Dataset, seed: int) -> Run:
    spec = plan.specs(len(dataset.train), seed)[plan.method]
    return trained(spec, dataset, Workspace.locate(), Goal()).run


@dataclass(frozen=True)
class _Audited:
    dataset: Dataset
    notes: tuple[str, ...]
    subjects: np.ndarray | None

    def __call__(self, rows: Split, **answers: np.ndarray) -> Audit:
        schema = self.dataset.schema
        models = {
            name: Outcomes(
                rows.labels,
                x,
                rows.biases,
                len(schema.classes),
                max_order=1 if len(schema.attributes) > MOST_ATTRIBUTES else None,
            )
            for name, x in answers.items()
        }
        subjects = None if self.subjects is None else self.subjects[rows.rows]
        headline = list(answers)[-1] if len(answers) > 1 else None
        return Audit(schema, models, self.notes, subjects, headline=headline)


def _outcome(audit: Audit) -> str:
    before, after = audit.to_dict()["models"].values()
    if not audit.schema.attributes:
        return repair_words.outcome_unseen(before["group_mean"], after["group_mean"], after["n"])
    gain = audit.comparisons[audit.name]["group_mean"]
    old, new = audit.models.values()
    patterns = audit.main.groups
    pools = [x.ids == 1 for x in patterns.every if x.kind is Kind.CONFLICTS]
    rows = np.any([np.zeros(len(patterns.sizes), bool), *pools], axis=0)[patterns.pattern_of]
    groups = Groups.one(len(rows), audit.subjects).take(rows)
    was_right, is_right = ((x.predictions == x.labels)[rows] for x in (old, new))
    change = paired_change(was_right, is_right, groups)
    return repair_words.outcome(gain, change.iloc[0].to_dict(), before, after)


def _trial(
    backbone: str | nn.Module | None,
    audited: _Audited,
    held: Held,
    places: np.ndarray,
    answers: np.ndarray,
    seed: int,
) -> str:
    """Whether a head on a general backbone, from a few rows of each group, beats the repair."""
    if backbone is None or not held.is_indexed:
        raise InputError("it needs a backbone, and a dataset with an index.")
    dataset = audited.dataset

    def some_of_each(split: Split, total: int) -> np.ndarray:
        groups = pd.Series(split.groups()).sample(frac=1, random_state=seed % 2**32)
        return np.sort(groups.groupby(groups).head(max(total // groups.nunique(), 10)).index)

    scored = some_of_each(dataset.test, _SAMPLED // 2)
    train, test = (
        dataset.train.take(some_of_each(dataset.train, _SAMPLED)),
        dataset.test.take(scored),
    )
    network = named_network(backbone)
    size = _TRIAL_SIZE if network.name == DINOV2 else image_size(network, None)
    spool, wanted = Spool([]), places[np.r_[train.rows, test.rows]]
    paths = [
        Path(str(x))
        for part in np.array_split(wanted, len(wanted) // 32 + 1)
        for x in spool(held.pictures(part))
    ]
    small = replace(
        dataset,
        images=cached_images(paths, size, Workspace.locate().cache),
        train=replace(train, rows=np.arange(len(train))),
        test=replace(test, rows=len(train) + np.arange(len(test))),
        validation=None,
    )
    method = "auto" if dataset.schema.attributes else "unlabelled"
    plan = Plan(method, network, size, options=_OPTIONS[method])
    audit = audited(
        test, repaired=answers[scored], general=_fitted(plan, small, seed)["predictions"]
    )
    own, other = (x["group_mean"] for x in audit.to_dict()["models"].values())
    gain = audit.comparisons[audit.name]["group_mean"]
    return repair_words.features_compared(network.name, own, other, gain)
