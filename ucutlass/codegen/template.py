"""The interface of a kernel template, which says how one target runs one kind of stage."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.gather import Gather
from ucutlass.codegen.layouts import PackedLayout
from ucutlass.codegen.source import TranslationUnit
from ucutlass.errors import ProgramError
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.stages import Typed, TypedStage
from ucutlass.language.terms import Shape
from ucutlass.runtime.plan import LaunchArguments

# The SMs of the emulator that checks a kernel. A persistent kernel's test sizes depend on it.
EMULATED_SMS = 4
# A configuration replaces another only if its estimate is this many times better. The estimate cannot tell
# smaller differences, and a usual kernel is likelier to be in the cache.
MARGIN = 1.03


def is_open(options: ir.Options) -> bool:
    """Whether they name no tuning option."""
    return replace(options, precision=None, output=None, promotion=None) == ir.Options()


class Config(Protocol):
    """All that decides a kernel. It is hashable, and two that are equal give the same kernel."""

    @property
    def options(self) -> ir.Options:
        """The options that give this configuration, whatever the defaults are."""


class Read(NamedTuple):
    """A tensor that a kernel reads, as it is declared or in a packed `layout`.

    With `view`, the tensor is first reshaped to that, and `new_dim` is the view's own dimension and its size.
    """

    tensor: str
    layout: PackedLayout | None = None
    view: Shape = ()
    new_dim: tuple[str, int] = ("", 0)

    @property
    def viewed(self) -> str:
        return f"{self.tensor}:in{'x'.join(map(str, self.view))}" if self.view else self.tensor

    @property
    def stored(self) -> str:
        """The name of what the kernel is given."""
        return self.layout.name(self.viewed) if self.layout else self.viewed


@dataclass(frozen=True)
class Context:
    """What a template knows of the program around its stage.

    `wanted` holds the layouts in which later kernels read each tensor, where None is the declared one. A
    kernel may store a result in one of them, which saves a copy. `may_write` says that some statement may
    overwrite a tensor. `comment` goes above the kernel. A stage that `is_copy` only changes a layout.

    The results that are `unaligned` are slices of a concatenation whose rows do not start at multiples of 16
    bytes. With `gather`, the kernel reads its first operand's rows from a table.
    """

    typed: Typed
    wanted: Mapping[str, Sequence[PackedLayout | None]]
    may_write: bool
    comment: str
    is_copy: bool = False
    unaligned: Set[str] = frozenset()
    gather: Gather | None = None


class Finish(NamedTuple):
    """A `stage` that completes a kernel's `partials`, whose `new_dim` the kernel is the first to have."""

    partials: tuple[ir.Tensor, ...]
    new_dim: tuple[str, int]
    stage: TypedStage
    comment: str


class Emitted(NamedTuple):
    """One launch and its source. The source's file is named after `label`.

    `prepare` is a stage that runs first, with its template, such as one that packs weights in a layout of
    the kernel's own.
    """

    label: str
    launch: LaunchArguments
    unit: TranslationUnit
    finish: Finish | None = None
    prepare: "tuple[Template[Any, Any], TypedStage] | None" = None


class Rounding(NamedTuple):
    """How a kernel rounds its sums. Without `kept_bits`, it adds in IEEE fp32.

    Tensor cores add `block` products to the sum at once, each cut to `kept_bits` below the largest exponent
    of them all. Every `promotion` elements of K the sum moves to the CUDA cores: all of it, or only its
    leading bits if the kernel `keeps_remainder`.
    """

    precision: str = "fp32"
    kept_bits: int = 0
    block: int = 0
    promotion: int = 0
    keeps_remainder: bool = False


class TestSize(NamedTuple):
    """A run takes the `path` through a kernel if the product of the dimensions `extent` exceeds `beyond`."""

    path: str
    extent: Shape
    beyond: int


_Stage = TypeVar("_Stage", bound=TypedStage)
_Config = TypeVar("_Config", bound=Config)


