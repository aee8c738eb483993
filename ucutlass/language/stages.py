"""What a stage kind must say of itself, and a program whose types are worked out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from ucutlass.language import ir
from ucutlass.language.layouts import Strides
from ucutlass.language.ops import SEEDS
from ucutlass.language.scope import Scope
from ucutlass.language.terms import Shape, Term, reachable
from ucutlass.language.weights import WeightOnly

Sizes = Mapping[str, int]


def volume(shape: Iterable[ir.Dim], sizes: Sizes) -> int:
    return math.prod(sizes[dim] if isinstance(dim, str) else dim for dim in shape)


class GemmShape(NamedTuple):
    """Work counted as `matrices` GEMMs of one size. Pointwise work has a `k` of 0."""

    matrices: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class TypedStage(ABC):
    """What a stage computes, on any GPU. Only a stage that multiplies operands of `dtype` has a precision."""

    node: ir.Stage
    dtype: str
    precision: str | None

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def kind(self) -> str:
        return self.node.kind

    def with_options(self, options: ir.Options) -> Self:
        return replace(self, node=replace(self.node, options=options))

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Term]:
        """The term that it stores in each tensor, by the tensor's name."""

    @property
    def roots(self) -> list[Term]:
        """The terms that its kernel computes: its values, and any that it multiplies."""
        return list(self.values.values())

    @cached_property
    def terms(self) -> list[Term]:
        """All the terms that its roots need, operands first."""
        return reachable(self.roots)

    @abstractmethod
    def with_terms(self, new: Mapping[Term, Term]) -> Self:
        """The same stage with each of its terms replaced."""

    @abstractmethod
    def as_gemm(self, sizes: Sizes) -> GemmShape:
        """The size of its work, at these sizes of the dimensions."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """The FLOPs of its matrix multiplication at the program's sizes, without any padding."""

    @property
    @abstractmethod
    def reduced_dims(self) -> Shape:
        """The dimensions whose full size a sample must keep to show the error of the stage's precision."""

    @property
    def updates(self) -> tuple[str, ...]:
        """The tensors that it overwrites."""
        return tuple(step.name for step in self.node.steps if step.updates and step.name)

    @property
    def aliases(self) -> Mapping[str, str]:
        """Its results that are only new names, each with the tensor that it stands for."""
        return {}

    @property
    def subscripts(self) -> list[Term]:
        """Its loads and stores through subscripts."""
        return [term for term in self.terms if term.axes]

    @property
    def derives_sizes(self) -> bool:
        """Whether some of its sizes are computed from others, as a convolution's output length is."""
        return False

    @property
    def offsets(self) -> Mapping[str, ir.Dim]:
        """The integer tensors that cut a dimension into groups, each with that dimension."""
        return {}

    @property
    def indexed_dims(self) -> Shape:
        """The dimensions that its integer operands index, if any do."""
        return ()

    @property
    def can_set_precision(self) -> bool:
        """Whether a precision that is chosen for the whole program applies to this stage."""
        return self.precision is not None

    def nearest_precision(self, precision: str) -> str:
        """The mode that it takes when this one is chosen for the whole program. It is no less exact."""
        return precision


class Kind(NamedTuple):
    """A row of the table of stage kinds.

    A stage starts with one of the `heads`, and `operands` is the grammar of what stands in its brackets.
    `build` makes its IR node from the head, the results, the operands and the keyword fields of `ir.Stage`.
    """

    heads: tuple[str, ...]
    operands: str
    options: tuple[str, ...]
    build: Callable[..., ir.Stage]
    type: Callable[[Scope, Any], TypedStage]
    geometry: tuple[str, ...] = (
        "along",
        "window",
        "stride",
        "padding",
        "dilation",
        "ceil",
        "extra",
        "groups",
    )


_Stage = TypeVar("_Stage", bound=TypedStage)


@dataclass(frozen=True)
class Typed:
    """`roots` gives, for each view, the tensor that owns its memory. `read` are the tensors that are used."""

    program: ir.Program
    types: Mapping[str, ir.TensorType]
    strides: Mapping[str, Strides]
    roots: Mapping[str, str]
    stages: Mapping[str, TypedStage]
    read: frozenset[str]
    weights: WeightOnly

    def _computing(self, once: bool) -> list[ir.TorchOp]:
        ops = (op for op in self.program.statements if isinstance(op, ir.TorchOp) and not self.is_view(op))
        return [op for op in ops if (op.results[0].name in self.weights.origins) == once]

    @property
    def fallbacks(self) -> list[ir.TorchOp]:
        """The ops that PyTorch computes in every call."""
        return self._computing(once=False)

    @property
    def torch_ops(self) -> tuple[str, ...]:
        """Drawing the seed of a dropout or of other random numbers is none of the model's work."""
        ops = (op for op in self.fallbacks if (op.function, op.args[:1]) != ("randint", (ir.Number(SEEDS),)))
        return tuple(f"aten.{op.function}" for op in ops)

    @property
    def weight_ops(self) -> tuple[str, ...]:
        """The ops that PyTorch computes from weights alone, and again only when those change."""
        return tuple(f"aten.{op.function}" for op in self._computing(once=True))

    @property
    def multiplying(self) -> list[TypedStage]:
        """The stages that have a precision."""
        return [stage for stage in self.stages.values() if stage.precision]

    def of_kind(self, kind: type[_Stage]) -> dict[str, _Stage]:
        """The stages of one kind, by name."""
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, kind)}

    def is_view(self, statement: ir.TorchOp) -> bool:
        return statement.results[0].name in self.roots
