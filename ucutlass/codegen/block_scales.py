"""The launches that prepare block-scaled operands. cuda/block_scales.cuh describes what they store."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ucutlass.codegen.cost import StageCost, streaming_cost
from ucutlass.codegen.encoding import product_of
from ucutlass.codegen.gemm import GemmKernel, GemmTemplate, Layouts, Matrices, sizes_along_k
from ucutlass.codegen.rules import MAX_EXTENT
from ucutlass.codegen.source import TranslationUnit
from ucutlass.codegen.template import Context, Emitted, Read, Rounding, Template, TestSize
from ucutlass.codegen.tiles import MMA_K_BYTES, TileConfig, ceil_div, round_up
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.precisions import BLOCK_FORMATS
from ucutlass.language.stages import GemmShape, Sizes, Typed, TypedStage, volume
from ucutlass.language.terms import Shape, Term
from ucutlass.runtime.plan import Expression, LaunchArguments, Operand

# A word of packed scales holds this many, and their rows are interleaved from this many runs.
WORD, RUNS = 4, 4
# The bytes of K for which packed scales are filled up with zeros. It is the longest k-tile.
PADDED_BYTES = 128
KEPT_BITS = {"mxfp8": 25, "nvfp4": 35}


@dataclass(frozen=True)
class Prepared(TypedStage):
    """A stage that the compiler adds before a `gemm`, for its A or its B, whose leading axes are `batch`."""

    gemm: GemmStage
    side: int
    batch: Shape
    flops = 0
    reduced_dims = ()
    updates = ()

    @classmethod
    def of(cls, gemm: GemmStage, side: int, typed: Typed) -> Self:
        shape = typed.types[(gemm.node.a, gemm.node.b)[side].name].shape
        return cls(gemm.node, gemm.dtype, None, gemm, side, shape[: -2 if side else -1 - len(gemm.rows)])

    @property
    def name(self) -> str:
        return f"{self.gemm.name}:{'ab'[self.side]}"

    @property
    def rows(self) -> Shape:
        return (self.gemm.columns,) if self.side else self.gemm.rows

    @property
    def lines(self) -> tuple[int, int]:
        """The matrices, and the rows of each, at the program's sizes."""
        return self.gemm.batches if self.batch else 1, (self.gemm.m, self.gemm.n)[self.side]

    @property
    def codes(self) -> Matrices:
        operand = (self.gemm.node.a, self.gemm.node.b)[self.side]
        return Matrices(
            operand.name, self.batch, self.rows, (self.gemm.k_dim,), operand.transposed != bool(self.side)
        )

    @property
    def scales(self) -> Matrices:
        name, groups = self.gemm.blocks[self.side]
        return self.codes._replace(name=name, columns=(groups,))

    @property
    def groups(self) -> int:
        return ceil_div(self.gemm.k, BLOCK_FORMATS[self.gemm.precision].group)

    @property
    def values(self) -> dict[str, Term]:
        return {self.name: Term("load", name=self.codes.name)}

    def with_terms(self, new: Mapping[Term, Term]) -> Self:
        return self

    def as_gemm(self, sizes: Sizes) -> GemmShape:
        return GemmShape(
            volume(self.batch, sizes), volume(self.rows, sizes), volume(self.codes.columns, sizes), 0
        )


class Preparer(Template[Prepared, "Preparer"]):
    """It has no options, and is its own configuration. A's launch comes with that of `for_b` before it."""

    kind, options = "gemm", ir.Options()
    for_b: "Preparer | None"

    @abstractmethod
    def launch(self, stage: Prepared) -> tuple[str, LaunchArguments, TranslationUnit]: ...

    @abstractmethod
    def moved_bytes(self, stage: Prepared) -> int: ...

    def accepts(self, stage: Prepared) -> bool:
        return True

    def reads(self, stage: Prepared, typed: Typed) -> list[Read]:
        return [Read(operand["name"]) for operand in self.launch(stage)[1]["operands"]]

    def configure(self, stage: Prepared, context: Context) -> Self:
        return self

    def candidates(self, stage: Prepared, config: Any, context: Context, gpu: Gpu) -> tuple[()]:
        return ()

    def emit(self, stage: Prepared, config: Any, context: Context) -> Emitted:
        before = (self.for_b, Prepared.of(stage.gemm, 1, context.typed)) if self.for_b else None
        return Emitted(*self.launch(stage), prepare=before)

    def cost(self, stage: Prepared, config: Any, gpu: Gpu) -> StageCost:
        return streaming_cost(stage.name, stage.kind, self.moved_bytes(stage), gpu)

    def rounding(self, stage: Prepared, config: Any) -> Rounding:
        return Rounding()

    def test_sizes(self, stage: Prepared, config: Any) -> tuple[TestSize, ...]:
        return ()


