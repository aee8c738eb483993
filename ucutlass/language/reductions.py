"""The reductions and scans. As with the ops, everything that knows them reads this table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ucutlass.language.ops import IN_F64, OPS, POSITION, POSITION_ROW, PRODUCT_ROWS, Function, Op

# The accumulators of cuda/reducers.cuh, spread.cuh and f64.cuh, and their sizes in bytes.
STATES = {
    "Sum": 4,
    "SumF64": 8,
    "Product": 4,
    "Max": 4,
    "Min": 4,
    "Moments": 12,
    "Spread": 16,
    "Exponentials": 8,
    "ArgMax": 12,
    "ArgMin": 12,
    "Take": 4,
}


@dataclass(frozen=True)
class Reduction(Function):
    """`torch` is its meaning along the last axis. Those with the same `state` and operands share one.

    `cuda` reads the value from the finished state `s` of `count` elements. It `gives` one value for a "row",
    one for each "element" once the row is known, or a "scan". One that `nests` can be applied to its own
    partial results, and so end an epilogue. `neutral` is set for those that pool.
    """

    name: str
    state: str
    cuda: str
    torch: Callable[..., Any]
    flops: int = 1
    gives: str = "row"
    kind: str = "float"
    nests: bool = False
    neutral: float | None = None


def _variance(x: Any, correction: int) -> Any:
    return (x - x.mean(-1, True)).square().sum(-1, True) / max(x.shape[-1] - correction, 0)


def _take(x: Any, index: Any) -> Any:
    inside = index.clamp(0, x.shape[-1] - 1).expand(*x.shape[:-1], 1)
    return x.gather(-1, inside).masked_fill(inside != index, math.nan)


def _scan(name: str, state: str, first: float) -> Reduction:
    def meaning(x: Any, reverse: int, exclusive: int) -> Any:
        x = x.flip(-1) if reverse else x.clone()
        if exclusive:
            x = x.roll(1, -1)
            x[..., 0] = first
        return getattr(x, name)(-1).flip(-1) if reverse else getattr(x, name)(-1)

    flags = (("reverse", 0), ("exclusive", 0))
    return Reduction(name, state, "s.value", meaning, 6, "scan", constants=flags, literal=True)


_TABLE = (
    Reduction("sum", "Sum", "s.value", lambda x: x.sum(-1, True), nests=True, neutral=0),
    Reduction(
        "mean",
        "Sum",
        "divide(s.value, count)",
        lambda x: x.mean(-1, True),
        nests=True,
        neutral=0,
        exact="s.value / count",
    ),
    Reduction("prod", "Product", "s.value", lambda x: x.prod(-1, True), nests=True),
    Reduction("amax", "Max", "s.value", lambda x: x.amax(-1, True), nests=True, neutral=-math.inf),
    Reduction("amin", "Min", "s.value", lambda x: x.amin(-1, True), nests=True, neutral=math.inf),
    Reduction(
        "var",
        "Spread",
        "divide(s.squares, fmaxf(count - correction, 0.f))",
        _variance,
        8,
        constants=(("correction", 0),),
        literal=True,
        exact="s.squares / fmaxf(count - correction, 0.f)",
    ),
    Reduction("logsumexp", "Exponentials", "s.value", lambda x: x.logsumexp(-1, True), 10, nests=True),
    Reduction(
        "softmax", "Exponentials", "__expf(x - s.peak) * s.scale", lambda x: x.softmax(-1), 16, "element"
    ),
    Reduction(
        "safe_softmax",
        "Exponentials",
        "s.peak == -INFINITY ? 0.f : __expf(x - s.peak) * s.scale",
        lambda x: x.softmax(-1).masked_fill(x.amax(-1, True) == -math.inf, 0),
        17,
        "element",
    ),
    Reduction(
        "log_softmax", "Exponentials", "x - s.peak - s.shift", lambda x: x.log_softmax(-1), 12, "element"
    ),
    Reduction("argmax", "ArgMax", "s.index()", lambda x: x.argmax(-1, True), 6, kind="int", decides=1),
    Reduction("argmin", "ArgMin", "s.index()", lambda x: x.argmin(-1, True), 6, kind="int", decides=1),
    Reduction("take", "Take", "s.value", _take, 3, operands=2),
    _scan("cumsum", "Sum", 0),
    _scan("cumprod", "Product", 1),
)

REDUCTIONS = {row.name: row for row in _TABLE}
TAKING_F64 = (*IN_F64, "sum", "cumsum")
# Only a conv stage has these. Each reduces a window: of its input with weights, or of its result.
CONVOLVE, DEPTHWISE, POOLS = "convolve", "depthwise", ("max_pool", "avg_pool")
CONV_ROWS = {
    CONVOLVE: replace(REDUCTIONS["sum"], name=CONVOLVE, flops=0),
    DEPTHWISE: replace(REDUCTIONS["sum"], name=DEPTHWISE, flops=0, operands=2),
    **{name: replace(REDUCTIONS[op], name=name) for name, op in zip(POOLS, ("amax", "mean"), strict=True)},
}
FUNCTIONS: dict[str, Op | Reduction] = {
    **OPS,
    POSITION: POSITION_ROW,
    **REDUCTIONS,
    **CONV_ROWS,
    **PRODUCT_ROWS,
}
