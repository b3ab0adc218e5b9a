"""One file a method. Every file here is imported, so a new one needs no other edit."""

import pkgutil
from importlib import import_module

from gmbm_utils.methods.base import Context, Method
from gmbm_utils.methods.registry import METHODS, register_method

__all__ = ["METHODS", "Context", "Method", "register_method"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
