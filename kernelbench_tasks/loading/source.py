"""A problem file as a syntax tree, and the edits made to it before it runs. Line numbers survive them."""

import ast
import importlib.util
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ucutlass.errors import InputError

FORMAT_HINT = "a problem is a Python file that defines class Model, get_inputs() and get_init_inputs()"

_ARITHMETIC: dict[type, Callable[[int, int], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // b if b else None,
    ast.Pow: lambda a, b: a**b if 0 <= b <= 64 else None,
    ast.LShift: lambda a, b: a << b if 0 <= b <= 64 else None,
}


def read_source(path: Path) -> str:
    """The text of a Python file, decoded as the interpreter would decode it."""
    if path.is_dir():
        raise InputError(f"{path} is a directory", "name one problem file inside it")
    if not path.is_file():
        raise InputError(f"{path}: no such file", FORMAT_HINT)
    try:
        text = importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}", "check the file's permissions") from None
    except (SyntaxError, UnicodeError, LookupError):
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in UTF-8 or in the encoding that it declares", FORMAT_HINT)
    return text


def parse(text: str, path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, str(path))
    except SyntaxError as error:
        hint = f"fix this line: {error.text.strip()[:200]}" if error.text else FORMAT_HINT
        raise InputError(f"{path}:{error.lineno}: syntax error: {error.msg}", hint) from None
    except (RecursionError, MemoryError):
        raise InputError(f"{path} is nested too deeply for Python to parse", FORMAT_HINT) from None


def literal(value: object) -> ast.expr:
    """The expression that spells a value. Containers are spelt out, so that their sizes can shrink."""
    if isinstance(value, tuple | list):
        kind = ast.Tuple if isinstance(value, tuple) else ast.List
        return kind([literal(item) for item in value], ast.Load())
    if isinstance(value, dict):
        return ast.Dict([literal(key) for key in value], [literal(item) for item in value.values()])
    if isinstance(value, int | float) and value < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    if value is None or isinstance(value, int | float | str | bytes):
        return ast.Constant(value)
    raise InputError(f"cannot set a constant to {value!r}", "use numbers, strings, tuples, lists or dicts")


def is_main_block(statement: ast.stmt) -> bool:
    test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    return test in ("__name__ == '__main__'", "'__main__' == __name__")


def _module_blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    yield block
    for statement in block:
        if isinstance(statement, ast.If | ast.With | ast.Try) and not is_main_block(statement):
            for part in ("body", "orelse"):
                yield from _module_blocks(getattr(statement, part, []))


def _assigned_names(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    stores = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in stores if isinstance(node.ctx, ast.Store)]


def _override_statement(statement: ast.stmt, overrides: Mapping[str, object]) -> list[ast.stmt]:
    names = [name for name in _assigned_names(statement) if name in overrides]
    new = (ast.Assign([ast.Name(name, ast.Store())], literal(overrides[name])) for name in names)
    kept = [] if names and names == _assigned_names(statement) else [statement]
    return kept + [ast.copy_location(assignment, statement) for assignment in new]


def override(tree: ast.Module, overrides: Mapping[str, object], path: Path) -> None:
    """Replaces module-level assignments where they stand, so that derived constants follow."""
    blocks = list(_module_blocks(tree.body))
    known = dict.fromkeys(name for block in blocks for line in block for name in _assigned_names(line))
    for name in overrides:
        if name not in known:
            hint = f"it defines {', '.join(known)}" if known else "it defines none; edit the file instead"
            raise InputError(f"{path} has no module-level constant named {name!r}", hint)
    for block in blocks:
        block[:] = [new for statement in block for new in _override_statement(statement, overrides)]
    ast.fix_missing_locations(tree)


def _fold(node: ast.AST) -> int | None:
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        right = _fold(node.right)
        left = None if right is None else _fold(node.left)
        if left is not None and right is not None:
            return _ARITHMETIC[type(node.op)](left, right)
    return None


def resize(tree: ast.Module, sizes: Mapping[int, int]) -> list[int]:
    """Replaces integer constants by their index, and returns all as they were. `1024 * 2` counts as one."""
    values: list[int] = []

    class Resize(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if (value := _fold(node)) is None:
                return self.generic_visit(node)
            index = len(values)
            values.append(value)
            return ast.copy_location(ast.Constant(sizes[index]), node) if index in sizes else node

    Resize().visit(tree)
    return values


def namesakes(tree: ast.Module) -> list[tuple[int, ...]]:
    """The indices of the integer constants that share a value and, in any scope or case, a name."""
    values = resize(tree, {})
    # Each constant now holds its own index.
    resize(tree, {index: index for index in range(len(values))})
    found: dict[tuple[str, int], list[int]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], constant) if (index := _fold(constant)) is not None:
                found.setdefault((name.lower(), values[index]), []).append(index)
    return [tuple(indices) for indices in found.values()]


def names_cuda(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and bool(re.fullmatch(r"cuda(:\d+)?", str(node.value)))


class _Retarget(ast.NodeTransformer):
    def __init__(self, device: str) -> None:
        self.device = device
        self.comparing = False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = ast.unparse(node.func)
        if called.endswith(("cuda.synchronize", "cuda.set_device", "set_default_device")):
            return ast.copy_location(ast.Constant(None), node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            return self.visit(node.func.value)
        if called.endswith(".tensor") and self.device == "meta":
            # On the CPU a constant keeps its value in the trace, and a 0-d one mixes with any device.
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "device"]
        # autocast takes the name of a back end, and is inert where that back end is absent.
        return node if called.endswith("autocast") else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "is_cuda" and isinstance(node.ctx, ast.Load):
            return ast.copy_location(ast.Constant(True), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        outer, self.comparing = self.comparing, True
        self.generic_visit(node)
        self.comparing = outer
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if node.values and isinstance(node.values[0], ast.Constant) and node.values[0].value == "cuda:":
            return ast.copy_location(ast.Constant(self.device), node)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if names_cuda(node) or (node.value == "cpu" and not self.comparing):
            return ast.copy_location(ast.Constant(self.device), node)
        return node


def retarget(tree: ast.Module, device: str) -> None:
    """Makes code that names its device run on "cpu" or "meta", taking the branches it takes on a GPU."""
    _Retarget(device).visit(tree)
