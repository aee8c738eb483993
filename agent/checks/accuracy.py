"""Simulates a program's rounding on a sample: a few rows and columns, at the full reduction length."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from agent.checks.admission import bind_signature, params_of
from agent.checks.chosen_types import chosen_types
from agent.checks.uniform import all_sizes, shape_at
from agent.workload import Workload
from kernelbench_tasks.evaluation.compare import excused, relative_error, tolerance_used
from kernelbench_tasks.evaluation.references import MOST_ROUNDING
from kernelbench_tasks.evaluation.trials import Trial, call, fresh_inputs, varied
from ucutlass.compiler.lowering import Lowered, lower
from ucutlass.language import ir
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.kinds.gemm_epilogue import POOLED
from ucutlass.language.ops import STORES
from ucutlass.language.printer import format_program
from ucutlass.language.stages import Typed, volume
from ucutlass.language.terms import reachable
from ucutlass.language.types import infer_types
from ucutlass.reference.blocks import pairs_as_bytes
from ucutlass.reference.interpreter import execute, simulate

# The most multiply-adds in the sample's GEMMs, and the most elements in its tensors.
WORK = 2**27
MAX_ELEMENTS = 2**28
MOST_ROWS = 128
SAME_FUNCTION = 1e-6
INDEX_DTYPES = ("i64", "i32")


@dataclass(frozen=True)
class Accuracy:
    """`tolerance_used` is scaled up from the sample to the whole output.

    The sample is `vacuous` if its reference is all zeros. Errors may grow `growth` times more, in sums
    that are longer at full size than in the sample.
    """

    tolerance_used: float
    relative_error: float
    vacuous: bool
    warnings: tuple[str, ...]
    growth: float = 1.0


def _has_implicit_sizes(lowered: Lowered) -> bool:
    """Whether some sizes depend on others in ways that the program's names do not show."""
    stages = lowered.typed.stages.values()
    return len(stages) < len(lowered.program.statements) or any(stage.derives_sizes for stage in stages)


def _needs_no_sample(lowered: Lowered) -> bool:
    """Whether a stage, such as a convolution, shows its error on the shrunken problem."""
    return any(not stage.reduced_dims for stage in lowered.typed.multiplying)


def _is_deep(lowered: Lowered) -> bool:
    return len(lowered.typed.multiplying) > 2 and _has_implicit_sizes(lowered)


def _reduced_dims(lowered: Lowered) -> set[ir.Dim]:
    return {dim for stage in lowered.typed.stages.values() for dim in stage.reduced_dims}


def _is_affordable(lowered: Lowered, sizes: Mapping[str, int]) -> bool:
    """A deep model's work is taken to shrink as its first input does."""
    shape = lowered.program.tensors[0].type.shape
    share = volume(shape, sizes) / volume(shape, dict(lowered.program.dims))
    work = sum(stage.flops for stage in lowered.typed.multiplying) / 2
    return not _is_deep(lowered) or share * work <= 8 * WORK


def _sample_sizes(lowered: Lowered, small: Mapping[str, int]) -> dict[str, int]:
    """Keeps each GEMM's K at full size, and lowers the other dimensions until the sample is cheap."""
    full = dict(lowered.program.dims)
    reduced = _reduced_dims(lowered) & small.keys()
    if _is_deep(lowered) and lowered.program.params:
        # The weights keep all their sizes, which views tie to each other in ways that no program shows.
        tensors = [tensor for tensor in lowered.program.tensors if tensor not in lowered.program.params]
        weighed = {dim for param in lowered.program.params for dim in param.type.shape}
        sizes = {dim: full[dim] if dim in weighed else size for dim, size in small.items()}
        return sizes | {dim: 2 for t in tensors for dim in t.type.shape[:-2][:1] if isinstance(dim, str)}
    if _has_implicit_sizes(lowered):
        # A view or a fallback op may need two sizes equal that the program does not tie. If so,
        # they were shrunk alike.
        kept = {(full[dim], small[dim]) for dim in small if dim in reduced}
        return {dim: full[dim] if (full[dim], size) in kept else size for dim, size in small.items()}
    sizes = {dim: full[dim] if dim in reduced else min(size, MOST_ROWS) for dim, size in small.items()}
    while sum(math.prod(stage.as_gemm(sizes)) for stage in lowered.typed.multiplying) > WORK:
        largest = max(sizes.keys() - reduced, key=lambda dim: (sizes[dim], dim), default=None)
        if largest is None or sizes[largest] <= 4:
            break
        sizes[largest] //= 2
    return sizes


