"""The code behind some classes and functions, as text that ignores comments and whereabouts."""

import ast
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gmbm_utils.core.files import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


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
    try:
        tree = _Essentials().visit(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        return _from_bytecode(code)
    names = {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}
    return ast.unparse(tree), frozenset(names)


def _from_bytecode(code: CodeType) -> tuple[str, frozenset[str]]:
    parts, names = [code.co_code.hex(), *code.co_names], set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            text, inner = _from_bytecode(constant)
            parts.append(text)
            names |= inner
        else:
            parts.append(
                repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
            )
    return " ".join(parts), frozenset(names)


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    standard = module.partition(".")[0] in sys.stdlib_module_names
    return module != "__main__" and (standard or file.startswith(_LIBRARIES))


def code_behind(
    roots: Iterable[Any],
    skips_module: Callable[[str], bool] = lambda module: False,
    skipped_members: Iterable[str] = (),
    skipped_values: Iterable[Any] = (),
) -> list[str]:
    """A line for each function and constant that `roots` use, directly or not.

    Installed libraries are left out, except the packages that the roots themselves are in.
    `skipped_members` are those of the root classes and their bases.
    """
    roots = list(roots)
    skipped = set(skipped_members)
    packages = {root.__module__.partition(".")[0] for root in roots}
    lineage = {base for root in roots for base in getattr(root, "__mro__", ())}
    lines: set[str] = set()
    seen = {id(value): value for value in skipped_values}

    def follows(module: str) -> bool:
        inside = module.partition(".")[0] in packages or not _is_library(module)
        return inside and not skips_module(module)

    def visit(name: str, value: Any) -> None:
        if isinstance(value, bool | int | float | str | bytes | None | np.generic):
            lines.add(f"{name} = {value!r}")
        elif isinstance(value, np.ndarray) or type(value).__name__ == "Tensor":
            lines.add(f"{name} = {digest(value.tolist())}")
        elif isinstance(value, set | frozenset):
            visit(name, sorted(value, key=repr))
        elif isinstance(value, partial):
            visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, property | cached_property):
            visit(name, value.fget if isinstance(value, property) else value.func)
        elif id(value) in seen:
            return
        elif isinstance(value, tuple | list | dict):
            if not isinstance(value, tuple):  # a tuple cannot hold itself, and is often shared
                seen[id(value)] = value
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{name}[{key!r}]", item)
        elif inspect.isclass(value):
            visit_class(value)
        elif isinstance(value, classmethod) or (callable(value) and hasattr(value, "__wrapped__")):
            visit(name, value.__wrapped__)  # type: ignore[union-attr]
        elif isinstance(value, FunctionType):
            visit_function(value)
        elif is_dataclass(value) and follows(type(value).__module__):
            visit(name, vars(value))

    def visit_class(owner: type) -> None:
        seen[id(owner)] = owner
        if not follows(owner.__module__):
            return
        lines.add(f"class {owner.__name__}({', '.join(base.__name__ for base in owner.__bases__)})")
        for base in owner.__bases__:
            visit("", base)
        for name, member in vars(owner).items():
            is_metadata = name.startswith("__") and not isinstance(member, FunctionType)
            # What `dataclass` generates differs between versions of Python.
            is_generated = name.startswith("__") and is_dataclass(owner) and name != "__post_init__"
            if not ((name in skipped and owner in lineage) or is_metadata or is_generated):
                visit(f"{owner.__name__}.{name}", member)

    def visit_function(function: FunctionType) -> None:
        seen[id(function)] = function
        if not follows(function.__module__ or "__main__"):
            return
        text, names = _text_and_names(function.__code__)
        lines.add(f"{function.__qualname__}: {text}")
        visit(function.__qualname__, (function.__defaults__, function.__kwdefaults__))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            visit(name, cell.cell_contents)
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if not isinstance(value, ModuleType):
                visit(name, value)
            elif follows(value.__name__):
                for member in sorted(names & vars(value).keys()):
                    visit(member, vars(value)[member])

    for root in roots:
        visit("", root)
    return sorted(lines)
