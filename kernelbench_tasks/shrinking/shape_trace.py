"""A shape trace lists a forward's ops and their shapes. It shows the cost, and what other sizes change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from kernelbench_tasks.loading.meta import run_on_meta
from kernelbench_tasks.problem import Problem, user_code
from kernelbench_tasks.trace import as_traced, quiet
from ucutlass.language.kinds.gemm_codes import SCALED_GROUP
from ucutlass.language.kinds.gemm_epilogue import WINDOWS
from ucutlass.language.kinds.recurrent import GATES
from ucutlass.language.precisions import BLOCK_FORMATS
from ucutlass.planner.aten import MATMULS, Intercept, op_name, tensors_in
from ucutlass.planner.nodes import results_of
from ucutlass.reference.blocks import swizzled_count

Shape = tuple[int, ...]

# A scalar may follow a dimension D as c * D**p, as attention's 1 / sqrt(D) does.
POWERS = (1, -1, 0.5, -0.5)

_SIZE_ARGUMENTS = (
    *("size", "sizes", "shape", "normalized_shape", "split_size", "split_sizes"),
    *("start", "end", "length", "n", "m"),
)
# A pointwise result costs a CPU about as much as this many multiply-adds.
_WORK_PER_ELEMENT = 16


@dataclass(frozen=True)
class Step:
    """One node. `form` is what must not change: its op, its wiring, its dtypes and its other literals.

    A group norm of a matrix has groups of `window` columns. A GEMM's epilogue is built for one width, so the
    number of its groups is a size.
    """

    op: str
    form: tuple[object, ...]
    scalars: tuple[float, ...]
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    window: int = 0

    @property
    def groups(self) -> int:
        return self.window and self.results[0][1] // self.window

    def has_like_groups(self, other: "Step") -> bool:
        return self.window == other.window if self.window in WINDOWS else self.groups == other.groups

    @property
    def has_fitting_scales(self) -> bool:
        """The meta device does not check that `_scaled_mm` has a scale for all, each or each block."""
        if self.op == "_scaled_mm":
            (m, k), (_, n), *scales = self.operands[:4]
            counts = [math.prod(scale) for scale in scales]
            groups = (each.stored_group for each in BLOCK_FORMATS.values())
            if any(counts == [swizzled_count(rows, k, group) for rows in (m, n)] for group in groups):
                return True
        pairs = zip(self.operands[:2], self.operands[2:4], strict=False) if self.op == "_scaled_mm" else ()
        axes = (each for matrix, scale in pairs for each in zip(matrix[::-1], scale[::-1], strict=False))
        return all(count in (1, size, -(-size // SCALED_GROUP)) for size, count in axes)

    @property
    def matches_of_source(self) -> set[tuple[int, int]]:
        """The axes that equal one of the stored values'. The meta device does not check that they fit."""
        if self.op.removesuffix("_") not in ("index_add", "index_put"):
            return set()
        *others, source = self.operands
        sizes = list(enumerate(size for shape in others for size in shape))
        return {(axis, at) for axis, own in enumerate(source) for at, size in sizes if own == size}

    @property
    def work(self) -> int:
        elements = sum(map(math.prod, self.results))
        if self.op in MATMULS:
            left = self.operands[1 if self.op in ("addmm", "baddbmm") else 0]
            return elements * max((_WORK_PER_ELEMENT, *left[-1:]))
        if self.op.startswith("conv") and len(self.operands) > 1:
            positions = math.prod(self.operands[0]) if "transpose" in self.op else elements
            return positions * math.prod(self.operands[1][1:])
        if self.op in GATES:
            weights = (shape for shape in self.operands[1:] if len(shape) == 2)
            return math.prod(self.operands[0][:-1]) * sum(map(math.prod, weights))
        return elements * _WORK_PER_ELEMENT


@dataclass(frozen=True)
class ShapeTrace:
    steps: tuple[Step, ...]

    @property
    def shapes(self) -> list[Shape]:
        return [shape for step in self.steps for shape in step.results]

    @property
    def largest(self) -> int:
        """Elements of the largest tensor."""
        return max(map(math.prod, self.shapes), default=0)

    @property
    def work(self) -> int:
        """Roughly, multiply-adds."""
        return sum(step.work for step in self.steps)

    def same_computation(self, other: "ShapeTrace") -> bool:
        """The ops and their wiring agree, and a scalar differs only by following a dimension."""
        if [step.form for step in self.steps] != [step.form for step in other.steps]:
            return False
        if not all(map(Step.has_like_groups, self.steps, other.steps)):
            return False
        if any(
            a.has_fitting_scales != b.has_fitting_scales for a, b in zip(self.steps, other.steps, strict=True)
        ):
            return False
        ratios = {new / old for old, new in size_pairs(self.shapes, other.shapes) if old and new}
        return all(
            _follows(old, new, ratios)
            for mine, theirs in zip(self.steps, other.steps, strict=True)
            for old, new in zip(mine.scalars, theirs.scalars, strict=True)
        )

    def is_shrunken_from(self, full: "ShapeTrace", keeps_remainders: bool = True) -> bool:
        """Whether it is the same computation, with no dimension grown or cut to 1, and alignments kept.

        The alignment of rows is always kept. With `keeps_remainders`, so is each size's remainder by 8.
        """
        return (
            full.same_computation(self)
            and all(
                a.matches_of_source <= b.matches_of_source
                for a, b in zip(full.steps, self.steps, strict=True)
            )
            and all(new == old or 1 < new < old for old, new in size_pairs(full.shapes, self.shapes))
            and (full._remainders() == self._remainders() or not keeps_remainders)
            and full._alignments() == self._alignments()
        )

    def _remainders(self) -> list[int]:
        return [size % 8 for shape in self._read_shapes() for size in shape]

    def _alignments(self) -> list[int]:
        return [math.gcd(shape[-1], 8) for shape in self._read_shapes() if shape]

    def _read_shapes(self) -> list[Shape]:
        stored = [shape for step in self.steps if step.op == "placeholder" for shape in step.results]
        return stored + [shape[-1:] for step in self.steps if step.op in MATMULS for shape in step.operands]


