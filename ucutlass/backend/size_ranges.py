"""Lets one plan serve a range of sizes, where torch.compile has made some of them symbols.

The graph is traced at the call's sizes and at two other sets. Two traces give each number as an expression of
the symbols, and the third must confirm it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map, tree_structure
from torch.utils._sympy.functions import FloorDiv

from ucutlass.codegen.encoding import encode_scalar
from ucutlass.planner.sizes import size_expression
from ucutlass.runtime.plan import Expression, evaluate

# Kernels are configured for one call's sizes, and serve sizes up to this many times as large or as small.
RANGE = 8
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Three traces cannot show where any other function jumps.
_SMOOTH = ("ToFloat", "FloatTrueDiv", "IntTrueDiv", "FloatPow", "PowByNatural", "OpaqueUnaryFn_sqrt")
# A quotient is smooth among the sizes that leave the same remainder.
_IN_SHAPES = (*_SMOOTH, "FloorDiv")
# Their stages work out their own quotients, at any remainder.
_WINDOWS = ("conv", "pool")

Sizes = dict[str, int]


class DependsOnSizes(Exception):
    """Something in the graph depends on the sizes in a way that no expression was found for."""


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _expressions(value: Any) -> list[sympy.Expr]:
    numbers = (*value.shape, *value.stride()) if isinstance(value, Tensor) else (value,)
    return [number.node.expr if isinstance(number, _SYMBOLIC) else sympy.S(number) for number in numbers]


def _is_smooth(value: Any) -> bool:
    if not isinstance(value, (Tensor, torch.SymInt, torch.SymFloat)):
        return not isinstance(value, torch.SymBool)
    allowed = _IN_SHAPES if isinstance(value, Tensor) else _SMOOTH
    sizes = _expressions(value)[: value.dim() if isinstance(value, Tensor) else 1]
    calls = (call for size in sizes for call in size.atoms(sympy.core.function.Application))
    return all(type(call).__name__ in allowed for call in calls)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _quotients(*nodes: fx.Node) -> set[sympy.Expr]:
    tensors = (x for x in tree_leaves(list(map(example_of, nodes))) if isinstance(x, Tensor))
    return {each for x in tensors for size in _expressions(x)[: x.dim()] for each in size.atoms(FloorDiv)}


def _picks_by_rounding(node: fx.Node) -> bool:
    """Nearest resampling by no whole factor. At some sizes torch's floats pick another neighbour."""
    name = _name(node).lstrip("_")
    is_resampling = node.op == "call_function" and name.startswith(("interpolate", "upsample"))
    if not is_resampling or "linear" in (name + str(node.kwargs.get("mode", node.args[3:4]))):
        return False
    before, after = (_expressions(x)[: x.dim()] for x in map(example_of, (node.all_input_nodes[0], node)))
    factors = (
        new / old for old, new in zip(before, after, strict=False) if old.free_symbols | new.free_symbols
    )
    return not all(factor.is_Integer for factor in factors)


class Symbols:
    """The symbols of a graph from torch.compile, which passes each as an argument."""

    def __init__(self, graph: fx.Graph) -> None:
        examples = [example_of(node) for node in graph.find_nodes(op="placeholder")]
        self.forms = [_expressions(x) if isinstance(x, Tensor | torch.SymInt) else [] for x in examples]
        self.places = {
            str(form[0]): at
            for at, (example, form) in enumerate(zip(examples, self.forms, strict=True))
            if isinstance(example, torch.SymInt) and form[0].is_Symbol
        }
        used = {str(symbol) for form in self.forms for each in form for symbol in each.free_symbols}
        values = tree_leaves([example_of(node) for node in graph.nodes])
        jumps = any(map(_picks_by_rounding, graph.nodes))
        if not used <= self.places.keys() or not all(map(_is_smooth, values)) or jumps:
            self.places = {}
        others = (node for node in graph.nodes if not any(word in _name(node) for word in _WINDOWS))
        found = {each for node in others for each in _quotients(node) - _quotients(*node.all_input_nodes)}
        symbols = [self.forms[at][0] for at in self.places.values()]
        pairs = [each.args for each in found] if self.places else []
        self.operands = sympy.lambdify(symbols, pairs, {"FloorDiv": operator.floordiv})

    def remainders(self, sizes: Sizes) -> list[int]:
        """Of the quotients in shapes. A plan for `x[::2]` or `x.chunk(2)` at an even size fits no odd one."""
        return [base % divisor for base, divisor in self.operands(*sizes.values())]

    def sizes(self, arguments: Sequence[Any]) -> Sizes:
        return {name: arguments[at] for name, at in self.places.items()}

    def arguments_at(self, sizes: Sizes, arguments: Sequence[Any]) -> list[Any]:
        """Arguments like these at other sizes. New tensors are not filled."""

        def moved(argument: Any, form: list[sympy.Expr]) -> Any:
            if not any(each.free_symbols for each in form):
                return argument
            numbers = [int(each.subs({s: sizes[str(s)] for s in each.free_symbols})) for each in form]
            if not isinstance(argument, Tensor):
                return numbers[0]
            return argument.new_empty_strided(numbers[: argument.dim()], numbers[argument.dim() :])

        return list(map(moved, arguments, self.forms))


