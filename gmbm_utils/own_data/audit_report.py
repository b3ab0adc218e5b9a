"""The scores of one or more models, as a dictionary, as text and as a web page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.table import Table
from gmbm_utils.metrics import Outcomes

_MOST_ROWS = 200  # of a group table; the worst groups come first
_ATTRIBUTE_METRICS = ("unbiased", "conflicting", "worst_group")


@dataclass(frozen=True)
class Audit:
    """The scores of one or more models on the same rows. `print` it, or call `to_dict`."""

    schema: Schema
    models: dict[str, Outcomes]
    remarks: tuple[str, ...] = ()

    @cached_property
    def _scores(self) -> dict[str, dict[str, Any]]:
        return {name: self._score(outcomes) for name, outcomes in self.models.items()}

    def _score(self, outcomes: Outcomes) -> dict[str, Any]:
        classes, sizes = len(np.unique(outcomes.labels)), self.schema.cardinalities

        def coverage(attributes: Sequence[int]) -> dict[str, int]:
            possible = classes * math.prod(sizes[j] for j in attributes)
            return {"cells": len(outcomes.cells(attributes)), "possible_cells": possible}

        scores = {"n": len(outcomes.labels), **outcomes.summary(), **coverage(range(len(sizes)))}
        attributes = {
            a: outcomes.attribute(j) | coverage([j]) for j, a in enumerate(self.schema.attributes)
        }
        if outcomes.train_labels is None:
            return scores | {"attributes": attributes}
        return scores | {
            "attributes": attributes,
            "maba": {c: outcomes.maba(c) for c in ("paper", "release")},
        }

    def changes(self) -> dict[str, dict[str, dict[str, float]]]:
        """Per later model and attribute: its scores less the first model's."""
        (_, first), *later = self._scores.items()
        return {
            name: {
                attribute: {
                    m: scores[m] - first["attributes"][attribute][m] for m in _ATTRIBUTE_METRICS
                }
                for attribute, scores in other["attributes"].items()
            }
            for name, other in later
        }

    def notes(self) -> list[str]:
        first, scores = next(iter(self.models.values())), next(iter(self._scores.values()))
        notes = list(self.remarks)
        for name, outcomes in self.models.items():
            if len(only := np.unique(outcomes.predictions)) == 1:
                notes.append(
                    f"Warning: '{name}' only ever predicts '{self.schema.classes[only[0]]}'."
                )
        if scores["cells"] < scores["possible_cells"]:
            notes.append(
                f"{scores['cells']:,} of {scores['possible_cells']:,} cells have rows. Empty "
                "cells are left out."
            )
        if first.train_labels is None:
            notes.append(
                "Conflicting cells were judged from the audited rows. Give --train to use the "
                "training data, and for MABA."
            )
        if len(first.subsets[-1]) < len(self.schema.attributes):
            notes.append(
                f"SBA and MABA cover combinations of at most {first.max_order} attributes."
            )
        for name, attributes in self.changes().items():
            better, worse = (
                [a for a, c in attributes.items() if sign * c["unbiased"] > 0] for sign in (1, -1)
            )
            if better and worse:
                notes.append(
                    f"Warning: '{name}' raised unbiased accuracy for {', '.join(better)} but "
                    f"lowered it for {', '.join(worse)}. See whether the intervals overlap."
                )
        return notes

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. The top level describes the first model; undefined is None."""
        report = {"format_version": 1, **next(iter(self._scores.values())), "notes": self.notes()}
        if len(self.models) > 1:
            report |= {"models": self._scores, "changes": self.changes()}
        return _plain(report)

    def summary(self) -> Table:
        rows = {name: _summary_column(scores) for name, scores in self._scores.items()}
        frame = pd.DataFrame(rows)
        for name, attributes in self.changes().items():
            change = {
                f"{a}: {m.replace('_', ' ')}": _show(x, "+.1f")
                for a, c in attributes.items()
                for m, x in c.items()
            }
            frame[f"change with {name}"] = pd.Series(change).reindex(frame.index, fill_value="")
        n = next(iter(self._scores.values()))["n"]
        caption = (
            f"'{self.schema.target}' on N = {n:,} rows, in percent or points, with 95% intervals"
        )
        return Table(caption, frame.rename_axis("Metric").reset_index(allow_duplicates=True))

    def groups(
        self, model: str, attributes: Sequence[int] | None = None, most: int = _MOST_ROWS
    ) -> Table:
        """Accuracy by cell, worst first: of the joint cells, or of some attributes' by number."""
        attributes = range(len(self.schema.attributes)) if attributes is None else attributes
        every = self.models[model].cells(attributes)
        rows = [
            [
                self.schema.classes[cell["label"]],
                *(self.schema.values[j][cell[f"value_{j}"]] for j in attributes),
                f"{cell['n']:,}",
                f"{cell['accuracy']:.1f}",
                f"[{cell['low']:.1f}, {cell['high']:.1f}]",
                "yes" if cell["conflicting"] else "no",
            ]
            for cell in every.nsmallest(most, "accuracy").to_dict("records")
        ]
        names = [self.schema.attributes[j] for j in attributes]
        header = [self.schema.target, *names, "n", "Accuracy", "95% interval", "Conflicting"]
        shown = f" (the worst {most} of {len(every):,} cells)" if len(every) > most else ""
        return Table(
            f"{model}: accuracy by {' and '.join(names)}{shown}", pd.DataFrame(rows, columns=header)
        )

    def drivers(self, model: str, most: int = 10) -> Table:
        """The cells that add most to SBA."""
        outcomes, schema = self.models[model], self.schema
        pairs = outcomes.pairs.assign(size=outcomes.pairs["scaled_gap"].abs())
        rows = [
            [
                ", ".join(
                    f"{schema.attributes[j]} = {schema.values[j][v]}"
                    for j, v in outcomes.member(p.subset, p.row).items()
                ),
                schema.classes[p.label],
                *(f"{count:,.0f}" for count in (p.n, p.actual, p.predicted)),
                f"{p.gap:+.1f}",
                f"{p.size / pairs['size'].sum():.0%}",
            ]
            for p in pairs[pairs["size"] > 0].nlargest(most, "size").itertuples()
        ]
        header = ["Among", "Class", "Rows", "Actual", "Predicted", "Gap (points)", "Share of SBA"]
        return Table(f"{model}: the cells that drive SBA", pd.DataFrame(rows, columns=header))

    def __str__(self) -> str:
        parts = [
            self.summary(),
            *(self.groups(name, most=8) for name in self.models),
            "\n".join(self.notes()),
        ]
        return "\n\n".join(map(str, parts)).rstrip()

    def to_html(self) -> str:
        """A page with no script and no outside file."""
        from jinja2 import Environment

        k = len(self.schema.attributes)
        views = [[j] for j in range(k)] + [list(range(k))] * (k > 1)
        sections = {"Summary": [self.summary()]} | {
            f"Model: {name}": [*(self.groups(name, view) for view in views), self.drivers(name)]
            for name in self.models
        }
        template = Path(__file__).with_name("audit.html.jinja").read_text(encoding="utf-8")
        page = Environment(autoescape=True, trim_blocks=True).from_string(template)
        return page.render(target=self.schema.target, notes=self.notes(), sections=sections)


def _show(value: float, style: str = ".1f") -> str:
    return "undefined" if math.isnan(value) else format(value, style)


def _summary_column(scores: dict[str, Any]) -> dict[str, str]:
    column = {
        "Accuracy": _show(scores["accuracy"]),
        "Worst joint group": _show(scores["worst_group"]),
    }
    for attribute, values in scores["attributes"].items():
        for metric in _ATTRIBUTE_METRICS:
            low, high = (values.get(f"{metric}_{end}", math.nan) for end in ("low", "high"))
            interval = "" if math.isnan(low) else f" [{low:.1f}, {high:.1f}]"
            column[f"{attribute}: {metric.replace('_', ' ')}"] = _show(values[metric]) + interval
    titles = {
        "sba": "SBA (shrinks with N)",
        "sba_variance": "SBA variance",
        "mean_gap": "Mean gap (size-free)",
    }
    column |= {title: _show(scores[name], ".4g") for name, title in titles.items()}
    for convention, variants in scores.get("maba", {}).items():
        column |= {
            f"MABA ({convention}), {n.replace('_', ' ')}": _show(x, ".4g")
            for n, x in variants.items()
        }
    return column


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    return value
