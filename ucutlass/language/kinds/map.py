"""The map stage: pointwise ops, reductions, scans and pools over the elements of tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.names import stores
from ucutlass.language.ops import POSITION, STORE_SUM, TO_F64
from ucutlass.language.reductions import REDUCTIONS
from ucutlass.language.scope import Scope, axes_of, check_store, example_dims, without
from ucutlass.language.stages import GemmShape, Kind, Sizes, TypedStage, volume
from ucutlass.language.terms import MAX_WIDE_TENSORS, Shape, Term, broadcast, padded, reachable, show

_LATER = "do it in a map stage of its own"
# The elements under one window must fit in shared memory, beside its results.
MAX_WINDOW = 8192
MAX_RESULTS = 8
# What every target adds atomically.
SUMMED_DTYPES = ("f32", "i32", "i64")


@dataclass(frozen=True)
class Map(ir.Stage):
    kind = "map"
    source: ir.Name

    @property
    def head(self) -> str:
        return f"map({self.source.name})"


class Output(NamedTuple):
    name: str
    type: ir.TensorType
    term: Term
    in_place: bool = False


class Window(NamedTuple):
    """One axis of a pooling window."""

    size: int
    stride: int
    padding: int
    dilation: int
    ceil: bool

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """How many windows fit. As in torch, none starts in the far padding."""
        reach = length + 2 * self.padding - self.extent + (self.stride - 1) * self.ceil
        return min(reach, length + self.padding - 1) // self.stride + 1


@dataclass(frozen=True)
class MapStage(TypedStage):
    """It visits each element of `domain` and reduces over `axes`, or pools it into `pooled`."""

    node: Map
    domain: Shape
    outputs: tuple[Output, ...]
    axes: tuple[int, ...] = ()
    windows: tuple[Window, ...] = ()
    pooled: Shape = ()
    # It multiplies no matrices.
    flops = 0
    reduced_dims = ()

    @property
    def loads(self) -> list[Term]:
        """The tensors that it reads whole, and not through a subscript."""
        return [term for term in self.terms if term.op == "load"]

    @property
    def aliases(self) -> dict[str, str]:
        steps = self.node.steps
        return {self.name: self.updates[-1]} if steps and stores(steps[-1]) else {}

    @property
    def values(self) -> dict[str, Term]:
        return {output.name: output.term for output in self.outputs}

    def with_terms(self, new: Mapping[Term, Term]) -> Self:
        return replace(self, outputs=tuple(each._replace(term=new[each.term]) for each in self.outputs))

    @property
    def reductions(self) -> list[Term]:
        return [term for term in self.terms if term.reduction]

    @property
    def scan(self) -> Term | None:
        return next((term for term in self.terms if term.reduction and term.reduction.gives == "scan"), None)

    @cached_property
    def level(self) -> dict[Term, int]:
        """For each term, the passes over a row that must end before it is known."""
        levels: dict[Term, int] = {}
        for term in self.terms:
            levels[term] = max((levels[arg] for arg in term.args), default=0) + bool(term.reduction)
        return levels

    def varies(self, shape: Shape) -> bool:
        """Whether a value of this shape changes along a row. Without a reduction, all is one row."""
        whole = padded(shape, len(self.domain))
        return any(whole[axis] != 1 for axis in self.axes or range(len(whole)))

    def as_gemm(self, sizes: Sizes) -> GemmShape:
        return GemmShape(1, volume(self.domain, sizes), 1, 0)

    @property
    def derives_sizes(self) -> bool:
        return bool(self.windows or self.node.sizes)

    @property
    def indexed_dims(self) -> Shape:
        takes = any(term.op == "take" for term in self.terms)
        return tuple(self.domain[axis] for axis in self.axes) * takes


def helper_map(output: Output, source: Term, at: ir.Located, axes: tuple[int, ...] = ()) -> MapStage:
    """A map stage that the compiler adds for the statement `at`, such as a copy into another layout."""
    node = Map((ir.Result(output.name),), ir.Name(source.name), span=at.span)
    return MapStage(node, output.type.dtype, None, source.shape, (output,), axes)


def windows_of(stage: Map, rank: int) -> tuple[Window, ...]:
    given, count = stage.geometry, len(stage.geometry.window)
    if given.extra or given.groups:
        raise ProgramError("only a convolution has this option", "remove it", stage.where("extra", "groups"))
    if not count:
        if given != ir.Geometry(given.along):
            span = stage.where("stride", "padding", "dilation", "ceil")
            raise ProgramError("there is no window", "add .window(…)", span)
        return ()
    parts = (given.window, given.stride or given.window, given.padding or (0,), given.dilation or (1,))
    if given.along or count > min(rank, 3) or any(len(part) not in (1, count) for part in parts):
        hint = "give 1 to 3 sizes, as many strides, paddings and dilations, and no .along"
        raise ProgramError(f"this window does not fit {rank} axes", hint, stage.where("window"))
    axes = zip(*(part * (count // len(part)) for part in parts), strict=True)
    windows = tuple(Window(size, step, pad, gap, any(given.ceil)) for size, step, pad, gap in axes)
    for window in windows:
        steps = (window.size, window.stride, window.dilation)
        if not (min(steps) > 0 and max(steps) < 2**20 and 0 <= 2 * window.padding <= window.extent):
            hint = "sizes, strides and dilations are 1 or more, and the padding is half the window at most"
            raise ProgramError("this is no window", hint, stage.where("window"))
    if math.prod(window.extent for window in windows) > MAX_WINDOW:
        hint = "view the tensor so that the window is an axis, and reduce along that"
        raise ProgramError(f"a window covers {MAX_WINDOW:,} elements at most", hint, stage.where("window"))
    return windows


def _pooled(scope: Scope, stage: Map, shape: Shape, windows: tuple[Window, ...]) -> Shape:
    """The shape after pooling. The first result's declared type names the new sizes."""
    lead, result = shape[: -len(windows)], stage.results[0]
    sizes = scope.program.sizes(shape[len(lead) :])
    counts = tuple(window.count(size) for window, size in zip(windows, sizes, strict=True))
    if min(counts) < 1:
        raise ProgramError("the window is larger than its input", "use a smaller one", stage.where("window"))
    if not result.type or scope.program.sizes(result.type.shape[len(lead) :]) != counts:
        example = show((*lead, *example_dims(counts)))
        hint = f"write {result.name}: {scope.types[stage.source.name].dtype}{example} = map(…)"
        raise ProgramError(f"pooling gives {show(counts)}, and the result must say so", hint, result.span)
    return (*lead, *result.type.shape[len(lead) :])


