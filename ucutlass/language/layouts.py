"""The strides that each tensor is expected to have. Kernels are chosen for them; the runtime checks them."""

import itertools
from collections.abc import Sequence

from ucutlass.language import ir

Strides = tuple[int, ...]

# On a contiguous tensor these move no data, and give a contiguous tensor.
RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "_unsafe_view"})
_CUTS = frozenset(
    {"slice", "narrow", "split", "split_with_sizes", "chunk", "tensor_split", "alias", "detach"}
)
VIEWS = RESHAPES | _CUTS | {"t", "transpose", "permute", "expand", "select", "unbind", "unfold"}


def contiguous(sizes: Sequence[int]) -> Strides:
    strides = itertools.accumulate(reversed(sizes), lambda stride, size: stride * size, initial=1)
    return tuple(strides)[:-1][::-1]


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def in_order(sizes: Sequence[int], order: Sequence[int], padding: int = 0) -> Strides:
    """The strides of a tensor whose axes lie in memory in this order, with `padding` after each line."""
    stored = [sizes[axis] for axis in order]
    strides = contiguous([*stored[:-1], stored[-1] + padding])
    return tuple(strides[list(order).index(axis)] for axis in range(len(sizes)))


def channels_last(sizes: Sequence[int]) -> Strides:
    return in_order(sizes, channels_last_order(len(sizes)))


def reshaped(sizes: Sequence[int], strides: Strides, wanted: Sequence[int]) -> Strides | None:
    """The strides of the same elements in another shape, or None if that takes a copy."""
    runs: list[list[int]] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if runs and size != 1 and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    result = []
    for size in reversed(wanted):
        if size > 1 and (not runs or runs[0][0] % size):
            return None
        result.append(runs[0][1] if runs else 1)
        if size > 1:
            runs[0] = [runs[0][0] // size, runs[0][1] * size]
            runs = runs[runs[0][0] == 1 :]
    return tuple(reversed(result))


def _numbers(arguments: ir.Argument) -> list[int]:
    values = (node.value for node in ir.walk(arguments) if isinstance(node, ir.Number))
    return [int(value) for value in values if abs(value) < 2**63]


def view_strides(
    op: ir.TorchOp, sizes: Sequence[int], strides: Strides, wanted: Sequence[int]
) -> Strides | None:
    """The strides of an op's result, which has the sizes `wanted`. None if the op is no view."""
    name, rank, numbers = op.function, len(sizes), _numbers(op.args[1:])
    if name in RESHAPES:
        return contiguous(wanted) if strides == contiguous(sizes) else reshaped(sizes, strides, wanted)
    if name not in VIEWS or len(wanted) < rank - 1:
        return None
    result = list(strides)
    if name == "expand":
        result = [0] * (len(wanted) - rank) + [
            0 if n == 1 else s for n, s in zip(sizes, strides, strict=True)
        ]
    elif name == "t":
        result.reverse()
    elif name == "transpose" and rank and len(numbers) == 2:
        first, second = (axis % rank for axis in numbers)
        result[first], result[second] = result[second], result[first]
    elif name == "permute" and rank:
        result = [strides[axis % rank] for axis in numbers]
    elif name in ("select", "unbind") and rank:
        del result[[*numbers, 0][0] % rank]
    elif name == "slice" and rank and len(op.args) == 5 and _numbers(op.args[4]):
        result[numbers[0] % rank] *= numbers[-1]
    elif name == "unfold" and rank and numbers:
        # A step that follows the sizes is taken to be the window's length.
        axis, step = numbers[0] % rank, numbers[-1] if isinstance(op.args[-1], ir.Number) else wanted[-1]
        result[axis] *= step
        result.append(strides[axis])
    return tuple(result) if len(result) == len(wanted) else None
