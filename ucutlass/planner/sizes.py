"""Symbolic sizes. Each has a value in two traces, at full and at small sizes, which shows how they relate."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from ucutlass.language import ir

Pair = tuple[int, int]


class Size:
    """Two axes share a size only if some op needs them equal. One that is `inferred` follows from others."""

    def __init__(self, pair: Pair, inferred: bool = False) -> None:
        self.pair, self.inferred = pair, inferred
        self._tied: Size | None = None
        # The scalar value that gives its length from other sizes, where an op has said so.
        self.rule: Any = None

    @property
    def root(self) -> "Size":
        size = self
        while size._tied:
            size = size._tied
        return size

    def tie(self, other: "Size") -> None:
        if self.root is not other.root and self.pair == other.pair:
            self.root.rule = self.root.rule or other.root.rule
            other.root._tied = self.root


ONE = Size((1, 1))
Shape = tuple[Size, ...]


def new_size(pair: Pair, inferred: bool = False) -> Size:
    return ONE if pair[0] == 1 else Size(pair, inferred)


def after_windows(shape: Shape, counts: Sequence[Callable[[int], int]]) -> Shape:
    """The spatial sizes of a pool's or a convolution's result. `counts` gives each from its input's size."""
    return tuple(new_size((f(size.pair[0]), f(size.pair[1]))) for f, size in zip(counts, shape, strict=True))


def volume(shape: Sequence[Size]) -> Pair:
    return math.prod(size.pair[0] for size in shape), math.prod(size.pair[1] for size in shape)


def padded(shape: Shape, rank: int) -> Shape:
    return (ONE,) * (rank - len(shape)) + shape


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size is not ONE)


def broadcast(*shapes: Shape, tie: bool = False) -> Shape | None:
    """None if the shapes do not fit. With `tie`, equal sizes that meet become one."""
    result = []
    for sizes in zip(*(padded(shape, max(map(len, shapes))) for shape in shapes), strict=True):
        first, *rest = without_ones(sizes) or (ONE,)
        for other in rest if tie else ():
            first.tie(other)
        if any(other.root is not first.root for other in rest):
            return None
        result.append(first.root)
    return tuple(result)


def matching_axes(first: Shape, second: Shape) -> list[tuple[list[int], list[int]]]:
    """For two shapes of the same elements: the smallest groups of axes that correspond."""
    left, right = ([axis for axis, size in enumerate(shape) if size is not ONE] for shape in (first, second))
    runs = []
    while left and right:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while (mine := volume([first[a] for a in ours])) != (other := volume([second[a] for a in theirs])):
            run, rest = (ours, left) if (mine < other and left) or not right else (theirs, right)
            if not rest:
                break
            run.append(rest.pop(0))
        runs.append((ours, theirs))
    return runs


def size_expression(value: int | float, counterpart: int | float, pairs: Mapping[str, Pair]) -> ir.Expr:
    """A literal, or the expression of named dimensions that gives it in both traces."""
    if value != counterpart and value and math.isfinite(value):
        for expression, here, there in _candidates(pairs):
            # A whole number may be the side of a square. It is another multiple of a root only by chance.
            is_exact = not isinstance(value, int) or isinstance(here, int) or here == value
            if is_exact and math.isclose(counterpart / value, there / here, rel_tol=1e-9):
                return _scaled(expression, value, here)
        for name, (here, there) in pairs.items():
            if isinstance(value, int) and here != there and value - here == counterpart - there:
                op = "add" if value > here else "sub"
                return ir.Call(op, (ir.Name(name), ir.Number(abs(value - here))))
    return ir.Number(value)


def _candidates(pairs: Mapping[str, tuple[int, int]]) -> Iterator[tuple[ir.Expr, float, float]]:
    """Candidate expressions, simplest first, each with its value in the two traces."""
    moved = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    for name, (here, there) in moved.items():
        root = ir.Call("sqrt", (ir.Name(name),))
        yield ir.Name(name), here, there
        yield root, math.sqrt(here), math.sqrt(there)
        yield ir.Call("div", (ir.Number(1), ir.Name(name))), 1 / here, 1 / there
        yield ir.Call("div", (ir.Number(1), root)), 1 / math.sqrt(here), 1 / math.sqrt(there)
    for count in (2, 3):
        for names in itertools.combinations(list(moved)[:12], count):
            heres, theres = zip(*(moved[name] for name in names), strict=True)
            yield multiplied(*map(ir.Name, names)), math.prod(heres), math.prod(theres)


def multiplied(*factors: ir.Expr) -> ir.Expr:
    return functools.reduce(lambda a, b: ir.Call("mul", (a, b)), factors)


def _scaled(expression: ir.Expr, value: int | float, unscaled: float) -> ir.Expr:
    if isinstance(value, int) and isinstance(unscaled, int):
        times, over = Fraction(value, unscaled).as_integer_ratio()
        expression = expression if times == 1 else multiplied(ir.Number(times), expression)
        return expression if over == 1 else ir.Call("div", (expression, ir.Number(over)))
    factor = float(f"{value / unscaled:.14g}")
    return expression if factor == 1 else multiplied(ir.Number(factor), expression)
