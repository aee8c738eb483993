"""The part of an exported graph that one program is planned for: all of it, or consecutive nodes."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from ucutlass.planner.nodes import Unplannable, bound_to_layout, results_of, why_undeclarable, written_memory

MAX_LITERALS = 2**14


@dataclass(frozen=True)
class Subgraph:
    """`sources` are the nodes that it reads, each with its path in the module, or None for an input.

    `counterparts` maps each node to the same node in a trace at other sizes. `written` has the nodes of the
    whole graph whose memory is overwritten, and `kept` names the nodes that must stay with PyTorch. `numbers`
    has the values, in both traces, of the sources that forward builds from Python numbers.
    """

    sources: Mapping[Node, str | None]
    nodes: Sequence[Node]
    outputs: Sequence[Any]
    counterparts: Mapping[Node, Node]
    written: Set[Node]
    kept: Set[str] = frozenset()
    numbers: Mapping[Node, tuple[Any, Any]] = field(default_factory=dict)
    # Whether the work that `f64.decays` finds is to be done in f64.
    decays_in_f64: bool = False


def _number(graph: ExportedProgram, path: str | None) -> Any:
    constant: Any = graph.constants.get(path) if path and path.startswith("lifted_tensor") else None
    if constant is None or constant.is_meta or constant.is_complex():
        return None
    if constant.numel() > MAX_LITERALS:
        message = (
            f"forward spells out a tensor of {constant.numel():,} numbers; the limit is {MAX_LITERALS:,}"
        )
        raise Unplannable(message, "register it in __init__ as a buffer")
    return constant.tolist()


def whole(graph: ExportedProgram, counterpart: ExportedProgram, kept: Set[str] = frozenset()) -> Subgraph:
    nodes = list(graph.graph.nodes)
    for node in nodes:
        if reason := next(filter(None, map(why_undeclarable, results_of(node))), ""):
            raise Unplannable(f"{node.name} has {reason}", "keep it out of forward")
    if not any(results_of(node) for node in nodes if node.op == "placeholder"):
        raise Unplannable("forward reads no tensor, so nothing says on which device it runs")
    sources = {
        node: None if spec.kind == InputKind.USER_INPUT else str(spec.target)
        for node, spec in zip(nodes, graph.graph_signature.input_specs, strict=False)
    }
    counterparts = dict(zip(nodes, counterpart.graph.nodes, strict=True))
    pairs = {node: (_number(graph, path), _number(counterpart, path)) for node, path in sources.items()}
    numbers = {node: pair for node, pair in pairs.items() if None not in pair}
    written = written_memory(nodes)
    kept = {*kept, *(node.name for node in bound_to_layout(nodes, written))}
    return Subgraph(
        sources, nodes[len(sources) : -1], nodes[-1].args[0], counterparts, written, kept, numbers
    )
