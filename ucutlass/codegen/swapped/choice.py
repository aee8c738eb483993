"""Fills in the open options of the swapped GEMM, by their estimates."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.swapped.config import (
    HEIGHTS,
    MAX_STAGES,
    MAX_SUMS,
    ROW_BYTES,
    WIDTHS,
    Problem,
    SwappedConfig,
)
from ucutlass.codegen.swapped.cost import least_bytes, swapped_cost
from ucutlass.codegen.swapped.rules import swapped_rules
from ucutlass.codegen.template import MARGIN
from ucutlass.codegen.tiles import (
    STEPS_WITHOUT_PROMOTION,
    given,
    mma_steps,
    promotion_interval,
    sms_for_clusters,
)
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.gemm_codes import SCALED_GROUP

FEW_ROWS = 64
SPLITS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192)
# Fewer stages leave DRAM idle while a block waits at its barrier.
ENOUGH_STAGES = 4
# Each tile reads A again. Of configurations that the estimate cannot tell apart, those are preferred that
# ask L2 for at most this many times the least bytes.
LITTLE_TRAFFIC = 1.14


def is_legal(config: SwappedConfig) -> bool:
    return all(rule.holds for rule in swapped_rules(config))


def _completed(config: SwappedConfig, options: ir.Options) -> SwappedConfig:
    """With its promotion and stages. Blocks that outnumber the SMs share them, if enough stages fit."""
    # Ampere's tensor cores keep one bit less than Hopper's, and lose twice as much in a step.
    precision, scales = config.tensor_precision, config.problem.scales_sums
    steps = mma_steps(precision, config.part_length) * (2 if config.card.arch == "sm_80" else 1)
    interval = promotion_interval(precision, config.k_per_tile) * (steps > STEPS_WITHOUT_PROMOTION[precision])
    interval = SCALED_GROUP if scales else interval
    config = replace(config, promotion=given(options.promotion, interval))
    shared, alone = (
        size // max(1, config.stage_bytes) for size in (config.bytes_to_share_sm, config.card.shared_bytes)
    )
    shares = shared >= ENOUGH_STAGES and config.tiles * config.split > sms_for_clusters(
        config.card.sms, config.cluster
    )
    stages = max(config.least_stages, min(MAX_STAGES, shared if shares else alone))
    return replace(config, stages=given(options.stages, stages))


def _tiles(blank: SwappedConfig, every_k: bool) -> Iterator[tuple[int, int, int]]:
    """The usual k loads a whole line of L2 from each row of the weights, if enough such stages fit."""
    problem, ks = blank.problem, [size // blank.element_bytes for size in ROW_BYTES]
    tallest = next((m for m in HEIGHTS if m >= max(problem.m, 16 * problem.whole_strips)), HEIGHTS[-1])
    for m, n in itertools.product((m for m in HEIGHTS if min(tallest, FEW_ROWS) <= m <= tallest), WIDTHS):
        configs = (replace(blank, tile=(m, n, k)) for k in ks)
        fitting = [each for each in configs if ENOUGH_STAGES * each.stage_bytes <= blank.card.shared_bytes]
        lines = [each for each in fitting if each.weight_row_bytes <= 128 or every_k]
        yield from [each.tile for each in lines[0 if every_k else -1 :]] or [(m, n, ks[0])]


def _spills(config: SwappedConfig) -> bool:
    """On sm_120a, ptxas has no registers left for scales beside the most sums."""
    return config.card.arch == "sm_120a" and config.problem.scales_sums and config.sums >= MAX_SUMS


def configs(
    problem: Problem, options: ir.Options, card: ir.Target, every_k: bool = False
) -> list[SwappedConfig]:
    """Those that keep the options that are given, whether legal or not. A block has a k-tile at least."""
    blank = SwappedConfig(problem.precision, (0, 0, 0), 0, 0, given(options.split, 1), problem, card)
    found = []
    for tile in [options.tile] if options.tile else _tiles(blank, every_k):
        found.append(first := replace(blank, tile=tile))
        most = min(first.k_tiles, 4 * card.sms // max(1, first.tiles)) if options.split is None else 0
        found += (replace(first, split=split) for split in SPLITS[1:] if split <= most)
    completed = (_completed(config, options) for config in found)
    return [config for config in completed if options.tile or not _spills(config)]


@functools.lru_cache(maxsize=4096)
def default_config(problem: Problem, options: ir.Options, card: ir.Target, gpu: Gpu) -> SwappedConfig:
    """If none is legal, it is one whose errors say why."""
    every = configs(problem, options, card)
    costs = {config: swapped_cost("", config, gpu) for config in every if is_legal(config)}
    if not costs:
        return every[0]
    near = MARGIN * min(cost.seconds for cost in costs.values())
    return min(
        (config for config, cost in costs.items() if cost.seconds <= near),
        key=lambda each: (costs[each].l2_bytes > LITTLE_TRAFFIC * least_bytes(each), costs[each].seconds),
    )