def _thinned(lowered: Lowered, sizes: dict[str, int]) -> dict[str, int]:
    """Gives a costly sample fewer rows and columns, as far as its views allow and no sum gets shorter."""

    def cost(found: Mapping[str, int]) -> int:
        work = sum(math.prod(stage.as_gemm(found)) for stage in lowered.typed.multiplying)
        return work + MOST_ROWS * sum(volume(tensor.type.shape, found) for tensor in lowered.program.tensors)

    full, reduced = dict(lowered.program.dims), _reduced_dims(lowered)
    if not (found := all_sizes(lowered, sizes)) or not found.keys() >= full.keys() or cost(found) <= 8 * WORK:
        return sizes
    stuck = reduced & sizes.keys()
    while cost(found) > WORK and (free := [dim for dim in sizes if dim not in stuck and sizes[dim] >= 8]):
        largest = max(free, key=lambda dim: (sizes[dim], dim))
        alike = [dim for dim in free if (full[dim], sizes[dim]) == (full[largest], sizes[largest])]
        fewer = sizes | dict.fromkeys(alike, sizes[largest] // 2)
        other = all_sizes(lowered, fewer)
        if other and all(other[dim] == found[dim] for dim in found.keys() & reduced):
            sizes, found = fewer, other
        else:
            stuck.update(alike)
    return sizes


def _with_true_groups(lowered: Lowered, sizes: dict[str, int]) -> Lowered:
    """Gives the sample a few full-length groups, where a view cuts an axis into a fixed number of them.

    A group norm over the two elements that shrinking leaves it would say nothing of one over hundreds.
    """
    full, reduced = dict(lowered.program.dims), _reduced_dims(lowered)
    statements = list(lowered.program.statements)
    for index, op in enumerate(statements):
        if not (isinstance(op, ir.TorchOp) and op.function == "reshape" and isinstance(op.args[0], ir.Name)):
            continue
        asked, after = op.args[1], op.results[0].type.shape
        before = lowered.typed.types[op.args[0].name].shape
        if not isinstance(asked, tuple) or ir.Number(-1) not in asked[1:] or len(after) != len(before) + 1:
            continue
        at = asked.index(ir.Number(-1)) - 1
        whole, length = before[at], full.get(str(after[at + 1]), 0)
        can_grow = isinstance(whole, str) and whole in sizes.keys() - reduced
        if isinstance(asked[at], ir.Number) and can_grow and length:
            groups = min(full[str(whole)] // length, max(2, 2 * MOST_ROWS // length))
            sizes[str(whole)] = groups * length
            regrouped = (*asked[:at], ir.Number(groups), *asked[at + 1 :])
            statements[index] = replace(op, args=(op.args[0], regrouped))
    program = replace(lowered.program, statements=tuple(statements))
    return replace(lowered, typed=replace(lowered.typed, program=program))


def _indices(values: Tensor, small: Mapping[str, int], sizes: Mapping[str, int]) -> Tensor:
    """Wraps the shrunken problem's integers, so that they stay valid indices into the sample's axes."""
    largest = int(values.max())
    bounds = [sizes[dim] for dim, size in small.items() if sizes[dim] <= largest < size]
    return torch.where(values < 0, values, values % min(bounds)) if bounds else values


def _draw(lowered: Lowered, workload: Workload, sizes: Mapping[str, int]) -> Trial:
    generator = torch.Generator().manual_seed(workload.settings.seed)
    program, names = lowered.program, workload.own_names(lowered.program)
    model, given = workload.small.model(), workload.small.inputs()
    small_sizes, attributes = bind_signature(program, model, given), params_of(model, program)
    small = {item.name: value for item, value in zip(program.inputs, tree_leaves(given), strict=True)}
    small |= {param.name: attributes[param.attribute] for param in program.params}
    ends = {name: dim for stage in lowered.typed.stages.values() for name, dim in stage.offsets.items()}

    def draw(tensor: ir.Tensor) -> Tensor:
        shape, count = shape_at(tensor, sizes), volume(tensor.type.shape, sizes)
        if tensor.name in ends:
            return torch.linspace(0, sizes.get(str(ends[tensor.name]), 0), count + 1)[1:].int()
        if tensor.type.dtype in INDEX_DTYPES:
            pool = _indices(small[tensor.name].flatten(), small_sizes, sizes)
        else:
            pool = workload.sampled_values.get(names[tensor.name], small[tensor.name].detach().flatten())
        picks = (
            torch.randint(len(pool), (min(2**22, count - at),), generator=generator)
            for at in range(0, count, 2**22)
        )
        drawn = torch.cat([pairs_as_bytes(pool)[indices] for indices in picks]).view(shape)
        return drawn.view(torch.float4_e2m1fn_x2) if tensor.type.dtype == ir.PAIRS else drawn

    inputs = [draw(item) if isinstance(item, ir.Tensor) else None for item in program.inputs]
    return Trial("a sample", inputs, {param.attribute: draw(param) for param in program.params})


def _growth(lowered: Lowered, sizes: Mapping[str, int]) -> float:
    """Rounding error grows as the square root of a sum's length, which the sample may have shortened."""
    full, most = dict(lowered.program.dims), 1.0
    for stage in lowered.typed.stages.values():
        for term in (term for term in reachable(stage.values.values()) if term.op in ("sum", "cumsum")):
            # The windows of a GEMM grow as its columns do.
            windows = {POOLED: stage.columns} if isinstance(stage, GemmStage) else {}
            shapes = term.args[0].shape, term.shape if term.op == "sum" else ()
            whole, kept = ([windows.get(str(dim), dim) for dim in shape] for shape in shapes)
            true, sampled = (volume(whole, each) / volume(kept, each) for each in (full, {**full, **sizes}))
            most = max(most, true / sampled)
    return math.sqrt(most)


def _eager(
    run: Callable[..., list[Tensor]], typed: Typed, workload: Workload, exact: list[Tensor]
) -> list[Tensor]:
    """PyTorch's result, whose error excuses the program's. It must not share the program's own choices."""
    own = run(execute, typed, lambda _: "eager")
    if workload.is_planned(typed.program) or tolerance_used(own, exact, workload.tolerance) <= 1:
        return own
    # The sample has only the program's params, at sizes that the planner's views may not fit.
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        draft = infer_types(workload.draft)
        if relative_error(run(execute, draft), exact) <= SAME_FUNCTION:
            return run(execute, draft, lambda _: "eager")
    return exact if chosen_types(typed, workload) else own


def _judge(lowered: Lowered, workload: Workload, sizes: Mapping[str, int], signed: bool) -> Accuracy:
    trial = _draw(lowered, workload, sizes)
    trial = varied(replace(trial, bounded=workload.bounded), workload.settings.seed) if signed else trial

    def run(function: Any, program: Any, *rest: Any) -> list[Tensor]:
        # A fallback op may write to a running mean and not say so. Others that write end in an underscore.
        writes = any(op.endswith("_") for op in lowered.typed.torch_ops)
        writes |= any(term.op in STORES for stage in lowered.typed.stages.values() for term in stage.terms)
        state = {name: t.clone() if writes or t.dim() < 2 else t for name, t in trial.state.items()}
        return call(function, (program, fresh_inputs(trial) if writes else trial.inputs, state, *rest))

    exact, predicted = run(execute, lowered.typed), run(simulate, lowered)
    eager = _eager(run, lowered.typed, workload, exact)
    used = excused(predicted, eager, exact, workload.tolerance)
    # The worst of n errors grows as sqrt(log n), and the whole output has more elements than the sample.
    full = dict(lowered.program.dims)
    whole = sum(volume(lowered.typed.types[name.name].shape, full) for name in lowered.program.returns)
    used *= math.sqrt(max(1, math.log(whole + 8) / math.log(sum(tensor.numel() for tensor in exact) + 8)))
    if (error := relative_error(predicted, exact)) > MOST_ROUNDING:
        # Float64 is no reference for this model, as after adding a mask of -1e9.
        error = min(error, relative_error(predicted, eager))
    vacuous = not any(tensor.any() for tensor in exact)
    warnings = ("on its own inputs the model gives only zeros, so KernelBench's allclose proves nothing",)
    growth = 1 if _needs_no_sample(lowered) else _growth(lowered, sizes)
    return Accuracy(used, error, vacuous, warnings * vacuous, growth)


def judge_accuracy(lowered: Lowered, workload: Workload, signed: bool = False) -> Accuracy:
    """Predicts the rounding error on values drawn like the problem's own, or on `signed` ones."""
    if (key := (format_program(lowered.program), signed)) not in workload.judged:
        workload.judged[key] = _accuracy(lowered, workload, signed)
    return workload.judged[key]


def _accuracy(lowered: Lowered, workload: Workload, signed: bool) -> Accuracy:
    if not (lowered.typed.multiplying or chosen_types(lowered.typed, workload)):
        return Accuracy(0.0, 0.0, False, ())
    if workload.subproblems:
        parts = [judge_accuracy(lower(part), own, signed) for _, part, own in workload.split(lowered.program)]
        worst = max(parts, key=lambda part: part.tolerance_used)
        return replace(worst, relative_error=sum(part.relative_error for part in parts))
    small = bind_signature(lowered.program, workload.small.model("meta"), workload.small.inputs("meta"))
    if _needs_no_sample(lowered):
        return _judge(lowered, workload, small, signed)
    sizes = _sample_sizes(lowered, small)
    sampled = _with_true_groups(lowered, sizes)
    elements = sum(volume(tensor.type.shape, sizes) for tensor in lowered.program.tensors)
    if elements <= MAX_ELEMENTS and _is_affordable(lowered, sizes):
        try:
            is_plain = sampled.program == lowered.program and _has_implicit_sizes(lowered)
            return _judge(sampled, workload, _thinned(lowered, sizes) if is_plain else sizes, signed)
        except (RuntimeError, IndexError, ValueError):
            if not _has_implicit_sizes(lowered):
                raise
    accuracy = _judge(lowered, workload, small, signed)
    warning = (
        "precision was judged on the shrunken problem: the true reduction lengths could not be sampled, "
        "so only a check on a GPU shows the error at the full size"
    )
    return replace(accuracy, warnings=(*accuracy.warnings, warning))
