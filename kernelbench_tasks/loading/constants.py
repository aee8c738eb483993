"""Tensors that `forward` makes from Python numbers. Their values are kept, so that it may branch on them."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ucutlass.planner.aten import tensors_in
from ucutlass.reference.float64 import in_float64

_MOST_LITERALS = 64
_READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist")


def are_numbers(data: Any) -> bool:
    return all(isinstance(leaf, int | float) for leaf in tree_leaves(data))


def _literal(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """A few numbers become ops, since each may depend on a size. A longer list stays a constant."""
    numbers = tree_leaves(data)
    if len(numbers) > _MOST_LITERALS:
        return torch.tensor(data, dtype=dtype, device="cpu").to("meta")
    widest = max(numbers, key=lambda number: (isinstance(number, float), not isinstance(number, bool)))

    def build(value: Any) -> Tensor:
        if isinstance(value, list | tuple):
            return torch.stack([build(item) for item in value])
        return torch.full((), value, dtype=dtype or torch.result_type(widest, widest), device=device)

    return build(data)


class _Values(NamedTuple):
    """A result in float64, as the checks compute it, and in the model's own types."""

    wide: Any
    own: Any


def _untraced(compute: Callable[[], Any], wide: bool = True) -> Any:
    """The result is None if it fails or draws random numbers."""
    with suppress(Exception), torch._C.DisableTorchFunction(), _disable_current_modes():
        state = torch.get_rng_state()
        with in_float64() if wide else nullcontext():
            result = compute()
        if torch.get_rng_state().equal(state):
            return result
        torch.set_rng_state(state)
    return None


def _require_agreement(read: _Values, dtype: torch.dtype) -> None:
    """The checks run the model in float64, so they cannot see a decision that its own rounding changes."""
    eps = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    for wide, own in zip(*map(tree_leaves, read), strict=True):
        is_close = isinstance(own, float) and math.isclose(wide, own, rel_tol=eps**0.5, abs_tol=eps)
        if not is_close and repr(wide) != repr(own):
            raise ValueError(f"a constant reads as {own}, but as {wide} in float64: compute it in Python")


def overwrites(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_augmented = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    is_asked = kwargs.get("out") is not None or bool(kwargs.get("inplace"))
    return is_in_place or is_augmented or is_asked or name.startswith("__set")


def is_unknown(tensor: Tensor) -> bool:
    """Whether a trace is running, and has no values for the tensor."""
    modes = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, Constants)]
    return bool(modes) and id(tensor) not in modes[-1].known


class Constants(TorchFunctionMode):
    """Keeps the numbers of `torch.tensor(0.5)`, which a meta tensor loses, and what follows from them."""

    def __init__(self) -> None:
        super().__init__()
        # By id. Holding the traced tensor keeps its id from being reused.
        self.known: dict[int, tuple[Tensor, _Values]] = {}
        self.assigned: set[int] = set()

    def _keep(self, traced: Any, values: _Values | None) -> Any:
        has_values = values and all(isinstance(each, Tensor) and not each.is_meta for each in values)
        if isinstance(traced, Tensor) and values and has_values:
            self.known[id(traced)] = traced, values
        return traced

    def _spelled(self, values: _Values, like: Tensor) -> Tensor:
        wide = values.wide
        numbers = _untraced(wide.tolist)
        return _literal(numbers, like.dtype, like.device) if wide.numel() else like.new_zeros(wide.shape)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> _Values | None:
        def run(wide: bool) -> Any:
            given, named = tree_map_only(Tensor, lambda x: self.known[id(x)][1][not wide], (args, kwargs))
            return _untraced(lambda: (func(*given, **named), given[0])[func is Tensor.__setitem__], wide)

        if kwargs.get("generator") is not None:
            return None
        values = _Values(run(wide=True), run(wide=False))
        return None if values.wide is None or values.own is None else values

    def _of_constants(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        masks = [index for index in tensors_in(args[1:2]) if index.dtype == torch.bool]
        if name in _READS or (masks and name in ("__getitem__", "__setitem__")):
            for truths in filter(None, (self._compute(Tensor.tolist, (mask,), {}) for mask in masks)):
                _require_agreement(truths, torch.bool)
            if (values := self._compute(func, args, kwargs)) is None:
                return func(*args, **kwargs)
            if name in _READS:
                _require_agreement(values, args[0].dtype)
                return values.wide
            if name == "__getitem__":
                return self._keep(self._spelled(values, args[0]), values)
            args[0].copy_(self._spelled(values, args[0]))
            self.assigned.add(id(args[0]))
            return None
        result = func(*args, **kwargs)
        is_small = isinstance(result, Tensor) and result.numel() <= _MOST_LITERALS
        values = self._compute(func, args, kwargs) if is_small else None
        if values is None and overwrites(func, kwargs):
            self.known.clear()
        return self._keep(result, values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_new = kwargs or {}, func is Tensor.new_tensor
        is_made = (is_new or func in (torch.tensor, torch.as_tensor)) and len(args) == 1 + is_new
        if is_made and tree_leaves(args[-1]) and are_numbers(args[-1]):
            like = {"dtype": args[0].dtype, "device": args[0].device} if is_new else {}
            made = _literal(args[-1], **like | {k: v for k, v in kwargs.items() if v is not None})
            dtype = torch.float64 if made.is_floating_point() and made.itemsize > 1 else made.dtype
            wide = _untraced(lambda: torch.tensor(args[-1], dtype=dtype, device="cpu"))
            own = _untraced(lambda: torch.tensor(args[-1], dtype=made.dtype, device="cpu"), wide=False)
            return self._keep(made, _Values(wide, own))
        tensors, name = tensors_in((args, kwargs)) if self.known else [], getattr(func, "__name__", "")
        if tensors and all(id(tensor) in self.known for tensor in tensors):
            return self._of_constants(func, name, args, kwargs)
        if tensors and overwrites(func, kwargs):
            # It may write through a view of a constant.
            self.known.clear()
        elif any(id(tensor) in self.assigned for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, self._without_assignments, (args, kwargs))
        return func(*args, **kwargs)

    def _without_assignments(self, tensor: Tensor) -> Tensor:
        """Spells out a constant that was assigned to, so that no kernel has to repeat the assignments."""
        is_assigned = id(tensor) in self.assigned and id(tensor) in self.known
        return self._spelled(self.known[id(tensor)][1], tensor) if is_assigned else tensor
