"""`gmbm cache`: how much the cache holds, and clearing it."""

from contextlib import suppress
from pathlib import Path

from gmbm_utils.engine.core.words import counted
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.tools.output.ownership import cached_files, run_files


def _size(files: list[Path]) -> str:
    total = sum(path.stat().st_size for path in files)
    return f"{total / 1e6:,.0f} MB" if total < 1e9 else f"{total / 1e9:,.1f} GB"


def describe(workspace: Workspace) -> str:
    return (
        f"The cache {workspace.cache} holds {_size(cached_files(workspace.cache))}, and the stored "
        f"runs beside it {_size(run_files(workspace.runs))}. `gmbm cache --clear` empties the "
        "cache."
    )


def clear(workspace: Workspace, runs: bool = False) -> str:
    """Only what we wrote there. Datasets, results and exported models are never touched."""
    ours = {workspace.cache: cached_files(workspace.cache)}
    if runs:
        ours[workspace.runs] = run_files(workspace.runs)
    lines = []
    for folder, files in ours.items():
        lines.append(f"Removed {_size(files)} from {folder}.")
        for path in files:
            path.unlink(missing_ok=True)
        for inner in {path.parent for path in files} - {folder}:
            with suppress(OSError):  # it holds a file of the user's
                inner.rmdir()
        if others := sum(path.is_file() for path in folder.rglob("*")):
            lines.append(f"Kept {counted(others, 'file')} there that gmbm did not write.")
    return " ".join(lines)
