"""`gmbm audit`: the paper's metrics for any model's predictions. It never imports PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.settings import check_whole
from gmbm_utils.metrics import Outcomes, attribute_subsets
from gmbm_utils.own_data.audit_report import Audit
from gmbm_utils.own_data.categories import (
    Bins,
    Coded,
    column_list,
    encode,
    encode_attributes,
    number,
)
from gmbm_utils.own_data.reader import Source, read_table


def audit(
    table: Source,
    label: str,
    prediction: str | Sequence[str],
    bias: str | Sequence[str],
    *,
    train: Source | None = None,
    max_order: int | None = None,
    bins: Bins | None = None,
    categorical: Sequence[str] = (),
    drop_blank: bool = False,
) -> Audit:
    """Score one or more prediction columns. Later ones are compared with the first.

    `train` holds the training labels and attributes: it adds MABA, and decides which cells
    are conflicting. `bins` maps a numeric attribute to a number of groups, or to their edges.
    """
    predictions, attributes = column_list(prediction, "prediction"), column_list(bias, "bias")
    if max_order is not None:
        check_whole("--max-order", max_order, 1)
    attribute_subsets(len(attributes), max_order)  # refuse before reading anything
    tables = [read_table(table, [label, *predictions, *attributes], drop_blank)]
    if train is not None:
        tables.append(read_table(train, [label, *attributes], drop_blank))
    notes = [note for read in tables for note in read.notes]

    columns = [read.frame[label] for read in tables] + [tables[0].frame[p] for p in predictions]
    classes = encode(label, columns, notes)
    biases, values = encode_attributes(tables, attributes, bins, categorical, notes)
    labels, predicted = classes.codes[: len(tables)], classes.codes[len(tables) :]
    for name, codes in zip(predictions, predicted, strict=True):
        notes += _check_predictions(f"{tables[0].name}: '{name}'", codes, labels, classes)
    training: tuple[Any, Any] = (None, None)
    if train is not None:
        training = labels[1], biases[1]
        both = (np.column_stack(pair).T for pair in zip(labels, biases, strict=True))
        for name, audited, trained in zip([label, *attributes], *both, strict=True):
            if not np.isin(audited, trained).any():
                raise InputError(
                    f"{tables[1].name}: '{name}' shares no value with the audited table. Write "
                    "both alike."
                )
    models = {
        name: Outcomes(labels[0], codes, biases[0], len(classes.names), *training, max_order)
        for name, codes in zip(predictions, predicted, strict=True)
    }
    return Audit(Schema(label, classes.names, tuple(attributes), values), models, tuple(notes))


def _check_predictions(
    where: str, codes: np.ndarray, labels: list[np.ndarray], classes: Coded
) -> list[str]:
    def examples(some: np.ndarray) -> str:
        return ", ".join(classes.names[code] for code in some[:4])

    given, known = np.unique(codes), np.unique(np.concatenate(labels))
    unknown = np.setdiff1d(given, known)
    if any((value := number(classes.names[code])) is not None and value % 1 for code in unknown):
        raise InputError(
            f"{where} holds scores ({examples(unknown)}). Turn them into predicted labels."
        )
    if len(unknown) == len(given):
        raise InputError(
            f"{where} ({examples(given)}) shares no value with the labels ({examples(known)}). "
            "Write both alike."
        )
    if len(unknown):
        return [f"Warning: {where} predicts values that are never labels: {examples(unknown)}."]
    return []