class Template(ABC, Generic[_Stage, _Config]):
    """`kind` names the stages that it is for.

    Templates that have a `handicap` compete for a stage, each with its estimate times that. A kernel
    that `stores_slices` takes any strides for a result, apart from that of its innermost axis.
    """

    kind: str
    handicap: float | None = None
    stores_slices = False

    @abstractmethod
    def accepts(self, stage: _Stage) -> bool:
        """Whether it runs this stage of its kind. Whether the stage is legal is for `configure` to say."""

    @abstractmethod
    def reads(self, stage: _Stage, typed: Typed) -> Iterable[Read]:
        """Every tensor that the stage reads. The compiler makes the packed layouts that are asked for."""

    @abstractmethod
    def configure(self, stage: _Stage, context: Context) -> _Config:
        """Fills in the options that are left open. Raises ProgramError for those that break a rule."""

    @abstractmethod
    def candidates(self, stage: _Stage, config: _Config, context: Context, gpu: Gpu) -> Iterable[_Config]:
        """The other configurations that the tuner should consider."""

    @abstractmethod
    def emit(self, stage: _Stage, config: _Config, context: Context) -> Emitted: ...

    @abstractmethod
    def cost(self, stage: _Stage, config: _Config, gpu: Gpu) -> StageCost: ...

    @abstractmethod
    def rounding(self, stage: _Stage, config: _Config) -> Rounding: ...

    @abstractmethod
    def test_sizes(self, stage: _Stage, config: _Config) -> Iterable[TestSize]:
        """The paths that only a large enough run takes, such as repeated loops and second tiles."""

    def launches(self, config: _Config) -> int:
        """The kernels that one call of its entry point starts."""
        return 1

    def can_gather(self, stage: _Stage, typed: Typed, name: str) -> bool:
        """Whether it can read the rows of this tensor from a table, as `Context.gather` asks."""
        return False

    def can_improve(self, config: _Config, cost: StageCost) -> bool:
        """False if no candidate can have a better estimate, which saves working them out."""
        return True

    def ranked(
        self, stage: _Stage, config: _Config, context: Context, gpu: Gpu
    ) -> list[tuple[float, _Config]]:
        """This configuration and the other candidates, each after its score in seconds, the best first."""
        scores = {config: self.cost(stage, config, gpu).seconds / MARGIN}
        for other in self.candidates(stage, config, context, gpu):
            scores.setdefault(other, self.cost(stage, other, gpu).seconds)
        return sorted(((score, each) for each, score in scores.items()), key=lambda entry: entry[0])

    def choose(self, stage: _Stage, context: Context, gpu: Gpu) -> _Config:
        """The stage's configuration. One that names no tuning option gets the best estimate on this card."""
        config = self.configure(stage, context)
        while is_open(stage.node.options) and self.can_improve(config, self.cost(stage, config, gpu)):
            if (best := self.ranked(stage, config, context, gpu)[0][1]) == config:
                break
            config = best
        return config

    def legal(self, stage: _Stage, context: Context, choices: Iterable[ir.Options]) -> Iterator[_Config]:
        """The configurations of those choices that break no rule."""
        for options in choices:
            with contextlib.suppress(ProgramError):
                yield self.configure(stage.with_options(options), context)


@dataclass(frozen=True)
class Target:
    """An architecture that kernels are made for. The first of its `templates` that accepts a stage runs it.

    It `runs_on` cards of these compute capabilities. If it `has_ptx`, the driver can also compile it for any
    later card. `limits` are the shared bytes and SMs that it assumes, if it does not take the card's own.
    `nvcc_flags` are those that it needs beyond the toolchain's, which derives -gencode from `arch`.
    """

    arch: str
    runs_on: frozenset[tuple[int, int]]
    templates: tuple[Template[Any, Any], ...]
    nvcc_flags: tuple[str, ...] = ()
    has_ptx: bool = False
    limits: tuple[int, int] | None = None

    def template_for(self, stage: TypedStage) -> Template[Any, Any]:
        for template in self.templates:
            if template.kind == stage.kind and template.accepts(stage):
                return template
        what = f"{stage.kind} stage" + f" in {stage.precision}" * bool(stage.precision)
        hint = "choose another precision or GPU, or leave the op to PyTorch"
        raise ProgramError(f"the {self.arch} target has no {what}", hint, stage.node.where("precision"))
