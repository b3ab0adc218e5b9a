"""Progress lines, the same in a terminal and in a notebook."""

import logging
import sys
import time
import warnings
from typing import TextIO

_OUTSIDE_RUN_KEYS = True  # see training/keys.py
PREFIX = "· "  # how the notebook runner tells progress from a cell's other output
_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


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


class Progress:
    """Count finished items, and now and then say how long the rest will take at this pace."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._started = self._shown = time.monotonic()

    def advance(self, items: int) -> None:
        self._done += items
        now = time.monotonic()
        if now - self._shown < _SECONDS_BETWEEN_LINES or self._done >= self._total:
            return
        self._shown = now
        pace = self._done / (now - self._started)
        left = duration((self._total - self._done) / pace)
        _log.info(
            f"{self._title}: {self._done:,} of {self._total:,}, {pace:.0f} a second, "
            f"about {left} left"
        )
