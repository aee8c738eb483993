"""Evaluates a stage's terms in torch. Every kind's reference uses it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ucutlass.codegen.encoding import encode_scalar
from ucutlass.codegen.template import Rounding
from ucutlass.language.ops import DIVISIONS, INDEX, OPS, POSITION, STORES
from ucutlass.language.reductions import REDUCTIONS
from ucutlass.language.terms import Term, reachable
from ucutlass.reference.draws import DRAWS
from ucutlass.reference.subscripts import gather, positions, scatter
from ucutlass.runtime.plan import evaluate

# A stage is computed in float64, with the roundings of PyTorch's own kernels, or with those of ours.
Arithmetic = Literal["exact", "eager"] | Rounding


@dataclass(frozen=True)
class Run:
    """The tensors and the sizes that are known when a stage starts, and the arithmetic that it is to use."""

    tensors: dict[str, torch.Tensor]
    dims: dict[str, int]
    arithmetic: Arithmetic


def reduce_along(term: Term, operands: list[torch.Tensor], axes: Sequence[int]) -> torch.Tensor:
    """The table gives a reduction's meaning along the last axis, so the axes are made one, and last."""
    rank, row = operands[0].dim(), REDUCTIONS[term.op]
    last = list(range(rank - len(axes), rank))
    moved = [x[(None,) * (rank - x.dim())].movedim(tuple(axes), last) for x in operands]
    result = row.torch(*(x.flatten(last[0]) for x in moved), *term.literals)
    shape = [1] * len(axes) if row.gives == "row" else moved[0].shape[last[0] :]
    return result.unflatten(-1, shape).movedim(last, tuple(axes))


def _pointwise(term: Term, values: dict[Term, torch.Tensor], floats: torch.dtype) -> torch.Tensor:
    op = OPS[term.op]
    if op.draws:
        seed, counter, *others = (values[arg] for arg in term.args)
        return DRAWS[term.op](seed, counter, *map(float, others))
    function: Any = functools.reduce(getattr, op.torch.split("."), torch)
    operands = [values[x] if term.is_integral else values[x].to(floats) for x in term.operands]
    if term.op in DIVISIONS and term.is_integral:
        is_zero = operands[1] == 0
        return function(operands[0], operands[1] + is_zero) * ~is_zero
    operands[0] = operands[0] != 0 if term.op == "where" else operands[0]
    constants = term.literals if op.literal else [float(values[x]) for x in term.args[op.operands :]]
    keywords = {key: getattr(torch, value) if key == "dtype" else value for key, value in op.keywords}
    return function(*operands, *constants, **keywords)


def evaluate_terms(
    roots: Sequence[Term],
    run: Run,
    like: torch.Tensor,
    reduce: Callable[[Term, list[torch.Tensor]], torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """Floats but those in f64 take the type of `like`, which is also the value of the "product" term."""
    values: dict[Term, torch.Tensor] = {}
    unrounded: dict[Term, torch.Tensor] = {}
    for term in reachable(roots):
        dtype = torch.float64 if term.is_f64 else like.dtype if term.kind == "float" else torch.int64
        if term.op == "scalar":
            number = evaluate(encode_scalar(term.scalar), run.dims)
            value = unrounded[term] = torch.tensor(
                number, dtype=torch.float64 if term.kind == "float" else dtype, device=like.device
            )
        elif term.op == POSITION:
            value = positions(evaluate(term.shape[0], run.dims), -len(term.shape), like.device)
        elif term.op == INDEX:
            value = gather(term, run.tensors[term.name], [values[arg] for arg in term.args])
        elif term.op in STORES:
            *indices, stored = (values[arg] for arg in term.args)
            value = scatter(term, run.tensors[term.name].to(dtype), indices, stored)
        elif not term.args:
            value = run.tensors[term.name] if term.name else like
        elif term.reduction and reduce:
            value = reduce(term, [values[arg] for arg in term.operands])
        elif term.takes_f64:
            value = _pointwise(term, values | unrounded, torch.float64)
        else:
            value = _pointwise(term, values, like.dtype)
        values[term] = value.to(dtype)
    return [values[root] for root in roots]
