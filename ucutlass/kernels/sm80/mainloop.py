"""The mainloop that the GEMM and the convolution share on sm_80: its defaults, rules, cost and C++."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ucutlass.codegen.cost import LOAD_LATENCY_S, StageCost, dram_time, overlapped
from ucutlass.codegen.rules import MAX_EXTENT, Rule, check
from ucutlass.codegen.scalar_function import flag
from ucutlass.codegen.template import Context, Rounding, Template
from ucutlass.codegen.tiles import (
    DEFAULT_PROMOTION,
    MMA_SYNC,
    MOST_STEPS_WITHOUT_PROMOTION,
    STEPS_WITHOUT_PROMOTION,
    TileConfig,
    ceil_div,
    given,
    mma_k,
    mma_steps,
    round_up,
    swizzled_ks,
)
from ucutlass.errors import ProgramError
from ucutlass.gpus import Gpu
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.precisions import PRECISIONS

HOPPER_OPTIONS = ("cluster", "schedule", "scheduler", "raster", "swizzle", "split")
MAX_STAGES = 8
_ATOM = "cute::SM120::BLOCKSCALED::SM120_16x8x{0}_TN_VS<{1}, {1}, float, cutlass::float_{2}_t, {3}>"
BLOCK_SCALED_MMA = {
    "mxfp8": _ATOM.format(32, "cutlass::float_e4m3_t", "ue8m0", 32),
    "nvfp4": _ATOM.format(64, "cutlass::float_e2m1_t", "ue4m3", 16),
}
# The warps along m and n of each tile.
WARPS = {
    (256, 128): (4, 2),
    (128, 256): (2, 4),
    (128, 128): (2, 4),
    (256, 64): (4, 2),
    (128, 64): (4, 2),
    (64, 128): (2, 4),
    (64, 64): (2, 2),
    (256, 32): (8, 1),
    (128, 32): (4, 1),
}


@dataclass(frozen=True)
class Sm80Config(TileConfig):
    """A warp holds whole windows of `window` columns."""

    window: int = 1

    @property
    def options(self) -> ir.Options:
        return ir.Options(self.precision, tile=self.tile, stages=self.stages, promotion=self.promotion)

    @property
    def warps(self) -> tuple[int, int]:
        """Along m and n."""
        down, across = WARPS[self.tile[:2]]
        fitting = max(1, min(across, self.tile[1] // self.window))
        return down * across // fitting, fitting

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile[0] // self.warps[0], self.tile[1] // self.warps[1]

    @property
    def holds_windows(self) -> bool:
        return self.warp_tile[0] >= 16 and self.warp_tile[1] >= self.window


class Problem(NamedTuple):
    """`matrices` GEMMs whose K is `runs` contiguous runs of `run` elements, and the stage's totals.

    The epilogue takes `instructions` for each element, and reduces windows of `window` columns.
    """

    matrices: int
    m: int
    n: int
    runs: int
    run: int
    flops: int
    dram_bytes: int
    stored_bytes: int
    instructions: float
    window: int = 1

    def steps(self, precision: str) -> int:
        return self.runs * mma_steps(precision, self.run)

    def tiles(self, tile: tuple[int, ...]) -> int:
        return self.matrices * ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1])


def _default_tile(problem: Problem, precision: str, card: ir.Target, is_wide: bool) -> tuple[int, int, int]:
    fitting = [(128, 256)] * is_wide + [(128, 128), (128, 64), (64, 64)]
    tiles = [(128, 32)] if problem.n <= 32 else [tile for tile in fitting if tile[1] // 2 < problem.n]
    tiles = [(64, 128), (64, 64)] if problem.m <= 64 < problem.n else tiles
    holding = (
        tile for tile in tiles if Sm80Config(precision, (*tile, 0), 0, 0, problem.window).holds_windows
    )
    tiles = list(holding) or [(128, 128)]
    tile = next((tile for tile in tiles if problem.tiles(tile) >= card.sms), tiles[-1])
    ks, mode = swizzled_ks(precision), PRECISIONS[precision]
    least, size = round_up(problem.run * mode.parts, ks[-1]), ir.DTYPES[mode.element].size
    deep = (
        k for k in ks if round_up(least, k) <= 1.25 * least and 3 * sum(tile) * k * size <= card.shared_bytes
    )
    return (*tile, next(deep, ks[-1]))


def _rules(problem: Problem, config: Sm80Config, options: ir.Options, card: ir.Target) -> Iterator[Rule]:
    for name in HOPPER_OPTIONS:
        yield Rule(
            name,
            getattr(options, name) is None,
            f"with_{name} is an option of sm_90a, and the target is {card.arch}",
            "remove it: this kernel has with_precision, with_tile, with_stages and with_promotion",
        )
    extents = problem.matrices, problem.m, problem.n
    yield Rule(
        "",
        min(*extents, problem.run) > 0 and max(*extents, 2 * problem.run) <= MAX_EXTENT,
        "the GEMM is empty, or too large for 32-bit extents",
        "keep M and N from 1 to 2^31, and K from 1 to 2^30",
    )
    fitting, ks = (
        min(MAX_STAGES, card.shared_bytes // max(1, config.stage_bytes)),
        swizzled_ks(config.precision),
    )
    yield Rule(
        "tile",
        config.tile[:2] in WARPS and config.tile[2] in ks,
        f"{card.arch} has no {config.tile_text} tile in {config.precision}",
        f"use {', '.join(f'{m}x{n}' for m, n in WARPS)}, with a k of {' or '.join(map(str, ks))}",
    )
    yield Rule(
        "tile window",
        config.tile[:2] not in WARPS or config.holds_windows,
        f"no warp of a {config.tile_text} tile holds a window of {config.window} columns",
        "use 128x128",
    )
    yield Rule(
        "stages tile",
        2 <= config.stages <= fitting,
        f"{config.stages} stage(s) need {config.stages * config.stage_bytes:,} bytes of shared memory; "
        f"this card has {card.shared_bytes:,}",
        f"use 2 to {fitting} stages" if fitting > 1 else "use a smaller tile",
    )
    yield config.promotion_rule()
    yield Rule(
        "promotion tile",
        not config.promotion or config.tile[:2] not in WARPS or math.prod(config.warp_tile) <= 64 * 32,
        "this tile's sums do not fit in registers twice, for promotion",
        "use 128x128",
    )


def tile_members(config: Sm80Config) -> str:
    mode, (m, n, k), (down, across) = config.mode, config.tile, config.warps
    return f"""  using Mma = {BLOCK_SCALED_MMA.get(config.precision) or MMA_SYNC[mode.element]};
  static constexpr bool kTf32 = {flag(mode.element == "f32")}, kSplit = {flag(mode.parts == 2)};
  static constexpr int kElementBytes = {config.element_bytes}, kRowBytes = {k * config.element_bytes};
  static constexpr int kM = {m}, kN = {n}, kWarpsM = {down}, kWarpsN = {across};
  static constexpr int kStages = {config.stages}, kPromoteTiles = {config.promotion // config.k_per_tile};"""


_Stage = TypeVar("_Stage", GemmStage, ConvStage)


class Sm80Template(Template[_Stage, Sm80Config]):
    """`prefers_wide` lets the default tile be 256 columns wide."""

    prefers_wide: bool

    @abstractmethod
    def problem(self, stage: _Stage) -> Problem: ...

    def accepts(self, stage: _Stage) -> bool:
        return PRECISIONS[stage.precision].on_tensor_cores and PRECISIONS[stage.precision].element in MMA_SYNC

    def _promotion(self, stage: _Stage) -> int:
        # These tensor cores keep one bit less than Hopper's, and lose twice as much in a step.
        is_long = 2 * self.problem(stage).steps(stage.precision) > STEPS_WITHOUT_PROMOTION[stage.precision]
        return given(stage.node.options.promotion, DEFAULT_PROMOTION * is_long)

    def configure(self, stage: _Stage, context: Context) -> Sm80Config:
        try:
            return self._configure(stage, context, self._promotion(stage))
        except ProgramError:
            steps = self.problem(stage).steps(stage.precision)
            if stage.node.options.promotion or steps > MOST_STEPS_WITHOUT_PROMOTION[stage.precision]:
                raise
        return self._configure(stage, context, 0)

    def _configure(self, stage: _Stage, context: Context, promotion: int) -> Sm80Config:
        options, card, problem = stage.node.options, context.typed.program.target, self.problem(stage)
        tile = options.tile or _default_tile(
            problem, stage.precision, card, self.prefers_wide and not promotion
        )
        config = Sm80Config(stage.precision, tile, 0, promotion, problem.window)
        usual = min(
            3 if config.stage_bytes > 24 * 1024 else 4, card.shared_bytes // max(1, config.stage_bytes)
        )
        config = replace(config, stages=given(options.stages, max(2, usual)))
        check(stage.node, _rules(problem, config, options, card))
        return config

    def candidates(
        self, stage: _Stage, config: Sm80Config, context: Context, gpu: Gpu
    ) -> Iterator[Sm80Config]:
        tiles = itertools.product(WARPS, swizzled_ks(config.precision)[:2])
        options = replace(stage.node.options, stages=None, promotion=self._promotion(stage))
        choices = (replace(options, tile=(m, n, k)) for (m, n), k in tiles)
        return self.legal(stage, context, choices)

    def cost(self, stage: _Stage, config: Sm80Config, gpu: Gpu) -> StageCost:
        problem = self.problem(stage)
        tiles, k_tiles = problem.tiles(config.tile), problem.runs * ceil_div(problem.run, config.k_per_tile)
        # A warp reads its operands from shared memory for every step, so a small warp tile waits for that.
        slowdown = max(1, 24 * sum(config.warp_tile) / math.prod(config.warp_tile))
        # All warps promote at once, with one addition for each sum, which takes as long as 32 bytes of K.
        slowdown += config.promotion and 32 / (config.promotion * config.element_bytes * config.mode.products)
        k_tile_s, limit = config.k_tile_time(gpu, slowdown, (problem.m, problem.n), min(tiles, gpu.sms))
        # A tile's results go from registers to L2, and no mainloop of the same block runs meanwhile.
        stored = problem.stored_bytes / tiles
        store_s = stored / (
            min(gpu.rates.sm_bytes, gpu.rates.l2_bytes * max(1, gpu.sms / tiles)) * gpu.clock_ghz * 1e9
        )
        # A multiply-add counts as two of the peak's FLOPs.
        steps_s = 2 * math.prod(config.tile[:2]) * problem.instructions * gpu.sms / gpu.peaks["fp32"]
        busy_s = ceil_div(tiles, gpu.sms) * (k_tiles * k_tile_s + LOAD_LATENCY_S + max(store_s, steps_s))
        loaded = tiles * k_tiles * config.stage_bytes
        seconds, limit = overlapped({limit: busy_s, "DRAM": dram_time(problem.dram_bytes, gpu)}, gpu)
        return StageCost(
            name=stage.name,
            kind=stage.kind,
            seconds=seconds,
            flops=problem.flops,
            dram_bytes=problem.dram_bytes,
            l2_bytes=max(problem.dram_bytes, loaded),
            limit=limit,
            details={"tiles": tiles, "wave_efficiency": tiles / round_up(tiles, gpu.sms)},
        )

    def rounding(self, stage: _Stage, config: Sm80Config) -> Rounding:
        """The figures are from the cards that Khattak and Mikaitis recorded for MATLAB Tensor Core."""
        return Rounding(config.precision, 24, mma_k(config.precision) // 2, config.promotion)
