"""An unfinished run's state after its last whole epoch."""

import hashlib
import io
import logging
from pathlib import Path
from typing import Any

import torch

from gmbm_utils.engine.core.files import write_bytes

_log = logging.getLogger(__name__)


def save(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_bytes(path, hashlib.sha256(buffer.getbuffer()).digest() + buffer.getvalue())


def load(path: Path) -> dict[str, Any] | None:
    """The saved state, or None if there is none or it is damaged."""
    if not path.exists():
        return None
    content = path.read_bytes()
    if hashlib.sha256(content[32:]).digest() != content[:32]:
        _log.warning("%s is damaged, so its run starts again.", path)
        return None
    return torch.load(io.BytesIO(content[32:]), map_location="cpu", weights_only=True)
