"""The planner's own graph: a few kinds of value, with symbolic shapes."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ucutlass.language import ir
from ucutlass.language.ops import OPS, POSITION
from ucutlass.language.terms import kind_of
from ucutlass.planner.sizes import ONE, Shape, Size

Kind = Literal[
    "input",
    "scalar",
    "pointwise",
    "reduce",
    "pool",
    "product",
    "attention",
    "update",
    "index",
    "store",
    "fill",
    "reshape",
    "recurrent",
    "sort",
    "aten",
    "result",
]
Number = int | float
# The pointwise ops whose result depends on an element's row and column, such as triu.
POSITIONAL = frozenset(name for name, op in OPS.items() if op.positional) | {POSITION}
# The most ops behind a value that each of its readers generates again.
MOST_GENERATING = 40


class Unsupported(Exception):
    """No stage can do this op, so it stays with PyTorch."""


class Coding(NamedTuple):
    """How a GEMM dequantises an operand. `tables` are the roles of its further arguments for that."""

    tables: tuple[str, ...] = ()
    zero: int = 0
    group: int = 0
    bits: int = 8


class Clock:
    """Stamps each new value. An op that overwrites memory starts an epoch; no work moves between epochs."""

    def __init__(self) -> None:
        self.epoch = 0
        self.serials = itertools.count()
        # The name of the node that is being read.
        self.origin = ""
        # The seeds of that node's draws.
        self.seeds: list[Value] = []


@dataclass(eq=False)
class Value:
    """A node of the graph. A "reduce" is any op in the table of reductions; its `axes` count from the end.

    A "product" is a GEMM or a convolution. An "aten" value is a view or a fallback op, with its arguments in
    `call`, and a "result" is one of its several results. If all elements are one known number, `literal`
    holds it for both traces. A scalar that has no literal is the number of elements in the shape `counted`.

    An "index" reads its first argument from memory, at the indices that follow. A "store" writes its last
    argument there, and stands for the tensor afterwards. A "fill" is a new tensor of its `literal`.
    An "attention" is one of that stage's two products.
    """

    clock: Clock
    kind: Kind
    op: str
    args: tuple["Value", ...]
    sizes: Shape
    dtype: str
    axes: tuple[int, ...] = ()
    geometry: ir.Geometry = ir.Geometry()  # noqa: RUF009
    transposed: tuple[bool, bool] = (False, False)
    codings: tuple[Coding, Coding] = (Coding(), Coding())
    literal: tuple[Number, Number] | None = None
    counted: Shape = ()
    call: tuple[Any, Any] = ((), {})
    results: list["Value"] = field(default_factory=list)
    dense: bool = True
    channels_last: bool = False
    # The model reads it more than once.
    shared: bool = False
    # The rewrite that made it, which is reported to the user.
    rewrite: str = ""
    # For a matmul that is computed as a reduction: its operands.
    factors: "tuple[Value, Value] | None" = None
    # For a reshape of pointwise ops: those ops applied to reshaped operands.
    pushed: "Value | None" = None
    reshapes: list["Value"] = field(default_factory=list, repr=False)
    # For an integer scalar: the size that it is the length of, or an op and two such scalars.
    formula: tuple[Any, ...] = ()
    # For the result of an op such as cat: its name, its tensors and its axis.
    joins: Any = None
    # The concatenations that start with it.
    concatenations: list["Value"] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.epoch, self.serial = self.clock.epoch, next(self.clock.serials)
        self.origin = self.clock.origin
        self.unreshaped: Value = self.args[0] if self.kind == "reshape" else self
        self.constant: bool = self.kind not in ("input", "update", "store", "aten") and all(
            arg.constant for arg in self.args
        )
        # Arithmetic on scalars alone.
        self.is_number: bool = self.kind == "scalar" or (
            self.kind == "pointwise" and self.op != POSITION and all(arg.is_number for arg in self.args)
        )
        # Arithmetic on positions and scalars alone, which needs no memory. `generating` are its ops.
        is_free = self.kind == "pointwise" and all(arg.is_generated for arg in self.args)
        self.generating: frozenset[Value] = frozenset()
        if is_free:
            self.generating = frozenset({self}).union(*(arg.generating for arg in self.args))
        self.is_generated: bool = self.is_number or 0 < len(self.generating) <= MOST_GENERATING

    @property
    def shape(self) -> Shape:
        return tuple(size.root for size in self.sizes)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def is_grouped(self) -> bool:
        """Whether a GEMM's third argument holds the ends of its groups."""
        return len(self.args) > 2 and not any(coding.tables for coding in self.codings)

    @property
    def is_float(self) -> bool:
        return kind_of(self.dtype) == "float"

    @property
    def is_current(self) -> bool:
        """Whether no memory has been overwritten since it was made, so that it may be recomputed."""
        return self.epoch == self.clock.epoch

    @property
    def number(self) -> Number:
        if self.literal is None:
            raise Unsupported
        return self.literal[0]

    def size(self, axis: int) -> Size:
        return self.shape[axis] if -self.rank <= axis < self.rank else ONE

    def scalar(self, number: Number, counterpart: Number | None = None) -> "Value":
        literal = (number, number if counterpart is None else counterpart)
        dtype = "i64" if isinstance(number, int) else "f32"
        return Value(self.clock, "scalar", "", (), (), dtype, literal=literal)

    def count(self, shape: Shape) -> "Value":
        return Value(self.clock, "scalar", "", (), (), "f32", counted=shape)


class Given(dict[str, Any]):
    """An op's arguments by name. `dtype` is its result's, and `anchor` is a value of the same graph."""

    def __init__(
        self, arguments: dict[str, Any], counterpart: dict[str, Any], dtype: str, anchor: Value
    ) -> None:
        super().__init__(arguments)
        self.counterpart, self.dtype, self.anchor = counterpart, dtype, anchor

    def pairs(self, name: str) -> list[Any]:
        """The whole numbers that an argument holds, each with its value in the other trace."""
        own, other = self[name], self.counterpart[name]
        return [*zip(own, other, strict=True)] if isinstance(own, list | tuple) else [(own, other)]
