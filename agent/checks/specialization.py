"""Finds out by experiment what a program holds for: other sizes, other constructor arguments, the other mode.

A constructor's argument may set a size, which is a run-time argument of the kernels, or a constant, which is
written into the program. ModelNew must follow the first kind, and refuse a change of the second.
"""

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from agent.checks.admission import bind_signature
from agent.checks.equivalent import DoesNotRun, NotEquivalent, compare_with_model
from agent.checks.guards import modes_read
from kernelbench_tasks.evaluation.trials import Trial, refuses_signed_inputs, state_of, varied
from kernelbench_tasks.problem import Problem
from ucutlass.errors import UcutlassError
from ucutlass.language.stages import Typed
from ucutlass.runtime.module import describe_argument

FEW, FAR = 3, 16
PROBE_ELEMENTS = 2**21


@dataclass(frozen=True)
class Specialization:
    """The allowed values of the arguments and dimensions that the program is specialised for.

    `modes` are the modules whose mode matters. The dimensions `above_one` may have any size but 1.
    """

    arguments: dict[str, list[str]]
    dims: dict[str, list[int]]
    modes: list[str]
    above_one: tuple[str, ...] = ()


def _compare(
    typed: Typed, problem: Problem, arguments: Sequence[Any], inputs: list[Any], flipped: Sequence[str] = ()
) -> Iterator[bool]:
    """Runs `compare_with_model` lazily: on signed values, and then on large ones.

    The modules at the paths `flipped` are put in the other mode.
    """
    models = problem.model(arguments=arguments), problem.model(arguments=arguments)
    for module in {model.get_submodule(path) for model in models for path in flipped}:
        module.training = not module.training
    bind_signature(typed.program, models[0], inputs)
    state = {name: tensor.detach().clone() for name, tensor in state_of(models[0]).items()}
    own = Trial("a probe", inputs, state, bounded=refuses_signed_inputs(problem))
    return (compare_with_model(typed, problem, models, varied(own, 0, scale)) for scale in (1, 100))


def _holds(
    typed: Typed, problem: Problem, arguments: Sequence[Any], inputs: list[Any], flipped: Sequence[str] = ()
) -> bool:
    try:
        return any(list(_compare(typed, problem, arguments, inputs, flipped)))
    except UcutlassError:
        return False


def _resized(inputs: list[Any], size: int, new: int) -> list[Any]:
    def resize(tensor: Tensor) -> Tensor:
        for axis in (axis for axis, length in enumerate(tensor.shape) if length == size):
            tensor = tensor.index_select(axis, torch.arange(new) % size)
        return tensor

    return tree_map_only(Tensor, resize, inputs)


def _misleads(typed: Typed, small: Problem, size: int, new: int) -> bool:
    """Whether the program runs on inputs of a new length, and gives another result than the model."""
    try:
        # What torch says of a probe, such as a variance of one element, is nothing that the user can mend.
        with warnings.catch_warnings(action="ignore"):
            next(_compare(typed, small, small.init_inputs(), _resized(small.inputs(), size, new)))
    except UcutlassError as error:
        return isinstance(error, NotEquivalent) and not isinstance(error, DoesNotRun)
    return False


def _far_length(typed: Typed, small: Mapping[str, int], size: int) -> int:
    """Returns a length far beyond the full one, or else the longest that a probe can afford."""
    full = dict(typed.program.dims)
    whole = {full[dim] for dim, length in small.items() if length == size}
    # A size that no input shows is taken whole, unless it is this length.
    known = {full[dim]: length for dim, length in small.items()}
    shapes = [typed.program.sizes(each.shape) for each in typed.types.values()]

    def elements(new: int) -> int:
        return sum(math.prod(new if n in whole else known.get(n, n) for n in shape) for shape in shapes)

    new = FAR * max(whole, default=size)
    while new > size and elements(new) > PROBE_ELEMENTS:
        new //= 2
    return new


