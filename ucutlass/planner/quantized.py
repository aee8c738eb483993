"""Gives a GEMM the narrow codes and the tables of an operand that the model dequantises first."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from ucutlass.language import ir
from ucutlass.language.kinds.gemm_codes import EXPANDED_GROUP, SCALED_GROUP, TABLES, code_range
from ucutlass.language.precisions import BLOCK_FORMATS, PRECISIONS
from ucutlass.planner.algebra import call, cast, expand, require, reshape, scale_and_shift, transpose, view
from ucutlass.planner.block_formats import reinterpreted, unswizzled
from ucutlass.planner.code_values import bounds, in_nibbles, is_within
from ucutlass.planner.counts import count
from ucutlass.planner.dequantization import (
    FLOATS,
    WHOLE,
    Form,
    Table,
    combined,
    constant,
    form_of,
    replaced,
    table_of,
)
from ucutlass.planner.editing import become, beside
from ucutlass.planner.groups import Group, Grouping, within_limits
from ucutlass.planner.matmuls import matmul, with_rewrite
from ucutlass.planner.movement import repeated
from ucutlass.planner.sizes import ONE, Shape, Size, new_size, padded
from ucutlass.planner.values import Coding, Unsupported, Value

SCALED_AFTER = "a scale that is the same all along K multiplies the product, and not its operand"
# Sums of this many products of two signed bytes fit in 32 bits.
MOST_INTEGER_PRODUCTS = 2**17 - 1
# bf16 holds every whole number up to this.
EXACT_IN_HALVES = 256


class Side(NamedTuple):
    """An operand as the stage reads it, and a `factor` that is left for the epilogue."""

    codes: Value
    tables: list[Value]
    coding: Coding
    factor: Value | None = None


def _for_each_row(table: Table, shape: Shape, axis: int, groups: Size) -> Value:
    """The table with the operand's own shape, but for `groups` along K."""
    value, wanted = table.shaped, replaced(shape, axis, groups)
    for at, run in enumerate(table.runs, -len(shape)):
        if run > 1 and at != axis:
            entries = value.size(at).pair
            long = new_size((run * entries[0], run * entries[1]))
            repeats = view(value, "repeat_interleave.self_int", replaced(value.shape, at, long), run, at)
            repeats.dense, long_enough = True, replaced(value.shape, at, shape[at])
            repeats = repeats if value.constant else repeated(value, at, count(value, run))
            is_cut = long.pair != shape[at].pair
            value = view(repeats, "slice.Tensor", long_enough, at, 0, shape[at]) if is_cut else repeats
    return expand(value, wanted)


def _in_floats(value: Value, dtype: str) -> Value:
    is_small = not value.is_float and is_within(bounds(value), (-EXACT_IN_HALVES, EXACT_IN_HALVES))
    is_small |= value.dtype == "e4m3" or (value.dtype, dtype) == ("e8m0", "bf16")
    return value if value.dtype in ir.KERNEL_DTYPES else cast(value, dtype if is_small else "f32")


def _tables(form: Form, shape: Shape, axis: int, dtype: str, multiple: int) -> tuple[list[Value], Coding]:
    given = {role: form[role] for role in TABLES if role in form}
    grouped = [table for table in given.values() if table.runs[axis] != WHOLE]
    group, groups = (grouped[0].runs[axis], grouped[0].shaped.size(axis)) if grouped else (0, ONE)
    require(group % multiple == 0 and all(table.runs[axis] == group for table in grouped))
    tensors = [table for table in given.values() if not table.value.is_number]
    values = []
    for table in given.values():
        if table.value.is_number:
            # A number takes its shape from another table.
            require(tensors)
            table = combined("where", combined("eq", tensors[0], tensors[0]), table, table)
        values.append(
            _for_each_row(table._replace(value=_in_floats(table.value, dtype)), shape, axis, groups)
        )
    return values, Coding(tuple(given), group=group)


def _factor(form: Form, product: Value, side: int) -> Value | None:
    """Takes out a scale that is the same all along K, in the shape in which it multiplies the product."""
    scale, axis = form.get("scale"), _k_axis(product, side)
    if not scale or scale.runs[axis] != WHOLE or "offset" in form:
        return None
    del form["scale"]
    if not any(scale.runs):
        return reshape(scale.value, (ONE,) * product.rank) if scale.value.rank > product.rank else scale.value
    value = _for_each_row(scale, product.args[side].shape, axis, ONE)
    return transpose(value) if product.transposed[side] else value


def _k_axis(product: Value, side: int) -> int:
    return -1 if product.transposed[side] == bool(side) else -2


