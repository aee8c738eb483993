"""Random numbers, which each stage computes from one seed and the numbers of its elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ucutlass.language import ir
from ucutlass.language.ops import NORMAL_DRAWS, SEEDS, UNIFORM_DRAWS
from ucutlass.planner.algebra import call, cast, element_numbers, joined, require, reshape
from ucutlass.planner.sizes import ONE
from ucutlass.planner.values import Given, Value
from ucutlass.reference.draws import largest_below


def _seed(like: Value) -> Value:
    drawing: Any = ((SEEDS, []), {"device": torch.device("meta")})
    like.clock.seeds.append(seed := Value(like.clock, "aten", "randint.default", (), (), "i64", call=drawing))
    return seed


def _dropout(a: Given, masked_axes: int | None = None) -> Value:
    """Only the first `masked_axes` get draws of their own, so two of them drop whole channels."""
    x, p = a.get("input") or a["self"], a["p"]
    if not a["train"] or p.number == 0:
        return x
    require(x.is_float and x.rank and 0 < p.number < 1 and len(set(p.literal)) == 1)
    seed, drawn = _seed(x), x.shape[:masked_axes]
    numbers = element_numbers(x, (*drawn, *(ONE,) * (x.rank - len(drawn))))
    return call("mul", call("mul", x, call("keeps", seed, numbers, p)), 1 / (1 - p.number))


def _drawn(op: str, a: Given) -> Value:
    """A generator of the model's own is PyTorch's to draw from."""
    require(a.get("generator") is None and a.dtype in ("f32", "f16", "bf16"))
    shape = joined(a["self"].shape, a["shape"]) if "self" in a else a["shape"]
    return call(op, _seed(a.anchor), element_numbers(a.anchor, shape))


def _normal(a: Given) -> Value:
    value = _drawn("draw_normal", a)
    if "std" in a and a["std"].literal != (1, 1):
        require(a["std"].number >= 0)
        value = call("mul", value, a["std"])
    if "mean" in a and a["mean"].literal != (0, 0):
        value = call("add", value, a["mean"])
    return reshape(value, a["shape"])


def _uniform(a: Given) -> Value:
    low, high = a.get("from") or a.anchor.scalar(0), a.get("to") or a.anchor.scalar(1)
    require(low.number < high.number and all(len(set(end.literal or ())) == 1 for end in (low, high)))
    value = _drawn("draw_uniform", a)
    if (ends := (low.number, high.number)) != (0, 1):
        value = call("add", call("mul", value, high.number - low.number), low)
    if ends != (0, 1) or a.dtype != "f32":
        value = cast(value, a.dtype)
        inside = largest_below(high.number, getattr(torch, ir.DTYPES[a.dtype].torch))
        value = call("where", call("ge", value, high), inside, value)
    return reshape(value, a["shape"])


DRAWS: dict[str, Callable[[Given], Value]] = {
    "dropout": _dropout,
    "feature_dropout": partial(_dropout, masked_axes=2),
    **dict.fromkeys(NORMAL_DRAWS, _normal),
    **dict.fromkeys(UNIFORM_DRAWS, _uniform),
}
