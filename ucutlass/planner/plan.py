"""From an exported graph to a program: values are fused into stages, and the rest stays with PyTorch."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.export import ExportedProgram

from ucutlass.language import ir
from ucutlass.language.names import is_name
from ucutlass.language.scope import RESERVED
from ucutlass.language.terms import is_whole_scalar
from ucutlass.planner.attention_order import with_result_orders
from ucutlass.planner.conv_review import misfits
from ucutlass.planner.conv_separable import unfusing
from ucutlass.planner.convolutions import with_layouts
from ucutlass.planner.counts import count
from ucutlass.planner.dimensions import name_dimensions
from ucutlass.planner.fusion import Fuser
from ucutlass.planner.groups import Group, in_order, loads_of, needed_by
from ucutlass.planner.nodes import Unplannable, drops, function_of
from ucutlass.planner.reading import GraphReader
from ucutlass.planner.sizes import ONE, Shape, Size, multiplied, size_expression
from ucutlass.planner.statements import Unit, write_stage
from ucutlass.planner.subgraphs import Subgraph, whole
from ucutlass.planner.values import Value

_KEYWORDS = {"gemm", "conv", "conv_transpose", "attention", "map", "aten", "input", "param", "ucutlass"}
LIVE_DROPOUT = (
    "dropout in training is fused. torch's generator gives one seed for each, but the draws are not "
    "PyTorch's, so the checks gave the model the same masks (--eval removes it)"
)
OUR_DRAWS = (
    "forward's random numbers are drawn in the kernels. torch's generator gives one seed for each tensor, "
    "but the draws are not PyTorch's, so the checks gave the model the same numbers"
)
LEFT_DROPOUT = "a dropout in training stays with PyTorch (--eval removes it)"


class Plan(NamedTuple):
    """`rewrites` name the exact rewrites that were applied.

    `origins` gives, for each stage by its name, the graph's nodes whose work it does. PyTorch runs those
    that are `left`. `plain` is as for `plan_subgraph`.
    """

    program: ir.Program
    rewrites: tuple[str, ...]
    warnings: tuple[str, ...]
    origins: Mapping[str, frozenset[str]]
    left: Set[str]
    plain: Set[str] = frozenset()


def _ordered(fuser: Fuser) -> list[Group]:
    """Sorts the groups so that each follows those that it reads, and otherwise keeps the model's order."""
    alone = {
        v: Group({v})
        for v in fuser.values
        if v.kind in ("aten", "reshape", "result", "fill", "recurrent", "sort")
    }
    groups, done = fuser.groups | alone, dict[Group, None]()

    # Depth first, on a stack of its own: a model may have more statements than Python has frames.
    last_first = sorted(groups, key=lambda v: (v.epoch, max(own.serial for own in groups[v].own)))[::-1]
    waiting = [groups[value] for value in last_first]
    while waiting:
        read = (groups.get(load) for load in in_order(waiting[-1].loads))
        if first := next((group for group in read if group and group not in done), None):
            if len(waiting) > 2 * len(groups):
                raise Unplannable("the planner's stages depend on each other in a circle")
            waiting.append(first)
        else:
            done[waiting.pop()] = None
    return list(done)


def _units(fuser: Fuser) -> Iterator[Unit]:
    """The statements that the results need, from the last to the first."""
    needed = set(fuser.roots)
    for group in reversed(_ordered(fuser)):
        if stored := in_order(group.own & needed):
            members = needed_by(stored, set(group.members))
            needed.update(loads_of(members))
            yield Unit(members, stored)


