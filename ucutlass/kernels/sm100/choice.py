"""Fills in the open options of a B200's GEMM, by their estimates."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.tiles import given, mma_steps, swizzled_ks
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.config import Problem, Sm100Config, config_rules
from ucutlass.kernels.sm100.cost import gemm_cost
from ucutlass.kernels.sm100.mainloop import TYPICAL, WIDTHS, clusters, most_usual_best, usual_promotion
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_codes import SCALED_GROUP

# A part of K that is shorter is not worth its partial sums.
LEAST_K_TILES = 4


def is_legal(problem: Problem, config: Sm100Config, card: ir.Target) -> bool:
    return all(rule.holds for rule in config_rules(problem, config, card))


def _splits(problem: Problem, config: Sm100Config, card: ir.Target) -> set[int]:
    """Those that fill one wave, or two."""
    down, across = config.tile_counts(problem)
    blocks, most = max(1, problem.batches * down * across * config.blocks), config.k_tiles(problem)
    return {max(1, min(waves * card.sms // blocks, most // LEAST_K_TILES, card.sms)) for waves in (0, 1, 2)}


def configs(problem: Problem, options: ir.Options, card: ir.Target) -> Iterator[Sm100Config]:
    """Those that keep the options that are given, whether legal or not. The most usual come first."""
    # The estimate does not know of spills.
    widths = [n for n in WIDTHS if n <= 128 or not problem.is_crowded]
    tiles = [(m, n, swizzled_ks(problem.precision)[0]) for m in (128, 64) for n in widths]
    usual = usual_promotion(problem.precision, mma_steps(problem.precision, problem.k))
    promotion = given(options.promotion, SCALED_GROUP if problem.scaled_sides else usual)
    for tile in [options.tile] if options.tile else tiles:
        for cluster in clusters(options, tile[0]):
            config = Sm100Config(problem.precision, tile, 0, promotion, cluster, 1)
            config = replace(config, stages=given(options.stages, config.fitting_stages(card)))
            splits = sorted(_splits(problem, config, card)) if options.split is None else [options.split]
            yield from (replace(config, split=split) for split in splits)


@functools.lru_cache(maxsize=4096)
def default_config(problem: Problem, options: ir.Options, card: ir.Target, gpu: Gpu = TYPICAL) -> Sm100Config:
    gpu = replace(gpu, sms=card.sms)
    return most_usual_best(
        list(configs(problem, options, card)),
        lambda each: is_legal(problem, each, card),
        lambda each: gemm_cost("", problem, each, gpu).seconds,
    )
