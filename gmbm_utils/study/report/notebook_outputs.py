"""The outputs that are committed inside the notebooks, and whether they still match their cells."""

import hashlib
import json
import re
from collections.abc import Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any

from gmbm_utils.engine.core.console import PREFIX

_STAMP = "gmbm_outputs_of"


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _code_cells(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        cell
        for cell in notebook["cells"]
        if cell["cell_type"] == "code"
        and "injected-parameters" not in cell["metadata"].get("tags", [])
    ]


def names_own_files(path: Path) -> bool:
    """Whether its parameters name a reader's own data, which must not be published."""
    cells = [x for x in _code_cells(_read(path)) if "parameters" in x["metadata"].get("tags", [])]
    text = "".join(line for cell in cells for line in cell["source"])
    return bool(re.search(r"^(table|images|model|train) *=(?! *None\b)", text, re.M))


def _stamp(notebook: dict[str, Any]) -> str:
    sources = ["".join(cell["source"]) for cell in _code_cells(notebook)]
    counts = [len(cell["outputs"]) for cell in _code_cells(notebook)]
    return hashlib.sha256(json.dumps([sources, counts]).encode()).hexdigest()[:16]


def is_widget(output: Mapping[str, Any]) -> bool:
    """Whether it needs a running kernel, and so cannot be stored or published."""
    return "application/vnd.jupyter.widget-view+json" in output.get("data", {})


def _without_progress(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = []
    for output in filterfalse(is_widget, outputs):
        if output["output_type"] == "stream":
            lines = "".join(output["text"]).splitlines(keepends=True)
            output = output | {"text": [line for line in lines if not line.startswith(PREFIX)]}
        elif "text/html" in output.get("data", {}):
            output["data"].pop("text/plain", None)
        if output.get("text") != []:
            kept.append(output)
    return kept


def store(executed: Path, source: Path, places: Mapping[Path, str]) -> None:
    """Copy a run's outputs into the notebook. `places` renames this machine's folders."""
    notebook = _read(source)
    pairs = zip(_code_cells(notebook), _code_cells(_read(executed)), strict=True)
    for count, (cell, ran) in enumerate(pairs, 1):
        cell["execution_count"] = count
        cell["outputs"] = _without_progress(ran["outputs"])
        for output in cell["outputs"]:
            if "execution_count" in output:
                output["execution_count"] = count
    notebook["metadata"][_STAMP] = _stamp(notebook)
    text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)
    for folder, name in places.items():
        text = text.replace(json.dumps(str(folder))[1:-1], name)
    source.write_text(text + "\n", encoding="utf-8")


def is_current(path: Path) -> bool:
    notebook = _read(path)
    has_outputs = any(cell["outputs"] for cell in _code_cells(notebook))
    return has_outputs and notebook["metadata"].get(_STAMP) == _stamp(notebook)
