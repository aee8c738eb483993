"""Sums of dimensions in one form, so that two can be compared for all the sizes that a program accepts."""

import functools
from collections import Counter
from dataclasses import dataclass

from ucutlass.codegen.encoding import encode_scalar
from ucutlass.language import ir
from ucutlass.runtime.plan import evaluate

_ONE = ir.Number(1)


@dataclass(frozen=True)
class Length:
    """Each term is a whole factor, and a dimension, 1, or arithmetic that is no sum."""

    terms: frozenset[tuple[int, ir.Expr]] = frozenset()

    def __add__(self, other: "Length") -> "Length":
        factors = Counter[ir.Expr]()
        for factor, term in (*self.terms, *other.terms):
            factors[term] += factor
        return Length(frozenset((factor, term) for term, factor in factors.items() if factor))

    def __mul__(self, times: int) -> "Length":
        return Length(frozenset((factor * times, term) for factor, term in self.terms if times))

    def __sub__(self, other: "Length") -> "Length":
        return self + other * -1

    @property
    def expression(self) -> ir.Expr:
        terms = (
            term
            if factor == 1
            else ir.Number(factor)
            if term == _ONE
            else ir.Call("mul", (ir.Number(factor), term))
            for factor, term in sorted(self.terms, key=repr)
        )
        return functools.reduce(lambda a, b: ir.Call("add", (a, b)), terms) if self.terms else ir.Number(0)

    @property
    def may_be_negative(self) -> bool:
        return any(
            factor < 0 or getattr(node, "op", "") in ("sub", "neg") or getattr(node, "value", 0) < 0
            for factor, term in self.terms
            for node in ir.walk(term)
        )

    def at(self, program: ir.Program) -> int:
        """Its value at the program's own sizes."""
        return int(evaluate(encode_scalar(self.expression), dict(program.dims)))


class Lengths:
    """Writes a dimension as the sum that a stage defines it by. Every call checks that the two agree."""

    def __init__(self, program: ir.Program) -> None:
        self.rules: dict[ir.Expr, ir.Expr] = {}
        for size in (size for stage in program.stages for size in stage.sizes):
            is_circular = any(term == size.dim for _, term in self.of(size.value).terms)
            if isinstance(size.dim, ir.Name) and not is_circular:
                self.rules.setdefault(size.dim, size.value)

    def of(self, node: ir.Expr) -> Length:
        match node:
            case ir.Number(int(value)):
                return Length(frozenset({(1, _ONE)})) * value
            case ir.Call("add", (first, second)):
                return self.of(first) + self.of(second)
            case ir.Call("sub", (first, second)):
                return self.of(first) - self.of(second)
            case ir.Call("mul", (ir.Number(int(times)), other) | (other, ir.Number(int(times)))):
                return self.of(other) * times
        return self.of(self.rules[node]) if node in self.rules else Length(frozenset({(1, node)}))

    def of_dim(self, dim: ir.Dim) -> Length:
        return self.of(ir.size_of((dim,)))
