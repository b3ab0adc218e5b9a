"""Pictures that a table holds in its cells. Each becomes a file in the cache, named by content."""

import hashlib
from collections.abc import Mapping

from gmbm_utils.core.files import file_digest, write_bytes
from gmbm_utils.core.workspace import Workspace

FOLDER = "held"


def named(cell: object) -> str:
    """The text of a cell of bytes, or of a hub dataset's {bytes, path}."""
    if isinstance(cell, Mapping):
        return cell.get("path") or ""
    return cell[:200].decode(errors="replace") if isinstance(cell, bytes) else str(cell or "")


def spooled(cell: object) -> object:
    """The path of a cell's picture. A cell that holds none stays as it is."""
    content = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if not isinstance(content, bytes):
        return named(cell) if isinstance(cell, Mapping) else cell
    name = hashlib.sha256(content).hexdigest()
    path = Workspace.locate().cache / FOLDER / name
    if not (path.exists() and file_digest(path) == name):
        write_bytes(path, content)
    return str(path)
