"""Recognises a value as (codes - zero) * scale + offset, however the model reshapes and repeats the parts."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucutlass.language import ir
from ucutlass.language.ops import OPS
from ucutlass.planner.algebra import call, cast, expand, permute, require, reshape
from ucutlass.planner.block_formats import as_powers, e2m1_codes
from ucutlass.planner.code_values import (
    before_reshape,
    bounds,
    is_within,
    joined_parts,
    parts_of,
    type_bounds,
)
from ucutlass.planner.sizes import ONE, Shape, Size, matching_axes, new_size, padded
from ucutlass.planner.values import POSITIONAL, Unsupported, Value

MOST_DEPTH = 32
# The run of a table that has one entry for a whole axis.
WHOLE = 0
_ON_NUMBERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class Table(NamedTuple):
    """Stands for a larger tensor. Along each axis, an entry of `value` repeats for a run of places."""

    value: Value
    runs: tuple[int, ...]

    @property
    def shaped(self) -> Value:
        """The value with all the axes."""
        is_number = self.value.is_number
        return self.value if is_number else reshape(self.value, padded(self.value.shape, len(self.runs)))

    @property
    def number(self) -> int | float | None:
        """The number that it holds everywhere, if that depends on no size."""
        literal = self.value.literal
        return literal[0] if literal and literal[0] == literal[1] and self.value.is_current else None


# "codes", and any of "scale", "zero" and "offset". The codes have runs of 1. With FLOATS, whose table means
# nothing, they are the bits of e2m1 values.
FLOATS = "e2m1"
Form = dict[str, Table]


def _as_stored(value: Value) -> Table:
    return Table(value, tuple(int(size is not ONE) for size in value.shape))


def _divided(size: Size, run: int) -> Size:
    """The entries that a table has along an axis."""
    if run in (WHOLE, 1):
        return size if run else ONE
    require(size.pair[0] % run == size.pair[1] % run == 0)
    return new_size((size.pair[0] // run, size.pair[1] // run), inferred=True)


def _reshaped(table: Table, before: Shape, after: Shape) -> Table:
    runs, shape, source = [WHOLE] * len(after), [ONE] * len(after), table.shaped
    for ours, theirs in matching_axes(before, after):
        if len(ours) == len(theirs) == 1:
            runs[theirs[0]], shape[theirs[0]] = table.runs[ours[0]], source.size(ours[0])
            continue
        # In memory's order, each entry must stand for one run of neighbours. Its length is in both traces.
        length = [1, 1]
        while ours and table.runs[ours[-1]] == WHOLE:
            length = [a * b for a, b in zip(length, before[ours.pop()].pair, strict=True)]
        if not ours:
            continue
        _divided(before[ours[-1]], run := table.runs[ours[-1]])
        require(all(table.runs[axis] == 1 for axis in ours[:-1]))
        length = [run * each for each in length]
        for axis in reversed(theirs):
            (full, small), size = length, after[axis].pair
            if full % size[0] == small % size[1] == 0:
                length = [full // size[0], small // size[1]]
                continue
            require(full == small)
            runs[axis], shape[axis], length = full, _divided(after[axis], full), [1, 1]
    return Table(source if source.is_number else reshape(source, tuple(shape)), tuple(runs))


def _permuted(table: Table, order: Sequence[int]) -> Table:
    value = table.value if table.value.is_number else permute(table.shaped, order)
    return Table(value, tuple(table.runs[axis] for axis in order))


def _joined(tables: Sequence[Table], parts: Sequence[Value], whole: Value, op: str, axis: int) -> Table:
    """The table of a cat or a stack, from those of its parts."""
    first, is_stack = tables[0], op == "stack"
    require(all(each.runs == first.runs and each.value.dtype == first.value.dtype for each in tables))
    before, (*after,) = first.runs[: whole.rank + axis], first.runs[whole.rank + axis :]
    run = WHOLE if is_stack else after.pop(0)
    is_same = (x.value is first.value or (x.number is not None and x.number == first.number) for x in tables)
    if run == WHOLE and all(is_same):
        if is_stack and not first.value.is_number:
            first = first._replace(value=reshape(first.shaped, _inserted(first.shaped.shape, axis, ONE)))
        return Table(first.value, (*before, WHOLE, *after))
    require(not any(each.value.is_number for each in tables))
    values, size = [each.shaped for each in tables], _divided(whole.size(axis), run or 1)
    if is_stack:
        shape = _inserted(values[0].shape, axis, size)
    else:
        sizes = [_divided(part.size(axis), run or 1) for part in parts]
        values = [expand(x, replaced(x.shape, axis, n)) for x, n in zip(values, sizes, strict=True)]
        shape = replaced(values[0].shape, axis, size)
    return Table(joined_parts(op, values, axis, shape), (*before, run or 1, *after))


def _inserted(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[: len(shape) + 1 + axis], size, *shape[len(shape) + 1 + axis :])


def replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def _moved(value: Value, read: Callable[[Value], Form]) -> Form:
    """Applies a reshape, a permutation, a cat or a stack to all that `read` finds in its operands."""
    if found := parts_of(value):
        op, parts, axis = found
        forms = list(map(read, parts))
        require(all(form.keys() == forms[0].keys() for form in forms))
        return {role: _joined([form[role] for form in forms], parts, value, op, axis) for role in forms[0]}
    source = before_reshape(value) or (value.args[0] if value.op == "permute.default" else None)
    if not source:
        raise Unsupported
    form = read(source)
    if value.op != "permute.default":
        return {role: _reshaped(each, source.shape, value.shape) for role, each in form.items()}
    return {role: _permuted(each, value.call[0][1]) for role, each in form.items()}


def combined(op: str, *tables: Table) -> Table:
    """A pointwise op on tables whose runs agree."""
    numbers = [each.number for each in tables if each.number is not None]
    if len(numbers) == len(tables) == 2 and op in _ON_NUMBERS and (numbers[1] or op != "div"):
        return constant(tables[0], _ON_NUMBERS[op](*numbers))
    runs = [set(each) - {WHOLE} for each in zip(*(table.runs for table in tables), strict=True)]
    require(all(len(each) < 2 for each in runs))
    return Table(call(op, *(each.value for each in tables)), tuple(max(each, default=WHOLE) for each in runs))


def constant(like: Table, number: int | float) -> Table:
    return Table(like.value.scalar(number), (WHOLE,) * len(like.runs))


def _repeated(value: Value, depth: int) -> Table:
    """The table behind a repeat_interleave, or behind a slice that only cuts its last run short."""
    source = value.joins[1][0] if value.joins else value.args[0]
    inner = table_of(source, source.rank, depth)
    require(source.rank == value.rank and (value.joins or len(value.args) == 1))
    (axis,), runs = (a for a in range(value.rank) if source.size(a).pair != value.size(a).pair), [*inner.runs]
    (full, small), before = value.size(axis).pair, source.size(axis).pair
    if value.op != "slice.Tensor":
        require(full * before[1] == small * before[0])
        runs[axis] *= full // before[0]
    else:
        start, _, step = (*(getattr(x, "literal", x) for x in value.call[0][2:]), None, None, None)[:3]
        entries = (-(-full // runs[axis]), -(-small // runs[axis])) if runs[axis] else (1, 1)
        require(start in (None, 0, (0, 0)) and step in (None, 1, (1, 1)))
        require(entries == inner.shaped.size(axis).pair)
    return Table(inner.value, tuple(runs))


def _compact(value: Value, depth: int) -> Table:
    if value.op == "expand.default":
        return table_of(value.args[0], value.rank, depth)
    if (
        value.op in ("repeat_interleave.self_int", "slice.Tensor")
        or (value.joins or "-")[0] == "repeat_interleave"
    ):
        return _repeated(value, depth)
    if value.kind != "pointwise" or value.joins:
        return _moved(value, lambda each: {"": table_of(each, each.rank, depth)})[""]
    require(value.args and value.op not in POSITIONAL)
    with contextlib.suppress(Unsupported):
        return _as_stored(as_powers(value))
    tables = [table_of(arg, value.rank, depth) for arg in value.args]
    if value.op != "cast":
        return combined(value.op, *tables)
    (inner,), size = tables, ir.DTYPES[value.dtype].size
    is_widening = inner.value.is_float and ir.DTYPES[inner.value.dtype].size < size
    return inner if is_widening else inner._replace(value=cast(inner.value, value.dtype))


def table_of(value: Value, rank: int, depth: int = 0) -> Table:
    """The smallest table for a value that broadcasts to this many axes."""
    table = _as_stored(value)
    if depth < MOST_DEPTH and value.is_current and not value.is_number:
        with contextlib.suppress(Unsupported, ValueError):
            found = _compact(value, depth + 1)
            table = (
                found
                if found.runs != table.runs or value.op == "cast" or found.value.dtype == "e8m0"
                else table
            )
    return table._replace(runs=(WHOLE,) * (rank - value.rank) + table.runs)


def _times(form: Form, op: str, factor: Table) -> Form:
    scale = factor if op == "mul" and "scale" not in form else None
    result = form | {"scale": scale or combined(op, form.get("scale", constant(factor, 1.0)), factor)}
    return result | {role: combined(op, form[role], factor) for role in form.keys() & {"offset"}}


def _plus(form: Form, op: str, term: Table) -> Form:
    is_zero = not form.keys() & {"scale", "offset"}
    role, op = ("zero", {"add": "sub", "sub": "add"}[op]) if is_zero else ("offset", op)
    is_first = role not in form and op == "add"
    return form | {role: term if is_first else combined(op, form.get(role, constant(term, 0)), term)}


def _is_exact_cast(value: Value) -> bool:
    """A wrap of 32 bits needs a zero point that no quantiser gives."""
    dtype, source = value.op.removeprefix("to_"), value.args[0]
    if value.op == "cast" or source.is_float or dtype not in ir.INTEGER_DTYPES:
        return value.op == "cast"
    return dtype in ("i32", "i64") or is_within(bounds(source), type_bounds(dtype))


def _affine(value: Value, depth: int) -> Form:
    if value.kind != "pointwise" or value.joins:
        return _moved(value, lambda each: form_of(each, depth))
    require(value.args and (value.op in OPS or value.op == "cast"))
    if _is_exact_cast(value) or value.op == "neg":
        form = form_of(value.args[0], depth)
        return _times(form, "mul", constant(form["codes"], -1.0)) if value.op == "neg" else form
    require(value.op in (("add", "sub", "mul", "div") if value.is_float else ("add", "sub")))
    for index, arg in enumerate(value.args[: 1 if value.op == "div" else 2]):
        other = table_of(value.args[1 - index], value.rank)
        if arg.shape == value.shape and other.runs != _as_stored(value).runs:
            form = form_of(arg, depth)
            if value.op in ("mul", "div"):
                return _times(form, value.op, other)
            if value.op == "sub" and index:
                return _plus(_times(form, "mul", constant(other, -1.0)), "add", other)
            return _plus(form, value.op, other)
    raise Unsupported


def _floats(value: Value, depth: int) -> Form:
    require(value.is_float)
    form = form_of(e2m1_codes(value), depth)
    require(form.keys() == {"codes"})
    return form | {FLOATS: constant(form["codes"], 1)}


def form_of(value: Value, depth: int = 0) -> Form:
    """Raises Unsupported unless the value is an affine function of codes that fit in a byte."""
    if depth < MOST_DEPTH and value.is_current and value.dtype != "e4m3":
        with contextlib.suppress(Unsupported):
            return _floats(value, depth + 1)
        with contextlib.suppress(Unsupported):
            return _affine(value, depth + 1)
    require(
        value.kind != "scalar" and (value.dtype == "e4m3" or not value.is_float) and value.dtype != "bool"
    )
    if value.dtype == "e4m3":
        return {"codes": _as_stored(value)}
    known = bounds(value)
    fitting = [dtype for dtype in (value.dtype, "u8", "i8") if is_within(known, type_bounds(dtype))]
    fitting = [dtype for dtype in fitting if ir.DTYPES[dtype].size == 1]
    require(fitting)
    return {"codes": _as_stored(cast(value, fitting[0]))}


def is_dequantized(value: Value) -> bool:
    with contextlib.suppress(Unsupported):
        return bool(form_of(value))
    return False
