"""The map kernel and the pool kernel as templates."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ucutlass.codegen.cost import LOAD_LATENCY_S, StageCost, launch_time, streaming_cost
from ucutlass.codegen.template import Context, Emitted, Read, Rounding, Template, TestSize
from ucutlass.gpus import Gpu
from ucutlass.kernels.portable.maps.accesses import accesses_of
from ucutlass.kernels.portable.maps.config import CLUSTERS, ScheduledMap, schedule
from ucutlass.kernels.portable.maps.emit import MapEmitter, PoolEmitter
from ucutlass.kernels.portable.maps.launch import map_launch
from ucutlass.language import ir
from ucutlass.language.kinds.map import MapStage
from ucutlass.language.stages import Typed

# kPoolFloats of pool.cuh.
POOL_FLOATS = 11 * 1024


def _f64_slots(gpu: Gpu) -> float:
    """What an instruction in f64 takes. A peak above half of fp32's is that of the tensor cores."""
    return max(2, gpu.peaks["fp32"] / gpu.peaks.get("fp64", gpu.peaks["fp32"]))


class MapTemplate(Template[MapStage, ScheduledMap]):
    kind, label, stores_slices = "map", "map", True
    emitter: type[MapEmitter | PoolEmitter] = MapEmitter

    def accepts(self, stage: MapStage) -> bool:
        return not stage.windows

    def reads(self, stage: MapStage, typed: Typed) -> list[Read]:
        return [Read(term.name) for term in (*stage.loads, *stage.subscripts)]

    def configure(self, stage: MapStage, context: Context) -> ScheduledMap:
        return schedule(stage, accesses_of(stage, context), context.typed.program)

    def candidates(
        self, stage: MapStage, config: ScheduledMap, context: Context, gpu: Gpu
    ) -> Iterator[ScheduledMap]:
        """Each option halved or doubled, unless that costs a variance its exactness, and each cluster."""
        changes: Iterator[dict[str, Any]] = (
            {name: int(value * factor)}
            for name, factor in itertools.product(("rows", "threads", "split", "vector"), (2, 0.5))
            if (value := getattr(config.options, name))
        )
        near = self.legal(stage, context, (replace(config.options, **change) for change in changes))
        sizes = (*CLUSTERS, 1) if config.config.cluster > 1 or config.reads_again else ()
        clusters = self.legal(stage, context, (ir.Options(cluster=(1, blocks)) for blocks in sizes))
        # Of equal estimates the first is taken: a size that every card has, with the smaller blocks.
        preferred = sorted(clusters, key=lambda each: (each.config.cluster > 8, each.config.threads))
        return (each for each in (*preferred, *near) if not each.passes.is_compact)

    def can_improve(self, config: ScheduledMap, cost: StageCost) -> bool:
        return config.reads_again or config.launches > 1 or cost.limit == "too few threads"

    def emit(self, stage: MapStage, config: ScheduledMap, context: Context) -> Emitted:
        emitter, layout = self.emitter(config, context.comment), config.accesses[0].layout
        unit = emitter.emit()
        launch = map_launch(config, emitter.scalars.values)
        if context.is_copy and layout:
            launch["only_moves"] = bool(layout.order) and layout.element == stage.dtype and not layout.split
        return Emitted(self.label, launch, unit)

    def launches(self, config: ScheduledMap) -> int:
        return config.launches

    def cost(self, stage: MapStage, config: ScheduledMap, gpu: Gpu) -> StageCost:
        """DRAM reaches its bandwidth only with a latency's worth of bytes in flight."""
        moved = config.moved_bytes
        filled = min(1, config.threads * config.bytes_in_flight / (gpu.bandwidth * LOAD_LATENCY_S))
        # An instruction takes the slot of a multiply-add, which the peak counts as two FLOPs.
        slots = config.flops + config.f64_flops * (_f64_slots(gpu) - 1)
        cost = streaming_cost(stage.name, stage.kind, moved / filled, gpu, 2 * slots)
        again = config.gathered_again
        from_l2 = launch_time(gpu) + (moved + again) / (gpu.rates.l2_bytes * gpu.sms * gpu.clock_ghz * 1e9)
        if again and from_l2 > cost.seconds:
            cost = replace(cost, seconds=from_l2, limit="L2")
        return replace(
            cost,
            seconds=cost.seconds + (config.launches - 1) * launch_time(gpu),
            flops=config.flops,
            dram_bytes=moved,
            l2_bytes=moved + again,
            limit="too few threads" if filled < 1 and cost.limit == "DRAM" else cost.limit,
            details={"launches": config.launches, "fill_efficiency": filled},
        )

    def rounding(self, stage: MapStage, config: ScheduledMap) -> Rounding:
        return Rounding()

    def test_sizes(self, stage: MapStage, config: ScheduledMap) -> Iterator[TestSize]:
        arrangement, own = config.arrangement, config.config
        axes = [tuple(stage.domain[axis] for axis in group) for group in arrangement.groups]
        rows, row = sum(axes[: arrangement.kept], ()), sum(axes[arrangement.kept :], ())
        across, along = (own.vector, 1) if arrangement.side_by_side else (own.transposed_rows, own.vector)
        step = own.lanes * along
        yield TestSize("a second block of rows", rows, (own.rows or 1) * across)
        if own.held:
            yield TestSize("the last vector that a thread holds", row, step * (own.held - 1))
            if own.cluster > 1:
                yield TestSize("a second block of a cluster", row, step * own.held)
            return
        yield TestSize("a second iteration along a row", row, step * own.unroll)
        if (parts := own.split or 1) > 1:
            yield TestSize("a second part of a row", row, step)
            yield TestSize("a second iteration over the parts", row, step * own.lanes * (parts > own.lanes))
            yield TestSize("a second iteration within a part", row, step * own.unroll * parts)


class PoolTemplate(MapTemplate):
    label, emitter = "pool", PoolEmitter

    def accepts(self, stage: MapStage) -> bool:
        return bool(stage.windows)

    def test_sizes(self, stage: MapStage, config: ScheduledMap) -> Iterator[TestSize]:
        """The input box is cut along an axis once the windows of the axes before it no longer fit."""
        first = len(stage.domain) - len(stage.windows)
        yield TestSize("a second box", stage.domain, POOL_FLOATS)
        for axis in range(first, len(stage.domain)):
            held = math.prod(window.extent for window in stage.windows[: axis - first])
            yield TestSize(f"a second box along axis {axis}", stage.domain[axis:], POOL_FLOATS // held)
