"""The figures of each launch of a program, from ptxas, the PTX, the emulator and the cost model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from experiments.inspection.sampling import sample
from ucutlass.codegen.cost import StageCost
from ucutlass.compiler.kernel import Resources, read_resources
from ucutlass.compiler.lowering import Lowered, headers
from ucutlass.emulator import Profile
from ucutlass.gpus import Gpu
from ucutlass.kernels.portable.box.config import BoxConfig
from ucutlass.kernels.portable.maps.config import ScheduledMap
from ucutlass.language.stages import TypedStage
from ucutlass.runtime.plan import code_lines
from ucutlass.runtime.toolchain import build_all

SM_THREADS, SM_BLOCKS, SM_REGISTERS = 2048, 32, 65536
SYSTEM_SHARED_BYTES = 1024
_SLOW_INSTRUCTION = re.compile(r"\b((?:div|rem)\.[su]\d+(?=[^;]*,\s*%\w+;)|(?:div|sqrt|rcp)\.rn\.f\d+)")
_PRECISE_CALL = re.compile(r"\b(?:exp|expm1|log|log1p|tanh|erf|pow|sin|cos)f(?=\()")
_TMA_LOAD = r"cp\.async\.bulk\.tensor\.\dd(?:\.im2col)?(?:\.cta_group::\d)?\.shared"
_PIPELINE = re.compile(rf"wgmma\.mma_async|tcgen05\.mma|{_TMA_LOAD}")
# The instruction that reaches the peak of an architecture's tensor cores, where that is not mma.sync.
OWN_MMA = {"sm_90a": "wgmma", "sm_100a": "tcgen05.mma"}


@dataclass(frozen=True)
class Launch:
    """One step of a call. Only those on the CUDA cores have a `profile`."""

    name: str
    stage: TypedStage | ScheduledMap
    cost: StageCost
    resources: Resources
    profile: Profile | None
    uses_wgmma_and_tma: bool
    slow_instructions: tuple[str, ...]
    is_box: bool

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many the card runs at once."""
        assert self.profile
        threads, shared = self.profile.threads, self.profile.shared_bytes + SYSTEM_SHARED_BYTES
        registers = threads * (self.resources.registers + -self.resources.registers % 8)
        room = (gpu.shared_bytes + SYSTEM_SHARED_BYTES) // shared
        return gpu.sms * min(SM_BLOCKS, SM_THREADS // threads, SM_REGISTERS // registers, room)

    def bytes_in_flight(self, gpu: Gpu) -> int | None:
        if not (self.profile and isinstance(self.stage, ScheduledMap)):
            return None
        threads = min(self.profile.blocks, self.resident_blocks(gpu)) * self.profile.threads
        return (
            min(threads, self.stage.threads if not self.stage.stage.windows else threads)
            * self.stage.bytes_in_flight
        )

    @property
    def vector_share(self) -> float | None:
        return self.profile.vector_bytes / max(1, self.profile.requested_bytes) if self.profile else None

    @property
    def conflict_share(self) -> float | None:
        return self.profile.shared_conflicts / max(1, self.profile.shared_passes) if self.profile else None


def mma_of(ptx: str) -> str:
    return next((name for name in (*OWN_MMA.values(), "mma.sync") if f"{name}." in ptx), "CUDA cores")


def has_tma(ptx: str) -> bool:
    return bool(re.search(_TMA_LOAD, ptx))


def is_compute_bound(cost: StageCost) -> bool:
    return cost.limit not in ("DRAM", "launch", "too few threads")


def _pipeline_loops(ptx: str) -> Iterator[str]:
    """The innermost loops with a product or a TMA load. A first k-tile may stand before its loop."""
    labels = {label[1]: label.start() for label in re.finditer(r"^(\$L\w+):", ptx, re.MULTILINE)}
    jumps = (
        (labels.get(jump[1], len(ptx)), jump.end()) for jump in re.finditer(r"bra[.\w]*\s+(\$L\w+);", ptx)
    )
    loops = sorted(((start, end) for start, end in jumps if start < end), key=lambda span: span[1] - span[0])
    spans = {next((s for s in loops if s[0] < use.start() < s[1]), (0, 0)) for use in _PIPELINE.finditer(ptx)}
    return (ptx[a:b] for a, b in spans if not any(a < start and end < b for start, end in spans))


def slow_instructions(source: str, ptx: str) -> tuple[str, ...]:
    """Division by a variable integer, IEEE division and roots, and the maths library's functions.

    A tensor-core kernel may divide once for each tile. In any other, all of the code counts as inner.
    """
    inner = "".join(_pipeline_loops(ptx)) if _PIPELINE.search(ptx) else ptx
    code = "\n".join(code_lines(source))
    return tuple(sorted({*_SLOW_INSTRUCTION.findall(inner), *_PRECISE_CALL.findall(code)}))


def launches_of(lowered: Lowered, gpu: Gpu) -> tuple[list[Launch], tuple[str, ...]]:
    """A call's launches with weights packed, and what PyTorch does beside them."""
    folders = dict(zip(lowered.sources, build_all(list(lowered.builds.values()), headers()), strict=True))
    ptx = {kernel: (folder / "kernel.ptx").read_text(encoding="utf-8") for kernel, folder in folders.items()}
    names = [step["results"][0]["name"] for step in lowered.plan["steps"] if "kernel" in step]
    each_call = [pair for pair in zip(names, lowered.scheduled, strict=True) if not pair[1].is_constant]
    profiled = {name for name, each in each_call if "wgmma" not in ptx[each.kernel]}
    sampled = sample(lowered, profiled, folders, gpu.sms)
    launches = [
        Launch(
            name,
            each.config if isinstance(each.config, ScheduledMap) else each.stage,
            each.cost(gpu),
            read_resources(each.kernel, folders[each.kernel]),
            sampled.profiles.get(name),
            mma_of(ptx[each.kernel]) == "wgmma" and has_tma(ptx[each.kernel]),
            slow_instructions(lowered.sources[each.kernel], ptx[each.kernel]),
            isinstance(each.config, BoxConfig),
        )
        for name, each in each_call
    ]
    return launches, sampled.by_torch
