"""Runs torch code in float64 throughout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ucutlass.language.kinds.gemm_codes import SCALED_GROUP
from ucutlass.reference.blocks import is_real, swizzled_group, swizzled_values


def multiply_groups(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, multiply: Any = torch.mm
) -> torch.Tensor:
    """Rows past the last end belong to the last group."""
    parts = a.tensor_split(ends[:-1].clamp(0, len(a)).tolist())
    return torch.cat([multiply(part, matrix) for part, matrix in zip(parts, b, strict=True) if len(part)])


def _times_scale(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Along each axis there is one scale, one for each element, or one for each block."""
    for axis in range(-scale.dim(), 0):
        if scale.shape[axis] not in (1, length := matrix.shape[axis]):
            scale = scale.repeat_interleave(SCALED_GROUP, axis).narrow(axis, 0, length)
    return matrix.double() * scale


def scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *_: Any, **options: Any) -> Any:
    if swizzled_group(a, scale_a):
        return swizzled_values(a, scale_a) @ swizzled_values(b.T, scale_b).T + (0 if bias is None else bias)
    return _times_scale(a, scale_a) @ _times_scale(b, scale_b) + (0 if bias is None else bias)


def int8pack_mm(a: Any, weights: Any, scales: Any) -> Any:
    return a @ weights.double().T * scales


def _grouped_mm(a: Any, b: Any, offs: Any = None, *_: Any, **options: Any) -> Any:
    return a @ b if offs is None else multiply_groups(a, b, offs)


def _stable_sort(x: torch.Tensor, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    return tuple(x.sort(stable=True, dim=dim, descending=descending))


def _stable_topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **options: Any
) -> Any:
    ordered = _stable_sort(x, dim, largest)
    return tuple(each.narrow(dim, 0, k).contiguous() if x.dim() else each for each in ordered)


# torch leaves the order of equal elements open. These take the earlier first, as the sort stage does.
STABLE_ORDERS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sort.default: _stable_sort,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.topk.default: _stable_topk,
}
# torch has the products in narrow types only.
_IN_FLOAT64 = {
    "aten::_scaled_mm": scaled_mm,
    "aten::_weight_int8pack_mm": int8pack_mm,
    "aten::_grouped_mm": _grouped_mm,
}


class _Widen(TorchDispatchMode):
    """A cast to 8 bits is part of what a model computes, and stays."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1:
                return torch.float64
            is_narrow = isinstance(value, torch.Tensor) and is_real(value)
            return value.double() if is_narrow and not func._schema.is_mutable else value

        function: Any = STABLE_ORDERS.get(func) or _IN_FLOAT64.get(func._schema.name, func)
        return function(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


class _Fp32Epsilon(TorchFunctionMode):
    """rms_norm takes an epsilon that is left open from the type that it computes in, which must not widen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_norm = func in (F.rms_norm, torch.rms_norm, torch.ops.aten.rms_norm.default)
        if is_norm and kwargs.get("eps", (*args[3:], None)[0]) is None:
            args, kwargs = args[:3], kwargs | {"eps": torch.finfo(torch.float32).eps}
        return func(*args, **kwargs)


@contextmanager
def in_float64() -> Iterator[None]:
    """Runs torch code in float64 throughout, whatever types it asks for."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), _Fp32Epsilon(), _Widen():
            yield
    finally:
        torch.set_default_dtype(default)