class _Writer:
    def __init__(self, reader: GraphReader, plain: Set[str]) -> None:
        self.reader = reader
        self.taken = {*RESERVED, *_KEYWORDS}
        self.names: dict[Value, str] = {}
        self.dims: dict[Size, str] = {}
        self.bound: set[Size] = set()
        self.defined: set[Size] = set()
        outputs = reader.subgraph.outputs
        self.returned = [reader.values.get(output) for output in outputs]
        if not outputs or not all(isinstance(value, Value) for value in self.returned):
            raise Unplannable("forward returns something other than tensors", "return tensors alone")
        self.units = list(_units(Fuser([*cast(list[Value], self.returned), *reader.effects], plain)))[::-1]

    def fresh(self, preferred: str) -> str:
        options = itertools.chain([preferred], (f"{preferred}{number}" for number in itertools.count(2)))
        name = next(option for option in options if option not in self.taken)
        self.taken.add(name)
        return name

    def name_dims(self) -> None:
        members = [member for unit in self.units for member in unit.members]
        self.dims = name_dimensions(self.reader.values, list(self.names), members, self.fresh)

    def type(self, value: Value) -> ir.TensorType:
        self.bound.update(value.shape)
        return ir.TensorType(
            value.dtype, tuple(self.dims.get(size, 1) for size in value.shape), value.channels_last
        )

    def expression(self, pair: Sequence[int | float]) -> ir.Expr:
        """Writes a number in terms of the signature's dimensions, or else of any dimension bound so far."""
        expression = size_expression(pair[0], pair[1], self.given)
        if isinstance(expression, ir.Number) and pair[0] != pair[1]:
            known = {size.pair: name for size, name in reversed(self.dims.items()) if size in self.bound}
            return size_expression(pair[0], pair[1], {name: sizes for sizes, name in known.items()})
        return expression

    def size(self, size: Size) -> ir.Expr:
        is_named = size.root in self.bound and size.root is not ONE
        return ir.Name(self.dims[size.root]) if is_named else self.expression(size.pair)

    def argument(self, value: Any) -> ir.Argument:
        if isinstance(value, Value):
            return (
                self.expression(value.literal)
                if value.kind == "scalar" and value.literal
                else self.outside(value)
            )
        if isinstance(value, list | tuple):
            return tuple(map(self.argument, value))
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, Size | int):
            return self.size(value) if isinstance(value, Size) else ir.Number(value)
        if isinstance(value, torch.device):
            return ir.TorchConstant("device")
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return ir.TorchConstant(str(value).removeprefix("torch."))
        raise Unplannable(f"the language has no literal for the argument {value!r}")

    def count(self, value: Value, open: Set[Size] = frozenset()) -> ir.Expr:
        """Writes an integer scalar so that it stays one. `open` are the sizes whose rules lead to it."""
        match value.formula:
            case (op, first, second):
                return ir.Call(op, (self.count(first, open), self.count(second, open)))
            case (size,) if size.root in self.bound:
                return self.size(size)
            case (size,) if size.root.rule and size.root not in open:
                return self.count(size.root.rule, {*open, size.root})
        assert value.literal
        expression = self.expression(value.literal)
        if isinstance(expression, ir.Call) and expression.op == "div":
            expression = replace(expression, op="floor_divide")
        return expression if is_whole_scalar(expression) else ir.Number(value.number)

    def is_exact(self, value: Value) -> bool:
        """Whether a size's rule is made of dimensions that the program has, and of no guess."""
        match value.formula:
            case (_, first, second):
                return self.is_exact(first) and self.is_exact(second)
            case (size,):
                return size.root in self.bound
        return len(set(value.literal or ())) == 1

    def define(self, sizes: Iterable[Size]) -> tuple[ir.Size, ...]:
        """The clauses that define those of the sizes that are new, and check those that must agree."""
        clauses = []
        for size in dict.fromkeys(size for size in sizes if size is not ONE):
            name = ir.Name(self.dims[size])
            if size not in self.bound:
                clauses.append(ir.Size(name, self.count(count(self.reader.anchor, size))))
            elif size.rule and size not in self.defined and self.is_exact(size.rule):
                clauses.append(ir.Size(name, self.count(size.rule)))
            self.defined.add(size)
            self.bound.add(size)
        return tuple(clauses)

    def outside(self, value: Value) -> ir.Expr:
        if value.kind != "scalar":
            return ir.Name(self.names[value])
        if value.literal:
            return self.expression(value.literal) if value.is_float else self.count(value)
        return multiplied(*map(self.size, value.counted))

    def reshape_sizes(self, shape: Shape) -> list[Any]:
        """Writes one size that is not bound yet as -1, for torch to infer."""
        unknown = [index for index, size in enumerate(shape) if size not in self.bound and size is not ONE]

        def need(size: Size) -> tuple[bool, ...]:
            """A size that varies and has no expression would be written as a number, which is wrong."""
            varies = size.pair[0] != size.pair[1]
            return varies and isinstance(self.expression(size.pair), ir.Number), size.inferred, varies

        free = max(unknown, key=lambda index: need(shape[index]), default=None)
        return [-1 if index == free else size for index, size in enumerate(shape)]

    def torch_op(self, value: Value) -> ir.TorchOp:
        op, (args, kwargs) = value.op.partition(":")[0], value.call
        preferred = op.partition(".")[0].strip("_")
        preferred = "seed" if preferred == "randint" and not value.shape else preferred
        if value.kind == "reshape":
            op, args = "reshape.default", (value.args[0], self.reshape_sizes(value.shape))
            source = self.names[value.args[0]].rpartition(".")[2].rstrip("0123456789")
            preferred = "y" if value in self.returned else source
        args = tuple(map(self.argument, args))
        keywords = tuple((key, self.argument(x)) for key, x in kwargs.items())
        results = value.results or [value]
        self.names |= {r: self.fresh(preferred if preferred.isidentifier() else "v") for r in results}
        return ir.TorchOp(tuple(ir.Tensor(self.names[r], self.type(r)) for r in results), op, args, keywords)

    def param_name(self, path: str) -> str:
        """The parameter's path if the language allows it as a name, and otherwise a similar name."""
        if path.startswith("lifted_tensor"):
            message = "forward uses a tensor that is neither an argument nor an attribute of a module"
            raise Unplannable(message, "register it in __init__ as a buffer")
        options = [path] * (not path.startswith("self.")) + [f"self.{path}", re.sub(r"\W", "_", path)]
        return next((name for name in options if is_name(name) and name not in self.taken), "weight")

    def name_signature(self) -> dict[Any, str]:
        names = {}
        used = {load for unit in self.units for load in loads_of(unit.members)} | set(self.returned)
        for node, path in sorted(self.reader.sources.items(), key=lambda item: item[1] is not None):
            value, name = self.reader.values[node], node.name
            if path is not None:
                if value is None or value not in used or value.kind != "input":
                    continue
                name = self.param_name(path)
            names[node] = self.fresh(name)
            self.names |= {value: names[node]} if value else {}
        return names

    def program(self) -> ir.Program:
        reader, names = self.reader, self.name_signature()
        self.name_dims()
        tensors = {value: ir.Tensor(name, self.type(value)) for value, name in self.names.items()}
        self.given = {name: size.pair for size, name in self.dims.items() if size in self.bound}
        inputs: list[ir.Tensor | ir.Fixed] = []
        params: list[ir.Tensor] = []
        for node, path in reader.sources.items():
            if node in names and reader.values[node] is None:
                value = reader.converted(node.meta["val"], reader.counterparts[node].meta["val"])
                inputs.append(ir.Fixed(names[node], self.argument(value)))
            elif node in names:
                tensor = tensors[reader.values[node]]
                tensor = tensor if path == tensor.attribute else replace(tensor, path=path)
                (inputs if path is None else params).append(tensor)
        statements = tuple(
            self.torch_op(last) if last.kind in ("aten", "reshape") else write_stage(unit, self)
            for unit in self.units
            if (last := unit.members[-1]).kind != "result"
        )
        if not statements:
            raise Unplannable("forward computes nothing: it returns its inputs")
        dims = tuple(sorted((name, size.pair[0]) for size, name in self.dims.items() if size in self.bound))
        returns = tuple(ir.Name(self.names[value]) for value in cast(list[Value], self.returned))
        return ir.Program(dims, tuple(inputs), tuple(params), statements, returns)


