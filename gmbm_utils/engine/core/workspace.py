"""Where files go, and what this process may use of the machine."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gmbm_utils.errors import InputError, option

_CHECKOUT = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class Workspace:
    """The folders of datasets, runs, caches and figures."""

    data: Path  # datasets; may be read-only
    store: Path  # runs and caches
    figures: Path

    @property
    def cache(self) -> Path:
        """The folder of caches, or a temporary one if that cannot be written."""
        folder = self.store / "cache"
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        return folder if os.access(nearest, os.W_OK) else Path(_scratch().name)

    @property
    def runs(self) -> Path:
        return self.store / "runs"

    @property
    def committed(self) -> Path:
        """The results that we publish. An installed copy has only the user's own."""
        return (
            _CHECKOUT / "figures" if (_CHECKOUT / "run_all.sh").exists() else self.figures
        ) / "full"

    @classmethod
    def locate(cls, data: str | Path | None = None) -> "Workspace":
        """Find the folders: outputs go under `GMBM_HOME`, else the checkout.

        An installed copy draws figures in the current folder, and caches in the platform's.
        """
        chosen = os.environ.get("GMBM_HOME")
        if not chosen and (_CHECKOUT / "run_all.sh").exists():
            chosen = str(_CHECKOUT)
        home = Path(chosen or Path.cwd()).resolve()
        named = data or os.environ.get("GMBM_DATA")
        folder = Path(named or home / "data").expanduser().resolve()
        if named and not folder.is_dir():
            raise InputError(
                f"The data folder {folder} does not exist. Check {option('data')} and GMBM_DATA."
            )
        return cls(folder, home / "data" if chosen else _platform_cache(), home / "figures")


@functools.cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


def _platform_cache() -> Path:
    # Imported late: `run_all.sh` reads this module before anything is installed.
    from platformdirs import user_cache_path

    return user_cache_path("gmbm", appauthor=False)


def cores() -> int:
    """Count the cores that this process may use, within a scheduler's grant and `torchrun`."""
    import loky

    return max(1, loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
