"""The gemm stage on sm_80. The kernel's logic is in sm80_gemm.cuh."""

from collections.abc import Iterator

from ucutlass.codegen.epilogue_cost import epilogue_instructions, stored_bytes
from ucutlass.codegen.gemm import GemmKernel, GemmTemplate, Layouts, gemm_flops, mainloop_sizes, matrices_of_b
from ucutlass.codegen.scalar_function import flag
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import TestSize
from ucutlass.codegen.tiles import with_scales
from ucutlass.kernels.sm80.mainloop import Problem, Sm80Config, Sm80Template, tile_members
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage

# The columns that a warp holds in the usual tile.
USUAL_STRIP = 64


class Sm80Gemm(Sm80Template[GemmStage], GemmTemplate[Sm80Config]):
    cuda = CudaTemplate("sm80_gemm.cuh", "Sm80Gemm<Config>")
    loads, prefers_wide = "aligned", True
    gathers = True

    def problem(self, stage: GemmStage) -> Problem:
        stored = stage.batches * stored_bytes(stage, max(stage.window, USUAL_STRIP))
        lines = stage.batches * stage.m + (1 if stage.shares_b else stage.batches) * stage.n * matrices_of_b(
            stage
        )
        moved = (
            int(lines * stage.stored_k * ir.DTYPES[stage.dtype].size * with_scales(stage.precision)) + stored
        )
        sizes = stage.batches, stage.m, stage.n, 1, stage.stored_k
        return Problem(*sizes, gemm_flops(stage), moved, stored, epilogue_instructions(stage), stage.window)

    def strip_columns(self, gemm: GemmStage, config: Sm80Config) -> int:
        return config.warp_tile[1]

    def instantiate(self, gemm: GemmStage, config: Sm80Config, layouts: Layouts) -> GemmKernel:
        return GemmKernel(f"""{tile_members(config)}
  static constexpr bool kGrouped = {flag(gemm.node.groups)}, kKeepsIntegers = {flag(gemm.keeps_integers)};
  using Fused = Function;""")

    def test_sizes(self, stage: GemmStage, config: Sm80Config) -> Iterator[TestSize]:
        return mainloop_sizes(stage, config)
