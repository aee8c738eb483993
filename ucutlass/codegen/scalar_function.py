"""Turns terms into lines of C++. Every stage and target shares it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from ucutlass.codegen.source import Epilogue
from ucutlass.language import ir
from ucutlass.language.ops import IN_F64, INDEX, OPS, POSITION
from ucutlass.language.terms import Term, is_whole_scalar, power_of

ELEMENTS = {
    **{dtype: dtype.upper() for dtype in (*ir.KERNEL_DTYPES, "f64", "e4m3", "e8m0")},
    **{dtype: f"Whole<{ir.DTYPES[dtype].torch}_t>" for dtype in ir.INTEGER_DTYPES},
    "bool": "Bool",
    # Pairs are only copied.
    ir.PAIRS: "Whole<uint8_t>",
}
# An epilogue's scalars come in blocks of this many, so that most epilogues fit one built GEMM.
SCALAR_BLOCK = 16
# A float holds every whole number up to this.
EXACT_IN_FLOAT = ir.Number(2**24)


def cuda_type(term: Term) -> str:
    return "double" if term.is_f64 else "float" if term.kind == "float" else "int64_t"


def fill(template: str, given: Mapping[str, str]) -> str:
    return re.sub(r"(?<![.\w])[a-z]+\b", lambda word: given.get(word[0], word[0]), template)


class Scalars:
    """A kernel's run-time arguments. Its code then holds no constant but whole numbers and those in f64."""

    def __init__(self) -> None:
        self.values: list[ir.Expr] = []
        self._slots: dict[object, str] = {}

    def slot(self, key: object, value: ir.Expr) -> str:
        if key not in self._slots:
            self._slots[key] = f"scalars[{len(self.values)}]"
            self.values.append(value)
        return self._slots[key]

    def integer(self, value: ir.Expr) -> str:
        """A whole number of up to 48 bits. One that depends on a dimension travels as two floats."""
        if isinstance(value, ir.Number):
            return f"int64_t({value.value})"
        parts = (ir.Call(op, (value, EXACT_IN_FLOAT)) for op in ("floor_divide", "remainder"))
        return f"whole_number({', '.join(self.slot(part, part) for part in parts)})"

    def double(self, value: ir.Expr) -> str:
        """A slot is a float, so the kernel does the arithmetic. A product of sizes may exceed 48 bits."""
        if is_whole_scalar(value) and not (isinstance(value, ir.Call) and value.op in IN_F64):
            return f"double({self.integer(value)})"
        if isinstance(value, ir.Call):
            return f"({fill(IN_F64[value.op], dict(zip('xy', map(self.double, value.args), strict=False)))})"
        assert isinstance(value, ir.Number)
        return f"({value.value!r})" if math.isfinite(value.value) else f"double({self.slot(value, value)})"


class Writer:
    """Writes one function's body. `given` has C++ for the terms that are not to be computed here.

    `special` gives the C++ of a reduction or a subscript, `place` the row and column of a positional op, and
    `position` the value of a position.
    """

    def __init__(
        self,
        scalars: Scalars,
        given: Mapping[Term, str],
        special: Callable[["Writer", Term], str] | None = None,
        place: Callable[[Term], tuple[str, str]] = lambda term: ("row", "column"),
        position: Callable[[Term], str] = lambda term: ("column", "row")[len(term.shape) - 1],
    ) -> None:
        self.scalars, self.values, self.special = scalars, dict(given), special
        self.place, self.position = place, position
        self.lines: list[str] = []
        self._count = 0

    def value(self, term: Term, as_float: bool = False) -> str:
        if term.op == "scalar":
            is_whole = term.kind == "int" and not as_float
            return self.scalars.integer(term.scalar) if is_whole else self.scalars.slot(term, term.scalar)
        if term not in self.values:
            is_special = term.reduction or term.op == INDEX
            code = self.special(self, term) if self.special and is_special else self._pointwise(term)
            self.values[term] = f"t{self._count}"
            self._count += 1
            self.lines.append(f"{cuda_type(term)} const {self.values[term]} = {code};")
        return f"float({self.values[term]})" if as_float and term.kind != "float" else self.values[term]

    def _double(self, term: Term) -> str:
        return self.scalars.double(term.scalar) if term.op == "scalar" else f"double({self.value(term)})"

    def _pointwise(self, term: Term) -> str:
        if term.op == POSITION:
            return "0" if term.shape[0] == 1 else self.position(term)
        op, last = OPS[term.op], term.args[-1]
        if term.is_scaling:
            inverse = self.scalars.slot((last, "inverse"), ir.Call("div", (ir.Number(1.0), last.scalar)))
            return f"{self.value(term.args[0], True)} * {inverse}"
        if power := power_of(term):
            return fill(power, {"x": self.value(term.args[0], True)})
        whole = {"x"} if term.op == "where" else set(op.parameters[op.operands :] * op.literal)
        given = {}
        for name, arg in zip(op.parameters, term.args, strict=True):
            as_float = not (term.is_integral or name in whole)
            given[name] = self._double(arg) if as_float and term.takes_f64 else self.value(arg, as_float)
        if op.positional:
            given["row"], given["column"] = self.place(term)
        return fill(term.cuda, given)

    def function(self, result: str, name: str, parameters: Sequence[str]) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"  static __device__ __forceinline__ {result} {name}({', '.join(parameters)}) {{\n{body}  }}"


def epilogue_function(body: Term, terms: Sequence[Term]) -> Epilogue:
    """`terms` are the body's own. The function takes the loads in their order there."""
    loads = {term: f"load{index}" for index, term in enumerate(t for t in terms if t.op == "load")}
    scalars = Scalars()
    writer = Writer(scalars, {term: "sum" for term in terms if term.op == "product"} | loads)
    return finished(
        writer, body, [("int", "row"), ("int", "column"), *(("float", name) for name in loads.values())]
    )


def finished(
    writer: Writer, body: Term, parameters: Sequence[tuple[str, str]], headers: tuple[str, ...] = ()
) -> Epilogue:
    """An epilogue that takes the scalars, the sum and these parameters, each a C++ type and a name."""
    writer.lines.append(f"return {writer.value(body, True)};")
    return Epilogue((("float", "sum"), *parameters), tuple(writer.lines), in_blocks(writer.scalars), headers)


def in_blocks(scalars: Scalars) -> tuple[ir.Expr, ...]:
    count = (max(len(scalars.values) - 1, 0) // SCALAR_BLOCK + 1) * SCALAR_BLOCK
    return (*scalars.values, *[ir.Number(0)] * (count - len(scalars.values)))


def flag(value: object) -> str:
    return str(bool(value)).lower()
