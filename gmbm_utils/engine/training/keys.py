"""A run's name: it changes when, and only when, something that shapes the run does."""

import inspect
import json
import logging
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from gmbm_utils import digits, losses, models, nn
from gmbm_utils.engine.core.code import Code
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.notes import some
from gmbm_utils.engine.core.settings import GIVEN_EMBEDDINGS, Network
from gmbm_utils.engine.framework.registry import is_built_in
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks import backbones, devices
from gmbm_utils.engine.networks.weights import weights_digest

_log = logging.getLogger(__name__)

# Stored runs and results name a method's version 1 by the digest that its code then had.
_FIRST_VERSIONS = json.loads(Path(__file__).with_name("first_versions.json").read_bytes())
# The settings that every key holds. Any other counts only away from its default, so that adding one
# changes no key.
_FIRST_SETTINGS = json.loads(Path(__file__).with_name("first_settings.json").read_bytes())
# The small module's digest and members when the pins last held. `python tests/pins.py` writes it.
PINNED_CODE = Path(__file__).with_name("pinned_code.txt")
_SMALL_MODULE = (digits, losses, models, nn)
_DECLARATIONS = ("name", "title", "offered", "ranges")
_UNREAD = "unread-"
_PINNED, *_PINNED_MEMBERS = PINNED_CODE.read_text().split()
_requests: list[dict[Any, str]] = []


@contextmanager
def one_request() -> Iterator[None]:
    """Read each method's code only once in this context, so that training changes no key."""
    _requests.append(_requests[-1] if _requests else {})
    try:
        yield
    finally:
        _requests.pop()


def run_key(spec: RunSpec, fingerprint: str) -> str:
    """Name a run by a digest of its settings, data and code.

    The device and the process count are left out: they are facts in the run's record.
    """
    settings = spec.to_dict()
    for part in ("data", "network", "recipe"):
        kind = type(getattr(spec, part))
        _drop_later_defaults(settings[part], kind, kind.__name__)
    ours: Any = next((x for x in METHODS[spec.method].__mro__ if _is_versioned(x)), None)
    if ours:
        _drop_later_defaults(settings["options"], ours.Options, ours.name)
    settings["parent"] = spec.parent and run_key(spec.parent, fingerprint)
    settings["network"]["weights"] = _weights_identity(spec.network)
    del settings["network"]["precision"]  # it is part of that identity, where it has an effect
    for name in METHODS[spec.method].passed_on:
        del settings["options"][name]
    key = digest(settings, fingerprint, code_name(spec.method))
    return f"{spec.data.name}-{spec.method}-{key}"


def _drop_later_defaults(values: dict[str, Any], kind: Any, owner: str) -> None:
    for field in fields(kind):
        is_later = field.name not in _FIRST_SETTINGS.get(owner, ())
        if is_later and values.get(field.name, MISSING) == field.default:
            del values[field.name]


def _weights_identity(network: Network) -> str:
    if not network.pretrained or network.name == GIVEN_EMBEDDINGS:
        return ""
    if not network.embeds:
        return weights_digest(network.weights)
    return backbones.identity(network) + network.precision


def small_module_members() -> dict[str, Any]:
    """Find the small module's functions and classes, as they are loaded."""
    return {
        f"{module.__name__}.{name}": value
        for module in _SMALL_MODULE
        for name, value in sorted(vars(module).items())
        if inspect.isfunction(value) or inspect.isclass(value)
    }


def small_module_code(names: Collection[str] | None = None) -> str:
    """Digest the code of those members, or of the ones that `names` lists, less comments."""
    members = {k: x for k, x in small_module_members().items() if names is None or k in names}
    known = _requests[-1] if _requests else {}
    if (key := tuple(members)) not in known:
        code = Code(members, modules=[module.__name__ for module in _SMALL_MODULE])
        known[key] = digest(sorted(code.lines))
    return known[key]


def code_name(method: str) -> str:
    """Name what computes a method's runs. An edit to the small module changes it for every method.

    An addition to it changes no built-in method, which cannot call that without an edit.
    """
    is_ours = _is_versioned(METHODS[method])
    shared = small_module_code(_PINNED_MEMBERS if is_ours else None)
    return _own_code(method) + ("" if shared == _PINNED else f", edit {shared}")


def _own_code(method: str) -> str:
    """A built-in method's version, or a digest of the code of a user's, in a file or a cell.

    If that code uses a value which cannot be read, each request gets a new name.
    """
    kind = METHODS[method]
    if _is_versioned(kind):
        name = f"version {kind.version}"
        return _FIRST_VERSIONS.get(method, name) if kind.version == 1 else name
    known = _requests[-1] if _requests else {}
    if kind not in known:
        code = Code(kind, _DECLARATIONS)
        # ERM's version stands for the loop and the networks, which every method shares.
        ours = [base for base in (*kind.__mro__, METHODS["erm"]) if _is_versioned(base)]
        lines = code.lines | code.named_files()
        known[kind] = digest(sorted(lines), [vars(base)["version"] for base in ours])
        if code.opaque:
            _log.warning(
                "%s uses %s, whose content cannot be compared with an earlier run's. So it trains "
                "afresh each time.",
                method,
                some(code.opaque),
            )
            known[kind] = devices.first_rank_says(_UNREAD + uuid.uuid4().hex[:16])
    return known[kind]


def _is_versioned(kind: type) -> bool:
    return is_built_in(kind) and "version" in vars(kind)


def was_read(code: str) -> bool:
    return not code.startswith(_UNREAD)


def is_older(method: str, code: str) -> bool:
    """Whether `code`, a stored name, is known not to be that of `method` as it is now."""
    return method in METHODS and was_read(code) and code != code_name(method)


small_module_code()  # read the source now, before a file can change