def plan_subgraph(subgraph: Subgraph, plain: Set[str] = frozenset(), is_reviewed: bool = False) -> Plan:
    """The convolutions of the nodes `plain` get only a pointwise epilogue. `unfusing` names the rest.

    Fusions that do not fit or do not pay are added to them, unless the set `is_reviewed` already.
    """
    writer = _Writer(GraphReader(subgraph), plain)
    # A stage must have a result, and a batch norm that is run for its statistics alone has none.
    idle = {unit.stored[0].origin for unit in writer.units if all(v.kind == "update" for v in unit.stored)}
    if idle:
        return plan_subgraph(replace(subgraph, kept={*subgraph.kept, *idle}), plain, is_reviewed)
    members = [member for unit in writer.units for member in unit.members]
    rewrites = dict.fromkeys(member.rewrite for member in members if member.rewrite)
    program = with_layouts(writer.program())
    unfit = set() if is_reviewed else set(misfits(program))
    units = (unit for unit in writer.units if unfit.intersection(map(writer.names.get, unit.stored)))
    if unfused := {unfusing(unit.members) for unit in units} - plain:
        return plan_subgraph(subgraph, plain | unfused)
    program, renamed = with_result_orders(program)
    # A view may fail on the strides of a stage's result, so it must never become a fallback op.
    views = {node.name for node in subgraph.nodes if "view" in function_of(node)}
    origins = {
        writer.names[value]: frozenset(member.origin for member in unit.members) - views
        for unit in writer.units
        for value in unit.stored
        if value in writer.names and value.kind not in ("aten", "reshape", "result")
    }
    origins |= {new: origins[new] | origins.pop(old) for old, new in renamed.items()}
    are_left = {node.name in writer.reader.left for node in subgraph.nodes if drops(node)}
    warnings = tuple(LEFT_DROPOUT if is_left else LIVE_DROPOUT for is_left in sorted(are_left))
    if any(member.op in ("draw_uniform", "draw_normal") for member in members):
        warnings += (OUR_DRAWS,)
    return Plan(program, tuple(rewrites), warnings, origins, writer.reader.left, plain)


def plan_graph(
    graph: ExportedProgram,
    counterpart: ExportedProgram | None = None,
    kept: Set[str] = frozenset(),
    decays_in_f64: bool = False,
) -> Plan:
    """Plans a whole graph. The nodes whose names are in `kept` stay with PyTorch.

    `counterpart` is the same forward traced at other sizes. It shows which numbers depend on a size.
    """
    return plan_subgraph(replace(whole(graph, counterpart or graph, kept), decays_in_f64=decays_in_f64))
