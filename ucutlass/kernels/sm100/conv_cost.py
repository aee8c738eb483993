"""The estimated time and traffic of a B200's convolution."""

import math
from typing import NamedTuple

from ucutlass.codegen.conv import ConvWork, conv_work
from ucutlass.codegen.cost import StageCost, dram_time, overlapped
from ucutlass.codegen.epilogue_cost import LANES
from ucutlass.codegen.tiles import ceil_div, mma_k, round_up
from ucutlass.gpus import Gpu
from ucutlass.kernels.sm100.mainloop import MainloopConfig, busy_time, k_tile_time
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.kinds.conv_geometry import SpatialAxis


class ConvProblem(NamedTuple):
    """All of a stage that decides the configuration and the estimate.

    `gathered` counts the pixels that the taps of all positions find inside one group's input, and
    `epilogue_bytes` are those that the epilogue stores or reads whole.
    """

    precision: str
    groups: int
    phases: int
    positions: int
    inputs: int
    outputs: int
    taps: int
    taps_per_phase: int
    gathered: int
    results: int
    epilogue_bytes: int
    work: ConvWork


def _taps_inside(axis: SpatialAxis, count: int) -> int:
    """The pairs of a result and a tap that meet the input and not its padding, along one axis."""
    shortest = (count - 1) * axis.stride + (axis.size - 1) * axis.dilation - 2 * axis.padding - axis.extra + 1
    starts, length = count, max(1, shortest)
    if axis.transposed:
        # It has the pairs of the ordinary one that goes the other way, with all phases as long as the first.
        starts, length = axis.span(count), round_up(count, axis.stride)
    shifts = (axis.padding - tap * axis.dilation for tap in range(axis.size))
    return sum(
        max(0, min(starts, ceil_div(length + shift, axis.stride)) - max(0, ceil_div(shift, axis.stride)))
        for shift in shifts
    )


def conv_problem(conv: ConvStage) -> ConvProblem:
    work = conv_work(conv)
    return ConvProblem(
        *(conv.precision, conv.groups, conv.phases, conv.positions, conv.inputs, conv.outputs),
        *(conv.taps, conv.taps_per_phase),
        gathered=conv.batch * math.prod(map(_taps_inside, conv.axes, conv.lengths)),
        results=conv.batch * conv.groups * conv.outputs * math.prod(conv.lengths),
        epilogue_bytes=work.epilogue_elements * ir.DTYPES[conv.stores[0].type.dtype].size,
        work=work,
    )


def _operand_bytes(problem: ConvProblem, config: MainloopConfig, down: int, across: int) -> int:
    """im2col asks L2 for the input once for each tap. TMA makes the zeros outside a tensor itself."""
    parts = config.mode.parts
    channels = parts * round_up(problem.inputs, mma_k(config.precision) if parts == 2 else 1)
    # A group's last tile reads on into the weights of the next.
    ends = (problem.outputs * left for left in range(1, problem.groups + 1))
    columns = sum(min(across * config.tile[1], end) for end in ends)
    lines = problem.groups * across * problem.gathered + down * problem.taps * columns
    return lines * channels * config.element_bytes


def conv_cost(name: str, problem: ConvProblem, config: MainloopConfig, gpu: Gpu) -> StageCost:
    (m, n, _), work = config.tile, problem.work
    down, across = ceil_div(problem.positions, config.rows), ceil_div(problem.outputs, n)
    tiles = problem.groups * problem.phases * down * across
    blocks, waves = tiles * config.blocks, ceil_div(tiles, gpu.sms // config.blocks)
    # Those of an average phase. One that no tap reaches has one k-tile.
    k_tiles = max(1, problem.taps * ceil_div(problem.inputs, config.k_per_tile) / problem.phases)
    # Zeros take as long to enter an SM as any other bytes.
    k_tile_s, limit = k_tile_time(config, gpu, config.stage_bytes, min(blocks, gpu.sms))
    finishing = m * n * work.epilogue / problem.results / LANES
    finishing += problem.epilogue_bytes / blocks / gpu.rates.sm_bytes
    busy_s, waits_for_epilogue = busy_time(config, gpu, waves, k_tile_s, k_tiles, finishing)
    times = {"epilogue" if waits_for_epilogue else limit: busy_s, "DRAM": dram_time(work.dram_bytes, gpu)}
    seconds, limit = overlapped(times, gpu)
    return StageCost(
        name=name,
        kind="conv",
        seconds=seconds,
        flops=work.flops,
        dram_bytes=work.dram_bytes,
        l2_bytes=max(work.dram_bytes, _operand_bytes(problem, config, down, across) + problem.epilogue_bytes),
        limit=limit,
        details={"tiles": tiles, "waves": waves, "wave_efficiency": blocks / waves / gpu.sms},
    )