def _expanded(product: Value) -> list[Side]:
    """For a kernel that expands B to the type of A."""
    (a, b), axis = product.args, _k_axis(product, 1)
    form = form_of(b)
    require(FLOATS not in form)
    codes, bits = form["codes"].value, 8
    if codes.dtype != "e4m3" and not any(k % 2 for k in b.size(axis).pair):
        nibbles = code_range(codes.dtype, 4)
        bits = 4 if is_within(bounds(codes), (nibbles[0], nibbles[-1])) else 8
    zero = form["zero"].number if "zero" in form and codes.dtype != "e4m3" else None
    if is_constant := zero in code_range(codes.dtype, bits):
        del form["zero"]
    factor = _factor(form, product, 1)
    tables, coding = _tables(form, b.shape, axis, a.dtype, EXPANDED_GROUP)
    coding = coding._replace(zero=int(zero or 0) if is_constant else 0, bits=bits)
    return [
        Side(a, [], Coding()),
        Side(in_nibbles(codes, axis) if bits == 4 else codes, tables, coding, factor),
    ]


def _scaled(form: Form, product: Value, side: int) -> Side:
    """An operand of a product in int8 or fp8."""
    factor = _factor(form, product, side)
    require(form.keys() <= {"codes", "scale"})
    tables, coding = _tables(form, product.args[side].shape, _k_axis(product, side), "f32", SCALED_GROUP)
    return Side(form["codes"].value, tables, coding, factor)


def _both_narrow(product: Value) -> list[Side]:
    """fp8 keeps too few bits of a sum for a product that the model takes in fp32."""
    (a, _), forms = product.args, [form_of(operand) for operand in product.args]
    dtypes, k = {form["codes"].value.dtype for form in forms}, a.size(_k_axis(product, 0)).pair[0]
    require((dtypes == {"i8"} and k <= MOST_INTEGER_PRODUCTS) or (dtypes == {"e4m3"} and a.dtype != "f32"))
    sides = [_scaled(form, product, side) for side, form in enumerate(forms)]
    require(len({side.coding.group for side in sides if side.tables}) < 2)
    return sides


def _without_factor(scale: Table) -> tuple[Table, Form]:
    """Splits a table into scales of one byte, and a factor that is the same all along K."""
    value = scale.value.unreshaped
    if value.op == "cast" and value.args[0].is_float:
        return _without_factor(scale._replace(value=reshape(value.args[0], scale.value.shape)))
    if value.op not in ("mul", "div") or ir.DTYPES[value.dtype].size == 1:
        return scale, {}
    for index, arg in enumerate(value.args[: 1 + (value.op == "mul")]):
        own, other = table_of(arg, value.rank), table_of(value.args[1 - index], value.rank)
        if own.value.shape == value.shape and not any(other.runs):
            factor = Table(other.value, (WHOLE,) * len(scale.runs))
            factor = factor if value.op == "mul" else combined("div", constant(factor, 1.0), factor)
            scale, rest = _without_factor(scale._replace(value=reshape(own.value, scale.value.shape)))
            return scale, {"scale": combined("mul", rest["scale"], factor) if rest else factor}
    raise Unsupported


def _with_signs(pairs: Value, scales: Value, axis: int) -> Value:
    """A scale of NVFP4 has no sign, so the model's goes into the codes."""
    before, after, each = pairs.shape[:axis], pairs.shape[axis:][1:], BLOCK_FORMATS["nvfp4"].stored_group
    require(pairs.size(axis).pair == tuple(each * size for size in scales.size(axis).pair))
    grouped = reshape(pairs, (*before, scales.size(axis), new_size((each, each), inferred=True), *after))
    is_negative = call("lt", reshape(scales, (*before, scales.size(axis), ONE, *after)), 0)
    return reshape(cast(call("xor", grouped, call("where", is_negative, 0x88, 0)), "u8"), pairs.shape)


def _in_blocks(product: Value, side: int) -> Side:
    """An operand in MXFP8 or NVFP4."""
    operand, axis = product.args[side], _k_axis(product, side)
    form = form_of(operand)
    format = BLOCK_FORMATS["nvfp4" if form.pop(FLOATS, None) else "mxfp8"]
    require(form.keys() == {"codes", "scale"} and form["scale"].runs[axis] == format.group)
    codes, (scale, rest) = form["codes"].value, _without_factor(form["scale"])
    require(scale.value.dtype == format.scale and codes.dtype == ("e4m3" if format.packed == 1 else "u8"))
    scales = _for_each_row(scale, operand.shape, axis, scale.shaped.size(axis))
    if format.packed == 2:
        codes = reinterpreted(_with_signs(in_nibbles(codes, axis), scales, axis), ir.PAIRS)
    return Side(codes, [scales], Coding(("scale",), group=format.group), _factor(rest, product, side))


