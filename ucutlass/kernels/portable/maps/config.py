"""Fills in the options that a map stage leaves open, checks them, and works out the kernel's traffic."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ucutlass.codegen.rules import Rule, check
from ucutlass.codegen.subscripts import Run, run_of
from ucutlass.codegen.tiles import ceil_div
from ucutlass.errors import ProgramError
from ucutlass.kernels.portable.maps.arrangement import Access, Arrangement, arrange, lead_of, transposed_group
from ucutlass.kernels.portable.maps.passes import Passes
from ucutlass.language import ir
from ucutlass.language.kinds.map import MapStage
from ucutlass.language.ops import STORE_SUM
from ucutlass.language.terms import flops_of

ACCESS_BYTES = 16
L1_BYTES = 2**17
SECTOR_BYTES = 32
STATIC_SHARED_BYTES = 48 * 1024
MAX_SPLIT = 4096
CLUSTERS = (2, 4, 8, 16)
# With 512 threads a block, each has 128 registers, and may give half of them to the row.
HELD_BYTES = 256
HOLDING_THREADS = 512
# Enough threads to keep the DRAM of a card with 132 SMs busy.
FILLING_THREADS = 132 * 1024


@dataclass(frozen=True)
class MapConfig:
    """A thread keeps `held` vectors of its row between passes, and loads `unroll` others at a time.

    Where a tensor is transposed, a thread takes one vector from each of `transposed_rows` rows instead.
    The blocks of a `cluster` hold one row between them.
    """

    threads: int
    vector: int
    rows: int | None
    split: int | None
    held: int = 0
    unroll: int = 4
    skewed: bool = False
    transposed_rows: int = 1
    cluster: int = 1

    @property
    def lanes(self) -> int:
        return self.threads // (self.rows or 1)


@dataclass(frozen=True)
class ScheduledMap:
    """A map stage with all that decides its kernel. `program` gives the sizes."""

    stage: MapStage = field(compare=False)
    accesses: tuple[Access, ...] = field(compare=False)
    program: ir.Program = field(compare=False)
    passes: Passes = field(compare=False)
    arrangement: Arrangement = field(compare=False)
    config: MapConfig

    @property
    def options(self) -> ir.Options:
        config = self.config
        cluster = (1, config.cluster) if config.cluster > 1 else None
        return ir.Options(
            cluster=cluster,
            threads=config.threads,
            vector=config.vector,
            rows=config.rows,
            split=config.split,
        )

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    def volume(self, shape: Iterable[ir.Dim]) -> int:
        return math.prod(self.program.sizes(tuple(shape)))

    def size(self, index: int) -> int:
        return self.volume(self.stage.domain[axis] for axis in self.arrangement.groups[index])

    @property
    def counts(self) -> tuple[int, int]:
        """The number of rows, and of vectors in each row."""
        config, (groups, kept, inner) = self.config, self.arrangement
        sizes = [self.size(index) for index in range(len(groups))]
        sizes[inner] = ceil_div(sizes[inner] + config.skewed * (config.vector - 1), config.vector)
        sizes[kept - 1] = ceil_div(sizes[kept - 1], config.transposed_rows)
        return math.prod(sizes[:kept]), math.prod(sizes[kept:])

    @property
    def transposed(self) -> list[Access]:
        """The inputs that are strided along a row, and contiguous from one row to the next."""
        groups, kept, inner = self.arrangement
        strided = (s for s in self.accesses if not s.writes and s.along(groups[inner]) == "kStrided")
        return [access for access in strided if access.along(groups[kept - 1]) == "kContiguous"]

    def run(self, access: Access) -> Run:
        """How its subscript changes along a vector."""
        groups, _, inner = self.arrangement
        return run_of(access.term, [axis - len(access.shape) for axis in groups[inner]])

    @property
    def bytes_in_flight(self) -> int:
        """The bytes of loads that one thread issues before it waits for the first."""
        config = self.config
        each = sum(s.element_bytes for s in self.accesses if not s.writes and s.shape == self.stage.domain)
        each = each or max(access.element_bytes for access in self.accesses)
        return (config.held or config.unroll) * config.transposed_rows * config.vector * each

    @property
    def launches(self) -> int:
        return self.passes.levels + 1 if (self.config.split or 1) > 1 else 1

    @property
    def threads(self) -> int:
        """The threads of the grid that have work."""
        (rows, items), config = self.counts, self.config
        parts = (config.split or 0) * config.cluster
        return rows * (min(items, config.lanes * parts) if parts else ceil_div(items, config.unroll))

    def reading(self, access: Access) -> list[int]:
        """The passes that load the tensor."""
        if access.writes:
            return []
        return self.passes.reading(access.term)[bool(self.stage.scan) and self.launches == 1 :]

    def can_hold(self, access: Access) -> bool:
        return access.shape == self.stage.domain and len(self.reading(access)) > 1

    def register_bytes(self, accesses: Iterable[Access]) -> int:
        """What one vector of each of these tensors takes in a thread's registers."""
        return sum(max(4, access.element_bytes * self.config.vector) for access in accesses)

    def bytes_of(self, access: Access) -> int:
        """A subscript costs what it touches. That is a whole sector for an element on its own."""
        if not access.is_subscripted:
            return self.volume(access.shape) * access.element_bytes
        return min(self._touched(access), self._whole_bytes(access)) * (1 + (access.term.op == STORE_SUM))

    def _touched(self, access: Access) -> int:
        is_together = any(s == 1 and dim != 1 for s, dim in zip(access.strides, access.shape, strict=True))
        return self.volume(access.shape) * (access.element_bytes if is_together else SECTOR_BYTES)

    @property
    def gathered_again(self) -> int:
        """The bytes that indices from a tensor pick more than once. L2 serves them, unless L1 holds all."""
        gathers = (a for a in self.accesses if a.is_subscripted and any(i.is_data for i in a.term.indices))
        sizes = ((self._touched(access), self._whole_bytes(access)) for access in gathers)
        return sum(touched - whole for touched, whole in sizes if touched > whole > L1_BYTES)

    def _whole_bytes(self, access: Access) -> int:
        if not access.is_subscripted:
            return self.bytes_of(access)
        followed = (access.shape[axis] for axis in access.term.axes if axis is not None)
        return self.volume((*followed, *access.term.extents)) * access.element_bytes

    @property
    def least_bytes(self) -> int:
        """Several subscripts of one tensor read no more than all of it from DRAM."""
        reads: dict[str, int] = {}
        for access in (access for access in self.accesses if not access.writes):
            so_far = reads.get(access.name, 0) + self.bytes_of(access)
            reads[access.name] = min(so_far, self._whole_bytes(access))
        return sum(reads.values()) + sum(self.bytes_of(access) for access in self.accesses if access.writes)

    @property
    def moved_bytes(self) -> int:
        """The traffic of DRAM. A tensor that is broadcast is taken to stay in L2."""
        once = self.least_bytes
        if self.config.held or self.stage.windows:
            return once
        again = filter(self.can_hold, self.accesses)
        return once + sum(self.bytes_of(access) * (len(self.reading(access)) - 1) for access in again)

    @property
    def reads_again(self) -> bool:
        return self.moved_bytes > self.least_bytes

    def _index_flops(self, access: Access) -> int:
        """For one vector. Indices that stay the same or rise are worked out only at its ends."""
        if not access.is_subscripted or access.term in self.passes.known:
            return 0
        times = {"kSame": 1, "kRising": 2}.get(self.run(access).kind, self.config.vector)
        return times * flops_of(self.passes.behind(access.term.indices))

    @property
    def flops(self) -> int:
        each = sum(flops_of(self.passes.terms(level)) for level in range(self.passes.levels + 1))
        each += flops_of(term for term in self.stage.reductions if term in self.passes.known)
        each += ceil_div(sum(map(self._index_flops, self.accesses)), self.config.vector)
        taps = self.volume(self.stage.pooled) * math.prod(window.size for window in self.stage.windows)
        return each * self.volume(self.stage.domain) + taps * bool(self.stage.windows)

    @property
    def f64_flops(self) -> int:
        """The part of `flops` that is in f64."""
        return flops_of(term for term in self.stage.terms if term.takes_f64) * self.volume(self.stage.domain)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _with_vector(scheduled: ScheduledMap) -> ScheduledMap:
    """Chooses a vector that is 16 bytes of the narrowest float type, or a narrower one for short rows."""
    stage, arrangement = scheduled.stage, scheduled.arrangement
    inner, size = arrangement.groups[arrangement.inner], scheduled.size(arrangement.inner)
    moving = [s for s in scheduled.accesses if s.along(inner) in ("kContiguous", "kSplit")]
    widths = [ACCESS_BYTES // ir.DTYPES[s.dtype].size for s in moving if s.dtype in ir.KERNEL_DTYPES]
    vector = max(widths, default=4)
    lead = lead_of(stage, scheduled.accesses)
    one_row = scheduled.volume(stage.domain) == size
    can_skew = bool(lead and not lead.layout and lead.along(inner) == "kContiguous") and size >= 64
    is_long = size >= 64 and not arrangement.side_by_side
    while size % vector and not (is_long or stage.windows or (lead and lead.layout)):
        vector //= 2
    # Atomic additions are by element, and a warp's should lie side by side.
    adds = any(term.op == STORE_SUM for term in stage.subscripts)
    vector = stage.node.options.vector or (1 if adds else vector)
    starts = [lead.strides[g[-1]] for g in arrangement.groups if g and g != inner] if lead else []
    skewed = can_skew and is_long and not one_row and any(stride % vector for stride in starts)
    return scheduled.with_config(vector=vector, skewed=skewed)


def _held(scheduled: ScheduledMap, lanes: int, threads: int) -> int:
    """The vectors that each lane must keep for the whole row to stay in registers; 0 if too many."""
    each = scheduled.register_bytes(filter(scheduled.can_hold, scheduled.accesses))
    count = ceil_div(scheduled.counts[1], lanes)
    room = HELD_BYTES if threads <= HOLDING_THREADS else HELD_BYTES * HOLDING_THREADS // threads // 2
    # Rows side by side each have their own states and addresses.
    room //= 2 if scheduled.arrangement.side_by_side else 1
    return count if each and count * each <= room and count <= 16 else 0


def _reducing(scheduled: ScheduledMap) -> ScheduledMap:
    options, (rows, items) = scheduled.stage.node.options, scheduled.counts
    beside, holding = scheduled.arrangement.side_by_side, options.threads or HOLDING_THREADS
    # Rows side by side must still give a warp whole cache lines of 128 bytes.
    least = min(8, power_of_two(rows)) if beside else 1
    most = holding // (options.rows or least) or 1
    if least == 8 and not options.rows and not _held(scheduled, most, holding):
        # Half a cache line is two whole sectors, and better than reading twice.
        least, most = 4, 2 * most
    if options.split in (None, 1) and _held(scheduled, most, holding):
        # A result that is transposed gets whole sectors from a warp only if that has 8 rows.
        inner = scheduled.arrangement.groups[scheduled.arrangement.inner]
        transposes = least == 1 and any(s.writes and s.along(inner) == "kStrided" for s in scheduled.accesses)
        # One lane to a row would use half of each sector that it asks for.
        fewest = 1 if beside else min(2, items)
        lanes = min(max(fewest, power_of_two(ceil_div(items, 4))), 4 if transposes else most, most)
        while not _held(scheduled, lanes, holding):
            lanes *= 2
    else:
        widest = (options.threads or 256) // (min(32, power_of_two(rows)) if beside else 1)
        filling = power_of_two(ceil_div(2 * FILLING_THREADS, rows))
        # A scan synchronises its row at every step, which costs nothing within one warp.
        busy = 32 if scheduled.stage.scan and least == 1 else power_of_two(items // 32) if least == 1 else 1
        lanes = _clamp(max(filling, busy, 8 if least == 1 else 1), 1, min(widest, power_of_two(items)))
    threads = options.threads or _clamp(lanes * (options.rows or least), 256, HOLDING_THREADS)
    side = options.rows or max(1, threads // lanes)
    lanes = max(1, threads // side)
    held = _held(scheduled, lanes, threads) if options.split in (None, 1) else 0
    starved = not held and rows * lanes < FILLING_THREADS // 2 and items >= 32 * lanes
    filling_split = min(ceil_div(2 * FILLING_THREADS, rows * lanes), items // (16 * lanes), MAX_SPLIT)
    split = options.split or (filling_split if starved else 1)
    unroll = 8 if scheduled.config.vector == 1 else scheduled.config.unroll
    unroll = 1 if held else min(unroll, ceil_div(items, lanes))
    return scheduled.with_config(threads=threads, rows=side, split=split, held=held, unroll=unroll)


def _clustered(scheduled: ScheduledMap, blocks: int) -> ScheduledMap:
    """Blocks of half the usual size are two to an SM, so that one loads while the other stores."""
    node = scheduled.stage.node
    for threads in (node.options.threads,) if node.options.threads else (256, HOLDING_THREADS):
        if held := _held(scheduled, blocks * threads, threads):
            return scheduled.with_config(
                threads=threads, rows=1, split=1, held=held, unroll=1, cluster=blocks
            )
    if not any(map(scheduled.can_hold, scheduled.accesses)):
        message, hint = "this stage reads its rows once, and holds none", "use with_split for more blocks"
    else:
        message, hint = f"a row does not fit in the registers of {blocks} blocks", "use more, or with_split"
    raise ProgramError(message, hint, node.where("cluster"))


def _cluster_rules(scheduled: ScheduledMap, cluster: tuple[int, int]) -> Iterator[Rule]:
    stage, target = scheduled.stage, scheduled.program.target
    yield Rule(
        "cluster", target.has_clusters, f"{target.arch} has no clusters", "remove it, or use with_split"
    )
    hint = "write with_cluster(1, n), where n is 1, 2, 4, 8 or 16"
    yield Rule("cluster", cluster[0] == 1 and cluster[1] in CLUSTERS, "a map's cluster shares one row", hint)
    is_reduced = bool(stage.axes) and not stage.scan and not scheduled.arrangement.side_by_side
    yield Rule("cluster", is_reduced, "only a reduction along a contiguous axis has a cluster", "remove it")
    is_alone = {stage.node.options.rows, stage.node.options.split} <= {None, 1}
    yield Rule("rows split", is_alone, "a cluster works on one whole row", "remove this, or with_cluster")


def _transposing(scheduled: ScheduledMap) -> ScheduledMap:
    """Each thread transposes a square of 16 bytes a side. Unaligned rows share sectors instead."""
    config, accesses = scheduled.config, scheduled.transposed
    side = min(8, ACCESS_BYTES // min(access.element_bytes for access in accesses))
    is_aligned = all(stride == 1 or stride % side == 0 for access in accesses for stride in access.strides)
    lanes = min(8 if is_aligned else 4, power_of_two(scheduled.counts[1]))
    scheduled = scheduled.with_config(rows=scheduled.stage.node.options.rows or config.threads // lanes)
    can_turn = is_aligned and not scheduled.stage.subscripts
    return scheduled.with_config(transposed_rows=side, unroll=1) if can_turn else scheduled


def _rules(stage: MapStage, program: ir.Program) -> Iterator[Rule]:
    def rule(name: str, holds: Callable[[int], object], hint: str) -> Rule:
        value = getattr(stage.node.options, name)
        return Rule(
            name, value is None or bool(holds(value)), f"this stage cannot have with_{name}({value})", hint
        )

    threads = stage.node.options.threads or 256
    yield rule("threads", lambda n: n in (32, 64, 128, 256, 512, 1024), "use a power of two from 32 to 1024")
    yield rule("vector", lambda n: n in (1, 2, 4, 8), "use 1, 2, 4 or 8")
    yield rule("rows", lambda _: not stage.windows, "a stage that pools sizes its own boxes")
    hint = f"use a power of two up to the block's {threads} threads"
    yield rule("rows", lambda n: 0 < n == power_of_two(n) <= threads, hint)
    yield rule("split", lambda _: stage.axes, "only a reduction or a scan is split; remove it")
    yield rule("split", lambda n: 1 <= n <= MAX_SPLIT, f"use 1 to {MAX_SPLIT}")
    hint = "give every dimension a size from 1"
    yield Rule("", 0 not in program.sizes(stage.domain), "the stage has no element", hint)


def _shared_bytes(scheduled: ScheduledMap) -> int:
    config, beside = scheduled.config, scheduled.arrangement.side_by_side
    near = _clamp(32 // (config.rows or 1) if beside else 32, 1, config.lanes)
    states = sum(map(scheduled.passes.state_bytes, range(scheduled.passes.levels)))
    states *= config.vector if beside else 1
    # Each place that merges across warps has its own buffer: a level's fold, and its gather or scan.
    return 2 * states * config.threads // near * (config.lanes > near)


def schedule(
    stage: MapStage, accesses: Sequence[Access], program: ir.Program, is_compact: bool = False
) -> ScheduledMap:
    """Raises ProgramError for options that break a rule."""
    check(stage.node, _rules(stage, program))
    options, extents = stage.node.options, program.extents(stage.domain)
    arrangement = arrange(stage, accesses, extents)
    config = MapConfig(options.threads or 256, 1, None, None)
    if not (stage.axes or stage.windows):
        is_transposed = transposed_group(arrangement.groups[arrangement.kept :], accesses) is not None
        config = replace(config, rows=options.rows or (config.threads // 4 if is_transposed else 1))
        arrangement = arrange(stage, accesses, extents, in_rows=config.rows != 1)
    scheduled = ScheduledMap(stage, tuple(accesses), program, Passes(stage, is_compact), arrangement, config)
    scheduled = _with_vector(scheduled)
    loaded = scheduled.register_bytes(s for s in accesses if not s.writes and stage.varies(s.shape))
    scheduled = scheduled.with_config(unroll=_clamp(128 // max(loaded, 1), 1, 4))
    if options.cluster and options.cluster != (1, 1):
        check(stage.node, _cluster_rules(scheduled, options.cluster))
        return _clustered(scheduled, options.cluster[1])
    if not stage.axes:
        return _transposing(scheduled) if not stage.windows and scheduled.transposed else scheduled
    scheduled = _reducing(scheduled)
    while (needed := _shared_bytes(scheduled)) > STATIC_SHARED_BYTES:
        if options.vector or scheduled.config.vector == 1:
            if not is_compact:
                return schedule(stage, accesses, program, is_compact=True)
            message = f"the reductions need {needed:,} bytes of shared memory, of {STATIC_SHARED_BYTES:,}"
            hint = "use fewer threads or a narrower vector"
            raise ProgramError(message, hint, stage.node.where("vector", "threads"))
        scheduled = _reducing(scheduled.with_config(vector=scheduled.config.vector // 2))
    return scheduled
