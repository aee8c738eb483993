"""Converters for the ops that move elements to places that their positions decide, and for constructors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ucutlass.language.terms import MAX_TENSORS
from ucutlass.planner import rewrites
from ucutlass.planner.algebra import (
    axes_of,
    call,
    cast,
    joined,
    position,
    push_reshape,
    require,
    reshape,
    stored,
)
from ucutlass.planner.counts import combined, count, pair_of, sized
from ucutlass.planner.indexing import ABOVE, BELOW, fitted, picked, positions
from ucutlass.planner.sizes import ONE, Shape, Size, new_size, padded, volume
from ucutlass.planner.values import Given, Value


def _replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """`axis` counts from the end."""
    return (*items[:axis], item, *items[axis:][1:])


def _marked(value: Value, op: str, parts: Sequence[Value], dim: Any) -> Value:
    value.joins = (op, tuple(parts), dim)
    return value


def _chosen(tests: Sequence[Value], choices: Sequence[Value]) -> Value:
    """The choice of the first test that holds, or else the last."""
    pairs = reversed([*zip(tests, choices, strict=False)])
    return functools.reduce(lambda rest, pair: call("where", *pair, rest), pairs, choices[-1])


def _extended(parts: Sequence[Value], axis: int) -> Sequence[Value]:
    """A list that has grown, as in a DenseNet, is joined to what its first parts were joined into before."""
    earlier = (each for each in parts[0].concatenations if each.is_current and each.joins[2] == axis)
    starts = [each for each in earlier if each.joins[1] == tuple(parts[: len(each.joins[1])])]
    longest = max(starts, key=lambda each: len(each.joins[1]), default=None)
    return [stored(longest), *parts[len(longest.joins[1]) :]] if longest else parts


def concatenated(given: Sequence[Value], axis: int, dtype: str) -> Value:
    parts = _extended(given, axis) if len(given) > MAX_TENSORS else given
    while len(parts) > MAX_TENSORS:
        rounds = (parts[at : at + MAX_TENSORS] for at in range(0, len(parts), MAX_TENSORS))
        parts = [stored(concatenated(some, axis, dtype)) if some[1:] else some[0] for some in rounds]
    first, others = parts[0], joined(*(_replaced(part.shape, axis, ONE) for part in parts))
    ends = [
        *itertools.accumulate((count(first, p.size(axis)) for p in parts), functools.partial(combined, "add"))
    ]
    shape = _replaced(others, axis, sized(ends[-1]))
    own, choices = positions(first, shape), []
    for number, (part, start) in enumerate(zip(parts, [count(first, 0), *ends], strict=False)):
        outside = {(axis, side) for side in [BELOW] * (number > 0) + [ABOVE] * (number < len(parts) - 1)}
        choices.append(picked(part, _replaced(own, axis, combined("sub", own[axis], start)), outside))
    result = fitted(_chosen([call("lt", own[axis], end) for end in ends[:-1]], choices), shape, dtype)
    given[0].concatenations.append(_marked(result, "cat", given, axis))
    return result


def _cat(a: Given) -> Value:
    """An empty part adds nothing. One of the right rank is still read: a later call may give it elements."""
    may_grow = {part for part in a["tensors"] if part.rank == len(a["shape"]) and not part.literal}
    parts = [part for part in a["tensors"] if volume(part.shape)[0] or part in may_grow]
    if len(parts) == 1:
        return cast(parts[0], a.dtype, copy=True)
    return rewrites.shifted_scan(parts, a["dim"]) or concatenated(
        parts, axes_of(parts[0], a["dim"])[0], a.dtype
    )


def _interleaved(parts: Sequence[Value], shape: Shape, dtype: str) -> Value:
    """A stack along the last axis, with its last two axes as one, so that a vector runs over both."""
    flat = (*shape[:-1], sized(combined("mul", count(parts[0], shape[-1]), len(parts))))
    *leading, last = positions(parts[0], flat)
    indices, turn = (
        [*leading, combined("floor_divide", last, len(parts))],
        combined("remainder", last, len(parts)),
    )
    tests = [call("eq", turn, number) for number in range(len(parts) - 1)]
    return fitted(_chosen(tests, [picked(part, indices) for part in parts]), flat, dtype)


def _stack(a: Given) -> Value:
    parts, shape = a["tensors"], joined(*(part.shape for part in a["tensors"]))
    at = a["dim"] % (len(shape) + 1)
    is_last = at == len(shape) > 0 and shape[-1] is not ONE and 1 < len(parts) <= MAX_TENSORS
    if is_last and not all(part.constant for part in parts):
        result = reshape(_interleaved(parts, shape, a.dtype), (*shape, sized(count(parts[0], len(parts)))))
        _marked(result.unreshaped, "reshape", [result], None)
    else:
        slices = [push_reshape(reshape(part, (*shape[:at], ONE, *shape[at:]))) for part in parts]
        result = concatenated(slices, at - len(shape) - 1, a.dtype)
    return _marked(result, "stack", parts, a["dim"])


def _rearranged(x: Value, shape: Shape, change: Callable[[int, Value], Value]) -> Value:
    """`change` gives the index into `x` from an axis, counted from the end, and the position along it."""
    indices = [change(axis, own) for axis, own in enumerate(positions(x, shape), -len(shape))]
    return fitted(picked(x, indices), shape, x.dtype)


def _last(x: Value, axis: int) -> Value:
    return combined("sub", count(x, x.size(axis)), 1)


def _flip(a: Given) -> Value:
    x, axes = a["self"], axes_of(a["self"], a["dims"]) if a["dims"] else ()
    if scan := rewrites.flip(x, a["dims"]):
        return scan
    result = _rearranged(
        x, x.shape, lambda axis, own: call("sub", _last(x, axis), own) if axis in axes else own
    )
    return _marked(result, "flip", [x], axes)


def _roll(a: Given) -> Value:
    x = a["self"] if a["dims"] else reshape(a["self"], (new_size(volume(a["self"].shape), inferred=True),))
    shifts = [
        (axes_of(x, dim)[0], count(x, pair))
        for dim, pair in zip(a["dims"] or [0], a.pairs("shifts"), strict=True)
    ]

    def change(axis: int, own: Value) -> Value:
        for shift in (shift for along, shift in shifts if along == axis):
            own = combined("remainder", combined("sub", own, shift), x.size(axis))
        return own

    return reshape(_rearranged(x, x.shape, change), a["self"].shape)


def _repeat(a: Given) -> Value:
    x, times = a["self"], a.pairs("repeats" if "repeats" in a else "dims")
    times = [(1, 1)] * (x.rank - len(times)) + times
    sizes = zip(padded(x.shape, len(times)), times, strict=True)
    shape = tuple(sized(combined("mul", count(x, size), count(x, pair))) for size, pair in sizes)
    return _rearranged(
        x,
        shape,
        lambda axis, own: own if shape[axis] is x.size(axis) else combined("remainder", own, x.size(axis)),
    )


def repeated(x: Value, along: int, times: Value) -> Value:
    """Each element several times along an axis, which counts from the end."""
    shape = _replaced(x.shape, along, sized(combined("mul", count(x, x.size(along)), times)))
    return _rearranged(
        x, shape, lambda axis, own: combined("floor_divide", own, times) if axis == along else own
    )


def _repeat_interleave(a: Given) -> Value:
    """Of a weight it stays an op, which the planning of quantised products looks for. It then runs once."""
    require("self" in a and isinstance(a["repeats"], int) and a["dim"] is not None and not a["self"].constant)
    x, times, (along,) = a["self"], count(a["self"], *a.pairs("repeats")), axes_of(a["self"], a["dim"])
    return _marked(repeated(x, along, times), "repeat_interleave", [x], along)


def _diff(a: Given) -> Value:
    (along,), parts = axes_of(a["self"], a["dim"]), [a[k] for k in ("prepend", "self", "append") if a[k]]
    require(a["n"] == 1 and a.dtype != "bool")
    x = concatenated(parts, along, a.dtype) if parts[1:] else a["self"]
    shape = _replaced(x.shape, along, sized(_last(x, along)))
    own = positions(x, shape)
    later = picked(x, _replaced(own, along, combined("add", own[along], 1)))
    return fitted(call("sub", later, picked(x, own)), shape, a.dtype)


def _reflected(index: Value, last: Value) -> Value:
    return call("sub", last, call("abs", call("sub", last, call("abs", index))))


_EDGES: dict[str, Callable[[Value, Value], Value]] = {
    "constant": lambda index, last: index,
    "replicate": lambda index, last: call("clamp", index, 0, last),
    "reflect": _reflected,
    "circular": lambda index, last: combined("remainder", index, combined("add", last, 1)),
}


def _pad(a: Given) -> Value:
    x, mode, widths = (
        a["self"],
        a.get("mode", "constant"),
        [count(a["self"], pair) for pair in a.pairs("pad")],
    )
    # torch crops first, and wraps around what is left.
    require(mode != "circular" or min(min(pair_of(width)) for width in widths) >= 0)
    edges = {-1 - number: pair for number, pair in enumerate(zip(widths[::2], widths[1::2], strict=True))}
    shape, tests, outside = x.shape, [], set()
    for axis, (before, after) in edges.items():
        length = combined("add", count(x, x.size(axis)), combined("add", before, after))
        shape = _replaced(shape, axis, sized(length))
    indices = positions(x, shape)
    for axis, (before, after) in edges.items():
        if any((*pair_of(before), *pair_of(after))):
            indices[axis] = _EDGES[mode](combined("sub", indices[axis], before), _last(x, axis))
        for side, width, op, limit in (
            (BELOW, before, "ge", 0),
            (ABOVE, after, "lt", count(x, x.size(axis))),
        ):
            if mode == "constant" and any(pair_of(width)):
                tests.append(call(op, indices[axis], limit))
                outside.add((axis, side))
    result = picked(x, indices, outside)
    if tests:
        fill = a["value"] or x.scalar(0)
        fill = (
            fill
            if x.is_float
            else x.scalar(*(int(bool(n) if x.dtype == "bool" else n) for n in fill.literal))
        )
        result = call("where", functools.reduce(functools.partial(call, "and"), tests), result, fill)
    return fitted(result, shape, x.dtype)


def _resampled_shape(a: Given) -> Shape:
    x, shape = a["input"], a["input"].shape[:2]
    factors = a["scale_factors"] or [0.5] * (x.rank - 2)
    for size, new, factor in zip(x.shape[2:], a["shape"][2:], factors, strict=True):
        is_whole = factor == int(factor)
        shape += (sized(combined("mul", count(x, size), int(factor))) if is_whole else new,)
    return shape


def _nearest(a: Given, mode: str) -> Value:
    """`nearest-exact` measures from the centre of an element, and `nearest` from its start."""
    require("input" in a)
    x, shape, centred = a["input"], _resampled_shape(a), int(mode == "nearest-exact")

    def change(axis: int, own: Value) -> Value:
        if axis < 2 - x.rank:
            return own
        factor, old, new = a["scale_factors"] and a["scale_factors"][axis], x.size(axis), shape[axis]
        # torch works in floats, and at some sizes picks another neighbour than the exact quotient names.
        lengths = zip(old.pair, new.pair, strict=True)
        for (before, after), dtype in itertools.product(lengths, (torch.float32, torch.float64)):
            theirs = F.interpolate(
                torch.arange(before, dtype=dtype)[None, None], None if factor else after, factor, mode
            )
            ours = (2 * torch.arange(after) + centred) * before // (2 * after)
            require(torch.equal(theirs.flatten().long(), ours))
        if factor and factor == int(factor):
            return combined("floor_divide", own, int(factor))
        place = combined("add", combined("mul", own, 1 + centred), centred)
        places = combined("mul", count(x, new), 1 + centred)
        return combined("floor_divide", combined("mul", place, old), places)

    return _rearranged(x, shape, change)


def _source_of(a: Given, axis: int, own: Value, new: Size) -> Value:
    """Where a resampled position lies among the input's, as a float."""
    x, own = a["input"], cast(own, "f32")
    if a["align_corners"]:
        steps = combined("sub", count(x, new), 1)
        return call("mul", own, call("div", _last(x, axis), call("max", steps, 1)))
    factor = a["scale_factors"] and a["scale_factors"][axis]
    is_same = x.size(axis).pair == new.pair
    scale = 1 / factor if factor and not is_same else call("div", count(x, x.size(axis)), count(x, new))
    return call("max", call("sub", call("mul", call("add", own, 0.5), scale), 0.5), 0.0)


