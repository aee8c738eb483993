"""The launch plan: the plain data that the compiler writes and the runtime executes. It needs no torch.

`model.py` runs on Python 3.10, which has no `NotRequired`, so optional keys are in a base class.
"""

import math
from typing import Any, Literal, NamedTuple, TypedDict, final

DEFAULT_ARCH = "sm_90a"

# A number, the name of a dimension, or [op, *operands]. `evaluate` lists the ops.
Expression = int | float | str | list[Any]
# A dimension's name, or a fixed size.
Dim = str | int
# A literal, a list of arguments, {"tensor": name}, {"scalar": expression} or {"torch": a constant's name}.
Argument = bool | int | float | str | list[Any] | dict[str, Any] | None
# What a kernel requires of strides. "pixels" is "tma" with no gap between rows other than their alignment.
Layout = Literal["any", "dense", "tma", "pixels"]


class TensorSpec(TypedDict):
    """`dtype` is torch's name for the element type."""

    name: str
    dtype: str
    shape: list[Dim]


@final
class TensorInput(TensorSpec):
    """An argument of the program that is a tensor."""


@final
class ConstantInput(TypedDict):
    """An argument of the program that must have the value that the kernels were compiled for."""

    name: str
    value: Argument


class Param(TensorSpec):
    """A parameter or buffer. `attribute` is its key in the module's state_dict."""

    attribute: str


class _Arrangement(TypedDict, total=False):
    # The permutation of the axes before the reshape to `view`. `swapped` transposes the last two instead.
    order: list[int] | None
    swapped: bool
    # The layout, "any" by default, and the axis of `view` that must have a stride of 1.
    form: Layout
    unit: int | None


class Operand(_Arrangement):
    """A tensor that a kernel reads. `view` is the shape in which the kernel sees it."""

    name: str
    view: list[Expression]


class Slice(TypedDict):
    """The part of the tensor `name` that has `length` elements along `axis`, from `start` on."""

    name: str
    axis: int
    start: Expression
    length: Expression


class Result(Operand, total=False):
    """A tensor that a kernel writes. Without a `shape` it exists already, and is updated in place."""

    dtype: str
    shape: list[Expression]
    # Whether rows are padded to 16 bytes, and the order of the axes in memory, outermost first.
    aligned: bool
    memory: list[int] | None
    # The kernel writes only some of its elements, and may read them.
    partly: bool
    # It has no memory of its own, and is a view of a concatenation.
    within: Slice


class _LaunchOptions(TypedDict, total=False):
    # Integers or dimensions that the kernel gets after its sizes, and the largest size that it can index.
    constants: list[Any]
    max_size: int
    # Pairs of a dimension and the largest size that the kernel was built to hold.
    limits: list[list[Expression]]
    # The kernel only reorders its operand, so it is skipped if the operand is in that order already.
    only_moves: bool
    # The tensors for which the kernel asserts that its indices are in range.
    checks: list[str]
    # The concatenations that it is the first to store into, and so allocates.
    allocates: list[Result]


class LaunchArguments(_LaunchOptions):
    """The part of a launch that a template decides."""

    # Pairs of a dimension and its size, which define the dimension or, if it is known, check it.
    derive: list[list[Expression]]
    results: list[Result]
    operands: list[Operand]
    sizes: list[Expression]
    scalars: list[Expression]


@final
class Launch(LaunchArguments):
    """A call of one compiled kernel. `kernel` names its source, and `stage` the stage that it serves."""

    kernel: str
    stage: str
    # For a launch that depends on params alone, those params. Its results are cached until one changes.
    once: list[str]
    # The tensors that no later step reads.
    release: list[str]


@final
class TorchCall(TypedDict):
    """A call of an ATen op, such as "add.Tensor"."""

    aten: str
    args: list[Argument]
    kwargs: dict[str, Argument]
    results: list[TensorSpec]
    # The further results that nothing reads. Their shapes may differ by device, and are not checked.
    unread: list[str]
    # These two are as in a launch.
    once: list[str]
    release: list[str]


class _PlanOptions(TypedDict, total=False):
    # A second plan, for calls whose integer inputs come as floats. None if there can be no such plan.
    for_floats: "LaunchPlan | None"
    # Plans for other sizes. A call gets the one that accepts it and was `made_for` the nearest sizes.
    for_sizes: "list[LaunchPlan]"
    made_for: dict[str, int]
    # How a further plan was checked.
    note: str


