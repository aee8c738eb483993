"""A partition as a module. At its first call it is planned, built, checked and, on a GPU, timed."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ucutlass.backend.cuda_graphs import Function, Replayed
from ucutlass.backend.partition import Partition, ops_of
from ucutlass.backend.placement import Placement, record, warn_once
from ucutlass.backend.size_ranges import DependsOnSizes, Sizes, Traces
from ucutlass.compiler.kernel import Kernel, for_present_card
from ucutlass.errors import InputError, ProgramError, SetupError
from ucutlass.gpus import DEFAULT_GPU, present_gpu
from ucutlass.language import ir
from ucutlass.language.names import names_in, renamed
from ucutlass.language.precisions import HALF_MODES
from ucutlass.language.printer import format_program
from ucutlass.language.types import infer_types
from ucutlass.planner.nodes import Unplannable, functional_variant, results_of
from ucutlass.planner.plan import Plan, plan_subgraph
from ucutlass.planner.subgraphs import Subgraph
from ucutlass.transforms.options import with_precision
from ucutlass.tuning import store as tuned
from ucutlass.tuning.fallback import choose_fallback

# These limits are loose, to catch only bugs: PyTorch's own result is no more exact than the kernels'.
FAULTY_ERROR, FAULTY_ERROR_IN_HALVES = 1e-2, 1e-1
TIMED_CALLS = 10


def time_ms(function: Function, tensors: Sequence[Tensor]) -> float | None:
    """The median of whole calls, the host's work included, or None where there is no GPU to time."""
    if not tensors[0].is_cuda:
        return None
    times = []
    for _ in range(TIMED_CALLS + 2):
        torch.cuda.synchronize(tensors[0].device)
        start = time.perf_counter()
        function(*tensors)
        torch.cuda.synchronize(tensors[0].device)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def _gpu_name() -> str:
    try:
        return gpu.name if (gpu := present_gpu()) else DEFAULT_GPU
    except SetupError:
        return "unknown"


def _error(result: Tensor, reference: Tensor) -> float:
    ours, theirs = (tensor.float().nan_to_num(0, 0, 0) for tensor in (result, reference))
    is_finite_alike = torch.equal(result.float().isfinite(), reference.float().isfinite())
    if result.dtype != reference.dtype or not is_finite_alike:
        return math.inf
    return ((ours - theirs).norm() / (theirs.norm() + 1e-4 * math.sqrt(theirs.numel() + 1))).item()


def _form(program: ir.Program) -> object:
    """The program without its sizes and its names, which the planner derives from the sizes."""
    parts = program.inputs, program.params, program.statements, program.returns
    return renamed(parts, {name: f"n{place}" for place, name in enumerate(names_in(parts))})


class Candidate(NamedTuple):
    function: Function
    placement: Placement


class Choices(NamedTuple):
    precision: str
    cuda_graphs: bool