@dataclass(frozen=True)
class ScalePacker(Preparer):
    """Packs an operand's scales for tiles of `height` rows, in which runs of `run` rows are interleaved."""

    height: int
    run: int
    for_b: "ScalePacker | None" = None

    def _view(self, stage: Prepared) -> list[Expression]:
        words = PADDED_BYTES // BLOCK_FORMATS[stage.gemm.precision].stored_group // WORD
        tiles = ["ceil_div", product_of(stage.rows), self.height]
        length = product_of([["ceil_div", stage.gemm.k_dim, PADDED_BYTES], words])
        return [product_of(stage.batch), tiles, length, round_up(self.height, RUNS * self.run)]

    def operand(self, stage: Prepared) -> Operand:
        return {"name": stage.name, "view": self._view(stage), "form": "dense"}

    def launch(self, stage: Prepared) -> tuple[str, LaunchArguments, TranslationUnit]:
        view = self._view(stage)
        launch: LaunchArguments = {
            "derive": sizes_along_k(stage.gemm),
            "results": [{**self.operand(stage), "dtype": "int32", "shape": view}],
            "operands": [stage.scales.operand("any")],
            "sizes": [*view, product_of(stage.rows), *stage.scales.columns],
            "constants": [self.height, self.run],
            "scalars": [],
            "max_size": MAX_EXTENT,
        }
        comment = "Packs block scales in the order in which the tensor cores take them."
        kernel = f"PackScales<{stage.gemm.precision.capitalize()}>"
        return "scales", launch, TranslationUnit(comment, ("block_scales.cuh",), "", kernel)

    def moved_bytes(self, stage: Prepared) -> int:
        (matrices, rows), in_tile = (
            stage.lines,
            PADDED_BYTES // BLOCK_FORMATS[stage.gemm.precision].stored_group,
        )
        padded = ceil_div(rows, self.height) * round_up(self.height, RUNS * self.run)
        return matrices * (rows * stage.groups + padded * round_up(stage.groups, in_tile))


_Config = TypeVar("_Config", bound=TileConfig)


class BlockScaledTemplate(GemmTemplate[_Config]):
    """Gives the GEMM that follows it among the bases two last operands: the packed scales of A and of B.

    Its tensor cores take the scales of rows that lie a `run` apart together.
    """

    run: int
    # A gather's indices would take the place at which the kernel looks for the scales.
    gathers = False

    def accepts(self, stage: GemmStage) -> bool:
        return bool(stage.blocks)

    def reads(self, stage: GemmStage, typed: Typed) -> list[Read]:
        return [*super().reads(stage, typed), *(Read(scales.name) for scales in stage.blocks)]

    def instantiate(self, gemm: GemmStage, config: _Config, layouts: Layouts) -> GemmKernel:
        kernel = super().instantiate(gemm, config, layouts)  # type: ignore[safe-super]
        return kernel._replace(members=f"{kernel.members}\n  using Format = {gemm.precision.capitalize()};")

    def emit(self, stage: GemmStage, config: _Config, context: Context) -> Emitted:
        emitted, for_b = super().emit(stage, config, context), ScalePacker(config.tile[1], self.run)
        for_a = ScalePacker(config.tile[0], self.run, for_b)
        a, b = (Prepared.of(stage, side, context.typed) for side in (0, 1))
        operands = [*emitted.launch["operands"], for_a.operand(a), for_b.operand(b)]
        return emitted._replace(launch={**emitted.launch, "operands": operands}, prepare=(for_a, a))

    def rounding(self, stage: GemmStage, config: _Config) -> Rounding:
        """As docs/emulator.md has it. A promotion counts stored elements."""
        packed = BLOCK_FORMATS[stage.precision].packed
        return Rounding(
            stage.precision, KEPT_BITS[stage.precision], packed * MMA_K_BYTES, packed * config.promotion
        )


def expanded_k(gemm: GemmStage) -> str:
    """The dimension that counts the values along K, where the operands' own may count pairs."""
    return f"{gemm.name}:k"


@dataclass(frozen=True)
class Expander(Preparer):
    """Multiplies an operand by its scales, into aligned rows of bf16."""

    for_b: "Expander | None" = None

    def launch(self, stage: Prepared) -> tuple[str, LaunchArguments, TranslationUnit]:
        gemm, k = stage.gemm, expanded_k(stage.gemm)
        view = [product_of(stage.batch), product_of(stage.rows), k]
        shape: list[Expression] = [*stage.batch, *stage.rows, k]
        launch: LaunchArguments = {
            "derive": [*sizes_along_k(gemm), [k, ["mul", gemm.k_dim, BLOCK_FORMATS[gemm.precision].packed]]],
            "results": [
                {"name": stage.name, "dtype": "bfloat16", "shape": shape, "aligned": True, "view": view}
            ],
            "operands": [stage.codes.operand("any"), stage.scales.operand("any")],
            "sizes": view,
            "scalars": [],
            "max_size": MAX_EXTENT,
        }
        comment, kernel = (
            "Expands a block-scaled operand to bf16.",
            f"ExpandBlocks<{gemm.precision.capitalize()}>",
        )
        return "expand", launch, TranslationUnit(comment, ("block_scales.cuh",), "", kernel)

    def moved_bytes(self, stage: Prepared) -> int:
        matrices, rows = stage.lines
        return matrices * rows * (stage.gemm.stored_k + stage.groups + 2 * stage.gemm.k)