def _doubled(size: int, arguments: Sequence[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Doubles a size in the arguments and inputs. That keeps its divisors, such as a number of groups."""

    def grow(value: Any) -> Any:
        if isinstance(value, torch.Size):
            return torch.Size(map(grow, value))
        return 2 * size if type(value) is int and value == size else value

    def repeat(tensor: Tensor) -> Tensor:
        factors = [2 if length == size else 1 for length in tensor.shape]
        return tensor.repeat(factors) if factors else tensor

    return tree_map(grow, list(arguments)), tree_map_only(Tensor, repeat, inputs)


def _named_arguments(problem: Problem, arguments: Sequence[Any]) -> dict[str, Any]:
    bound = inspect.signature(type(problem.model("meta")).__init__).bind(None, *arguments)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _modes_that_matter(typed: Typed, small: Problem, read: list[str]) -> list[str]:
    """Flips the mode of all modules of one class at a time, along with those already found not to matter."""
    model, classes = small.model("meta"), dict[type, list[str]]()
    for path in read:
        classes.setdefault(type(model.get_submodule(path)), []).append(path)
    free: list[str] = []
    for paths in classes.values():
        free += paths * _holds(typed, small, small.init_inputs(), small.inputs(), free + paths)
    return [path for path in read if path not in free]


def as_traced(problem: Problem) -> Specialization:
    """Specialises for every argument and mode, when the model is too large to experiment on."""
    named = _named_arguments(problem, problem.init_inputs("meta"))
    arguments = {name: [describe_argument(value)] for name, value in named.items()}
    return Specialization(arguments, {}, modes_read(problem))


def find_specialization(typed: Typed, problems: Sequence[Problem]) -> Specialization:
    """`problems` are the full one, then its shrunken copies. Each is allowed, and the second is probed."""
    small = problems[1]
    arguments, inputs = small.init_inputs(), small.inputs()
    sizes = [bind_signature(typed.program, each.model("meta"), each.inputs("meta")) for each in problems]
    lengths = {size for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) for size in leaf.shape}
    probed = {*lengths, *sizes[1].values()} - {0, 1}
    # A deep model has many sizes that no argument or input shows. Doubling any of them is the same probe.
    leaves = tree_leaves(tree_map_only(torch.Size, list, list(arguments)))
    shown = probed & {*lengths, *(leaf for leaf in leaves if type(leaf) is int)}
    free = {n for n in shown if _holds(typed, small, *_doubled(n, arguments, inputs))}
    if probed - shown and _holds(typed, small, arguments, inputs):
        free |= probed - shown
    # Python may branch on a length that no weight has, or take its min, its max or a quotient.
    weighed = {length for tensor in state_of(small.model("meta")).values() for length in tensor.shape}
    for n in free & lengths - weighed:
        others = {FEW} if (far := _far_length(typed, sizes[1], n)) <= 2 * n else {FEW, far}
        free -= {n for new in {*others, n + 1} - {n} if _misleads(typed, small, n, new)}
    above_one = {n for n in free & lengths - weighed if _misleads(typed, small, n, 1)}

    def is_free(value: Any) -> bool:
        leaves = tree_leaves(list(value) if isinstance(value, torch.Size) else value)
        return any(leaf != 1 for leaf in leaves) and all(
            type(leaf) is int and leaf in free | {1} for leaf in leaves
        )

    named = [_named_arguments(problem, problem.init_inputs("meta")) for problem in problems]
    return Specialization(
        arguments={
            name: list(dict.fromkeys(describe_argument(each[name]) for each in named))
            for name, value in named[1].items()
            if not is_free(value)
        },
        dims={
            dim: list(dict.fromkeys(each[dim] for each in sizes))
            for dim, n in sizes[1].items()
            if n not in free
        },
        modes=_modes_that_matter(typed, small, modes_read(problems[0])),
        above_one=tuple(dim for dim, n in sizes[1].items() if n in above_one),
    )
