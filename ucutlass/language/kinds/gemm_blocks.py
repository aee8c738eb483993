"""A gemm's block-scaled operands: narrow floats on both sides, with a scale of one byte for each few."""

from dataclasses import replace
from typing import NamedTuple

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_codes import Dequantize, table_types
from ucutlass.language.precisions import BLOCK_FORMATS, PRECISIONS
from ucutlass.language.scope import Scope


class BlockScales(NamedTuple):
    """The tensor of one operand's scales, which has `groups` in place of K."""

    name: str
    groups: ir.Dim


def block_precision(scope: Scope, a: ir.Operand, b: ir.Operand) -> str | None:
    """The mode whose types the operands have, if only block scales can go with those."""
    dtypes = {scope.types[side.name].dtype for side in (a, b)}
    if ir.PAIRS in dtypes:
        return "nvfp4"
    scales = (side.scale for side in (a, b) if isinstance(side, Dequantize) and side.scale)
    has_powers = any(scope.read(scale.name, scale.span).dtype == "e8m0" for scale in scales)
    return "mxfp8" if has_powers and dtypes == {"e4m3"} else None


def type_blocks(scope: Scope, operand: ir.Operand, axis: int, precision: str) -> BlockScales:
    """`axis` is K's as the operand is stored."""
    type, mode, format = scope.types[operand.name], PRECISIONS[precision], BLOCK_FORMATS[precision]
    scale = operand.scale if isinstance(operand, Dequantize) else None
    usual = Dequantize(operand.name, operand.transposed, scale or ir.Name("s"), group=format.group)
    if operand != usual or type.dtype != mode.element:
        raise ProgramError(
            f"in {precision}, both operands are {mode.element} with a scale for each {format.group} values",
            f"write {replace(usual, name='codes')}, with {mode.element} codes and {format.scale} scales",
            operand.span,
        )
    k = scope.program.sizes(type.shape)[axis] * format.packed
    (table,) = table_types(
        scope, replace(usual, span=operand.span), type.shape, axis, k, (format.scale,)
    ).values()
    assert scale
    return BlockScales(scale.name, table.shape[axis])
