"""The conv stage on Hopper, as an implicit GEMM with im2col TMA. The kernel's logic is in sm90_conv.cuh."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ucutlass.codegen.conv import ConvTemplate, conv_work, mainloop_sizes, size_rule, suits_im2col
from ucutlass.codegen.cost import StageCost, dram_time, overlapped
from ucutlass.codegen.rules import Rule, check
from ucutlass.codegen.scalar_function import flag
from ucutlass.codegen.source import CudaTemplate
from ucutlass.codegen.template import Context, Rounding, TestSize
from ucutlass.codegen.tiles import (
    DEFAULT_PROMOTION,
    STEPS_WITHOUT_PROMOTION,
    ceil_div,
    given,
    mma_steps,
    round_up,
    swizzled_ks,
)
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm90.mainloop import (
    CUTLASS_TYPES,
    MAX_STAGES,
    SHARED_BYTES,
    Sm90Config,
    cute_shape,
)
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.precisions import PRECISIONS
from ucutlass.language.stages import Typed

# The barriers, and two slices of halves that CUTLASS's epilogue keeps though the stores are from registers.
RESERVED_BYTES = 3072 + 2 * 128 * 32 * 2
WIDTHS = (16, 32, 64, 96, 128, 192, 256)


def _default_tile(conv: ConvStage, schedule: str) -> tuple[int, int, int]:
    ks = swizzled_ks(conv.precision)
    least = round_up(conv.inputs * PRECISIONS[conv.precision].parts, ks[-1])
    k = next(k for k in ks if round_up(least, k) <= 1.25 * least)
    width = next((width for width in (32, 64) if conv.outputs <= width), 128)
    return 256 if schedule == "cooperative" else 128, width, k


def _fitting_stages(config: Sm90Config) -> int:
    return min(MAX_STAGES, (SHARED_BYTES - RESERVED_BYTES) // max(1, config.stage_bytes))


def _rules(conv: ConvStage, config: Sm90Config) -> Iterator[Rule]:
    (m, n, k), ks = config.tile, swizzled_ks(config.precision)
    yield size_rule(conv)
    message = "a convolution has with_cluster on sm_100a, and the target is sm_90a"
    hint = "remove it: this kernel has with_tile, with_schedule, with_stages and with_promotion"
    yield Rule("cluster", conv.node.options.cluster is None, message, hint)
    yield Rule("schedule", config.schedule != "swapped", "only a gemm can be swapped", "use pingpong")
    message = "phases differ in their K, which pingpong cannot take"
    yield Rule("schedule tile", config.cooperates or conv.phases == 1, message, "use cooperative")
    heights = (128, 256) if config.cooperates else (64, 128, 256)
    yield Rule("tile", m in heights, f"a {config.schedule} tile cannot have m = {m}", "use 128 or 256")
    yield Rule("tile", n in WIDTHS, f"tile n cannot be {n}", "use 16, 32, 64, 96, 128, 192 or 256")
    yield Rule("tile", k in ks, f"tile k cannot be {k} in {config.precision}", f"use one of {str(ks)[1:-1]}")
    yield Rule(
        "tile",
        m * n <= 128 * (256 if config.cooperates else 128),
        f"the sums of a {m}x{n} tile do not fit in registers",
        "use at most 128x256 if cooperative, and else 128x128",
    )
    yield Rule(
        "stages tile",
        2 <= config.stages <= _fitting_stages(config),
        f"{config.stages} stage(s) of this tile do not fit in shared memory",
        f"use 2 to {_fitting_stages(config)}, or with_stages(auto)",
    )
    yield config.promotion_rule()


class Sm90Conv(ConvTemplate[Sm90Config]):
    cuda = CudaTemplate("sm90_conv.cuh", "Conv<Config, Function>", is_precompiled=True)
    implicit_gemm = True

    def accepts(self, stage: ConvStage) -> bool:
        return suits_im2col(stage)

    def configure(self, stage: ConvStage, context: Context) -> Sm90Config:
        options = stage.node.options
        # K is short and the stores are many, so the default is pingpong, which hides the epilogue.
        too_large = options.tile and options.tile[0] * options.tile[1] > 128 * 128
        schedule = options.schedule or ("cooperative" if stage.phases > 1 or too_large else "pingpong")
        steps = stage.taps_per_phase * mma_steps(stage.precision, stage.inputs)
        promotion = given(
            options.promotion, DEFAULT_PROMOTION * (steps > STEPS_WITHOUT_PROMOTION[stage.precision])
        )
        config = Sm90Config(
            stage.precision, options.tile or _default_tile(stage, schedule), 0, promotion, schedule
        )
        # In pingpong, any count but a power of two costs the producer a division, and with it a spill.
        fitting = _fitting_stages(config)
        usual = fitting if config.cooperates else 1 << fitting.bit_length() >> 1
        config = replace(config, stages=given(options.stages, usual))
        check(stage.node, _rules(stage, config))
        return config

    def candidates(
        self, stage: ConvStage, config: Sm90Config, context: Context, gpu: Gpu
    ) -> Iterator[Sm90Config]:
        widths, k = [n for n in WIDTHS if n < 2 * stage.outputs or n == 16][-3:], config.tile[2]
        tiles = list(itertools.product((64, 128, 256), widths, (k, 2 * k)))
        shapes = itertools.product(("cooperative", "pingpong"), tiles)
        choices = (
            replace(stage.node.options, tile=tile, schedule=each, stages=None) for each, tile in shapes
        )
        return self.legal(stage, context, choices)

    def members(self, conv: ConvStage, config: Sm90Config, typed: Typed) -> str:
        return f"""  using Element = {CUTLASS_TYPES[config.mode.element]};
  static constexpr bool kSplit = {flag(config.mode.parts == 2)};
  static constexpr int kPromoteTiles = {config.promotion // config.k_per_tile};
  using Tile = {cute_shape(*config.tile)};
  static constexpr int kStages = {config.stages};
  static constexpr int kSharedBytes = {RESERVED_BYTES + config.stages * config.stage_bytes};
  static constexpr bool kCooperative = {flag(config.cooperates)};"""

    def cost(self, stage: ConvStage, config: Sm90Config, gpu: Gpu) -> StageCost:
        """im2col asks L2 for the input once for each tap."""
        work = conv_work(stage)
        tiles = (
            stage.groups * ceil_div(stage.positions, config.tile[0]) * ceil_div(stage.outputs, config.tile[1])
        )
        k_tiles = tiles * max(stage.taps * ceil_div(stage.inputs, config.k_per_tile), stage.phases)
        tiles *= stage.phases
        k_tile_s, limit = config.k_tile_time(
            gpu, config.slowdown, (stage.positions, stage.outputs), min(gpu.sms, tiles)
        )
        filled = tiles / round_up(tiles, gpu.sms)
        mainloop_s, epilogue_s = k_tiles * k_tile_s / gpu.sms, 2 * work.epilogue / gpu.peaks["fp32"]
        busy_s = mainloop_s + epilogue_s if config.cooperates else max(mainloop_s, 1.3 * epilogue_s)
        times = {
            "epilogue" if epilogue_s > mainloop_s else limit: busy_s / filled,
            "DRAM": dram_time(work.dram_bytes, gpu),
        }
        seconds, limit = overlapped(times, gpu)
        loaded = k_tiles * config.stage_bytes + work.epilogue_elements * ir.DTYPES[stage.dtype].size
        return StageCost(
            name=stage.name,
            kind=stage.kind,
            seconds=seconds,
            flops=work.flops,
            dram_bytes=work.dram_bytes,
            l2_bytes=max(work.dram_bytes, loaded),
            limit=limit,
            details={"tiles": tiles, "wave_efficiency": filled},
        )

    def rounding(self, stage: ConvStage, config: Sm90Config) -> Rounding:
        return config.rounding

    def test_sizes(self, stage: ConvStage, config: Sm90Config) -> Iterator[TestSize]:
        batch, _, *lengths = stage.shape
        yield from mainloop_sizes(stage, config)
        rows = config.rows_of_one_wave(stage.outputs)
        yield TestSize("a block's second tile", (stage.groups, batch, *lengths), rows)
