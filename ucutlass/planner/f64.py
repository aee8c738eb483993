"""Work in f64: what a map stage can do of it, and which fp32 work gains from it.

Only a map computes in f64. So whatever enters or leaves f64 is stored, and no other stage meets it.
"""

from torch.fx import Node

from ucutlass.language.layouts import VIEWS
from ucutlass.planner.algebra import cast, require, stored
from ucutlass.planner.nodes import dtype_of, function_of
from ucutlass.planner.subgraphs import Subgraph
from ucutlass.planner.values import Value

# What may lie between a running sum and its exponential.
_BETWEEN = VIEWS | {"add", "sub", "neg", "mul", "where", "masked_fill", "pad", "cat", "contiguous", "to"}


def decays(subgraph: Subgraph) -> set[Node]:
    """The fp32 nodes from a running sum up to its exponential, as in a state-space model.

    The exponential turns the sum's absolute error, which grows with its size, into a relative one.
    """
    free = [
        node
        for node in subgraph.nodes
        if dtype_of(node) == "f32" and node.name not in subgraph.kept and node not in subgraph.written
    ]
    sums, found = set[Node](), set[Node]()
    for node in free:
        name, reads_sum = function_of(node), not sums.isdisjoint(node.all_input_nodes)
        if name == "cumsum" or (reads_sum and name in _BETWEEN):
            sums.add(node)
        elif reads_sum and name == "exp":
            found.add(node)
    for node in reversed(free):
        if node in sums and not found.isdisjoint(node.users):
            found.add(node)
    return found


def entering(value: Value) -> Value:
    """The operand that an op in f64 takes in this one's place."""
    if value.dtype == "f64" or value.kind == "scalar":
        return value
    is_apart = value.kind == "input" or (value.is_generated and not value.is_float)
    value = value if is_apart else stored(value)
    return cast(value, "f64") if value.is_float else value


def require_in_f64(result: Value, first_serial: int) -> None:
    """A converter's values, which start at this serial, must fit a map and round to no narrower float."""
    waiting, seen = [result], set[Value]()
    while waiting:
        if (value := waiting.pop()).serial < first_serial or value in seen:
            continue
        seen.add(value)
        waiting += value.args
        is_copy = value.op == "cast" and value.dtype == value.args[0].dtype
        moves = value.kind in ("scalar", "index", "reshape") or value.op.partition(".")[0] in VIEWS
        is_unrounded = value.dtype == "f64" or not value.is_float or is_copy
        require(moves or (value.kind in ("pointwise", "reduce", "fill") and is_unrounded))
