"""The estimate of an attention stage: the tiles that its blocks visit, and what each of them takes."""

import math
import operator
import statistics
from collections.abc import Callable, Mapping

from ucutlass.codegen.attention_config import AttentionConfig
from ucutlass.codegen.cost import LOAD_LATENCY_S, StageCost, largest, launch_time
from ucutlass.codegen.encoding import encode_scalar
from ucutlass.codegen.tiles import ceil_div, mma_sync_share
from ucutlass.gpus import Gpu, capability
from ucutlass.language import ir
from ucutlass.language.kinds.attention import AttentionStage
from ucutlass.language.ops import POSITION
from ucutlass.language.terms import Term, flops_of, reachable
from ucutlass.rates import AttentionRates, attention_rates_for
from ucutlass.runtime.plan import evaluate

SAMPLED_BLOCKS = 32
# For each score: the peak, the difference, its scale, the exponential (as four), the total and half a cast.
SOFTMAX_INSTRUCTIONS = 8.5
# An address and a load. The eight rows that a warp reads at once pass through L1 one after another.
LOAD_INSTRUCTIONS = 16
SHARED_BYTES_PER_CYCLE = 128
# A tile of any size waits at its barriers, for its last product, and for the shuffles that find its peaks.
TILE_CYCLES = 150
# An SM has four schedulers, each with its own tensor core, and registers for eight warps of such a kernel.
SCHEDULERS, MOST_WARPS = 4, 8
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    **dict.fromkeys(("floor", "ceil", "clamp"), lambda x, *_: x),
}


def _limit(term: Term | None, query: int, dims: Mapping[str, int]) -> float | None:
    """A limit on the keys of a query in the first head, or None if only the GPU can know it."""
    if term is None or term.op == POSITION:
        return query * (len(term.shape) == 2) if term else None
    if term.op == "scalar":
        number = evaluate(encode_scalar(term.scalar), dict(dims))
        return number if math.isfinite(number) else None
    args = [_limit(arg, query, dims) for arg in term.args]
    known = [arg for arg in args if arg is not None]
    is_enough = known and (known == args or term.op in ("min", "max"))
    if term.op not in _ARITHMETIC or not is_enough:
        return None
    return _ARITHMETIC[term.op](*known) if known == args else known[0]


def _keys_seen(stage: AttentionStage, first_query: int, last_query: int) -> int:
    """From the first key that either query sees to the last."""
    dims, visible, keys = dict(stage.dims), stage.masking.visible, stage.work.n
    firsts, lasts = ([_limit(term, query, dims) for query in (first_query, last_query)] for term in visible)
    first = min(max(0, each or 0) for each in firsts)
    end = max(keys if each is None else min(keys, each + 1) for each in lasts)
    return max(0, math.ceil(end - first))


