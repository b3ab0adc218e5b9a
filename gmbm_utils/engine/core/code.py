"""The code behind some classes and functions, as text that ignores comments and whereabouts."""

import ast
import copyreg
import dis
import inspect
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from gmbm_utils.engine.core.files import cached_file_digest, digest

_OURS = __name__.partition(".")[0]


class _Essentials(ast.NodeTransformer):
    """Drop what computes nothing: docstrings, annotations, log lines and errors' wording."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant) or ast.unparse(node).startswith("_log."):
            return None
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)


@cache
def _text_and_names(code: CodeType) -> tuple[str, frozenset[str]]:
    """Give a function's source without its comments, and the names that it uses."""
    try:
        tree = _Essentials().visit(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        steps = list(_instructions(code))
        text = " ".join(f"{step.opname} {_stable(step.argval)}" for step in steps)
        return text, frozenset(step.argval for step in steps if isinstance(step.argval, str))
    fields = ("id", "attr", "name")
    names = {getattr(node, field, "") for node in ast.walk(tree) for field in fields}
    return ast.unparse(tree), frozenset(names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@cache
def _literal_texts(code: CodeType) -> frozenset[str]:
    constants = (step.argval for step in _instructions(code) if "CONST" in step.opname)
    return frozenset(x for x in constants if isinstance(x, str))


def _stable(constant: object) -> object:
    if isinstance(constant, CodeType):
        return constant.co_name
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


@cache
def _globals_and_imports(code: CodeType) -> tuple[set[str], set[str]]:
    steps = list(_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return loaded, {step.argval for step in steps if step.opname == "IMPORT_NAME"}


@cache
def _holds_installed_packages(folder: Path) -> bool:
    """Whether pip installs into a folder: an environment's, the user's, or a cluster module's."""
    return any(folder.glob("*.dist-info")) or folder.name in ("site-packages", "dist-packages")


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package == "__main__":
        return package != "__main__"
    if package in sys.modules:
        file = getattr(sys.modules[package], "__file__", None)
    else:
        file = getattr(find_spec(package) if package else None, "origin", None)
    if not file:
        return False
    path = Path(file)
    return _holds_installed_packages(path.parents[1 if path.stem == "__init__" else 0])


def _is_generated(name: str, member: Any) -> bool:
    """Whether Python or `dataclass` added a class's member. Those differ between versions."""
    if not name.startswith("__"):
        return name == "_abc_impl"
    if not isinstance(member, FunctionType):
        return True
    code = inspect.unwrap(member).__code__
    is_made = code.co_qualname.startswith("__create_fn__") or code.co_name == "__annotate__"
    return is_made or _is_library(member.__module__ or "")


class Code:
    """The source and values behind a class or function, for telling when it has changed.

    `lines` has one for each function and value that `root` uses, directly or not.

    Installed libraries are only named, except the one that the root is in. So is this package,
    beyond the root's own module. `opaque` names the values whose content cannot be read.
    `skipped_members` are those of the root class and its bases. `modules` are ours to read too.
    """

    def __init__(
        self, root: Any, skipped_members: Iterable[str] = (), modules: Iterable[str] = ()
    ) -> None:
        self.lines: set[str] = set()
        self.opaque: list[str] = []
        self._skipped = set(skipped_members)
        self._home = getattr(root, "__module__", "")
        self._modules = {self._home, *modules}
        self._lineage = getattr(root, "__mro__", ())
        # Each value is kept beside its first name, so that no other can take its id.
        self._seen: dict[int, tuple[str, Any]] = {}
        self._paths: set[str] = set()  # any text among the values may name a file
        self._literals: set[str] = set()
        self._visit("", root)

    def named_files(self) -> set[str]:
        """Digest each file that a value or a literal names, alone or below a named folder."""
        names = self._paths | self._literals
        below = (str(Path(x, y)) for x in filter(os.path.isdir, names) for y in self._literals)
        files = map(Path, filter(os.path.isfile, {*names, *below}))
        return {f"{path.name} holds {cached_file_digest(path)}" for path in files}

    def _follows(self, module: str) -> bool:
        """Whether a module's code counts, as a user's does and a library's does not."""
        package = module.partition(".")[0]
        if package == _OURS:
            return module in self._modules
        return package == self._home.partition(".")[0] or not _is_library(module)

    def _visit(self, name: str, value: Any) -> None:
        """Add a value, and all that it holds, to the digest's lines."""
        if isinstance(value, str | Path):
            self._paths.add(str(value))
        if isinstance(value, bool | int | float | complex | str | bytes | None | np.generic):
            self.lines.add(f"{name} = {value!r}")
        elif isinstance(value, tuple):  # it cannot hold itself, and is often shared
            self._visit_items(name, enumerate(value))
        elif id(value) in self._seen:
            self.lines.add(f"{name} is {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = name, value
            try:
                self._visit_new(name, value)
            except Exception:  # each object that cannot be taken apart refuses in its own way
                self.opaque.append(name)

    def _visit_items(self, name: str, items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items:
            self._visit(f"{name}[{key!r}]", item)

    def _visit_new(self, name: str, value: Any) -> None:
        """Add a value that has not been seen yet, according to its type."""
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            self.lines.add(f"{name} = {digest(value.detach().cpu().double().numpy())}")
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.lines.add(f"{name} = {digest(value)}")
        elif isinstance(value, set | frozenset):
            self._visit_items(name, enumerate(sorted(value, key=repr)))
        elif isinstance(value, MappingProxyType):
            self._visit_items(name, value.items())
        elif isinstance(value, property | cached_property):
            self._visit(name, value.fget if isinstance(value, property) else value.func)
        elif inspect.isclass(value):
            self._visit_class(name, value)
        elif isinstance(value, MethodType):
            self._visit(name, (value.__func__, value.__self__))
        elif isinstance(value, FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, classmethod | staticmethod) or "__wrapped__" in dir(value):
            self._visit(name, value.__wrapped__)
        elif isinstance(value, ModuleType) and not self._follows(value.__name__):
            self.lines.add(f"{name} is {value.__name__}")
        else:
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        """Read an object by the parts that pickle would store."""
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
        if not isinstance(parts, str):
            parts = tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)
        self._visit(name, parts)

    def _visit_class(self, name: str, owner: type) -> None:
        self.lines.add(f"{name} is {owner.__name__}")
        if not self._follows(owner.__module__):
            return
        self._visit(f"{owner.__name__} bases", owner.__bases__)
        for key, member in vars(owner).items():
            is_declaration = key in self._skipped and owner in self._lineage
            if not (is_declaration or _is_generated(key, member)):
                self._visit(f"{owner.__name__}.{key}", member)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        self.lines.add(f"{name} is {function.__qualname__}")
        home = function.__globals__.get("__name__", "__main__")
        # A library's decorator holds the user's function, and perhaps their values.
        for free, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if self._follows(home) or not hasattr(function, "__wrapped__"):
                self._visit(f"{name}.{free}", cell.cell_contents)
        self._visit(f"{name} wraps", getattr(function, "__wrapped__", None))
        if not self._follows(home):
            return
        text, names = _text_and_names(function.__code__)
        loaded, imported = _globals_and_imports(function.__code__)
        self.lines.add(f"{name}: {text}")
        self._literals.update(_literal_texts(function.__code__))
        self._visit(f"{name} defaults", (function.__defaults__, function.__kwdefaults__))
        for each in sorted(names & loaded & function.__globals__.keys()):
            self._visit_global(each, function.__globals__[each], names)
        for module in filter(self._follows, sorted(imported)):
            self._visit_global(module, import_module(module), names)

    def _visit_global(self, name: str, value: Any, names: frozenset[str]) -> None:
        """Read a global value or, of a module, only the members that the function names."""
        if not isinstance(value, ModuleType):
            self._visit(name, value)
        elif self._follows(value.__name__):
            for member in sorted(names & vars(value).keys()):
                self._visit_global(member, vars(value)[member], names - {member})
