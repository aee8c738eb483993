"""Writes a fused group of values as a stage. Each kind of stage has a function here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from ucutlass.language import ir
from ucutlass.language.kinds.attention import IT, Attention
from ucutlass.language.kinds.conv import KIND as CONV_KIND
from ucutlass.language.kinds.conv_geometry import Conv
from ucutlass.language.kinds.gemm_codes import Dequantize
from ucutlass.language.kinds.gemm_operands import Gemm
from ucutlass.language.kinds.map import Map
from ucutlass.language.kinds.recurrent import Recurrent
from ucutlass.language.kinds.sort import Sort
from ucutlass.language.ops import ATTEND, POSITION, SCORES, TO_F64
from ucutlass.language.reductions import CONVOLVE
from ucutlass.language.terms import MAX_RANK, kind_of
from ucutlass.planner.attention_groups import query_source
from ucutlass.planner.conv_fusion import source_of
from ucutlass.planner.groups import loads_of, needed_by, table_of
from ucutlass.planner.nodes import Unplannable
from ucutlass.planner.sizes import ONE, Size, broadcast
from ucutlass.planner.steps import write_steps
from ucutlass.planner.values import Coding, Value


class Unit(NamedTuple):
    """One statement: the values that it computes, and those of them that it stores."""

    members: list[Value]
    stored: list[Value]

    def member(self, kind: str) -> Value | None:
        return next((member for member in reversed(self.members) if member.kind == kind), None)

    @property
    def geometry(self) -> ir.Geometry:
        """What its reductions run over."""
        if pool := self.member("pool"):
            return pool.geometry
        reduce = self.member("reduce")
        if not reduce or reduce.axes == (-1,):
            return ir.Geometry()
        return ir.Geometry(tuple(axis + reduce.rank for axis in reduce.axes))


class Writer(Protocol):
    """The program so far. `names` has the tensors that earlier statements have stored."""

    names: dict[Value, str]
    returned: list[Value | None]

    def fresh(self, preferred: str) -> str: ...

    def type(self, value: Value) -> ir.TensorType: ...

    def outside(self, value: Value) -> ir.Expr: ...

    def define(self, sizes: Iterable[Size]) -> tuple[ir.Size, ...]: ...


def _convolving(node: ir.Expr) -> ir.Expr:
    """Writes the convolution among a stage's steps as the language does."""
    if not isinstance(node, ir.Call):
        return node
    args = tuple(map(_convolving, node.args))
    return ir.Call(CONVOLVE, args[:1]) if node.op in CONV_KIND.heads else replace(node, args=args)


def _conv(unit: Unit, product: Value, results: Mapping[Value, str], writer: Writer) -> Conv:
    # The product itself can only be the first result, which is the last step's value.
    results = dict(sorted(results.items(), key=lambda item: item[0].shape != product.shape))
    # A depthwise convolution in the prologue reads the source, and gives the stage its geometry.
    sliding = next(member for member in unit.members if member.kind == "product")
    x, pool, reduce = source_of(unit.members, sliding), unit.member("pool"), unit.member("reduce")
    first = product if x is product.args[0] else x
    steps = write_steps(unit.members, first, results, writer.outside, writer.fresh)
    along = tuple(axis + product.rank for axis in reduce.axes) if reduce else ()
    window = pool.geometry.window if pool else ()
    return Conv(
        tuple(ir.Result(name, writer.type(value)) for value, name in results.items()),
        ir.Name(writer.names[x]),
        ir.Name(writer.names[product.args[1]]),
        product.op != "conv",
        steps=tuple(replace(step, value=_convolving(step.value)) for step in steps),
        geometry=replace(sliding.geometry, along=along, window=window, groups=product.geometry.groups),
    )


