"""The head of a gemm stage: its operands, their shapes, and the precision that multiplies them."""

from dataclasses import dataclass

from ucutlass.errors import ProgramError
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_blocks import BlockScales, block_precision, type_blocks
from ucutlass.language.kinds.gemm_codes import CODE_DTYPES, Codes, Dequantize, type_codes
from ucutlass.language.precisions import BLOCK_FORMATS, NATIVE_PRECISION, PRECISIONS
from ucutlass.language.scope import Scope
from ucutlass.language.terms import Shape, show


@dataclass(frozen=True)
class Gemm(ir.Stage):
    """With `groups`, that tensor holds the row at which each matrix of `b` stops applying."""

    kind = "gemm"
    a: ir.Operand
    b: ir.Operand
    groups: ir.Name | None = None

    @property
    def head(self) -> str:
        return f"gemm({self.a}, {self.b}{f', {self.groups.name}' if self.groups else ''})"


def product_axes(a: Shape, b: Shape, a_transposed: bool, grouped: bool) -> tuple[Shape, Shape]:
    """The batch and the rows of a @ b. Where b is one matrix, a's leading axes are all rows."""
    if grouped or (len(b) == 2 and not (a_transposed and len(a) > 2)):
        return (), a[:-1]
    return max(a[:-2], b[:-2], key=len), a[-2:-1]


def _shape(scope: Scope, operand: ir.Operand, least: int) -> Shape:
    shape = scope.load(operand, integers=True).shape
    if len(shape) < max(least, 2 * operand.transposed):
        hint = "gemm takes [..., K] and [..., K, N]; multiply by a vector as `map(a) >> sum(it * v)`"
        raise ProgramError(f"{operand.name} is {scope.types[operand.name]}, not a matrix", hint, operand.span)
    return (*shape[:-2], shape[-1], shape[-2]) if operand.transposed else shape


def operand_shapes(scope: Scope, stage: Gemm) -> tuple[Shape, Shape]:
    b = _shape(scope, stage.b, 2)
    a = _shape(scope, stage.a, 1 if len(b) == 2 else 2)
    if isinstance(stage.b, Dequantize) and stage.b.bits == 4:
        b = (*b[:-2], a[-1], b[-1])
    if a[-1] != b[-2]:
        flipped = stage.b.name + ("" if stage.b.transposed else ".T")
        hint = f"write {flipped}" if b[-1] == a[-1] else "the two must be one dimension, by one name"
        raise ProgramError(f"cannot multiply [..., {a[-1]}] by {show(b)}", hint, stage.b.span)
    if stage.groups:
        ends = scope.read(stage.groups.name, stage.groups.span)
        if (len(a), len(b)) != (2, 3) or ends != ir.TensorType("i32", b[:1]):
            hint = "give [M, K], [G, K, N], and i32[G] with the row at which each group ends"
            message = f"a grouped gemm cannot take {show(a)}, {show(b)} and {ends}"
            raise ProgramError(message, hint, stage.groups.span)
    elif a[:-2] and b[:-2] and a[:-2] != b[:-2]:
        hint = "give both the same batch axes (aten.expand), or make one a single matrix"
        raise ProgramError(f"cannot multiply {show(a)} by {show(b)}", hint, stage.b.span)
    return a, b


def operand_precision(scope: Scope, stage: Gemm) -> tuple[str, str]:
    dtype, other = scope.types[stage.a.name].dtype, scope.types[stage.b.name].dtype
    if scaled := block_precision(scope, stage.a, stage.b):
        if stage.options.precision not in (None, scaled):
            message = f"{stage.options.precision} cannot multiply operands in {scaled}"
            raise ProgramError(message, "remove with_precision", stage.where("precision"))
        return dtype, scaled
    if dtype not in NATIVE_PRECISION:
        hint = f"A is {', '.join(NATIVE_PRECISION)}; convert it in a map stage"
        raise ProgramError(f"{stage.a.name} is {dtype}, which a gemm cannot multiply", hint, stage.a.span)
    if dtype != other and not (dtype in ir.KERNEL_DTYPES and other in CODE_DTYPES):
        hint = f"give both one type, or multiply floats by weights of {', '.join(CODE_DTYPES)}"
        raise ProgramError(f"cannot multiply {dtype} by {other}", hint, stage.b.span)
    precision = stage.options.precision or NATIVE_PRECISION[dtype]
    if dtype not in PRECISIONS[precision].accepts:
        hint = f"use with_precision({NATIVE_PRECISION[dtype]})"
        raise ProgramError(f"{precision} cannot multiply {dtype} operands", hint, stage.where("precision"))
    return dtype, precision


def _refuse_groups(stage: Gemm) -> None:
    if stage.groups:
        hint = "dequantise them in a map stage"
        raise ProgramError("a grouped gemm takes no quantised operands", hint, stage.groups.span)


def operand_blocks(scope: Scope, stage: Gemm, precision: str) -> tuple[BlockScales, ...]:
    """The scales of A and of B, in a mode that has them."""
    if precision not in BLOCK_FORMATS:
        return ()
    _refuse_groups(stage)
    k_axes = ((stage.a, -1 - stage.a.transposed), (stage.b, -2 + stage.b.transposed))
    return tuple(type_blocks(scope, operand, axis, precision) for operand, axis in k_axes)


def operand_codes(
    scope: Scope, stage: Gemm, k_dim: ir.Dim, precision: str
) -> tuple[Codes | None, Codes | None]:
    """How A and B are quantised, unless they are multiplied as they are stored."""
    dtype = scope.types[stage.a.name].dtype
    if precision in BLOCK_FORMATS:
        return None, None
    if isinstance(stage.a, Dequantize) and dtype in ir.KERNEL_DTYPES:
        raise ProgramError(
            f"{stage.a.name} is {dtype}, and holds no codes", "remove dequantize", stage.a.span
        )
    a = type_codes(scope, stage.a, -1 - stage.a.transposed, k_dim, dtype)
    b = type_codes(scope, stage.b, -2 + stage.b.transposed, k_dim, dtype)
    if a and b and a.group != b.group:
        raise ProgramError(
            f"A has groups of {a.group}, and B of {b.group}", "give both one group", stage.b.span
        )
    if a or b:
        _refuse_groups(stage)
    if b and precision in ("fp32", "tf32"):
        hint = "use bf16x3, bf16 or fp16"
        raise ProgramError(f"weights cannot be expanded in {precision}", hint, stage.where("precision"))
    return a, b


def operand_triangle(scope: Scope, operand: ir.Operand) -> str:
    stored = scope.triangles.get(operand.name, "")
    return {"triu": "tril", "tril": "triu", "": ""}[stored] if operand.transposed else stored
