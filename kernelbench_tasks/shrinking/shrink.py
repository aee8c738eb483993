"""The same problem at small, ragged sizes that a CPU can run."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType

from kernelbench_tasks.problem import Problem
from kernelbench_tasks.shrinking.axes import AxesSearch, divided
from kernelbench_tasks.shrinking.shape_trace import Shape, ShapeTrace, shapes_of, size_pairs
from kernelbench_tasks.shrinking.size_constants import Axis, Prober, SizeConstant, Sizes, resized
from kernelbench_tasks.trace import trace
from ucutlass.errors import InputError
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_epilogue import WINDOWS
from ucutlass.language.kinds.recurrent import GATES
from ucutlass.language.layouts import RESHAPES
from ucutlass.planner.aten import MATMULS
from ucutlass.planner.sizes import size_expression

# What a CPU is asked to do at most: elements in one tensor, and multiply-adds in one call.
MAX_ELEMENTS = 1 << 26
MAX_WORK = 50 * 10**9

_SMALL_SIZE = 64
_SMALL_TENSOR = 1 << 17
_TARGET_TENSOR = 1 << 18
# Above these, small sizes shrink too: five axes of 64 make a billion elements.
_SLOW_TENSOR = 1 << 22
_SLOW_WORK = 4 * 10**9
# A deep model, of more than _SHALLOW matmuls, aims for this many multiply-adds, and elements in a tensor.
_DEEP_WORK = 3 * 10**8
_DEEP_TENSOR = 1 << 13
_SHALLOW, VERY_DEEP = 3, 10
_MATMUL_COUNTS = {
    "scaled_dot_product_attention": 2,
    **dict.fromkeys((*MATMULS, "conv", "conv_transpose"), 1),
    # There is one in each step.
    **dict.fromkeys(GATES, VERY_DEEP + 1),
}
# These take the size of their result as an argument.
_SIZED = {"slice", "narrow", "split", "split_with_sizes", "expand", "arange", "zeros", "ones", "full"}
# Each is a little past a multiple of 32, so that the last tile is partial.
_MATRIX_SIZES = (136, 200, 264, 168, 232, 296)
_SMALLEST_SIZE = 8
_FEW_IMAGES = 2
# The sides of an image that are tried, each with its step. Five halvings leave 2 of the first.
_IMAGE_SIDES = ((40, 8), (64, 32), (104, 8))
# The search is bounded by graph nodes traced rather than by time, so that its result is reproducible.
_NODE_BUDGET = 3000


_prober = lru_cache(maxsize=8)(Prober)


def _requests(prober: Prober, constants: Sequence[SizeConstant], wanted: Mapping[Axis, int]) -> Sizes:
    requests: Sizes = {}
    for (name, axis), size in wanted.items():
        shape = prober.shapes.get(name, ())
        if not -len(shape) <= axis < len(shape):
            continue
        setters = [constant for constant in constants if (name, axis % len(shape)) in constant.axes]
        if len(setters) == 1:
            constant = setters[0]
            request = min(math.ceil(size * constant.value / shape[axis]), constant.value)
            requests[constant.index] = max(request, requests.get(constant.index, 0))
    return requests


def _targets(prober: Prober, constants: Sequence[SizeConstant], requests: Sizes, limit: int) -> Sizes:
    """A target for each size constant: a small matrix's side, reduced while any tensor is too large."""
    ranked = sorted(constants, key=lambda constant: constant.value)
    targets = {k.index: min(size, k.value) for k, size in zip(ranked, itertools.cycle(_MATRIX_SIZES))}
    for name, shape in prober.shapes.items():
        setters = [constant for constant in constants for tensor, _ in constant.axes if tensor == name]
        movable = [constant.index for constant in setters if constant.index not in requests]
        while movable and math.prod(shape) * math.prod(targets[k.index] / k.value for k in setters) > limit:
            largest = max(movable, key=targets.__getitem__)
            if targets[largest] <= _SMALLEST_SIZE:
                break
            targets[largest] = max(targets[largest] * 7 // 8, _SMALLEST_SIZE)
    return targets | requests


def _ragged(value: int, target: int, taken: Collection[int], is_requested: bool, step: int = 8) -> int:
    """A size near `target` that leaves the same remainder by `step` as `value`, and is not above it."""
    first = target + (value - target) % step
    upwards = range(first, min(value, first + 8 * step, 2 * first) + 1, step)
    downwards = range(first - step, max(target // 2, _SMALLEST_SIZE), -step)
    for size in upwards if is_requested else [*upwards, *downwards]:
        if size not in taken and (size % 32 or step % 32 == 0 or (is_requested and size == target)):
            return size
    return first


def _changes(old: Sequence[Shape], new: Sequence[Shape]) -> set[tuple[int, int]]:
    return {pair for pair in size_pairs(old, new) if pair[0] != pair[1]}


def _is_expressible(prober: Prober, small: ShapeTrace, sizes: Sizes) -> bool:
    """Whether one program can serve both sizes, given that it learns sizes only from its tensors.

    A reshape can infer only one size, so either the number of heads or their width may shrink, but not both.
    """
    changed = {(prober.integers[index], size) for index, size in sizes.items()}
    seen: set[tuple[int, int]] = set()
    for old, new in zip(prober.full.steps, small.steps, strict=True):
        fresh = _changes(old.results, new.results) - seen
        seen |= fresh
        operands = {str(pair): pair for pair in _changes(old.operands, new.operands)}
        loose = {pair for pair in fresh if isinstance(size_expression(*pair, operands), ir.Number)}
        if len(loose) > 1 if old.op in RESHAPES else old.op in _SIZED and loose & changed:
            return False
        # A resampled length may also come from a factor, which torch applies in floats.
        if loose and "upsample" in old.op:
            return False
    return True


class _Search:
    """Keeps the best sizes found so far, and accepts a change only if the trace confirms it."""

    def __init__(self, prober: Prober, floor: int, elements: int, wanted: Mapping[Axis, int]) -> None:
        self.prober = prober
        self.constants = prober.constants(floor)
        self.requests = _requests(prober, self.constants, wanted)
        self.targets = _targets(prober, self.constants, self.requests, elements)
        self.max_tries = min(max(_NODE_BUDGET // len(prober.full.steps), 6), 80)
        self.tried: list[Sizes] = []
        self.sizes: Sizes = {}
        self.small = prober.full
        for step in (step for step in prober.full.steps if step.window in WINDOWS):
            self._drop_groups(step.groups, step.window)
        if not self._accept(self._distinct_sizes([[constant] for constant in self.constants])):
            self._shrink_equal_groups()

    def _drop_groups(self, count: int, width: int) -> None:
        """A group norm whose groups must keep their width shrinks by having fewer of them."""
        equal = [constant for constant in self.constants if constant.value == count * width]
        counts = [index for index, value in enumerate(self.prober.integers) if value == count]
        for columns, index in itertools.product([*([k] for k in equal), equal] if equal else [], counts):
            fewer = max(2, math.ceil(self._target(columns)[0] / width))
            fewer += (count - fewer) % max(1, 8 // width)
            if fewer < count and self._accept({index: fewer} | {k.index: fewer * width for k in columns}):
                self.constants = [constant for constant in self.constants if constant not in columns]
                return

    def _shrink_equal_groups(self) -> None:
        """Constants of equal value may have to stay equal, so they shrink together and are then separated."""
        values = sorted({constant.value for constant in self.constants}, reverse=True)
        equals = [[constant for constant in self.constants if constant.value == value] for value in values]
        if not self._accept(self._distinct_sizes(equals)):
            for group in equals:
                if not self._shrink_together(group) and len(group) > 1:
                    for constant in group:
                        self._accept(self._distinct_sizes([[constant]]))
            self._shrink_in_proportion()
        for group in equals:
            self._separate(group)

    def shrink_images(self, weights: Collection[str]) -> None:
        """A deep model's tries may be spent on its channels, although the sides of its images gain more."""
        unshrunk = (k for k in self.constants if k.axes and k.index not in self.sizes)
        sides = [k for k in unshrunk if all(axis > 1 and name not in weights for name, axis in k.axes)]
        self.max_tries = len(self.tried) + len(_IMAGE_SIDES)
        for side, step in _IMAGE_SIDES if self.small.work > _DEEP_WORK else ():
            if self._accept({k.index: min(_ragged(k.value, side, (), False, step), k.value) for k in sides}):
                return

    def _accept(self, change: Sizes) -> bool:
        merged = self.sizes | change
        sizes = {index: size for index, size in merged.items() if size != self.prober.integers[index]}
        if sizes == self.sizes:
            return True
        if sizes in self.tried or len(self.tried) >= self.max_tries:
            return False
        self.tried.append(sizes)
        shapes = self.prober.trace_at(sizes)
        is_shrunken = shapes and shapes.is_shrunken_from(self.prober.full)
        if not (shapes and is_shrunken and _is_expressible(self.prober, shapes, sizes)):
            return False
        self.sizes, self.small = sizes, shapes
        return True

    def _target(self, group: Sequence[SizeConstant]) -> tuple[int, bool]:
        """The size that the group aims for, and whether that size was requested."""
        requests = [self.requests[constant.index] for constant in group if constant.index in self.requests]
        return max(requests, default=min(self.targets[k.index] for k in group)), bool(requests)

    def _distinct_sizes(self, groups: Sequence[Sequence[SizeConstant]]) -> Sizes:
        """One size for each group, all different, which is what exposes a transposed weight."""
        change: Sizes = {}
        for group in sorted(groups, key=lambda group: not self._target(group)[1]):
            target, is_requested = self._target(group)
            size = _ragged(group[0].value, target, {*self.sizes.values(), *change.values()}, is_requested)
            change |= {constant.index: size for constant in group}
        return change

    def _shrink_together(self, group: Sequence[SizeConstant]) -> bool:
        value = group[0].value
        for number, size in enumerate(size for size in self._fallbacks(group) if size < value):
            change = {constant.index: size for constant in group}
            if self._accept(change) or (not number and self._accept(change | self._multiples(value, size))):
                return True
        return False

    def _multiples(self, value: int, size: int) -> Sizes:
        """The larger constants that would not shrink alone, such as the 512 * 7 * 7 of flattened channels."""
        stuck = (k for k in self.constants if k.index not in self.sizes and k.value > value)
        return {k.index: k.value // value * size for k in stuck if k.value % value == 0}

    def _fallbacks(self, group: Sequence[SizeConstant]) -> Iterator[int]:
        """Sizes that keep ever more of a value's divisors (heads, groups), and then larger ones."""
        value = group[0].value
        target, is_requested = self._target(group)
        fixed = {c for index, c in enumerate(self.prober.integers) if c > 1 and index not in self.sizes}
        steps = {16, 32} | {step for c in fixed for step in (math.lcm(c, 8), 8 * c)}
        yield _ragged(value, target, self.sizes.values(), is_requested)
        for step in sorted(step for step in steps if 8 < step < value and value % step == 0):
            yield _ragged(value, min(max(target, 2 * step), value), self.sizes.values(), is_requested, step)
        yield from (
            _ragged(value, size, (), is_requested) for size in (2 * target, 4 * target) if size < value
        )

    def _shrink_in_proportion(self) -> None:
        """For sizes tied by a ratio, such as the 4096 and the 3 * 4096 of a fused projection."""
        stuck = [constant for constant in self.constants if constant.index not in self.sizes]
        if len({constant.value for constant in stuck}) < 2:
            return
        unit = math.gcd(*(constant.value for constant in stuck))
        smallest = min(constant.value for constant in stuck)
        binding = [k for k in stuck if k.value == smallest or k.index in self.requests]
        needs = [self.targets[k.index] * unit // k.value for k in binding]
        for step in (8, 32):
            size = _ragged(unit, max(*needs, 1), (), False, step)
            if self._accept({constant.index: constant.value // unit * size for constant in stuck}):
                return

    def _separate(self, group: Sequence[SizeConstant]) -> None:
        """Gives constants that were equal by chance sizes of their own, singly or in pairs."""
        together = [constant for constant in group if constant.index in self.sizes]
        for count in (1, 2, 3):
            for part in itertools.combinations(together if len(together) <= 8 else [], count):
                if len(together) >= 2 * count and all(constant in together for constant in part):
                    rest = [constant for constant in together if constant not in part]
                    # The rest may have been held large only by a size requested for this part.
                    freed = self._target(part)[1] and self._target(rest) < self._target(part)
                    if self._accept(self._distinct_sizes([rest] if freed else [part])):
                        together = rest


def _few_images(prober: Prober, search: _Search, weights: Collection[str]) -> Sizes:
    """Shrinks a convolution's batch further, since it is slow on a CPU and the batch affects no alignment."""
    change = {
        constant.index: _FEW_IMAGES
        for constant in prober.constants(_FEW_IMAGES)
        if constant.axes and all(axis == 0 and name not in weights for name, axis in constant.axes)
    }
    fewer = prober.trace_at(search.sizes | change) if change else None
    return change if fewer and prober.full.same_computation(fewer) else {}


def fits_a_cpu(shapes: ShapeTrace) -> bool:
    return shapes.largest <= MAX_ELEMENTS and shapes.work <= MAX_WORK


def _shallow(prober: Prober, wanted: Mapping[Axis, int]) -> _Search:
    best = _Search(prober, _SMALL_SIZE, _TARGET_TENSOR, wanted)
    for elements in (_TARGET_TENSOR, _TARGET_TENSOR // 16):
        too_slow = best.small.largest > _SLOW_TENSOR or best.small.work > _SLOW_WORK
        # A caller that requested large sizes accepts a slow run, but not one past the limits.
        if not fits_a_cpu(best.small) or (too_slow and not best.requests):
            other = _Search(prober, _SMALLEST_SIZE, elements, wanted)
            best = min(best, other, key=lambda search: search.small.work)
    return best


def _deep(prober: Prober, wanted: Mapping[Axis, int], matmuls: int) -> _Search:
    """The shrunken model runs many times, so a requested size is used only if the model stays cheap.

    A very deep model is slow to trace, so it gets a single search.
    """
    if matmuls > VERY_DEEP:
        return _Search(prober, _SMALLEST_SIZE, _DEEP_TENSOR, {})
    best = _Search(prober, _SMALL_SIZE, _TARGET_TENSOR, wanted)
    for elements in (_DEEP_TENSOR, _DEEP_TENSOR // 8):
        if best.small.work > _DEEP_WORK or not fits_a_cpu(best.small):
            other = _Search(prober, _SMALLEST_SIZE, elements, {})
            best = min(best, other, key=lambda search: search.small.work)
    return best


def _search(prober: Prober, wanted: Mapping[Axis, int], matmuls: int) -> tuple[Sizes, ShapeTrace]:
    best = _deep(prober, wanted, matmuls) if matmuls > _SHALLOW else _shallow(prober, wanted)
    if not any(step.op.startswith("conv") for step in prober.full.steps):
        return best.sizes, best.small
    weights = prober.problem.model("meta").state_dict()
    if matmuls > VERY_DEEP:
        best.shrink_images(weights)
    sizes = best.sizes | _few_images(prober, best, weights)
    return sizes, prober.trace_at(sizes) or best.small


def _fast_search(exact: Prober, wanted: Mapping[Axis, int], matmuls: int) -> tuple[Sizes, ShapeTrace]:
    """Searches a deep model by meta runs, and by exports only if one export contradicts the result."""
    if matmuls > _SHALLOW:
        with contextlib.suppress(InputError):
            sizes, small = _search(_prober(exact.problem, meta_only=True), wanted, matmuls)
            if not fits_a_cpu(small):
                return sizes, small
            if exact.full.same_computation(small := shapes_of(trace(resized(exact.problem, sizes)))):
                return sizes, small
    return _search(exact, wanted, matmuls)


def _by_axes(exact: Prober, wanted: Mapping[Axis, int]) -> tuple[Sizes, ShapeTrace] | None:
    """For a definition. It searches by meta runs, and one export confirms the result."""

    def floats(sizes: Sizes) -> list[float]:
        return [x for x in resized(exact.problem, sizes).inputs("meta") if isinstance(x, float)]

    def is_valid(small: ShapeTrace, sizes: Sizes, keeps_remainders: bool = True) -> bool:
        fits = small.is_shrunken_from(prober.full, keeps_remainders) and _is_expressible(prober, small, sizes)
        # A plan holds for exactly one value of a float argument, so that must not follow a size.
        return fits and (not given or floats(sizes) == given)

    with contextlib.suppress(InputError):
        prober, given = _prober(exact.problem, meta_only=True), floats({})
        search = AxesSearch(prober, wanted, is_valid)
        sizes = search.sizes
        if not fits_a_cpu(search.small) or (search.is_slow and not search.requests):
            sizes = divided(prober, sizes, lambda small, sizes: is_valid(small, sizes, False))
        small = shapes_of(trace(resized(exact.problem, sizes)))
        if fits_a_cpu(small) and exact.full.same_computation(small):
            return sizes, small
    return None


def shrink(problem: Problem, wanted: Mapping[Axis, int] = MappingProxyType({})) -> Problem:
    """The problem with its sizes reduced. Ops, scalars and each size's remainder by 8 stay as they are.

    `wanted` asks for sizes by (argument name or state_dict key, axis). Each is rounded up to keep its
    remainder and to differ from the others.
    """
    prober = _prober(problem)
    if prober.full.largest <= _SMALL_TENSOR:
        return problem
    matmuls = sum(_MATMUL_COUNTS.get(step.op.rstrip("123d"), 0) for step in prober.full.steps)
    found = None if problem.workload is None else _by_axes(prober, wanted)
    sizes, small = found or _fast_search(prober, wanted, matmuls)
    if not fits_a_cpu(small):
        raise InputError(
            f"{problem.path} does not shrink enough to be checked on a CPU: it keeps a tensor of "
            f"{small.largest:,} elements and about {small.work:.0e} multiply-adds; "
            f"the limits are {MAX_ELEMENTS:,} and {MAX_WORK:.0e}",
            "choose smaller sizes with --set NAME=VALUE",
        )
    return resized(problem, sizes)
