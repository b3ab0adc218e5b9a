"""Import paths of earlier releases, and where their names live now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module that was split lists its parts. Those without PyTorch come first, and are tried first.
MOVED = {
    "arrays": ["core.disk_array"],
    "audit_report": ["own_data.audit_report"],
    "auditing": ["own_data.auditing"],
    "batches": ["models.feed", "methods.priors", "models.devices"],
    "bench": ["paper.bench"],
    "catalogue": ["paper.variants", "methods.pipelines"],
    "categories": ["own_data.categories"],
    "checkpoints": ["training.checkpoints"],
    "config": [
        "core.settings",
        "core.workspace",
        "paper.profiles",
        "methods.spec",
        "methods.registry",
    ],
    "console": ["core.console"],
    "costs": ["training.costs", "core.console"],
    "data": ["core.dataset"],
    "datasets.own_images": ["own_data.image_table"],
    "devices": ["models.devices"],
    "errors": ["core.errors"],
    "examples": ["own_data.examples"],
    "experiments": ["paper.plan"],
    "files": ["core.files"],
    "fitting": ["own_data.fitting"],
    "images": ["core.images"],
    "latent": ["paper.latent"],
    "launch": ["training.pool"],
    "measures": ["paper.entries", "own_data.run_audit"],
    "model_folder": ["own_data.model_folder", "own_data.predicting"],
    "results": ["paper.results"],
    "search": ["paper.search"],
    "shift": ["paper.shift"],
    "store": ["training.runs", "training.keys"],
    "study": ["paper.study"],
    "text": ["core.table"],
    "theory": ["paper.theory"],
    "train": ["training.loop", "training.cache"],
    "user_table": ["own_data.reader", "own_data.table_files"],
}


class _Alias(ModuleType):
    """Reads and sets each name where it lives now."""

    def _homes(self) -> Any:
        old = self.__name__.removeprefix("gmbm_utils.")
        return (import_module(f"gmbm_utils.{home}") for home in MOVED[old])

    def _home_of(self, name: str) -> ModuleType | None:
        homes = () if name.startswith("__") else self._homes()
        return next((home for home in homes if hasattr(home, name)), None)

    def __dir__(self) -> list[str]:
        return sorted({name for home in self._homes() for name in vars(home) if name[0] != "_"})

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return dir(self)
        if home := self._home_of(name):
            return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self._home_of(name) or self)[name] = value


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
