"""The paper's experiments under one profile: what the notebooks and `gmbm reproduce` drive."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gmbm_utils import (
    catalogue,
    costs,
    devices,
    experiments,
    latent,
    launch,
    measures,
    search,
    shift,
)
from gmbm_utils.config import PROFILES, RunSpec, Workspace, check_choice, check_whole
from gmbm_utils.console import show_progress
from gmbm_utils.data import Dataset
from gmbm_utils.datasets import load_dataset
from gmbm_utils.errors import InputError, MissingDataError
from gmbm_utils.experiments import HARDEST_Q, PARTS, PHOTOS, Experiment
from gmbm_utils.results import Entry, Results, merge
from gmbm_utils.store import Run

_log = logging.getLogger(__name__)
_KEPT_FROM_RECORD = (
    "n_train", "n_test", "note", "spec", "data_fingerprint",
    "code", "commit", "torch", "device", "processes",
)  # fmt: skip


class Study:
    """Train parts of a profile, and read its runs and results.

    `seeds` counts the seeds of the headline methods. `data` may hold mnist/, celeba/ and coco/.
    `weights` replaces the hub's ResNet-18.
    """

    def __init__(
        self,
        profile: str = "quick",
        seeds: int | None = None,
        data: str | Path | None = None,
        weights: str | None = None,
    ) -> None:
        check_choice("profile", profile, PROFILES)
        seeds = PROFILES[profile].seeds if seeds is None else seeds
        check_whole("seeds", seeds, 1, 100)
        weights = weights or os.environ.get("GMBM_WEIGHTS", "")
        self.profile = replace(PROFILES[profile], seeds=seeds, photo_weights=weights)
        self.workspace = Workspace.locate(data)
        self.folder = self.workspace.figures / profile
        show_progress()

    @property
    def results(self) -> Results:
        return Results(self.folder)

    def setup(
        self, dataset: str = "fb-cmnist", q: float = HARDEST_Q, seed: int = 0
    ) -> catalogue.Setup:
        """The data, network and recipe that the methods share."""
        return experiments.setup(self.profile, dataset, q, seed)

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
        self, method: str, dataset: str = "fb-cmnist", q: float = HARDEST_Q, seed: int = 0
    ) -> RunSpec:
        weights = search.chosen_weights(self.folder)
        return experiments.experiment(self.profile, method, dataset, q, seed, weights).spec

    def run(
        self, method: str, dataset: str = "fb-cmnist", q: float = HARDEST_Q, seed: int = 0
    ) -> Run:
        """The run of a method, trained now if it is not cached."""
        spec = self.spec(method, dataset, q, seed)
        launch.train_all({f"{dataset} {method}": spec}, self.workspace)
        return launch.locate(spec, self.workspace)

    def cached_run(self, method: str) -> Run | None:
        """The first seed's FB-CMNIST run at q = 0.99, if it is on this machine."""
        if not self.workspace.runs.exists():
            return None
        run = launch.locate(self.spec(method), self.workspace)
        return run if run.is_finished() else None

    def plan(self, part: str) -> list[Experiment]:
        """A part's experiments. None, if its dataset is absent."""
        check_choice("part", part, PARTS)
        if part in PHOTOS and self.lacks(part):
            return []
        return experiments.plan(self.profile, search.chosen_weights(self.folder))[part]

    def estimate(self, parts: Iterable[str]) -> dict[str, float]:
        """A guess of the seconds of CPU training that each part adds to those before it."""
        seconds, counted = {}, set[RunSpec]()
        for part in parts:
            work = launch.missing_work([run.spec for run in self.plan(part)], self.workspace)
            work = {spec: cost for spec, cost in work.items() if spec not in counted}
            counted |= set(work)
            total = sum(work.values())
            if part in PHOTOS and work:
                images = len(self.dataset(part).train) + len(self.dataset(part).test)
                trunks = {spec.network: costs.trunk_seconds(spec, images) for spec in work}
                total += sum(trunks.values())
            seconds[part] = total / min(devices.cores(), launch.MOST_WORKERS)
        return seconds

    def confirm(self, parts: Iterable[str]) -> None:
        """Ask before the paper profile trains on a CPU, which takes months."""
        if self.profile.name != "paper" or devices.pick_device().type != "cpu":
            return
        if seconds := sum(self.estimate(parts).values()):
            print(f"The paper profile needs about {costs.duration(seconds)} on this CPU.")
            try:
                answer = input("Go on? [y/N] ")
            except EOFError:
                answer = ""
            if answer.strip().lower() not in ("y", "yes"):
                raise InputError("Nothing was trained. Use a GPU or --profile full, or pass --yes.")

    def train(self, *parts: str, shard: tuple[int, int] = (0, 1), missing: bool = False) -> None:
        """Train what `parts` lack, and add each result to `results.csv` as it arrives.

        `missing` skips the runs that have a stored result, even if it was made on another machine.
        """
        for part in set(parts) & set(PHOTOS):
            if advice := self.lacks(part):
                _log.warning("Not run: %s", advice)
        runs = _share({run.key: run for part in parts for run in self.plan(part)}.values(), *shard)
        if missing:
            stored = self.results.records
            runs = [run for run in runs if str(run.key) not in stored]

        def keep(finished: RunSpec) -> None:
            self._merge([self._entry(run) for run in runs if run.spec == finished])

        launch.train_all({str(run.key): run.spec for run in runs}, self.workspace, keep)
        self.record(*parts)  # adds the runs that were cached, and the slower measures

    def search(self) -> None:
        """Search the baselines' loss weights again, on each dataset that is present."""
        present = [name for name in ("fb-cmnist", *PHOTOS) if not self.lacks(name)]
        search.search(self.profile, self.workspace, present)

    def record(self, *parts: str) -> None:
        """Measure the finished runs of `parts` again. This never trains."""
        if not self.workspace.runs.exists():
            return
        for part in parts:
            planned = self.plan(part)
            finished = [r for r in planned if launch.locate(r.spec, self.workspace).is_finished()]
            entries = [self._entry(run, with_latent=part == "latent") for run in finished]
            if part == "celeba" and planned:
                entries.append(shift.table_entry(self.workspace.data))
            self._merge(entries)

    def _merge(self, entries: list[Entry]) -> None:
        if devices.rank() == 0:
            merge(self.folder, entries)

    def _entry(self, experiment: Experiment, with_latent: bool = False) -> Entry:
        key, run = experiment.key, launch.locate(experiment.spec, self.workspace)
        values = measures.measure(run, brief=key.method in catalogue.SWEEPS)
        if with_latent:
            values |= latent.measure(run, self.workspace)
        if (key.dataset, key.method) == ("celeba", "erm"):
            values |= shift.measure(run)
        history = run.history.drop(columns="seed").round(4).reset_index().to_dict("list")
        record = {name: run.record[name] for name in _KEPT_FROM_RECORD}
        return Entry(key, values, {"run": run.folder.name[-16:], **record, "history": history})


def _share(runs: Iterable[Experiment], index: int, count: int) -> list[Experiment]:
    """Deal the runs out to `count` shards. Runs that share a first stage stay together."""
    families: dict[RunSpec, list[Experiment]] = {}
    for run in runs:
        families.setdefault(run.spec.stages()[0], []).append(run)
    return [run for family in list(families.values())[index % count :: count] for run in family]