def _linear(a: Given) -> Value:
    x, shape = a["input"], _resampled_shape(a)
    require(x.is_float)
    own, taps = positions(x, shape), []
    for axis in range(2 - x.rank, 0):
        source = _source_of(a, axis, own[axis], shape[axis])
        low = call("min", cast(source, "i64"), _last(x, axis))
        taps.append((low, call("min", call("add", low, 1), _last(x, axis)), call("sub", source, low)))
    # Each element is read several times, so the ops before are not repeated.
    table = stored(x) if x.kind in ("pointwise", "index") else x

    def blended(indices: list[Value]) -> Value:
        if len(indices) == x.rank:
            return picked(table, indices)
        low, high, weight = taps[len(indices) - 2]
        near = call("mul", blended([*indices, low]), call("sub", 1.0, weight))
        return call("add", near, call("mul", blended([*indices, high]), weight))

    return fitted(blended(own[:2]), shape, x.dtype)


def _arange(a: Given) -> Value:
    end, (size,) = a["end"], a["shape"]
    start, step = a.get("start") or end.scalar(0), a.get("step") or end.scalar(1)
    own = position(end, size, -1)
    if start.is_float or step.is_float:
        return call("add", call("mul", own, step), start)
    return combined("add", combined("mul", own, step), start)


