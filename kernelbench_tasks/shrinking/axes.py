"""Shrinks a definition, whose axes are constants of their own and are often repeated as literals in `run`.

The sizes that must change together are read from the trace: 4096 is 32 heads of 128 if a reshape says so.
"""

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from kernelbench_tasks.loading import source
from kernelbench_tasks.shrinking.shape_trace import Shape, ShapeTrace, size_pairs
from kernelbench_tasks.shrinking.size_constants import Axis, Prober, Sizes
from ucutlass.language.layouts import RESHAPES
from ucutlass.planner.sizes import matching_axes, new_size

# Sizes keep their remainder by this, and one that is not larger stays as it is.
STEP = 8
# The elements that a tensor aims for, the longest side, and the most that a model may need to divide a size.
_TENSOR, _SIDE, _ALIGNED = 1 << 16, 136, 128
# The elements of a tensor and the multiply-adds above which sizes are divided further, and where that stops.
_SLOW, _QUICK = (1 << 24, 2 * 10**10), (1 << 21, 10**9)
_MOST_DIVISIONS = 100
_PROPORTIONAL = (
    "cat",
    "slice",
    "narrow",
    "split",
    "split_with_sizes",
    "chunk",
    "repeat",
    "repeat_interleave",
)


def _named(tree: ast.Module) -> Iterator[int]:
    """The indices of the constants that the module itself assigns to a name."""
    index = 0
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
            yield from [index] * (type(statement.value.value) is int)
        index += len(source.resize(ast.Module([statement], []), {}))


def _products(trace: ShapeTrace) -> set[tuple[int, Shape]]:
    """Each size that a reshape splits or makes, with its factors."""
    found = set()
    for step in (step for step in trace.steps if step.op in RESHAPES):
        shapes = step.operands[0], step.results[0]
        for run in matching_axes(*(tuple(new_size((n, n)) for n in shape) for shape in shapes)):
            whole, factors = sorted(
                ([s[a] for a in axes] for s, axes in zip(shapes, run, strict=True)), key=len
            )
            if len(whole) == 1 < len(factors):
                found.add((whole[0], tuple(factors)))
    return found


def _parts(trace: ShapeTrace) -> list[set[int]]:
    """The lengths of an axis before and after it is cut, joined or strided, where all could shrink alike."""
    found = []
    for step in (step for step in trace.steps if step.op in _PROPORTIONAL):
        shapes = (shape for shape in (*step.operands, *step.results) if len(shape) == len(step.results[0]))
        found += [set(sizes) - {0} for sizes in zip(*shapes, strict=True) if math.gcd(*sizes) > STEP]
    for step in (step for step in trace.steps if step.op.startswith("conv")):
        lengths = zip(step.operands[0][2:], step.results[0][2:], strict=False)
        found += [set(sizes) for sizes in lengths if math.gcd(*sizes) > STEP]
    return found


def _family(seed: int, trace: ShapeTrace, parts: Sequence[set[int]]) -> dict[int, int]:
    """The sizes that follow the seed, each with the power of the seed's factor that it shrinks by."""
    powers, products = {seed: 1}, sorted(_products(trace))
    for _ in range(4):
        for sizes in parts:
            if power := max(powers.get(size, 0) for size in sizes):
                powers = dict.fromkeys(sizes, power) | powers
        for whole, factors in products:
            if whole != seed and (power := sum(powers.get(factor, 0) for factor in factors)):
                powers[whole] = max(power, powers.get(whole, 0))
    return powers


def _exceeds(trace: ShapeTrace, limits: tuple[int, int]) -> bool:
    return trace.largest > limits[0] or trace.work > limits[1]


