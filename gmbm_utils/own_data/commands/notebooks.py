"""What the own-data notebooks need: fresh folders, and errors in their own terms."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gmbm_utils.core.errors import InputError

_PARAMETERS = {
    "bias": "biases", "score": "scores", "prediction": "predictions", "label": "label",
    "split": "split", "method": "method", "backbone": "backbone", "train": "train", "out": "out",
}  # fmt: skip
_SWITCHES = ("drop_blank", "keep_blank", "skip_unreadable")


def unused_folder(table: object, name: str) -> Path:
    """`name` beside the table or, if that is taken, `name-2` and so on."""
    home = Path(table).parent if isinstance(table, str | Path) else Path.cwd()
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(home / each for each in names if not (home / each).exists())


def _as_parameter(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    if name == "overwrite":
        return "`overwrite = True`"
    if name in _PARAMETERS:
        return f"`{_PARAMETERS[name]}`"
    if name in _SWITCHES:
        return f'`options = {{"{name}": True}}`'
    return f'`options["{"bins" if name == "bin" else name}"]` '


@contextmanager
def errors_in_its_terms() -> Iterator[None]:
    """Reword the command line's flags as the notebook's parameters."""
    try:
        yield
    except InputError as error:
        message = re.sub(
            r"\b([Pp])ass (?=--)", lambda m: "Set " if m[1] == "P" else "set ", str(error)
        )
        raise InputError(re.sub(r"(?<!\S)--([a-z-]+)=?", _as_parameter, message)) from None
