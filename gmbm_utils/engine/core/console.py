"""Progress lines, the same in a terminal and in a notebook."""

import logging
import sys
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TextIO

PREFIX = "· "  # marks progress, which the notebooks' stored outputs leave out
TYPED: ContextVar[Sequence[str]] = ContextVar("typed", default=())  # the words after `gmbm`


class _Lines(logging.StreamHandler):
    """A log handler that prints progress lines."""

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
    """Format seconds for a reader."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
