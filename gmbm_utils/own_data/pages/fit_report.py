"""What `fit` says of its runs: the choice, the gain over ERM, and the held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.core.dataset import Dataset
from gmbm_utils.core.table import Table
from gmbm_utils.methods import METHODS
from gmbm_utils.own_data.pages.audit_report import Audit
from gmbm_utils.own_data.pages.audit_words import change
from gmbm_utils.own_data.pages.run_audit import audit_runs
from gmbm_utils.training.runs import Run

_BY_SEED = {"accuracy": "Accuracy", "group_mean": "Mean over groups", "worst_group": "Worst group"}


@dataclass(frozen=True)
class FitReport:
    runs: dict[int, dict[str, Run]]  # by seed, then by name. The first seed's model is exported
    method: str
    checks: Sequence[str]
    subjects: np.ndarray | None = None

    @property
    def _first(self) -> dict[str, Run]:
        return next(iter(self.runs.values()))

    @property
    def exported(self) -> Run:
        return self._first[self.method]

    @property
    def _findings(self) -> dict[str, Any]:
        return self.exported.record["findings"]

    @cached_property
    def audit(self) -> Audit:
        scored = replace(
            audit_runs(self._first, self.checks), subjects=self.subjects, headline=self.method
        )
        opening = [*self._choice(), *self._findings["notes"], *self._gain(scored)]
        tables = (*self._candidates(), *self._seed_table())
        return replace(scored, opening=tuple(opening), beside=tables)

    def _choice(self) -> list[str]:
        if "chosen" not in self._findings:
            return []
        return [f"Chose {METHODS[self._findings['chosen']].title} on validation rows."]

    def _gain(self, audit: Audit) -> list[str]:
        if self.method not in audit.comparisons:
            return []
        if self._findings.get("chosen") == "erm":
            return ["Nothing beat plain ERM, so that is the model."]
        if not audit.schema.attributes:
            return [
                "With no attributes, the held-out rows share the training rows' shortcuts and "
                "cannot show a gain. To see one, label some rows and name them with --bias."
            ]
        gain = audit.comparisons[self.method]["group_mean"]
        verdict = (
            "This beats plain ERM" if gain["low"] > 0 else "This does not clearly beat plain ERM"
        )
        if gain["high"] < 0:
            verdict = "This does worse than plain ERM"
        return [f"{verdict}: {change(gain)} points in the mean over groups of the held-out rows."]

    def _candidates(self) -> list[Table]:
        found = self._findings
        if "candidates" not in found:
            return []
        rows = [
            [
                *(METHODS[each["method"]].title, each["setting"]),
                *(f"{each['score']:.1f}", f"{each['accuracy']:.1f}"),
                "chosen" if each["method"] == found["chosen"] else "",
            ]
            for each in found["candidates"]
        ]
        frame = pd.DataFrame(rows, columns=["Candidate", "Best setting", "Score", "Accuracy", ""])
        note = (
            "The score follows the accuracy of the worst quarter of the joint groups, with less "
            "weight on the very rare. It ranks the candidates, and is no forecast. The smallest "
            f"group has {found['smallest_group']:,} rows. No test row was used."
        )
        return [
            Table(f"Candidates on {found['validation_rows']:,} validation rows", frame, (note,))
        ]

    @cached_property
    def _by_seed(self) -> list[dict[str, Any]]:
        return [
            {"seed": seed, "method": name, **{metric: scores[metric] for metric in _BY_SEED}}
            for seed, runs in self.runs.items()
            for name, outcomes in audit_runs(runs).models.items()
            if (scores := pd.Series(outcomes.summary()).replace(np.nan, None).to_dict())
        ]

    def _seed_table(self) -> list[Table]:
        if len(self.runs) == 1:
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
        return [Table(f"Mean ± deviation over {len(self.runs)} seeds", frame, (note,))]

    def to_dict(self) -> dict[str, Any]:
        """metrics.json, whose top level describes the exported model."""
        extra = {"method": self.method, "training": self._findings, "seeds": self._by_seed}
        return self.audit.to_dict() | extra

    def predictions(self, images: pd.Series, dataset: Dataset) -> pd.DataFrame:
        """The held-out rows in the table's order, in a form that `gmbm audit` reads."""
        schema, test = dataset.schema, dataset.test
        classes = np.array(schema.classes)
        columns = {"image": images.to_numpy()[test.rows]}
        for name, run in self._first.items():
            title = "prediction" if name == self.method else f"prediction_{name}"
            columns[title] = classes[run["predictions"]]
        truth = {schema.target: classes[test.labels]}
        for j, attribute in enumerate(schema.attributes):
            truth[attribute] = np.array([*schema.values[j], ""])[test.biases[:, j]]
        for name, values in truth.items():
            columns[f"true_{name}" if name in columns else name] = values
        return pd.DataFrame(columns, images.index[test.rows]).sort_index()
