"""Converts aten ops into the planner's values. A converter gets the arguments by their names in the schema.

Tensors and scalars arrive as values, and axes and flags unchanged. `shape` is the result's shape, with new
sizes. A converter that returns None, or raises Unsupported, leaves the op to PyTorch.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ucutlass.language import ir
from ucutlass.language.layouts import RESHAPES
from ucutlass.language.ops import OPS, STORE_SUM
from ucutlass.planner import rewrites
from ucutlass.planner.algebra import (
    axes_of,
    call,
    cast,
    common_float,
    dropped,
    expand,
    joined,
    permute,
    reduce,
    require,
    reshape,
    scale_and_shift,
    transpose,
    view,
)
from ucutlass.planner.attention import scaled_dot_product
from ucutlass.planner.convolutions import CONVOLUTION_CONVERTERS
from ucutlass.planner.draws import DRAWS
from ucutlass.planner.layers import LAYERS, Arguments, log_sigmoid, norm
from ucutlass.planner.logits import scores
from ucutlass.planner.lookups import LOOKUPS, gather, picks_from_computed_rows
from ucutlass.planner.matmuls import einsum, grouped, integer_product, matmul
from ucutlass.planner.movement import MOVEMENTS
from ucutlass.planner.quantized import scaled_product
from ucutlass.planner.recurrences import RECURRENCES
from ucutlass.planner.sizes import ONE, volume
from ucutlass.planner.sorting import SORTS
from ucutlass.planner.values import Given, Value

Converter = Callable[[Given], Any]
MOST_COUNTED = 2**20


def _scaled(value: Value, factor: Value) -> Value:
    return value if factor.literal == (1, 1) else call("mul", value, factor)


def _first(a: Arguments) -> Value:
    return next(iter(a.values()))


def _copy(a: Arguments) -> Value:
    return cast(_first(a), _first(a).dtype, copy=True)


def _clamp(a: Arguments) -> Value:
    x, low, high = a["self"], a["min"], a["max"]
    if low and high:
        return call("clamp", x, low, high)
    return call("max", x, low) if low else call("min", x, high)


def _logical(op: str, a: Arguments) -> Value:
    return call(op, cast(a["self"], "bool"), cast(a["other"], "bool"))


def _bitwise(op: str, a: Arguments) -> Value:
    return call(op, a["self"], a["other"])


def _divide(a: Arguments) -> Value:
    x, y, mode = a["self"], a["other"], a.get("rounding_mode")
    if mode != "trunc":
        return call("floor_divide" if mode else "div", x, y)
    if x.is_float or y.is_float:
        return call("trunc", cast(call("div", x, y), common_float([x, y])))
    return call("floor_divide", call("sub", x, call("fmod", x, y)), y)


def _with_addend(a: Arguments, product: Value) -> Value:
    product = _scaled(product, a["alpha"])
    return product if a["beta"].number == 0 else call("add", product, _scaled(a["self"], a["beta"]))


def _scaled_mm(a: Arguments) -> Value:
    require(a["scale_result"] is None)
    return scale_and_shift(scaled_product(a["self"], a["mat2"], a["scale_a"], a["scale_b"]), shift=a["bias"])


def _kept(a: Arguments, value: Value) -> Value:
    return value if a.get("keepdim") else dropped(value, axes_of(a["self"], a.get("dim")))


def _reduction(op: str, a: Arguments) -> Value:
    return _kept(a, reduce(op, a["self"], a.get("dim")))


def _summand(a: Arguments) -> Value:
    """A mask or a histogram is counted in fp32, which is exact with room for larger sizes."""
    x = a["self"]
    if x.op == STORE_SUM and not x.is_float and x.is_current:
        bins, *indices, step = x.args
        is_histogram = (bins.kind, bins.literal, step.literal) == ("fill", (0, 0), (1, 1))
        require(is_histogram and volume(joined(*(index.shape for index in indices)))[0] <= MOST_COUNTED)
        return cast(x, "f32")
    if x.dtype != "bool":
        return x
    require(volume([x.size(axis) for axis in axes_of(x, a.get("dim"))])[0] <= MOST_COUNTED)
    return cast(x, "f32")


def _total(op: str, a: Arguments) -> Value:
    return _kept(a, rewrites.total(op, _summand(a) if op == "sum" else a["self"], a.get("dim")))


def _extreme(name: str, a: Arguments) -> Any:
    if "other" in a:
        return call(name, a["self"], a["other"])
    largest = _reduction(f"a{name}", a)
    return (largest, _reduction(f"arg{name}", a)) if "dim" in a else largest


def _truth_of(op: str, a: Arguments) -> Value:
    require(a.get("dim") != [])
    return _kept(a, call("ne", reduce(op, cast(cast(a["self"], "bool"), "f32"), a.get("dim")), 0))


def _variance(a: Arguments) -> Value:
    correction = a["correction"].number if a.get("correction") else int(a.get("unbiased", True))
    require(correction == int(correction))
    return _kept(a, reduce("var", a["self"], a.get("dim"), int(correction)))


def _gather(a: Given) -> Value:
    if not picks_from_computed_rows(a):
        return gather(a)
    x, index, (axis,) = a["self"], a["index"], axes_of(a["self"], a["dim"])
    rows = tuple(ONE if at - x.rank == axis else size for at, size in enumerate(x.shape))
    joined(rows, index.shape)
    return scores(x, axis).take(index)


def _elu(a: Arguments) -> Value:
    require(a["scale"].number == a["input_scale"].number == 1)
    return call("elu", a["self"], a["alpha"])


def _prelu(a: Arguments) -> Value:
    x, slope = a["self"], a["weight"]
    slope = reshape(slope, (slope.size(0), *(ONE,) * (x.rank - 2))) if x.rank > 1 else slope
    return call("where", call("gt", x, 0.0), x, call("mul", x, slope))


def _glu(a: Arguments) -> Value:
    x, half = a["self"], a["shape"][a["dim"]]
    shape = tuple(half if axis == a["dim"] % x.rank else size for axis, size in enumerate(x.shape))
    value, gate = (view(x, "slice.Tensor", shape, a["dim"], *ends) for ends in ((0, half), (half, None)))
    return call("mul", value, call("sigmoid", gate))


def _log_add_exp(a: Arguments) -> Value:
    x, y = a["self"], a["other"]
    # Equal infinities have no difference.
    gap = call("where", call("eq", x, y), 0.0, call("abs", call("sub", x, y)))
    return call("add", call("max", x, y), call("log1p", call("exp", call("neg", gap))))


def _xlogy(a: Arguments) -> Value:
    x, y = a["self"], a["other"]
    is_zero = call("min", call("eq", x, 0), call("eq", y, y))
    return call("where", is_zero, 0.0, call("mul", x, call("log", y)))


def _nan_to_num(a: Arguments) -> Value:
    x = result = a["self"]
    require(x.dtype in ir.KERNEL_DTYPES)
    largest = torch.finfo(getattr(torch, ir.DTYPES[x.dtype].torch)).max
    for key, sign in (("posinf", 1), ("neginf", -1)):
        result = call("where", call("eq", x, sign * math.inf), a[key] or sign * largest, result)
    return call("where", call("ne", x, x), a["nan"] or 0.0, result)


def _hardshrink(a: Arguments) -> Value:
    x = a["self"]
    return call("where", call("le", cast(call("abs", x), x.dtype), a["lambd"]), 0.0, x)


def _move_axes(a: Arguments) -> Value:
    # Axis number n has the length n, so the moved shape is the order.
    probe = torch.empty([*range(a["self"].rank)], device="meta")
    return permute(a["self"], probe.movedim(a["source"], a["destination"]).shape)


def _whole(op: str) -> Converter:
    """An integer must not pass through fp32."""
    return lambda a: call(op, a["self"]) if a["self"].is_float and not a.get("decimals") else None


def _power(x: Value, exponent: Value) -> Value:
    """A power of integers must not pass through fp32."""
    if x.is_float or exponent.is_float:
        return call("pow", x, exponent)
    if x.kind == "scalar" and x.literal == (2, 2):
        return call("shift_left", 1, exponent)
    require(exponent.kind == "scalar" and exponent.literal in [(n, n) for n in range(2, 5)])
    return functools.reduce(partial(call, "mul"), [x] * int(exponent.number))


_POINTWISE: dict[str, Converter] = {
    **dict.fromkeys(("detach", "alias", "positive", "to", "type_as", "resolve_conj", "resolve_neg"), _first),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), _copy),
    "contiguous": lambda a: a["self"] if a["self"].dense else _copy(a),
    "add": lambda a: call("add", a["self"], _scaled(a["other"], a["alpha"])),
    "sub": lambda a: call("sub", a["self"], _scaled(a["other"], a["alpha"])),
    "rsub": lambda a: call("sub", a["other"], _scaled(a["self"], a["alpha"])),
    "addcmul": lambda a: call("add", a["self"], _scaled(call("mul", a["tensor1"], a["tensor2"]), a["value"])),
    "addcdiv": lambda a: call("add", a["self"], _scaled(call("div", a["tensor1"], a["tensor2"]), a["value"])),
    "lerp": lambda a: call("add", a["self"], call("mul", call("sub", a["end"], a["self"]), a["weight"])),
    "reciprocal": lambda a: call("div", 1, a["self"]),
    "square": lambda a: _power(a["self"], a["self"].scalar(2)),
    "pow": lambda a: _power(a["self"], a["exponent"]),
    "relu": lambda a: call("relu", a["self"]) if a["self"].is_float else call("max", a["self"], 0),
    "sign": lambda a: call("sub", call("gt", a["self"], 0), call("lt", a["self"], 0)),
    "clamp": _clamp,
    "relu6": lambda a: call("hardtanh", a["self"], 0.0, 6.0),
    "gelu": lambda a: call("gelu" if a["approximate"] == "none" else "gelu_tanh", a["self"]),
    "elu": _elu,
    "prelu": _prelu,
    "threshold": lambda a: call("where", call("le", a["self"], a["threshold"]), a["value"], a["self"]),
    "log_sigmoid": lambda a: log_sigmoid(a["self"]),
    "masked_fill": lambda a: call("where", a["mask"], a["value"], a["self"]),
    "isnan": lambda a: call("ne", a["self"], a["self"]),
    "isinf": lambda a: call("eq", call("abs", a["self"]), math.inf),
    "isfinite": lambda a: call("lt", call("abs", a["self"]), math.inf),
    "nan_to_num": _nan_to_num,
    "logaddexp": _log_add_exp,
    "xlogy": _xlogy,
    "glu": _glu,
    "softshrink": lambda a: call(
        "sub", a["self"], call("clamp", a["self"], call("neg", a["lambd"]), a["lambd"])
    ),
    "hardshrink": _hardshrink,
    **{op: _whole(op) for op in ("floor", "ceil", "round", "trunc")},
    "logical_not": lambda a: call("eq", a["self"], 0),
    "bitwise_not": lambda a: call("not", a["self"]),
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor")},
    **{name: partial(_bitwise, op) for op in ("and", "or", "xor") for name in (f"bitwise_{op}", f"__{op}__")},
    **{
        name: partial(_bitwise, f"shift_{side}")
        for side in ("left", "right")
        for name in (f"bitwise_{side}_shift", f"__{side[0]}shift__")
    },
    "div": _divide,
    **{op: lambda a, op=op: call(op, a["self"], a["diagonal"]) for op in ("triu", "tril")},
}

_VIEWS: dict[str, Converter] = {
    **dict.fromkeys(
        (*RESHAPES, "view_as", "reshape_as"),
        lambda a: None if "dtype" in a else reshape(a["self"], a["shape"]),
    ),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), lambda a: expand(a["self"], a["shape"])),
    **dict.fromkeys(("t", "mT"), lambda a: transpose(a["self"])),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), lambda a: transpose(*list(a.values())[:3])),
    "numpy_T": lambda a: permute(a["self"], range(a["self"].rank)[::-1]),
    **dict.fromkeys(("movedim", "moveaxis"), _move_axes),
    "permute": lambda a: permute(a["self"], a["dims"]),
    "broadcast_tensors": lambda a: [
        expand(x, joined(*(y.shape for y in a["tensors"]))) for x in a["tensors"]
    ],
}

_MATMULS: dict[str, Converter] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda a: matmul(*list(a.values())[:2])),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), lambda a: _with_addend(a, matmul(*list(a.values())[1:3]))),
    "linear": lambda a: scale_and_shift(matmul(a["input"], transpose(a["weight"])), shift=a["bias"]),
    "outer": lambda a: call("mul", reshape(a["self"], (*a["self"].shape, ONE)), a["vec2"]),
    "einsum": lambda a: einsum(a["equation"], a["tensors"]),
    "scaled_dot_product_attention": scaled_dot_product,
    "_scaled_mm": _scaled_mm,
    "_int_mm": lambda a: integer_product(a["self"], a["mat2"]),
    "_weight_int8pack_mm": lambda a: call(
        "mul", matmul(a["self"], transpose(cast(a["mat2"], a["self"].dtype))), a["scales"]
    ),
    "_grouped_mm": lambda a: None if a["bias"] else grouped(a["self"], a["mat2"], a["offs"]),
}

_REDUCTIONS: dict[str, Converter] = {
    **{op: partial(_reduction, op) for op in ("amax", "amin", "argmax", "argmin", "prod", "logsumexp")},
    **{op: partial(_total, op) for op in ("sum", "mean")},
    **{op: lambda a, op=op: reduce(op, a["self"], a["dim"]) for op in ("softmax", "log_softmax", "cumprod")},
    "cumsum": lambda a: reduce("cumsum", _summand(a), a["dim"]),
    **{op: partial(_extreme, op) for op in ("max", "min")},
    "gather": _gather,
    "any": lambda a: _truth_of("amax", a),
    "all": lambda a: _truth_of("amin", a),
    "var": _variance,
    "std": lambda a: call("sqrt", _variance(a)),
    "var_mean": lambda a: (_variance(a), _reduction("mean", a)),
    "std_mean": lambda a: (call("sqrt", _variance(a)), _reduction("mean", a)),
    "linalg_vector_norm": lambda a: _kept(a, norm(a["self"], a["ord"].number, a["dim"])),
}

_CONVERTERS = (
    _POINTWISE
    | _VIEWS
    | _MATMULS
    | _REDUCTIONS
    | LAYERS
    | CONVOLUTION_CONVERTERS
    | MOVEMENTS
    | LOOKUPS
    | SORTS
    | RECURRENCES
    | DRAWS
)
_ALIASES = {alias: op.name for op in OPS.values() for alias in op.aten}


def _plain(name: str, a: Arguments) -> Value | None:
    values = [value for key, value in a.items() if key != "shape"]
    fits = len(values) == len(OPS[name].parameters) and all(isinstance(value, Value) for value in values)
    return call(name, *values) if fits else None


def converter_for(function: str) -> Converter | None:
    """The converter for an aten op's name, or None. An in-place op shares that of its functional variant."""
    function = function if function in _CONVERTERS else function.removesuffix("_")
    name = _ALIASES.get(function, function)
    # `minimum` and `maximum` are pointwise ops, whereas `min` and `max` may also reduce.
    if name in _CONVERTERS and (name == function or name not in ("min", "max")):
        return _CONVERTERS[name]
    return partial(_plain, name) if name in OPS else None
