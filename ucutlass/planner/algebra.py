"""Builds the planner's values. It moves reshapes past neighbouring ops, so that they do not block fusion."""

import itertools
from collections.abc import Callable, Sequence

from ucutlass.language import ir
from ucutlass.language.kinds.map import Map, windows_of
from ucutlass.language.ops import COMPARISONS, INTEGER_CASTS, KEEPING_BOOL, OPS, POSITION, ROUNDINGS
from ucutlass.language.reductions import REDUCTIONS, TAKING_F64
from ucutlass.language.terms import MAX_RANK
from ucutlass.planner.sizes import (
    ONE,
    Shape,
    Size,
    after_windows,
    broadcast,
    matching_axes,
    padded,
    without_ones,
)
from ucutlass.planner.values import POSITIONAL, Number, Unsupported, Value

Operand = Value | Number
COMPUTED = ("pointwise", "index", "reduce", "pool", "product")


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def joined(*shapes: Shape) -> Shape:
    """The shape that they broadcast to. Sizes that meet are tied, so that they get one name."""
    shape = broadcast(*shapes, tie=True)
    if shape is None or len(shape) > MAX_RANK:
        raise Unsupported
    return shape


def view(value: Value, op: str, shape: Shape, *arguments: object) -> Value:
    result = Value(
        value.clock, "aten", op, (value,), shape, value.dtype, call=((value, *arguments), {}), dense=False
    )
    result.constant = value.constant
    return result


def stored(value: Value) -> Value:
    """Forces a value into memory, and so rounds it to its type. Nothing fuses across a view."""
    result = view(value, "alias.default", value.shape)
    result.dense = value.dense
    return result


def after(value: Value, store: Value) -> Value:
    """The same memory, for those that must wait for a store into it."""
    result = stored(value)
    result.args, result.constant = (value, store), False
    return result


def position(like: Value, size: Size, axis: int) -> Value:
    """Counts along an axis of this size, which is numbered from the end."""
    return Value(like.clock, "pointwise", POSITION, (), (size, *(ONE,) * (-1 - axis)), "i64")


def element_numbers(value: Value, shape: Shape) -> Value:
    """The number of each element of the shape, without the shape's leading axes of size 1."""
    axes = [(axis, size) for axis, size in enumerate(shape, -len(shape)) if size is not ONE] or [(-1, ONE)]
    result = position(value, axes[0][1], axes[0][0])
    for axis, size in axes[1:]:
        length = Value(value.clock, "scalar", "", (), (), "i64", literal=size.pair, formula=(size,))
        result = call("add", call("mul", result, length), position(value, size, axis))
    return result


def reshape(value: Value, shape: Shape) -> Value:
    require(len(shape) <= MAX_RANK)
    shared, value = value.shared, value.unreshaped
    runs = matching_axes(value.shape, shape)
    for ours, theirs in runs:
        if len(ours) == len(theirs) == 1:
            value.shape[ours[0]].tie(shape[theirs[0]])
    if value.shape == tuple(size.root for size in shape):
        return value
    if value.op == POSITION and shape and (value := element_numbers(value, shape)).rank == len(shape):
        return value
    if not value.dense and any(len(ours) > 1 for ours, _ in runs):
        value = cast(value, value.dtype, copy=True)
    result = Value(value.clock, "reshape", "", (value,), shape, value.dtype, dense=value.dense, shared=shared)
    result.literal = value.literal if value.is_current else None
    value.reshapes.append(result)
    return result


def permute(value: Value, order: Sequence[int]) -> Value:
    order = [axis % value.rank for axis in order]
    if value.op == "permute.default":
        value, order = value.args[0], [value.call[0][1][axis] % value.rank for axis in order]
    shape, moved = tuple(value.shape[axis] for axis in order), [a for a in order if value.shape[a] is not ONE]
    return reshape(value, shape) if moved == sorted(moved) else view(value, "permute.default", shape, order)


def transpose(value: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(value.rank))
    if value.rank > 1:
        order[first], order[second] = order[second], order[first]
    return permute(value, order)


