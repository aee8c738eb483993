"""Runs a problem file and the modules beside it, isolated from the process's own imports.

Each module gets a private `__import__`. A sibling named `agent` therefore neither hides our package nor is
hidden by it, two problems may have different siblings of one name, and no bytecode is written.
"""

import ast
import builtins
import contextlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelbench_tasks.experts import loop
from kernelbench_tasks.experts.source import HOOKS, route_loops
from kernelbench_tasks.loading import source
from kernelbench_tasks.loading.branches import BRANCH, Branch, route_branches


def find_sibling(problem_path: Path, name: str) -> Path | None:
    """The file, or the folder without an `__init__.py`, that a dotted name means beside a problem."""
    top = name.partition(".")[0]
    if top == "torch" or top in sys.builtin_module_names:
        return None
    base = problem_path.parent.joinpath(*name.split("."))
    for candidate in (base / "__init__.py", base.with_name(f"{base.name}.py")):
        if candidate.is_file() and candidate != problem_path:
            return candidate if name == top or find_sibling(problem_path, top) else None
    if not base.is_dir():
        return None
    if name != top:
        return base if find_sibling(problem_path, top) else None
    # As in Python, an installed module wins over a plain folder.
    installed = importlib.util.find_spec(top) if top != "__main__" else None
    return base if installed is None or installed.origin is None else None


def package_of(name: str, path: Path) -> str:
    """The dotted name that a module's relative imports start from."""
    return name if path.name == "__init__.py" or path.is_dir() else name.rpartition(".")[0]


def absolute_name(name: str, level: int, package: str) -> str:
    parts = package.split(".") if package and level else []
    return ".".join(part for part in [*parts[: len(parts) - level + 1], name] if part)


def sibling_tree(path: Path) -> ast.Module:
    return source.parse("" if path.is_dir() else source.read_source(path), path)


class Modules:
    """One execution of a problem file, with the siblings that it has imported so far."""

    def __init__(self, path: Path, prefix: str, device: str | None) -> None:
        self.path = path
        self.prefix = prefix
        self.device = device
        self.loaded: dict[str, ModuleType] = {"": ModuleType(prefix)}

    def execute(self, name: str, path: Path, tree: ast.Module) -> ModuleType:
        module = ModuleType(f"{self.prefix}_{name}")
        package = package_of(name, path)

        def import_(
            name: str,
            globals: Mapping[str, Any] | None = None,
            locals: Mapping[str, Any] | None = None,
            fromlist: Sequence[str] | None = (),
            level: int = 0,
        ) -> ModuleType:
            # Extension code imports through the calling frame's builtins too, and passes a list.
            if isinstance(fromlist, list) or not (level or find_sibling(self.path, name.partition(".")[0])):
                return builtins.__import__(name, globals, locals, fromlist or (), level)
            return self._import(absolute_name(name, level, package), fromlist or ())

        module.__file__ = str(path)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}
        # dataclasses and inspect look a class's module up by name.
        self.loaded[name] = sys.modules[module.__name__] = module
        if self.device is not None:
            source.retarget(tree, self.device)
        if self.device == "meta" and route_loops(tree):
            vars(module)[HOOKS] = loop
        if self.device == "meta" and route_branches(tree):
            vars(module)[BRANCH] = Branch
        try:
            exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self.loaded[name]
            raise
        return module

    def _import(self, name: str, members: Sequence[str]) -> ModuleType:
        module = self._load(name)
        for member in members:
            child = f"{name}.{member}".lstrip(".")
            if not hasattr(module, member) and find_sibling(self.path, child):
                self._load(child)
        return module if members else self._load(name.partition(".")[0])

    def _load(self, name: str) -> ModuleType:
        if name in self.loaded:
            return self.loaded[name]
        parent_name, _, leaf = name.rpartition(".")
        parent = self._load(parent_name)
        if name not in self.loaded:
            path = find_sibling(self.path, name)
            if path is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            setattr(parent, leaf, self.execute(name, path, sibling_tree(path)))
        return self.loaded[name]


def sibling_texts(problem_path: Path, tree: ast.Module) -> dict[str, bytes]:
    """The contents of every sibling that a problem can reach, by dotted name."""
    found: dict[str, bytes] = {}
    pending = [("", tree)]
    while pending:
        package, tree = pending.pop()
        for name in _imported_names(tree, package):
            path = None if name in found else find_sibling(problem_path, name)
            if path is not None and path.is_file():
                # A broken sibling is reported if and when it is imported.
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    found[name] = path.read_bytes()
                    pending.append((package_of(name, path), ast.parse(found[name])))
    return found


def _imported_names(tree: ast.Module, package: str) -> list[str]:
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = absolute_name(node.module or "", node.level, package)
            names += [f"{base}.{alias.name}".lstrip(".") for alias in node.names]
    return [".".join(name.split(".")[: end + 1]) for name in names for end in range(name.count(".") + 1)]
