"""Rearranges a norm after a convolution, so that the convolution's epilogue gives its statistics."""

from collections.abc import Sequence, Set
from dataclasses import replace

from ucutlass.language.ops import OPS
from ucutlass.language.reductions import FUNCTIONS, REDUCTIONS
from ucutlass.planner.algebra import Operand, call, reduce, reshape, scale_and_shift
from ucutlass.planner.conv_chains import (
    affine_chain,
    applied,
    bytes_of,
    instruction_seconds,
    is_conv,
    is_elementwise,
    producer,
    product_seconds,
    result_count,
    spatial,
    traffic_seconds,
)
from ucutlass.planner.conv_fusion import fits_one_box, is_tiling
from ucutlass.planner.editing import become, beside
from ucutlass.planner.groups import Grouping, loads_of, needed_by
from ucutlass.planner.matmuls import with_rewrite
from ucutlass.planner.sizes import ONE, Shape, volume
from ucutlass.planner.values import Value

# Of smaller planes, the statistics are not much smaller than the tensor.
SMALLEST_PLANE = 16
# The instructions that take an element through an epilogue and into its statistics.
STATISTICS_INSTRUCTIONS = 20
# A second run must save this share of the traffic's time, since the precision may be a slower one than tf32.
LEAST_SAVING = 0.2


def _merged(means: Value, variances: Value, axis: int) -> tuple[Value, Value, Value]:
    """The mean of equal parts, the distances of their own means from it, and the variance of all."""
    mean = reduce("mean", means, axis)
    gaps = call("sub", means, mean)
    return mean, gaps, reduce("mean", call("add", variances, call("mul", gaps, gaps)), axis)


def group_norm_by_planes(
    x: Value, groups: Shape, eps: Operand, affine: Sequence[Value | None]
) -> Value | None:
    """A group norm from the statistics of each plane, if a convolution can give those.

    `groups` are the images, the groups and the channels of each, and `affine` the weight and the bias.
    """
    if not producer(x) or volume(x.shape[2:])[0] < SMALLEST_PLANE or ONE in groups[1:]:
        return None
    planes = [reduce(op, x, spatial(x)) for op in ("mean", "var")]
    grouped = [reshape(each, groups) for each in planes]
    for each in grouped:
        # Ops would otherwise move before the reshape, and part the stage that merges the planes.
        each.shared = True
    _, gaps, variance = _merged(grouped[0], grouped[1], 2)
    weight, bias = (each and reshape(each, groups[1:]) for each in affine)
    inverse = call("rsqrt", call("add", variance, eps))
    # Without a weight, only the distances give the scale an element for each channel.
    scale = call("mul", inverse, weight) if weight else call("add", inverse, call("mul", gaps, 0.0))
    each_plane = (reshape(each, planes[0].shape) for each in (scale, scale_and_shift(gaps, scale, bias)))
    return scale_and_shift(call("sub", x, planes[0]), *each_plane)


def _statistics(grouping: Grouping, x: Value) -> list[Value]:
    return [user for user in dict.fromkeys(grouping.users.get(x, ())) if user.kind == "reduce"]


def _of_planes(grouping: Grouping, x: Value, op: str) -> Value:
    """The mean or the uncorrected variance of each plane, which the graph may have already."""
    alike = (each for each in _statistics(grouping, x) if each.op == op and each.axes == spatial(x))
    if not (found := next((each for each in alike if not any(n.number for n in each.args[1:])), None)):
        grouping.users[x].append(found := reduce(op, x, spatial(x)))
    return found


def _from_planes(grouping: Grouping, x: Value, conv: Value) -> None:
    """Takes a batch norm's statistics from those of the planes, since a stage has one set of axes."""
    axes = (-x.rank, *spatial(x))
    wide = [each for each in _statistics(grouping, x) if each.axes == axes and each.op in ("mean", "var")]
    if not wide:
        return
    means, variances = (_of_planes(grouping, x, op) for op in ("mean", "var"))
    mean, gaps, variance = _merged(means, variances, 0)
    for each in wide:
        if each.op == "mean":
            become(each, mean)
            gaps.args = (means, each)
        elif correction := each.args[1].number:
            count = result_count(conv, axes)
            freedom = call("max", call("sub", count, correction), 0.0)
            become(each, call("mul", variance, call("div", count, freedom)))
        else:
            become(each, variance)
            variance = each


