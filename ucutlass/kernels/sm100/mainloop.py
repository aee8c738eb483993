"""The mainloop that the GEMM and the convolution share on a B200: its options, its rules and its time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ucutlass.codegen.cost import LOAD_LATENCY_S, largest
from ucutlass.codegen.rules import Rule
from ucutlass.codegen.scalar_function import flag
from ucutlass.codegen.template import EMULATED_SMS, MARGIN, Rounding
from ucutlass.codegen.tiles import (
    DEFAULT_PROMOTION,
    MMA_K_BYTES,
    STEPS_WITHOUT_PROMOTION,
    TileConfig,
    mma_k,
    mma_steps,
    tensor_rate,
)
from ucutlass.gpus import GPUS, Gpu
from ucutlass.language import ir

TYPICAL = GPUS["b200"]
SINGLE, PAIR = (1, 1), (2, 1)
WIDTHS = (256, 224, 192, 160, 128, 96, 64, 32)
MAX_STAGES, BARRIER_BYTES = 16, 512
# The bytes that shared memory gives in a cycle. Tensor memory is assumed to give as many.
ON_CHIP_RATE = 128
# The kind of tcgen05.mma for each element, and its format as CuTe names it.
KINDS = {
    "f32": ("kTf32", "F16F32Format::TF32"),
    "f16": ("kF16", "F16F32Format::F16"),
    "bf16": ("kF16", "F16F32Format::BF16"),
    "e4m3": ("kF8", "MXF8F6F4Format::E4M3"),
    "e2m1x2": ("kF4", "MXF4Format::E2M1"),
    "i8": ("kI8", "S8Format::INT8"),
}


@dataclass(frozen=True)
class MainloopConfig(TileConfig):
    """The two blocks of a `cluster` multiply as one, and each loads half of B."""

    cluster: tuple[int, int]

    @property
    def blocks(self) -> int:
        return 2 if self.cluster == PAIR else 1

    @property
    def rows(self) -> int:
        """Those of one block, or of a pair."""
        return self.tile[0] * self.blocks

    @property
    def stage_bytes(self) -> int:
        return (self.tile[0] + self.tile[1] // self.blocks) * self.tile[2] * self.element_bytes

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + BARRIER_BYTES

    def fitting_stages(self, card: ir.Target) -> int:
        return min(MAX_STAGES, (card.shared_bytes - BARRIER_BYTES) // max(1, self.stage_bytes))

    @property
    def rounding(self) -> Rounding:
        """As docs/emulator.md has it for tcgen05.mma."""
        return Rounding(self.precision, 25, mma_k(self.precision), self.promotion)

    @property
    def members(self) -> str:
        """Those of `Config` that sm100_mainloop.cuh reads, apart from the operands' layouts."""
        (m, n, _), (kind, format) = self.tile, KINDS[self.mode.element]
        return f"""  static constexpr MmaKind kKind = MmaKind::{kind};
  static constexpr auto kFormat = cute::UMMA::{format};
  static constexpr int kElementBytes = {self.element_bytes};
  static constexpr bool kSplit = {flag(self.mode.parts == 2)};

  static constexpr int kM = {m}, kN = {n}, kBlocks = {self.blocks};
  static constexpr int kStages = {self.stages}, kSharedBytes = {self.shared_bytes};
  static constexpr int kPromoteTiles = {self.promotion // self.k_per_tile};"""

    def reuse_of_sums(self) -> tuple[str, int]:
        """The path on which a set of sums is filled again, and the emulator's tiles beyond which it is taken.

        With promotion, a tile takes both sets in turn. Without it, the third tile reuses the first.
        """
        path, tiles = ("a block's second tile", 1) if self.promotion else ("a block's third tile", 2)
        return path, tiles * (EMULATED_SMS // self.blocks)


def usual_promotion(precision: str, steps: int) -> int:
    """For a sum of this many instructions. These tensor cores keep as many bits of it in fp8 as in bf16."""
    return DEFAULT_PROMOTION * (steps > STEPS_WITHOUT_PROMOTION["bf16" if precision == "fp8" else precision])


def clusters(options: ir.Options, m: int) -> list[tuple[int, int]]:
    """Those to consider for tiles of this many rows."""
    return [options.cluster] if options.cluster else [PAIR] * (m == 128) + [SINGLE]


_Config = TypeVar("_Config", bound=MainloopConfig)


def most_usual_best(
    every: Sequence[_Config], is_legal: Callable[[_Config], bool], estimate: Callable[[_Config], float]
) -> _Config:
    """The first of those with about the best estimate. If none is legal, its errors say why."""
    seconds = {each: estimate(each) for each in every if is_legal(each)}
    near = MARGIN * min(seconds.values(), default=0)
    return next((each for each in seconds if seconds[each] <= near), every[0])


def hopper_rules(options: ir.Options, hint: str) -> Iterator[Rule]:
    for name in ("schedule", "scheduler", "raster", "swizzle"):
        value = getattr(options, name)
        message = f"with_{name}({value}) is an option of sm_90a, and the target is sm_100a"
        yield Rule(name, value is None, message, hint)


def mainloop_rules(config: MainloopConfig, depths: Sequence[int], card: ir.Target) -> Iterator[Rule]:
    """`depths` are the values of tile k that the kernel has."""
    m, n, k = config.tile
    yield Rule(
        "tile",
        m in (64, 128) and n in WIDTHS and k in depths,
        f"sm_100a has no {config.tile_text} tile in {config.precision}",
        "use an m of 64 or 128, an n that is a multiple of 32 up to 256, and a k of "
        f"{' or '.join(map(str, depths))}; with_cluster(2, 1) joins two tiles of 128 rows",
    )
    yield Rule(
        "cluster tile",
        config.cluster == SINGLE or (config.cluster == PAIR and m == 128),
        f"sm_100a has no {config.cluster[0]}x{config.cluster[1]} cluster of {config.tile_text} tiles",
        "use with_cluster(1, 1), or with_cluster(2, 1) and a tile m of 128",
    )
    fitting = config.fitting_stages(card)
    yield Rule(
        "stages tile",
        2 <= config.stages <= fitting,
        f"a {config.tile_text} tile has 2 to {MAX_STAGES} stages within {card.shared_bytes:,} bytes of "
        f"shared memory, and {config.stages} need {config.shared_bytes:,}",
        f"use 2 to {fitting} stages, or with_stages(auto)",
    )
    yield config.promotion_rule()


def k_tile_time(config: MainloopConfig, gpu: Gpu, loaded: float, busy_sms: int) -> tuple[float, str]:
    """A block loads these bytes for it. A tile of 64 rows takes the tensor cores as long as one of 128."""
    (m, n, _), rates, hertz = config.tile, gpu.rates, gpu.clock_ghz * 1e9
    products = 2 * 128 * n * config.k_per_tile * config.mode.products
    read = mma_steps(config.precision, config.k_per_tile) * (m + n // config.blocks) * MMA_K_BYTES
    times = {
        "tensor cores": products / tensor_rate(gpu, config.precision, on_tcgen05=True),
        "shared memory": read / ON_CHIP_RATE / hertz,
        "L2": loaded * max(busy_sms / gpu.sms / rates.l2_bytes, 1 / rates.sm_bytes) / hertz,
        "load latency": LOAD_LATENCY_S / (config.stages - 1),
    }
    # Overlap is never perfect, so of two compute-bound configurations the one that loads less wins.
    return max(times.values()) + 0.05 * times["L2"], largest(times)


def busy_time(
    config: MainloopConfig, gpu: Gpu, waves: int, k_tile_s: float, k_tiles: float, finishing_cycles: float
) -> tuple[float, bool]:
    """The time of a block's tiles, and whether the epilogue of one takes longer than its k-tiles.

    An epilogue takes `finishing_cycles` once it has its sums.
    """
    hertz, mainloop_s = gpu.clock_ghz * 1e9, k_tiles * k_tile_s
    taking_s = 4 * config.tile[0] * config.tile[1] / ON_CHIP_RATE / hertz
    epilogue_s = taking_s + finishing_cycles / hertz
    # The tensor cores fill both sets of sums during an epilogue, and then wait for it.
    run_s = min(mainloop_s, config.promotion / config.k_per_tile * k_tile_s or mainloop_s)
    tile_s = max(mainloop_s * max(1, taking_s / run_s) + max(0, epilogue_s - 2 * run_s), epilogue_s)
    return LOAD_LATENCY_S + mainloop_s + (waves - 1) * tile_s + epilogue_s, epilogue_s > mainloop_s
