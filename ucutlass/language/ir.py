"""The frozen IR. Positions in the source text are left out when two nodes are compared."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ucutlass.errors import Span

VERSION = 1


class Dtype(NamedTuple):
    torch: str
    size: int


DTYPES = {
    "f32": Dtype("float32", 4),
    "f16": Dtype("float16", 2),
    "bf16": Dtype("bfloat16", 2),
    "e4m3": Dtype("float8_e4m3fn", 1),
    "e8m0": Dtype("float8_e8m0fnu", 1),
    "e2m1x2": Dtype("float4_e2m1fn_x2", 1),
    "f64": Dtype("float64", 8),
    "c64": Dtype("complex64", 8),
    "c128": Dtype("complex128", 16),
    "i64": Dtype("int64", 8),
    "i32": Dtype("int32", 4),
    "i16": Dtype("int16", 2),
    "i8": Dtype("int8", 1),
    "u8": Dtype("uint8", 1),
    "bool": Dtype("bool", 1),
}
# What a stage stores floats as. It also reads e4m3 and e8m0, and a map reads and stores integers.
KERNEL_DTYPES = ("f32", "f16", "bf16")
# Two floats of 4 bits, the first in the low bits.
PAIRS = "e2m1x2"
# Only ops that are left to PyTorch have these, and a gemm's operands may be pairs.
TORCH_ONLY_DTYPES = ("c64", "c128", PAIRS)
INTEGER_DTYPES = ("i64", "i32", "i16", "i8", "u8", "bool")

Dim = str | int


@dataclass(frozen=True)
class Located:
    span: Span = field(default=Span(), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Number(Located):
    value: int | float


@dataclass(frozen=True)
class Name(Located):
    """A tensor, a dimension, a named step, or `it`."""

    name: str


@dataclass(frozen=True)
class Call(Located):
    op: str
    args: tuple["Expr", ...]


Expr = Number | Name | Call


@dataclass(frozen=True)
class TorchConstant(Located):
    """A dtype, layout or memory format by its name in torch, or `device`: wherever the inputs are."""

    name: str


Argument = Expr | TorchConstant | str | bool | None | tuple["Argument", ...]


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[Dim, ...]
    channels_last: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]{' channels_last' * self.channels_last}"


@dataclass(frozen=True)
class Tensor(Located):
    """`path` is for a param whose path in the module cannot be written as a name."""

    name: str
    type: TensorType
    path: str | None = field(default=None, repr=False)

    @property
    def attribute(self) -> str:
        """A param's path in the module. `self.` sets it apart from an input or a reserved word."""
        return self.path or self.name.removeprefix("self.")


@dataclass(frozen=True)
class Fixed(Located):
    """An argument of `forward` that is not a tensor. The program holds for this value alone."""

    name: str
    value: Argument


@dataclass(frozen=True)
class Operand(Located):
    name: str
    transposed: bool = False

    def __str__(self) -> str:
        return self.name + ".T" * self.transposed


@dataclass(frozen=True)
class Step(Located):
    """A step that `updates` stores its value in the tensor `name`, and leaves `it` as it is.

    If it stores through a subscript, its value is a call of one of ops.STORES on that and on what is stored.
    """

    value: Expr
    name: str | None = None
    updates: bool = False


@dataclass(frozen=True)
class Size(Located):
    """A dimension that a stage defines by arithmetic on others, or checks if it is defined already."""

    dim: Name | Number
    value: Expr


@dataclass(frozen=True)
class Result(Located):
    name: str
    type: TensorType | None = None


