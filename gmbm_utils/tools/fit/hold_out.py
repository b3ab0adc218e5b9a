"""How a method does at a site that it never saw: it trains without each in turn."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gmbm_utils.engine.core.dataset import Dataset, Schema, Split
from gmbm_utils.engine.core.notes import plural, quote, some, warning
from gmbm_utils.errors import InputError, option
from gmbm_utils.metrics import UNKNOWN, Outcomes
from gmbm_utils.tools.data.attributes import encode_attribute
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.subjects import units
from gmbm_utils.tools.fit.trained import Trained

_log = logging.getLogger(__name__)
MOST_SITES = 30


@dataclass(frozen=True)
class HoldOut:
    """The datasets that each leave one site out.

    `schema` has the sites as its one attribute, and each dataset tests on all rows of one.
    """

    schema: Schema
    datasets: dict[int, Dataset]

    @classmethod
    def of(cls, dataset: Dataset, data: Data) -> "HoldOut":
        name = str(data.roles.hold_out)
        is_binned = name in (data.reading.bins or ())
        reading = replace(data.reading, categorical=() if is_binned else name)
        coded = encode_attribute([replace(data.cells, notes=[])], name, reading)
        (sites,), values = coded.codes, coded.names
        every = dataset.train.joined(dataset.test)
        every = every.joined(dataset.validation) if dataset.validation else every
        present = np.setdiff1d(sites[every.rows], [UNKNOWN])
        if not 2 <= len(present) <= MOST_SITES:
            raise InputError(
                f"{option('hold_out')} needs from 2 to {MOST_SITES} values, but {quote(name)} has "
                f"{len(present):,}."
            )
        linked = units(list(data.links.values()))
        datasets = {}
        for site in present:
            # A subject who was seen at this site is left out at the others too.
            is_near = np.isin(linked, linked[sites == site])

            def elsewhere(split: Split, is_near: np.ndarray = is_near) -> Split:
                return split.take(~is_near[split.rows])

            train, test = elsewhere(dataset.train), every.take(sites[every.rows] == site)
            where = f"{name} = {quote(values[site])}"
            if len(np.unique(train.labels)) < 2:
                raise InputError(
                    f"Without {where} and its subjects, under two classes are left to train on. "
                    f"{option('hold_out')} needs classes that span the values."
                )
            is_learnt = np.isin(test.labels, train.labels)
            if absent := [dataset.schema.classes[y] for y in np.unique(test.labels[~is_learnt])]:
                text = (
                    f"without {where}, no training row is {some(map(quote, absent))}. So its "
                    f"score leaves out {plural((~is_learnt).sum(), 'such row')}."
                )
                data.notes.append(warning("class_at_one_site", text, site=where, classes=absent))
            if is_learnt.any():
                validation = (dataset.validation and elsewhere(dataset.validation)) or None
                test = test.take(is_learnt)
                datasets[site] = replace(
                    dataset, train=train, test=test, scored=None, validation=validation
                )
        if not datasets:
            raise InputError(
                f"No class spans two values of {quote(name)}, so none can be held out."
            )
        return cls(replace(dataset.schema, attributes=(name,), values=(values,)), datasets)

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([dataset.test.rows for dataset in self.datasets.values()])

    def outcomes(self, train: Callable[[Dataset], dict[str, Trained]]) -> dict[str, Outcomes]:
        """Each method's answers on every site, each from the model that never saw that site."""
        answers: dict[str, list[np.ndarray]] = {}
        for site, dataset in self.datasets.items():
            _log.info(
                "Without %s = %s:", self.schema.attributes[0], quote(self.schema.values[0][site])
            )
            for name, model in train(dataset).items():
                answers.setdefault(name, []).append(model.predictions)
        tests = [dataset.test for dataset in self.datasets.values()]
        labels = np.concatenate([test.labels for test in tests])
        sites = np.repeat(list(self.datasets), list(map(len, tests)))[:, None]
        classes = len(self.schema.classes)
        return {
            name: Outcomes(labels, np.concatenate(x), sites, classes) for name, x in answers.items()
        }