def expand(value: Value, shape: Shape) -> Value:
    shape = joined(value.shape, shape)
    if without_ones(shape) == without_ones(value.shape):
        return reshape(value, shape)
    return view(value, "expand.default", shape, list(shape))


def _reshaped_broadcast(shape: Shape, outer: Shape, inner: Shape) -> Shape | None:
    """Converts a shape that broadcasts to `outer` into one that broadcasts to its reshape `inner`."""
    shape, result = padded(shape, len(outer)), [ONE] * len(inner)
    for ours, theirs in matching_axes(outer, inner):
        present = {shape[axis] is not ONE for axis in ours}
        if len(present) > 1:
            return None
        for axis in theirs if True in present else ():
            result[axis] = inner[axis]
    return tuple(result)


def move_operands(args: Sequence[Value], outer: Shape, inner: Shape) -> list[Value] | None:
    """Reshapes the operands of a pointwise op of shape `outer`, so that the op has the shape `inner`."""
    shapes = [
        arg.shape if arg.kind == "scalar" else _reshaped_broadcast(arg.shape, outer, inner) for arg in args
    ]
    fitting = [(arg, shape) for arg, shape in zip(args, shapes, strict=True) if shape is not None]
    if len(fitting) < len(args) or any(
        not a.dense and len(without_ones(s)) < len(without_ones(a.shape)) for a, s in fitting
    ):
        return None
    return [_reshaped_operand(arg, shape) for arg, shape in fitting]


def _reshaped_operand(value: Value, shape: Shape) -> Value:
    """Reshapes an operand, or reuses an equal reshape. Leading axes of size 1 do not affect broadcasting."""
    source = value.unreshaped
    for option in (source, value, *(each for each in source.reshapes if each.is_current)):
        if option.kind == "scalar" or padded(option.shape, len(shape)) == shape:
            return option
    if source.is_generated:
        # Leading axes of size 1 would put it in memory.
        shape = tuple(itertools.dropwhile(lambda size: size is ONE, shape[:-1])) + shape[-1:]
    return reshape(value, shape)


def _source(value: Value) -> Value | None:
    """The computed operand of a reshape, if later ops should move before the reshape to fuse with it."""
    source = value.unreshaped
    if source is value or source.kind not in COMPUTED or not source.is_current:
        return None
    if source.is_generated and push_reshape(value) is not value:
        return None
    is_finer = len(without_ones(source.shape)) >= len(without_ones(value.shape))
    return source if is_finer or not value.shared else None


def is_plain(value: Value, depth: int = 0) -> bool:
    """Whether it is a short chain of pointwise ops and subscripts on stored tensors."""
    if value.kind not in ("pointwise", "index"):
        return value.kind not in COMPUTED
    if value.is_generated:
        return not any(each.op in POSITIONAL - {POSITION} for each in value.generating)
    is_movable = value.is_current and value.op not in POSITIONAL
    return (
        is_movable
        and depth < 8
        and all(is_plain(arg, depth + 1) for arg in value.args[value.kind == "index" :])
    )


def push_reshape(value: Value) -> Value:
    """Turns a reshape of a short pointwise chain into that chain on reshaped operands."""
    source = value.unreshaped
    if source is value or source.kind not in ("pointwise", "index") or not is_plain(source):
        return value
    tables = source.args[: source.kind == "index"]
    args = None if value.pushed else move_operands(source.args[len(tables) :], source.shape, value.shape)
    if args and (shape := joined(*(arg.shape for arg in args))) == value.shape:
        operands = (*tables, *map(push_reshape, args))
        value.pushed = Value(value.clock, source.kind, source.op, operands, shape, source.dtype)
        value.pushed.joins = source.joins and ("reshape", (source,), None)
    return value.pushed or value


def _in_type(value: Value, dtype: str) -> Value:
    """Converts an operand to a half type as eager does. A stage rounds it only if it feeds a decision."""
    if dtype not in ROUNDINGS:
        return value
    if value.kind != "scalar":
        return cast(value, dtype)
    return Value(value.clock, "scalar", "", (), (), dtype, literal=value.literal, counted=value.counted)


