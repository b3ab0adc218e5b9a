"""`results.csv`, one measured value a row, and `runs.json`, what made each run."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from gmbm_utils.engine.core.files import lock, write_text
from gmbm_utils.engine.datasets import BENCHMARKS
from gmbm_utils.errors import InputError

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DATA_ONLY = "data"  # the `method` of values that describe a dataset and need no model
FAILED = "failed"  # the one metric of a run that did not train
_REMEDY = "Restore it from git. Or remove it and train again: cached runs are only scored."
_SAME_SIZE = 0.9  # where each seed draws its own training rows, their number varies a little
COLUMNS = [
    "dataset", "q", "method", "seed", "metric", "value", "n_train", "n_test",
    "run", "format_version",
]  # fmt: skip


class Key(NamedTuple):
    dataset: str
    q: float | None
    method: str
    seed: int

    def __str__(self) -> str:
        q = "" if self.q is None else f" q={self.q}"
        return f"{self.dataset}{q} {self.method} seed {self.seed}"


@dataclass(frozen=True)
class Entry:
    """The values of one run. `record` holds n_train, n_test, note, run and its settings."""

    key: Key
    values: Mapping[str, float]
    record: dict[str, Any]


def read_stored_csv(
    path: Path, version: int, types: Mapping[str, type], columns: list[str] | None = None
) -> pd.DataFrame:
    """Read one of our CSV files. It is refused if damaged, or in a format after `version`."""
    try:
        rows = pd.read_csv(path, dtype=types)
        rows = rows if columns is None else rows[columns]
        is_later = (rows["format_version"] > version).any()
    except (ValueError, KeyError) as error:
        raise _damage_error(path, error) from None
    if is_later:
        raise InputError(f"{path} was written by a later release. Upgrade gmbm-utils.")
    return rows


def _damage_error(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}). {_REMEDY}")


class Results:
    """A profile's stored results, as they stood when first read.

    Parameters
    ----------
    folder : Path
        It holds results.csv and runs.json, as figures/full does.

    Attributes
    ----------
    rows : DataFrame
        One measured value a row, by dataset, q, method, seed and metric.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> study = Study("tiny")  # a few steps, for examples. Start from "quick"
    >>> _ = study.run("erm")
    >>> Results(study.folder).values("fb-cmnist", 0.99, "erm", "unbiased").index.tolist()
    [0]
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.profile = folder.name
        # Whose values were read, so that any table can say which of its rows are out of date.
        self.asked: dict[tuple[str, float | None, str], None] = {}

    @cached_property
    def rows(self) -> pd.DataFrame:
        path = self.folder / "results.csv"
        if not path.exists():
            return pd.DataFrame(columns=COLUMNS)
        types = {"q": float, "run": str, "value": float}
        return read_stored_csv(path, FORMAT_VERSION, types, COLUMNS)

    @cached_property
    def records(self) -> dict[str, dict[str, Any]]:
        path = self.folder / "runs.json"
        try:
            return json.loads(path.read_text(encoding="utf-8"))["runs"] if path.exists() else {}
        except (ValueError, KeyError) as error:
            raise _damage_error(path, error) from None

    @cached_property
    def stored_runs(self) -> dict[Key, str]:
        """The run behind each result that both files hold. A kill may leave one without it."""
        rows = self.rows.drop_duplicates(list(Key._fields))
        return {
            key: run
            for key, run in zip(_keys(rows), rows["run"].fillna(""), strict=True)
            if self.records.get(str(key), {}).get("run") == run
        }

    @cached_property
    def _comparable(self) -> pd.DataFrame:
        """Per dataset, the runs on the most data: no table mixes a sample with the whole."""
        rows = self.rows
        sampled = [name for name in rows["dataset"].unique() if _may_be_sampled(name)]
        trained = (rows["method"] != DATA_ONLY) & rows["dataset"].isin(sampled)
        most = rows["n_train"].where(trained).groupby(rows["dataset"]).transform("max")
        return rows[~trained | (rows["n_train"] >= _SAME_SIZE * most)]

    @cached_property
    def _index(self) -> dict[tuple[str, float | None, str], dict[str, dict[int, float]]]:
        index: dict[tuple[str, float | None, str], dict[str, dict[int, float]]] = {}
        rows = self._comparable
        metrics, values = rows["metric"].tolist(), rows["value"].tolist()
        for key, metric, value in zip(_keys(rows), metrics, values, strict=True):
            index.setdefault(key[:3], {}).setdefault(metric, {})[key.seed] = value
        return index

    def values(self, dataset: str, q: float | None, method: str, metric: str) -> pd.Series:
        """Look up one value for each seed: NaN if it failed to train, and none if it was not run.

        `q` is None for photographs.
        """
        metrics = self._index.get((dataset, q, method), {})
        self.asked[dataset, q, method] = None
        failed = dict.fromkeys(metrics.get(FAILED, {}), math.nan)
        return pd.Series(failed | metrics.get(metric, {}), dtype=float).sort_index()

    def family(self, dataset: str, q: float | None, method: str, prefix: str) -> dict[str, float]:
        """The means of the metrics named `prefix:...`, by the rest of their names."""
        return {
            metric.removeprefix(f"{prefix}:"): sum(seeds.values()) / len(seeds)
            for metric, seeds in self._index.get((dataset, q, method), {}).items()
            if metric.startswith(f"{prefix}:")
        }

    def titles(self, dataset: str, q: float | None) -> dict[str, str]:
        """The methods that have a result, each with the title that it was stored under."""
        titles = {}
        for (where, at, method), metrics in self._index.items():
            if (where, at) == (dataset, q) and method != DATA_ONLY:
                key = Key(dataset, q, method, min(next(iter(metrics.values()))))
                titles[method] = self.records.get(str(key), {}).get("title") or method
        return titles

    def records_of(self, dataset: str, q: float | None, method: str) -> list[dict[str, Any]]:
        """One for each seed that was trained."""
        seeds = {x for each in self._index.get((dataset, q, method), {}).values() for x in each}
        found = (self.records.get(str(Key(dataset, q, method, seed)), {}) for seed in sorted(seeds))
        return [record for record in found if "spec" in record]

    def code_used(self, dataset: str, q: float | None, method: str) -> set[tuple[str, str]]:
        """The stages behind a row's seeds, each with the digest of its code."""
        metrics = self._index.get((dataset, q, method), {})
        used: set[tuple[str, str]] = set()
        for seed in {seed for seeds in metrics.values() for seed in seeds}:
            record = self.records.get(str(Key(dataset, q, method, seed)), {})
            if "spec" in record:
                used |= {(record["spec"]["method"], record["code"])}
                used |= set(record.get("earlier_code", {}).items())
        return used

    def data_used(self, dataset: str) -> dict[str, Any] | None:
        """The record of one of the dataset's runs, for its sizes and note."""
        for (where, q, method), metrics in self._index.items():
            if where == dataset and method != DATA_ONLY:
                seed = min(min(seeds) for seeds in metrics.values())
                if (key := str(Key(dataset, q, method, seed))) not in self.records:
                    raise InputError(
                        f"{self.folder / 'runs.json'} has no record of {key}. Restore it from git, "
                        "or train again: cached runs are only scored."
                    )
                return self.records[key]
        return None

    def history(self, key: Key) -> pd.DataFrame | None:
        record = self.records.get(str(key))
        return pd.DataFrame(record["history"]).set_index("epoch") if record else None


