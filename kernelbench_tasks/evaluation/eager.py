"""Reproduces on a CPU how eager rounds on a GPU, and the comparisons that depend on that rounding."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ucutlass.planner.aten import HALVES, is_pointwise, named_arguments, op_name, tensors_in
from ucutlass.reference.float64 import STABLE_ORDERS, int8pack_mm, scaled_mm
from ucutlass.reference.rounding import round_operand

_SUMS = {"add", "sub", "rsub"}
_DECISIONS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "trunc", "argmax", "argmin"}
# Besides pointwise ops and views, these give the same bits in whatever order a kernel works.
_ORDERLESS = {"_to_copy", "cat", "amax", "amin", "argmax", "argmin", "full", "full_like", "scalar_tensor"}


class AsOnGpu(TorchDispatchMode):
    """Rounds as PyTorch's CUDA kernels do, where its CPU kernels differ.

    They add a number to a half tensor without rounding it first, and they do round a threshold. With `tf32`,
    convolutions are rounded as cuDNN's are by default; its depthwise kernels do not use TF32. Where torch
    leaves the order of a sort's equal elements open, the earlier comes first. A CPU has no `_scaled_mm` with
    a scale for each block, and its `_weight_int8pack_mm` crashes on rows that are not aligned. Both are
    computed here.
    """

    def __init__(self, tf32: bool = False) -> None:
        super().__init__()
        self.tf32 = tf32

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, tensors = op_name(func), kwargs or {}, tensors_in(args)
        dtypes = {tensor.dtype for tensor in tensors}
        is_half = len(dtypes) == 1 and dtypes.issubset(HALVES) and "out" not in kwargs
        if is_half and name.removesuffix("_") in _SUMS and (len(tensors) == 1 or kwargs):
            wide = func(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
            return args[0].copy_(wide) if name.endswith("_") else wide.to(*dtypes)
        if is_half and name.removesuffix("_") == "threshold":
            args = (args[0], args[0].new_tensor(args[1]).item(), *args[2:])
        if func in STABLE_ORDERS:
            return STABLE_ORDERS[func](*args, **kwargs)
        if name == "_scaled_mm" and (
            args[2].itemsize == 1 or args[2].shape[1:] > (1,) or args[3].shape[:-1] > (1,)
        ):
            dtype = named_arguments(func, args, kwargs).get("out_dtype") or args[0].dtype
            return scaled_mm(*args, **kwargs).to(dtype)
        if name == "_weight_int8pack_mm":
            return int8pack_mm(args[0].double(), *args[1:]).to(args[0].dtype)
        if self.tf32 and func is torch.ops.aten.convolution.default and dtypes == {torch.float32}:
            x, weights, *_, groups = args
            if x.shape[1] > groups:
                args = (*(round_operand(each, "tf32").float() for each in (x, weights)), *args[2:])
        return func(*args, **kwargs)


class Decisions(TorchDispatchMode):
    """Records what a model decides on half values, so that its run in float64 can decide the same.

    In bf16, `x == 0.1` holds for a value for which it fails in float64. That is the model's meaning, and no
    rounding error. A decision on a sum is left to float64, since no two kernels round a sum alike.
    """

    def __init__(self) -> None:
        super().__init__()
        self.taken: deque[tuple[Any, Tensor | None]] = deque()
        self.summed: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operands = func(*args, **kwargs or {}), tensors_in((args, kwargs))
        is_orderless = func.is_view or is_pointwise(func) or op_name(func) in _ORDERLESS
        is_sure = is_orderless and self.summed.isdisjoint(map(_memory, operands))
        if not is_sure:
            self.summed.update(map(_memory, tensors_in(result)))
        if op_name(func) in _DECISIONS:
            is_kept = is_sure and any(operand.dtype in HALVES for operand in operands)
            self.taken.append((func, result.clone() if is_kept else None))
        return result

    def replay(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The handler for the run in float64, which gives each decision its recorded outcome."""
        result = func(*args, **kwargs)
        if op_name(func) in _DECISIONS and self.taken:
            recorded, outcome = self.taken.popleft()
            if recorded is not func:
                # The model has gone another way in float64.
                self.taken.clear()
            elif outcome is not None and outcome.shape == result.shape:
                result.copy_(outcome)
        return result


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
