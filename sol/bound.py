"""The speed-of-light bound: the time that a problem's work takes at a GPU's ceilings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch.export import ExportedProgram

from sol.work import OpWork, Work, count_work
from ucutlass.errors import InputError
from ucutlass.gpus import Gpu
from ucutlass.language.precisions import FP32_MODES, HALF_MODES, PRECISIONS

# A time under this share of the floor is impossible. The rest is room for clocks above the datasheet's.
IMPOSSIBLE_BELOW = 0.9

# A measured ceiling is what the libraries reach, and a kernel may do better.
_MEASURED_HEADROOM = 2

# Their peaks, as multiples of that in fp16.
_QUANTIZED = {"fp8": 2, "int8": 2, "mxfp8": 2, "nvfp4": 4}
_NARROW = (*HALF_MODES, *_QUANTIZED)
# A smaller gain from algebra is not worth a second bound.
_WORTH_STATING = 0.99
# An SM's L1 moves at most this much a cycle, wherever the data comes from.
_SM_BYTES_PER_CYCLE = 128

Limit = Literal["compute", "memory"]


@dataclass(frozen=True)
class OpBound:
    """The bound of one op run as a kernel of its own."""

    work: OpWork
    sol_ms: float
    bound: Limit


@dataclass(frozen=True)
class Bound:
    """`sol_ms` is for the ops as written, perfectly fused, with operands in DRAM.

    `floor_ms` is what remains after every honest shortcut, listed in `shortcuts`, and is never above it.
    `reachable_ms` is the bound at measured ceilings, where the GPU has any. `algebra` is set on a bound that
    is for less than the ops as written, and says why.
    """

    gpu: Gpu
    precision: str
    work: Work
    compute_ms: float
    memory_ms: float
    floor_ms: float
    reachable_ms: float | None
    ops: tuple[OpBound, ...]
    shortcuts: tuple[str, ...]
    warnings: tuple[str, ...]
    algebra: str = ""

    @property
    def flops(self) -> int:
        return self.work.flops

    @property
    def bytes(self) -> int:
        return self.work.bytes

    @property
    def sol_ms(self) -> float:
        return max(self.compute_ms, self.memory_ms)

    @property
    def bound(self) -> Limit:
        return _limit(self.compute_ms, self.memory_ms)

    @property
    def intensity(self) -> float:
        """FLOPs per byte."""
        return self.flops / max(1, self.bytes)

    @property
    def unfused_ms(self) -> float:
        """The bound with one kernel for each op."""
        return max(self.sol_ms, sum(op.sol_ms for op in self.ops))

    def is_impossible(self, time_ms: float) -> bool:
        return time_ms < IMPOSSIBLE_BELOW * self.floor_ms


def bound(graph: ExportedProgram, gpu: Gpu, precision: str = "auto") -> Bound:
    """`auto` is TF32 for an fp32 problem, and otherwise the type that the problem is stored in."""
    return bound_of_work(count_work(graph), gpu, precision)


def bound_of_work(work: Work, gpu: Gpu, precision: str = "auto") -> Bound:
    """`bound` for work that is already counted."""
    precision = _resolve(precision, work, gpu)

    def times(part: Work | OpWork, peaks: Mapping[str, float], bandwidth: float) -> tuple[float, float]:
        return 1e3 * _compute_s(part, peaks, precision, work.storage), 1e3 * part.bytes / bandwidth

    compute_ms, memory_ms = times(work, gpu.peaks, gpu.bandwidth)
    alone = [times(op, gpu.peaks, gpu.bandwidth) for op in work.ops]
    measured = times(work, {**gpu.peaks, **gpu.reachable}, gpu.reachable.get("bandwidth", gpu.bandwidth))
    cached = 0 < work.bytes <= gpu.l2_bytes
    return Bound(
        gpu=gpu,
        precision=precision,
        work=work,
        compute_ms=compute_ms,
        memory_ms=memory_ms,
        floor_ms=min(1e3 * _floor_s(work, gpu, precision), max(compute_ms, memory_ms)),
        reachable_ms=max(measured) if gpu.reachable else None,
        ops=tuple(OpBound(op, max(ms), _limit(*ms)) for op, ms in zip(work.ops, alone, strict=True)),
        shortcuts=work.floor.shortcuts
        + (("the data fits in L2, and may never touch DRAM",) if cached else ()),
        warnings=_warnings(work, gpu),
    )


def after_algebra(written: Bound) -> Bound:
    """The bound of the work that exact algebra leaves, or the same bound if it removes next to none."""
    left = bound_of_work(written.work.after_algebra(), written.gpu, written.precision)
    if not (remainder := written.work.remainder) or not 0 < left.sol_ms < _WORTH_STATING * written.sol_ms:
        return written
    cause = "; ".join(remainder.rewrites) or "only a part of the work is needed in each call"
    said = (
        f"the bound is that of the work that exact algebra leaves ({cause}); "
        f"for the ops as written it is {written.sol_ms:.4g} ms"
    )
    return replace(left, warnings=(*written.warnings, said), algebra=said)


def matrix_peak(peaks: Mapping[str, float], precision: str) -> float:
    """FLOP/s of a product at that precision, or 0 on a GPU without it."""
    if precision in _QUANTIZED:
        return _QUANTIZED[precision] * peaks.get("fp16", 0.0)
    mode = PRECISIONS.get(precision)
    return peaks.get(mode.unit, 0.0) / mode.products if mode else peaks.get(precision, 0.0)


def vector_peak(peaks: Mapping[str, float], storage: str) -> float:
    """FLOP/s outside the tensor cores, where half types go two to an instruction."""
    return peaks["fp32"] * (2 if storage in _NARROW else 1)


def _resolve(precision: str, work: Work, gpu: Gpu) -> str:
    if precision == "auto":
        preferred = "tf32" if work.storage == "fp32" else work.storage
        return preferred if matrix_peak(gpu.peaks, preferred) else "fp32"
    # A quantised mode or fp64 is no choice of the user's: it is that of operands that are stored so.
    if precision not in (*FP32_MODES, *_QUANTIZED, work.storage):
        raise InputError(f"unknown precision {precision!r}", f"use one of auto, {', '.join(FP32_MODES)}")
    if not matrix_peak(gpu.peaks, precision):
        raise InputError(f"{gpu.name} has no peak for {precision}", "add it to [tflops] in the spec file")
    return precision


def _compute_s(part: Work | OpWork, peaks: Mapping[str, float], precision: str, storage: str) -> float:
    matrix = part.matrix_flops / matrix_peak(peaks, precision)
    vector = part.vector_flops / vector_peak(peaks, storage)
    # Tensor cores run beside the CUDA cores; true fp32 products share them.
    return matrix + vector if precision == "fp32" else max(matrix, vector)


def _floor_s(work: Work, gpu: Gpu, precision: str) -> float:
    # PyTorch's own fp32 convolutions use TF32, so that rate is honest whatever precision was asked for.
    peak = max(matrix_peak(gpu.peaks, mode) for mode in (precision, work.storage, "tf32"))
    packed = 0.5 if precision in HALF_MODES and work.storage not in _NARROW else 1.0
    read, written = work.floor.input_bytes + packed * work.floor.weight_bytes, work.floor.written_bytes
    # L2 may start full of operands, and end full of results that are not yet written back.
    dram = max(0, read - gpu.l2_bytes) + max(0, written - gpu.l2_bytes)
    on_chip = gpu.sms * gpu.clock_ghz * 1e9 * _SM_BYTES_PER_CYCLE
    headroom = _MEASURED_HEADROOM if gpu.measured else 1
    return max(work.floor.matrix_flops / peak, dram / gpu.bandwidth, (read + written) / on_chip) / headroom


def _limit(compute_ms: float, memory_ms: float) -> Limit:
    return "compute" if compute_ms > memory_ms else "memory"


def _warnings(work: Work, gpu: Gpu) -> tuple[str, ...]:
    warnings = []
    if gpu.measured:
        warnings.append(f"the ceilings of {gpu.name} are measured, so a kernel may beat the bound")
    if work.uncounted:
        warnings.append(
            f"the FLOPs of {', '.join(work.uncounted)} are not counted: the true bound may be higher"
        )
    if work.unread:
        warnings.append(f"the output does not depend on {', '.join(work.unread)}")
    if work.bytes > gpu.memory_bytes:
        warnings.append(f"the problem's {work.bytes / 2**30:.0f} GiB do not fit in the memory of {gpu.name}")
    return tuple(warnings)
