"""Traces a float or a truth that `forward` reads with `.item()` as a tensor without axes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ucutlass.planner.aten import tensors_in


class Number:
    """It can be computed with and passed to torch. Any other use reads the tensor, and so is refused."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    # A set or a dict would compare it by identity, and never find it.
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __neg__(self) -> "Number":
        return Number(-_operand(self))

    def __abs__(self) -> "Number":
        return Number(_operand(self).abs())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _with_tensors(func, args, kwargs or {})


def _operand(number: Number) -> Tensor:
    """Python computes with a truth as an integer."""
    return number.tensor.float() if number.tensor.is_floating_point() else number.tensor.long()


def _with_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Keeps the type of a half tensor, which a Python number does not widen even if it has no axes."""
    others = tensors_in((args, kwargs))
    given, named = tree_map_only(Number, lambda number: number.tensor, (args, kwargs))
    result = func(*given, **named)
    types = {each.dtype for each in others if each.is_floating_point()}
    is_widened = len(types) == 1 and isinstance(result, Tensor) and result.is_floating_point()
    return result.to(*types) if is_widened and result.dtype not in types and "dtype" not in kwargs else result


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Number, Any], Any]:
    def apply(number: Number, other: Any) -> Any:
        operands = (other, number) if reflected else (number, other)
        if isinstance(other, Tensor):
            return _with_tensors(function, operands, {})
        if not isinstance(other, Number | int | float):
            return NotImplemented
        operands = tree_map_only(Number, _operand, operands)
        if function in (operator.truediv, operator.pow):
            operands = tree_map_only(Tensor, Tensor.float, operands)
        return Number(function(*operands))

    return apply


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Number, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(Number, f"__r{_name}__", _operator(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _operator(getattr(operator, _name)))


class Numbers(TorchFunctionMode):
    """An integer is still read, since it is usually a size or an index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.item and isinstance(x := args[0], Tensor) and x.numel() == 1:
            if x.is_floating_point() or x.dtype == torch.bool:
                return Number(
                    x.reshape(()).to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)
                )
        elif func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], Number):
            x = args[0].tensor
            return x.to(kwargs.get("dtype") or x.dtype, copy=True)
        elif Number in types and any(isinstance(leaf, Number) for leaf in tree_leaves((args, kwargs))):
            return _with_tensors(func, args, kwargs)
        return func(*args, **kwargs)
