"""Lets the first module of a list of experts stand for them all, with their weights stacked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from kernelbench_tasks.experts.symbols import Expert, NotGrouped

_BUILT_IN = vars(nn.Module()).keys() - {"training", "_forward_hooks", "_forward_pre_hooks"}
_PLAIN = (bool, int, float, str, tuple, list, dict)


def _weights(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    tables: list[Any] = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    return [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]


def _form(module: nn.Module) -> list[Any]:
    """All but the values of its weights. It is read by getattr, so that ModelNew guards it in each expert."""
    form: list[Any] = [(name, table[name].shape, table[name].dtype) for table, name in _weights(module)]
    for path, each in module.named_modules(remove_duplicate=False):
        form += [path, getattr(each.forward, "__func__", each.forward)]
        for name in sorted(
            (vars(each).keys() - _BUILT_IN).union(each._parameters, each._buffers, each._modules)
        ):
            value = getattr(each, name)
            if name in vars(each):
                form.append((name, value if isinstance(value, _PLAIN) else id(value)))
    return form


def as_one(experts: Sequence[nn.Module], expert: Expert) -> Callable[..., Any]:
    first, *others = experts
    form = _form(first)
    if any(_form(other) != form for other in others):
        raise NotGrouped("experts that differ in more than the values of their weights")

    def call(*args: Any, **kwargs: Any) -> Any:
        places = [_weights(each) for each in experts]
        tensors = [[table[name] for table, name in same] for same in zip(*places, strict=True)]
        try:
            for (table, name), same in zip(places[0], tensors, strict=True):
                table[name] = torch.stack(same)[expert]
            return first(*args, **kwargs)
        finally:
            for (table, name), same in zip(places[0], tensors, strict=True):
                table[name] = same[0]

    return call
