"""How far a long pass has come, as a line of the log now and then."""

import io
import logging
import threading

from tqdm import tqdm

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
