"""Import paths of earlier releases, and where their names live now."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Modules that kept their names, by their old package and their new one.
_CARRIED = {
    ("", "core"): "console errors files images",
    ("", "models"): "devices",
    ("", "own_data"): "audit_report auditing categories examples fitting",
    ("", "paper"): "bench latent results search shift study theory",
    ("", "training"): "checkpoints",
    ("methods.", "framework"): "base completion heads pipelines priors registry regularised "
    "selection spec",
    ("own_data.", "own_data.auditing"): "comparison model_scores uncertainty",
    ("own_data.", "own_data.commands"): "cache_folder examples notebooks predicting",
    ("own_data.", "own_data.discovery"): "shortcuts",
    ("own_data.", "own_data.inputs"): "blanks categories joining reader splitting survey "
    "table_files",
    ("own_data.", "own_data.pages"): "audit_report audit_tables fit_report run_audit "
    "shortcut_report",
}
# A module that was split lists its parts. Those without PyTorch come first, and are tried first.
MOVED = {
    f"{old}{name}": [f"{new}.{name}"]
    for (old, new), names in _CARRIED.items()
    for name in names.split()
} | {
    "arrays": ["core.disk_array"],
    "batches": ["models.feed", "methods.priors", "models.devices"],
    "catalogue": ["paper.variants", "methods.pipelines"],
    "config": [
        "core.settings", "core.workspace", "paper.profiles", "methods.spec", "methods.registry",
    ],
    "costs": ["training.costs", "core.console"],
    "data": ["core.dataset"],
    "datasets.own_images": ["own_data.image_table"],
    "experiments": ["paper.plan"],
    "launch": ["training.pool"],
    "measures": ["paper.entries", "own_data.run_audit"],
    "model_folder": ["own_data.model_folder", "own_data.predicting"],
    "own_data.embedding": ["own_data.commands.embedding", "own_data.inputs.features"],
    "own_data.image_paths": ["own_data.inputs.image_paths", "own_data.inputs.folder_layout"],
    "own_data.image_table": ["own_data.inputs.image_table", "own_data.inputs.image_dataset"],
    "own_data.output_folder": ["own_data.export.output_folder", "own_data.export.ownership"],
    "own_data.audit_words": [
        "own_data.pages.audit_words", "own_data.pages.audit_cautions", "own_data.pages.figures",
    ],
    "own_data.model_folder": ["own_data.export.model_folder", "own_data.pages.card"],
    "own_data.fit_plan": ["own_data.fitting.plan"],
    "store": ["training.runs", "training.keys"],
    "text": ["core.table"],
    "train": ["training.loop", "training.cache"],
    "user_table": ["own_data.reader", "own_data.table_files"],
}  # fmt: skip
# Modules whose names now belong to packages.
_NOW_PACKAGES = {
    "own_data.auditing": ["own_data.commands.auditing"],
    "own_data.discovery": ["own_data.commands.discovering"],
    "own_data.fitting": ["own_data.commands.fitting"],
    "own_data.pages": ["own_data.pages.web"],
}


def _homes(module: str) -> Iterator[ModuleType]:
    old = module.removeprefix("gmbm_utils.")
    for home in MOVED.get(old) or _NOW_PACKAGES.get(old, []):
        found = import_module(f"gmbm_utils.{home}")
        yield from _homes(home) if home in MOVED or home in _NOW_PACKAGES else [found]


def _home_of(module: str, name: str) -> ModuleType | None:
    homes = () if name.startswith("__") else _homes(module)
    return next((home for home in homes if name in vars(home)), None)


def _names(module: str) -> list[str]:
    return sorted({name for home in _homes(module) for name in vars(home) if name[0] != "_"})


def forwarder(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that finds the names and submodules which `module` once had."""

    def find(name: str) -> Any:
        path = f"{module}.{name}"
        folders = getattr(sys.modules.get(module), "__dict__", {}).get("__path__", [])
        # `from package import submodule` asks here first, and must not import the old homes.
        if path.removeprefix("gmbm_utils.") in MOVED or PathFinder.find_spec(path, folders):
            return import_module(path)
        if name == "__all__" and _names(module):
            return _names(module)
        if home := _home_of(module, name):
            return getattr(home, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Alias(ModuleType):
    """Reads and sets each name where it lives now."""

    def __dir__(self) -> list[str]:
        return _names(self.__name__)

    def __getattr__(self, name: str) -> Any:
        return forwarder(self.__name__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(_home_of(self.__name__, name) or self)[name] = value


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "gmbm_utils" and rest in MOVED else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    # First in line, so that a file left behind by an earlier install cannot shadow an alias.
    sys.meta_path.insert(0, _Finder())
