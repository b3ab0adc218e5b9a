"""The site's reference, made from the public names' docstrings."""

import inspect
from types import ModuleType
from typing import Any

import gmbm_utils


def public_names() -> dict[str, Any]:
    """Find what the package offers, with the members of `losses` and `nn` under dotted names."""
    found: dict[str, Any] = {}
    for name in gmbm_utils.__all__:
        if isinstance(value := getattr(gmbm_utils, name), ModuleType):
            found |= {f"{name}.{member}": getattr(value, member) for member in value.__all__}
        else:
            found[name] = value
    return found


def reference() -> str:
    """Write what `help()` says of each, as Markdown."""
    parts = [
        "# Python reference",
        "Every name imports from `gmbm_utils`. A command's options are its function's parameters, "
        "with dashes for underscores.",
    ]
    for name, value in sorted(public_names().items(), key=lambda item: item[0].lower()):
        summary, _, rest = (inspect.getdoc(value) or "").partition("\n\n")
        parts += [f"## {name}", summary, f"```text\n{rest}\n```"]
    return "\n\n".join(parts) + "\n"
