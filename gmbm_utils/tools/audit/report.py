"""An audit: the scores of one or more models, as a dictionary, as text and as a web page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import Level, Note, level_of, note, quote, some
from gmbm_utils.engine.core.table import Table
from gmbm_utils.errors import short
from gmbm_utils.metrics import Outcomes
from gmbm_utils.tools.audit import audit_text, cautions, release_text, tables
from gmbm_utils.tools.audit.chart import curves, group_chart
from gmbm_utils.tools.audit.comparison import Comparison
from gmbm_utils.tools.audit.figures import shown
from gmbm_utils.tools.audit.gate import Gate
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.scores import Target
from gmbm_utils.tools.audit.tables import ATTRIBUTE_METRICS, MOST_ROWS
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.output import web

_MOST_PICTURES = 16
_OURS = "this model"  # a method's name, such as auto, would read as a puzzle
_FIGURES = ("All rows", "Mean over groups", "Worst group")
_TONES = {
    **dict.fromkeys(("pass", "can-replace", "even"), "good"),
    **dict.fromkeys(("fail", "worse", "difference", "none_right", "no_skill"), "bad"),
    **dict.fromkeys(("trade-off", "better", "at_threshold"), "mixed"),
}


@dataclass(frozen=True)
class Audit:
    """The scores of one or more models on the same rows. Print it, or show it in a notebook.

    Each finding, warning and note is text, with a `kind`, a `level`, a `headline`, a `body`
    and the `facts` behind it. Decide by those, never by the wording.

    Attributes
    ----------
    gate : dict or None
        With a floor or a margin: its `verdict` is "pass", "fail" or "undecided".

    Examples
    --------
    >>> import pandas as pd
    >>> from gmbm_utils import audit
    >>> rows = pd.DataFrame({"y": [0, 0, 1, 1] * 10, "guess": [0, 1, 1, 1] * 10})
    >>> result = audit(rows.assign(site=list("ab") * 20), "y", "guess", bias="site")
    >>> result.findings()[0].kind
    'difference'
    """

    schema: Schema
    models: dict[str, Outcomes]
    remarks: tuple[str, ...] = ()
    subjects: np.ndarray | None = None
    positive: int | None = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    pictures: Data | None = None  # the audited rows, if their images are to be shown
    headline: str | None = None  # the model that is spoken of, if it is ours
    opening: tuple[str, ...] = ()  # for a model of ours: its verdict, and what follows that
    closing: str = ""  # and its next step
    beside: tuple[Table, ...] = ()  # on how the model was trained
    surroundings: tuple[dict[str, str], ...] = ()  # pictures of what a model of ours passes over
    multi_label: bool = False
    unspoken: tuple[str, ...] = ()  # models that only the JSON report holds
    target: Target | None = None  # which the threshold was chosen for
    rules: Gate = Gate()
    command: str = ""  # that classifies new images with a model of ours

    @cached_property
    def scored(self) -> dict[str, ModelScores]:
        return {
            name: ModelScores(
                *(self.schema, x, self.subjects, self.positive, self.scores.get(name)),
                multi_label=self.multi_label,
            )
            for name, x in self.models.items()
        }

    @property
    def _models(self) -> dict[str, ModelScores]:
        return {name: model for name, model in self.scored.items() if name not in self.unspoken}

    @property
    def _first(self) -> str:
        return next(iter(self.models))

    @property
    def name(self) -> str:
        """The model that the words are about: in a comparison, the newest."""
        return self.headline or list(self.models)[-1]

    @property
    def main(self) -> ModelScores:
        return self.scored[self.name]

    @cached_property
    def against_first(self) -> dict[str, Comparison]:
        (_, first), *later = self.scored.items()
        return {name: Comparison(first, model, len(later)) for name, model in later}

    @property
    def comparisons(self) -> dict[str, dict[str, Any]]:
        """Per later model: its paired changes from the first."""
        return {name: compared.summary for name, compared in self.against_first.items()}

    @property
    def _changes_told(self) -> dict[str, dict[str, Any]]:
        return {} if self._first in self.unspoken else self.comparisons

    def changes(self) -> dict[str, dict[str, dict[str, float]]]:
        """Per later model and attribute: its scores less the first model's."""
        (_, first), *later = ((n, m.summary["attributes"]) for n, m in self.scored.items())
        return {
            name: {a: {m: x[m] - first[a][m] for m in ATTRIBUTE_METRICS} for a, x in other.items()}
            for name, other in later
        }

    @cached_property
    def gate(self) -> dict[str, Any] | None:
        """The gate's result, given a floor or a margin: "pass", "fail" or "undecided"."""
        return self.rules.decide(Comparison(self.scored[self._first], self.main))

    @cached_property
    def _story(self) -> tuple[list[str], str]:
        """The answer to the question that was asked, then the evidence; and the next step."""
        name = _OURS if self.headline else quote(self.name)
        first, schema = quote(self._first), self.schema
        lines = audit_text.verdicts(self.main, name, self.target)
        step = audit_text.next_step(lines[0], self.main.summary["hidden"], schema)
        if (change := self._changes_told.get(self.name)) and self.headline:
            lines += release_text.group_changes(name, schema, change)
        elif change:
            lines = release_text.compared(name, first, schema, change) + lines
            step = release_text.next_step(name, first, schema, change)
        if self.gate:
            lines.insert(0, release_text.gate(name, schema, self.gate))
            step = release_text.gate_step(name, schema, self.gate)
        lines += audit_text.details(self.main)
        for other, found in self._changes_told.items():
            if other != self.name and not self.headline:
                lines += release_text.compared(quote(other), first, schema, found)
        return [*self.opening, *map(_capitalise, lines)], self.closing or step

    def findings(self) -> list[str]:
        """Give the answer in a few sentences. The first is the verdict."""
        return list(self._story[0])

    def next_step(self) -> str:
        """Say what to do next, in one sentence."""
        return self._story[1]

    @cached_property
    def _cautions(self) -> list[Note]:
        spoken = {self.name: self.main} if self.headline else self._models
        return cautions.cautions(spoken, self.main, self._changes_told)

    def notes(self) -> list[str]:
        """List all that was noted about the input and the metrics."""
        return [*self.remarks, *self._cautions]

    def _at(self, level: Level) -> list[str]:
        return [note for note in self.notes() if level_of(note) is level]

    def warnings(self) -> list[str]:
        """List the notes that bear on the findings."""
        return self._at(Level.WARNING)

    def _readings(self) -> list[str]:
        return [*cautions.readings(self.main), *self._at(Level.CAUTION)]

    def to_dict(self) -> dict[str, Any]:
        """Give what `--json` prints. The top level describes one model, and unknown is None."""
        top = self.scored[self.headline or self._first]
        report = {"format_version": 1, **top.summary, "notes": self.notes()}
        report |= {"findings": self.findings(), "next_step": self.next_step()}
        if self.gate:
            report["gate"] = self.gate
        if self.comparisons:
            report["models"] = {name: model.summary for name, model in self.scored.items()}
            report |= {"changes": self.changes(), "comparisons": self.comparisons}
        return plain(report)

    def summary(self, brief: bool = False) -> Table:
        """Tabulate every metric of every model or, if `brief`, the main ones."""
        changes = {} if brief else {name: self.changes()[name] for name in self._changes_told}
        return tables.summary(self._models, changes, brief)

    def papers_scores(self) -> Table | None:
        """Tabulate the four scores that the GMBM paper reports. They need attributes."""
        return tables.papers_scores(self._models) if self.schema.attributes else None

    def groups(
        self, model: str, attributes: Sequence[int] | None = None, most: int = MOST_ROWS
    ) -> Table:
        """Tabulate a model's `most` worst cells: joint ones, or some `attributes`' by number."""
        scores = self.scored[model]
        return tables.groups(
            model, scores, scores.joint if attributes is None else attributes, most
        )

    def drivers(self, model: str, most: int = 10) -> Table:
        """Tabulate the `most` cells that add most to a model's SBA."""
        return tables.drivers(model, self.scored[model], most)

    def __str__(self) -> str:
        parts: list[object] = ["\n".join(self.findings() + self.warnings())]
        parts.append(tables.worst_groups(self.name, self.main))
        if self.main.scores is not None and self.schema.attributes:
            parts.append(tables.rates(self.name, self.main, 12))
        on_metrics = cautions.metric_cautions(self.main)  # the page and the JSON have those
        notes = [note for note in self._at(Level.NOTE) if note not in on_metrics]
        parts += [self.summary(brief=True), "\n".join(notes)]
        return "\n\n".join(map(str, filter(None, [*parts, self.next_step()])))

    def __repr__(self) -> str:
        return str(self)

    def to_latex(self) -> str:
        """Tabulate every group's accuracy in LaTeX, with a column for each model."""
        return tables.side_by_side(self._models, self.main).to_latex()

    @property
    def _title(self) -> str:
        classes, attributes = self.schema.classes, self.schema.attributes
        between = " or ".join(map(short, classes)) if len(classes) == 2 else some(classes, 4)
        target = "" if self.schema.target == "label" else f"{short(self.schema.target)}: "
        return f"{target}{between}" + (f", by {some(attributes)}" if attributes else "")

    def _box(self) -> dict[str, Any]:
        """The verdict, its colour and three figures, all from the rows that it rests on."""
        lead, *rest = self.findings()
        lead = lead if isinstance(lead, Note) else note("opening", lead)
        found = (
            lead.facts["found"] if lead.kind == "decision" else self._changes_told.get(self.name)
        )
        scores = self.main.summary
        figures = [[scores[name]] for name in ("accuracy", "group_mean", "worst_group")]
        state = "unsure" if lead.facts.get("small") else lead.kind
        if found:
            pairs = found["overall"]["accuracy"], found["overall"]["groups"], found["worst_group"]
            figures = [[pair["before"], pair["after"]] for pair in pairs]
            is_clean = found["can_replace"] and not found["small_fall"]
            state = "can-replace" if is_clean else found["decision"]
        return {
            "lead": lead,
            "rest": rest,
            "tone": _TONES.get(self.gate["verdict"] if self.gate else state, "unsure"),
            "figures": {
                title: list(map(shown, values))
                for title, values in zip(_FIGURES, figures, strict=True)
                if not math.isnan(values[-1])
            },
        }

    def to_html(self) -> str:
        """Make a web page that needs no other file."""
        return web.page(self._title, self._repr_html_())

    def _repr_html_(self) -> str:
        return web.render(
            "audit",
            title=self._title,
            box=self._box(),
            command=self.command,
            fairness=tables.fairness(self._models),
            next_step=self.next_step(),
            notes=self.notes(),
            warnings=self.warnings(),
            readings=self._readings(),
            models=list(self._models),
            chart=group_chart(self.main, list(self._models.values()), self._failing()),
            curves=curves(self.main),
            gallery=self._gallery(),
            surroundings=self.surroundings,
            sections=self._sections(),
        )

    def _failing(self) -> list[dict[str, Any]]:
        fallen = self._changes_told.get(self.name, {}).get("surely_worse", [])
        return [*self.main.summary["differences"], *self.main.summary["weak_classes"], *fallen]

    def _gallery(self) -> dict[str, Any] | None:
        if self.pictures is None:
            return None
        main = self.main
        rows = main.worst_rows()
        errors = rows[~main.correct[rows]]
        if main.scores is not None:  # the most confident first
            sign = np.where(main.outcomes.labels[errors] == self.positive, 1, -1)
            errors = errors[np.argsort(sign * main.scores[errors], kind="stable")]
        if not len(errors):
            return None
        first = errors[:_MOST_PICTURES]
        worst = self.pictures.take(first)
        names, paths = worst.image_names, worst.paths
        pictures = [
            {"name": name, "predicted": self.schema.classes[code], **thumbnail}
            for name, code, thumbnail in zip(
                names, main.outcomes.predictions[first], web.thumbnails(paths), strict=True
            )
        ]
        return {"errors": len(errors), "pictures": pictures}

    def _sections(self) -> dict[str, list[Table]]:
        models, joint = self._models, self.main.joint
        compared, first = self._changes_told.items(), self._first
        has_rates = self.positive is not None
        sections = {
            "Every group": [
                *tables.findings(self.name, self.main, self._changes_told),
                *(tables.changes(name, first, self.schema, found) for name, found in compared),
                *(self.groups(name) for name in models),
                *(self.groups(name, [j]) for j in joint for name in models if len(joint) > 1),
                *(self.groups(name, ()) for name in models if joint),
            ],
            "Rates by attribute value": [
                *(tables.rates(*each) for each in models.items()),
                *(tables.rate_changes(name, first, x) for name, x in compared if has_rates),
                *(tables.confusion(*each) for each in models.items() if has_rates),
                *(tables.calibration(*x) for x in models.items() if "calibration" in x[1].summary),
            ],
            "How it was trained": list(self.beside),
            "Every metric": [self.summary(), *(self.drivers(name) for name in models if joint)],
        }
        return {heading: found for heading, found in sections.items() if found}


def _capitalise(line: Note) -> Note:
    if not line.startswith(_OURS):
        return line
    return note(line.kind, ("T" + line.headline[1:], line.body), line.level, **line.facts)


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value.item() if isinstance(value, np.generic) else value
