"""Positions and subscripts in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ucutlass.language.ops import STORE_SUM
from ucutlass.language.terms import Term


def positions(size: int, axis: int, device: torch.device) -> Tensor:
    """`axis` counts from the end."""
    return torch.arange(size, device=device).view(-1, *[1] * (-1 - axis))


def _located(term: Term, table: Tensor, given: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """An index for each axis of the table, and where all of them are in range. Raises for a checked one."""
    written = zip(term.indices, given, strict=True)
    indices, inside = [], torch.ones((), dtype=torch.bool, device=table.device)
    for dimension, (axis, size) in enumerate(zip(term.axes, table.shape, strict=True)):
        if axis is not None:
            indices.append(positions(size, axis, table.device))
            continue
        arg, index = next(written)
        fits = (index >= 0) & (index < size)
        if arg.is_checked and not fits.all():
            raise IndexError(
                f"index {int(index[~fits][0])} is out of bounds for dimension {dimension} with size {size}"
            )
        indices.append(index.clamp(0, size - 1))
        inside = inside & fits
    *indices, inside = torch.broadcast_tensors(*indices, inside)
    return indices, inside


def gather(term: Term, table: Tensor, given: Sequence[Tensor]) -> Tensor:
    """`given` are the values of the term's indices."""
    indices, inside = _located(term, table, given)
    picked = table[tuple(indices)] if table.numel() else table.new_zeros(inside.shape)
    return picked.to(torch.float64 if picked.is_floating_point() else torch.int64).masked_fill(~inside, 0)


def scatter(term: Term, table: Tensor, given: Sequence[Tensor], value: Tensor) -> Tensor:
    """A copy of the table, after the store `term`."""
    indices, inside = _located(term, table, given)
    values = torch.broadcast_tensors(value, inside)[0].reshape(inside.shape)[inside].to(table.dtype)
    return table.index_put(tuple(index[inside] for index in indices), values, term.op == STORE_SUM)
