"""Builds tensors and modules on the meta device, where they have shapes and no values."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only

from ucutlass.errors import InputError
from ucutlass.planner.aten import Intercept, is_pointwise, named_arguments, tensors_in

_TABLES = (torch.linspace, torch.logspace, torch.arange, torch.tensor)
_TABLE_ELEMENTS = 1 << 16
_STAND_INS = (0.3125, 54321.5)
MOST_DRAWN = 2**30
_MOST_TRUTHS = 64
_MOST_RESULTS = 4096
_RESULTS: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
Draw = Callable[[str, AbstractContextManager[Any]], list[Any]]


class _SmallTablesOnCpu(TorchFunctionMode):
    """Keeps the values of small tables, which constructors read: `[p.item() for p in linspace(...)]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if any(tensor.is_meta for tensor in tensors):
            if any(not tensor.is_meta and tensor.dim() for tensor in tensors):
                args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
        elif func in _TABLES and func(*args, **kwargs).numel() <= _TABLE_ELEMENTS:
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs)


@contextmanager
def without_storage() -> Iterator[None]:
    """New tensors are meta tensors, small tables apart."""
    with torch.device("meta"), _SmallTablesOnCpu():
        yield


def run_on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """Calls the op. torch finds a pointwise result's type in Python, slowly, so like calls share one."""
    is_plain = is_pointwise(op) and not (kwargs or op._schema.is_mutable) and len(op._schema.returns) == 1
    if not (
        is_plain and all(x.is_meta if isinstance(x, Tensor) else isinstance(x, int | float) for x in args)
    ):
        return op(*args, **kwargs)
    operands = tuple((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else type(x) for x in args)
    if (key := (op, operands, torch.get_default_dtype())) in _RESULTS:
        shape, strides, dtype = _RESULTS[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = op(*args)
    if len(_RESULTS) >= _MOST_RESULTS:
        _RESULTS.clear()
    if isinstance(result, Tensor) and result.is_meta and not any(result is x for x in args):
        _RESULTS[key] = result.shape, result.stride(), result.dtype
    return result


def _reading_as(number: float) -> Intercept:
    """Under this mode, `item()` of a floating-point meta tensor gives `number`.

    The first few truths are false with one stand-in, and true with the other. More may be a loop's.
    """
    truths = [number == _STAND_INS[1]] * _MOST_TRUTHS

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        is_read = op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta
        if is_read and args[0].dtype == torch.bool and truths:
            return truths.pop()
        return number if is_read and args[0].is_floating_point() else run_on_meta(op, args, kwargs)

    return Intercept(handle)


def _limited() -> Intercept:
    drawn = 0

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        nonlocal drawn
        given = named_arguments(op, args, None)
        drawn += 0 if "self" in given else math.prod(given.get("size", ()))
        if drawn > MOST_DRAWN:
            raise InputError(
                f"get_inputs() needs its own values, so it must run on the CPU, and it draws more than "
                f"{MOST_DRAWN:,} elements",
                "compute sizes from Python numbers, or choose smaller ones with --set NAME=VALUE",
            )
        return op(*args, **kwargs)

    return Intercept(handle)


def _signature(values: list[Any]) -> object:
    leaves, structure = tree_flatten(values)
    return structure, [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]


def drawn_floats(draw: Draw) -> list[int]:
    """The places of the Python floats that a `get_inputs()` computes from its own tensors."""
    with suppress(InputError):
        pairs = zip(*(draw("meta", _reading_as(number)) for number in _STAND_INS), strict=False)
        return [at for at, (a, b) in enumerate(pairs) if isinstance(a, float) and repr(a) != repr(b)]
    return []


def inputs_that_read(draw: Draw) -> list[Any]:
    """The result of a `get_inputs()` that reads its own tensors. `draw` runs it on a device, under a mode.

    A float that it reads, such as a largest magnitude, usually affects only other values. So two stand-ins
    are tried first, and the tensors are drawn on the CPU only if a shape or a Python argument then differs.
    """
    with suppress(InputError):
        first, second = (draw("meta", _reading_as(number)) for number in _STAND_INS)
        if _signature(first) == _signature(second):
            return first
    return draw("cpu", _limited())
