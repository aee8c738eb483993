"""Reads an exported graph into values. An op that has no converter becomes a fallback op, run by PyTorch."""

import contextlib
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.layouts import VIEWS
from ucutlass.language.pure_ops import PURE_OPS
from ucutlass.language.terms import MAX_RANK
from ucutlass.planner import f64, layers, nodes
from ucutlass.planner.algebra import after, call, cast, joined, require, stored, wrapped
from ucutlass.planner.aten import is_pointwise, op_name
from ucutlass.planner.converters import Converter, converter_for
from ucutlass.planner.indexing import own_copy
from ucutlass.planner.lookups import WRITES
from ucutlass.planner.nodes import Unplannable, function_of, results_of
from ucutlass.planner.sizes import Shape, new_size
from ucutlass.planner.subgraphs import Subgraph
from ucutlass.planner.values import Clock, Given, Unsupported, Value

# Ops that fill a tensor: with this argument, or with this number.
_FILLS: dict[str, str | int] = {
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    "scalar_tensor": "s",
}
_COPIES = ("to", "_to_copy", "clone", "lift_fresh_copy", "detach_", "stack")
_TORCH_ONLY = {dtype for dtype, name in nodes.DTYPE_NAMES.items() if name in ir.TORCH_ONLY_DTYPES}
# The ops that are converted even if their tensors hold pairs of 4-bit floats.
_ON_PAIRS = ("_scaled_mm", "t", "numpy_T", "mT", "transpose", "permute")
_SCALAR_TYPES = ("Tensor", "number", "float")


