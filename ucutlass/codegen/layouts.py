"""The packed layouts in which tensor-core kernels read their operands, and which layouts need no copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ucutlass.language import ir
from ucutlass.language.layouts import Strides, contiguous, in_order, reshaped
from ucutlass.runtime.plan import Operand, evaluate

# TMA and cp.async move units of this size, and each row must start at a multiple of it.
ROW_ALIGNMENT = 16


class PackedLayout(NamedTuple):
    """Aligned rows of `element`, with K as the last axis. A `split` row holds high and low halves.

    To bring K last, the last two axes are `transposed`, or all axes are put in another `order`.
    """

    element: str
    split: bool = False
    transposed: bool = False
    order: tuple[int, ...] = ()

    def name(self, tensor: str) -> str:
        order = "".join(f".{axis}" for axis in self.order)
        return f"{tensor}:{self.element}{'x2' * self.split}{'.T' * self.transposed}{order}"

    def memory(self, rank: int) -> tuple[int, ...]:
        return self.order or (
            (*range(rank - 2), rank - 1, rank - 2) if self.transposed else tuple(range(rank))
        )

    @property
    def k_axis(self) -> int:
        """K, counted from the end."""
        return self.order[-1] - len(self.order) if self.order else -1 - self.transposed

    def strides(self, extents: Sequence[int]) -> Strides:
        """Rows are padded, so K never merges with another axis."""
        return in_order(extents, self.memory(len(extents)), padding=1)


def is_read_in_place(
    operand: Operand, type: ir.TensorType, strides: Strides, offset: int, program: ir.Program
) -> bool:
    """Whether the runtime gives a kernel a view of the tensor, and no copy, at the program's own sizes."""
    axes = list(zip(program.sizes(type.shape), strides, strict=True))
    if order := operand.get("order"):
        axes = [([(1, 0)] * (len(order) - len(axes)) + axes)[axis] for axis in order]
    elif operand.get("swapped"):
        axes[-2:] = axes[:-3:-1]
    sizes, given = [size for size, _ in axes], [evaluate(n, dict(program.dims)) for n in operand["view"]]
    view = [math.prod(sizes) // -math.prod(given) if size == -1 else size for size in given]
    if (seen := reshaped(sizes, tuple(stride for _, stride in axes), view)) is None:
        return False
    form, size = operand.get("form", "any"), ir.DTYPES[type.dtype].size
    if form == "dense":
        return all(n == 1 or a == b for n, a, b in zip(view, seen, contiguous(view), strict=True))
    unit = operand.get("unit") if form == "any" else -1
    if unit is not None and view[unit] > 1 and seen[unit] != 1:
        return False
    pitches = [stride for n, stride in zip(view[:-1], seen, strict=False) if n > 1]
    if form == "pixels" and pitches and (pitches[-1] - view[-1]) * size >= ROW_ALIGNMENT:
        return False
    return form == "any" or not any(n * size % ROW_ALIGNMENT for n in (offset, *pitches))
