"""Gives a tensor the shape and the layout that a kernel expects. It is copied only if a view will not do."""

import torch

from ucutlass.runtime.plan import Launch, LaunchPlan, Layout, Operand, Result, evaluate
from ucutlass.runtime.values import Tensors, derive, run_torch_op

TMA_BYTES = 16


def aligned_pitch(length: int, itemsize: int) -> int:
    """The length of a row that is padded to a multiple of 16 bytes."""
    return length + int(-length * itemsize % TMA_BYTES / itemsize)


def allocate(shape: list[int], dtype: torch.dtype, device: torch.device, aligned: bool) -> torch.Tensor:
    if not aligned or (pitch := aligned_pitch(shape[-1], dtype.itemsize)) == shape[-1]:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty([*shape[:-1], pitch], dtype=dtype, device=device)[..., : shape[-1]]


def new_result(
    declared: Result, tensors: Tensors, dims: dict[str, int], device: torch.device
) -> torch.Tensor:
    shape, dtype = [evaluate(size, dims) for size in declared["shape"]], getattr(torch, declared["dtype"])
    if part := declared.get("within"):
        start, length = evaluate(part["start"], dims), evaluate(part["length"], dims)
        return tensors[part["name"]].narrow(part["axis"], start, length).view(shape)
    if memory := declared.get("memory"):
        stored = allocate([shape[axis] for axis in memory], dtype, device, declared.get("aligned", False))
        return stored.permute([memory.index(axis) for axis in range(len(shape))])
    return allocate(shape, dtype, device, declared.get("aligned", False))


def add_results(step: Launch, tensors: Tensors, dims: dict[str, int], device: torch.device) -> None:
    """Allocates the results of a launch, apart from those that it updates in place."""
    for item in (*step.get("allocates", ()), *step["results"]):
        if "shape" in item:
            tensors[item["name"]] = new_result(item, tensors, dims, device)


def in_order(tensor: torch.Tensor, declared: Operand) -> torch.Tensor:
    order = declared.get("order")
    if order:
        return tensor[(None,) * (len(order) - tensor.dim())].permute(order)
    return tensor.mT if declared.get("swapped") else tensor


def strides_of(tensor: torch.Tensor, layout: Layout) -> list[int]:
    """An axis of size 1 gets the stride 0, which broadcasts it. TMA needs a pitch even for a single row."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    if layout == "tma" and tensor.shape[-2] == 1:
        strides[-2] = aligned_pitch(tensor.shape[-1], tensor.itemsize)
    return strides


def fits(tensor: torch.Tensor, layout: Layout, unit: int | None = None) -> bool:
    if layout == "dense":
        return tensor.is_contiguous()
    if layout == "pixels":
        pitch = aligned_pitch(tensor.shape[2], tensor.itemsize)
        return fits(tensor, "tma") and strides_of(tensor, "tma")[1] == pitch
    unit = -1 if layout == "tma" else unit
    if unit is not None and tensor.shape[unit] > 1 and tensor.stride(unit) != 1:
        return False
    if layout != "tma":
        return True
    pitches = strides_of(tensor, layout)[:-1]
    is_aligned = not any((tensor.data_ptr() | pitch * tensor.itemsize) % TMA_BYTES for pitch in pitches)
    return is_aligned and pitches[-1] >= tensor.shape[-1]


def for_kernel(tensor: torch.Tensor, declared: Operand, dims: dict[str, int]) -> torch.Tensor:
    """A view of the tensor where its layout allows, and else a copy whose `unit` axis is contiguous."""
    shape = [evaluate(size, dims) for size in declared["view"]]
    viewed = in_order(tensor.resolve_neg(), declared).reshape(shape)
    layout, unit = declared.get("form", "any"), declared.get("unit")
    if fits(viewed, layout, unit):
        return viewed
    unit = -1 if unit is None else unit
    aligned = layout in ("tma", "pixels")
    stored = allocate(list(viewed.movedim(unit, -1).shape), tensor.dtype, tensor.device, aligned)
    return stored.movedim(-1, unit).copy_(viewed)


def is_packed(tensor: torch.Tensor, declared: Result) -> bool:
    """Whether it has the packed layout already, as a channels-last input of a convolution does."""
    stored = tensor.permute(declared.get("memory") or list(range(tensor.dim())))
    is_aligned = not (stored.data_ptr() | stored.shape[-1] * stored.itemsize) % TMA_BYTES
    return is_aligned and stored.is_contiguous() and not tensor.is_neg()


def write_back(tensor: torch.Tensor, written: torch.Tensor, declared: Operand) -> None:
    """Copies a result back, if `for_kernel` gave the kernel a copy to write to."""
    if written.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr():
        target = in_order(tensor, declared)
        target.copy_(written.reshape(target.shape))


def dry_run(plan: LaunchPlan, tensors: Tensors, dims: dict[str, int], device: torch.device) -> None:
    """Adds the size of every dimension to `dims`, and launches nothing. It is for meta or fake tensors."""
    for step in plan["steps"]:
        if "aten" in step:
            run_torch_op(step, tensors, dims, device)
        else:
            derive(step["derive"], dims)
            add_results(step, tensors, dims, device)
