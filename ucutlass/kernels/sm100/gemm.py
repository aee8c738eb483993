"""The gemm stage on a B200. The kernel's logic is in sm100_gemm.cuh and the headers that it includes."""

from collections.abc import Iterator

from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.gemm import TRIANGLES, GemmKernel, GemmTemplate, Layouts, tile_sizes
from ucutlass.codegen.rules import check
from ucutlass.codegen.scalar_function import flag
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import EMULATED_SMS, Context, Rounding, TestSize
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.choice import configs, default_config, is_legal
from ucutlass.kernels.sm100.config import Sm100Config, config_rules, option_rules, problem_of
from ucutlass.kernels.sm100.cost import gemm_cost
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.precisions import PRECISIONS


def _sum_scales(gemm: GemmStage) -> str:
    if not (groups := [codes.group for codes in gemm.codes if codes]):
        return ""
    return f"\n  using SumScales = GroupScales<{groups[0]}, {', '.join(map(flag, gemm.codes))}>;"


class Sm100Gemm(GemmTemplate[Sm100Config]):
    cuda, loads = CudaTemplate("sm100_gemm.cuh", "Sm100Gemm<Config>"), "tma"

    def accepts(self, stage: GemmStage) -> bool:
        return PRECISIONS[stage.precision].on_tensor_cores

    def configure(self, stage: GemmStage, context: Context) -> Sm100Config:
        problem, options, card = problem_of(stage), stage.node.options, context.typed.program.target
        config = default_config(problem, options, card)
        check(stage.node, (*option_rules(options), *config_rules(problem, config, card)))
        return config

    def candidates(
        self, stage: GemmStage, config: Sm100Config, context: Context, gpu: Gpu
    ) -> Iterator[Sm100Config]:
        problem, card = problem_of(stage), context.typed.program.target
        others = configs(problem, ir.Options(promotion=stage.node.options.promotion), card)
        return (each for each in others if is_legal(problem, each, card))

    def can_improve(self, config: Sm100Config, cost: StageCost) -> bool:
        """`configure` has searched the candidates already."""
        return False

    def strip_columns(self, gemm: GemmStage, config: Sm100Config) -> int:
        return config.strip(gemm.window)

    def instantiate(self, gemm: GemmStage, config: Sm100Config, layouts: Layouts) -> GemmKernel:
        triangles = (
            f"kTriangle{x} = Triangle::{TRIANGLES[shape]}"
            for x, shape in zip("ABD", gemm.triangles, strict=True)
        )
        members = f"""{config.members}
  static constexpr bool kKMajorA = {flag(layouts.k_major[0])}, kKMajorB = {flag(layouts.k_major[1])};
  static constexpr bool kKeepsIntegers = {flag(gemm.keeps_integers)};
  static constexpr bool kHasPartials = {flag(config.split > 1)}, kGrouped = {flag(gemm.node.groups)};
  static constexpr Triangle {", ".join(triangles)};{_sum_scales(gemm)}

  static constexpr int kStrip = {config.strip(gemm.window)};
  using Fused = Function;"""
        return GemmKernel(members, sizes=(config.split,))

    def cost(self, stage: GemmStage, config: Sm100Config, gpu: Gpu) -> StageCost:
        return gemm_cost(stage.name, problem_of(stage), config, gpu)

    def launches(self, config: Sm100Config) -> int:
        return 1 + (config.split > 1)

    def rounding(self, stage: GemmStage, config: Sm100Config) -> Rounding:
        """The parts of K are ignored, and only err less."""
        return config.rounding

    def test_sizes(self, stage: GemmStage, config: Sm100Config) -> Iterator[TestSize]:
        parts = min(config.split, EMULATED_SMS)
        yield from tile_sizes(stage, config.rows, config.tile[1])
        for path, count in (("a second k-tile", 1), *config.mainloop_paths()):
            yield TestSize(path, (stage.k_dim,), count * config.k_per_tile * parts)
        path, tiles = config.reuse_of_sums()
        across = parts * (2 if stage.n > config.tile[1] else 1)
        yield TestSize(path, (*stage.batch, *stage.rows), config.rows * (tiles // across))