def _declared(value: Value, writer: Writer) -> ir.TensorType:
    """The type of a GEMM's result. That of heads gives the size of one axis as a number; see heads.py."""
    if value.op != "cast" or not value.axes:
        return writer.type(value)
    (axis,), sizes = value.axes, list(value.shape)
    number = sizes.pop(axis).pair[0]
    shape = list(writer.type(replace(value, sizes=tuple(sizes))).shape)
    shape.insert(value.rank + axis, number)
    return ir.TensorType(value.dtype, tuple(shape))


def _operand(product: Value, side: int, tables: Iterator[ir.Name], writer: Writer) -> ir.Operand:
    name, transposed, coding = (
        writer.names[product.args[side]],
        product.transposed[side],
        product.codings[side],
    )
    if coding == Coding():
        return ir.Operand(name, transposed)
    given: dict[str, Any] = {role: next(tables) for role in coding.tables}
    given |= {"zero": ir.Number(coding.zero)} if coding.zero else {}
    return Dequantize(
        name, transposed, **given, group=coding.group or None, bits=4 if coding.bits == 4 else None
    )


def _gemm(unit: Unit, product: Value, results: Mapping[Value, str], writer: Writer) -> Gemm:
    # The product itself can only be the first result, which is the last step's value.
    results = dict(sorted(results.items(), key=lambda item: item[0].shape != product.shape))
    steps = write_steps(unit.members, product, results, writer.outside, writer.fresh)
    others = iter(ir.Name(writer.names[x]) for x in product.args[2:])
    a, b = (_operand(product, side, others, writer) for side in (0, 1))
    groups, usual = next(others, None), product.args[0].dtype
    if usual not in ir.KERNEL_DTYPES:
        usual = "i32" if usual == "i8" and not (steps or product.args[2:]) else "bf16"
    unpooled = [
        value for value in results if value.size(-1) in (product.size(-1), ONE) and value.rank == product.rank
    ]
    dtype = unpooled[0].dtype if next(iter(results)) in unpooled else usual
    options = ir.Options(output=None if dtype == usual else dtype)
    is_implied = {value: value in unpooled and value.dtype == dtype for value in results}
    declared = tuple(
        ir.Result(name, None if is_implied[v] else _declared(v, writer)) for v, name in results.items()
    )
    geometry = next((member.geometry for member in unit.members if member.geometry.window), unit.geometry)
    return Gemm(declared, a, b, groups, steps=steps, geometry=geometry, options=options)


def _any_input(writer: Writer, once: bool = False) -> Value:
    """The source of a map that reads no tensor. With a weight for its source, it runs only once."""
    readable = (v for v in writer.names if v.dtype not in ir.TORCH_ONLY_DTYPES and v.rank <= MAX_RANK)
    if not (source := max(readable, key=lambda v: once and v.constant and v.kind == "input", default=None)):
        raise Unplannable("forward has no tensor that a stage can read")
    return source


def _fill(value: Value, name: str, writer: Writer) -> Map:
    assert value.literal
    sizes, source = writer.define(value.shape), ir.Name(writer.names[_any_input(writer)])
    step = ir.Step(writer.outside(value.scalar(*value.literal)))
    if not value.is_float and not isinstance(step.value, ir.Number):
        step = ir.Step(ir.Call("to_i64", (step.value,)))
    elif value.dtype == "f64":
        step = ir.Step(ir.Call(TO_F64, (step.value,)))
    return Map((ir.Result(name, writer.type(value)),), source, steps=(step,), sizes=sizes)


def _attention(unit: Unit, attended: Value, results: Mapping[Value, str], writer: Writer) -> Attention:
    scores = next(member for member in unit.members if member.kind == "attention")
    (queries, k), (weights, v), (value, name) = scores.args, attended.args, next(iter(results.items()))
    others = set(unit.members) - {scores, attended}
    q = query_source(needed_by([queries], others), queries) or queries

    def section(first: Value, last: Value, product: str = "") -> tuple[ir.Step, ...]:
        members = [first] * (first in unit.members) + needed_by([last], others)
        steps = write_steps(members, first, {last: name}, writer.outside, writer.fresh) if members else ()
        return (*steps, ir.Step(ir.Call(product, (IT,)))) if product else steps

    before, after = section(q, queries, SCORES), section(attended, value)
    steps = (*before * bool(before[1:]), *section(scores, weights, ATTEND * bool(after)), *after)
    result = ir.Result(name, None if value.dtype == q.dtype else writer.type(value))
    return Attention((result,), *(ir.Name(writer.names[x]) for x in (q, k, v)), steps=steps)