def _linspace(a: Given) -> Value:
    start, end, (size,) = a["start"], a["end"], a["shape"]
    require(start.kind == end.kind == "scalar" and a.dtype in ("f32", "f16", "bf16"))
    step = call("div", call("sub", end, start), call("max", combined("sub", count(start, size), 1), 1))
    return call("add", call("mul", position(start, size, -1), step), start)


def _logspace(a: Given) -> Value:
    """In a half type torch rounds the exponents too."""
    require(a.dtype == "f32")
    return call("pow", a["base"], _linspace(a))


def _eye(a: Given) -> Value:
    return call("eq", *positions(a.anchor, a["shape"]))


MOVEMENTS: dict[str, Callable[[Given], Any]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("repeat", "tile"), _repeat),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **{
        f"{name}{rank}d": functools.partial(_nearest, mode=mode)
        for name, mode in (("upsample_nearest", "nearest"), ("_upsample_nearest_exact", "nearest-exact"))
        for rank in (1, 2, 3)
    },
    **{
        f"upsample_{name}": lambda a: _linear(a) if "input" in a else None
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "stack": _stack,
    "flip": _flip,
    "roll": _roll,
    "diff": _diff,
    "repeat_interleave": _repeat_interleave,
    "arange": _arange,
    "linspace": _linspace,
    "logspace": _logspace,
    "eye": _eye,
}