def _store(scope: Scope, step: ir.Step, store: Term, others: list[Term], domain: Shape) -> Output:
    type = scope.read(step.name or "", step.span)
    name, sizes = store.name, scope.program.sizes(type.shape)
    if any(stride == 0 and size > 1 for stride, size in zip(scope.strides[name], sizes, strict=True)):
        raise ProgramError(f"elements of {name} share their memory", "store into what it expands", step.span)
    if padded(store.shape, len(domain)) != domain:
        message = f"the subscript picks {show(store.shape)}, and the stage covers {show(domain)}"
        raise ProgramError(message, _LATER, step.span)
    check_store(name, type.dtype, store.args[-1], step.span)
    if store.op == STORE_SUM and type.dtype not in SUMMED_DTYPES:
        hint = f"add into one of {', '.join(SUMMED_DTYPES)}, and convert it in a later stage"
        raise ProgramError(f"{name} is {type.dtype}, which has no +=", hint, step.span)
    if any(t.name and scope.root(t.name) == scope.root(name) for t in reachable([*store.args, *others])):
        raise ProgramError(f"{name} is overwritten while other values use it", _LATER, step.span)
    scope.triangles.clear()
    return Output(name, type, store, in_place=True)


def typed_update(scope: Scope, step: ir.Step, value: Term, others: list[Term], domain: Shape) -> Output:
    if stores(step):
        return _store(scope, step, value, others, domain)
    name = step.name or ""
    type = scope.read(name, step.span)
    if scope.root(name) not in {param.name for param in scope.program.params} or 0 in scope.strides[name]:
        hint = "only a param, or a view of one, can; store into any other tensor through a subscript"
        raise ProgramError(f"{name} cannot be overwritten", hint, step.span)
    if value.shape != type.shape:
        raise ProgramError(
            f"{name} is {type}, and the value {show(value.shape)}", "give both one shape", step.span
        )
    check_store(name, type.dtype, value, step.span)
    # One thread may overwrite an element before another reads it, so only its writer may read it.
    under_reductions = [arg for term in reachable([value]) if term.reduction for arg in term.args]
    for term in reachable([value, *others]):
        is_shared = term in reachable([*others, *under_reductions]) and term.shape != domain
        is_alias = term.name and scope.root(term.name) == scope.root(name)
        if is_alias and (term.name != name or term.axes or is_shared):
            raise ProgramError(f"{name} is overwritten while other values read it", _LATER, step.span)
    scope.triangles.clear()
    return Output(name, type, value, in_place=True)


