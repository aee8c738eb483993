"""The conv stage on a B200, as an implicit GEMM with im2col TMA. The kernel's logic is in sm100_conv.cuh."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.conv import ConvTemplate, mainloop_sizes, size_rule, suits_im2col
from ucutlass.codegen.cost import StageCost
from ucutlass.codegen.rules import check
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import Context, Rounding, TestSize
from ucutlass.codegen.tiles import given, mma_steps, round_up, swizzled_ks
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.conv_cost import ConvProblem, conv_cost, conv_problem
from ucutlass.kernels.sm100.mainloop import (
    TYPICAL,
    WIDTHS,
    MainloopConfig,
    clusters,
    hopper_rules,
    mainloop_rules,
    most_usual_best,
    usual_promotion,
)
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Typed

HINT = "remove it: a convolution on sm_100a has with_tile, with_cluster, with_stages and with_promotion"


def _configs(problem: ConvProblem, options: ir.Options, card: ir.Target) -> Iterator[MainloopConfig]:
    """Those that keep the options that are given, whether legal or not. The most usual come first."""
    precision = problem.precision
    widths = [n for n in WIDTHS if n < problem.outputs + WIDTHS[-1]] or WIDTHS
    steps = problem.taps_per_phase * mma_steps(precision, problem.inputs)
    promotion = given(options.promotion, usual_promotion(precision, steps))
    channels = problem.inputs * PRECISIONS[precision].parts
    depths = sorted(swizzled_ks(precision), key=lambda k: round_up(channels, k))
    tiles = [(m, n, k) for m, k, n in itertools.product((128, 64), depths, widths)]
    for tile in [options.tile] if options.tile else tiles:
        for cluster in clusters(options, tile[0]):
            config = MainloopConfig(precision, tile, 0, promotion, cluster)
            yield replace(config, stages=given(options.stages, config.fitting_stages(card)))


def _is_legal(config: MainloopConfig, card: ir.Target) -> bool:
    return all(rule.holds for rule in mainloop_rules(config, swizzled_ks(config.precision), card))


@functools.lru_cache(maxsize=4096)
def _default_config(problem: ConvProblem, options: ir.Options, card: ir.Target) -> MainloopConfig:
    gpu = replace(TYPICAL, sms=card.sms)
    return most_usual_best(
        list(_configs(problem, options, card)),
        lambda each: _is_legal(each, card),
        lambda each: conv_cost("", problem, each, gpu).seconds,
    )


class Sm100Conv(ConvTemplate[MainloopConfig]):
    cuda = CudaTemplate("sm100_conv.cuh", "Sm100Conv<Config, Function>")
    implicit_gemm = True

    def accepts(self, stage: ConvStage) -> bool:
        return suits_im2col(stage)

    def configure(self, stage: ConvStage, context: Context) -> MainloopConfig:
        options, card = stage.node.options, context.typed.program.target
        check(stage.node, [size_rule(stage)])
        config = _default_config(conv_problem(stage), options, card)
        depths = swizzled_ks(config.precision)
        check(stage.node, (*hopper_rules(options, HINT), *mainloop_rules(config, depths, card)))
        return config

    def candidates(
        self, stage: ConvStage, config: MainloopConfig, context: Context, gpu: Gpu
    ) -> Iterator[MainloopConfig]:
        card = context.typed.program.target
        others = _configs(conv_problem(stage), ir.Options(promotion=stage.node.options.promotion), card)
        return (each for each in others if _is_legal(each, card))

    def can_improve(self, config: MainloopConfig, cost: StageCost) -> bool:
        """`configure` has searched the candidates already."""
        return False

    def members(self, conv: ConvStage, config: MainloopConfig, typed: Typed) -> str:
        return f"""{config.members}
  static constexpr int kK = {config.tile[2]};
  static constexpr bool kKMajorA = true, kKMajorB = true;"""

    def cost(self, stage: ConvStage, config: MainloopConfig, gpu: Gpu) -> StageCost:
        return conv_cost(stage.name, conv_problem(stage), config, gpu)

    def rounding(self, stage: ConvStage, config: MainloopConfig) -> Rounding:
        return config.rounding

    def test_sizes(self, stage: ConvStage, config: MainloopConfig) -> Iterator[TestSize]:
        (batch, _, *lengths), (path, tiles) = stage.shape, config.reuse_of_sums()
        yield from mainloop_sizes(stage, config, config.rows)
        across = 2 if stage.outputs > config.tile[1] else 1
        yield TestSize(path, (stage.groups, batch, *lengths), config.rows * (tiles // across))
