"""What is known of the values that an integer tensor can hold, and how 4-bit codes lie in bytes."""

import functools
from typing import Any

import torch

from ucutlass.language import ir
from ucutlass.language.layouts import VIEWS
from ucutlass.language.ops import COMPARISONS, DIVISIONS, INTEGER_CASTS, OPS
from ucutlass.planner.algebra import call, cast, reshape, view
from ucutlass.planner.groups import loads_of, needed_by
from ucutlass.planner.sizes import Shape, new_size, volume
from ucutlass.planner.values import Value

Bounds = tuple[int, int]
MOST_DEPTH = 24
_ON_BYTES = {
    *("cast", "add", "sub", "mul", "neg", "where", "and", "or", "xor", "shift_left", "shift_right"),
    *(*DIVISIONS, *COMPARISONS, *(f"to_{dtype}" for dtype in INTEGER_CASTS)),
}


def type_bounds(dtype: str) -> Bounds:
    if dtype == "bool":
        return 0, 1
    info = torch.iinfo(getattr(torch, ir.DTYPES[dtype].torch))
    return info.min, info.max


def is_within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def parts_of(value: Value) -> tuple[str, list[Value], int] | None:
    """For a cat or a stack: which of the two, its parts, and its axis counted from the end."""
    if value.joins and value.joins[0] in ("cat", "stack"):
        op, parts, axis = value.joins
    elif value.op in ("cat.default", "stack.default"):
        op, parts, axis = value.op.partition(".")[0], value.call[0][0], [*value.call[0], 0][1]
    else:
        return None
    return op, list(parts), int(getattr(axis, "number", axis)) % value.rank - value.rank


def before_reshape(value: Value) -> Value | None:
    """What the value is a reshape of. One that was moved into a cat or a stack remembers that."""
    if value.joins:
        return value.joins[1][0] if value.joins[0] == "reshape" else None
    return value.args[0] if value.kind == "reshape" else None


def joined_parts(op: str, parts: list[Value], axis: int, shape: Shape) -> Value:
    first = parts[0]
    value = Value(
        first.clock, "aten", f"{op}.default", tuple(parts), shape, first.dtype, call=((parts, axis), {})
    )
    value.constant = all(part.constant for part in parts)
    return value


def torch_function(op: str) -> Any:
    return functools.reduce(getattr, OPS[op].torch.split("."), torch)


def _by_byte(value: Value) -> tuple[Value, list[int]] | None:
    """If the value is an integer function of one tensor of bytes: that, and the result for each byte."""
    ops, waiting = set[Value](), [value]
    while waiting and len(ops) < MOST_DEPTH:
        if (each := waiting.pop()).kind == "pointwise" and each.args and each.is_current:
            ops.add(each)
            waiting += each.args
    members = needed_by([value], ops)
    loads = loads_of(members) if members else [value]
    if len(loads) != 1 or loads[0].dtype not in ("i8", "u8") or loads[0].shape != value.shape:
        return None
    low, high = type_bounds(loads[0].dtype)
    known = {loads[0]: torch.arange(low, high + 1, device="cpu")}
    for member in members:
        numbers = [arg for arg in member.args if arg.kind == "scalar"]
        is_fixed = all(not x.is_float and x.literal and len(set(x.literal)) == 1 for x in numbers)
        if member.is_float or not is_fixed or member.op not in _ON_BYTES:
            return None
        if member.op in DIVISIONS and not (member.args[1].literal and member.args[1].number):
            return None
        args = [known[x] if x in known else torch.tensor(x.number, device="cpu") for x in member.args]
        args[0] = args[0] != 0 if member.op == "where" else args[0]
        known[member] = (args[0] if member.op == "cast" else torch_function(member.op)(*args)).long()
    return loads[0], known[value].tolist()


def _of_op(op: str, args: list[Bounds]) -> Bounds | None:
    (low, high), (least, most) = args[0], args[-1]
    masks = [each[1] for each in args if each[0] >= 0]
    if op == "cast" or op.startswith("to_"):
        return low, high
    if op in ("add", "sub"):
        return (low + least, high + most) if op == "add" else (low - most, high - least)
    if op == "and" and masks:
        return 0, min(masks)
    if op in ("or", "xor") and len(masks) == 2:
        return 0, 2 ** max(masks).bit_length() - 1
    if op == "shift_right" and least >= 0:
        return min(low >> least, low >> most), max(high >> least, high >> most)
    if op == "clamp" and args[1][1] <= least:
        return args[1][0], most
    return (0, most - 1) if op == "remainder" and least > 0 else None


def bounds(value: Value, depth: int = 0) -> Bounds:
    """The least and the greatest value that the integers can have."""
    whole = type_bounds(value.dtype)
    if value.literal and value.is_current:
        return int(min(value.literal)), int(max(value.literal))
    if depth > MOST_DEPTH or not value.is_current or any(arg.is_float for arg in value.args):
        return whole
    if parts := parts_of(value):
        lows, highs = zip(*(bounds(part, depth + 1) for part in parts[1]), strict=True)
        return min(lows), max(highs)
    if source := before_reshape(value):
        return bounds(source, depth + 1)
    if value.kind == "index" or (value.kind == "aten" and value.op.partition(".")[0] in VIEWS):
        source = value.args[0]
        low, high = bounds(source, depth + 1) if source.dtype == value.dtype else whole
        # A subscript reads 0 outside its tensor.
        return (min(low, 0), max(high, 0)) if value.kind == "index" else (low, high)
    if value.kind != "pointwise" or not value.args:
        return whole
    if table := _by_byte(value):
        return min(table[1]), max(table[1])
    found = _of_op(value.op, [bounds(arg, depth + 1) for arg in value.args])
    kept = type_bounds(value.op.removeprefix("to_")) if value.op.startswith("to_") else whole
    return found if found and is_within(found, kept) else kept


def _neighbours(codes: Value, axis: int, shape: Shape) -> list[Value]:
    """The codes at the even and at the odd places of an axis, in a shape that may only reshape to `shape`."""
    source = codes.unreshaped
    op, parts, at = parts_of(source) or ("", [], 0)
    if op == "stack" and len(parts) == 2 and volume(source.shape[at:][1:]) == volume(codes.shape[axis:][1:]):
        return parts
    return [view(codes, "slice.Tensor", shape, axis, start, None, 2) for start in (0, 1)]


def in_nibbles(codes: Value, axis: int) -> Value:
    """Two neighbours along the axis in each byte, the first in its low bits. A tensor may lie so already."""
    full, small = codes.size(axis).pair
    shape = (*codes.shape[:axis], new_size((full // 2, small // 2), inferred=True), *codes.shape[axis:][1:])
    first, second = _neighbours(codes, axis, shape)
    low, high = _by_byte(first.unreshaped), _by_byte(second.unreshaped)
    if low and high and low[0].unreshaped is high[0].unreshaped and low[0].dtype == codes.dtype:
        bytes_ = range(type_bounds(codes.dtype)[0], type_bounds(codes.dtype)[1] + 1)
        if all(a % 16 + b * 16 == byte for a, b, byte in zip(low[1], high[1], bytes_, strict=True)):
            return reshape(low[0], shape)
    return reshape(cast(call("add", call("and", first, 15), call("mul", second, 16)), codes.dtype), shape)