class AxesSearch:
    """Tries each axis alone, and then each size together with those that follow it."""

    def __init__(
        self, prober: Prober, wanted: Mapping[Axis, int], is_valid: Callable[[ShapeTrace, Sizes], bool]
    ) -> None:
        self.prober, self.is_valid = prober, is_valid
        self.sizes: Sizes = {}
        self.small = prober.full
        self.requests: dict[int, int] = {}
        for (name, axis), size in wanted.items():
            if -len(shape := prober.shapes.get(name, ())) <= axis < len(shape):
                self.requests[shape[axis]] = max(size, self.requests.get(shape[axis], 0))
        values = prober.integers
        # A GEMM is built for one length of the groups that share a scale.
        groups = {factors[-1] for _, factors in _products(prober.full)}.intersection(prober.group_lengths())
        for index in (index for index in _named(prober.problem.tree()) if values[index] > STEP):
            if values[index] not in groups:
                self._shrink([index], {values[index]: 1})
        for seed in sorted(
            {size for shape in self.small.shapes for size in shape if size > STEP}, reverse=True
        ):
            if not any(seed in shape for shape in self.small.shapes):
                continue
            is_product = any(whole == seed for whole, _ in _products(self.small))
            # A size may equal a part or a product of the seed by chance.
            families = [
                _family(seed, self.small, _parts(self.small)),
                _family(seed, self.small, []),
                {seed: 1},
            ]
            for at, family in enumerate(families[: 3 - is_product]):
                indices = [
                    index for index, value in enumerate(values) if value in family and index not in self.sizes
                ]
                is_new = indices and family not in families[:at] and groups.isdisjoint(family)
                if is_new and self._shrink(indices, family):
                    break

    @property
    def is_slow(self) -> bool:
        return _exceeds(self.small, _SLOW)

    def _target(self, size: int) -> int:
        """What is requested, or else a side of the smallest cube that the size is an axis of.

        A size that shows only as a factor, such as a number of blocks, aims for as little as it can.
        """
        sides = [_SIDE] if any(size in shape for shape in self.prober.shapes.values()) else [2]
        for shape in (shape for shape in self.prober.full.shapes if size in shape and 0 not in shape):
            large = [each for each in shape if each > STEP]
            sides.append(round((_TENSOR * math.prod(large) / math.prod(shape)) ** (1 / max(len(large), 1))))
        return self.requests.get(size, min(sides))

    def _units(self, family: Mapping[int, int], unit: int) -> Iterator[int]:
        """Values for the family's common divisor: a ragged one, and then ones that keep more factors."""
        needs = {size: unit * (self._target(size) / size) ** (1 / power) for size, power in family.items()}
        least = math.ceil(max((needs[n] for n in family if n in self.requests), default=min(needs.values())))
        taken = {size for shape in self.small.shapes for size in shape if size > STEP}
        steps = sorted({max(STEP, math.gcd(unit, unit // 2, most)) for most in (STEP, 2 * STEP, _ALIGNED)})
        # A size that is padded to whole windows keeps its padding.
        cuts = _products(self.small)
        steps += sorted({math.lcm(STEP, n[-1]) for whole, n in cuts if 0 < whole - unit < n[-1] <= _ALIGNED})
        for step in steps:
            first = max(least, 2 * step if step == _ALIGNED else 2)
            options = [n for n in range(first, min(unit, first + 8 * step)) if (unit - n) % step == 0]
            distinct = (n for n in options if n not in taken and (n % 32 or step > STEP or n == least))
            yield from [next(distinct, options[0])] if options else []

    def _shrink(self, indices: Sequence[int], family: Mapping[int, int]) -> bool:
        values, unit = self.prober.integers, math.gcd(*family)
        for new in self._units(family, unit):
            change = {
                index: values[index] * Fraction(new, unit) ** family[values[index]] for index in indices
            }
            sizes = self.sizes | {index: int(size) for index, size in change.items()}
            small = self.prober.trace_at(sizes)
            if small and small.shapes == self.small.shapes:
                break
            if small and self.is_valid(small, sizes):
                self.sizes, self.small = sizes, small
                return True
        return False


def _tied(
    trace: ShapeTrace, values: Sequence[int], names: Sequence[tuple[int, ...]]
) -> Iterator[tuple[int, ...]]:
    """Sets of constants that may have to shrink together.

    Those of one name come first, since a name tells apart two sizes that are equal by chance.
    """
    yield from names
    for whole, factors in sorted(_products(trace)):
        yield from (a + b for a in names for b in names if whole == values[a[0]] and values[b[0]] in factors)
    for seed in sorted({size for shape in trace.shapes for size in shape if size >= 4}, reverse=True):
        for parts in (_parts(trace), []):
            family = _family(seed, trace, parts)
            yield tuple(index for index, value in enumerate(values) if value in family)


def divided(prober: Prober, sizes: Sizes, is_valid: Callable[[ShapeTrace, Sizes], bool]) -> Sizes:
    """For a problem that is still slow: divides its sizes in turn by small primes, until it is quick."""

    def groups(trace: ShapeTrace) -> Iterator[int]:
        for old, new in zip(prober.full.steps, trace.steps, strict=True):
            is_split = old.op in RESHAPES and old.operands[0][-1:] > old.results[0][-1:] > ()
            if is_split and old.results[0][-1] in lengths:
                yield new.results[0][-1]

    def is_progress(trace: ShapeTrace) -> bool:
        grows = any(new > old for old, new in size_pairs(small.shapes, trace.shapes))
        return trace.work < small.work and not grows and [*groups(trace)] == [*groups(prober.full)]

    names, lengths = source.namesakes(prober.problem.tree()), prober.group_lengths()
    small, tries = prober.trace_at(sizes) or prober.full, 0
    stuck: set[tuple[int, ...]] = {()}
    while _exceeds(small, _QUICK) and tries < _MOST_DIVISIONS:
        values = [sizes.get(index, value) for index, value in enumerate(prober.integers)]
        if not (
            untried := [each for each in dict.fromkeys(_tied(small, values, names)) if each not in stuck]
        ):
            break
        for indices in untried:
            stuck.add(indices)
            unit = math.gcd(*(values[index] for index in indices))
            for prime in (prime for prime in (2, 3, 5, 7) if unit % prime == 0 and unit > prime):
                if tries >= _MOST_DIVISIONS or not _exceeds(small, _QUICK):
                    return sizes
                tries += 1
                fewer = sizes | {index: values[index] // prime for index in indices}
                trace = prober.trace_at(fewer)
                if trace and is_valid(trace, fewer) and is_progress(trace):
                    sizes, small = fewer, trace
                    values = [sizes.get(index, value) for index, value in enumerate(values)]
                    stuck.remove(indices)
                    break
    return sizes
