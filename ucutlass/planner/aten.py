"""Reads an aten op's schema and arguments, as they appear in an exported graph or in a dispatch mode."""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HALVES = (torch.float16, torch.bfloat16)
MATMULS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")
# Words in the names of torch's functions that draw random numbers.
DRAW_WORDS = ("rand", "dropout", "bernoulli", "normal", "multinomial")


class Intercept(TorchDispatchMode):
    """A dispatch mode that calls `handler(op, args, kwargs)` in place of each op."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(op, args, kwargs or {})


def op_name(op: Any) -> str:
    """The name without namespace or overload: "add_" for aten.add_.Tensor."""
    return op._schema.name.partition("::")[2]


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments that a call gives, by their names in the schema."""
    return {**dict(zip(argument_names(op), args, strict=False)), **(kwargs or {})}


def all_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Every argument by name, in the order of the schema, with defaults filled in."""
    defaults = {item.name: item.default_value for item in op._schema.arguments}
    return defaults | named_arguments(op, args, kwargs)


def per_axis(setting: Sequence[int], rank: int) -> tuple[int, ...]:
    """A stride, padding or the like for each spatial axis. A single number applies to all of them."""
    return tuple(setting) * (rank // len(setting))


def einsum_letters(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. An ellipsis and an implicit result are spelled out."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    lengths = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    dots = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(lengths)]
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, lengths, strict=True)]
    once = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    return terms, result.replace("...", dots) if arrow else dots + once


def written_arguments(op: Any) -> list[str]:
    """The names of the arguments that the op overwrites."""
    return [item.name for item in op._schema.arguments if item.alias_info and item.alias_info.is_write]


def out_of_place(op: Any) -> Any:
    """The op that returns an in-place op's result in new memory, or None if there is none."""
    name = "normal_functional" if op_name(op) == "normal_" else op_name(op).removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    return getattr(packet, op._overloadname, None)


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested arguments or results."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
