"""Progress lines, the same in a terminal and in a notebook."""

import io
import logging
import sys
import threading
import warnings
from typing import TextIO

from tqdm import tqdm

PREFIX = "· "  # marks progress, which the notebooks' stored outputs leave out


class _Lines(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A closed pipe is no reason to stop the work, or to print a traceback.
        if not isinstance(sys.exception(), BrokenPipeError):
            super().handleError(record)


def show_progress(stream: TextIO | None = None) -> None:
    """Print the package's log, unless the program has set up logging of its own."""
    warnings.filterwarnings("ignore", "IProgress not found")  # the hub client's, in a notebook
    logger = logging.getLogger("gmbm_utils")
    if not logger.hasHandlers():
        handler = _Lines(stream or sys.stdout)
        handler.setFormatter(logging.Formatter(PREFIX + "%(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_COUNT = "{desc}: {n:,.0f}"
_COUNT_OF_TOTAL = _COUNT + " of {total:,.0f}, about {remaining} left"


class Progress(tqdm):
    monitor_interval = 0

    def __init__(self, title: str, total: float | None, line: str | None = None) -> None:
        super().__init__(
            desc=title,
            total=total,
            bar_format=line or (_COUNT_OF_TOTAL if total else _COUNT),
            file=io.StringIO(),
            leave=False,
            miniters=0,
            mininterval=_SECONDS_BETWEEN_LINES,
            delay=_SECONDS_BETWEEN_LINES,
            smoothing=0,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # an empty one would only clear the terminal's line
            _log.info("%s", self)


Progress.set_lock(threading.RLock())  # its own would be shared between processes
