"""One search for every method: the same trials, scored by a named rule on validation rows.

The trials are points of a Sobol sequence. None depends on another's score, so they can be trained
in any order and on any machine, and a longer search begins with the trials of a shorter one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from gmbm_utils.engine.core.settings import Option, Range, check_whole
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import benchmark
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.training import pool
from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.errors import InputError, TrainingError, check_choice
from gmbm_utils.study import plan, variants
from gmbm_utils.study.plan import Experiment
from gmbm_utils.study.profiles import Profile
from gmbm_utils.study.search import Weights

TRIALS = 8
MOST_TRIALS = 1024
_MOST_SETTINGS = 32
_RECIPE = ("learning_rate", "weight_decay")
_RATE_FACTOR = 10  # either way from the recipe's
_WEIGHT_DECAY = Range(1e-6, 1e-2, log=True)


@dataclass(frozen=True)
class SelectionRule:
    worst: bool
    balanced: bool
    reads_biases: bool = True

    def __str__(self) -> str:
        group = "group" if self.reads_biases else "class, with no bias labels,"
        rows = "balanced" if self.balanced else "skewed"
        return f"{'worst' if self.worst else 'mean'} {group} on {rows} validation rows"

    def scores(self, run: Run) -> tuple[float, float]:
        """Score a trial by this rule, and then by the mean that breaks ties."""
        scored = outcomes(run)
        groups = scored.cells(range(scored.biases.shape[1] if self.reads_biases else 0))["accuracy"]
        return float(groups.min() if self.worst else groups.mean()), float(groups.mean())


RuleName = Literal["mean-skewed", "worst-skewed", "mean-balanced", "worst-balanced", "no-labels"]
RULES = {
    "mean-skewed": SelectionRule(worst=False, balanced=False),
    "worst-skewed": SelectionRule(worst=True, balanced=False),
    "mean-balanced": SelectionRule(worst=False, balanced=True),
    "worst-balanced": SelectionRule(worst=True, balanced=True),
    "no-labels": SelectionRule(worst=True, balanced=False, reads_biases=False),
}
DEFAULT_RULE: RuleName = "mean-skewed"


@dataclass(frozen=True)
class Search:
    """The trials of one method on one dataset. The first has the method's usual settings."""

    profile: Profile
    workspace: Workspace
    weights: Weights
    method: str
    dataset: str
    q: float
    seed: int
    count: int
    rule: str

    def __post_init__(self) -> None:
        check_whole("trials", self.count, 1, MOST_TRIALS)
        check_choice("rule", self.rule, RULES)
        if RULES[self.rule].balanced and not benchmark(self.dataset).develops:
            raise InputError(
                f"{self.dataset} has no balanced validation rows. Choose a skewed rule, or "
                "register a loader that makes them, with develops=True."
            )

    @cached_property
    def settings(self) -> list[dict[str, Option]]:
        from scipy.stats import qmc

        usual = self._experiment({}, self.seed).spec
        ranges, defaults = _ranges(self.method, usual), _options(usual)
        # The sequence is the same for every method, and so are the learning rates and decays.
        points = qmc.Sobol(_MOST_SETTINGS, seed=0).random(MOST_TRIALS)[: self.count - 1]
        drawn = [
            {
                name: _drawn(span, share, defaults.get(name))
                for (name, span), share in zip(ranges.items(), point, strict=False)
            }
            for point in points
        ]
        return [{}, *drawn]

    @cached_property
    def trials(self) -> list[Experiment]:
        source = benchmark(self.dataset)
        # Where seeds draw their own test images, one's validation rows are another's test rows.
        seed = self.seed if source.seeded and not source.fixed_test else 0
        rows = True if RULES[self.rule].balanced else "skewed"
        trials = [self._experiment(each, seed, development=rows) for each in self.settings]
        return [
            replace(trial, key=trial.key._replace(method=f"{self.method} trial {number}"))
            for number, trial in enumerate(trials)
        ]

    def pending(self) -> list[Experiment]:
        runs = zip(self.trials, self._runs(), strict=True)
        return [trial for trial, run in runs if not (run.is_finished() or run.has_diverged())]

    def scored(self) -> list[dict[str, Any]]:
        """Each trial's settings and validation scores. One that diverged has no score."""
        usual = self.trials[0].spec
        known = vars(usual.stages()[0].recipe) | _options(usual)
        defaults = {name: known[name] for name in _ranges(self.method, usual)}
        rows = []
        for number, (settings, run) in enumerate(zip(self.settings, self._runs(), strict=True)):
            rows.append({"trial": number} | defaults | settings)
            if run.is_finished():
                rows[-1]["score"], rows[-1]["mean"] = RULES[self.rule].scores(run)
        return rows

    def _best(self, scored: list[dict[str, Any]]) -> int:
        """Choose the trial with the best validation score."""
        finished = [trial for trial in scored if "score" in trial]
        if not finished:
            raise TrainingError(
                f"Every trial of {self.method} on {self.dataset} diverged. Check its loss."
            )
        return max(finished, key=lambda trial: (trial["score"], trial["mean"]))["trial"]

    def final(self) -> Experiment:
        """The run that is tested: the best trial's settings, on all the training rows."""
        scored = self.scored()
        best = self._best(scored)
        run = self._experiment(self.settings[best], self.seed)
        return Experiment(
            run.key._replace(method=variants.searched_name(self.method, self.count, self.rule)),
            run.spec,
            f"{variants.title(self.method)} (best of {self.count} by {RULES[self.rule]})",
            {"rule": self.rule, "chosen": best, "trials": scored},
        )

    def table(self) -> pd.DataFrame:
        where = {"dataset": self.dataset, "method": self.method, "seed": self.trials[0].key.seed}
        scored = self.scored()
        rows = pd.DataFrame([where | {"rule": self.rule} | trial for trial in scored])
        return rows.assign(chosen=rows["trial"] == self._best(scored))

    def _runs(self) -> list[Run]:
        return [pool.locate(trial.spec, self.workspace) for trial in self.trials]

    def _experiment(self, settings: Mapping[str, Option], seed: int, **data: Any) -> Experiment:
        recipe = {name: value for name, value in settings.items() if name in _RECIPE}
        options = {name: value for name, value in settings.items() if name not in _RECIPE}

        def adapt(shared: Setup) -> Setup:
            return shared.with_recipe(**recipe).with_data(**data)

        return plan.experiment(
            self.profile, self.method, self.dataset, self.q, seed, self.weights, options, adapt
        )


