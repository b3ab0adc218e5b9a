"""An audit: the scores of one or more models, as a dictionary, as text and as a web page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.table import Table
from gmbm_utils.metrics import Outcomes
from gmbm_utils.own_data.auditing.comparison import compare
from gmbm_utils.own_data.auditing.model_scores import ModelScores
from gmbm_utils.own_data.inputs import image_paths
from gmbm_utils.own_data.pages import audit_tables, audit_words, web
from gmbm_utils.own_data.pages.audit_tables import ATTRIBUTE_METRICS, MOST_ROWS

_MOST_PLOTTED = 16
_MOST_PICTURES = 16


@dataclass(frozen=True)
class Pictures:
    """Where each audited row's image is."""

    names: pd.Series
    folder: Path
    search: Sequence[Path] = ()


@dataclass(frozen=True)
class Audit:
    """The scores of one or more models on the same rows. `print` it, or call `to_dict`."""

    schema: Schema
    models: dict[str, Outcomes]
    remarks: tuple[str, ...] = ()
    subjects: np.ndarray | None = None
    positive: int | None = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    pictures: Pictures | None = None
    headline: str | None = None  # the model that the top level describes, if not the first
    opening: tuple[str, ...] = ()  # said before the findings
    beside: tuple[Table, ...] = ()  # on how the model was trained

    @cached_property
    def _models(self) -> dict[str, ModelScores]:
        return {
            name: ModelScores(self.schema, x, self.subjects, self.positive, self.scores.get(name))
            for name, x in self.models.items()
        }

    @property
    def _first(self) -> str:
        return next(iter(self.models))

    @property
    def _main(self) -> ModelScores:
        return self._models[self.headline or self._first]

    @cached_property
    def comparisons(self) -> dict[str, dict[str, Any]]:
        """Per later model: its paired changes from the first."""
        first, *later = self._models
        return {name: compare(self._models[first], self._models[name]) for name in later}

    def changes(self) -> dict[str, dict[str, dict[str, float]]]:
        """Per later model and attribute: its scores less the first model's."""
        (_, first), *later = ((n, m.summary["attributes"]) for n, m in self._models.items())
        return {
            name: {a: {m: x[m] - first[a][m] for m in ATTRIBUTE_METRICS} for a, x in other.items()}
            for name, other in later
        }

    def findings(self) -> list[str]:
        """The answer, in a few sentences."""
        name = self.headline or self._first
        lines = audit_words.findings(self._main, f" of '{name}'" if self.comparisons else "")
        for later, comparison in self.comparisons.items():
            lines += audit_words.compared(later, self._first, self._models[later], comparison)
        return [*self.opening, *lines]

    def notes(self) -> list[str]:
        return [*self.remarks, *audit_words.cautions(self._models, self.changes())]

    def warnings(self) -> list[str]:
        """Those that bear on the findings."""
        readings = self._readings()
        return [x for x in self.notes() if x.startswith("Warning") and x not in readings]

    def _readings(self) -> list[str]:
        cautions = audit_words.metric_cautions(self._models[self._first])
        return audit_words.readings(self._main) + [x for x in cautions if x.startswith("Warning")]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. The top level describes one model; undefined is None."""
        report = {"format_version": 1, **self._main.summary, "notes": self.notes()}
        if self.comparisons:
            report["models"] = {name: model.summary for name, model in self._models.items()}
            report |= {"changes": self.changes(), "comparisons": self.comparisons}
        return _plain(report)

    def summary(self, brief: bool = False) -> Table:
        """Every metric of every model or, if `brief`, the accuracies alone."""
        return audit_tables.summary(self._models, {} if brief else self.changes(), brief)

    def groups(
        self, model: str, attributes: Sequence[int] | None = None, most: int = MOST_ROWS
    ) -> Table:
        """Accuracy by cell, worst first: of the joint cells, or of some attributes' by number."""
        scores = self._models[model]
        return audit_tables.groups(
            model, scores, scores.joint if attributes is None else attributes, most
        )

    def drivers(self, model: str, most: int = 10) -> Table:
        """The cells that add most to SBA."""
        return audit_tables.drivers(model, self._models[model], most)

    def __str__(self) -> str:
        parts: list[object] = ["\n".join(self.findings() + self.warnings())]
        parts += [audit_tables.worst_groups(name, model) for name, model in self._models.items()]
        if self.positive is not None and self.schema.attributes:
            parts += [audit_tables.rates(name, model, 12) for name, model in self._models.items()]
        other = [note for note in self.notes() if not note.startswith("Warning")]
        parts += [self.summary(), "\n".join(self._readings() + other)]
        return "\n\n".join(map(str, parts)).rstrip()

    def __repr__(self) -> str:
        return str(self)

    def to_html(self) -> str:
        """A page that needs no other file."""
        return web.page(f"Bias audit: {self.schema.target}", self._repr_html_())

    def _repr_html_(self) -> str:
        return web.render(
            "audit",
            target=self.schema.target,
            findings=self.findings(),
            notes=self.notes(),
            warnings=self.warnings(),
            readings=self._readings(),
            models=list(self.models),
            plot=self._plot(),
            groups=len(self._main.ranked),
            gallery=self._gallery(),
            sections=self._sections(),
        )

    def _plot(self) -> list[dict[str, Any]]:
        """The worst groups and the best, each with every model's accuracy and interval."""
        main = self._main
        cells = main.ranked
        if len(cells) > _MOST_PLOTTED:
            cells = main.judged
        if len(cells) > _MOST_PLOTTED:
            cells = pd.concat([cells.head(_MOST_PLOTTED - 1), cells.tail(1)])
        return [
            {
                "name": audit_words.group_name(self.schema, main.named(cell)),
                "n": cell["n"],
                "too_small": cell["too_small"],
                "marks": [
                    model.cells(main.views[cell["view"]]).loc[cell["cell"]]
                    for model in self._models.values()
                ],
            }
            for cell in cells.to_dict("records")
        ]

    def _gallery(self) -> dict[str, Any] | None:
        if self.pictures is None:
            return None
        main = self._main
        rows = main.worst_rows()
        errors = rows[~main.correct[rows]]
        if main.scores is not None:  # the most confident first
            sign = np.where(main.outcomes.labels[errors] == self.positive, 1, -1)
            errors = errors[np.argsort(sign * main.scores[errors], kind="stable")]
        shown = errors[:_MOST_PICTURES]
        names = self.pictures.names.iloc[shown]
        paths = image_paths.locate(names, self.pictures.folder, self.pictures.search)
        pictures = [
            {"name": name, "predicted": self.schema.classes[code], **thumbnail}
            for name, code, thumbnail in zip(
                names, main.outcomes.predictions[shown], web.thumbnails(paths), strict=True
            )
        ]
        return {"errors": len(errors), "pictures": pictures}

    def _sections(self) -> dict[str, list[Table]]:
        models, joint = self._models, self._main.joint
        sections = {"Every metric": [self.summary()]}
        if self.beside:
            sections["How it was trained"] = list(self.beside)
        if self.comparisons:
            sections["Change in each group"] = [
                audit_tables.changes(name, self._first, self.schema, comparison)
                for name, comparison in self.comparisons.items()
            ]
        sections["Accuracy of every group"] = [self.groups(name) for name in models]
        if joint:
            sections["Rates by attribute value"] = [
                audit_tables.rates(name, model) for name, model in models.items()
            ]
            sections["Accuracy by class and one attribute"] = [
                self.groups(name, [j]) for j in joint for name in models
            ]
            sections["The cells that drive SBA"] = [self.drivers(name) for name in models]
        return sections


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value.item() if isinstance(value, np.generic) else value