def _map(unit: Unit, results: Mapping[Value, str], writer: Writer) -> Map:
    pool, stores = unit.member("pool"), [member for member in unit.members if member.kind == "store"]
    loads = loads_of(needed_by([pool], set(unit.members)) if pool else unit.members)
    loads = [load for load in loads if load not in map(table_of, stores)]
    domain = broadcast((), *(load.shape for load in loads))
    first = min(loads, key=lambda load: (load.shape != domain, not load.is_float), default=None)
    source = first or _any_input(writer, once=not stores and all(value.constant for value in results))
    sizes = writer.define(member.shape[0] for member in unit.members if member.op == POSITION)
    steps = write_steps(unit.members, first, results, writer.outside, writer.fresh)
    floats = source.dtype if source.dtype in ir.KERNEL_DTYPES else "f32"
    # Beside f64, each float result states its type.
    floats = "" if any(value.dtype == "f64" for value in (*unit.members, *loads)) else floats
    plain = {"float": floats, "int": "i64", "bool": "bool"}
    declared = tuple(
        ir.Result(name, writer.type(value) if pool or value.dtype != plain[kind_of(value.dtype)] else None)
        for value, name in results.items()
    )
    writer.names |= {store: writer.names[store.args[0]] for store in stores}
    if not results:
        writer.names[stores[-1]] = writer.fresh(f"{writer.names[stores[-1]].rpartition('.')[2]}_written")
        declared = (ir.Result(writer.names[stores[-1]]),)
    return Map(declared, ir.Name(writer.names[source]), steps=steps, geometry=unit.geometry, sizes=sizes)


def _recurrent(sequence: Value, name: str, writer: Writer) -> Recurrent:
    writer.names |= {
        cell: writer.fresh("y" if cell in writer.returned else "cell") for cell in sequence.results
    }
    names = (name, *(writer.names[cell] for cell in sequence.results))
    operands = tuple(ir.Name(writer.names[operand]) for operand in sequence.args)
    return Recurrent(tuple(map(ir.Result, names)), sequence.op, operands)


def _sort(value: Value, writer: Writer) -> Sort:
    source, kept = value.args[0], value.size(-1)
    sizes = writer.define([kept] * (kept is not source.size(-1)))
    if kept is ONE and source.size(-1) is not ONE:
        sizes = (ir.Size(ir.Number(1), ir.Number(1)),)
    names = [writer.fresh(name) for name in ("values", "order")]
    writer.names |= {value: names[0], **dict(zip(value.results, names, strict=True))}
    results = tuple(map(ir.Result, names))
    return Sort(results, ir.Name(writer.names[source]), value.op == "topk", sizes=sizes)


def write_stage(unit: Unit, writer: Writer) -> ir.Stage:
    if sort := unit.member("sort"):
        return _sort(sort, writer)
    stored = [value for value in reversed(unit.stored) if value.kind not in ("update", "store")]
    results = {value: writer.fresh("y" if value in writer.returned else "h") for value in stored}
    stage: ir.Stage
    if attended := unit.member("attention"):
        stage = _attention(unit, attended, results, writer)
    elif product := unit.member("product"):
        stage = (_conv if product.op else _gemm)(unit, product, results, writer)
    elif sequence := unit.member("recurrent"):
        stage = _recurrent(sequence, results[sequence], writer)
    elif fill := unit.member("fill"):
        stage = _fill(fill, results[fill], writer)
    else:
        stage = _map(unit, results, writer)
    writer.names |= results
    return stage