def _domain(terms: list[Term], stage: Map) -> Shape:
    domain: Shape = ()
    for term in terms:
        if (joined := broadcast(domain, term.shape)) is None:
            raise ProgramError(
                f"one stage cannot cover {show(domain)} and {show(term.shape)}", _LATER, term.span
            )
        domain = joined
    if not (domain or stage.results[0].type or any(term.name for term in terms)):
        raise ProgramError("the stage reads no tensor", "read its source as `it`", stage.span)
    return domain


def _check_reductions(typed: MapStage) -> None:
    for term in typed.reductions:
        if term.args[0].shape != typed.domain:
            message = f"{term.op} is of {show(term.args[0].shape)}, and the stage covers {show(typed.domain)}"
            raise ProgramError(message, _LATER, term.span)
        if term is not typed.reductions[0] and (typed.scan or typed.windows):
            raise ProgramError("a stage that scans or pools holds no other reduction", _LATER, term.span)
    for term in reachable(index for each in typed.subscripts for index in each.indices):
        if term.reduction and term.reduction.gives != "row":
            raise ProgramError(f"an index cannot depend on a {term.op} of its own stage", _LATER, term.span)
    if typed.scan and len(typed.axes) > 1:
        raise ProgramError("a scan runs along one axis", "name one", typed.node.where("along"))
    if not typed.windows:
        return
    if not typed.reductions or REDUCTIONS[typed.reductions[0].op].neutral is None:
        known = ", ".join(name for name, row in REDUCTIONS.items() if row.neutral is not None)
        raise ProgramError("nothing pools over the window", f"use one of {known}", typed.node.where("window"))
    for output in typed.outputs:
        if output.in_place or output.type.shape != typed.pooled:
            raise ProgramError(f"{output.name} is not a pooled result", _LATER, typed.node.span)
    for term in typed.terms:
        if term.op in ("triu", "tril", POSITION) or term.axes:
            what = "subscript" if term.axes else term.op
            raise ProgramError(f"a stage that pools holds no {what}", _LATER, term.span)


def _filled(result: ir.Result, value: Term) -> Term:
    """A value that reads no tensor is repeated to fill its result's declared shape."""
    shape = result.type.shape if result.type else value.shape
    if value.is_data or shape == value.shape or broadcast(value.shape, shape) != shape:
        return value
    return Term("max", (value, value), shape, value.kind, span=value.span)


def type_map(scope: Scope, stage: Map) -> MapStage:
    source = scope.read(stage.source.name, stage.source.span)
    windows = windows_of(stage, len(source.shape))
    pooled = _pooled(scope, stage, source.shape, windows) if windows else ()

    def reduced(term: Term) -> Shape:
        return pooled or without(term.args[0].shape, axes_of(stage, len(term.args[0].shape)))

    own = () if windows else (TO_F64,)
    named, updates = scope.steps(
        stage, stage.source, reduced, integers=True, subscripts=True, own=own, most_tensors=MAX_WIDE_TENSORS
    )
    ends_in_store = bool(stage.steps) and stores(stage.steps[-1])
    results = stage.results[ends_in_store:]
    values = [_filled(r, named["it" if r is stage.results[0] else r.name]) for r in results]
    if len(values) + len(updates) > MAX_RESULTS:
        raise ProgramError(f"a stage stores {MAX_RESULTS} tensors at most", _LATER, stage.span)
    terms = reachable([*values, *updates.values()])
    domain = source.shape if windows else _domain(terms, stage)
    changed = [
        typed_update(
            scope, step, updates[name], [*values, *(v for n, v in updates.items() if n != name)], domain
        )
        for step in stage.steps
        if step.updates and (name := step.name)
    ]
    floats = source.dtype if source.dtype in ir.KERNEL_DTYPES else "f32"
    stored = {"float": floats, "int": "i64", "bool": "bool"}
    outputs = [
        Output(result.name, scope.define(result, value, "f64" if value.is_f64 else stored[value.kind]), value)
        for result, value in zip(results, values, strict=True)
    ]
    if ends_in_store:
        scope.alias(stage.results[0], changed[-1].name)
    reduces = not windows and any(term.reduction for term in terms)
    axes = axes_of(stage, len(domain)) if reduces else ()
    typed = MapStage(stage, source.dtype, None, domain, (*outputs, *changed), axes, windows, pooled)
    _check_reductions(typed)
    return typed


KIND = Kind(
    heads=("map",),
    operands='NAME ("," size)*',
    options=("cluster", "split", "threads", "vector", "rows"),
    build=lambda head, *fields, **rest: Map(*fields, **rest),
    type=type_map,
)
