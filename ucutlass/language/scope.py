"""The names that are defined at a point of a program, and the typing of steps that all kinds share."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ucutlass.errors import ProgramError, Span
from ucutlass.language import ir
from ucutlass.language.layouts import Strides, channels_last, contiguous
from ucutlass.language.names import NON_FINITE, WORDS, closest, stores
from ucutlass.language.ops import INDEX, INTEGER_CASTS, POSITION, TO_F64
from ucutlass.language.terms import (
    MAX_RANK,
    MAX_TENSORS,
    ONLY_MAPS_HOLD_F64,
    Shape,
    Term,
    TermBuilder,
    is_host_scalar,
    is_whole_scalar,
    kind_of,
    reachable,
    show,
)

RESERVED = frozenset({"it", "return", "channels_last", *WORDS, *NON_FINITE})
USE_LATER_MAP = "end the stage before it, and go on in a map stage"


class Steps(NamedTuple):
    """`named` holds the last value as `it`. `updates` are by the name of their target."""

    named: dict[str, Term]
    updates: dict[str, Term]


class Scope:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.dims = dict(program.dims)
        self.bound_dims: dict[str, int] = {}
        self.types: dict[str, ir.TensorType] = {}
        self.strides: dict[str, Strides] = {}
        self.roots: dict[str, str] = {}
        self.triangles: dict[str, str] = {}
        self.used: set[str] = set()

    def claim(self, name: str, span: Span) -> None:
        if name in RESERVED or name in self.dims or name in self.types or name.startswith("torch."):
            raise ProgramError(f"the name {name} is taken", "choose another: a name is given once", span)

    def declare(self, name: str, type: ir.TensorType, span: Span) -> None:
        self.claim(name, span)
        for dim in type.shape:
            if dim in RESERVED:
                raise ProgramError(f"{dim} cannot name a dimension", "use a name such as M", span)
            if isinstance(dim, str):
                self.bound_dims[dim] = self.dims[dim]
        self.types[name] = type
        strides_of = channels_last if type.channels_last else contiguous
        self.strides[name] = strides_of(self.program.extents(type.shape))

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def read(self, name: str, span: Span) -> ir.TensorType:
        if name not in self.types:
            raise ProgramError(f"{name} is not a tensor defined above", closest(name, self.types), span)
        self.used.add(name)
        return self.types[name]

    def load(self, name: ir.Name | ir.Operand, integers: bool = False, f64: bool = False) -> Term:
        type = self.read(name.name, name.span)
        if type.dtype == ir.PAIRS and isinstance(name, ir.Name):
            hint = "make it an operand of a gemm, or read its bytes through aten.view(…, torch.uint8)"
            raise ProgramError(f"{name.name} is {type}, which no step can read", hint, name.span)
        if type.dtype in set(ir.TORCH_ONLY_DTYPES) - {ir.PAIRS} or len(type.shape) > MAX_RANK:
            message = f"{name.name} is {type}; a stage reads no complex type, and at most {MAX_RANK} axes"
            raise ProgramError(message, "leave this op to PyTorch, as an aten statement", name.span)
        if (of_f64 := type.dtype == "f64") and not f64:
            raise ProgramError(
                f"{name.name} is f64, which this stage cannot read", ONLY_MAPS_HOLD_F64, name.span
            )
        if kind_of(type.dtype) != "float" and not integers:
            hint = "do this step in a map stage, which reads integers too"
            raise ProgramError(f"{name.name} is {type.dtype}, and a gemm reads floats", hint, name.span)
        return Term("load", (), type.shape, kind_of(type.dtype), name.name, span=name.span, of_f64=of_f64)

    def steps(
        self,
        stage: ir.Stage,
        first: Term | ir.Name,
        reduced: Callable[[Term], Shape],
        integers: bool = False,
        positions: bool = False,
        subscripts: bool = False,
        own: Collection[str] = (),
        most_tensors: int = MAX_TENSORS,
    ) -> Steps:
        """`first` is the first value of `it`, and `reduced` gives the shape of a reduction's result.

        The flags say what the stage can hold: tensors of integers, positions and subscripts. `own` are the
        functions that only its kind has.
        """
        allowed = [POSITION] * (positions or subscripts) + [INDEX] * subscripts + [*own]
        for size in stage.sizes:
            self.define_size(size)
        builder = TermBuilder(
            self.bound_dims,
            lambda name: self.load(name, integers, TO_F64 in own),
            reduced,
            allowed,
            most_tensors,
        )
        if isinstance(first, ir.Name):
            self.read(first.name, first.span)
        builder.named["it"] = first if isinstance(first, Term) else builder.term(first)
        updates: dict[str, Term] = {}
        values = []
        for step in stage.steps:
            values.append(value := builder.term(step.value))
            if step.name in builder.named or step.name in updates:
                raise ProgramError(f"the name {step.name} is taken", "choose another", step.span)
            if step.name and step.updates:
                updates[step.name] = value
                continue
            if step.name:
                self.claim(step.name, step.span)
            builder.named |= dict.fromkeys(["it", step.name or "it"], value)
        for result in stage.results[1:]:
            if result.name not in builder.named or result.name == "it":
                hint = f"results after the first are named steps, as in `>> {result.name} = mean(it)`"
                raise ProgramError(f"no step is named {result.name}", hint, result.span)
        first_result = [] if stage.steps and stores(stage.steps[-1]) else ["it"]
        kept = [builder.named[name] for name in (*first_result, *(r.name for r in stage.results[1:]))]
        live = set(reachable([*kept, *updates.values()]))
        for step, value in zip(stage.steps, values, strict=True):
            if value not in live:
                what = step.name or "the value of this step"
                raise ProgramError(
                    f"{what} is never used", "use it as `it` in the next step, or remove it", step.span
                )
        return Steps(builder.named, updates)

    def define_size(self, size: ir.Size) -> None:
        if not (is_host_scalar(size.value, self.bound_dims) and is_whole_scalar(size.value)):
            hint = "use whole numbers and the dimensions defined above, with + - * // and %"
            raise ProgramError("this cannot be a size", hint, size.span)
        if isinstance(size.dim, ir.Name):
            if (name := size.dim.name) in RESERVED or name in self.types:
                raise ProgramError(f"{name} cannot name a dimension", "use a name such as P", size.span)
            self.bound_dims[name] = self.dims[name]

    def alias(self, result: ir.Result, of: str) -> None:
        """Declares a result that is another name for a tensor. Unlike other results, it need not be read."""
        if result.type not in (None, self.types[of]):
            raise ProgramError(
                f"{result.name} is {of}, which is {self.types[of]}", "remove its type", result.span
            )
        self.declare(result.name, self.types[of], result.span)
        self.strides[result.name], self.roots[result.name] = self.strides[of], self.root(of)
        self.used.add(result.name)

    def define(self, result: ir.Result, value: Term, dtype: str) -> ir.TensorType:
        """Declares a stage's result, which is stored as `dtype` unless it says otherwise."""
        type = result.type or ir.TensorType(dtype, value.shape)
        if type.shape != value.shape:
            hint = f"write {result.name}: {type.dtype}{show(value.shape)}; aten.view gives another shape"
            raise ProgramError(f"{result.name} has the shape {show(value.shape)}", hint, result.span)
        check_store(result.name, type.dtype, value, result.span)
        self.declare(result.name, type, result.span)
        if value.op in ("triu", "tril") and value.literals[0] * (1 if value.op == "triu" else -1) >= 0:
            self.triangles[result.name] = value.op
        return type


