"""What `fit` says of its runs: the choice, the gain over ERM, and the held-out predictions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.notes import Note, plural, quote
from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.methods.auto import DROPPED
from gmbm_utils.metrics import Outcomes, affordable_order, mean_with_interval
from gmbm_utils.tools.audit.comparison import Outcome
from gmbm_utils.tools.audit.figures import change, metric
from gmbm_utils.tools.audit.model_scores import ModelScores, Skill
from gmbm_utils.tools.audit.release_text import debiasing_verdict
from gmbm_utils.tools.audit.report import Audit, plain
from gmbm_utils.tools.audit.scores import Target
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.request import NONE
from gmbm_utils.tools.data.tables import MODELS_TAG
from gmbm_utils.tools.fit import fit_text
from gmbm_utils.tools.fit.plan import BASELINE
from gmbm_utils.tools.fit.trained import Trained

_BY_SEED = {"accuracy": "Accuracy", "group_mean": "Mean over groups", "worst_group": "Worst group"}


def _title(candidate: str) -> str:
    """Give the title of one of `auto`'s candidates.

    `auto` adjusts by the attributes' joint prior, where the baseline takes them one by one.
    """
    is_joint = candidate == "logit-adjustment"
    return "Joint logit adjustment" if is_joint else METHODS[candidate].title


@dataclass(frozen=True)
class FitReport:
    models: dict[int, dict[str, Trained]]  # by seed, then by name. The first seed's is exported
    method: str
    dataset: Dataset
    tested: Data  # its test rows
    positive: int | None = None
    target: Target | None = None
    unseen: Audit | None = None  # of each site, by the models that were trained without it

    @property
    def _first(self) -> dict[str, Trained]:
        return next(iter(self.models.values()))

    @property
    def exported(self) -> Trained:
        return self._first[self.method]

    @property
    def decision(self) -> list[Note]:
        assert self.exported.model
        return fit_text.decided(self.exported.model.decision, self.dataset.schema.classes)

    @property
    def _findings(self) -> dict[str, Any]:
        return self.exported.run.record["findings"]

    @property
    def _is_plain(self) -> bool:
        """Whether the method found nothing to adjust for, and so is the baseline itself."""
        return not self._findings.get("adjusted", True)

    def _outcomes(self, model: Trained) -> Outcomes:
        train, test, schema = self.dataset.train, self.dataset.test, self.dataset.schema
        order = affordable_order(len(schema.attributes), len(train) + len(test))
        return Outcomes(
            test.labels,
            model.predictions,
            test.biases,
            len(schema.classes),
            train.labels,
            train.biases,
            order,
        )

    @cached_property
    def _bare_audit(self) -> Audit:
        models, positive = self._first, self.positive
        return Audit(
            self.dataset.schema,
            {name: self._outcomes(model) for name, model in models.items()},
            tuple(self.tested.notes),
            subjects=self.tested.subjects,
            positive=positive,
            scores={
                name: model.probabilities[:, positive]
                for name, model in models.items()
                if positive is not None
            },
            headline=self.method,
            target=self.target,
            unspoken=tuple(name for name in models if name != self.method and self._is_plain),
        )

    @cached_property
    def evidence(self) -> dict[str, Any] | None:
        """How it does against ERM, unless it is ERM."""
        if self.method == BASELINE or self._is_plain:
            return None
        return self._bare_audit.against_first[self.method].evidence(not self._is_split_given)

    @property
    def outcome(self) -> Outcome:
        return self.evidence["outcome"] if self.evidence else "unclear"

    @property
    def _is_split_given(self) -> bool:
        return self.tested.roles.split != NONE

    @cached_property
    def audit(self) -> Audit:
        opening = [*self._choice(), *fit_text.price_paid(self._findings), *self._findings["notes"]]
        if self.evidence:
            erm, found = "plain ERM (ordinary training)", self._bare_audit.comparisons
            facts = self.dataset.schema, found[self.method], self.evidence
            opening[:0] = debiasing_verdict("this model", erm, *facts, "held-out rows")
        if self.unseen:
            column = self.unseen.schema.attributes[0]
            opening.append(fit_text.at_unseen_sites(column, self.unseen.findings()[0]))
        tables = (*self._candidates(), *self._seed_table(), *self.site_table())
        tested, trained = len(self.dataset.test), len(self.dataset.train)
        share = 1 if self._is_split_given else tested / (tested + trained)
        step = fit_text.next_step(self.evidence, bool(self.dataset.schema.attributes), share)
        if self._bare_audit.main.skill not in (Skill.ABOVE_CHANCE, Skill.UNKNOWN):
            step = fit_text.only_guesses()
        return replace(self._bare_audit, opening=tuple(opening), closing=step, beside=tables)

    def _choice(self) -> list[str]:
        found = self._findings
        if "chosen" not in found:
            return []
        if self._is_plain:
            return [fit_text.kept_plain()]
        return [fit_text.chose(list(map(_title, self._chosen)))]

    @property
    def _chosen(self) -> list[str]:
        return self._findings.get("averaged", [self._findings["chosen"]])

    def site_table(self) -> list[Table]:
        if not self.unseen:
            return []
        (column,) = self.unseen.schema.attributes
        sites, names = self._sites, list(self.unseen.models)[::-1]
        rows = [
            [
                *(site["value"], f"{site['n']:,}"),
                *(
                    metric(site[name], score)
                    for name in names
                    for score in ("accuracy", "class_mean")
                ),
                *([change(site["change"])] if "change" in site else []),
            ]
            for site in sites
        ]
        header = [
            f"{name}: {score}" for name in names for score in ("accuracy", "mean over classes")
        ]
        frame = pd.DataFrame(
            rows, columns=[column, "n", *header, "Change in accuracy"][: len(rows[0])]
        )
        note = (
            "Each row comes from models that were trained without that value, and without its "
            "subjects. Each 95% interval is for its row alone. The exported model trained on all."
        )
        return [Table(f"Unseen values of {quote(column)}, in percent", frame, (note,))]

    @cached_property
    def _sites(self) -> list[dict[str, Any]]:
        assert self.unseen
        (column,), (values,) = self.unseen.schema.attributes, self.unseen.schema.values
        sites: dict[str, dict[str, Any]] = {}
        for name, outcomes in self.unseen.models.items():
            model = ModelScores(self.unseen.schema, outcomes, self.unseen.subjects)
            rates = model.summary["attributes"][column]["values"]
            for code, cells in model.cells([0]).groupby("value_0"):
                value = values[code]
                means = zip(
                    ("class_mean", "class_mean_low", "class_mean_high"),
                    mean_with_interval(cells),
                    strict=True,
                )
                site = sites.setdefault(value, {"value": value, "n": rates[value]["n"]})
                site[name] = rates[value] | dict(means)
        if found := self.unseen.comparisons.get(self.method):
            for value, site in sites.items():
                site["change"] = found["attributes"][column][value]["accuracy"]
        return list(sites.values())

    def _candidates(self) -> list[Table]:
        found = self._findings
        if "candidates" not in found:
            return []
        rows = [
            [
                *(_title(each["method"]), each["setting"]),
                # One fold's scores cannot be set beside those of all.
                *(
                    "–" if each["setting"] == DROPPED else f"{each[x]:.1f}"
                    for x in ("score", "accuracy")
                ),
                "chosen" if each["method"] in self._chosen else "",
            ]
            for each in found["candidates"]
        ]
        frame = pd.DataFrame(rows, columns=["Candidate", "Best setting", "Score", "Accuracy", ""])
        note = (
            "The score follows the accuracy of the worst quarter of the joint groups, with less "
            "weight on the very rare. It ranks the candidates, and is no forecast. The smallest "
            f"group has {plural(found['smallest_group'], 'row')}. No test row was used."
        )
        return [
            Table(f"Candidates on {found['validation_rows']:,} validation rows", frame, (note,))
        ]

    @cached_property
    def _by_seed(self) -> list[dict[str, Any]]:
        return [
            {"seed": seed, "method": name, **{metric: scores[metric] for metric in _BY_SEED}}
            for seed, models in self.models.items()
            for name, model in models.items()
            if (
                scores := pd.Series(self._outcomes(model).summary()).replace(np.nan, None).to_dict()
            )
        ]

    def _seed_table(self) -> list[Table]:
        if len(self.models) == 1:
            return []
        rows = [
            [
                name,
                *(
                    f"{each[m].astype(float).mean():.1f} ± {each[m].astype(float).std():.1f}"
                    for m in _BY_SEED
                ),
            ]
            for name, each in pd.DataFrame(self._by_seed).groupby("method", sort=False)
        ]
        frame = pd.DataFrame(rows, columns=["Method", *_BY_SEED.values()])
        note = "The split is the same for all. The first seed's model is exported, not the best."
        return [Table(f"Mean ± deviation over {len(self.models)} seeds", frame, (note,))]

    def to_dict(self) -> dict[str, Any]:
        """metrics.json, whose top level describes the exported model."""
        extra: dict[str, Any] = {
            "method": self.method,
            "outcome": self.outcome,
            "evidence": plain(self.evidence),
            "training": self._findings,
            "seeds": self._by_seed,
        }
        if self.unseen:
            extra["hold_out"] = {"sites": plain(self._sites), "audit": self.unseen.to_dict()}
        return self.audit.to_dict() | extra

    def predictions(self) -> pd.DataFrame:
        """The held-out rows in the table's order, in a form that `gmbm audit` reads."""
        data, schema = self.tested, self.dataset.schema
        classes = np.array(schema.classes)
        columns: dict[str, Any] = {"image": data.image_names}
        for name, model in self._first.items():
            title = "prediction" if name == self.method else f"prediction_{name}"
            columns[title] = classes[model.predictions]
        truth = {schema.target: classes[data.labels]}
        for j, attribute in enumerate(schema.attributes):
            truth[attribute] = np.array([*schema.values[j], ""])[data.biases[:, j]]
        for note in data.notes:  # so that a later audit of this file says so too
            if isinstance(note, Note) and note.kind == "model_labelled":
                truth |= {x + MODELS_TAG: truth[x] for x in note.facts["columns"] if x in truth}
        truth = {name: data.texts(name).to_numpy() for name in data.roles.subjects or ()} | truth
        for name, values in truth.items():
            columns[f"true_{name}" if name in columns else name] = values
        for name, model in self._first.items():
            if name != self.method and self.positive is not None:
                title = f"{name}_probability_{schema.classes[self.positive]}"
                columns.setdefault(title, model.probabilities[:, self.positive])
        for name, values in zip(schema.classes, self.exported.probabilities.T, strict=True):
            columns.setdefault(f"probability_{name}", values)
        return pd.DataFrame(columns, data.places).sort_index()
