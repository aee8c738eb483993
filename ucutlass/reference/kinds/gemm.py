"""The gemm stage in torch."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ucutlass.codegen.gemm import sizes_along_k
from ucutlass.codegen.gemm_results import split_sizes
from ucutlass.codegen.template import Rounding
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_epilogue import spans_tiles
from ucutlass.language.terms import Term
from ucutlass.reference.float64 import multiply_groups
from ucutlass.reference.quantized import codes_and_scales, dequantized
from ucutlass.reference.rounding import multiply_rounded
from ucutlass.reference.terms import Arithmetic, Run, evaluate_terms, reduce_along
from ucutlass.runtime.plan import evaluate
from ucutlass.runtime.values import derive


def _multiply(
    arithmetic: Arithmetic, a: torch.Tensor, b: torch.Tensor, keeps_integers: bool = False
) -> torch.Tensor:
    """The epilogue runs in the type that this returns."""
    if not (a.is_floating_point() or b.is_floating_point()):
        # Float64 holds the sums exactly, and the kernel's wrap at 32 bits.
        sums = (a.double() @ b.double()).long().int()
        return sums.double() if arithmetic == "exact" or keeps_integers else sums.float()
    if arithmetic == "exact":
        # In slices, so that a large weight is never held whole in float64.
        return torch.cat([a.double() @ part.double() for part in b.split(1024, dim=-1)], dim=-1)
    if arithmetic == "eager":
        return (a.float() @ b.float()).to(a.dtype if a.itemsize > 1 else torch.float32)
    return multiply_rounded(a, b, arithmetic) if arithmetic.kept_bits else a @ b


def _in_windows(gemm: GemmStage, run: Run, total: torch.Tensor) -> list[torch.Tensor]:
    """Evaluates the steps with the columns as two axes: the windows, and their elements."""

    def split(term: Term, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, gemm.window)) if term.shape[-1:] == (gemm.columns,) else x[..., None]

    def reduce(term: Term, operands: list[torch.Tensor]) -> torch.Tensor:
        return reduce_along(term, operands, [total.dim() - spans_tiles(term)])

    loaded = {term.name: split(term, run.tensors[term.name]) for term in gemm.terms if term.op == "load"}
    windows = total.unflatten(-1, (-1, gemm.window))
    values = evaluate_terms(list(gemm.values.values()), replace(run, tensors=loaded), windows, reduce)
    return [value.flatten(-2) for value in values]


def _epilogue(gemm: GemmStage, run: Run, total: torch.Tensor) -> dict[str, torch.Tensor]:
    derive(split_sizes(gemm), run.dims)
    if gemm.window > 1:
        values = _in_windows(gemm, run, total)
    else:
        axes = [total.dim() - 1] if gemm.axis == -1 else range(len(gemm.batch), total.dim() - 1)
        values = evaluate_terms(list(gemm.values.values()), run, total, lambda t, x: reduce_along(t, x, axes))
    results = {}
    for output, value in zip(gemm.outputs, values, strict=True):
        has_heads = len(output.type.shape) > value.dim()
        width = evaluate(output.type.shape[-1], run.dims)
        results[output.name] = value.unflatten(-1, (-1, width)).transpose(-3, -2) if has_heads else value
    return results


def _multiply_blocks(arithmetic: Rounding, group: int, *factors: torch.Tensor) -> torch.Tensor:
    """8-bit codes and their scales. The sums of each group are rounded before they are scaled."""
    a, b, scales_a, scales_b = factors
    parts = enumerate(zip(a.split(group, -1), b.split(group, -2), strict=True))
    sums = [
        _multiply(arithmetic, *pair) * scales_b[..., at, None, :] * scales_a[..., at, None]
        for at, pair in parts
    ]
    return torch.stack(sums).sum(0)


def _factors(gemm: GemmStage, run: Run) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor]]:
    """A function of matrices or batches of them, and its arguments with their batch axes."""
    arithmetic, groups = run.arithmetic, [codes.group for codes in gemm.codes if codes]
    derive(sizes_along_k(gemm), run.dims)
    if groups and not gemm.expands and isinstance(arithmetic, Rounding):
        return functools.partial(_multiply_blocks, arithmetic, groups[0]), codes_and_scales(
            gemm, run, groups[0]
        )
    a, b = (dequantized(gemm, side, run) for side in (0, 1))
    b = b.to(a.dtype) if gemm.expands and arithmetic == "eager" else b
    return functools.partial(_multiply, arithmetic, keeps_integers=gemm.keeps_integers), [a, b]


def compute(gemm: GemmStage, run: Run) -> dict[str, torch.Tensor]:
    node, (each, factors) = gemm.node, _factors(gemm, run)
    shape = [evaluate(dim, run.dims) for dim in gemm.shape]
    if node.groups:
        total = multiply_groups(factors[0], factors[1], run.tensors[node.groups.name], each)
    elif gemm.batch and factors[1].dim() > 2:
        count = math.prod(shape[:-2])
        matrices = (x.expand(*shape[:-2], -1, -1).reshape(count, *x.shape[-2:]) for x in factors)
        total = each(*matrices)
    else:
        total = each(*(x.reshape(-1, x.shape[-1]) for x in factors))
    return _epilogue(gemm, run, total.reshape(shape))
