"""Recognises a map stage that only concatenates, and writes the stage that stores one of its parts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ucutlass.compiler.lengths import Length, Lengths
from ucutlass.language import ir
from ucutlass.language.kinds.map import MapStage, Output, helper_map
from ucutlass.language.ops import INDEX, OPS, POSITION
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import Shape, Term, is_whole_scalar, padded, reachable


class Part(NamedTuple):
    """The `length` elements from `start` on have the value `term`. That may be just the tensor `source`."""

    start: Length
    length: Length
    term: Term
    source: str = ""


class Concatenation(NamedTuple):
    """Its `parts` follow each other along `axis`, which counts from the end, and fill its `length`."""

    stage: MapStage
    axis: int
    length: Length
    parts: tuple[Part, ...]

    @property
    def type(self) -> ir.TensorType:
        return self.stage.outputs[0].type

    def shape_with(self, dim: ir.Dim, shape: Shape | None = None) -> Shape:
        """Its own shape, or the given one, with another dimension along the axis."""
        shape = self.type.shape if shape is None else shape
        return (*shape[: self.axis], dim, *shape[self.axis :][1:])

    def varies(self, term: Term) -> bool:
        return padded(term.shape, len(self.type.shape))[self.axis] != 1

    def stage_of(self, part: Part, name: str, dim: str, typed: Typed) -> MapStage:
        """The map that stores a part as the tensor `name`. It defines `dim` as the part's length."""
        term = self._alone(part, dim)
        if part.source:
            term = Term("load", (), typed.types[part.source].shape, part.term.kind, part.source)
        output = Output(name, replace(self.type, shape=term.shape), term)
        stage = helper_map(output, replace(term, name=self.stage.node.source.name), self.stage.node)
        sizes = (ir.Size(ir.Name(dim), part.length.expression),)
        return replace(stage, node=replace(stage.node, sizes=sizes))

    def _alone(self, part: Part, dim: str) -> Term:
        """The part's value as a term whose positions count from the part's start."""
        start, new = Term("scalar", kind="int", scalar=part.start.expression), dict[Term, Term]()
        for term in reachable([part.term]):
            shape = self.shape_with(dim, term.shape) if self.varies(term) else term.shape
            new[term] = replace(term, args=tuple(new[arg] for arg in term.args), shape=shape)
            if term.op == POSITION and self.varies(term):
                new[term] = Term("add", (new[term], start), shape, "int")
        value, shape = new[part.term], self.shape_with(dim)
        # As in a map's result, max(v, v) repeats a value to fill a shape.
        return value if value.shape == shape else Term("max", (value, value), shape, value.kind)


def _choice(term: Term) -> tuple[Term, ir.Expr, Term, Term] | None:
    """For a choice by position: the position, where it changes, and the values before and from there on."""
    if term.op != "where" or term.args[0].op not in ("lt", "ge"):
        return None
    test, *values = term.args
    position, cut = test.args
    if position.op != POSITION or cut.op != "scalar" or not is_whole_scalar(cut.scalar):
        return None
    before, after = values if test.op == "lt" else values[::-1]
    return position, cut.scalar, before, after


def _parts(term: Term, position: Term, start: Length, end: Length, lengths: Lengths) -> Iterator[Part]:
    if (choice := _choice(term)) and choice[0].shape == position.shape:
        cut = lengths.of(choice[1])
        if not ((cut - start).may_be_negative or (end - cut).may_be_negative):
            yield from _parts(choice[2], position, start, cut, lengths)
            yield from _parts(choice[3], position, cut, end, lengths)
            return
    yield Part(start, end - start, term)


def _start_of(index: Term, position: Term, lengths: Lengths) -> Length | None:
    """The position at which the index is 0, if it is that position less a length."""
    if index.op == "sub" and index.args[1].op == "scalar":
        start = _start_of(index.args[0], position, lengths)
        return start and start + lengths.of(index.args[1].scalar)
    return Length() if (index.op, index.shape) == (POSITION, position.shape) else None


def _source(whole: Concatenation, part: Part, position: Term, typed: Typed, lengths: Lengths) -> str:
    term, rank = part.term, len(whole.type.shape)
    if not term.reads or len(shape := typed.types[term.name].shape) != rank:
        return ""
    if shape != whole.shape_with(shape[whole.axis]) or lengths.of_dim(shape[whole.axis]) != part.length:
        return ""
    if term.op != INDEX:
        return term.name
    are_own = term.axes == tuple(None if axis == whole.axis else axis for axis in range(-rank, 0))
    return term.name * (are_own and _start_of(term.indices[0], position, lengths) == part.start)


def _can_be_cut(whole: Concatenation, term: Term) -> bool:
    """Whether a stage of one part can compute it. An index is checked also where its value is discarded."""
    if term.op in OPS and OPS[term.op].positional:
        return False
    follows = term.op == "load" or whole.axis in term.axes
    return not ((follows and whole.varies(term)) or any(index.is_checked for index in term.indices))


def concatenation_of(stage: TypedStage, typed: Typed, lengths: Lengths) -> Concatenation | None:
    if not isinstance(stage, MapStage) or stage.node.stores_more or stage.reductions:
        return None
    (output,), sizes = stage.outputs, stage.node.sizes
    if not (choice := _choice(output.term)) or (position := choice[0]).shape[0] == 1:
        return None
    # On its own, a part that is a number would be stored as a float.
    if 0 in typed.program.sizes(stage.domain) or any(term.is_f64 for term in stage.terms):
        return None
    total = ir.size_of(position.shape[:1])
    if any(size.dim != total for size in sizes) or sizes[1:]:
        return None
    length = lengths.of(sizes[0].value if sizes else total)
    parts = tuple(_parts(output.term, position, Length(), length, lengths))
    whole = Concatenation(stage, -len(position.shape), length, parts)
    are_filled = len(parts) > 1 and all(part.length.at(typed.program) > 0 for part in parts)
    if not (are_filled and all(_can_be_cut(whole, term) for term in stage.terms)):
        return None
    sources = (part._replace(source=_source(whole, part, position, typed, lengths)) for part in parts)
    return whole._replace(parts=tuple(sources))
