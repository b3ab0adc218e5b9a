"""The paper's experiments under one profile: what the notebooks and `gmbm reproduce` drive."""

import copy
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from gmbm_utils.core.console import duration, show_progress
from gmbm_utils.core.dataset import Dataset
from gmbm_utils.core.errors import InputError, MissingDataError
from gmbm_utils.core.machine import cores
from gmbm_utils.core.settings import Network, Option, check_choice, check_whole, chosen_precision
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.datasets import benchmark, load_dataset
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models import devices
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.paper import latent, plan, search, shift, tuning, variants, zero_shot
from gmbm_utils.paper.entries import measure
from gmbm_utils.paper.plan import HARDEST_Q, PARTS, Experiment
from gmbm_utils.paper.profiles import PROFILES
from gmbm_utils.paper.results import Entry, Results, merge
from gmbm_utils.training import costs, pool
from gmbm_utils.training.keys import one_request
from gmbm_utils.training.runs import Run

_log = logging.getLogger(__name__)
_WHOLE = (0, 1)  # the one shard of one
_KEPT_FROM_RECORD = (
    "n_train", "n_test", "note", "spec", "data_fingerprint",
    "code", "commit", "torch", "device", "device_name", "processes", "precision", "findings",
)  # fmt: skip


class Study:
    """Train parts of a profile, and read its runs and results.

    `seeds` counts the seeds of each method. `data` may hold the datasets' folders.
    `weights` replaces the hub's ResNet-18.
    """

    def __init__(
        self,
        profile: str = "quick",
        seeds: int | None = None,
        data: str | Path | None = None,
        weights: str | None = None,
        precision: str | None = None,
    ) -> None:
        check_choice("profile", profile, PROFILES)
        self._has_chosen_seeds = seeds is not None
        seeds = PROFILES[profile].seeds if seeds is None else seeds
        check_whole("seeds", seeds, 1, 100)
        weights = weights or os.environ.get("GMBM_WEIGHTS") or PROFILES[profile].photo_weights
        self.profile = replace(
            PROFILES[profile],
            seeds=seeds,
            photo_weights=weights,
            precision=chosen_precision(precision),
        )
        self.workspace = Workspace.locate(data)
        self.folder = self.workspace.figures / profile
        show_progress()

    def with_enough_seeds(self, fewest: int) -> "Study":
        """With at least so many, unless the user has said how many."""
        study = copy.copy(self)
        if not self._has_chosen_seeds:
            study.profile = replace(self.profile, seeds=max(fewest, self.profile.seeds))
        return study

    @property
    def results(self) -> Results:
        return Results(self.folder)

    @property
    def committed(self) -> Results:
        """The `full` results that come with the checkout, whatever this study's profile."""
        return Results(self.workspace.committed)

    def setup(self, dataset: str = "fb-cmnist", q: float = HARDEST_Q, seed: int = 0) -> Setup:
        """The data, network and recipe that the methods share."""
        return plan.setup(self.profile, dataset, q, seed)

    def dataset(self, name: str = "fb-cmnist", q: float = HARDEST_Q, seed: int = 0) -> Dataset:
        return load_dataset(self.setup(name, q, seed).base.data, self.workspace)

    def lacks(self, dataset: str) -> str | None:
        """What to download, if the dataset is absent."""
        try:
            self.dataset(dataset)
        except MissingDataError as error:
            return str(error)
        return None

    def spec(
        self,
        method: str,
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        seed: int = 0,
        **options: Option,
    ) -> RunSpec:
        return self._experiment(method, dataset, q, seed, options).spec

    def _experiment(
        self, method: str, dataset: str, q: float, seed: int, options: dict[str, Option]
    ) -> Experiment:
        weights = search.chosen_weights(self.folder)
        return plan.experiment(self.profile, method, dataset, q, seed, weights, options)

    @one_request()
    def run(
        self,
        method: str,
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        seed: int = 0,
        **options: Option,
    ) -> Run:
        """The run of a method, trained now if it is not cached. Its scores join `results`."""
        experiment = self._experiment(method, dataset, q, seed, options)
        run = pool.locate(experiment.spec, self.workspace)
        is_stored = self._is_stored(experiment, self.results.records)
        pool.train_all({str(experiment.key): experiment.spec}, self.workspace)
        if not is_stored:
            self._merge([self._entry(experiment, run=run)])
        return run

    @one_request()
    def run_many(
        self,
        methods: Iterable[str],
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        **options: Option,
    ) -> dict[str, list[Run]]:
        """Each method's runs at the study's seeds. Those not cached are trained in parallel."""
        seeds = range(self.profile.seeds)
        specs = {
            (m, seed): self.spec(m, dataset, q, seed, **options) for m in methods for seed in seeds
        }
        pool.train_all(
            {f"{dataset} {m} seed {seed}": s for (m, seed), s in specs.items()}, self.workspace
        )
        return {
            m: [self.run(m, dataset, q, seed, **options) for seed in seeds]
            for m, first in specs
            if not first
        }

    def cached_run(self, method: str) -> Run | None:
        """The first seed's FB-CMNIST run at q = 0.99, if it is on this machine."""
        if not self.workspace.runs.exists():
            return None
        run = pool.locate(self.spec(method), self.workspace)
        return run if run.is_finished() else None

    def plan(self, part: str) -> list[Experiment]:
        """A part's experiments, but for those whose dataset or text model is absent."""
        return self._possible(part)[0]

    def _possible(self, part: str) -> tuple[list[Experiment], list[str]]:
        """Those, and what to fetch for the others."""
        runs = self._all(part)
        datasets = dict.fromkeys(run.key.dataset for run in runs)
        absent = {name: advice for name in datasets if (advice := self._lacks_photographs(name))}
        runs = [run for run in runs if run.key.dataset not in absent]
        if part == "words" and runs and (advice := self._lacks_text_model()):
            return [], [*absent.values(), advice]
        return runs, list(absent.values())

    def _all(self, part: str) -> list[Experiment]:
        check_choice("part", part, PARTS)
        return plan.plan(self.profile, search.chosen_weights(self.folder))[part]

    def _lacks_photographs(self, dataset: str) -> str | None:
        """Digits are downloaded when they are needed, so they are never looked for."""
        return self.lacks(dataset) if Network(benchmark(dataset).backbone).pretrained else None

    def _lacks_text_model(self) -> str | None:
        try:
            ImageText(self.workspace.cache)
        except InputError as error:
            return str(error)
        return None

    @one_request()
    def estimate(self, parts: Iterable[str]) -> dict[str, float]:
        """A guess of the seconds of CPU training that each part adds to those before it."""
        seconds, counted = {}, set[RunSpec]()
        for part in parts:
            work = pool.missing_work([run.spec for run in self.plan(part)], self.workspace)
            work = {spec: cost for spec, cost in work.items() if spec not in counted}
            counted |= set(work)
            total = sum(work.values())
            for spec in {
                (s.data.name, s.network): s for s in work if s.network.has_frozen_trunk
            }.values():
                dataset = self.dataset(spec.data.name)
                total += costs.trunk_seconds(spec, len(dataset.train) + len(dataset.test))
            seconds[part] = total / min(cores(), pool.MOST_WORKERS)
        return seconds

    def confirm(self, parts: Iterable[str]) -> None:
        """Ask before the paper profile trains on a CPU, which takes months."""
        if self.profile.name != "paper" or devices.pick_device().type != "cpu":
            return
        if seconds := sum(self.estimate(parts).values()):
            print(f"The paper profile needs about {duration(seconds)} on this CPU.")
            try:
                answer = input("Go on? [y/N] ")
            except EOFError:
                answer = ""
            if answer.strip().lower() not in ("y", "yes"):
                raise InputError("Nothing was trained. Use a GPU or --profile full, or pass --yes.")

    @one_request()
    def train(self, *parts: str, shard: tuple[int, int] = _WHOLE, missing: bool = False) -> None:
        """Train what `parts` lack, and add each result to `results.csv` as it arrives.

        `missing` skips the runs that have a stored result, even if it was made on another machine.
        """
        possible = [self._possible(part) for part in parts]
        for advice in dict.fromkeys(advice for _, lacking in possible for advice in lacking):
            _log.warning("Not run: %s", advice)
        runs = _share({run.key: run for some, _ in possible for run in some}.values(), *shard)
        if missing:
            stored = self.results.records
            runs = [run for run in runs if str(run.key) not in stored]

        def keep(finished: RunSpec) -> None:
            entries = [self._entry(run) for run in runs if run.spec == finished]
            self._merge(entries)
            for entry in entries:
                if "unbiased" in entry.values and devices.rank() == 0:
                    _log.info("%s: unbiased accuracy %.1f", entry.key, entry.values["unbiased"])

        pool.train_all({str(run.key): run.spec for run in runs}, self.workspace, keep)
        self.record(*parts, again=False)  # adds the runs that were cached, and the slower measures

    @one_request()
    def search(
        self,
        methods: Iterable[str],
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        *,
        trials: int = tuning.TRIALS,
        rule: str = tuning.DEFAULT_RULE,
    ) -> pd.DataFrame:
        """Train `trials` trials of each method, and return their settings and validation scores."""
        searches = self._searches(listed("methods", methods), [(dataset, q)], trials, rule)
        self._train_trials(searches, _WHOLE)
        every = pd.concat(each.table() for each in searches)
        return every.drop_duplicates(["method", "seed", "trial"], ignore_index=True)

    @one_request()
    def complete(
        self,
        methods: Sequence[str],
        places: Sequence[tuple[str, float]],
        trials: int = 0,
        rule: str = tuning.DEFAULT_RULE,
        shard: tuple[int, int] = _WHOLE,
    ) -> None:
        """Store a result for each method and seed on each (dataset, q), after a search if asked.

        A shard trains its share of the trials or, once all those are done, of the tested runs.
        """
        for dataset in dict(places):
            if advice := self._lacks_photographs(dataset):
                _log.warning("Not run: %s", advice)
                places = [place for place in places if place[0] != dataset]
        runs = [
            self._experiment(method, *place, seed, {})
            for place, method, seed in product(places, methods, range(self.profile.seeds))
        ]
        searches = self._searches(methods, places, trials, rule) if trials else []
        self._forecast([*runs, *(trial for each in searches for trial in each.trials)], shard)
        if searches:
            if self._train_trials(searches, shard) and shard[1] > 1:
                return
            runs = [each.final() for each in searches]
        stored = self.results.records
        runs = [run for run in _share(runs, *shard) if not self._is_stored(run, stored)]
        pool.train_all({str(run.key): run.spec for run in runs}, self.workspace)
        self._merge([self._entry(run) for run in runs])

    def _forecast(self, runs: list[Experiment], shard: tuple[int, int]) -> None:
        work = pool.missing_work([run.spec for run in runs], self.workspace)
        seconds = sum(work.values()) / shard[1] / min(cores(), pool.MOST_WORKERS)
        if work and devices.rank() == 0:
            _log.info(
                "Training takes about %s on this CPU. Fewer seeds or trials are faster.",
                duration(seconds),
            )

    def _searches(
        self, methods: Sequence[str], places: Sequence[tuple[str, float]], trials: int, rule: str
    ) -> list[tuning.Search]:
        shared = self.profile, self.workspace, search.chosen_weights(self.folder)
        return [
            tuning.Search(*shared, method, *place, seed, trials, rule)
            for place, method, seed in product(places, methods, range(self.profile.seeds))
        ]

    def _train_trials(self, searches: list[tuning.Search], shard: tuple[int, int]) -> bool:
        """Whether any trial, of whichever shard, was still to train."""
        every = {trial.key: trial for each in searches for trial in each.trials}
        pending = devices.first_rank_says({t.key for each in searches for t in each.pending()})
        mine = {str(t.key): t.spec for t in _share(every.values(), *shard) if t.key in pending}
        pool.train_all(mine, self.workspace, may_diverge=True)
        return bool(pending)

    @one_request()
    def record(self, *parts: str, again: bool = True) -> None:
        """Measure the finished runs of `parts` again. This never trains."""
        if not self.workspace.runs.exists():
            return
        for part in parts:
            planned = self.plan(part)
            finished = [r for r in planned if pool.locate(r.spec, self.workspace).is_finished()]
            stored = self.results.records
            fresh = [
                r for r in finished if part == "latent" or again or not self._is_stored(r, stored)
            ]
            entries = [self._entry(run, with_latent=part == "latent") for run in fresh]
            if part == "celeba" and planned:
                entries.append(shift.table_entry(self.workspace.data))
            self._merge(entries)

    def _is_stored(self, experiment: Experiment, records: dict[str, dict[str, Any]]) -> bool:
        folder = pool.locate(experiment.spec, self.workspace).folder
        return records.get(str(experiment.key), {}).get("run") == folder.name[-16:]

    def _merge(self, entries: list[Entry]) -> None:
        if devices.rank() == 0:
            merge(self.folder, entries)

    def _entry(
        self, experiment: Experiment, with_latent: bool = False, run: Run | None = None
    ) -> Entry:
        key = experiment.key
        run = run or pool.locate(experiment.spec, self.workspace)
        values = measure(run, brief=key.method in variants.SWEEPS)
        if run.spec.method in ("abil", "abil-per-value") and run.spec.network.reads_vectors:
            values |= latent.label_in_encoders(run)
        if run.spec.method == "words":
            values |= zero_shot.measure(run, self.workspace)
        if with_latent:
            values |= latent.measure(run, self.workspace)
        if (key.dataset, key.method) == ("celeba", "erm"):
            values |= shift.measure(run)
        history = run.history.drop(columns="seed").round(4).reset_index().to_dict("list")
        record = {name: run.record[name] for name in _KEPT_FROM_RECORD}
        record |= {"title": experiment.title, "history": history}
        if experiment.search:
            record["search"] = experiment.search
        if METHODS[run.spec.method].reads_validation:
            record["n_validation"] = len(
                load_dataset(run.spec.data, self.workspace).validation or ()
            )
        if earlier := {stage.spec.method: stage.record["code"] for stage in run.stages()[:-1]}:
            record["earlier_code"] = earlier
        return Entry(key, values, {"run": run.folder.name[-16:], **record})


def _share(runs: Iterable[Experiment], index: int, count: int) -> list[Experiment]:
    """Deal the runs out to `count` shards. Runs that share a first stage stay together."""
    families: dict[RunSpec, list[Experiment]] = {}
    for run in runs:
        families.setdefault(run.spec.stages()[0], []).append(run)
    return [run for family in list(families.values())[index % count :: count] for run in family]


def listed(name: str, given: Iterable[str]) -> list[str]:
    """Each name once. A lone name counts as a list of one."""
    names = list(dict.fromkeys([given] if isinstance(given, str) else given))
    if not names:
        raise InputError(f"Give at least one name in {name}.")
    return names