def _block_scaled(product: Value) -> list[Side]:
    a, b = (_in_blocks(product, side) for side in (0, 1))
    require(a.coding == b.coding)
    a.codes.size(_k_axis(product, 0)).tie(b.codes.size(_k_axis(product, 1)))
    return [a, b]


def _rewrite(grouping: Grouping, product: Value, a: Side, b: Side) -> None:
    """A product that has its epilogue already gets the factors as its first steps."""
    args = a.codes, b.codes, *a.tables, *b.tables
    steps = [replace(product, args=args, codings=(a.coding, b.coding), reshapes=[])]
    factors = [_in_floats(side.factor, "f32") for side in (a, b) if side.factor]
    for factor in factors:
        scaled = Value(product.clock, "pointwise", "mul", (steps[-1], factor), product.shape, "f32")
        steps.append(with_rewrite(scaled, SCALED_AFTER))
    if group := grouping.groups.get(product):
        loads = [load for load in group.loads if load not in product.args]
        require(within_limits([*group.members, *steps[1:]], [*loads, *factors]))
        numbers = (v for factor in factors if factor.is_number for v in grouping.recomputable(factor, 0))
        wider = Group(group.own.union(steps[:-1]), group.recomputed.union(numbers))
        grouping.in_epilogue |= grouping.assign(wider).own
    become(product, steps[-1])


def keep_operands_narrow(grouping: Grouping) -> None:
    changed = False
    for product in grouping.values:
        is_plain = product.kind == "product" and not product.op and len(product.args) == 2
        if is_plain and product.args[0].dtype in ir.KERNEL_DTYPES:
            for sides in (_block_scaled, _both_narrow, _expanded):
                with beside(product), contextlib.suppress(Unsupported):
                    _rewrite(grouping, product, *sides(product))
                    changed = True
                    break
    if changed:
        grouping.refresh()


def _blocks(operand: Value, scale: Value) -> Form:
    """Each axis has a scale for every element, for each block of 128, or for all."""
    runs = []
    for size, scales in zip(operand.shape, padded(scale.shape, 2), strict=True):
        blocks = tuple(-(-each // SCALED_GROUP) for each in size.pair)
        require(scales is ONE or scales.pair in (size.pair, blocks))
        size.tie(scales)
        runs.append(WHOLE if scales is ONE else 1 if scales.pair == size.pair else SCALED_GROUP)
    return {"codes": Table(operand, (1, 1)), "scale": Table(scale, tuple(runs))}


def _swizzled_product(a: Value, b: Value, scale_a: Value, scale_b: Value) -> Value:
    precision = "nvfp4" if a.dtype == ir.PAIRS else "mxfp8"
    format, k = BLOCK_FORMATS[precision], a.size(-1)
    require(
        a.dtype == b.dtype == PRECISIONS[precision].element and scale_a.dtype == scale_b.dtype == format.scale
    )
    k.tie(b.size(-2))
    of_a = unswizzled(scale_a, a.size(0), k, format.stored_group)
    of_b = unswizzled(scale_b, b.size(1), k, format.stored_group)
    codings, shape = (Coding(("scale",), group=format.group),) * 2, (a.size(0), b.size(1))
    args = a, transpose(b), of_a, of_b
    return Value(a.clock, "product", "", args, shape, "f32", transposed=(False, True), codings=codings)


def scaled_product(a: Value, b: Value, scale_a: Value, scale_b: Value) -> Value:
    """torch._scaled_mm."""
    if ir.DTYPES[scale_a.dtype].size == 1:
        return _swizzled_product(a, b, scale_a, scale_b)
    if scale_a.size(-1) is ONE and scale_b.size(-2) is ONE:
        return call("mul", call("mul", matmul(a, b), scale_a), scale_b)
    require(a.dtype == b.dtype == "e4m3" and max(scale_a.rank, scale_b.rank) == 2)
    a.size(-1).tie(b.size(-2))
    product = Value(a.clock, "product", "", (a, b), (a.size(0), b.size(1)), "f32")
    left, right = (
        _scaled(_blocks(*each), product, side) for side, each in enumerate([(a, scale_a), (b, scale_b)])
    )
    product.args, product.codings = (a, b, *left.tables, *right.tables), (left.coding, right.coding)
    product.constant = all(arg.constant for arg in product.args)
    return scale_and_shift(scale_and_shift(product, left.factor), right.factor)
