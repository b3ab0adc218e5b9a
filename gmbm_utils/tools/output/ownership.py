"""The one rule for deleting and replacing: a file is ours only if it shows that we wrote it.

In an output folder, it is listed with its checksum. In the cache and among the runs, its name is
one that only we give, which mostly holds a digest.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gmbm_utils.engine.core.files import digest, file_digest
from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.stores import open_memo
from gmbm_utils.engine.core.workspace import Workspace

CHECKSUMS = "checksums.json"
MADE_BY = "gmbm-utils"
PENDING = ".gmbm-pending"
_KEY = "[0-9a-f]{16}"
_RUN = rf"[\w+-]+-{_KEY}"
_PARTIAL = r"(\.[0-9a-f]{8}\.)?"  # a write that was killed
_CACHED = re.compile(
    rf"{_PARTIAL}((pixels|vectors|trunk|encoded)-{_KEY}|activations-{_RUN})\.(bin|json|bin\.lock)"
    rf"|((embeddings|patches|tokens)-{_KEY}|backbones|digests|looks|written|phrases|coco)\.sqlite"
    r"(-journal|\.lock)?|(coco|mnist)\.lock"
    rf"|held/{_PARTIAL}[0-9a-f]{{64}}"
    rf"|mnist/{_PARTIAL}((train|t10k)-(images-idx3|labels-idx1)-ubyte|source\.txt)"
)
_OF_A_RUN = re.compile(
    rf"{_RUN}(\.lock|/{_PARTIAL}(run\.json|weights\.safetensors|outputs\.npz|checkpoint))"
)
_PREDICTED = re.compile(
    rb'image(,prediction(,probability_[^,]*|,"probability_.*")+|(,shortcut_\d)+)'
)
# Version 1 kept no checksums, so its files are known by words near their start.
_WORDS_OF_VERSION_1 = {
    "model.safetensors": b"",
    "config.json": b"",
    "README.md": b"# Model card\n\nPredicts ",
    "predictions.csv": b"image,prediction",
    "metrics.json": b'"format_version": 1',
    "report.html": b"<title>Bias audit: ",
}


def current(folder: Path, name: str) -> Path:
    """Where a file is, even if a write was killed half way."""
    pending = folder / PENDING / name
    return pending if pending.exists() else folder / name


def checksums(folder: Path) -> dict[str, str]:
    """Read the checksums of the files that we wrote there. Empty if there are none."""
    try:
        listing = json.loads(current(folder, CHECKSUMS).read_text(encoding="utf-8"))
        return dict(listing["sha256"]) if listing["made_by"] == MADE_BY else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _is_version_1(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        return config["format_version"] == 1 and config["made_by"].startswith(MADE_BY)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def is_our_output(folder: Path, name: str) -> bool:
    path = current(folder, name)
    if not path.is_file():
        return False
    if known := checksums(folder):
        return name == CHECKSUMS or known.get(name) == file_digest(path)
    with path.open("rb") as stream:
        start = stream.read(400)
    return _is_version_1(folder) and _WORDS_OF_VERSION_1.get(name, b"\0" * 401) in start


def record_written(path: Path, cache: Path) -> None:
    with open_memo(cache / "written.sqlite") as memo:
        memo.put([(digest(str(path.resolve())), file_digest(path).encode())])


def is_our_table(path: Path, cache: Path) -> bool:
    """Whether `predict` wrote it: by the digest that we kept or, failing that, by its header."""
    with open_memo(cache / "written.sqlite") as memo:
        if known := memo.get(digest(str(path.resolve()))):
            return known.decode() == file_digest(path)
    with path.open("rb") as stream:
        return bool(_PREDICTED.fullmatch(stream.readline().strip()))


def cached_files(cache: Path) -> list[Path]:
    # MNIST's files have their usual names, so they are ours only beside our record of their source.
    is_fetched = (cache / "mnist/source.txt").exists()
    return [x for x in _files_named(cache, _CACHED) if is_fetched or x.parent != cache / "mnist"]


def run_files(runs: Path) -> list[Path]:
    return list(_files_named(runs, _OF_A_RUN))


def _files_named(folder: Path, names: re.Pattern[str]) -> Iterator[Path]:
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        is_linked = path.is_symlink() or (path.parent != folder and path.parent.is_symlink())
        if (
            names.fullmatch(path.relative_to(folder).as_posix())
            and path.is_file()
            and not is_linked
        ):
            yield path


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
    """Empty the cache, and with `runs` the stored runs.

    Only what we wrote there. Datasets, results and exported models are never touched.
    """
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
            lines.append(f"Kept {plural(others, 'file')} there that gmbm did not write.")
    return " ".join(lines)