class CompiledPartition(nn.Module):
    """`weights` are the sources whose packed layouts are worth keeping between calls.

    It takes the values of the symbols, and then its sources. Raises DependsOnSizes unless one program fits
    all the `traces`.
    """

    def __init__(self, part: Partition, traces: Traces, weights: Set[fx.Node], choices: Choices) -> None:
        super().__init__()
        self.part, self.traces, self.precision, self.cuda_graphs = part, traces, *choices
        self.paths = {node: f"w{at}" if node in weights else None for at, node in enumerate(part.sources)}
        self.chosen: Function | None = None
        # A failure to plan is reported in the first call.
        self.plan: Plan | None = None
        if len(traces.sizes) > 1:
            with contextlib.suppress(Unplannable, ProgramError):
                self.plan = self._plan()

    def forward(self, sizes: Sizes, *tensors: Tensor) -> Sequence[Tensor]:
        if self.chosen is None:
            chosen, placement = self._choose(sizes, tensors)
            is_weight = list(map(bool, self.paths.values()))
            # Once a module is assigned to it, nn.Module would refuse anything else.
            self.chosen = Replayed(chosen, is_weight) if self.cuda_graphs else chosen
            record(placement)
        return self.chosen(sizes, *tensors)

    def _eager(self, *notes: str) -> Candidate:
        graph = fx.Graph()
        sizes = graph.placeholder("symbol_sizes")
        copies = {node: graph.placeholder(node.name) for node in self.part.sources}
        for node in self.part.nodes:
            copies[node] = self.traces.copy(node, graph, copies, sizes)
            # An op that works in place on a source would change it between the calls that are compared.
            if node.args and node.args[0] in self.part.sources and (counterpart := functional_variant(node)):
                copies[node].target = counterpart
        graph.output([copies[node] for node in self.part.outputs])
        return Candidate(fx.GraphModule(nn.Module(), graph), Placement(ops_of(self.part.nodes), notes))

    def _subgraph(self, trace: int, kept: Set[str]) -> Subgraph:
        """One trace, with the next as its counterpart."""
        same, part = self.traces.same, self.part
        counterparts = {
            same[n][trace]: same[n][(trace + 1) % len(same[n])] for n in (*part.sources, *part.nodes)
        }
        nodes, outputs = ([same[node][trace] for node in each] for each in (part.nodes, part.outputs))
        sources = {same[node][trace]: path for node, path in self.paths.items()}
        return Subgraph(sources, nodes, outputs, counterparts, frozenset(), kept)

    def _plan(self, kept: Set[str] = frozenset()) -> Plan:
        own, *probes = (self._subgraph(trace, kept) for trace in range(len(self.traces.sizes)))
        first = plan_subgraph(own)
        # Which fusions pay is decided at the call's sizes.
        others = (plan_subgraph(probe, first.plain, is_reviewed=True) for probe in probes)
        if any(_form(other.program) != _form(first.program) for other in others):
            raise DependsOnSizes
        return first

    def _built(self, plan: Plan, notes: tuple[str, ...] = ()) -> Candidate:
        program = with_precision(plan.program, self.precision, "f32")
        known = tuned.recall(program, _gpu_name())
        kernel, paths = Kernel(for_present_card(known or program)), list(self.paths.values())
        layouts, eager = [node.meta["val"] for node in self.part.outputs], self._eager().function

        def function(sizes: Sizes, *tensors: Tensor) -> Sequence[Tensor]:
            inputs = [tensor for path, tensor in zip(paths, tensors, strict=True) if path is None]
            try:
                results = kernel(*inputs, params={p: t for p, t in zip(paths, tensors, strict=True) if p})
            except InputError as error:
                if sizes == self.traces.sizes[0]:
                    raise
                warn_once(f"a region stays with PyTorch at some sizes, since {error.message}")
                return eager(sizes, *tensors)
            return _as_in_eager([results] if isinstance(results, Tensor) else results, layouts, tensors)

        fallback_ops, text = infer_types(known or program).torch_ops, format_program(known or program)
        return Candidate(function, Placement(fallback_ops, notes, text, kernel.launches, bool(known)))

    def _fault(self, ours: Candidate, arguments: Sequence[Any]) -> str:
        error = max(map(_error, ours.function(*arguments), self._eager().function(*arguments)))
        values = (value for node in self.part.nodes for value in results_of(node))
        in_halves = self.precision in HALF_MODES or any(
            v.is_floating_point() and v.itemsize < 4 for v in values
        )
        if error <= (FAULTY_ERROR_IN_HALVES if in_halves else FAULTY_ERROR):
            return ""
        return f"the kernels' result differs from PyTorch's by {error:.2g} (relative) in {self.precision}"

    def _choose(self, sizes: Sizes, tensors: Sequence[Tensor]) -> Candidate:
        def timed(candidate: Candidate) -> float | None:
            return time_ms(functools.partial(candidate.function, sizes), tensors)

        try:
            plan = self.plan or self._plan()
            if not (plan.program.stages and plan.program.tensors):
                return self._eager("no stage can do any of it")
            ours = self._built(plan)
            fault = self._fault(ours, (sizes, *tensors))
        except (Unplannable, ProgramError) as error:
            return self._eager(error.message)
        except (SetupError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # An error that is the model's own, such as a bad index, reaches the caller from here.
            self._eager().function(sizes, *tensors)
            fault = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]
        if fault:
            note = f"{fault}: this is a fault of ucutlass, not of the model"
            warn_once(f"a region stays with PyTorch, since {note}")
            return self._eager(note)
        if (own_ms := timed(ours)) is None:
            return ours
        tried = {frozenset[str](): ours}

        def trial(kept: frozenset[str], notes: tuple[str, ...]) -> float | None:
            try:
                tried[kept] = self._built(self._plan(kept), notes)
            except DependsOnSizes:
                return None
            return None if self._fault(tried[kept], (sizes, *tensors)) else timed(tried[kept])

        best, eager_ms = choose_fallback(plan, own_ms, trial), timed(self._eager())
        if eager_ms is not None and eager_ms <= best.time_ms:
            return self._eager(f"PyTorch runs it faster: {eager_ms:.4g} ms against {best.time_ms:.4g} ms")
        return tried[best.kept]


def _strides(like: Tensor, shape: Sequence[int]) -> Sequence[int]:
    """Those of a dense tensor whose axes lie in the same order."""
    if like.shape == shape:
        return like.stride()
    order = sorted(range(like.dim()), key=lambda axis: (like.stride(axis), -axis))
    return [math.prod(shape[inner] for inner in order[: order.index(axis)]) for axis in range(like.dim())]


def _as_in_eager(
    results: Sequence[Tensor], layouts: Sequence[Tensor], given: Sequence[Tensor]
) -> list[Tensor]:
    """Each in memory of its own and with PyTorch's strides, since later ops may view or write it."""
    taken, finished = {tensor.untyped_storage().data_ptr() for tensor in given}, []
    for result, like in zip(results, layouts, strict=True):
        is_shared = result.untyped_storage().data_ptr() in taken or result.storage_offset()
        strides = _strides(like, result.shape)
        axes = zip(result.shape, result.stride(), strides, strict=True)
        if is_shared or any(size > 1 and ours != theirs for size, ours, theirs in axes):
            result = result.new_empty_strided(result.shape, strides).copy_(result)
        taken.add(result.untyped_storage().data_ptr())
        finished.append(result)
    return finished
