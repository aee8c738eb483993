"""Converters for the ops that read or write at indices that a tensor holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ucutlass.language.kinds.map import SUMMED_DTYPES
from ucutlass.language.ops import STORE, STORE_SUM
from ucutlass.planner.algebra import (
    COMPUTED,
    axes_of,
    call,
    cast,
    joined,
    position,
    push_reshape,
    require,
    reshape,
)
from ucutlass.planner.counts import count
from ucutlass.planner.indexing import own_copy, picked, positions, subscript
from ucutlass.planner.sizes import ONE, volume
from ucutlass.planner.values import Given, Value


def _checked(index: Value) -> Value:
    """An index that is out of range is an error, also where positions alone make it."""
    require(index.dtype in ("i64", "i32"))
    index = push_reshape(index)
    return call("checked", index) if index.is_generated else index


def _lined_up(index: Value, after: int) -> Value:
    """Gives the index this many further axes of size 1."""
    shape = (*index.shape, *(ONE,) * after)
    # A stage reads few tensors, so the ops that use one index share its view.
    earlier = (view for view in index.unreshaped.reshapes if view.shape == shape and view.is_current)
    return push_reshape(next(earlier, None) or reshape(index, shape))


def _along(x: Value, dim: int, index: Value) -> list[Value]:
    """The subscript that puts all axes of `index` in the place of one axis."""
    (axis,) = axes_of(x, dim)
    before, after = x.shape[:axis], x.shape[axis:][1:]
    own = positions(x, (*before, *index.shape, *after))
    return [*own[: len(before)], _checked(_lined_up(index, len(after))), *own[len(own) - len(after) :]]


def _as_vector(index: Value) -> Value:
    return index if index.rank else reshape(index, (ONE,))


def _elementwise(x: Value, dim: int, index: Value) -> list[Value]:
    """The subscript of gather and scatter. Along the other axes, `index` may be shorter than `x`."""
    require(x.rank == index.rank > 0)
    (along,), indices = axes_of(x, dim), []
    for axis in range(-x.rank, 0):
        if axis != along:
            x.size(axis).tie(index.size(axis))
        own = position(x, index.size(axis), axis)
        indices.append(
            _checked(index) if axis == along else own if own.shape[0] is x.size(axis) else _checked(own)
        )
    return indices


def _wrapped(index: Value, x: Value, axis: int) -> Value:
    """A negative index counts from the end."""
    return call("where", call("lt", index, 0), call("add", index, count(x, x.size(axis))), index)


def _advanced(x: Value, given: Sequence[Value | None]) -> list[Value]:
    """The subscript of x[i, :, j]. The indices' axes take their place if they are neighbours, else lead."""
    tensors = {axis: index for axis, index in enumerate(given) if index is not None}
    require(all(index.dtype in ("i64", "i32") for index in tensors.values()))
    common, kept = (
        joined(*(index.shape for index in tensors.values())),
        [a for a in range(x.rank) if a not in tensors],
    )
    at = min(tensors) if max(tensors) - min(tensors) == len(tensors) - 1 else 0
    sizes = [x.shape[axis] for axis in kept]
    own = positions(x, (*sizes[:at], *common, *sizes[at:]))
    indices = dict(zip(kept, own[:at] + own[at + len(common) :], strict=True))
    for axis, index in tensors.items():
        indices[axis] = _checked(_wrapped(_lined_up(index, len(kept) - at), x, axis))
    return [indices[axis] for axis in range(x.rank)]


def _read(a: Given, table: Value, indices: Sequence[Value]) -> Value:
    return reshape(subscript(table, indices), a["shape"])


def picks_from_computed_rows(a: Given) -> bool:
    """Whether a gather takes one element of each row of a value that is still in registers."""
    x, (axis,) = a["self"], axes_of(a["self"], a["dim"])
    rows = [(1, 1) if at == axis else size.pair for at, size in enumerate(x.shape, -x.rank)]
    return rows == [size.pair for size in a["index"].shape] and x.is_float and x.unreshaped.kind in COMPUTED


def gather(a: Given) -> Value:
    return _read(a, a["self"], _elementwise(a["self"], a["dim"], a["index"]))


