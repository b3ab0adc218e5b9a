"""What the own-data notebooks need: fresh folders, and errors in their own terms."""

import itertools
from contextlib import AbstractContextManager
from pathlib import Path

from gmbm_utils.core.words import short, spelt

_PARAMETERS = {
    "bias": "biases", "score": "scores", "prediction": "predictions", "label": "label",
    "split": "split", "method": "method", "backbone": "backbone", "train": "train", "out": "out",
    "image": "image", "table": "table", "overwrite": "overwrite",
}  # fmt: skip


def unused_folder(table: object, name: str) -> Path:
    """`name` beside the table or, if that is taken, `name-2` and so on."""
    home = Path(table).parent if isinstance(table, str | Path) else Path.cwd()
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(home / each for each in names if not (home / each).exists())


def _as_parameter(name: str, value: object) -> str:
    if name in _PARAMETERS:
        return f"`{_PARAMETERS[name]}{'' if value is None else f' = {value!r}'}`"
    return f'`options["{name}"]`' if value is None else f"`options = {short({name: value})}`"


def errors_in_its_terms() -> AbstractContextManager[None]:
    """Have messages name each option as the notebook's parameter."""
    return spelt(_as_parameter)
