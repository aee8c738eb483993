"""The estimated time and traffic of a B200's GEMM."""

from ucutlass.codegen.cost import StageCost, dram_time, launch_time, overlapped
from ucutlass.codegen.epilogue_cost import LANES
from ucutlass.codegen.gemm import share_beside_triangles
from ucutlass.codegen.gemm_results import STRIP_ROWS
from ucutlass.codegen.tiles import ceil_div
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.config import Problem, Sm100Config
from ucutlass.kernels.sm100.mainloop import busy_time, k_tile_time

# From sm100_gemm.cuh: the rows of the tiles that run together, and the sums that a lane of the second kernel
# has in flight.
BAND_ROWS, SUMS_IN_FLIGHT = 2048, 128
# An estimate of a load from L2.
L2_CYCLES = 300


def _share(problem: Problem, config: Sm100Config) -> float:
    """The k-tiles that are not skipped."""
    side, sizes = max(config.rows, config.tile[1]), (problem.m, problem.n, problem.k)
    return 1 if config.split > 1 else share_beside_triangles(problem.triangles, sizes, side, side)


def _row_bytes(problem: Problem, config: Sm100Config) -> int:
    return problem.k * config.line_bytes // config.k_per_tile


def _dram_bytes(problem: Problem, config: Sm100Config, gpu: Gpu) -> float:
    """Each band of tiles reads B, and each wave the band's rows of A, unless they stay in L2."""
    # Matrices that share B read it as one tall matrix would.
    batches, m = (1, problem.batches * problem.m) if problem.shares_b else (problem.batches, problem.m)
    row, kept, band = _row_bytes(problem, config), gpu.l2_bytes / 3, min(problem.m, BAND_ROWS)
    b, columns = problem.n * row, config.tile_counts(problem)[1]
    waves = ceil_div(ceil_div(band, config.rows) * columns * config.split, gpu.sms // config.blocks)
    again = (b > kept) * b * (ceil_div(m, band) - 1)
    again += (band * row > kept) * m * row * (min(waves, columns) - 1)
    operands = m * row + b * problem.groups + again * _share(problem, config)
    return batches * operands + problem.batches * (problem.loaded + problem.stored)


def _epilogue_cycles(problem: Problem, gpu: Gpu) -> float:
    """One SM's, for each element of the product."""
    moved = (problem.loaded + problem.stored) / (problem.m * problem.n)
    return problem.instructions / LANES + moved / gpu.rates.sm_bytes


def _adding_time(problem: Problem, config: Sm100Config, gpu: Gpu) -> float:
    """The second kernel, in which a warp adds the parts of one strip and runs the epilogue."""
    strip = config.strip(problem.window)
    strips = problem.batches * ceil_div(problem.m, STRIP_ROWS) * ceil_div(problem.n, strip)
    elements = ceil_div(strips, gpu.sms) * STRIP_ROWS * strip
    waiting = ceil_div(config.split * strip // 2, SUMS_IN_FLIGHT) * L2_CYCLES
    cycles = max(waiting, elements * 4 * config.split / gpu.rates.l2_bytes)
    return launch_time(gpu) + (cycles + elements * _epilogue_cycles(problem, gpu)) / (gpu.clock_ghz * 1e9)


def gemm_cost(name: str, problem: Problem, config: Sm100Config, gpu: Gpu) -> StageCost:
    (down, across), is_split = config.tile_counts(problem), config.split > 1
    tiles, k_tiles = problem.batches * down * across, config.k_tiles(problem)
    blocks = tiles * config.split * config.blocks
    waves = ceil_div(tiles * config.split, gpu.sms // config.blocks)
    # A tile loads no rows beyond an operand's end.
    lines = problem.m / down + problem.n / across
    loaded = lines / config.blocks * config.line_bytes
    k_tile_s, limit = k_tile_time(config, gpu, loaded, min(blocks, gpu.sms))
    # The busiest SM decides, and it has a whole tile at least.
    depth = ceil_div(k_tiles, config.split) * max(_share(problem, config), 1 / waves)
    elements = min(config.tile[0], problem.m / down) * problem.n / across
    each = 4 / gpu.rates.sm_bytes if is_split else _epilogue_cycles(problem, gpu)
    busy_s, waits_for_epilogue = busy_time(config, gpu, waves, k_tile_s, depth, elements * each)

    partials = is_split * 4 * config.split * problem.batches * problem.m * problem.n
    dram_bytes = _dram_bytes(problem, config, gpu) + 2 * partials * (partials > gpu.l2_bytes / 3)
    operands = tiles * lines * _row_bytes(problem, config) * _share(problem, config)
    operands += tiles * k_tiles * 4 * lines * problem.scaled_sides / 2
    l2_bytes = operands + 2 * partials + problem.batches * (problem.loaded + problem.stored)
    on_chip = "epilogue" if waits_for_epilogue else limit
    seconds, limit = overlapped({on_chip: busy_s, "DRAM": dram_time(dram_bytes, gpu)}, gpu)
    return StageCost(
        name=name,
        kind="gemm",
        seconds=seconds + (_adding_time(problem, config, gpu) if is_split else 0),
        flops=problem.flops,
        dram_bytes=dram_bytes,
        l2_bytes=max(l2_bytes, dram_bytes),
        limit=limit,
        details={
            "tiles": tiles,
            "waves": waves,
            "tile_efficiency": problem.m * problem.n / (down * config.rows * across * config.tile[1]),
            "wave_efficiency": blocks / waves / gpu.sms,
        },
    )
