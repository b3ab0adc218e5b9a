"""Progress lines, the same in a terminal and in a notebook."""

import logging
import sys
from typing import TextIO

PREFIX = "· "  # how the notebook runner tells progress from a cell's other output


def show_progress(stream: TextIO | None = None) -> None:
    """Print the package's log, unless the program has set up logging of its own."""
    logger = logging.getLogger("gmbm_utils")
    if not logger.hasHandlers():
        handler = logging.StreamHandler(stream or sys.stdout)
        handler.setFormatter(logging.Formatter(PREFIX + "%(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
