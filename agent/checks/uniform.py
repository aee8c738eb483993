"""Small sizes and values for a program that has no problem to give them."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kernelbench_tasks.evaluation.trials import Trial
from ucutlass.codegen.encoding import encode_argument, encode_tensor
from ucutlass.compiler.lowering import Lowered
from ucutlass.errors import InputError
from ucutlass.language import ir
from ucutlass.language.ops import STORE
from ucutlass.language.stages import Typed, volume
from ucutlass.language.terms import Term, reachable
from ucutlass.runtime.operands import dry_run
from ucutlass.runtime.plan import evaluate, launches
from ucutlass.runtime.values import bind, resolve

SMALL = 64
MOST_ELEMENTS = 2**24
META = torch.device("meta")


def shape_at(tensor: ir.Tensor, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[dim] if isinstance(dim, str) else dim for dim in tensor.type.shape]


def all_sizes(lowered: Lowered, sizes: Mapping[str, int]) -> dict[str, int] | None:
    """Adds the sizes that views and windows derive. Returns None if one of those does not fit."""
    tensors: dict[str, Tensor] = {}
    dims: dict[str, int] = {}
    try:
        for item in lowered.program.tensors:
            dtype = getattr(torch, ir.DTYPES[item.type.dtype].torch)
            tensors[item.name] = torch.empty(shape_at(item, sizes), dtype=dtype, device=META)
            bind(encode_tensor(item), tensors[item.name], dims)
        dry_run(lowered.plan, tensors, dims, META)
    except (RuntimeError, IndexError, ValueError, TypeError, InputError):
        return None
    is_empty = any(evaluate(size, dims) < 1 for step in launches(lowered.plan) for size in step["sizes"])
    return None if is_empty else dims


def given_dims(lowered: Lowered) -> list[str]:
    """The dimensions that the signature names."""
    dims = (dim for tensor in lowered.program.tensors for dim in tensor.type.shape)
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def small_sizes(lowered: Lowered, wanted: Mapping[str, int]) -> dict[str, int]:
    """Gives each dimension the least size, from the wanted one up, that fits the views and windows."""
    sizes = dict(lowered.program.dims)
    if all_sizes(lowered, sizes) is None:
        raise InputError("the program's views do not fit its own sizes", "check the aten statements")
    if wanted.keys() >= set(given_dims(lowered)) and (fitting := all_sizes(lowered, wanted)):
        return fitting
    for dim in given_dims(lowered):
        full = sizes[dim]
        least = wanted.get(dim, min(full, SMALL + full % 8))
        halves = (full >> shift for shift in reversed(range(full.bit_length())) if full >> shift >= least)
        candidates = [*range(least, min(full, least + SMALL)), *halves]
        sizes[dim] = next((n for n in candidates if all_sizes(lowered, sizes | {dim: n}) is not None), full)
    return all_sizes(lowered, sizes) or {}


def _checked_indices(typed: Typed) -> Iterator[tuple[Term, Term, ir.Dim]]:
    """Each index that depends on values, between its subscript and the dimension that it counts along."""
    for term in (term for stage in typed.stages.values() for term in stage.subscripts):
        yield from ((term, *pair) for pair in zip(term.indices, term.extents, strict=True) if pair[0].is_data)


def _store_indices(typed: Typed) -> dict[str, ir.Dim]:
    """The tensors that say where a store overwrites. A repeated index there would leave its result open."""
    stores = ((index, dim) for term, index, dim in _checked_indices(typed) if term.op == STORE)
    return {
        typed.roots.get(t.name, t.name): dim for index, dim in stores for t in reachable([index]) if t.reads
    }


def _with_room(lowered: Lowered, sizes: dict[str, int]) -> dict[str, int]:
    """Lengthens each dimension that has fewer places than a store has indices."""
    full, longer = dict(lowered.program.dims), dict(sizes)
    for name, dim in _store_indices(lowered.typed).items():
        if (
            isinstance(dim, str)
            and set(shape := lowered.typed.types[name].shape) & full.keys() <= sizes.keys()
        ):
            longer[dim] = max(longer[dim], min(full[dim], volume(shape, sizes)))
    return sizes if longer == sizes else small_sizes(lowered, longer)


def _distinct(shape: list[int], limit: int, generator: torch.Generator) -> Tensor:
    """Indices below the limit that all differ or, where there are too many, differ along each axis."""
    places = torch.randperm(limit, generator=generator)
    if math.prod(shape) <= limit:
        return places[: math.prod(shape)].view(shape)
    return places[sum(torch.meshgrid(*map(torch.arange, shape), indexing="ij")) % limit]


def uniform_trial(lowered: Lowered, wanted: Mapping[str, int], seed: int = 0) -> Trial:
    """Values like those of a KernelBench problem. Integers are valid as indices, or as the ends of groups."""
    generator = torch.Generator().manual_seed(seed)
    program, typed, sizes = lowered.program, lowered.typed, _with_room(lowered, small_sizes(lowered, wanted))
    rows = {
        name: volume([dim], sizes) for stage in typed.stages.values() for name, dim in stage.offsets.items()
    }
    lengths = [volume(stage.indexed_dims, sizes) for stage in typed.stages.values() if stage.indexed_dims]
    lengths += [volume([dim], sizes) for _, _, dim in _checked_indices(typed)]
    places = _store_indices(typed)

    def draw(tensor: ir.Tensor, is_weight: bool) -> Tensor:
        if math.prod(shape := shape_at(tensor, sizes)) > MOST_ELEMENTS:
            hint = "name its sizes, so that they can shrink"
            raise InputError(f"{tensor.name} is too large to emulate", hint)
        values = torch.rand(shape, generator=generator)
        if tensor.type.dtype == ir.PAIRS:
            return (256 * values).byte().view(torch.float4_e2m1fn_x2)
        if tensor.name in rows:
            values = values.sort().values * rows[tensor.name]
            values[-1] = rows[tensor.name]
        elif tensor.name in places and tensor.type.dtype in ir.INTEGER_DTYPES:
            values = _distinct(shape, volume([places[tensor.name]], sizes), generator)
        elif tensor.type.dtype in ir.INTEGER_DTYPES:
            values = (values * (2 if tensor.type.dtype == "bool" else min([SMALL, *lengths]))).floor()
        elif is_weight and len(shape) > 1:
            values = (2 * values - 1) / math.sqrt(max(shape))
        return values.to(getattr(torch, ir.DTYPES[tensor.type.dtype].torch))

    inputs = [
        draw(item, False)
        if isinstance(item, ir.Tensor)
        else resolve(encode_argument(item.value, sizes), {}, sizes, torch.device("cpu"))
        for item in program.inputs
    ]
    return Trial("uniform inputs", inputs, {param.attribute: draw(param, True) for param in program.params})
