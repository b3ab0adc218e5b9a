"""One file a benchmark. Every file here is imported, so a new one needs no other edit."""

import pkgutil
from importlib import import_module

from gmbm_utils.engine.datasets.registry import (
    BENCHMARKS,
    Benchmark,
    Published,
    benchmark,
    load_dataset,
    register_dataset,
)

__all__ = ["BENCHMARKS", "Benchmark", "Published", "benchmark", "load_dataset", "register_dataset"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