def _options(spec: RunSpec) -> dict[str, Option]:
    """Collect the options that have an effect on some stage."""
    return {
        name: value
        for stage in spec.stages()
        for name, value in stage.options.items()
        if name not in METHODS[stage.method].unused(stage)
    }


def _ranges(method: str, usual: RunSpec) -> dict[str, Range | list[Option]]:
    ranges: dict[str, Range | list[Option]] = {}
    if "learning_rate" not in METHODS[usual.method].unused(usual):
        rate = usual.stages()[0].recipe.learning_rate
        ranges["learning_rate"] = Range(rate / _RATE_FACTOR, rate * _RATE_FACTOR, log=True)
        ranges["weight_decay"] = _WEIGHT_DECAY
    if method not in variants.REGISTERED:  # a fixed variant takes no options
        return ranges
    kind = METHODS[method]
    own = kind.ranges
    for name, span in own.items():
        check_choice(f"A name in the ranges of {method}", name, vars(kind.Options()))
        if not (isinstance(span, Range) or (isinstance(span, list) and span)):
            raise InputError(
                f"The range of {name} in {method} must be a Range, such as Range(0.01, 10, "
                f"log=True), or a list of choices, not {span!r}."
            )
    check_whole(f"The number of ranges of {method}", len(own), 0, _MOST_SETTINGS - len(_RECIPE))
    return ranges | {name: span for name, span in own.items() if name in _options(usual)}


def _drawn(span: Range | list[Option], share: float, default: Option | None) -> Option:
    if isinstance(span, list):
        return span[int(share * len(span))]
    return round(span.at(share)) if isinstance(default, int) else float(f"{span.at(share):.3g}")
