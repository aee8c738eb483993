"""How often a value repeats itself along each axis, because it was broadcast or copied there."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sol.work import matmuls
from sol.work.rules import share_read
from sol.work.values import Value
from ucutlass.planner.aten import einsum_letters

# For each axis, its length over the number of different slices along it.
Repeats = Mapping[Value, tuple[int, ...]]

_COPIES = ("to", "to_copy", "type_as", "clone", "contiguous")
_REPETITIONS = ("repeat", "tile", "repeat_interleave", "cat", "concat")
_RESHAPES = ("reshape", "reshape_as", "flatten")
_ALONG_ROWS = ("linear", "layer_norm", "rms_norm")
_PLAIN_PRODUCTS = ("matmul", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm")


def find_repeats(values: Iterable[Value]) -> Repeats:
    values, found = list(values), dict[Value, tuple[int, ...]]()
    overwritten = {value.root for value in values if value.in_place}
    for value in values:
        found[value] = (1,) * len(value.shape) if value.root in overwritten else _of(value, found)
    return found


def _of(value: Value, found: Repeats) -> tuple[int, ...]:
    shape, operands = value.shape, value.operands
    if not (operands and value.numel and share_read(value, operands[0])):
        return (1,) * len(shape)
    source = operands[0]
    if value.base is not None:
        if value.tensors[0].dtype != source.tensors[0].dtype:
            return (1,) * len(shape)
        return _viewed(value, value.tensors[0].stride(), source, source.tensors[0].stride(), found)
    if value.op in _RESHAPES:
        return _viewed(value, _row_major(shape), source, _row_major(source.shape), found)
    if value.op in _COPIES:
        return found[source]
    if value.pointwise:
        return tuple(_shared(shape[axis], _along(operands, axis, found)) for axis in range(-len(shape), 0))
    if value.op == "stack" and len(set(operands)) == 1:
        at = value.args["dim"] % len(shape)
        return (*found[source][:at], len(operands), *found[source][at:])
    if value.op in _ALONG_ROWS and len(shape) == len(source.shape):
        mixed = len(value.args.get("normalized_shape", [1]))
        return (*found[source][:-mixed], *(1,) * mixed)
    if len(shape) == len(source.shape) or value.op in ("repeat", "tile"):
        added = (1,) * (len(shape) - len(source.shape))
        axes = zip(shape, added + source.shape, added + found[source], strict=True)
        if value.op in _REPETITIONS and len(set(operands)) == 1:
            return tuple(times * new // old for new, old, times in axes)
        if value.op in ("pad", "constant_pad_nd"):
            return tuple(times if new == old else 1 for new, old, times in axes)
    return (1,) * len(shape)


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _viewed(
    value: Value, strides: Sequence[int], source: Value, old_strides: Sequence[int], found: Repeats
) -> tuple[int, ...]:
    """An axis repeats as much as the source's axes that lie wholly within it."""
    old = list(zip(source.shape, old_strides, found[source], strict=True))
    return tuple(
        math.prod(times for n, s, times in old if s >= step and s % step == 0 and n * s <= size * step)
        if step and size > 1
        else size
        for size, step in zip(value.shape, strides, strict=True)
    )


def _along(operands: Iterable[Value], axis: int, found: Repeats) -> list[int]:
    """The repeats of the operands that are not broadcast along this axis, which counts from the end."""
    return [found[x][axis] for x in operands if len(x.shape) >= -axis and x.shape[axis] > 1]


def _shared(size: int, repeats: Iterable[int]) -> int:
    """Two operands that each repeat in part may do so in different patterns."""
    partial = [times for times in repeats if times < size]
    return size if not partial else partial[0] if len(partial) == 1 else 1


def distinct_share(product: Value, found: Repeats) -> float:
    """The share of a product's work that is left if none is done twice.

    Equal rows give equal results. Where one factor repeats along the sum, the other is summed first.
    """
    if not (equation := _equation(product)):
        return 1.0
    factors = matmuls.factors(product)
    terms, result = einsum_letters(equation, [len(factor.shape) for factor in factors])
    sizes, repeats = dict[str, int](), defaultdict[str, list[int]](list)
    for term, factor in zip(terms, factors, strict=True):
        for letter, size, times in zip(term, factor.shape, found[factor], strict=True):
            if size > 1:
                sizes[letter] = size
                repeats[letter].append(times)
    return 1 / math.prod(_shared(sizes[x], each) if x in result else max(each) for x, each in repeats.items())


def _equation(product: Value) -> str:
    """A product of two factors as an einsum, or an empty string."""
    if product.op == "einsum":
        return product.args["equation"] if len(product.operands) == 2 else ""
    if product.op == "linear":
        return "...k,nk->...n" if len(product.args["weight"].shape) == 2 else ""
    is_plain = product.op in _PLAIN_PRODUCTS and all(len(x.shape) > 1 for x in matmuls.factors(product))
    return "...mk,...kn->...mn" if is_plain else ""