@dataclass(frozen=True)
class Geometry:
    """What a stage's reductions run over: the axes `along`, or a `window` that slides over the last axes."""

    along: tuple[int, ...] = ()
    window: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    ceil: tuple[int, ...] = ()
    extra: tuple[int, ...] = ()
    groups: tuple[int, ...] = ()
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Options:
    """What a stage asks for. None leaves the choice to the compiler."""

    precision: str | None = None
    output: str | None = None
    algorithm: str | None = None
    box: tuple[int, int, int, int] | None = None
    channels: tuple[int, int] | None = None
    tile: tuple[int, int, int] | None = None
    cluster: tuple[int, int] | None = None
    schedule: str | None = None
    stages: int | None = None
    scheduler: str | None = None
    raster: str | None = None
    swizzle: int | None = None
    promotion: int | None = None
    split: int | None = None
    threads: int | None = None
    vector: int | None = None
    rows: int | None = None
    spans: Mapping[str, Span] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Stage(Located, ABC):
    """A statement that runs on our kernels. Each kind has its subclass in `kinds`."""

    kind: ClassVar[str]
    results: tuple[Result, ...]
    steps: tuple[Step, ...] = field(default=(), kw_only=True)
    geometry: Geometry = field(default=Geometry(), kw_only=True)
    options: Options = field(default=Options(), kw_only=True)
    sizes: tuple[Size, ...] = field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def stores_more(self) -> bool:
        """Whether it has a second result, or overwrites a tensor."""
        return len(self.results) > 1 or any(step.updates for step in self.steps)

    @property
    @abstractmethod
    def head(self) -> str:
        """Its text up to the first option, such as `gemm(x, w.T)`."""

    def where(self, *options: str) -> Span:
        """The place of the first of these options that is written, else of the stage."""
        return next((self.options.spans[name] for name in options if name in self.options.spans), self.span)


@dataclass(frozen=True)
class TorchOp(Located):
    """An op that is left to PyTorch. `op` is a name and an overload, such as `softmax.int`."""

    results: tuple[Tensor, ...]
    op: str
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...] = ()

    @property
    def function(self) -> str:
        return self.op.partition(".")[0]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*self.args, *(value for _, value in self.kwargs))


Statement = Stage | TorchOp


@dataclass(frozen=True)
class Target:
    """What kernels are made for, and the limits of the card."""

    arch: str = "sm_90a"
    shared_bytes: int = 232_448
    sms: int = 132

    @property
    def has_clusters(self) -> bool:
        return int(self.arch.removeprefix("sm_").rstrip("af")) >= 90


@dataclass(frozen=True)
class Program:
    """One `forward`. `dims` are the sizes that kernels are chosen for; they run at other sizes too."""

    dims: tuple[tuple[str, int], ...]
    inputs: tuple[Tensor | Fixed, ...]
    params: tuple[Tensor, ...]
    statements: tuple[Statement, ...]
    returns: tuple[Name, ...]
    # The text does not name it, since a program without options runs on any target.
    target: Target = field(default=Target(), compare=False)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(statement for statement in self.statements if isinstance(statement, Stage))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs and params that are tensors."""
        return tuple(item for item in (*self.inputs, *self.params) if isinstance(item, Tensor))

    def sizes(self, shape: tuple[Dim, ...]) -> tuple[int, ...]:
        dims = dict(self.dims)
        return tuple(dims[dim] if isinstance(dim, str) else dim for dim in shape)

    def extents(self, shape: tuple[Dim, ...]) -> tuple[int, ...]:
        """Sizes to lay a tensor out by. A named 1 counts as 2, since it may be larger at run time."""
        dims = dict(self.dims)
        return tuple(max(dims[dim], 2) if isinstance(dim, str) else dim for dim in shape)


def walk(argument: Argument) -> Iterator[Expr]:
    """Every expression node within, operands before their op."""
    if isinstance(argument, tuple | Call):
        for part in argument.args if isinstance(argument, Call) else argument:
            yield from walk(part)
    if isinstance(argument, Expr):
        yield argument


def names_read(argument: Argument) -> set[str]:
    return {node.name for node in walk(argument) if isinstance(node, Name)}


def size_of(shape: tuple[Dim, ...]) -> Expr:
    """The product of these dimensions, as an expression."""
    factors: Iterator[Expr] = (Name(dim) if isinstance(dim, str) else Number(dim) for dim in shape)
    return functools.reduce(lambda a, b: Call("mul", (a, b)), factors)
