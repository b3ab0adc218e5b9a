"""What this process may use of the machine."""

import os


def cores() -> int:
    """Within a scheduler's or a container's grant, and shared among `torchrun`'s processes."""
    import loky

    return max(1, loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
