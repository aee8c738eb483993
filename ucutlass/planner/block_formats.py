"""Recognises the parts of a block-scaled operand: floats of 4 bits, powers of two, and swizzled scales."""

import torch

from ucutlass.language import ir
from ucutlass.language.ops import COMPARISONS, DIVISIONS
from ucutlass.planner.algebra import call, require, reshape, view
from ucutlass.planner.code_values import before_reshape, bounds, is_within, parts_of, torch_function
from ucutlass.planner.counts import combined, count, pair_of, sized
from ucutlass.planner.groups import loads_of, needed_by
from ucutlass.planner.indexing import positions, subscript
from ucutlass.planner.sizes import Size, new_size, volume, without_ones
from ucutlass.planner.values import POSITIONAL, Value
from ucutlass.reference.blocks import ATOM_GROUPS, ATOM_ROWS, E2M1, swizzled_count, swizzled_places

MOST_OPS = 24
_UNDERSTOOD = {
    *("add", "sub", "mul", "div", "neg", "pow", "exp2", "where", "and", "shift_left", "shift_right"),
    *(*DIVISIONS, *COMPARISONS),
}


def reinterpreted(value: Value, dtype: str) -> Value:
    """The same bytes as another type."""
    result = view(value, "view.dtype", value.shape, getattr(torch, ir.DTYPES[dtype].torch))
    result.dtype, result.dense = dtype, value.dense
    return result


def _numbers(value: Value) -> torch.Tensor | None:
    """Those of a scalar, or of a list that forward spells out."""
    while value.op in ("cast", "lift_fresh_copy.default", "detach_.default") and not value.joins:
        value = value.args[0]
    stacked = parts_of(value) if value.rank == 1 else None
    items = stacked[1] if stacked else value.call[0][0] if value.op == "tensor.default" else [value]
    pairs = [None if stacked and stacked[0] == "cat" else getattr(item, "literal", None) for item in items]
    if not (value.is_current and all(pair and pair[0] == pair[1] for pair in pairs)):
        return None
    return torch.tensor([pair[0] for pair in pairs if pair], dtype=torch.float64, device="cpu")


def _of_one_byte(value: Value) -> tuple[Value, torch.Tensor, torch.Tensor]:
    """For a function of one tensor of integers that fit in a byte: that, their values, and its own."""
    known, ops, waiting = dict[Value, torch.Tensor](), set[Value](), [value]
    while waiting:
        each = waiting.pop()
        if (numbers := _numbers(each)) is not None:
            known[each] = numbers if each.is_float else numbers.long()
        elif each.kind in ("pointwise", "index") and not each.joins and each not in ops:
            require(each.is_current and each.op not in POSITIONAL and len(ops) < MOST_OPS)
            ops.add(each)
            waiting += each.args
    members = needed_by([value], ops)
    sources = [load for load in loads_of(members) if load not in known]
    require(len(sources) == 1 and not sources[0].is_float and sources[0].shape == value.shape)
    require(is_within(limits := bounds(sources[0]), (0, 255)))
    known[sources[0]] = torch.arange(limits[0], limits[1] + 1, device="cpu")
    for member in members:
        # A list of numbers may only be looked up.
        operands = member.args[member.kind == "index" :]
        require(all(x in known and (x in (*ops, *sources) or len(known[x]) == 1) for x in operands))
        first, *rest = (known[x] for x in member.args)
        if member.kind == "index":
            require(
                member.args[0] not in (*ops, *sources) and 0 <= rest[0].min() <= rest[0].max() < len(first)
            )
            result = first[rest[0]]
        elif member.op in ("cast", "checked"):
            result = first
        else:
            require(member.op in _UNDERSTOOD and (member.op not in DIVISIONS or rest[0].all()))
            result = torch_function(member.op)(first != 0 if member.op == "where" else first, *rest)
        known[member] = result.double() if member.is_float else result.long()
    return sources[0], known[sources[0]], known[value].expand(len(known[sources[0]]))


def e2m1_codes(value: Value) -> Value:
    """The integers whose values, as floats of 4 bits, the model looks up or computes."""
    source, codes, results = _of_one_byte(value)
    require(len(codes) >= len(E2M1))
    table = torch.tensor(E2M1, dtype=torch.float64, device="cpu")
    if results.equal(table[codes % 16]):
        return source if codes[-1] < 16 else call("and", source, 15)
    require(results.equal(table[codes // 16]))
    return call("shift_right", source, 4)


def as_powers(value: Value) -> Value:
    """The e8m0 tensor that a model decodes from bytes, as in exp2(s - 127)."""
    source, codes, results = _of_one_byte(value)
    require(source.dtype == "u8" and results.equal((codes - 127.0).double().exp2()))
    return reinterpreted(source, "e8m0")


def _before_swizzle(scales: Value, rows: Size, groups: tuple[int, int]) -> Value | None:
    """The matrix of scales, if the model makes the swizzled ones by reshaping and permuting it."""
    moves = list[Value]()
    while scales.is_current:
        if [size.pair for size in without_ones(scales.shape)] == [rows.pair, groups] and all(
            _moved(scales, moves, trace).equal(torch.arange(volume(scales.shape)[trace], device="cpu"))
            for trace in (0, 1)
        ):
            return reshape(scales, (rows, without_ones(scales.shape)[1]))
        is_move = scales.op == "permute.default" or (
            scales.op == "cast" and scales.args[0].dtype == scales.dtype
        )
        if not (source := before_reshape(scales) or (is_move and scales.args[0])):
            break
        moves, scales = [scales, *moves], source
    return None


def _moved(matrix: Value, moves: list[Value], trace: int) -> torch.Tensor:
    """For each place of a matrix, the one that is read for it once these moves have swizzled it."""
    shape = [size.pair[trace] for size in matrix.shape]
    numbers = torch.arange(volume(matrix.shape)[trace], device="cpu").view(shape)
    for move in moves:
        numbers = numbers.permute(move.call[0][1]) if move.op == "permute.default" else numbers
        numbers = numbers.reshape([size.pair[trace] for size in move.shape])
    rows, groups = (size.pair[trace] for size in without_ones(matrix.shape))
    return numbers.flatten()[swizzled_places(rows, groups, "cpu")].flatten()


def unswizzled(scales: Value, rows: Size, k: Size, group: int) -> Value:
    """[rows, groups], from the scales of torch._scaled_mm. `group` elements of `k` share one."""

    def ceil_div(number: Value, divisor: int) -> Value:
        return combined("floor_divide", combined("add", number, divisor - 1), divisor)

    require(volume(scales.shape) == tuple(map(swizzled_count, rows.pair, k.pair, (group, group))))
    groups = ceil_div(count(scales, k), group)
    if plain := _before_swizzle(scales, rows, pair_of(groups)):
        return plain
    row, column = positions(scales, (rows, sized(groups)))
    # The digits of the place that `swizzled_places` gives, each with its base.
    place = call("floor_divide", row, ATOM_ROWS)
    for digit, base in (
        (call("floor_divide", column, ATOM_GROUPS), ceil_div(groups, ATOM_GROUPS)),
        (call("remainder", row, 32), 32),
        (call("remainder", call("floor_divide", row, 32), 4), 4),
        (call("remainder", column, ATOM_GROUPS), ATOM_GROUPS),
    ):
        place = call("add", call("mul", place, base), digit)
    return subscript(reshape(scales, (new_size(volume(scales.shape), inferred=True),)), [place])
