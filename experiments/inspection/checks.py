"""What a fast kernel looks like. A miss gets its reason from the stage's form, or else has none."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from experiments.inspection.figures import Launch, is_compute_bound
from ucutlass.codegen.cost import LOAD_LATENCY_S, launch_time
from ucutlass.compiler.lowering import Lowered
from ucutlass.gpus import Gpu
from ucutlass.kernels.portable.maps.config import ACCESS_BYTES, ScheduledMap
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.map import Map, MapStage
from ucutlass.language.names import names_in
from ucutlass.language.stages import TypedStage
from ucutlass.language.terms import MAX_TENSORS

LEAST_VECTOR_SHARE = 0.95
LEAST_WAVE_EFFICIENCY = 0.7
# Traffic within this share of eager's is equal to it, and an intermediate under it is not looked at.
NEGLIGIBLE = 0.02
# No reason excuses a spill of more bytes.
SLIGHT_SPILL = 160

SMALL = "the stage moves so little that its time is mostly its launch"
UNALIGNED = "the rows are not aligned to 16 bytes"
ONE_SET = "a stage has one window or one set of axes"
DIRECT = "the direct convolution's taps are one element apart, so it loads 4 bytes a lane through L1"


class Finding(NamedTuple):
    """One check of one subject. A miss whose `reason` is empty is unexplained."""

    check: str
    subject: str
    holds: bool
    reason: str = ""


@dataclass(frozen=True)
class Traffic:
    """Bytes of DRAM. Eager's counts each op's operands and results once, which flatters it.

    `attends` says that one of those ops is a whole attention.
    """

    planned: float
    eager: float
    bound: float
    attends: bool = False


def _first(*reasons: tuple[object, str]) -> str:
    return next((reason for applies, reason in reasons if applies), "")


def _is_small(launch: Launch, gpu: Gpu) -> bool:
    return launch.cost.dram_bytes / gpu.bandwidth < launch_time(gpu) * launch.cost.details.get("launches", 1)


def _is_in_fp32(launch: Launch) -> bool:
    return isinstance(launch.stage, ConvStage) and launch.stage.precision == "fp32"


def _is_direct(launch: Launch) -> bool:
    return _is_in_fp32(launch) and not launch.is_box


def _is_clustered(launch: Launch) -> bool:
    return isinstance(launch.stage, ScheduledMap) and launch.stage.config.cluster > 1


def _registers(launch: Launch, gpu: Gpu) -> tuple[bool, str]:
    used, stage = launch.resources, launch.stage
    reason = _first(
        (launch.is_box, "a box's sums leave its epilogue too few registers"),
        (_is_clustered(launch), "a row that a cluster holds fills the registers"),
        (
            isinstance(stage, ScheduledMap) and len(stage.stage.subscripts) > MAX_TENSORS,
            "a map reads all of a pool's window at once",
        ),
    )
    is_slight = not used.serialized and max(used.spill_bytes, used.stack_bytes) <= SLIGHT_SPILL
    return not (used.spill_bytes or used.stack_bytes or used.serialized), reason * is_slight


def _fills(launch: Launch, gpu: Gpu) -> tuple[bool, str]:
    if (in_flight := launch.bytes_in_flight(gpu)) is not None:
        holds = in_flight >= gpu.bandwidth * LOAD_LATENCY_S
    elif launch.profile:
        holds = launch.profile.blocks >= launch.resident_blocks(gpu)
    else:
        holds = launch.cost.details.get("wave_efficiency", 1) >= LEAST_WAVE_EFFICIENCY
    is_unaligned = isinstance(launch.stage, ScheduledMap) and _is_unaligned(launch.stage)
    return holds, _first(
        (_is_small(launch, gpu), SMALL), (is_unaligned, "unaligned rows halve the bytes that a lane loads")
    )


def _tensor_cores(launch: Launch, gpu: Gpu) -> tuple[bool, str] | None:
    if not is_compute_bound(launch.cost):
        return None
    return launch.uses_wgmma_and_tma, _first(
        (_is_in_fp32(launch), "a group has so few channels that a tensor-core tile would be mostly padding"),
        (launch.is_box, "the box kernel has wgmma, and loads without TMA so that it can read any layout"),
        (isinstance(launch.stage, ScheduledMap), "the stage holds no GEMM"),
    )


def _is_unaligned(scheduled: ScheduledMap, unit: int = ACCESS_BYTES) -> bool:
    """Whether rows of a tensor that is read or written whole start between multiples of `unit` bytes."""
    groups, shapes = scheduled.arrangement.groups, (scheduled.stage.domain, scheduled.stage.pooled)
    return (
        any(
            access.strides[group[-1]] * ir.DTYPES[access.dtype].size % unit
            for access in scheduled.accesses
            for group in groups
            if access.shape in shapes
            and not access.layout
            and access.spans(group)
            and access.strides[group[-1]] > 1
        )
        or scheduled.size(scheduled.arrangement.inner) < scheduled.config.vector
    )


def _vectors(launch: Launch, gpu: Gpu) -> tuple[bool, str] | None:
    if launch.vector_share is None or launch.cost.limit == "CUDA cores":
        return None
    holds, scheduled = launch.vector_share >= LEAST_VECTOR_SHARE, launch.stage
    if not isinstance(scheduled, ScheduledMap):
        is_ragged = (
            isinstance(scheduled, ConvStage)
            and scheduled.lengths[-1] * ir.DTYPES[scheduled.dtype].size % ACCESS_BYTES
        )
        return holds, _first((_is_direct(launch), DIRECT), (is_ragged, UNALIGNED))
    inner = scheduled.arrangement.groups[scheduled.arrangement.inner]
    narrow = [s for s in scheduled.accesses if s.along(inner) == "kBroadcast"]
    return holds, _first(
        (_is_small(launch, gpu), SMALL),
        (_is_unaligned(scheduled), UNALIGNED),
        (
            any(s.writes and s.along(inner) == "kStrided" for s in scheduled.accesses),
            "a reduction over channels-last rows stores its result channels-first, 4 bytes a lane",
        ),
        (
            narrow and scheduled.size(scheduled.arrangement.inner) <= 64,
            "the rows are so short that their own 4-byte statistics and results count",
        ),
        (
            scheduled.config.vector == 4 and any(s.dtype == "bool" for s in scheduled.accesses),
            "a mask has one byte for each of a vector's four floats",
        ),
        (
            any(s.layout for s in scheduled.accesses) and scheduled.size(scheduled.arrangement.inner) < 16,
            "a split fills half of each 16-wide block, since the input has 8 channels",
        ),
        (
            launch.vector_share > 0.9 and _is_unaligned(scheduled, 2 * ACCESS_BYTES),
            "every other row starts in the middle of a sector, so a warp's first and last 16 bytes are alone",
        ),
    )


def _banks(launch: Launch, gpu: Gpu) -> tuple[bool, str] | None:
    if launch.profile is None or launch.cost.limit == "CUDA cores":
        return None
    holds, scheduled = not launch.profile.shared_conflicts, launch.stage
    if not isinstance(scheduled, ScheduledMap):
        return holds, _first(
            (_is_direct(launch), "the direct convolution transposes its weights, once a block"),
            (
                launch.is_box and (launch.conflict_share or 0) < 0.05,
                "under 5% of the box kernel's accesses conflict",
            ),
        )
    windows = scheduled.stage.windows
    return holds, _first(
        (
            windows and windows[-1].stride % 2 == 0 and windows[-1].size % 2,
            "a pool's odd window at an even stride has more taps in one half of the banks",
        ),
        (_is_clustered(launch), "the blocks of a cluster trade a few partial results"),
        (windows, "a pool's warp spans two rows of its tile, whose length is no multiple of 32"),
    )


KERNEL_CHECKS: dict[str, Callable[[Launch, Gpu], tuple[bool, str] | None]] = {
    "no spill, stack frame or C7510": _registers,
    "fills the card": _fills,
    "compute-bound: wgmma and TMA": _tensor_cores,
    "memory-bound: 95% of bytes in 16-byte accesses": _vectors,
    "memory-bound: no bank conflict": _banks,
    "no slow instruction in an inner loop": lambda x, _: (not x.slow_instructions, ""),
}


def _unreached_bytes(scheduled: ScheduledMap) -> float:
    sizes, reached = scheduled.program.sizes(scheduled.stage.domain), 1.0
    for window, size in zip(scheduled.stage.windows[::-1], sizes[::-1], strict=False):
        starts = range(-window.padding, window.count(size) * window.stride - window.padding, window.stride)
        taps = {start + tap * window.dilation for start in starts for tap in range(window.size)}
        reached *= sum(0 <= tap < size for tap in taps) / size
    return (1 - reached) * sum(scheduled.bytes_of(s) for s in scheduled.accesses if not s.writes)


def _traffic(launches: Sequence[Launch], traffic: Traffic) -> tuple[bool, str]:
    """The reason is the largest cause, if the causes add up to the excess."""
    maps = [x.stage for x in launches if isinstance(x.stage, ScheduledMap)]
    gemms = [(x.stage, x.cost.dram_bytes) for x in launches if isinstance(x.stage, GemmStage)]
    copies = sum(x.cost.dram_bytes for x in launches if x.cost.kind == "copy")
    causes = {
        "an operand is copied for TMA: transposed, channels-last, aligned or split": copies,
        "a row is too long for registers, and is read twice": sum(
            scheduled.moved_bytes - sum(map(scheduled.bytes_of, scheduled.accesses)) for scheduled in maps
        ),
        "the estimate counts input that no window of a pool reaches": sum(map(_unreached_bytes, maps)),
        "heads too wide for the attention stage store their scores, and operands are copied for TMA": sum(
            2 * between.cost.dram_bytes + copies
            for before, between in itertools.pairwise(launches)
            if isinstance(before.stage, GemmStage) and between.cost.kind == "map" and traffic.attends
        ),
        "a GEMM's operands exceed L2, and waves of tiles read them again": sum(
            moved - p.batches * ir.DTYPES[p.dtype].size * (p.k * (p.m + p.n) + p.m * p.n * (not p.reductions))
            for p, moved in gemms
        ),
    }
    excess = traffic.planned - traffic.eager * (1 + NEGLIGIBLE)
    return excess <= 0, max(causes, key=causes.__getitem__) * (sum(causes.values()) >= excess)


def _obstacle(writer: TypedStage, reader: ir.Statement, lowered: Lowered) -> str:
    """Why the language cannot do the two in one stage."""
    if isinstance(reader, ir.TorchOp):
        return "PyTorch reads it"
    if not isinstance(reader, Map):
        is_operand = not any(lowered.typed.roots.get(n, n) == writer.name for n in names_in(reader.steps))
        return "a GEMM or a convolution reads its operands from memory" * is_operand
    reading = lowered.typed.of_kind(MapStage)[reader.name]
    if isinstance(writer, ConvStage):
        return _first(
            (writer.joins_boxes and writer.stores[1:], "a norm waits for the statistics of all boxes"),
            (reading.reductions and (writer.along or writer.window), ONE_SET),
        )
    if not reading.reductions:
        return ""
    if isinstance(writer, GemmStage):
        (only, *others), writes_rows = (
            reading.reductions,
            any(reading.varies(o.type.shape) for o in reading.outputs),
        )
        nests = only.reduction and only.reduction.nests and reading.domain == writer.shape
        is_legal = (
            nests
            and not (others or writes_rows or reading.windows or writer.reductions)
            and len(reading.axes) == 1
        )
        return "a GEMM's epilogue sees one tile, and the norm or the softmax spans several" * (not is_legal)
    assert isinstance(writer, MapStage)
    is_alike = (writer.domain, writer.axes) == (reading.domain, reading.axes) and not (
        writer.windows or reading.windows
    )
    return _first(
        (writer.reductions and not is_alike, ONE_SET),
        (len(writer.domain) != len(reading.domain), "a reshape parts a map from the norm of its groups"),
    )


def _intermediates(lowered: Lowered, traffic: Traffic) -> Iterator[tuple[str, bool, str]]:
    """Each large tensor that a stage writes and the caller does not get."""
    typed, program = lowered.typed, lowered.program
    constant = {name for name, each in lowered.stages.items() if each.is_constant}
    returned = {typed.roots.get(each.name, each.name) for each in program.returns}
    real = [s for s in program.statements if not (isinstance(s, ir.TorchOp) and typed.is_view(s))]
    for stage in program.stages:
        for name in {result.name for result in stage.results} - constant - returned:
            type = typed.types[name]
            if (
                math.prod(program.sizes(type.shape)) * ir.DTYPES[type.dtype].size
                < NEGLIGIBLE * traffic.planned
            ):
                continue
            readers = (
                s for s in real if s is not stage and name in {typed.roots.get(n, n) for n in names_in((s,))}
            )
            reason = next(
                filter(None, (_obstacle(typed.stages[stage.name], s, lowered) for s in readers)), ""
            )
            yield name, False, reason


def findings(
    lowered: Lowered, launches: Sequence[Launch], by_torch: Sequence[str], traffic: Traffic, gpu: Gpu
) -> list[Finding]:
    found = [
        Finding(name, launch.name, *outcome)
        for name, check in KERNEL_CHECKS.items()
        for launch in launches
        if (outcome := check(launch, gpu))
    ]
    found.append(Finding("moves no more than eager", "", *_traffic(launches, traffic)))
    written = list(_intermediates(lowered, traffic)) or [("", True, "")]
    found += [Finding("writes no large intermediate", *each) for each in written]
    reason = "the program leaves an op to it" * bool(lowered.typed.torch_ops)
    return [*found, Finding("PyTorch copies and computes nothing", "", not by_torch, reason)]