def average_before_norm(grouping: Grouping, value: Value) -> bool:
    """A mean or an average pool of a norm is the norm of the averages, which the producer can take."""
    if value.op != "mean" or value.kind not in ("pool", "reduce") or (source := value.args[0]).rank < 3:
        return False
    axes = spatial(source) if value.kind == "reduce" else tuple(range(-len(value.geometry.window), 0))
    if (
        not axes
        or min(axes) < 2 - source.rank
        or (value.kind == "reduce" and not set(axes) <= set(value.axes))
    ):
        return False
    chain = affine_chain(source, axes)
    starts = (
        n for n, link in enumerate(chain) if any(s.op == "var" for s in _statistics(grouping, link.operand))
    )
    if (start := next(starts, None)) is None or not (conv := producer(x := chain[start].operand)):
        return False
    with beside(value):
        if value.kind == "pool":
            averaged = applied(chain[start:], replace(value, args=(x,), reshapes=[], concatenations=[]))
        else:
            averaged = applied(chain[start:], _of_planes(grouping, x, "mean"))
            others = [axis for axis in value.axes if axis not in axes]
            averaged = reduce("mean", averaged, others) if others else averaged
            _from_planes(grouping, x, conv)
        become(value, with_rewrite(averaged, "an average of a norm is the norm of the average"))
    return True


def _after(grouping: Grouping, value: Value) -> set[Value]:
    """The value, and the pointwise ops of its shape that follow it."""
    found, waiting = set[Value](), [value]
    while waiting:
        found.add(each := waiting.pop())
        users = (user for user in grouping.users[each] if user not in found and user.epoch == value.epoch)
        waiting += (user for user in users if is_elementwise(user) and user.shape == value.shape)
    return found


def _is_applied_by_convolutions(grouping: Grouping, x: Value, statistics: Set[Value]) -> bool:
    """Whether the norm goes into their prologues. Its input is then the one tensor that is written."""
    after = _after(grouping, x)
    readers = {user for each in after for user in grouping.users[each]} - after - statistics
    others = (load for load in loads_of([*after - {x}]) if load is not x and load.shape == x.shape)
    return all(map(is_conv, readers)) and grouping.roots.isdisjoint(after) and not any(others)


def _needs_a_map(grouping: Grouping, after: Set[Value]) -> bool:
    """Only a map numbers elements for a draw, or pools windows that overlap. It reads a stored result."""
    pools = (user for each in after for user in grouping.users[each] if user.kind == "pool")
    has_draw = any(arg.op in OPS and OPS[arg.op].draws for each in after for arg in each.args)
    return has_draw or not all(is_tiling(each.geometry) for each in pools)


def _pays_twice(conv: Value, chain: Sequence[Value]) -> bool:
    x, whole = (
        conv.args[0],
        [load for load in loads_of(chain) if load.shape == conv.shape and load not in conv.args],
    )
    each = STATISTICS_INSTRUCTIONS + sum(FUNCTIONS[v.op].flops for v in chain if v.op in FUNCTIONS)
    again = max(
        product_seconds(conv),
        traffic_seconds(sum(map(bytes_of, (x, *whole)))),
        instruction_seconds(each * volume(conv.shape)[0]),
    )
    return again < (1 - LEAST_SAVING) * traffic_seconds(2 * bytes_of(conv, x.dtype))


def _in_two_steps(softmax: Value) -> Value:
    """Rewrites a softmax or its logarithm in terms of the logsumexp, and returns that."""
    x = softmax.args[0]
    shifted = call("sub", x, total := reduce("logsumexp", x, softmax.axes))
    become(softmax, call("exp", shifted) if softmax.op == "softmax" else shifted)
    return total


def run_twice(grouping: Grouping, conv: Value) -> bool:
    """Gives a norm's statistics a copy of the convolution, where that costs less than storing its result."""
    after = _after(grouping, conv)
    reduced = (
        each
        for each in after
        if any(not fits_one_box(grouping, conv, s) for s in _statistics(grouping, each))
    )
    if not (x := min(reduced, key=lambda each: each.serial, default=None)):
        return False
    chain, statistics = needed_by([x], after), _statistics(grouping, x)
    readers = {user for each in chain for user in grouping.users[each]} - {*chain, *statistics}
    softmaxes = [each for each in statistics if each.op in ("softmax", "log_softmax")]
    is_whole = (REDUCTIONS[s.op].nests or s.op == "var" or s in softmaxes for s in statistics)
    is_alike = (
        all(is_whole)
        and len({s.axes for s in statistics}) == 1
        and set(spatial(x)) <= set(statistics[0].axes)
    )
    # Each reader must wait for the statistics, or the result is stored anyway.
    all_wait = all(
        reader in after and not set(statistics).isdisjoint(needed_by([reader])) for reader in readers
    )
    is_needed = softmaxes or (readers and not _is_applied_by_convolutions(grouping, x, set(statistics)))
    if not (is_alike and spatial(x) and all_wait and is_needed and grouping.roots.isdisjoint(chain)):
        return False
    if _needs_a_map(grouping, after) or not _pays_twice(conv, chain):
        return False
    copies: dict[Value, Value] = {}
    for each in chain:
        with beside(each):
            copies[each] = replace(
                each, args=tuple(copies.get(arg, arg) for arg in each.args), reshapes=[], concatenations=[]
            )
    with_rewrite(copies[conv], "a convolution runs twice, first for its statistics, and is never stored")
    for each in statistics:
        with beside(each):
            statistic = _in_two_steps(each) if each in softmaxes else each
        statistic.args = (copies[x], *statistic.args[1:])
    return True
