"""`gmbm cache`: how much the cache holds, and clearing it."""

import shutil
from pathlib import Path

from gmbm_utils.core.workspace import Workspace


def _size(folder: Path) -> str:
    total = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return f"{total / 1e6:,.0f} MB" if total < 1e9 else f"{total / 1e9:,.1f} GB"


def describe(workspace: Workspace) -> str:
    return (
        f"The cache {workspace.cache} holds {_size(workspace.cache)}, and the stored runs beside "
        f"it {_size(workspace.runs)}. `gmbm cache --clear` empties the cache."
    )


def clear(workspace: Workspace, runs: bool = False) -> str:
    """Datasets, results and exported models are never touched."""
    lines = []
    for folder in (workspace.cache, workspace.runs) if runs else (workspace.cache,):
        lines.append(f"Removed {_size(folder)} from {folder}.")
        if folder.exists():
            shutil.rmtree(folder.resolve())
            folder.resolve().mkdir()
    return " ".join(lines)