def check_store(name: str, dtype: str, value: Term, span: Span) -> None:
    allowed = (*ir.KERNEL_DTYPES, "e4m3", "e8m0") + ir.INTEGER_DTYPES * (value.kind != "float")
    allowed += ("f64",) * value.is_f64
    if dtype not in allowed:
        hint = f"use one of {', '.join(allowed)}"
        hint += f", or end in to_{dtype}(it)" * (dtype in (*INTEGER_CASTS, "f64"))
        raise ProgramError(f"{name} cannot be stored as {dtype}", hint, span)


def axes_of(stage: ir.Stage, rank: int) -> tuple[int, ...]:
    along = stage.geometry.along or (-1,)
    if not all(-rank <= axis < rank for axis in along) or len({axis % rank for axis in along}) < len(along):
        hint = f"name each axis once, from {-rank} to {rank - 1}" if rank else "a scalar has no axis"
        raise ProgramError(f"{rank} axes cannot be reduced along {show(along)}", hint, stage.where("along"))
    return tuple(sorted(axis % rank for axis in along))


def example_dims(sizes: tuple[int, ...]) -> list[str]:
    """For a hint: declarations of the spatial dimensions that a convolution or a pool gives."""
    return [f"{name}={size}" for name, size in zip("PQR", sizes, strict=False)]


def without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