def common_float(args: Sequence[Value]) -> str:
    """The float type that torch promotes to: tensors with axes count before those without."""
    floats = [arg for arg in args if arg.is_float and arg.kind != "scalar"]
    dtypes = {arg.dtype for arg in floats if arg.rank} or {arg.dtype for arg in floats}
    return dtypes.pop() if len(dtypes) == 1 else "f32"


def _simplest(args: list[Value], shape: Shape) -> list[Value]:
    """Removes explicit broadcasts and turns filled tensors into scalars, where the result keeps its shape."""
    for index, arg in enumerate(args):
        simple = arg.args[0] if arg.op == "expand.default" else arg
        if padded(simple.shape, len(shape)) == padded(simple.unreshaped.shape, len(shape)):
            simple = simple.unreshaped
        if simple.kind != "scalar" and simple.literal and simple.is_current and simple.dtype != "f64":
            simple = _in_type(arg.scalar(*simple.literal), simple.dtype)
        tried = [*args[:index], simple, *args[index + 1 :]]
        if any(x.kind != "scalar" for x in tried) and broadcast(*(x.shape for x in tried)) == shape:
            args = tried
    return args


def _pointwise(op: str, args: list[Value], dtype: str) -> Value:
    shape = joined(*(arg.shape for arg in args))
    args = _simplest(args, shape)
    if dtype == "bool" and op in KEEPING_BOOL and any(arg.dtype != "bool" for arg in args[op == "where" :]):
        # A filled tensor has become a number. The language has no literal for a truth, and gives integers.
        return call("ne", _pointwise(op, args, "i64"), 0)
    for arg in () if op in POSITIONAL else args:
        if (
            arg.shape == shape
            and (source := _source(arg))
            and (moved := move_operands(args, shape, source.shape))
        ):
            inner = Value(arg.clock, "pointwise", op, tuple(map(push_reshape, moved)), source.shape, dtype)
            return reshape(inner, shape)
    return Value(args[0].clock, "pointwise", op, tuple(map(push_reshape, args)), shape, dtype)


def _computed_in(op: str, args: Sequence[Value]) -> str:
    """The float type of a result: f32 however narrow the operands are, and f64 if one of them is."""
    is_f64 = any(arg.dtype == "f64" for arg in args)
    require(op in TAKING_F64 or not is_f64)
    return "f64" if is_f64 else "f32"


def call(op: str, *operands: Operand) -> Value:
    """A pointwise op."""
    first = next(operand for operand in operands if isinstance(operand, Value))
    row = OPS[op]
    operands += tuple(default for _, default in row.constants[len(operands) - row.operands :])
    args = [operand if isinstance(operand, Value) else first.scalar(operand) for operand in operands]
    require(all(arg.kind == "scalar" for arg in args[row.operands :]))
    # A comparison converts both sides. Arithmetic keeps a number in fp32, and converts wide integers.
    args = [
        _in_type(arg, common_float(args))
        if op in COMPARISONS or (row.infix and arg.kind != "scalar" and arg.dtype in ("i64", "i32", "i16"))
        else arg
        for arg in args
    ]
    values = args[op == "where" : row.operands]
    keeps_kind = row.gives in ("same", "bits") and not any(arg.is_float for arg in values)
    require(keeps_kind or row.gives != "bits")
    is_choice = op in KEEPING_BOOL and all(arg.dtype == "bool" for arg in values)
    floats = _computed_in(op, args)
    dtype = "bool" if row.gives == "bool" or is_choice else "i64" if keeps_kind else floats
    return _pointwise(op, args, dtype)


def scale_and_shift(value: Value, scale: Value | None = None, shift: Value | None = None) -> Value:
    value = call("mul", value, scale) if scale else value
    return call("add", value, shift) if shift else value


def _range(dtype: str) -> range:
    bits = 1 if dtype == "bool" else 8 * ir.DTYPES[dtype].size
    return range(2**bits) if dtype in ("bool", "u8") else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def wrapped(number: int, dtype: str) -> int:
    """What an integer type holds of the number."""
    held = _range(dtype)
    return (number - held.start) % (held.stop - held.start) + held.start


