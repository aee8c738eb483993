"""Traces an `if` on a tensor's value by running both sides and selecting. The sides may only assign names."""

import ast
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from kernelbench_tasks.loading.constants import is_unknown, overwrites
from kernelbench_tasks.loading.numbers import Number
from ucutlass.planner.aten import DRAW_WORDS, tensors_in

# The name by which the edited code knows the class `Branch`.
BRANCH = "__branch__"
_STATE = "__branch_state__"
_EDITED = f"""
{_STATE} = {BRANCH}(..., locals())
if {_STATE}.first: ...
if {_STATE}.turn(locals()): ...
if {_STATE}.second: ...
if {_STATE}.condition is not None: ...
"""
_RESTORE = f"if {{name!r}} in {_STATE}.before: {{name}} = {_STATE}.before[{{name!r}}]"
_SELECT = f"{{name}} = {_STATE}.select({{name!r}}, locals())"
# Words in the names of functions that draw random numbers or update statistics.
_EFFECTS = (*DRAW_WORDS, "batch_norm", "instance_norm")
# Words in the names of functions that check their integers against a range.
_LOOKUPS = "getitem index gather take scatter embedding one_hot bincount loss entropy"


class Selections(TorchFunctionMode):
    """Refuses what `where` cannot stand for.

    Both sides run, so neither may write, nor use an index that only the test keeps in range. And `where`
    copies, while in Python the name is one side's tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: set[Branch] = set()
        self.names: dict[StorageWeakRef, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # export itself sets `requires_grad`, which changes no value.
        is_flag = getattr(func, "__self__", None) is Tensor.requires_grad
        if (self.running or self.names) and not is_flag and overwrites(func, kwargs):
            if self.running:
                # torch would swallow a TypeError in `+=`, and add out of place.
                raise ValueError("a side of an `if` on a tensor's value may not overwrite a tensor")
            for target in tensors_in(kwargs.get("out")) or tensors_in(args[:1] or kwargs)[:1]:
                if name := self.names.get(StorageWeakRef(target.untyped_storage())):
                    raise ValueError(f"an `if` on a tensor's value chose {name}, so overwrite only a clone")
        if self.running and _looks_up(func, args, kwargs):
            raise ValueError(
                "a side of an `if` on a tensor's value may not index by a tensor: clamp and use where"
            )
        return func(*args, **kwargs)


def _looks_up(func: Any, args: Any, kwargs: Any) -> bool:
    name = getattr(func, "__name__", "")
    indices = tensors_in((args[1:] if func is Tensor.__getitem__ else args, kwargs))
    is_lookup = any(word in name for word in _LOOKUPS.split())
    return is_lookup and any(x.dtype in (torch.int32, torch.int64) for x in indices)


def _selections() -> Selections:
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, Selections)][-1]


class Branch:
    """`condition` is None if the test has a value, and then only its side runs."""

    def __init__(self, test: Any, names: Mapping[str, Any]) -> None:
        test = test.tensor if isinstance(test, Number) else test
        is_open = isinstance(test, Tensor) and test.numel() == 1 and is_unknown(test)
        self.condition = test.reshape(()).bool() if is_open else None
        self.first = is_open or bool(test)
        self.second = is_open or not self.first
        self.before = self.taken = dict(names) if is_open else {}
        if is_open:
            _selections().running.add(self)

    @staticmethod
    def read(value: Any) -> Any:
        """The operand of `is True` or `is False`. Reading a traced truth is refused."""
        return bool(value) if isinstance(value, Number) and value.tensor.dtype == torch.bool else value

    @staticmethod
    def of_same_type(value: Any) -> Any:
        """The operand of `isinstance` or `type`."""
        if not isinstance(value, Number):
            return value
        return 0.0 if value.tensor.is_floating_point() else False if value.tensor.dtype == torch.bool else 0

    def turn(self, names: Mapping[str, Any]) -> bool:
        """Ends the first side, and says whether the names must get their earlier values back."""
        self.taken = dict(names)
        return self.condition is not None

    def select(self, name: str, names: Mapping[str, Any]) -> Any:
        """A name that only one side binds keeps that value."""
        _selections().running.discard(self)
        first, *others = (scope[name] for scope in (self.taken, names) if name in scope)
        if not others or first is others[0]:
            return first
        sides = first, others[0]
        assert self.condition is not None
        if all(isinstance(side, Number | float) for side in sides):
            return Number(torch.where(self.condition, *sides))
        if all(isinstance(side, Tensor) for side in sides) and len({(x.shape, x.dtype) for x in sides}) == 1:
            chosen = torch.where(self.condition, *sides)
            _selections().names |= {StorageWeakRef(x.untyped_storage()): name for x in (*sides, chosen)}
            return chosen
        raise TypeError(f"an `if` on a tensor's value must give {name} one shape and type on both sides")


def _is_pure(call: ast.Call) -> bool:
    """Whether it calls one of torch's functions or a tensor's methods, and none that overwrites or draws."""
    name = call.func.attr if isinstance(call.func, ast.Attribute) else "_"
    is_torch = any(hasattr(space, name) for space in (torch, Tensor, torch.nn.functional))
    has_effects = name.endswith("_") or any(word in name for word in _EFFECTS)
    is_own = ast.unparse(call.func).startswith("self.")
    return is_torch and not (
        has_effects or is_own or {"out", "inplace"} & {each.arg for each in call.keywords}
    )


def _assigned(branch: ast.If) -> list[str]:
    """The names that the sides assign, or nothing if they do anything else."""
    names = []
    for statement in (*branch.body, *branch.orelse):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                parts = list(ast.walk(value))
                if any(
                    isinstance(x, ast.NamedExpr) or (isinstance(x, ast.Call) and not _is_pure(x))
                    for x in parts
                ):
                    return []
                names.append(name)
            case _:
                return []
    return list(dict.fromkeys(names))


class _Route(ast.NodeTransformer):
    found = False

    def visit_If(self, branch: ast.If) -> Any:
        if not (names := _assigned(branch)) or _STATE in ast.unparse(branch.test):
            return self.generic_visit(branch)

        def parsed(text: str) -> list[Any]:
            for node in ast.walk(tree := ast.parse(text)):
                ast.copy_location(node, branch.test)
            return tree.body

        start, first, turn, second, end = edited = parsed(_EDITED)
        start.value.args[0], first.body, second.body = branch.test, branch.body, branch.orelse or second.body
        turn.body, end.body = (
            parsed("\n".join(line.format(name=name) for name in names)) for line in (_RESTORE, _SELECT)
        )
        self.found = True
        return edited


def _route_identities(tree: ast.Module) -> bool:
    """A `Number` cannot overload `is`, `isinstance` or `type`, which would ignore its value."""

    def hook(name: str, operand: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(BRANCH, ast.Load()), name, ast.Load())
        return ast.fix_missing_locations(ast.copy_location(ast.Call(function, [operand], []), operand))

    found = False
    for node in list(ast.walk(tree)):
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
                node.left, found = hook("read", left), True
            case ast.Call(ast.Name("isinstance"), [value, _]) | ast.Call(ast.Name("type"), [value]):
                node.args[0], found = hook("of_same_type", value), True
    return found


def route_branches(tree: ast.Module) -> bool:
    """Edits the tree's functions, and says whether they now need `Branch`."""
    route = _Route()
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        if not any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(function)):
            route.generic_visit(function)
    return _route_identities(tree) or route.found