@dataclass(frozen=True)
class Range:
    """The sizes near those that were `planned`, in which each symbol equals its leader.

    Leaders that are `pinned` keep their sizes.
    """

    planned: Sizes
    leaders: Mapping[str, str]
    pinned: frozenset[str] = frozenset()

    def holds(self, sizes: Sizes) -> bool:
        return all(sizes[name] == self.planned[name] for name in self.pinned) and all(
            size == sizes[self.leaders[name]] and size / RANGE <= self.planned[name] <= RANGE * size
            for name, size in sizes.items()
        )

    def probes(self) -> Iterator[list[Sizes]]:
        """Pairs of other sizes to trace at. No two leaders change in one proportion, or by the same step."""
        primes = {name: 2 + 2 * at for at, name in enumerate(dict.fromkeys(self.leaders.values()))}
        changes: tuple[Callable[[int, int], int], ...] = (
            lambda size, prime: size + 8 * prime,
            # A model may refuse larger sizes, as where it slices a table of positions.
            lambda size, prime: prime + 10 * (prime == size),
        )
        for change in changes:
            yield [
                {
                    name: size if leader in self.pinned else change(size, sympy.prime(primes[leader] + at))
                    for name, size in self.planned.items()
                    for leader in [self.leaders[name]]
                }
                for at in (0, 1)
            ]


def ranges_around(sizes: Sizes, can_trace: Callable[[Range], bool]) -> Iterator[Range]:
    """The widest first. A model may need two symbols to be equal, as the lengths of its two caches are.

    It may also need a symbol to have one value. torch.compile does not see that inside a fused op.
    """
    yield Range(sizes, {name: name for name in sizes})
    leaders = {size: name for name, size in sizes.items()}
    tied = Range(sizes, {name: leaders[size] for name, size in sizes.items()})
    if len(leaders) < len(sizes):
        yield tied
    names = frozenset(leaders.values())
    pinned = frozenset(name for name in names if not can_trace(replace(tied, pinned=names - {name})))
    if pinned and pinned != names:
        yield replace(tied, pinned=pinned)


@dataclass(frozen=True)
class Varying:
    expression: Expression

    def at(self, sizes: Sizes) -> Any:
        return evaluate(self.expression, sizes)


class Traces:
    """One graph at one or three sets of sizes. Raises DependsOnSizes if they differ in more than numbers."""

    def __init__(self, graphs: Sequence[fx.Graph], sizes: Sequence[Sizes]) -> None:
        self.sizes = sizes
        if len({tuple((node.op, node.name) for node in graph.nodes) for graph in graphs}) > 1:
            raise DependsOnSizes
        self.same = {nodes[0]: nodes for nodes in zip(*(graph.nodes for graph in graphs), strict=True)}
        self.arguments = {}
        for node, nodes in self.same.items():
            calls = [(each.args, each.kwargs) for each in nodes]
            if any(tree_structure(call) != tree_structure(calls[0]) for call in calls):
                raise DependsOnSizes
            self.arguments[node] = tree_map(self._general, *calls)

    def _general(self, value: Any, *others: Any) -> Any:
        if isinstance(value, fx.Node) or all(repr(other) == repr(value) for other in others):
            return value
        if type(value) not in (int, float):
            raise DependsOnSizes
        pairs = {name: (size, self.sizes[1][name]) for name, size in self.sizes[0].items()}
        varying = Varying(encode_scalar(size_expression(value, others[0], pairs)))
        if not all(
            math.isclose(varying.at(sizes), x) for sizes, x in zip(self.sizes[1:], others, strict=True)
        ):
            raise DependsOnSizes
        return varying

    def copy(
        self, node: fx.Node, graph: fx.Graph, copies: Mapping[fx.Node, fx.Node], sizes: fx.Node
    ) -> fx.Node:
        """Adds the node to a graph, in which `sizes` holds the values of the symbols."""

        def argument(value: Any) -> Any:
            if isinstance(value, Varying):
                return graph.call_function(evaluate, (value.expression, sizes))
            return copies[value] if isinstance(value, fx.Node) else value

        args, kwargs = tree_map(argument, self.arguments[node])
        return graph.create_node(node.op, node.target, args, kwargs, node.name)
