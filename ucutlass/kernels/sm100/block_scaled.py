"""A B200's GEMM with block scales. See sm100_scales.cuh."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ucutlass.codegen.block_scales import RUNS, BlockScaledTemplate
from ucutlass.codegen.rules import Rule, check
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import Context
from ucutlass.codegen.tiles import given, round_up
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.choice import configs
from ucutlass.kernels.sm100.config import Problem, Sm100Config, config_rules, option_rules, problem_of
from ucutlass.kernels.sm100.cost import gemm_cost
from ucutlass.kernels.sm100.gemm import Sm100Gemm
from ucutlass.kernels.sm100.mainloop import TYPICAL, WIDTHS, most_usual_best
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage

# The scales need 32 columns of tensor memory beside each set of sums.
HEIGHT, WIDEST, DEPTH, RUN = 128, 224, 128, 32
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
    m, n, k = config.tile
    yield Rule(
        "tile",
        (m, k) == (HEIGHT, DEPTH) and n in WIDTHS and n <= WIDEST,
        f"sm_100a has no {config.tile_text} tile with block scales",
        f"use an m of {HEIGHT}, an n of at most {WIDEST} that is a multiple of 32, and a k of {DEPTH}",
    )
    yield from config_rules(problem, config, card)


def _is_legal(problem: Problem, config: Sm100Config, card: ir.Target) -> bool:
    return all(rule.holds for rule in _rules(problem, config, card))


def _configs(problem: Problem, options: ir.Options, card: ir.Target) -> Iterator[ScaledConfig]:
    for plain in configs(problem, options, card):
        if options.tile or plain.tile[1] <= WIDEST:
            config = ScaledConfig(**vars(plain))
            yield replace(config, stages=given(options.stages, config.fitting_stages(card)))


@functools.lru_cache(maxsize=4096)
def _default_config(problem: Problem, options: ir.Options, card: ir.Target) -> ScaledConfig:
    gpu = replace(TYPICAL, sms=card.sms)
    return most_usual_best(
        list(_configs(problem, options, card)),
        lambda each: _is_legal(problem, each, card),
        lambda each: gemm_cost("", problem, each, gpu).seconds,
    )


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
        problem, card = problem_of(stage), context.typed.program.target
        others = _configs(problem, ir.Options(promotion=stage.node.options.promotion), card)
        return (each for each in others if _is_legal(problem, each, card))
