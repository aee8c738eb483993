"""Finds the loops that select each expert's rows, and routes them through `loop`.

The body will run once for all experts. So it may not carry a name from one turn to the next, and may branch
only to skip the rest of a turn.
"""

import ast
from collections.abc import Iterator, Sequence

# The name by which the edited code knows the module `loop`.
HOOKS = "__expert_loop__"
# These give another value in each turn.
_STATEFUL = ("next", "pop", "popleft", "popitem")


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _hook(name: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(function, [*arguments], []), arguments[0]))


def _is_skip(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and [type(each) for each in statement.body] == [ast.Continue]


def _flattened(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements in order, with those of a last `if`."""
    yield from body
    if isinstance(last := body[-1], ast.If) and not _is_skip(last):
        yield from _flattened(last.body)


def _is_straight(body: Sequence[ast.stmt]) -> bool:
    for statement in body:
        if isinstance(statement, ast.If):
            is_last = statement is body[-1] and _is_straight(statement.body)
            if statement.orelse or not (_is_skip(statement) or is_last):
                return False
        elif not (
            isinstance(statement, ast.Assign)
            or _called(getattr(statement, "value", statement)) == "index_add_"
        ):
            return False
    return True


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _turns_are_independent(loop: ast.For) -> bool:
    own, bound = _names(loop, ast.Store), _names(loop.target, ast.Store)
    for statement in _flattened(loop.body):
        part = statement.test if isinstance(statement, ast.If) else statement
        for node in ast.walk(part):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if _called(node) in _STATEFUL or (is_stored and isinstance(node, ast.Attribute)):
                return False
            if is_stored and isinstance(node, ast.Subscript) and not _names(node.slice, ast.Load) & bound:
                return False
        if _names(part, ast.Load) & own - bound:
            return False
        bound |= _names(part, ast.Store)
    return True


def _leaves_no_trace(loop: ast.For, function: ast.FunctionDef) -> bool:
    """A name from before the loop keeps its value if every turn is skipped, so the rest may not read it."""
    at = function.body.index(loop)
    earlier = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    changed = earlier.union(*(_names(each, ast.Store) for each in function.body[:at])) & _names(
        loop, ast.Store
    )
    for statement in function.body[at + 1 :]:
        # A later loop binds its own names.
        own = _names(statement, ast.Store) if isinstance(statement, ast.For) else set()
        if changed & _names(statement, ast.Load) - own:
            return False
        changed -= _names(statement, ast.Store)
    return True


def _is_static(call: ast.AST) -> bool:
    """Python's `any` and NumPy's functions work on values that a trace knows."""
    return ast.unparse(call).startswith(("any(", "np.", "numpy."))


def _selects(loop: ast.For) -> bool:
    """Whether the body asks where a mask holds, or whether it holds anywhere. Neither can be traced."""
    calls = [node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Call)]
    tests = (
        node for each in _flattened(loop.body) if isinstance(each, ast.If) for node in ast.walk(each.test)
    )
    return any(_called(node) == "any" and not _is_static(node) for node in tests) or any(
        _called(call) == "nonzero" or (_called(call), len(call.args), call.keywords) == ("where", 1, [])
        for call in calls
        if not _is_static(call)
    )


class _Items(ast.NodeTransformer):
    """A list of modules would take the loop's variable as a number."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        is_item = isinstance(node.ctx, ast.Load) and isinstance(node.slice, ast.Name)
        return _hook("item", node.value, node.slice) if is_item else node


def _enumerated(loop: ast.For) -> ast.expr | None:
    match loop.iter:
        case ast.Call(ast.Name("enumerate"), [modules], []):
            return modules
    return None


def _route(loop: ast.For) -> None:
    modules = _enumerated(loop)
    loop.iter = _hook("numbered", modules) if modules else _hook("turns", loop.iter)
    loop.body = list(map(_Items().visit, loop.body))
    for guard in (each for each in _flattened(loop.body) if isinstance(each, ast.If)):
        test, skips = guard.test, _is_skip(guard)
        for call in (
            node for node in ast.walk(test) if isinstance(node, ast.Call) and _called(node) == "len"
        ):
            call.func = _hook("length", call.func)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = _hook("enters" if skips else "skips", test.operand)
        else:
            guard.test = _hook("skips" if skips else "enters", test)


def route_loops(tree: ast.Module) -> bool:
    """Edits the tree, and says whether it has such a loop."""
    found = False
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        loops = [
            loop
            for loop in function.body
            if isinstance(loop, ast.For) and not loop.orelse
            if isinstance(loop.target, ast.Name) or _enumerated(loop)
            if _selects(loop) and _is_straight(loop.body) and _turns_are_independent(loop)
            if _leaves_no_trace(loop, function)
        ]
        for loop in loops:
            _route(loop)
        for call in [node for node in ast.walk(function) if loops and isinstance(node, ast.Call)]:
            call.func = _hook("one_hot", call.func) if _called(call) == "one_hot" else call.func
        found |= bool(loops)
    return found
