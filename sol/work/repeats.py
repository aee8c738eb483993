"""How often a value repeats itself along each axis, because it was broadcast or copied there."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sol.work import matmuls
from sol.work.rules import share_read
from sol.work.values import Value
from ucutlass.planner.aten import einsum_letters

# A span `(low, high)` says that an axis has the same slice at all positions with one `i % low` and one
# `i // high`. `x.repeat(4)` has `(len(x), 4 * len(x))`, and `x.repeat_interleave(4)` has `(1, 4)`.
Spans = tuple[tuple[int, float], ...]
Repeats = Mapping[Value, tuple[Spans, ...]]

_COPIES = ("to", "to_copy", "type_as", "clone", "contiguous", "flip", "roll")
_REPETITIONS = ("repeat", "tile", "cat", "concat")
_RESHAPES = ("reshape", "reshape_as", "flatten")
_ALONG_ROWS = ("linear", "layer_norm", "rms_norm")
_PLAIN_PRODUCTS = ("matmul", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm")


def find_repeats(values: Iterable[Value]) -> Repeats:
    values, found = list(values), dict[Value, tuple[Spans, ...]]()
    overwritten = {value.root for value in values if value.in_place}
    for value in values:
        found[value] = ((),) * len(value.shape) if value.root in overwritten else _of(value, found)
    return found


def _of(value: Value, found: Repeats) -> tuple[Spans, ...]:
    shape, operands = value.shape, value.operands
    none: tuple[Spans, ...] = ((),) * len(shape)
    if not (operands and value.numel and share_read(value, operands[0])):
        return none
    source = operands[0]
    if value.base is not None:
        if value.tensors[0].dtype != source.tensors[0].dtype:
            return none
        return _viewed(value, value.tensors[0].stride(), source.tensors[0].stride(), found[source])
    if value.op in _RESHAPES:
        return _viewed(value, _row_major(shape), _row_major(source.shape), found[source])
    if value.op in _COPIES:
        return found[source]
    if value.pointwise:
        return tuple(_shared(shape[axis], _along(operands, axis, found)) for axis in range(-len(shape), 0))
    if value.op == "stack" and len(set(operands)) == 1:
        at = value.args["dim"] % len(shape)
        return (*found[source][:at], _whole(len(operands)), *found[source][at:])
    if value.op in _ALONG_ROWS and len(shape) == len(source.shape):
        mixed = len(value.args.get("normalized_shape", [1]))
        return found[source][:-mixed] + none[:mixed]
    if len(shape) == len(source.shape) or value.op in ("repeat", "tile"):
        added = len(shape) - len(source.shape)
        axes = zip(shape, (1,) * added + source.shape, none[:added] + found[source], strict=True)
        if value.op == "repeat_interleave" and len(operands) == 1:
            return tuple(_whole(new // old) + _scaled(spans, new // old) for new, old, spans in axes)
        if value.op in _REPETITIONS and len(set(operands)) == 1:
            return tuple(spans + _scaled(_whole(new // old), old) for new, old, spans in axes)
        if value.op in ("pad", "constant_pad_nd"):
            return tuple(spans if new == old else () for new, old, spans in axes)
    return none


def _whole(size: int) -> Spans:
    return ((1, size),) if size > 1 else ()


def _scaled(spans: Spans, factor: int) -> Spans:
    return tuple((low * factor, high * factor) for low, high in spans)


def _overlap(first: Spans, second: Spans) -> Spans:
    """It is exact where the ends of the spans divide each other, and otherwise an estimate."""
    pairs = ((math.lcm(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in pairs if low < high)


def _copies(spans: Spans) -> float:
    return math.prod(high / low for low, high in spans)


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _viewed(
    value: Value, strides: Sequence[int], old_strides: Sequence[int], old: Sequence[Spans]
) -> tuple[Spans, ...]:
    """Each axis takes the parts of the source's spans that lie within it, counted in elements of memory."""
    spans = tuple(x for each, step in zip(old, old_strides, strict=True) for x in _scaled(each, step))
    return tuple(
        tuple((low // step, high / step) for low, high in _overlap(spans, _scaled(_whole(size), step)))
        if step
        else _whole(size)
        for size, step in zip(value.shape, strides, strict=True)
    )


def _along(operands: Iterable[Value], axis: int, found: Repeats) -> list[Spans]:
    """The repeats of the operands that are not broadcast along this axis, which counts from the end."""
    return [found[x][axis] for x in operands if len(x.shape) >= -axis and x.shape[axis] > 1]


def _shared(size: int, repeats: Iterable[Spans]) -> Spans:
    return functools.reduce(_overlap, repeats, _whole(size))


def distinct_share(product: Value, found: Repeats) -> float:
    """The share of a product's work that is left if none is done twice.

    Equal rows give equal results. Where one factor repeats along the sum, the other is summed first.
    """
    if not (equation := _equation(product)):
        return 1.0
    factors = matmuls.factors(product)
    terms, result = einsum_letters(equation, [len(factor.shape) for factor in factors])
    sizes, repeats = dict[str, int](), defaultdict[str, list[Spans]](list)
    for term, factor in zip(terms, factors, strict=True):
        for letter, size, spans in zip(term, factor.shape, found[factor], strict=True):
            if size > 1:
                sizes[letter] = size
                repeats[letter].append(spans)
    copies = 1.0
    for letter, each in repeats.items():
        in_all = _copies(_shared(sizes[letter], each))
        copies *= in_all if letter in result or len(each) == 1 else math.prod(map(_copies, each)) / in_all
    return 1 / copies


def _equation(product: Value) -> str:
    """A product of two factors as an einsum, or an empty string."""
    if product.op == "einsum":
        return product.args["equation"] if len(product.operands) == 2 else ""
    if product.op == "linear":
        return "...k,nk->...n" if len(product.args["weight"].shape) == 2 else ""
    is_plain = product.op in _PLAIN_PRODUCTS and all(len(x.shape) > 1 for x in matmuls.factors(product))
    return "...mk,...kn->...mn" if is_plain else ""
