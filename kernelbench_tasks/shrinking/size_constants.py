"""Finds which of a file's integer constants are sizes, by changing each in turn on the meta device."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from kernelbench_tasks.loading import source
from kernelbench_tasks.problem import Problem, named_inputs
from kernelbench_tasks.shrinking.indices import indices_fit
from kernelbench_tasks.shrinking.shape_trace import Shape, ShapeTrace, meta_run, shapes_of
from kernelbench_tasks.trace import quiet, trace, trace_afresh
from ucutlass.errors import InputError

Axis = tuple[str, int]
Sizes = dict[int, int]

# A multiple keeps divisibility, and growing costs nothing on the meta device.
PROBE_FACTOR = 3
# The types that quantised weights are stored in, and the usual lengths of their groups.
_CODES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float4_e2m1fn_x2)
_GROUPS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class SizeConstant:
    """An integer constant that is a size, and the axes of inputs and weights that depend on it."""

    index: int
    value: int
    axes: frozenset[Axis]


def resized(problem: Problem, sizes: Mapping[int, int]) -> Problem:
    return replace(problem, sizes=tuple(sorted({**dict(problem.sizes), **sizes}.items())))


def _stored(problem: Problem) -> dict[str, torch.Tensor]:
    """The inputs, by argument name, and the weights, by state_dict key."""
    with quiet():
        model = problem.model("meta")
        tensors = {**model.state_dict(), **named_inputs(model, problem.inputs("meta"))}
    return {name: tensor for name, tensor in tensors.items() if hasattr(tensor, "shape")}


def stored_shapes(problem: Problem) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in _stored(problem).items()}


class Prober:
    """A problem at full size, on which other sizes are tried. No variant is built or traced twice.

    With `meta_only` it uses meta runs in place of exports, so what it accepts must still be confirmed.
    """

    def __init__(self, problem: Problem, meta_only: bool = False) -> None:
        self.problem, self.meta_only = problem, meta_only
        self.integers = source.resize(problem.tree(), {})
        stored = _stored(problem)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
        self.is_quantized = any(len(x.shape) > 1 and x.dtype in _CODES for x in stored.values())
        self.full = meta_run(problem) if meta_only else shapes_of(trace(problem))
        self._traces: dict[Problem, ShapeTrace | None] = {problem: self.full}
        self._axes: dict[int, frozenset[Axis] | None] = {}

    def trace_at(self, sizes: Mapping[int, int]) -> ShapeTrace | None:
        """The trace at other sizes, or None where the problem does not run."""
        variant = resized(self.problem, sizes)
        if variant not in self._traces:
            self._traces[variant] = None
            shrinks = any(size < self.integers[index] for index, size in sizes.items())
            with contextlib.suppress(InputError):
                shapes = meta_run(variant) if self.meta_only else shapes_of(trace_afresh(variant))
                self._traces[variant] = None if shrinks and not indices_fit(variant, self.full) else shapes
        return self._traces[variant]

    def grown(self, indices: Sequence[int]) -> Sizes:
        return {index: self.integers[index] * PROBE_FACTOR for index in indices}

    def constants(self, floor: int) -> list[SizeConstant]:
        """The constants above `floor` that are sizes. A divisor that merely equals a size is not one."""
        indices = [index for index, value in enumerate(self.integers) if value > floor]
        for index in indices:
            if index not in self._axes:
                self._axes[index] = self._probe(index)
        hidden = self._sizes_within_forward([index for index in indices if self._axes[index] == frozenset()])
        return [
            SizeConstant(index, self.integers[index], self._axes[index] or frozenset())
            for index in indices
            if (self._axes[index] or index in hidden) and not self._may_be_group(index)
        ]

    def group_lengths(self) -> tuple[int, ...]:
        """The lengths that groups with one scale may have, if codes are given or are made in `forward`."""
        makes_codes = any("float8" in str(step.form[1]) for step in self.full.steps)
        return _GROUPS if self.is_quantized else _GROUPS[:-1] * makes_codes

    def _may_be_group(self, index: int) -> bool:
        """A GEMM is built for one length of the groups that share a scale, and no stored axis has that."""
        value, lengths = self.integers[index], (self.shapes[n][axis] for n, axis in self._axes[index] or ())
        return self.is_quantized and value in _GROUPS and value not in lengths

    def _probe(self, index: int) -> frozenset[Axis] | None:
        """The axes that one constant moves; None if it changes which weights exist."""
        axes = [(name, axis) for name, shape in self.shapes.items() for axis in range(len(shape))]
        try:
            shapes = stored_shapes(resized(self.problem, self.grown([index])))
        except InputError:
            # It cannot change alone, so it is tied to the sizes that equal it.
            return frozenset((n, axis) for n, axis in axes if self.shapes[n][axis] == self.integers[index])
        if {n: len(shape) for n, shape in shapes.items()} != {n: len(s) for n, s in self.shapes.items()}:
            return None
        return frozenset((name, axis) for name, axis in axes if shapes[name][axis] != self.shapes[name][axis])

    def _sizes_within_forward(self, indices: Sequence[int]) -> list[int]:
        """The constants that size only an intermediate tensor, like the 4096 of `x.view(-1, 4096)`."""
        dimensions = {size for shape in self.full.shapes for size in shape}
        indices = [index for index in indices if self.integers[index] in dimensions]
        probed = self.trace_at(self.grown(indices))
        if probed is not None and probed.shapes == self.full.shapes:
            return []
        if len(indices) == 1:
            return list(indices) if probed is None or self.full.same_computation(probed) else []
        half = len(indices) // 2
        return self._sizes_within_forward(indices[:half]) + self._sizes_within_forward(indices[half:])