def _is_within(value: Value, dtype: str) -> bool:
    """Whether an integer type holds every value that it can have. A kernel computes in 64 bits."""
    if value.is_float:
        return False
    if value.kind == "scalar":
        return dtype == "i64" or all(number in _range(dtype) for number in value.literal or [2**63])
    if _range(value.dtype)[0] in _range(dtype) and _range(value.dtype)[-1] in _range(dtype):
        return True
    chosen = {"where": value.args[1:], "shift_right": value.args[:1]}
    chosen |= dict.fromkeys(("min", "max", "clamp", "and", "or", "xor"), value.args)
    is_choice = value.kind == "pointwise" and value.op in chosen
    return is_choice and all(_is_within(arg, dtype) for arg in chosen[value.op])


def cast(value: Value, dtype: str, copy: bool = False) -> Value:
    if value.dtype == dtype and not copy:
        return value
    if dtype == "bool" != value.dtype:
        return call("ne", value, 0)
    is_exact = dtype in (*ir.KERNEL_DTYPES, value.dtype) or (
        dtype in INTEGER_CASTS and _is_within(value, dtype)
    )
    require(is_exact or f"to_{dtype}" in (TAKING_F64 if value.dtype == "f64" else OPS))
    return _pointwise("cast" if is_exact else f"to_{dtype}", [value], dtype)


def axes_of(value: Value, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes, counted from the end. None or an empty list means all of them."""
    require(value.rank)
    given = [dims] if isinstance(dims, int) else dims or range(value.rank)
    return tuple(sorted(axis % value.rank - value.rank for axis in given))


def _before_reshape(value: Value, axes: Sequence[int], single: bool) -> tuple[Value, list[int]] | None:
    """The operand of a reshape, and its axes that hold the same elements as `axes`, if it has any."""
    if not (source := _source(value)):
        return None
    wanted, found = {axis % value.rank for axis in axes}, []
    for ours, theirs in matching_axes(value.shape, source.shape):
        if wanted.intersection(ours):
            if not wanted.issuperset(ours) or (single and not len(ours) == len(theirs) == 1):
                return None
            found += [axis - source.rank for axis in theirs]
    return (source, found) if found else None


def reduce(op: str, value: Value, dims: int | Sequence[int] | None, *rest: Operand) -> Value:
    """Reduced axes stay, with the size 1."""
    row, axes = REDUCTIONS[op], axes_of(value, dims)
    require(value.is_float)
    floats = _computed_in(op, [value])
    reduced = axes if row.gives == "row" else ()
    shape = tuple(ONE if axis in reduced else size for axis, size in enumerate(value.shape, -value.rank))
    if all(value.size(axis) is ONE for axis in axes) and row.nests:
        return cast(value, floats, copy=True)
    if row.operands == 1 and (below := _before_reshape(value, axes, row.gives == "scan")):
        return reshape(reduce(op, *below, *rest), shape)
    rest += tuple(default for _, default in row.constants[len(rest) + 1 - row.operands :])
    args = (push_reshape(value), *(x if isinstance(x, Value) else value.scalar(x) for x in rest))
    live = tuple(axis for axis in axes if value.size(axis) is not ONE) or axes[-1:]
    return Value(value.clock, "reduce", op, args, shape, floats if row.kind == "float" else "i64", axes=live)


def dropped(value: Value, axes: Sequence[int]) -> Value:
    """Removes axes of size 1, which count from the end."""
    return reshape(value, tuple(n for axis, n in enumerate(value.shape, -value.rank) if axis not in axes))


def pool(
    op: str, value: Value, geometry: ir.Geometry, rewrite: Callable[[Value], Value | None] | None = None
) -> Value:
    require(value.is_float)
    windows = windows_of(Map((), ir.Name(""), geometry=geometry), value.rank)
    pooled = after_windows(value.shape[-len(windows) :], [window.count for window in windows])
    axes, shape = list(range(-len(windows), 0)), value.shape[: -len(windows)] + pooled
    below = _before_reshape(value, axes, True)
    source = below[0] if below and below[1] == axes else push_reshape(value)
    inner, rewritten = source.shape[: -len(windows)] + pooled, rewrite and rewrite(source)
    result = rewritten or Value(value.clock, "pool", op, (source,), inner, "f32", geometry=geometry)
    return reshape(result, shape)