def size_pairs(first: Sequence[Shape], second: Sequence[Shape]) -> set[tuple[int, int]]:
    return {pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=True)}


def _follows(old: float, new: float, ratios: set[float]) -> bool:
    if old == new or (math.isnan(old) and math.isnan(new)):
        return True
    return any(math.isclose(new, old * ratio**power, rel_tol=1e-6) for ratio in ratios for power in POWERS)


class Reference(NamedTuple):
    """An operand: the step that made it, and its tensors."""

    position: int
    tensors: list[torch.Tensor]


def _step_of(
    target: Any,
    kind: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[torch.Tensor],
    known: Mapping[int, Reference],
) -> Step:
    """`kind` names a step whose target is no aten op. `known` has the operands by their ids."""
    schema = getattr(target, "_schema", None)
    declared = {argument.name: str(argument.type) for argument in schema.arguments} if schema else {}
    op, shapes = op_name(target) if schema else kind, tuple(tuple(tensor.shape) for tensor in results)
    window = shapes[0][1] // args[1] if op == "group_norm" and len(shapes[0]) == 2 else 0
    names = list(declared) or [""] * len(args)
    form: list[object] = [str(target), [(tensor.dtype, tensor.dim()) for tensor in results]]
    sizes = (*_SIZE_ARGUMENTS, *["output_size"] * ("upsample" in op))
    scalars: list[float] = []
    operands: list[Shape] = []
    for name, argument in [*zip(names, args, strict=False), *kwargs.items()]:
        for leaf in tree_leaves(argument):
            if operand := known.get(id(leaf)):
                form.append((name, operand.position))
                operands += [tuple(tensor.shape) for tensor in operand.tensors]
            elif type(leaf) is int and (name in sizes or (window and name == "num_groups")):
                form.append(name)
            elif type(leaf) in (int, float) and "int" not in declared.get(name, "int"):
                form.append(name)
                scalars.append(leaf)
            else:
                form.append((name, repr(leaf)))
    return Step(op, tuple(form), tuple(scalars), tuple(operands), shapes, window)


def _with_constant(step: Step, constant: Any) -> Step:
    if not isinstance(constant, torch.Tensor) or constant.is_meta or constant.is_complex():
        return step
    if constant.dim():
        return replace(step, form=(*step.form, repr(constant.tolist())))
    return replace(step, scalars=(*step.scalars, float(constant)))


def shapes_of(program: ExportedProgram) -> ShapeTrace:
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    constants = {name: program.constants[target] for name, target in lifted.items()}
    modules = [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    known = {id(node): Reference(position, results_of(node)) for position, node in enumerate(nodes)}
    steps = (_step_of(n.target, n.op, n.args, n.kwargs, results_of(n), known) for n in nodes)
    return ShapeTrace(tuple(map(_with_constant, steps, (constants.get(node.name) for node in nodes))))


def meta_run(problem: Problem) -> ShapeTrace:
    """A shape trace from one run on the meta device, which is several times faster than `torch.export`.

    It can be compared only with another meta run.
    """
    steps: list[Step] = []
    # Each entry holds its tensor, which keeps the id from being reused.
    known: dict[int, Reference] = {}

    def add(op: Any, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
        steps.append(_step_of(op, "placeholder", args, kwargs, results, known))
        known.update({id(result): Reference(len(steps) - 1, [result]) for result in results})

    def record(op: Any, args: Any, kwargs: Any) -> Any:
        value = run_on_meta(op, args, kwargs)
        for operand in tensors_in((args, kwargs)):
            if id(operand) not in known:
                add(None, (), {}, [operand])
        add(op, args, kwargs, tensors_in(value))
        return value

    # In inference mode, ops such as `linear` are not decomposed before they are recorded.
    with user_code(problem, "running forward"), quiet(), torch.inference_mode():
        model, inputs = problem.model("meta"), problem.inputs("meta")
        # A definition's literals repeat the sizes of inputs that it may read only later.
        for given in tensors_in(inputs) if problem.workload is not None else ():
            add(None, (), {}, [given])
        with torch.device("meta"), as_traced(), Intercept(record):
            model(*inputs)
    return ShapeTrace(tuple(steps))