class GraphReader:
    """`effects` overwrite memory or move the generator on. `left` names the nodes that PyTorch runs.

    `widened` has the f64 values of the fp32 nodes that the subgraph wants in f64. Only such nodes read them.
    """

    def __init__(self, subgraph: Subgraph) -> None:
        self.clock = Clock()
        self.subgraph = subgraph
        self.sources, self.counterparts = subgraph.sources, subgraph.counterparts
        self.values: dict[Node, Any] = {}
        self.effects: list[Value] = []
        self.left: set[str] = set()
        self.anchor = Value(self.clock, "scalar", "", (), (), "f32")
        self.last_store: Value | None = None
        self.widened: dict[Node, Value] = {}
        self.is_widening = False
        given, decays = {}, f64.decays(subgraph) if subgraph.decays_in_f64 else ()
        for node in (*self.sources, *subgraph.nodes):
            self.clock.origin, self.clock.seeds = node.name, []
            if node in self.sources:
                self.values[node] = given[node] = self.input(node)
            elif node.target is operator.getitem:
                self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            elif self.is_new_table(node) or (node in subgraph.written and nodes.is_identity(node)):
                self.values[node] = self.values[node.all_input_nodes[0]]
            elif node in decays and (wide := self.widen(node)):
                wide.shared |= len(node.users) > 1
                self.widened[node], self.values[node] = wide, stored(cast(wide, "f32"))
            elif not self.is_counter(node):
                self.values[node] = (
                    self.store(node) or self.fill(node) or self.convert(node) or self.fallback(node)
                )
            if isinstance(value := self.values.get(node), Value) and len(node.users) > 1:
                value.shared = True
        # A store has put another value in the place of the input that it writes to.
        self.values |= given

    def dtype(self, node: Node, result: int = 0) -> str:
        dtype = results_of(node)[result].dtype
        if dtype not in nodes.DTYPE_NAMES:
            raise Unplannable(f"the language has no type for {dtype}, which {node.name} has")
        return "f64" if self.is_widening else nodes.DTYPE_NAMES[dtype]

    def shape(self, node: Node, result: int = 0) -> Shape:
        own, other = (results_of(each)[result].shape for each in (node, self.counterparts[node]))
        asked = node.args[1] if function_of(node) in ("view", "reshape") else None
        asked = asked if isinstance(asked, list) else [0] * len(own)
        return tuple(new_size((a, b), size == -1) for a, b, size in zip(own, other, asked, strict=True))

    def input(self, node: Node) -> Value | None:
        is_given = self.sources[node] is None
        if not results_of(node) or not (is_given or node.users):
            return None
        if numbers := self.subgraph.numbers.get(node):
            fill = self.converted(*numbers)
            kwargs = {"dtype": results_of(node)[0].dtype, "device": torch.device("meta")}
            op, args = ("tensor.default", [fill]) if isinstance(fill, list) else ("full.default", [[], fill])
            literal = fill.literal if isinstance(fill, Value) else None
            shape, dtype = self.shape(node), self.dtype(node)
            return Value(self.clock, "aten", op, (), shape, dtype, literal=literal, call=(args, kwargs))
        value = Value(self.clock, "input", "", (), self.shape(node), self.dtype(node))
        traced = results_of(node)[0]
        is_last = traced.dim() > 2 and not traced.is_contiguous() and traced.movedim(1, -1).is_contiguous()
        value.channels_last = is_last and any(function_of(n).startswith("conv") for n in self.subgraph.nodes)
        value.dense = not value.channels_last
        value.constant = not is_given and node not in self.subgraph.written
        return value

    def converted(self, own: Any, counterpart: Any, scalars: bool = True) -> Any:
        if isinstance(own, Node):
            return (self.is_widening and self.widened.get(own)) or self.values.get(own)
        if isinstance(own, list | tuple):
            return [self.converted(*pair, scalars) for pair in zip(own, counterpart, strict=True)]
        is_number = isinstance(own, int | float) and not isinstance(own, bool)
        return self.anchor.scalar(own, counterpart) if is_number and scalars else own

    def arguments(self, node: Node) -> Given:
        own, counterpart = nodes.arguments_of(node), nodes.arguments_of(self.counterparts[node])
        arguments = {}
        for item in nodes.schema_of(node).arguments:
            is_scalar = str(item.type).removeprefix("Optional[").rstrip("]") in _SCALAR_TYPES
            is_scalar = is_scalar or item.name == "num_groups"
            pair = own[item.name], counterpart[item.name]
            first, second = (int(x) if is_scalar and isinstance(x, bool) else x for x in pair)
            arguments[item.name] = self.converted(first, second, is_scalar)
        return Given(arguments | {"shape": self.shape(node)}, counterpart, self.dtype(node), self.anchor)

    def widen(self, node: Node) -> Value | None:
        """An fp32 node's value in f64, unless PyTorch would have to compute it."""
        self.is_widening = True
        is_view = function_of(node) in VIEWS and node.all_input_nodes[0] in self.widened
        value = self.convert(node) or (self.fallback(node) if is_view else None)
        self.is_widening = False
        return value

    def is_new_table(self, node: Node) -> bool:
        """Whether it copies a literal list of numbers. Each call builds a new tensor, so none is needed."""
        if function_of(node) != "lift_fresh_copy" or not results_of(node)[0].dim():
            return False
        return all(each in self.subgraph.numbers and len(each.users) == 1 for each in node.all_input_nodes)

    def is_counter(self, node: Node) -> bool:
        """Whether it counts the batches of a batch norm, and can be a step of its stage."""
        if function_of(node) != "add_" or function_of(node.next) != "batch_norm" or node.users:
            return False
        target: Any = node.args[0]
        is_own = self.sources.get(target) is not None and len(target.users) == 1
        return is_own and node.args[1:] == (1,) and not node.kwargs and not results_of(target)[0].dim()

    def batch_norm(self, node: Node, arguments: dict[str, Any]) -> Value:
        updates: list[Value] = []
        result = layers.batch_norm(arguments, updates)
        if self.is_counter(node.prev):
            require(updates)
            counter = self.values[node.prev.all_input_nodes[0]]
            updates.append(layers.update(counter, call("add", counter, 1), updates[0].args[2]))
        self.effects += updates
        return result

    def fits(self, node: Node) -> bool:
        """Whether a stage can hold the node's tensors, and is allowed to."""
        operands = [tensor for each in node.all_input_nodes for tensor in results_of(each)]
        tensors = [*results_of(node), *(t for t in operands if t.numel() or function_of(node) != "cat")]
        refused = _TORCH_ONLY - {torch.float4_e2m1fn_x2} if function_of(node) in _ON_PAIRS else _TORCH_ONLY
        fits = all(t.numel() and t.dim() <= MAX_RANK and t.dtype not in refused for t in tensors)
        return fits and bool(results_of(node)) and node.name not in self.subgraph.kept

    def has_f64(self, node: Node) -> bool:
        tensors = (tensor for each in (node, *node.all_input_nodes) for tensor in results_of(each))
        return self.is_widening or any(tensor.dtype == torch.float64 for tensor in tensors)

    def fill(self, node: Node) -> Value | None:
        if not (function_of(node) and self.fits(node)) or nodes.must_stay(node, self.subgraph.written):
            return None
        if not (literal := self.literal(node)):
            return None
        operands = [self.values[each] for each in node.all_input_nodes]
        value = Value(
            self.clock, "fill", "", (), self.guessed(node, 0, operands), self.dtype(node), literal=literal
        )
        value.constant = False
        return value

    def store(self, node: Node) -> Value | None:
        """An op that overwrites some of a tensor's elements.

        If nothing has read that memory yet, only its later readers need to wait. The store can then fuse
        with what computes its value. Otherwise it has an epoch to itself.
        """
        write = WRITES.get(function_of(node).removesuffix("_"))
        if not (write and nodes.overwrites(node) and self.fits(node)) or self.has_f64(node):
            return None
        aliases = nodes.aliases_so_far(node)
        if (
            aliases.intersection(tree_leaves([node.args[1:], node.kwargs]))
            or not aliases <= self.values.keys()
        ):
            return None
        readers = (user for alias in aliases for user in alias.users if user < node)
        is_read = any(u not in aliases or aliases.intersection(u.all_input_nodes[1:]) for u in readers)
        try:
            arguments = self.arguments(node)
            store = write(arguments).into(arguments["self"])
        except Unsupported:
            return None
        self.effects.append(store)
        if is_read:
            store.epoch, self.clock.epoch = self.clock.epoch + 1, self.clock.epoch + 2
            return store
        for alias in aliases:
            if isinstance(old := self.values[alias], Value) and any(user > node for user in alias.users):
                self.values[alias] = store if old is store.args[0] else after(old, store)
        self.pair_up(store)
        return store

    def pair_up(self, store: Value) -> None:
        """Stores of one shape, as of keys and of values, get the same dimensions, to share a stage."""
        shapes = [joined(*(x.shape for x in each.args[1:])) for each in (store, self.last_store or store)]
        if [size.pair for size in shapes[0]] == [size.pair for size in shapes[1]]:
            joined(*shapes)
        self.last_store = store

    def convert(self, node: Node) -> Any:
        name = function_of(node)
        converter = (lambda a: self.batch_norm(node, a)) if name == "batch_norm" else converter_for(name)
        if not (converter and self.fits(node)) or nodes.must_stay(node, self.subgraph.written):
            return None
        # The language refuses some windows and paddings with a ProgramError.
        with contextlib.suppress(Unsupported, ProgramError):
            if self.has_f64(node):
                return self.convert_in_f64(node, converter)
            given = converter(self.arguments(node))
            require(given is not None)
            results = [self.finished(node, *each) for each in enumerate(tree_leaves(given))]
            # Later seeds depend on this one, even if nothing reads what it draws.
            self.effects += self.clock.seeds
            return results if isinstance(node.meta["val"], list | tuple) else results[0]
        return None

    def convert_in_f64(self, node: Node, converter: Converter) -> Value:
        arguments, is_leaving = self.arguments(node), self.dtype(node) != "f64"
        tensors = [x for x in tree_leaves(dict(arguments)) if isinstance(x, Value) and x.kind != "scalar"]
        # Beside a narrower tensor, torch may round the f64 one first.
        require(not is_leaving or all(x.dtype == "f64" for x in tensors if x.is_float))
        arguments.update(tree_map_only(Value, f64.entering, dict(arguments)))
        first_serial = next(self.clock.serials)
        require(isinstance(value := converter(arguments), Value) and not self.clock.seeds)
        f64.require_in_f64(value, first_serial)
        value = self.finished(node, 0, value)
        return stored(value) if is_leaving else value

    def finished(self, node: Node, index: int, value: Value) -> Value:
        require([size.pair for size in value.shape] == [size.pair for size in self.shape(node, index)])
        # fp32 does not hold a wide integer. Only a conversion or the count of a mask may give one from it.
        if value.is_float and self.dtype(node, index) in ("i32", "i64"):
            given = (tensor for each in node.all_input_nodes for tensor in results_of(each))
            require(any(t.is_floating_point() for t in given) or function_of(node) in ("sum", "cumsum"))
        # What is written to later needs memory of its own.
        written = self.subgraph.written
        is_own = node in written or (nodes.copies(node) and node.all_input_nodes[0] in written)
        value = (own_copy if is_own else cast)(value, self.dtype(node, index))
        return stored(value) if nodes.is_round_trip(node) else value

    def literal(self, node: Node) -> tuple[Any, Any] | None:
        """The one number that fills the result, in both traces."""
        name, counterparts = function_of(node), (node, self.counterparts[node])
        operands: list[Any] = [self.values.get(operand) for operand in node.all_input_nodes]
        if name in _FILLS:
            numbers = [nodes.arguments_of(each).get(_FILLS[name], _FILLS[name]) for each in counterparts]  # type: ignore[arg-type]
        elif not operands or not all(isinstance(x, Value) and x.literal and x.is_current for x in operands):
            return None
        elif nodes.dtype_of(node) == "f64" and any(x.is_float and x.dtype != "f64" for x in operands):
            # A literal is not rounded to its type, and f64 would show that.
            return None
        elif name in _COPIES and len({x.literal for x in operands}) == 1:
            numbers = list(operands[0].literal)
        elif is_pointwise(node.target) and not nodes.schema_of(node).is_mutable:
            numbers = [self.folded(each, side, operands) for side, each in enumerate(counterparts)]
        else:
            return None
        if not all(isinstance(number, int | float) for number in numbers):
            return None
        dtype = results_of(node)[0].dtype
        numbers = [bool(number) for number in numbers] if dtype == torch.bool else numbers
        if not dtype.is_floating_point and all(type(number) is int for number in numbers):
            # A conversion to a narrower type wraps.
            numbers = [wrapped(number, self.dtype(node)) for number in numbers]
        convert = float if dtype.is_floating_point else int
        return convert(numbers[0]), convert(numbers[1])

    def folded(self, node: Node, side: int, operands: list[Any]) -> Any:
        def number(operand: Node) -> torch.Tensor:
            dtype, value = results_of(operand)[0].dtype, operands[node.all_input_nodes.index(operand)]
            wide = torch.float64 if dtype.is_floating_point else dtype
            return torch.tensor(value.literal[side], dtype=wide)

        args, kwargs = tree_map_only(Node, number, (tuple(node.args), dict(node.kwargs)))
        return node.target(*args, **kwargs).item()  # type: ignore[operator]

    def guessed(self, node: Node, result: int, operands: list[Value]) -> Shape:
        """The shape of a fallback op. An axis is tied to an operand's axis that equals it in both traces.

        This is a guess, which the runtime checks.
        """
        shape = self.shape(node, result)
        if is_pointwise(node.target):
            with contextlib.suppress(Unsupported):
                return joined(*(operand.shape for operand in operands), shape)
        unused = [size for operand in operands for size in operand.shape]
        for size in shape:
            if match := next((other for other in unused if other.pair == size.pair), None):
                unused.remove(match)
                match.tie(size)
        return shape

    def fallback(self, node: Node) -> Any:
        if self.is_counter(node.prev):
            self.fallback(node.prev)
        self.left.add(node.name)
        traced, name = node.meta.get("val"), function_of(node)
        if not name or len(results_of(node)) != (len(traced) if isinstance(traced, list | tuple) else 1):
            if name.startswith("_assert") or (not node.users and name):
                return None
            message = f"forward calls {node.target}, which is not an aten op that gives tensors"
            if node.op == "get_attr":
                message = (
                    "forward has a block that is traced apart, such as `with torch.autocast` or torch.cond"
                )
            raise Unplannable(message, "keep control flow, autocast and custom ops out of forward")
        target: Any = nodes.functional_variant(node) or node.target
        counterpart = self.counterparts[node]
        kwargs = {key: self.converted(value, counterpart.kwargs[key]) for key, value in node.kwargs.items()}
        arguments = (tuple(self.converted(node.args, counterpart.args, name != "flip")), kwargs)
        operands = [x for x in tree_leaves(arguments) if isinstance(x, Value) and x.kind != "scalar"]
        # A batch norm in training updates its buffers, though its schema does not say so.
        writes = nodes.overwrites(node) or name in ("batch_norm", "instance_norm")
        self.clock.epoch += writes
        op = f"{op_name(target)}.{target._overloadname}"
        op = f"{op}:verbatim" if name in ("permute", "expand") else op
        shapes = [self.guessed(node, index, operands) for index in range(len(results_of(node)))]
        value = Value(self.clock, "aten", op, tuple(operands), shapes[0], self.dtype(node), call=arguments)
        is_contiguous = all(t.is_contiguous() for n in (node, *node.all_input_nodes) for t in results_of(n))
        value.dense = name not in VIEWS or (operands[0].dense and is_contiguous)
        value.literal = self.literal(node)
        is_repeatable = bool(operands) and (name in VIEWS or name in PURE_OPS)
        value.constant = is_repeatable and all(operand.constant for operand in operands)
        if isinstance(traced, list | tuple):
            for index, shape in enumerate(shapes):
                dtype = self.dtype(node, index)
                value.results.append(
                    Value(self.clock, "result", "", (value,), shape, dtype, dense=value.dense)
                )
        self.effects += [value] * writes
        self.clock.epoch += writes
        return value.results or value
