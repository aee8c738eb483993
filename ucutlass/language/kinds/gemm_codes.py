"""A gemm's quantised operands: narrow codes, and the tables that turn each group of them into values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ucutlass.errors import ProgramError, Span
from ucutlass.language import ir
from ucutlass.language.names import closest
from ucutlass.language.scope import Scope
from ucutlass.language.terms import Shape, show

CODE_DTYPES = ("i8", "u8", "e4m3")
TABLES = ("scale", "zero", "offset")
# A group holds whole MMA instructions, and in a product of two 8-bit operands whole k-tiles.
EXPANDED_GROUP, SCALED_GROUP = 16, 128
USAGE = "write dequantize(w, scale=s, zero=z, offset=b, group=128, bits=4), or leave some of these out"


@dataclass(frozen=True)
class Dequantize(ir.Operand):
    """(codes - zero) * scale + offset. A table has an entry for each `group` elements of K, or for all."""

    scale: ir.Name | None = None
    zero: ir.Name | ir.Number | None = None
    offset: ir.Name | None = None
    group: int | None = None
    bits: int | None = None

    def __str__(self) -> str:
        given = ((key, getattr(self, key)) for key in (*TABLES, "group", "bits"))
        parts = (f"{key}={getattr(x, 'name', getattr(x, 'value', x))}" for key, x in given if x is not None)
        return f"dequantize({', '.join([self.name, *parts])}){'.T' * self.transposed}"


class Codes(NamedTuple):
    """How an operand is stored. `zero` is a constant, and `tables` are pairs of a role and a tensor.

    The kernel reads all tables as `table_dtype`. In place of K, the operand has `stored_k` and they `groups`.
    """

    dtype: str
    stored_k: ir.Dim
    bits: int = 8
    zero: int = 0
    tables: tuple[tuple[str, str], ...] = ()
    table_dtype: str = "f32"
    group: int = 0
    groups: ir.Dim = 1

    @property
    def divisors(self) -> list[tuple[ir.Dim, int]]:
        """The dimensions that follow from K, each with the elements of K that one of its own stands for."""
        return [(self.stored_k, 2)] * (self.bits == 4) + [(self.groups, self.group)] * bool(self.group)


def code_range(dtype: str, bits: int) -> range:
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1)) if dtype == "i8" else range(2**bits)


def read_dequantize(
    head: ir.Name, codes: ir.Name, arguments: Sequence[tuple[str | None, ir.Argument]], transposed: bool
) -> Dequantize:
    """For the parser."""

    def refuse(message: str, hint: str = USAGE, span: Span = head.span) -> ProgramError:
        return ProgramError(message, hint, span, "parse")

    if head.name != "dequantize":
        raise refuse(f"a gemm's operand is a tensor or dequantize(…), and not {head.name}(…)")
    given: dict[str, Any] = {}
    for key, value in arguments:
        span, is_whole = getattr(value, "span", head.span), isinstance(getattr(value, "value", None), int)
        if key not in (known := (*TABLES, "group", "bits")):
            raise (
                refuse(f"dequantize has no {key}", closest(key, known), span)
                if key
                else refuse("dequantize takes keywords after its codes", span=span)
            )
        if key in given:
            raise refuse(f"{key} is given twice", "keep one", span)
        if not (isinstance(value, ir.Name) and key in TABLES) and not (is_whole and key not in TABLES[::2]):
            kind = {"zero": "a tensor or a whole number", "scale": "a tensor", "offset": "a tensor"}
            raise refuse(f"the {key} of dequantize is {kind.get(key, 'a whole number')}", span=span)
        given[key] = value.value if isinstance(value, ir.Number) and key != "zero" else value
    return Dequantize(codes.name, transposed, **given, span=codes.span)


def table_types(
    scope: Scope, operand: Dequantize, shape: Shape, axis: int, k: int, dtypes: Sequence[str]
) -> dict[str, ir.TensorType]:
    """Each has the operand's shape, with the groups in place of K."""
    count, types = -(-k // operand.group) if operand.group else 1, dict[str, ir.TensorType]()
    for role, table in ((role, x) for role in TABLES if isinstance(x := getattr(operand, role), ir.Name)):
        types[role] = type = scope.read(table.name, table.span)
        first = next(iter(types.values())).shape
        groups = first[axis] if operand.group and len(first) == len(shape) else count
        if scope.program.sizes((groups,)) != (count,) or type.shape != _with_axis(shape, axis, groups):
            wanted = show(_with_axis(shape, axis, f"G={count}" if count > 1 else 1))
            hint = f"give every table the shape {wanted}; group=… is the length of a group along K"
            raise ProgramError(f"the {role} {table.name} is {type}, which does not fit", hint, table.span)
        if type.dtype not in dtypes:
            hint = f"give it the type {' or '.join(dtypes)}; a map stage converts it"
            raise ProgramError(f"the {role} {table.name} is {type.dtype}", hint, table.span)
    return types


def _with_axis(shape: Shape, axis: int, dim: ir.Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis:][1:])


def type_codes(scope: Scope, operand: ir.Operand, axis: int, k_dim: ir.Dim, dtype: str) -> Codes | None:
    """`axis` is K's as the operand is stored, and `dtype` that of A. None is for a plain operand of that."""
    type, (k,) = scope.types[operand.name], scope.program.sizes((k_dim,))
    if not isinstance(operand, Dequantize):
        return None if type.dtype == dtype else Codes(type.dtype, k_dim)

    def require(holds: object, message: str, hint: str) -> None:
        if not holds:
            raise ProgramError(message, hint, operand.span)

    bits, group, name = 8 if operand.bits is None else operand.bits, operand.group, operand.name
    is_integer, expands = type.dtype != "e4m3", dtype in ir.KERNEL_DTYPES
    require(type.dtype in CODE_DTYPES, f"{name} is {type.dtype}", f"codes are {', '.join(CODE_DTYPES)}")
    require(
        bits in (8, 4 if is_integer else 8), f"{name} has no codes of {bits} bits", "use 8, or 4 in i8 or u8"
    )
    require(
        bits == 8 or 2 * scope.program.sizes((type.shape[axis],))[0] == k,
        f"{name} is {type}, and two 4-bit codes to a byte take half of K={k}",
        "pack neighbours along K, with the first in the low bits",
    )
    multiple = EXPANDED_GROUP if expands else SCALED_GROUP
    require(
        group is None or (0 < group < 2**30 and group % multiple == 0),
        f"a group cannot have {group} elements",
        f"use a multiple of {multiple}" + ", or 32 with e8m0 scales" * (dtype == "e4m3"),
    )
    zero = int(operand.zero.value) if isinstance(operand.zero, ir.Number) else 0
    zeros = code_range(type.dtype, bits) if is_integer else range(1)
    require(
        zero in zeros, f"{zero} is no zero of {name}'s codes", f"use {zeros[0]} to {zeros[-1]}, or a tensor"
    )
    tables = table_types(scope, operand, type.shape, axis, k, ir.KERNEL_DTYPES)
    require(tables or not group, "no table has groups", "remove group=…")
    require(
        expands or (list(tables) == ["scale"] and group and (bits, zero) == (8, 0)),
        "in a product of two 8-bit operands, dequantize takes only a scale with groups",
        "write a scale for each row or column as a step",
    )
    return Codes(
        *(type.dtype, type.shape[axis], bits, zero),
        tuple((role, getattr(operand, role).name) for role in tables),
        dtype if {table.dtype for table in tables.values()} == {dtype} else "f32",
        group or 0,
        next((table.shape[axis] for table in tables.values()), 1),
    )
