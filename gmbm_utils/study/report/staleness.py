"""Which stored results come from other code, data or networks than the rest."""

import json
from collections.abc import Sequence
from typing import Any

from gmbm_utils.engine.core.notes import some
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import BENCHMARKS, load_dataset
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.training import keys
from gmbm_utils.errors import InputError
from gmbm_utils.study import variants
from gmbm_utils.study.results import Results

Row = tuple[str, float | None, str]  # a dataset, its q and a method


@keys.one_request()
def notes(results: Results, rows: Sequence[Row]) -> list[str]:
    """Word what a table must say, if its rows do not all come from today's code and one dataset."""
    marks: dict[str, dict[str, None]] = {}
    copies: dict[str, dict[str, str]] = {}  # by the data's settings: a method for each fingerprint
    for dataset, q, method in rows:
        marks.setdefault(stale_mark(results, dataset, q, method), {})[variants.title(method)] = None
        for record in results.records_of(dataset, q, method):
            each = copies.setdefault(json.dumps(_given(record["spec"]["data"])), {})
            each.setdefault(record["data_fingerprint"], variants.title(method))
    found = [f"Out of date{mark}: {some(titles, 12)}." for mark, titles in marks.items() if mark]
    for titles in [list(each.values()) for each in copies.values() if len(each) > 1][:1]:
        found.append(
            f"Some rows are from older data: {some(titles)} ran on different copies of a dataset."
        )
    return found


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that are off, which an earlier release may not have had."""
    return {name: value for name, value in sorted(settings.items()) if value}


def stale_mark(results: Results, dataset: str, q: float | None, name: str) -> str:
    used = results.code_used(dataset, q, name)
    if not all(keys.was_read(code) for _, code in used):
        return " (code not checked)"
    if len(dict(used)) < len(used) or any(keys.is_older(*stage) for stage in used):
        return " (older code)"
    records = results.records_of(dataset, q, name)
    if any(map(_has_other_network, records)):
        return " (older network)"
    return " (older data)" if any(map(_has_other_data, records)) else ""


def _has_other_network(record: dict[str, Any]) -> bool:
    """Whether that run tuned other stages of a ResNet than its dataset now asks for."""
    source = BENCHMARKS.get(record["spec"]["data"]["name"])
    wanted = source.tuned_stages if source else None
    return wanted not in (None, record["spec"]["network"]["tuned_stages"])


def _has_other_data(record: dict[str, Any]) -> bool:
    """Whether a dataset that the user registered gives other rows now than that run saw."""
    data = RunSpec.from_dict(record["spec"]).data
    if data.name not in BENCHMARKS or BENCHMARKS[data.name].is_built_in:
        return False
    try:
        return load_dataset(data, Workspace.locate()).fingerprint != record["data_fingerprint"]
    except InputError:  # its files are on another machine
        return False
