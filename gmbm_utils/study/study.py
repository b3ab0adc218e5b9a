"""The paper's experiments under one profile: what the notebooks and `gmbm reproduce` drive."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.console import duration, show_progress
from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.settings import (
    Network,
    Option,
    Precision,
    check_whole,
    chosen_precision,
)
from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.core.workspace import Workspace, cores
from gmbm_utils.engine.datasets import benchmark, load_dataset
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.engine.training import costs, pool
from gmbm_utils.engine.training.forecast import forecast
from gmbm_utils.engine.training.keys import one_request
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError, MissingDataError, check_choice
from gmbm_utils.study import plan, search, shift, tuning, weight_search
from gmbm_utils.study.entries import entry
from gmbm_utils.study.plan import HARDEST_Q, PARTS, Experiment
from gmbm_utils.study.profiles import PROFILES, ProfileName
from gmbm_utils.study.results import FAILED, Key, Results, merge

_log = logging.getLogger(__name__)
_WHOLE = (0, 1)  # the one shard of one
_WORTH_TIMING = 3600  # core-seconds; for less work, a guess will do


class Study:
    """The paper's experiments under one profile: train them, and read their results.

    Parameters
    ----------
    profile : {"quick", "full", "paper", "tiny"}
        A first look; the results that we publish; the authors' own set-ups, for a GPU; or a
        few steps, for tests.
    seeds : int, optional
        How many each method gets. The default is the profile's.
    data : path, optional
        The folder that holds the datasets' folders. The default is GMBM_DATA, or data/.
    weights : str, optional
        A file of ResNet-18's weights, in place of the model hub's.
    precision : {"auto", "float32", "fast"}, optional
        The frozen backbone's arithmetic. By default, rows that are scored get float32, and the
        rest may get bfloat16 or int8.

    Attributes
    ----------
    results, committed : Results
        This profile's stored results, and the ones that we publish.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> study = Study("tiny")  # a few steps, for examples. Start from "quick"
    >>> study.run("gmbm", weight=1.0).spec.options["weight"]
    1.0
    """

    def __init__(
        self,
        profile: ProfileName = "quick",
        seeds: int | None = None,
        data: str | Path | None = None,
        weights: str | None = None,
        precision: Precision | None = None,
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
        """Copy the study with at least so many seeds, unless the user has said how many."""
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
        """Train one run unless it is cached, and add its scores to `results`.

        Parameters
        ----------
        method : str
            A registered method, such as "erm" or "gmbm", or a fixed variant of one.
        dataset : str
            A registered dataset.
        q : float
            On digits, the share of each class that has its own colours.
        seed : int
            Of the weights, the batches and, on digits, the colours.
        **options
            The method's own, such as `weight`.

        Returns
        -------
        Run
            Its last stage.
        """
        experiment = self._experiment(method, dataset, q, seed, options)
        self._obtain([experiment])
        return pool.locate(experiment.spec, self.workspace)

    @one_request()
    def run_many(
        self,
        methods: Iterable[str],
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        **options: Option,
    ) -> dict[str, list[Run]]:
        """Do as `run` for several methods at every seed of the study, in parallel.

        Parameters
        ----------
        methods : list of str
            Registered methods, or fixed variants.
        dataset : str
            A registered dataset.
        q : float
            On digits, the share of each class that has its own colours.
        **options
            The method's own, such as `weight`.

        Returns
        -------
        dict of lists of Run
            By method, and then by seed.
        """
        seeds = range(self.profile.seeds)
        runs = {m: [self._experiment(m, dataset, q, s, options) for s in seeds] for m in methods}
        self._obtain([run for each in runs.values() for run in each])
        return {m: [pool.locate(x.spec, self.workspace) for x in each] for m, each in runs.items()}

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
        """List a part's runs that have their data, and what to fetch for the others."""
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
        """Say what to download, if a dataset of photographs is absent.

        Digits are downloaded when they are needed, so they are never looked for.
        """
        return self.lacks(dataset) if Network(benchmark(dataset).backbone).pretrained else None

    def _lacks_text_model(self) -> str | None:
        try:
            ImageText(self.workspace.cache)
        except InputError as error:
            return str(error)
        return None

    def require(self, parts: Iterable[str]) -> None:
        """Refuse a part that can train nothing, so that no job passes for done without its data."""
        for part in parts:
            runs, lacking = self._possible(part)
            if lacking and not runs:
                raise InputError(f"The part {part} cannot be trained. {' '.join(lacking)}")

    @one_request()
    def estimate(self, parts: Iterable[str]) -> float:
        """Guess the seconds that the parts still need on this device."""
        return self._seconds([run for part in parts for run in self.plan(part)])

    def _seconds(self, runs: list[Experiment]) -> float:
        work = pool.missing_work([run.spec for run in runs], self.workspace)
        if devices.pick_device().type != "cpu" or sum(work.values()) > _WORTH_TIMING:
            return forecast(work, self.workspace).wall_seconds
        total = sum(work.values())
        for spec in {(s.data.name, s.network): s for s in work}.values():
            if spec.network.has_frozen_trunk:
                dataset = self.dataset(spec.data.name)
                total += costs.trunk_seconds(spec, len(dataset.train) + len(dataset.test))
        return total / min(cores(), pool.MOST_WORKERS)

    @one_request()
    def dry_run(self, parts: Iterable[str], missing: bool = False) -> Table:
        """List what `train` would train, with its time on this device and its disk."""
        runs, lacking = self._to_train(list(parts), _WHOLE, missing)
        work = pool.missing_work([run.spec for run in runs], self.workspace)
        found = forecast(work, self.workspace)
        unclaimed, rows = dict(found.seconds), []
        for run in runs:  # a stage that several runs share counts for the first
            if run.spec in work:
                seconds = sum(unclaimed.pop(stage, 0) for stage in run.spec.stages())
                rows.append([str(run.key), duration(seconds)])
        device = devices.name(devices.pick_device())
        totals = (
            f"In all: about {duration(found.wall_seconds)} on {device}, by a few timed steps of "
            f"each network. Up to {found.cache_bytes / 1e9:.1f} GB of cache and "
            f"{found.run_bytes / 1e9:.1f} GB of runs go to {self.workspace.store}. Decoding the "
            "photographs, and the part `search`, are not counted."
        )
        return Table(
            f"The {self.profile.name} profile has {plural(len(rows), 'run')} to train.",
            pd.DataFrame(rows, columns=["Run", "Time in one worker"]),
            (*(f"Not run: {advice}" for advice in lacking), *([totals] if rows else ())),
        )

    def _to_train(
        self, parts: Sequence[str], shard: tuple[int, int], missing: bool
    ) -> tuple[list[Experiment], list[str]]:
        """List a shard's runs, and what to fetch for those that lack their data."""
        possible = [self._possible(part) for part in parts]
        runs = _share({run.key: run for some, _ in possible for run in some}.values(), *shard)
        stored = self.results.stored_runs if missing else {}
        lacking = dict.fromkeys(advice for _, each in possible for advice in each)
        return [run for run in runs if run.key not in stored], list(lacking)

    @one_request()
    def search_weights(self, parts: Iterable[str]) -> None:
        """Search the baselines' loss weights again on the parts' datasets, for searches.csv."""
        runs = (run.key for part in parts for run in self.plan(part))
        wanted = (key for key in runs if key.method in plan.PAPERS_BASELINES)
        for dataset, method in dict.fromkeys((key.dataset, key.method) for key in wanted):
            weight_search.run_grid(self.profile, self.workspace, self.folder, dataset, method)

    def confirm(self, parts: Iterable[str]) -> None:
        """Ask before the paper profile trains on a CPU, which takes months."""
        if self.profile.name != "paper" or devices.pick_device().type != "cpu":
            return
        if seconds := self.estimate(parts):
            print(f"The paper profile needs about {duration(seconds)} on this CPU.")
            try:
                answer = input("Go on? [y/N] ")
            except EOFError:
                answer = ""
            if answer.strip().lower() not in ("y", "yes"):
                raise InputError("Nothing was trained. Use a GPU or --profile full, or pass --yes.")

    @one_request()
    def train(self, *parts: str, shard: tuple[int, int] = _WHOLE, missing: bool = False) -> None:
        """Train what some parts of the profile lack, and store each result as it arrives.

        Parameters
        ----------
        *parts : str
            Such as "baselines" or "celeba". `gmbm reproduce --help` lists them.
        shard : (int, int)
            Train only one of so many shares, for a job array.
        missing : bool
            Skip the runs that have a stored result, even from another machine.
        """
        runs, lacking = self._to_train(parts, shard, missing)
        for advice in lacking:
            _log.warning("Not run: %s", advice)
        self._obtain(runs)
        stored = self.results.stored_runs if missing else {}
        self.record(*parts, again=False)  # adds the slower measures
        if "search" in parts and self.profile.extras:
            seeds = plan.seeds_when_close(self.profile)
            last = {
                m: Key(*plan.DIGITS_AT_HARDEST, name, seeds - 1)
                for m, name in plan.SEARCHED.items()
            }
            methods = [method for method, key in last.items() if key not in stored]
            self.with_enough_seeds(seeds).complete(
                methods, [plan.DIGITS_AT_HARDEST], plan.SEARCH_TRIALS, plan.SEARCH_RULE, shard
            )

    @one_request()
    def search(
        self,
        methods: Iterable[str],
        dataset: str = "fb-cmnist",
        q: float = HARDEST_Q,
        *,
        trials: int = tuning.TRIALS,
        rule: tuning.RuleName = tuning.DEFAULT_RULE,
    ) -> pd.DataFrame:
        """Train the trials of each method's search for its settings.

        Parameters
        ----------
        methods : list of str
            Registered methods.
        dataset : str
            A registered dataset.
        q : float
            On digits, the share of each class that has its own colours.
        trials : int
            How many each method gets. The first has its usual settings.
        rule : str
            Which trial wins, on validation rows: "mean-skewed" (the default), "worst-skewed",
            "mean-balanced", "worst-balanced" or "no-labels".

        Returns
        -------
        DataFrame
            Each trial's settings and validation score.
        """
        searches = self._searches(each_once("methods", methods), [(dataset, q)], trials, rule)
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
        seconds = self._seconds([*runs, *(x for each in searches for x in each.trials)]) / shard[1]
        if seconds and devices.rank() == 0:
            _log.info(
                "Training takes about %s on %s. Fewer seeds or trials are faster.",
                duration(seconds),
                devices.name(devices.pick_device()),
            )
        if searches:
            if self._train_trials(searches, shard) and shard[1] > 1:
                return
            runs = [each.final() for each in searches]
        stored = self.results.stored_runs
        self._obtain([run for run in _share(runs, *shard) if not self._is_stored(run, stored)])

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
            self._store(planned, again or part == "latent", with_latent=part == "latent")
            if part == "celeba" and planned and devices.rank() == 0:
                merge(self.folder, [shift.table_entry(self.workspace.data)])

    def _obtain(self, runs: list[Experiment]) -> None:
        """The one way to a result: train what is not cached, and store each as it arrives."""
        pool.train_all(
            {str(run.key): run.spec for run in runs},
            self.workspace,
            lambda finished: self._store([x for x in runs if x.spec == finished], is_new=True),
        )
        self._store(runs)

    def _store(
        self,
        runs: list[Experiment],
        again: bool = False,
        with_latent: bool = False,
        is_new: bool = False,
    ) -> None:
        if not runs or devices.rank() > 0:
            return
        stored = {} if again or is_new else self.results.stored_runs
        entries = [
            entry(each, run, self.workspace, with_latent)
            for each in runs
            if not self._is_stored(each, stored)
            and (run := pool.locate(each.spec, self.workspace)).is_finished()
        ]
        merge(self.folder, entries)
        for made in entries if is_new else ():
            if FAILED in made.values:
                _log.warning("%s is no result: %s", made.key, made.record[FAILED])
            else:
                _log.info("%s: unbiased accuracy %.1f", made.key, made.values["unbiased"])

    def _is_stored(self, experiment: Experiment, stored: Mapping[Key, str]) -> bool:
        folder = pool.locate(experiment.spec, self.workspace).folder
        return stored.get(experiment.key) == folder.name[-16:]


def _share(runs: Iterable[Experiment], index: int, count: int) -> list[Experiment]:
    """Deal the runs out to `count` shards. Runs that share a first stage stay together."""
    families: dict[RunSpec, list[Experiment]] = {}
    for run in runs:
        families.setdefault(run.spec.stages()[0], []).append(run)
    return [run for family in list(families.values())[index % count :: count] for run in family]


def each_once(name: str, given: Iterable[str]) -> list[str]:
    """Each name once. A lone name counts as a list of one."""
    names = list(dict.fromkeys([given] if isinstance(given, str) else given))
    if not names:
        raise InputError(f"Give at least one name in {name}.")
    return names
