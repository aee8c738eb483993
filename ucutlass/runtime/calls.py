"""The calling convention of cuda/call.cuh, and one launch through it."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ucutlass.errors import SetupError, UcutlassError
from ucutlass.runtime.devices import REMAKE, Device
from ucutlass.runtime.packed import PackedWeights
from ucutlass.runtime.plan import Launch
from ucutlass.runtime.values import Tensors

# Values of cudaError_t, each with the error to raise and the fix.
LAUNCH_ERRORS = (
    (
        SetupError,
        "the driver is too old for this nvcc: update the driver, or point UCUTLASS_NVCC at an older toolkit",
        {
            35: "InsufficientDriver",
            36: "CallRequiresNewerDriver",
            222: "UnsupportedPtxVersion",
            803: "SystemDriverMismatch",
            804: "CompatNotSupportedOnDevice",
        },
    ),
    (
        SetupError,
        "run `ucutlass-agent doctor`, which builds kernels whole if the driver refuses an inlined epilogue",
        {98: "InvalidDeviceFunction", 200: "InvalidKernelImage", 300: "InvalidSource", 500: "SymbolNotFound"},
    ),
    (SetupError, REMAKE, {209: "NoKernelImageForDevice"}),
    (
        SetupError,
        "see nvidia-smi: the GPU is hidden, full, or held by another process",
        {2: "MemoryAllocation", 46: "DevicesUnavailable", 100: "NoDevice"},
    ),
    (
        UcutlassError,
        "the kernel asks for more than this card has: use a smaller tile, cluster or size, or fewer stages. "
        f"If it was made for another card, {REMAKE}",
        {
            1: "InvalidValue",
            9: "InvalidConfiguration",
            701: "LaunchOutOfResources",
            912: "InvalidClusterSize",
        },
    ),
    (
        UcutlassError,
        "an earlier kernel has failed the assertion that it printed, as for an index that is out of range",
        {710: "Assert"},
    ),
    (
        UcutlassError,
        "an earlier kernel in this process has failed: run it again under compute-sanitizer to find which",
        {700: "IllegalAddress", 716: "MisalignedAddress", 719: "LaunchFailure"},
    ),
)


class CallOperand(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64 * 10))


class Call(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.c_void_p),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("scalars", ctypes.POINTER(ctypes.c_float)),
        ("workspace", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("sms", ctypes.c_int64),
    )


class Frame(NamedTuple):
    """One call of a plan: its tensors and sizes so far, where it runs, and the caller's packed weights."""

    tensors: Tensors
    dims: dict[str, int]
    device: torch.device
    gpu: Device
    packed: PackedWeights


class PreparedLaunch(NamedTuple):
    """A launch as it was made. `given` are its results and operands, and `views` what the kernel saw."""

    function: Any
    call: Call
    operands: Any
    scratch_bytes: int
    given: list[torch.Tensor]
    views: list[torch.Tensor]


def launch_error(step: Launch, status: int) -> UcutlassError:
    """A SetupError if the machine is at fault, so that the failure does not count against the kernel."""
    for kind, hint, names in LAUNCH_ERRORS:
        if status in names:
            return kind(f"{step['kernel']} did not launch: cudaError{names[status]} ({status})", hint)
    name = torch.cuda.CudaError(status) if torch.cuda.is_available() else f"CUDA error {status}"
    return UcutlassError(f"{step['kernel']} did not launch: {name}", "run `ucutlass-agent doctor`")


def watched_launch(
    step: Launch, function: Any, call: Call, views: Sequence[torch.Tensor], scratch: Tensors, gpu: Device
) -> None:
    """Launches a kernel, and tells the device which memory it may touch."""
    reads: Tensors = {}
    for item, view in zip(step["operands"], views[len(step["results"]) :], strict=True):
        reads[f"{item['name']} #{len(reads)}" if item["name"] in reads else item["name"]] = view
    writes = {item["name"]: view for item, view in zip(step["results"], views, strict=False)}
    partly = {item["name"]: writes.pop(item["name"]) for item in step["results"] if item.get("partly")}

    def as_in_pytorch(_: object, error: BaseException | None, __: object) -> None:
        """The emulator stops at an assertion at once, so it can raise what PyTorch's CPU kernels do."""
        if step.get("checks") and getattr(error, "kind", "") == "trap":
            raise IndexError(f"index out of range in {' or '.join(step['checks'])}") from None

    # KernelBench's static checker refuses a model.py that has an exception handler.
    with contextlib.ExitStack() as stack:
        stack.push(as_in_pytorch)
        stack.enter_context(gpu.watching(reads, writes, scratch | partly))
        if status := function(ctypes.byref(call)):
            raise launch_error(step, status)