def _take_along(a: Given) -> Value:
    """A gather whose index broadcasts with the other axes, and wraps around its own, as in PyTorch."""
    require(a["dim"] is not None)
    x, (axis,) = a["self"], axes_of(a["self"], a["dim"])
    indices = positions(x, x.shape)
    indices[axis] = _checked(call("remainder", a["indices"], count(x, x.size(axis))))
    return _read(a, x, indices)


class Write(NamedTuple):
    """What an op stores in its first argument, and where. `op` is one of the language's stores."""

    indices: Sequence[Value]
    value: Value
    op: str = STORE

    def into(self, target: Value) -> Value:
        require(self.op == STORE or target.dtype in SUMMED_DTYPES)
        value = self.value
        if value.literal and value.is_current:
            convert = float if target.is_float else bool if target.dtype == "bool" else int
            value = value.scalar(*(convert(number) + 0 for number in value.literal))
        else:
            value = push_reshape(cast(value.args[0] if value.op == "expand.default" else value, target.dtype))
        shapes = [index.shape for index in self.indices]
        is_covered = volume(joined(*shapes, value.shape)) == volume(joined(*shapes))
        require(is_covered and target.rank == len(self.indices) > 0)
        return Value(
            target.clock, "store", self.op, (target, *self.indices, value), target.shape, target.dtype
        )


def _scatter(a: Given, op: str = STORE) -> Write:
    require(a.get("reduce") in (None, "add"))
    index, source = a["index"], a.get("src") or a["value"]
    for own, other in zip(index.shape, source.shape, strict=False):
        own.tie(other)
    value = picked(source, positions(index, index.shape)) if source.rank else source
    return Write(_elementwise(a["self"], a["dim"], index), value, STORE_SUM if a.get("reduce") else op)


def _rows(a: Given) -> list[Value]:
    return _along(a["self"], a["dim"], _as_vector(a["index"]))


def _index_add(a: Given) -> Write:
    scaled = a["source"] if a["alpha"].literal == (1, 1) else call("mul", a["source"], a["alpha"])
    return Write(_rows(a), scaled, STORE_SUM)


def _index_fill(a: Given) -> Write:
    x, (axis,) = a["self"], axes_of(a["self"], a["dim"])
    return Write(_along(x, axis, _wrapped(_as_vector(a["index"]), x, axis)), a["value"])


def _all_of(a: Given, value: Value) -> Write:
    return Write(positions(value, a["self"].shape), value)


# By the name of the op that does not work in place.
WRITES: dict[str, Callable[[Given], Write]] = {
    "index_copy": lambda a: Write(_rows(a), a["source"]),
    "index_add": _index_add,
    "index_fill": _index_fill,
    "index_put": lambda a: Write(
        _advanced(a["self"], a["indices"]), a["values"], STORE_SUM if a["accumulate"] else STORE
    ),
    "scatter": _scatter,
    "scatter_add": lambda a: _scatter(a, STORE_SUM),
    "copy": lambda a: _all_of(a, a["src"]),
    "fill": lambda a: _all_of(a, a["value"]),
    "zero": lambda a: _all_of(a, a["self"].scalar(0)),
}


def _into_copy(write: Callable[[Given], Write]) -> Callable[[Given], Value]:
    def convert(a: Given) -> Value:
        x, what = a["self"], write(a)
        # Half types are summed in fp32, and rounded once.
        is_widened = what.op == STORE_SUM and x.is_float
        return what.into(own_copy(x, "f32" if is_widened else x.dtype))

    return convert


def _index_put(a: Given) -> Value:
    """One value that is assigned through a mask is a select."""
    x, (mask, *others), value = a["self"], a["indices"], a["values"]
    if others or mask is None or mask.dtype != "bool":
        return _into_copy(WRITES["index_put"])(a)
    require(not a["accumulate"] and volume(value.shape) == (1, 1))
    value = value.scalar(*value.literal) if value.literal and value.is_current else reshape(value, ())
    return call("where", _lined_up(mask, x.rank - mask.rank), value, x)


LOOKUPS: dict[str, Callable[[Given], Any]] = {
    "embedding": lambda a: _read(a, a["weight"], _along(a["weight"], 0, a["indices"])),
    "index_select": lambda a: _read(a, a["self"], _rows(a)),
    "take_along_dim": _take_along,
    "index": lambda a: _read(a, a["self"], _advanced(a["self"], a["indices"])),
    **{name: _into_copy(write) for name, write in WRITES.items()},
    "index_put": _index_put,
}