def _may_be_sampled(dataset: str) -> bool:
    """Whether a dataset is a benchmark, which may be on disk in part."""
    return dataset in BENCHMARKS and BENCHMARKS[dataset].is_built_in


def _keys(rows: pd.DataFrame) -> list[Key]:
    columns = (rows[name].tolist() for name in Key._fields)  # far faster than going by rows
    return [
        Key(dataset, None if math.isnan(q) else q, method, seed)
        for dataset, q, method, seed in zip(*columns, strict=True)
    ]


def merge(folder: Path, entries: list[Entry]) -> None:
    """Add `entries` to the folder's results. A benchmark's sample never replaces more of it."""
    if not entries:
        return
    with lock(folder / "results"):
        stored = Results(folder)
        records = dict(stored.records)
        keys = {entry.key for entry in entries}
        is_given = pd.Series([key in keys for key in _keys(stored.rows)], dtype=bool)
        others = [] if is_given.all() else [stored.rows[~is_given]]
        tables = {}
        for _, table in stored.rows[is_given].groupby(list(Key._fields), dropna=False):
            tables[_keys(table.head(1))[0]] = table
        for entry in entries:
            old = tables.get(entry.key)
            sizes = {name: entry.record[name] for name in ("n_train", "n_test")}
            # A larger sample may split otherwise, so only the total tells.
            is_less = old is not None and sum(sizes.values()) < old[list(sizes)].iloc[0].sum()
            if is_less and _may_be_sampled(entry.key.dataset):
                _log.warning("%s used less data than the stored result, which is kept.", entry.key)
                continue
            columns = {"metric": list(entry.values), "value": list(entry.values.values())}
            table = pd.DataFrame(
                entry.key._asdict() | columns | sizes | {"run": entry.record["run"]}
            )
            if old is not None and old["run"].iloc[0] == entry.record["run"]:
                # The same run again: keep the measures that other parts added to it.
                table = pd.concat([old.drop(columns="q"), table]).drop_duplicates(
                    "metric", keep="last"
                )
            tables[entry.key] = table.assign(q=entry.key.q, format_version=FORMAT_VERSION)
            records[str(entry.key)] = entry.record
        rows = pd.concat(table.astype({"q": float}) for table in (*others, *tables.values()))
        rows = rows[COLUMNS].sort_values(COLUMNS[:5])
        # One run a line, so that git can merge results made on different machines.
        lines = ",\n".join(
            f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records)
        )
        write_text(
            folder / "runs.json",
            f'{{"format_version": {FORMAT_VERSION}, "runs": {{\n{lines}\n}}}}\n',
        )
        write_text(
            folder / "results.csv",
            rows.to_csv(index=False, float_format="%.9g", lineterminator="\n"),
        )
