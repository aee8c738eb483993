"""A B200's GEMM with block scales. See sm100_scales.cuh."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ucutlass.codegen.block_scales import RUNS, BlockScaledTemplate
from ucutlass.codegen.rules import Rule, check
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import MARGIN, Context
from ucutlass.codegen.tiles import given, round_up
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.choice import TYPICAL, configs
from ucutlass.kernels.sm100.config import Problem, Sm100Config, config_rules, option_rules, problem_of
from ucutlass.kernels.sm100.cost import gemm_cost
from ucutlass.kernels.sm100.gemm import Sm100Gemm
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage

# The scales need 32 columns of tensor memory beside each set of sums.
HEIGHT, WIDEST, RUN = 128, 224, 32
# A swizzled tile starts at a multiple of this.
STAGE_ALIGNMENT = 1024


@dataclass(frozen=True)
class ScaledConfig(Sm100Config):
    @property
    def stage_bytes(self) -> int:
        """Each block of a pair holds all of B's scales."""
        rows = self.tile[0] + round_up(self.tile[1], RUNS * RUN)
        return super().stage_bytes + round_up(rows * (self.line_bytes - self.tile[2]), STAGE_ALIGNMENT)


def _rules(problem: Problem, config: Sm100Config, card: ir.Target) -> Iterator[Rule]:
    yield Rule(
        "tile",
        config.tile[0] == HEIGHT and config.tile[1] <= WIDEST,
        f"a {config.tile_text} tile leaves tensor memory no place for block scales",
        f"use an m of {HEIGHT}, and an n of at most {WIDEST}",
    )
    yield from config_rules(problem, config, card)


def _configs(problem: Problem, options: ir.Options, card: ir.Target) -> list[ScaledConfig]:
    """The legal ones, or else one whose errors say why there is none."""
    plain = (ScaledConfig(**vars(each)) for each in configs(problem, options, card))
    every = [replace(each, stages=given(options.stages, each.fitting_stages(card))) for each in plain]
    legal = [each for each in every if all(rule.holds for rule in _rules(problem, each, card))]
    return legal or [next((each for each in every if each.tile[1] <= WIDEST), every[0])]


@functools.lru_cache(maxsize=4096)
def _default_config(problem: Problem, options: ir.Options, card: ir.Target) -> ScaledConfig:
    every, gpu = _configs(problem, options, card), replace(TYPICAL, sms=card.sms)
    if len(every) == 1:
        return every[0]
    seconds = {each: gemm_cost("", problem, each, gpu).seconds for each in every}
    near = MARGIN * min(seconds.values())
    return next(each for each in every if seconds[each] <= near)


class Sm100BlockScaled(BlockScaledTemplate[Sm100Config], Sm100Gemm):
    cuda, run = CudaTemplate("sm100_scales.cuh", "Sm100Gemm<Config>"), RUN

    def configure(self, stage: GemmStage, context: Context) -> Sm100Config:
        problem, options, card = problem_of(stage), stage.node.options, context.typed.program.target
        config, hint = _default_config(problem, options, card), "remove with_schedule"
        swapping = Rule("schedule", options.schedule != "swapped", "block scales cannot be swapped", hint)
        check(stage.node, (swapping, *option_rules(options), *_rules(problem, config, card)))
        return config

    def candidates(
        self, stage: GemmStage, config: Sm100Config, context: Context, gpu: Gpu
    ) -> Iterator[Sm100Config]:
        options = ir.Options(promotion=stage.node.options.promotion)
        return iter(_configs(problem_of(stage), options, context.typed.program.target))