class LaunchPlan(_PlanOptions):
    inputs: list[TensorInput | ConstantInput]
    params: list[Param]
    # The architecture with its suffix, and the compute capabilities, as [major, minor], that run its code.
    arch: str
    runs_on: list[list[int]]
    # Guards on sizes: dimensions that must have one of the listed sizes, and those that must not be 1.
    pinned: dict[str, list[int]]
    above_one: list[str]
    steps: list[Launch | TorchCall]
    returns: list[str]


class Source(NamedTuple):
    """One translation unit and how to build it. `flags` are for nvcc, in addition to the toolchain's own.

    A kernel with an `epilogue_body` can be precompiled with `epilogue_stub` in place of that text. The
    epilogue is then compiled from `epilogue_alone`, and inlined at PTX level.
    """

    code: str
    arch: str = DEFAULT_ARCH
    flags: tuple[str, ...] = ()
    epilogue_body: str = ""
    epilogue_stub: str = ""
    epilogue_alone: str = ""
    is_precompiled: bool = False


def evaluate(scalar: Expression, dims: dict[str, int]) -> Any:
    """The value at these sizes. An expression of integers gives an integer wherever that is exact."""
    if isinstance(scalar, str):
        return dims[scalar]
    if not isinstance(scalar, list):
        return scalar
    op, *operands = scalar
    values = [evaluate(operand, dims) for operand in operands]
    if op == "windows":
        length, size, stride, padding, dilation, ceil = values
        reach = length + 2 * padding - (size - 1) * dilation - 1 + (stride - 1) * ceil
        return divmod(min(reach, length + padding - 1), stride)[0] + 1
    if op == "slide":
        length, size, stride, padding, dilation, extra, transposed = values
        reach = (size - 1) * dilation - 2 * padding
        if transposed:
            return (length - 1) * stride + reach + extra + 1
        return divmod(length + extra - reach - 1, stride)[0] + 1
    a, b = (float(value) if abs(value) > 2**63 else value for value in (values[0], values[-1]))
    if op == "div":
        if b == 0:
            return a * math.copysign(math.inf, b)
        return divmod(a, b)[0] if isinstance(a, int) and isinstance(b, int) and a % b == 0 else a / b
    if op in ("floor_divide", "remainder"):
        if b == 0 and isinstance(a + b, int):
            return 0
        by_zero = (a * math.copysign(math.inf, b), math.nan)
        return (divmod(a, b) if b else by_zero)[op == "remainder"]
    if op == "sqrt":
        root = math.sqrt(a) if a >= 0 else math.nan
        return int(root) if isinstance(a, int) and root.is_integer() else root
    if op == "ceil_div":
        return -divmod(-a, b)[0]
    return {"add": a + b, "sub": a - b, "mul": a * b, "neg": -a}[op]


def launches(plan: LaunchPlan) -> list[Launch]:
    return [step for step in plan["steps"] if "kernel" in step]


def tagged(step: TorchCall, tag: str) -> list[Any]:
    """What the call's arguments hold under this tag, "tensor" or "scalar", in their order."""

    def within(argument: Argument) -> list[Any]:
        if isinstance(argument, list):
            return [found for item in argument for found in within(item)]
        return [argument[tag]] if isinstance(argument, dict) and tag in argument else []

    return within([step["args"], *step["kwargs"].values()])


def operand_names(step: Launch | TorchCall) -> list[str]:
    return tagged(step, "tensor") if "aten" in step else [item["name"] for item in step["operands"]]


def new_tensors(step: Launch | TorchCall) -> list[TensorSpec | Result]:
    """All that the step defines. A concatenation comes before the results that lie within it."""
    declared = [*step["results"]] if "aten" in step else [*step.get("allocates", ()), *step["results"]]
    return [item for item in declared if "shape" in item]


def keeps_ptx(arch: str) -> bool:
    """Code for an architecture without a suffix comes with its PTX, which any newer card can compile."""
    return arch[-1].isdigit()


def arch_define(arch: str) -> str:
    """The line with which generated C++ states an architecture other than the default."""
    return "" if arch == DEFAULT_ARCH else f"#define UCUTLASS_ARCH {arch.removeprefix('sm_')}\n"


def code_lines(code: str) -> list[str]:
    """All lines but the comments, which quote the program. Its names and constants do not change a kernel."""
    return [line for line in code.splitlines() if not line.startswith("//")]
