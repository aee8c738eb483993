"""The gemm stage: a matrix multiplication with a fused epilogue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_blocks import BlockScales
from ucutlass.language.kinds.gemm_codes import Codes
from ucutlass.language.kinds.gemm_epilogue import (
    POOLED,
    Epilogue,
    Load,
    spans_tiles,
    tile_terms,
    type_epilogue,
)
from ucutlass.language.kinds.gemm_operands import (
    Gemm,
    operand_blocks,
    operand_codes,
    operand_precision,
    operand_shapes,
    operand_triangle,
    product_axes,
)
from ucutlass.language.kinds.map import Output
from ucutlass.language.precisions import BLOCK_FORMATS
from ucutlass.language.scope import Scope
from ucutlass.language.stages import GemmShape, Kind, Sizes, TypedStage, volume
from ucutlass.language.terms import Shape, Term, flops_of


@dataclass(frozen=True)
class GemmStage(TypedStage):
    """`rows` are taken together as M, and `batch` as one axis of `batches` matrices.

    The epilogue may reduce each `window` of neighbouring columns, and whole rows or columns along `axis`,
    which is -1 or -2. Each pair of `factors` multiplies to the columns, and the second is known before the
    stage. `k_major` says of each operand whether K is its contiguous axis. `triangles` says which of a, b
    and the result are known to be "triu" or "tril". `codes` says how each operand is quantised, and
    `b_is_param` that a copy of B would be made only once. `blocks` are the scales of A and of B in a
    block-scaled mode.
    """

    node: Gemm
    precision: str
    batch: Shape
    rows: Shape
    columns: ir.Dim
    k_dim: ir.Dim
    batches: int
    m: int
    n: int
    k: int
    k_major: tuple[bool, bool]
    triangles: tuple[str, str, str]
    window: int
    axis: int
    loads: tuple[Load, ...]
    outputs: tuple[Output, ...]
    factors: tuple[tuple[ir.Dim, ir.Dim], ...]
    # Whether all the batch is multiplied by one matrix.
    shares_b: bool
    codes: tuple[Codes | None, Codes | None]
    b_is_param: bool
    group_count: int
    blocks: tuple[BlockScales, ...]

    @property
    def stored_k(self) -> int:
        """The size of `k_dim`, whose elements may be pairs of values."""
        return self.k // 2 if self.dtype == ir.PAIRS else self.k

    @property
    def expands(self) -> bool:
        """Whether B is narrower than A, and is expanded before it is multiplied."""
        return self.codes[1] is not None and self.dtype in ir.KERNEL_DTYPES

    @property
    def keeps_integers(self) -> bool:
        return self.result.dtype == "i32"

    @property
    def divisors(self) -> list[tuple[ir.Dim, int]]:
        """The dimensions that follow from K, as in `Codes`."""
        of_blocks = [(each.groups, BLOCK_FORMATS[self.precision].stored_group) for each in self.blocks]
        return [each for codes in self.codes if codes for each in codes.divisors] + of_blocks

    @property
    def shape(self) -> Shape:
        return (*self.batch, *self.rows, self.columns)

    @property
    def values(self) -> dict[str, Term]:
        return {output.name: output.term for output in self.outputs}

    @property
    def result(self) -> ir.TensorType:
        """The type of its first result."""
        return self.outputs[0].type

    @property
    def body(self) -> Term:
        """The value of its first result."""
        return self.outputs[0].term

    @cached_property
    def tile_terms(self) -> list[Term]:
        return tile_terms(self.outputs)

    @cached_property
    def reductions(self) -> list[Term]:
        """Those of whole rows or columns."""
        return list(filter(spans_tiles, self.terms))

    @cached_property
    def is_plain(self) -> bool:
        """Whether it stores one matrix, and each element depends only on floats at its own place."""
        is_pointwise = len(self.outputs) == 1 and not (self.factors or self.reductions)
        return is_pointwise and all(load.dtype not in ir.INTEGER_DTYPES for load in self.loads)

    def with_terms(self, new: Mapping[Term, Term]) -> Self:
        return replace(self, outputs=tuple(each._replace(term=new[each.term]) for each in self.outputs))

    @cached_property
    def epilogue_flops(self) -> int:
        """For each element of the product."""
        pooled = (term for term in self.tile_terms if POOLED in term.shape and not term.reduction)
        return flops_of(self.tile_terms) - flops_of(pooled) * (self.window - 1) // self.window

    def as_gemm(self, sizes: Sizes) -> GemmShape:
        return GemmShape(*(volume(x, sizes) for x in (self.batch, self.rows, [self.columns], [self.k_dim])))

    @property
    def flops(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    @property
    def reduced_dims(self) -> Shape:
        return (self.k_dim, *(dim for dim, _ in self.divisors))

    @property
    def derives_sizes(self) -> bool:
        return self.node.groups is not None or bool(self.factors or self.divisors)

    @property
    def indexed_dims(self) -> Shape:
        return (self.columns,) * any(term.op == "take" for term in self.reductions)

    @property
    def offsets(self) -> dict[str, ir.Dim]:
        return {self.node.groups.name: self.rows[0]} if self.node.groups else {}

    @property
    def can_set_precision(self) -> bool:
        return self.dtype in ir.KERNEL_DTYPES and not self.expands


def _integer_result(scope: Scope, stage: Gemm, batch: Shape, rows: Shape, columns: ir.Dim) -> Epilogue | None:
    """A product of integers that has no steps and names no float type is stored as it is."""
    (result, *others), total = stage.results, Term("product", shape=(*batch, *rows, columns), span=stage.span)
    asked = stage.options.output or (result.type.dtype if result.type else "i32")
    if asked != "i32" or stage.steps or others or stage.geometry != ir.Geometry():
        return None
    type = scope.define(result, replace(total, kind="int"), "i32")
    if type.channels_last:
        raise ProgramError(f"{result.name} cannot be {type}", "remove channels_last", result.span)
    return Epilogue(batch, rows, 1, -1, (), (Output(result.name, type, total),), ())


def type_gemm(scope: Scope, stage: Gemm) -> GemmStage:
    a, b = operand_shapes(scope, stage)
    dtype, precision = operand_precision(scope, stage)
    stored = stage.options.output or (dtype if dtype in ir.KERNEL_DTYPES else "bf16")
    axes = product_axes(a, b, stage.a.transposed, stage.groups is not None)
    codes, blocks = operand_codes(scope, stage, a[-1], precision), operand_blocks(scope, stage, precision)
    integers = _integer_result(scope, stage, *axes, b[-1]) if dtype == "i8" and not any(codes) else None
    epilogue = integers or type_epilogue(scope, stage, *axes, b[-1], stored)
    batch, rows, first = epilogue.batch, epilogue.rows, epilogue.outputs[0]
    if stage.options.output not in (None, first.type.dtype):
        raise ProgramError(f"{stage.name} cannot be {first.type}", "name one float type", stage.span)
    left, right = (operand_triangle(scope, side) for side in (stage.a, stage.b))
    is_whole = len(epilogue.outputs) == 1 and not any(term.reduction for term in tile_terms([first]))
    triangles = (left if len(rows) == 1 else "", right, scope.triangles.get(stage.name, "") * is_whole)
    k_axes = ((stage.a, -1 - stage.a.transposed), (stage.b, -2 + stage.b.transposed))
    a_k_major, b_k_major = (scope.strides[side.name][at] == 1 for side, at in k_axes)
    batches, m, n, k = (math.prod(scope.program.sizes(part)) for part in (batch, rows, b[-1:], a[-1:]))
    k *= 2 if dtype == ir.PAIRS else 1
    return GemmStage(
        *(stage, dtype, precision, batch, rows, b[-1], a[-1], batches, m, n, k, (a_k_major, b_k_major)),
        ("", "", "") if stage.groups else triangles,
        *(epilogue.window, epilogue.axis, epilogue.loads, epilogue.outputs, epilogue.factors),
        shares_b=bool(batch) and len(b) == 2,
        codes=codes,
        b_is_param=any(param.name == scope.root(stage.b.name) for param in scope.program.params),
        group_count=scope.program.sizes(b)[0] if stage.groups else 1,
        blocks=blocks,
    )


KIND = Kind(
    heads=("gemm",),
    operands='factor "," factor ["," NAME]',
    options=(
        *("precision", "output", "tile", "cluster", "schedule", "stages"),
        *("scheduler", "raster", "swizzle", "promotion", "split"),
    ),
    build=lambda head, *fields, **rest: Gemm(*fields, **rest),
    type=type_gemm,
)
