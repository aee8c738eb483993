"""Reads the nodes of an exported graph: their values, their arguments and what they may overwrite."""

from collections.abc import Set
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ucutlass.errors import UcutlassError
from ucutlass.language import ir
from ucutlass.language.layouts import VIEWS, reshaped
from ucutlass.language.ops import ROUNDINGS
from ucutlass.planner.aten import all_arguments, op_name, out_of_place, written_arguments

DTYPE_NAMES = {getattr(torch, dtype.torch): name for name, dtype in ir.DTYPES.items()}
_VARIANTS = WeakKeyDictionary[Node, Any]()


class Unplannable(UcutlassError):
    """The graph holds something that no program can express."""


def function_of(node: Node) -> str:
    """An aten op's name without its overload, or "" for any other node."""
    target = node.target
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return op_name(target) if is_aten else ""


def schema_of(node: Node) -> Any:
    return node.target._schema  # type: ignore[union-attr]


def dtype_of(node: Any) -> str | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return DTYPE_NAMES.get(value.dtype) if isinstance(value, torch.Tensor) else None


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument by its name in the schema, in order, defaults included."""
    return all_arguments(node.target, node.args, node.kwargs)


def is_round_trip(node: Node) -> bool:
    """Whether it casts f32 to a half type that is then widened again, so the model intends the rounding."""
    is_cast = function_of(node) in ("to", "_to_copy", "type_as") and dtype_of(node.args[0]) == "f32"
    users = list(node.users) if is_cast and dtype_of(node) in ROUNDINGS else []
    for user in users:
        users += user.users if function_of(user) in VIEWS else ()
    return any(dtype_of(user) == "f32" for user in users)


def drops(node: Node) -> bool:
    """Whether it draws a dropout mask, alone or within attention or a recurrent layer."""
    given = arguments_of(node) if function_of(node) else {}
    names = ("p",) if "dropout" in function_of(node) else ("dropout_p", "dropout")
    return any(map(given.get, names)) and given.get("train") is not False


def copies(node: Node) -> bool:
    """Whether an op that may return its argument, or a view of it, has made a copy in the trace."""
    name = function_of(node)
    if name not in ("to", "type_as", "contiguous", "reshape", "flatten"):
        return False
    (before,), (after,) = results_of(node.all_input_nodes[0]), results_of(node)
    if name in ("reshape", "flatten"):
        return bool(before.numel()) and reshaped(before.shape, before.stride(), after.shape) is None
    is_rearranged = name == "contiguous" and after.is_contiguous() and not before.is_contiguous()
    return is_rearranged or before.dtype != after.dtype


def is_identity(node: Node) -> bool:
    """Whether it is a conversion that has nothing to do, and so returns its argument."""
    if function_of(node) not in ("to", "type_as") or arguments_of(node).get("copy"):
        return False
    before, after = (
        (t.dtype, t.device, t.stride()) for n in (node.all_input_nodes[0], node) for t in results_of(n)
    )
    return before == after


def _aliases(node: Node) -> bool:
    """Whether the result may share memory with an argument."""
    if not function_of(node):
        return node.op != "output"
    if copies(node):
        return False
    returns_alias = any(result.alias_info for result in schema_of(node).returns)
    return returns_alias or "dropout" in function_of(node) or function_of(node) == "type_as"


def functional_variant(node: Node) -> Any:
    """For an in-place op whose write nothing else can see, the op that gives its result in new memory."""
    # What it overwrites may be the result of another in-place op, and so on.
    chain = [node]
    while (
        chain[-1] not in _VARIANTS
        and _variant_if_last_use(chain[-1])
        and _aliases(chain[-1].all_input_nodes[0])
    ):
        chain.append(chain[-1].all_input_nodes[0])
    is_unseen = True
    for each in reversed(chain):
        if each not in _VARIANTS:
            _VARIANTS[each] = _variant_if_last_use(each) if is_unseen else None
        is_unseen = _VARIANTS[each] is not None
    return _VARIANTS[node]


def _variant_if_last_use(node: Node) -> Any:
    name, target = function_of(node), node.args[0] if node.args else None
    if not name.endswith("_") or not isinstance(target, Node) or target.op != "call_function":
        return None
    if any(user is not node and (_aliases(user) or user > node) for user in target.users):
        return None
    # A half type is summed in an fp32 copy.
    if name in ("index_add_", "scatter_add_") and dtype_of(node) in ROUNDINGS:
        return out_of_place(node.target)
    if any(dtype_of(operand) not in (dtype_of(node), "bool") for operand in node.all_input_nodes):
        return None
    return out_of_place(node.target)


def overwrites(node: Node) -> bool:
    """Whether the node changes memory that others may read, so that nothing may move across it."""
    mutates = function_of(node) not in ("", "detach_") and schema_of(node).is_mutable
    return mutates and functional_variant(node) is None


def written_memory(graph: list[Node]) -> set[Node]:
    """The nodes that share memory with something that is overwritten."""
    found = {operand for node in graph if overwrites(node) for operand in _written_by(node)}
    for node in reversed(graph):
        if node in found and _is_alias(node):
            found.update(node.all_input_nodes[:1])
    for node in graph:
        if _is_alias(node) and found.intersection(node.all_input_nodes[:1]):
            found.add(node)
    return found


def bound_to_layout(graph: list[Node], written: Set[Node]) -> set[Node]:
    """The nodes whose strides matter and are not contiguous, as a stage's result would be.

    Strides decide what as_strided reads, and whether a write goes through a reshape.
    """
    matters = {*written, *(n.all_input_nodes[0] for n in graph if function_of(n).startswith("as_strided"))}
    found = set()
    for node in reversed(graph):
        is_strided = not all(result.is_contiguous() for result in results_of(node))
        if node in matters and is_strided and not overwrites(node):
            found.add(node)
        if node in matters and _is_alias(node):
            matters.update(node.all_input_nodes[:1])
        elif node in found:
            matters.update(node.all_input_nodes)
    return found


def aliases_so_far(node: Node) -> set[Node]:
    """The earlier nodes that share memory with this one's first argument, which is among them."""
    root = node.all_input_nodes[0]
    while _is_alias(root):
        root = root.all_input_nodes[0]
    found, waiting = set[Node](), [root]
    while waiting:
        found.add(each := waiting.pop())
        waiting += (u for u in each.users if u < node and _is_alias(u) and u.all_input_nodes[0] is each)
    return found


def _is_alias(node: Node) -> bool:
    return node.op == "call_function" and _aliases(node) and not functional_variant(node)


def _written_by(node: Node) -> list[Node]:
    given = arguments_of(node)
    written = [given[name] for name in written_arguments(node.target)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def must_stay(node: Node, written: Set[Node]) -> bool:
    """Whether it must stay with PyTorch, because it overwrites memory or aliases overwritten memory."""
    return overwrites(node) or (node in written and _is_alias(node))


def why_undeclarable(tensor: torch.Tensor) -> str:
    """Why no program can declare the tensor's shape or layout, or else an empty string."""
    if not all(isinstance(size, int) for size in tensor.shape):
        return "a shape that depends on a tensor's values"
    return f"a {tensor.layout} tensor" if tensor.layout != torch.strided else ""


def results_of(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]
