"""Converters for norms, pools and losses, each in terms of pointwise ops and reductions."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ucutlass.language import ir
from ucutlass.planner import rewrites
from ucutlass.planner.algebra import (
    Operand,
    axes_of,
    call,
    cast,
    dropped,
    joined,
    pool,
    reduce,
    require,
    reshape,
    scale_and_shift,
    stored,
)
from ucutlass.planner.aten import per_axis
from ucutlass.planner.conv_norms import group_norm_by_planes
from ucutlass.planner.indexing import subscript
from ucutlass.planner.logits import scores
from ucutlass.planner.sizes import ONE, Shape, new_size
from ucutlass.planner.values import Value

Arguments = Mapping[str, Any]


def _normalised(x: Value, mean: Value, variance: Value, eps: Operand) -> Value:
    return call("mul", call("sub", x, mean), call("rsqrt", call("add", variance, eps)))


def _standardised(x: Value, axes: Sequence[int], eps: Operand) -> Value:
    return _normalised(x, reduce("mean", x, axes), reduce("var", x, axes), eps)


def _shaped(a: Arguments, shape: Shape, *names: str) -> list[Any]:
    return [a[name] and reshape(a[name], shape) for name in names]


def _channels(x: Value) -> Shape:
    return (x.size(1), *(ONE,) * (x.rank - 2))


def layer_norm(a: Arguments) -> Value:
    axes = range(-len(a["normalized_shape"]), 0)
    return scale_and_shift(_standardised(a["input"], axes, a["eps"]), a["weight"], a["bias"])


def rms_norm(a: Arguments) -> Value:
    # The default is the epsilon of the type that torch computes in, which is fp32 for half types too.
    x, eps = a["input"], a["eps"] or 2.0**-23
    power = reduce("mean", call("pow", x, 2), range(-len(a["normalized_shape"]), 0))
    return scale_and_shift(call("mul", x, call("rsqrt", call("add", power, eps))), a["weight"])


def group_norm(a: Arguments) -> Value:
    x, count = a["input"], a["num_groups"].literal
    width = new_size((x.size(1).pair[0] // count[0], x.size(1).pair[1] // count[1]), count[0] == count[1])
    for name in ("weight", "bias"):
        joined(x.shape[1:2], a[name].shape if a[name] else ())
    groups = (x.size(0), new_size(count), width)
    if by_planes := group_norm_by_planes(x, groups, a["eps"], (a["weight"], a["bias"])):
        return by_planes
    grouped = reshape(x, (*groups, *x.shape[2:]))
    each = _shaped(a, (*grouped.shape[1:3], *(ONE,) * (x.rank - 2)), "weight", "bias")
    return reshape(scale_and_shift(_standardised(grouped, range(2, grouped.rank), a["eps"]), *each), x.shape)


def instance_norm(a: Arguments) -> Value:
    x = a["input"]
    if not a["use_input_stats"]:
        return batch_norm({**a, "training": False}, [])
    require(a["running_mean"] is None and a["running_var"] is None)
    return scale_and_shift(
        _standardised(x, range(2, x.rank), a["eps"]), *_shaped(a, _channels(x), "weight", "bias")
    )


def update(target: Value, value: Value, *beside: Value) -> Value:
    """Overwrites `target` with `value`, in the same stage as the values `beside`."""
    return Value(target.clock, "update", "", (target, value, *beside), target.shape, target.dtype)


def batch_norm(a: Arguments, updates: list[Value]) -> Value:
    """In training, adds the updates of the running statistics to `updates`."""
    x = a["input"]
    weight, bias = _shaped(a, _channels(x), "weight", "bias")
    if not a["training"]:
        mean, variance = _shaped(a, _channels(x), "running_mean", "running_var")
        scale = scale_and_shift(call("rsqrt", call("add", variance, a["eps"])), weight)
        shift = scale_and_shift(call("mul", call("neg", mean), scale), shift=bias)
        return rewrites.scaled_and_shifted(x, scale, shift)
    # One stage has no room for the parts of a concatenation beside the norm's own five tensors.
    x, axes = stored(x) if x.joins else x, [0, *range(2, x.rank)]
    mean, variance = reduce("mean", x, axes), reduce("var", x, axes)
    for name, now in (("running_mean", mean), ("running_var", reduce("var", x, axes, 1))):
        if running := a[name]:
            require(running.kind == "input" and not running.shared and running.constant)
            running.constant = False
            now, momentum = now.unreshaped, a["momentum"]
            before = reshape(running, now.shape)
            blend = call("add", call("mul", before, 1 - momentum.number), call("mul", now, momentum))
            updates.append(update(before, blend, now))
    return scale_and_shift(_normalised(x, mean, variance, a["eps"]), weight, bias)


def _geometry(a: Arguments, rank: int) -> ir.Geometry:
    window, padding, dilation = (
        per_axis(a.get(k, [1]), rank) for k in ("kernel_size", "padding", "dilation")
    )
    stride, ceil = per_axis(a["stride"] or window, rank), (1,) * a["ceil_mode"]
    return ir.Geometry((), window, stride, padding * any(padding), dilation * (max(dilation) > 1), ceil)


def _max_pool(rank: int, a: Arguments) -> Value:
    geometry = _geometry(a, rank)
    return pool("amax", a["self"], geometry, lambda x: rewrites.pooled_twice("amax", x, geometry))


def _avg_pool(rank: int, a: Arguments) -> Value:
    geometry, divisor = _geometry(a, rank), a.get("divisor_override")

    def rewrite(x: Value) -> Value | None:
        return rewrites.pooled_twice("mean", x, geometry) or rewrites.pooled_columns(x, geometry)

    if not divisor and not (geometry.padding and a["count_include_pad"]):
        return pool("mean", a["self"], geometry, rewrite)
    # A window that reaches past the padding is divided by less than its size.
    require(divisor or not geometry.ceil)
    return call("div", pool("sum", a["self"], geometry), divisor or math.prod(geometry.window))


def _global_pool(ops: Sequence[str], a: Arguments) -> list[Value]:
    require(set(a["output_size"]) == {1})
    return [reduce(op, a["self"], range(-len(a["output_size"]), 0)) for op in ops]


def norm(x: Value, order: float, dims: int | Sequence[int] | None) -> Value:
    require(order != 0)
    if math.isinf(order):
        return reduce("amax" if order > 0 else "amin", call("abs", x), dims)
    if order in (1, 2):
        total = reduce("sum", call("abs", x) if order == 1 else call("pow", x, 2), dims)
        return total if order == 1 else call("sqrt", total)
    return call("pow", reduce("sum", call("pow", call("abs", x), order), dims), 1 / order)


def _reduced(a: Arguments, losses: Value) -> Value:
    """torch numbers its reductions: none, mean, sum."""
    if not a["reduction"] or not losses.rank:
        return losses
    return reshape(reduce("mean" if a["reduction"] == 1 else "sum", losses, None), ())


def _gap(a: Arguments) -> Value:
    return call("sub", a["self"], a["target"])


def _huber(a: Arguments, delta: float, scale: float) -> Value:
    gap = call("abs", _gap(a))
    if not delta:
        return _reduced(a, gap)
    near, far = call("mul", call("pow", gap, 2), 0.5 * scale / delta), call("sub", gap, 0.5 * delta)
    is_near = call("lt", gap, delta)
    return _reduced(a, call("where", is_near, near, far if scale == 1 else call("mul", far, scale)))


def kl_div(a: Arguments) -> Value:
    x, target = a["self"], a["target"]
    if a["log_target"]:
        return _reduced(a, call("mul", call("exp", target), call("sub", target, x)))
    own = call("where", call("eq", target, 0), 0.0, call("mul", target, call("log", target)))
    return _reduced(a, call("sub", own, call("mul", target, x)))


def _binary(a: Arguments, log_yes: Value, log_no: Value) -> Value:
    yes = scale_and_shift(call("mul", a["target"], log_yes), a.get("pos_weight"))
    losses = call("neg", call("add", yes, call("mul", call("sub", 1, a["target"]), log_no)))
    return _reduced(a, scale_and_shift(losses, a["weight"]))


def log_sigmoid(x: Value) -> Value:
    return call("neg", call("softplus", call("neg", x), 1, 40))


def negative_likelihood(a: Arguments, logs: Value) -> Value:
    target, smoothing = a["target"], a["label_smoothing"].number if "label_smoothing" in a else 0
    require(logs.rank > 1 and not (a["weight"] and target.is_float))
    if target.is_float:
        spread = call("div", smoothing, logs.count(logs.shape[1:2]))
        soft = call("add", call("mul", target, 1 - smoothing), spread) if smoothing else target
        return _reduced(a, dropped(call("neg", reduce("sum", call("mul", logs, soft), 1)), axes_of(logs, 1)))
    labels = reshape(cast(target, "i64"), (logs.size(0), ONE, *logs.shape[2:]))
    classes, weight, counts = scores(logs, 1), a["weight"], call("ne", labels, a["ignore_index"])
    # Both come before the labels' weights, at which a GEMM's epilogue ends.
    picked, mean = classes.take(labels), smoothing and classes.mean(weight)
    own = weight and subscript(weight, [call("where", counts, labels, 0)])
    picked = scale_and_shift(picked, own)
    if smoothing:
        picked = call("add", call("mul", picked, 1 - smoothing), call("mul", mean, smoothing))
    losses = call("where", counts, call("neg", picked), 0.0)
    if a["reduction"] != 1:
        return _reduced(a, dropped(losses, axes_of(logs, 1)))
    counts = call("ne", labels, a["ignore_index"])
    counted = call("where", counts, own, 0.0) if own else cast(counts, "f32")
    return reshape(call("div", reduce("sum", losses, None), reduce("sum", counted, None)), ())


def _distance(a: Arguments, first: str, second: str) -> Value:
    return norm(call("add", call("sub", a[first], a[second]), a["eps"]), a["p"].number, -1)


def triplet_margin_loss(a: Arguments) -> Value:
    near, far = _distance(a, "anchor", "positive"), _distance(a, "anchor", "negative")
    far = call("min", far, _distance(a, "positive", "negative")) if a["swap"] else far
    return _reduced(a, dropped(call("max", call("sub", call("add", near, a["margin"]), far), 0.0), [-1]))


def cosine_similarity(a: Arguments) -> Value:
    x, y, dim = a["x1"], a["x2"], a["dim"]
    require(joined(x.shape, y.shape) == x.shape == y.shape)
    lengths = (call("max", norm(side, 2, dim), a["eps"]) for side in (x, y))
    return dropped(call("div", reduce("sum", call("mul", x, y), dim), call("mul", *lengths)), axes_of(x, dim))


LAYERS: dict[str, Callable[[Arguments], Any]] = {
    **{f.__name__: f for f in (layer_norm, rms_norm, group_norm, instance_norm, kl_div, triplet_margin_loss)},
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(_global_pool, ["mean"]) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_global_pool, ["amax", "argmax"]) for rank in (1, 2, 3)},
    "cosine_similarity": cosine_similarity,
    "pairwise_distance": lambda a: dropped(_distance(a, "x1", "x2"), [] if a["keepdim"] else [-1]),
    "mse_loss": lambda a: _reduced(a, call("pow", _gap(a), 2)),
    "l1_loss": lambda a: _reduced(a, call("abs", _gap(a))),
    "smooth_l1_loss": lambda a: _huber(a, a["beta"].number, 1),
    "huber_loss": lambda a: _huber(a, a["delta"].number, a["delta"].number),
    "binary_cross_entropy": lambda a: _binary(
        a,
        call("max", call("log", a["self"]), -100.0),
        call("max", call("log1p", call("neg", a["self"])), -100.0),
    ),
    "binary_cross_entropy_with_logits": lambda a: _binary(
        a, log_sigmoid(a["self"]), log_sigmoid(call("neg", a["self"]))
    ),
    "cross_entropy_loss": lambda a: negative_likelihood(
        a, reduce("log_softmax", a["self"], min(1, a["self"].rank - 1))
    ),
    "nll_loss_nd": lambda a: negative_likelihood(a, a["self"]),
}
