"""What the own-data notebooks need: fresh folders, saved models, and errors in their own terms."""

import itertools
from contextlib import AbstractContextManager
from pathlib import Path

from torch import nn

from gmbm_utils.engine.networks.weights import load_whole, read_weights, wrong_weights
from gmbm_utils.errors import InputError, short, spelt
from gmbm_utils.tools.model.folder import CONFIG, load_model

_PARAMETERS = {
    "bias": "biases", "score": "scores", "prediction": "predictions", "label": "label",
    "split": "split", "method": "method", "backbone": "backbone", "train": "train", "out": "out",
    "image": "image", "table": "table", "overwrite": "overwrite",
}  # fmt: skip


def unused_folder(table: object, name: str) -> Path:
    """`name` beside the table or, if that is taken, `name-2` and so on."""
    home = Path(table).expanduser().parent if isinstance(table, str | Path) else Path.cwd()
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(home / each for each in names if not (home / each).exists())


def saved_model(saved: str | Path | nn.Module, architecture: str | None) -> nn.Module:
    """From a folder of `fit`, or from weights for a timm model."""
    import timm

    if isinstance(saved, nn.Module):
        return saved
    if architecture is None:
        if not (Path(saved).expanduser() / CONFIG).exists():
            raise InputError(
                f"{saved} is no folder that `fit` wrote. For a file of weights, set `architecture` "
                "to its name in timm, such as 'resnet18'."
            )
        return load_model(saved)
    if not timm.is_model(architecture):
        raise InputError(f"timm has no model {architecture!r}. timm.list_models() names them.")
    try:
        state = read_weights(str(saved))
        last = timm.models.get_pretrained_cfg(architecture).classifier  # type: ignore[union-attr]
        module = timm.create_model(architecture, num_classes=len(state[f"{last}.weight"]))
        load_whole(module, state)
    except InputError:
        raise
    except Exception as error:  # each format and each mismatch has its own exception
        raise wrong_weights(str(saved), architecture, error) from error
    return module.eval()


def _as_parameter(name: str, value: object) -> str:
    if name in _PARAMETERS:
        return f"`{_PARAMETERS[name]}{'' if value is None else f' = {value!r}'}`"
    return f'`options["{name}"]`' if value is None else f"`options = {short({name: value})}`"


def errors_in_its_terms() -> AbstractContextManager[None]:
    """Have messages name each option as the notebook's parameter."""
    return spelt(_as_parameter)
