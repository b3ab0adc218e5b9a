"""A run's name: it changes when, and only when, something that shapes the run does."""

import json
import logging
import platform
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gmbm_utils.core.code import Code
from gmbm_utils.core.files import digest
from gmbm_utils.core.settings import GIVEN_EMBEDDINGS, Network
from gmbm_utils.core.words import some
from gmbm_utils.framework.registry import is_built_in
from gmbm_utils.framework.spec import RunSpec
from gmbm_utils.methods import METHODS
from gmbm_utils.models import backbones, devices, precision
from gmbm_utils.models.weights import weights_digest
from gmbm_utils.training.loop import Trainer

_log = logging.getLogger(__name__)
# Code that was tidied, but whose pinned values stayed the same, keeps the digest of its results.
SAME_CODE = Path(__file__).with_name("same_code.json")
_LOOP = (
    Trainer.__init__, Trainer._new_method, Trainer._fit_trial,
    Trainer.order, Trainer.step, Trainer.epoch, Trainer._steps,
)  # fmt: skip
_DECLARATIONS = (
    "Options", "name", "title", "offered", "grid", "stages", "pretrained_defaults",
    "former_defaults", "default_backbone", "relative_cost", "cost", "splits_over_processes",
    "reads_validation", "is_plain", "always_compared", "measures", "unused", "holds_out",
    "ranges",
)  # fmt: skip
_UNREAD = "unread-"
_requests: list[dict[Any, str]] = []


@contextmanager
def one_request() -> Iterator[None]:
    """Within it, each method's code is read once, so that training cannot change a run's key."""
    _requests.append(_requests[-1] if _requests else {})
    try:
        yield
    finally:
        _requests.pop()


def run_key(spec: RunSpec, fingerprint: str, device_type: str = "", processes: int = 1) -> str:
    """The device and the process count are ignored: they are facts in the run's record."""
    settings = spec.to_dict()
    settings["parent"] = spec.parent and run_key(spec.parent, fingerprint)
    settings["network"]["weights"] = _weights_identity(spec.network)
    key = digest(settings, fingerprint, code_digest(spec.method))
    return f"{spec.data.name}-{spec.method}-{key}"


def _weights_identity(network: Network) -> str:
    if not network.pretrained or network.name == GIVEN_EMBEDDINGS:
        return ""
    if not network.embeds:
        return weights_digest(network.weights)
    # What "auto" gives depends on the device, which is a fact of the run and not a setting.
    return backbones.identity(network) + (precision.FLOAT32 if precision.is_exact() else "")


def code_digest(method: str) -> str:
    """A digest of the code that trains `method`, be it in a file or in a notebook's cell.

    If that uses a value which cannot be read, each request gets a new digest.
    """
    known = _requests[-1] if _requests else {}
    if METHODS[method] not in known:
        code = code_of(method)
        found = digest(sorted(code.lines))
        if code.opaque:
            _log.warning(
                "%s uses %s, whose content cannot be compared with an earlier run's. So it trains "
                "afresh each time.",
                *(method, some(code.opaque)),
            )
            found = devices.first_rank_says(_UNREAD + uuid.uuid4().hex[:16])
        known[METHODS[method]] = _same_code()["digests"].get(found, found)
    return known[METHODS[method]]


def was_read(code: str) -> bool:
    return not code.startswith(_UNREAD)


def is_older(method: str, code: str) -> bool:
    """Whether `code`, a stored digest, is known not to be that of `method` as it is now."""
    if method not in METHODS or not was_read(code):
        return False
    # Another Python prints the same code otherwise, which must not outdate the committed results.
    python = ".".join(platform.python_version_tuple()[:2])
    if is_built_in(METHODS[method]) and python != _same_code()["python"]:
        return False
    return code != code_digest(method)


def code_of(method: str) -> Code:
    return Code([METHODS[method], *_LOOP], _is_outside, _DECLARATIONS, [METHODS, Trainer])


def _is_outside(module: str) -> bool:
    """What a module that says so does is no part of training, or is in the key as a setting."""
    return "_OUTSIDE_RUN_KEYS" in getattr(sys.modules.get(module), "__dict__", ())


@cache
def _same_code() -> dict[str, Any]:
    return json.loads(SAME_CODE.read_text(encoding="utf-8"))