def tiles_of_blocks(stage: AttentionStage, config: AttentionConfig) -> tuple[list[int], int]:
    """The tiles of keys that a sample of the tiles of rows visit, and the number of all tiles of rows."""
    work = stage.work
    count, group = ceil_div(work.m, config.rows), work.m // stage.count(stage.axes.queries)
    samples = min(count, SAMPLED_BLOCKS)
    tops = ((2 * at + 1) * count // (2 * samples) * config.rows for at in range(samples))
    seen = (_keys_seen(stage, top // group, (min(top + config.rows, work.m) - 1) // group) for top in tops)
    return [ceil_div(keys, config.keys) for keys in seen], count * work.matrices


def resident_blocks(config: AttentionConfig, shared_bytes: int) -> int:
    """Those that one SM holds at once. A warp-specialised block takes all of its registers."""
    if not config.is_warp_level:
        return 1
    fitting = (shared_bytes + 1024) // (config.shared_bytes(config.stages) + 1024)
    return max(1, min(fitting, MOST_WARPS * 16 // config.rows))


def _tile_time(
    stage: AttentionStage,
    config: AttentionConfig,
    gpu: Gpu,
    rates: AttentionRates,
    sharing: int,
    busy_sms: int,
) -> tuple[float, str]:
    """The time that an SM spends on one tile, if `sharing` blocks run on it."""
    mode, scores, warps, cycle = (
        config.mode,
        config.rows * config.keys,
        config.rows // 16,
        1e-9 / gpu.clock_ghz,
    )
    used = min(1, warps * sharing / SCHEDULERS) / gpu.sms
    share = 1 if config.on_tcgen05 else mma_sync_share(gpu)
    peak = gpu.peaks["bf16"] * share if mode.on_tensor_cores else gpu.peaks["fp32"]
    peak = peak * rates.tensor_share * used
    products = 2 * scores * (config.depth + config.tiles.width) * mode.products / peak
    read = config.rows // config.rows_at_once * config.stage_bytes + config.rows * config.key_bytes
    products = max(products, read / SHARED_BYTES_PER_CYCLE * cycle)
    terms = reachable([stage.masking.open_score])
    instructions: float = flops_of(terms) + LOAD_INSTRUCTIONS * sum(
        t.reads and t.shape[-1:] != (1,) for t in terms
    )
    instructions += SOFTMAX_INSTRUCTIONS * bool(stage.softmax) + 3 * config.promotes
    # The sums are rescaled once for each tile.
    steps = 2 * (scores * instructions + config.rows * config.tiles.width) / (gpu.peaks["fp32"] * used)
    from_l2 = min(gpu.rates.sm_bytes, gpu.rates.l2_bytes * gpu.sms / busy_sms)
    # With one warp on each scheduler, nothing runs while it waits.
    exposed = rates.exposed_share if warps * sharing > SCHEDULERS else math.sqrt(rates.exposed_share)
    unit = "tensor cores" if mode.on_tensor_cores and products > steps else "CUDA cores"
    waits = ceil_div(warps, MOST_WARPS) * TILE_CYCLES * cycle / sharing
    times = {
        unit: max(products, steps) + exposed * min(products, steps) + waits,
        "L2": config.stage_bytes / from_l2 * cycle,
        "load latency": LOAD_LATENCY_S / (config.stages - config.is_warp_level) / sharing,
    }
    return max(times.values()), largest(times)


def _dram_bytes(stage: AttentionStage, config: AttentionConfig) -> int:
    """The queries, the results and the keys that some query sees, once each, and the steps' other tensors."""
    work, axes, size = stage.work, stage.axes, ir.DTYPES[stage.dtype].size
    keys = _keys_seen(stage, 0, stage.count(axes.queries) - 1) * work.k * config.element_bytes
    rows = work.m * (
        stage.count(axes.depth) * size + stage.count(axes.width) * ir.DTYPES[stage.result.dtype].size
    )
    return work.matrices * (keys + rows) + stage.loaded_bytes


def attention_cost(
    stage: AttentionStage, config: AttentionConfig, gpu: Gpu, rates: AttentionRates | None = None
) -> StageCost:
    """A limit on the keys that is read on the GPU is taken to hide none."""
    rates, work = rates or attention_rates_for(gpu.name, capability(gpu.arch)), stage.work
    sampled, row_tiles = tiles_of_blocks(stage, config)
    blocks, mean = row_tiles * config.split, statistics.fmean(sampled) / config.split
    shortest, longest = (ceil_div(extreme(sampled), config.split) for extreme in (min, max))
    sharing = min(resident_blocks(config, gpu.shared_bytes), ceil_div(blocks, gpu.sms))
    tile_s, limit = _tile_time(stage, config, gpu, rates, sharing, min(blocks, gpu.sms))
    # Blocks of unequal length even out the last wave.
    turns = blocks / gpu.sms + (ceil_div(blocks, gpu.sms) - blocks / gpu.sms) * shortest / max(longest, 1)
    start_s = rates.block_us * 1e-6
    busy_s = max(turns * (mean * tile_s + start_s / sharing), longest * tile_s + start_s)

    moved = _dram_bytes(stage, config)
    times = {limit: busy_s, "DRAM": moved / (gpu.bandwidth * rates.dram_share)}
    partials = 4 * work.matrices * work.m * (config.tiles.width + 2) * config.split * (config.split > 1)
    merge_s = launch_time(gpu) + 2 * partials / (gpu.rates.l2_bytes * gpu.sms * gpu.clock_ghz * 1e9)
    fixed = rates.launch_us * 1e-6 + merge_s * bool(partials)
    visited = statistics.fmean(sampled) / ceil_div(work.n, config.keys)
    return StageCost(
        name=stage.name,
        kind=stage.kind,
        seconds=fixed + max(times.values()) + 0.05 * min(times.values()),
        flops=stage.flops * visited,
        dram_bytes=moved,
        l2_bytes=max(moved, blocks * mean * config.stage_bytes) + 2 * partials,
        limit=largest({**times, "launch": fixed}),
        details={"tiles": round(blocks * mean), "visited_share": visited},
    )
