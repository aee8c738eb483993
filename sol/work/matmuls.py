"""FLOPs of the ops that tensor cores can run. A multiply-add counts as two."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sol.work.values import Value
from ucutlass.planner.aten import einsum_letters, per_axis

SOFTMAX_FLOPS = 5

# Past this many operands, trying every order of an einsum takes too long.
_EXHAUSTIVE_OPERANDS = 5
_ADDING = ("addmm", "baddbmm", "addbmm", "addmv")


@dataclass(frozen=True)
class Flops:
    """Operations by unit. `least_matrix` is what the best known exact algorithm needs, if that is fewer."""

    matrix: int = 0
    vector: int = 0
    least_matrix: int | None = None


def factors(value: Value) -> list[Value]:
    """The operands that a product multiplies: all but its bias and scales."""
    if value.op == "einsum":
        return value.operands
    # The same tensor may be the addend and a factor, so they are told apart by their places.
    return value.operands[value.op in _ADDING :][:2]


def matmul(value: Value) -> Flops:
    left = factors(value)[0]
    k = (left.shape[-1] if left.shape else 1) * (left.shape[0] if value.op == "addbmm" else 1)
    k *= 2 if left.tensors[0].dtype == torch.float4_e2m1fn_x2 else 1
    return Flops(2 * value.numel * k, value.numel * (len(value.operands) - 2))


def bilinear(value: Value) -> Flops:
    """A product with the weights, and then one with the other input, whichever order is cheaper."""
    _, first, second = value.args["weight"].shape
    bias = value.numel * (value.args["bias"] is not None)
    return Flops(2 * value.numel * (first * second + min(first, second)), bias)


def grouped(value: Value) -> Flops:
    """Where both operands are matrices, the groups divide K among them, and each has a result of its own."""
    left, right = factors(value)
    results = math.prod(value.shape[-2:]) if len(left.shape) == len(right.shape) == 2 else value.numel
    return Flops(2 * results * left.shape[-1])


def tensordot(value: Value) -> Flops:
    return Flops(2 * value.numel * math.prod(value.args["self"].shape[d] for d in value.args["dims_self"]))


def einsum(value: Value) -> Flops:
    letters, result = einsum_letters(value.args["equation"], [len(each.shape) for each in value.operands])
    sizes: dict[str, int] = {}
    terms, kept = [], frozenset(result)
    for term, operand in zip(letters, value.operands, strict=True):
        labelled = {letter: size for letter, size in zip(term, operand.shape, strict=True) if size != 1}
        sizes |= labelled
        terms.append(frozenset(labelled))
    if len(terms) == 1:
        return Flops(vector=0 if terms[0] <= kept else math.prod(sizes.values()))
    return _contract(terms, kept, sizes)


def _contract(terms: list[frozenset[str]], kept: frozenset[str], sizes: Mapping[str, int]) -> Flops:
    """The cheapest order of pairwise contractions."""
    if len(terms) == 1:
        return Flops()
    steps = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        rest = [term for index, term in enumerate(terms) if index not in (i, j)]
        result = (terms[i] | terms[j]) & kept.union(*rest)
        summed = (terms[i] & terms[j]) - result
        count = math.prod(sizes[label] for label in result | summed)
        steps.append((Flops(matrix=2 * count) if summed else Flops(vector=count), [*rest, result]))
    if len(terms) > _EXHAUSTIVE_OPERANDS:
        steps = [min(steps, key=lambda step: _total(step[0]))]
    orders = [(first, _contract(rest, kept, sizes)) for first, rest in steps]
    return min((Flops(a.matrix + b.matrix, a.vector + b.vector) for a, b in orders), key=_total)


def _total(flops: Flops) -> int:
    return flops.matrix + flops.vector


def is_transposed(value: Value) -> bool:
    return "transpose" in value.op or bool(value.args.get("transposed"))


def convolution(value: Value) -> Flops:
    """Each weight meets each position of the narrow side: the output, or the input if transposed."""
    image, weight = factors(value)
    kernel = weight.shape[2:]
    narrow, wide = (image, value) if is_transposed(value) else (value, image)
    batch = math.prod(narrow.shape[: -len(kernel) - 1])
    per_position = 2 * batch * weight.shape[0] * weight.shape[1]
    direct = per_position * math.prod(kernel) * math.prod(narrow.shape[-len(kernel) :])
    # Winograd and FFT approach one product per pair of channels and position of the wide side.
    least = per_position * positions_touched(value, kernel, narrow, wide)
    return Flops(direct, value.numel if value.args.get("bias") is not None else 0, min(least, direct))


def window_setting(value: Value, name: str, rank: int, default: Sequence[int]) -> tuple[int, ...]:
    """An argument such as the stride, for each spatial axis."""
    given = value.args.get(name)
    return per_axis(
        [given] if isinstance(given, int) else given if given and given != "valid" else default, rank
    )


def positions_touched(value: Value, kernel: tuple[int, ...], narrow: Value, wide: Value) -> int:
    """How many spatial positions of `wide` lie under a sliding window."""
    rank, args = len(kernel), value.args
    if args.get("padding") == "same":
        return math.prod(wide.shape[-rank:])
    strides = window_setting(value, "stride", rank, kernel)
    dilations, paddings = (
        window_setting(value, "dilation", rank, [1]),
        window_setting(value, "padding", rank, [0]),
    )
    count = 1
    for axis, (steps, size) in enumerate(zip(narrow.shape[-rank:], wide.shape[-rank:], strict=True)):
        # Taps that differ by a multiple of the stride walk the same positions, shifted.
        offsets = (tap * dilations[axis] - paddings[axis] for tap in range(kernel[axis]))
        touched = 0
        reached: dict[int, int] = {}
        for shift, phase in (divmod(offset, strides[axis]) for offset in offsets):
            stop = min(shift + steps, len(range(phase, size, strides[axis])))
            touched += max(0, stop - max(shift, reached.get(phase, 0)))
            reached[phase] = max(stop, 0)
        count *= touched
    return count


def is_masked(value: Value) -> bool:
    """Whether it is attention with a mask."""
    return any(value.args.get(name) is not None for name in ("attn_mask", "attn_bias"))


def attention(value: Value) -> Flops:
    *_, queries, k = value.args["query"].shape
    keys, width = value.args["key"].shape[-2], value.shape[-1]
    heads = math.prod(value.shape[:-2])
    side = min(queries, keys)
    causal_pairs = side * (side + 1) // 2 + (queries - side) * keys
    scores = heads * (causal_pairs if value.args.get("is_causal") else queries * keys)
    # A mask's values are not in the graph: it may leave a single key for each query.
    least = 2 * heads * queries * (k + width) if is_masked(value) else None
    return Flops(2 * scores * (k + width), SOFTMAX_FLOPS * scores, least)


def recurrence(value: Value) -> Flops:
    """Each token meets each weight matrix once; each gate then costs a sum and an activation."""
    tokens = math.prod(value.args["input"].shape[:-1])
    weights = value.args.get("params") or [value.args["w_ih"], value.args["w_hh"]]
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    return Flops(2 * tokens * sum(m.numel for m in matrices), tokens * sum(m.shape[0] for m in matrices))
