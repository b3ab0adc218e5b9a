"""What this process may use of the machine."""

import os


def cores() -> int:
    """The cores that this process may use, which a cluster's scheduler can restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
