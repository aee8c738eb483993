"""The inputs and weights that a candidate is tried on, and the reference's results for them.

A problem's own values miss bugs: `torch.rand` never reaches a ReLU's left side, and a bias may start at 0.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelbench_tasks.evaluation.compare import relative_error
from kernelbench_tasks.evaluation.eager import AsOnGpu, Decisions
from kernelbench_tasks.evaluation.references import MOST_ROUNDING
from kernelbench_tasks.problem import SEED, Problem, user_code
from ucutlass.errors import InputError
from ucutlass.planner.aten import Intercept
from ucutlass.reference.blocks import is_real
from ucutlass.reference.draws import held_draws
from ucutlass.reference.float64 import in_float64

# What a call overwrites: attributes by their paths, and inputs by their numbers.
Updated = Sequence[str | int]


@dataclass(frozen=True)
class Trial:
    """`state` holds parameters and buffers by name. `own` marks the problem's unchanged values.

    On `fragile` ones, the model itself may magnify the last bit of a value. `bounded` inputs have a range
    outside which the model raises, as a loss does for what is no probability.
    """

    name: str
    inputs: list[Any]
    state: Mapping[str, Tensor]
    own: bool = False
    scale: float = 1.0
    fragile: bool = False
    bounded: bool = False


def state_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}


def attributes(model: nn.Module, paths: Updated, inputs: Sequence[Any] = ()) -> list[Tensor]:
    """Copies of the model's tensors and of its inputs, as they are now."""
    leaves = tree_leaves(inputs)
    found = (leaves[path] if isinstance(path, int) else attrgetter(path)(model) for path in paths)
    return [tensor.detach().clone() for tensor in found]


def own_trial(problem: Problem, seed: int, device: str = "cpu", bounded: bool = False) -> Trial:
    state = {name: tensor.detach() for name, tensor in state_of(problem.model(device)).items()}
    # Under the weights' own seed, the first rows of an input would repeat those of a weight.
    inputs = problem.inputs(device, SEED + 1 + seed)
    return Trial("the problem's own inputs", inputs, state, own=True, bounded=bounded)


def varied(own: Trial, seed: int, scale: float = 1.0, weight_scale: float | None = None) -> Trial:
    """Signed inputs of the given scale, and new weights of their own size.

    Without a `weight_scale`, a weight with no negative value, such as a variance, stays so. Bounded inputs
    are only put in another order.
    """
    generators: dict[torch.device, torch.Generator] = {}
    drawn: dict[int, Tensor] = {}

    def noise(like: Tensor, spread: float) -> Tensor:
        generator = generators.setdefault(like.device, torch.Generator(like.device).manual_seed(seed))
        values = torch.randn(like.shape, generator=generator, device=like.device).mul_(spread)
        # An 8-bit float has no infinity, and would make NaN of what is too large.
        largest = torch.finfo(like.dtype).max
        return (values.clamp_(-largest, largest) if like.itemsize == 1 else values).to(like.dtype)

    def new_input(tensor: Tensor) -> Tensor:
        if not is_real(tensor):
            return tensor
        return tensor.roll(1 + seed) if own.bounded else noise(tensor, scale)

    def new_weight(tensor: Tensor) -> Tensor:
        if not is_real(tensor) or not tensor.numel():
            return tensor
        sample = tensor.flatten()[: 2**16].double().nan_to_num(0, 0, 0)
        size = sample.square().mean().sqrt().item()
        # Small biases and scales would hide their own absence behind the product.
        size = (size or tensor.shape[-1] ** -0.5) if tensor.dim() > 1 else max(size, 0.5)
        values = noise(tensor, size * (weight_scale or 1))
        keeps_sign = (
            weight_scale is None and sample.min() >= 0 and sample.max() > 0 and tensor.dtype.is_signed
        )
        # Tied weights stay tied.
        return drawn.setdefault(tensor.data_ptr(), values.abs_() if keeps_sign else values)

    scale = 1.0 if own.bounded else scale
    name = "reordered inputs" if own.bounded else "signed inputs"
    name += (f" x{scale:g}" if scale != 1 else "") + " and random weights"
    name += f" x{weight_scale:g}" if weight_scale not in (None, 1) else ""
    inputs = tree_map_only(Tensor, new_input, own.inputs)
    state = {key: new_weight(tensor) for key, tensor in own.state.items()}
    scale *= weight_scale or 1
    return Trial(name, inputs, state, scale=scale, fragile=scale > 1)


def _edited(trial: Trial, name: str, edit: Callable[[Tensor, Tensor], Tensor]) -> Trial:
    """`edit` gets each input, and a mask of a quarter of its elements."""
    generator = torch.Generator().manual_seed(SEED)

    def new_input(tensor: Tensor) -> Tensor:
        if not tensor.dim() or (tensor.is_floating_point() and tensor.itemsize == 1):
            return tensor
        return edit(tensor, torch.rand(tensor.shape, generator=generator) < 0.25)

    return replace(trial, name=name, inputs=tree_map_only(Tensor, new_input, trial.inputs), fragile=True)


def with_zeros(trial: Trial) -> Trial:
    """Drawn values are never 0, which is where an epsilon, a strict comparison or an empty mask shows."""

    def edit(tensor: Tensor, some: Tensor) -> Tensor:
        some[:1] |= len(tensor) > 1
        return tensor.masked_fill(some, 0)

    return _edited(trial, "inputs with zeros, and a first row of zeros", edit)


def with_integer(trial: Trial, number: int) -> Trial:
    """For a number that integers are compared with, such as the label that a loss ignores."""

    def edit(tensor: Tensor, some: Tensor) -> Tensor:
        return tensor.masked_fill(some, number) if tensor.dtype in (torch.int32, torch.int64) else tensor

    return _edited(trial, f"integer inputs that hold {number}", edit)


def nudged(trial: Trial) -> Trial:
    """The trial in float64, with each value moved in its last few bits."""
    generator = torch.Generator().manual_seed(SEED)

    def nudge(tensor: Tensor) -> Tensor:
        if not is_real(tensor):
            return tensor
        return tensor.double() * (1 + 1e-15 * torch.randn(tensor.shape, generator=generator).double())

    inputs, state = tree_map_only(Tensor, nudge, (trial.inputs, dict(trial.state)))
    return replace(trial, inputs=inputs, state=state)


def widened(model: nn.Module) -> nn.Module:
    """As `model.double()`, which fails on floats of 4 bits."""
    return model._apply(lambda tensor: tensor.double() if is_real(tensor) else tensor)


def load_state(model: nn.Module, trial: Trial) -> nn.Module:
    with torch.no_grad():
        for name, tensor in state_of(model).items():
            tensor.copy_(trial.state[name])
    return model


def fresh_inputs(trial: Trial, exact: bool = False) -> list[Any]:
    """Private copies, so that no side can change what the other sees."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float64 if exact and is_real(tensor) else tensor.dtype, copy=True)

    return tree_map_only(Tensor, copy, trial.inputs)


def call(model: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    """Seeded, so that both sides draw the same masks and numbers, whether in our kernels or in PyTorch."""
    device = next((leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), None)
    with held_draws(SEED, device), torch.no_grad():
        return tree_leaves(model(*inputs))


def run_reference(
    problem: Problem, model: nn.Module, trial: Trial, exact: bool = False, inputs: list[Any] | None = None
) -> list[Tensor]:
    """The model's results on a trial: as PyTorch computes them, or `exact`, which leaves it in float64.

    A caller that wants to see what it does to its `inputs` gives the copies to use.
    """
    inputs = fresh_inputs(trial, exact) if inputs is None else inputs
    with user_code(problem, "forward"):
        if not exact:
            return call(load_state(model, trial), inputs)
        load_state(widened(model), trial)
        with in_float64():
            return call(model, inputs)


def both_references(
    problem: Problem, trial: Trial, updated: Updated = (), tf32: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """On a CPU: what eager gives on a GPU, and the exact value. Each ends with the `updated` tensors."""
    models, decisions = (problem.model(), problem.model()), Decisions()

    def run(model: nn.Module, inputs: list[Any], *modes: Any) -> list[Tensor]:
        with user_code(problem, "forward"), ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            results = call(model, inputs)
        return results + attributes(model, updated, inputs)

    eager = run(load_state(models[0], trial), fresh_inputs(trial), AsOnGpu(tf32), decisions)
    wide = load_state(widened(models[1]), trial)
    return eager, run(wide, fresh_inputs(trial, exact=True), in_float64(), Intercept(decisions.replay))


def noisy_results(small: Problem, trial: Trial, updated: Updated = ()) -> list[bool]:
    """For each result, and then each `updated` tensor, whether the last bits of fp32 weights decide it."""
    generator = torch.Generator().manual_seed(SEED)

    def nudge(weight: Tensor) -> Tensor:
        if weight.dtype != torch.float32:
            return weight
        moved = weight.nextafter(weight * 2 * torch.randint(2, weight.shape, generator=generator))
        # Whole numbers and infinities, as in a mask, were never rounded.
        return weight.where(weight == weight.round(), moved)

    def run(each: Trial) -> list[Tensor]:
        model, inputs = small.model(), fresh_inputs(each)
        return run_reference(small, model, each, inputs=inputs) + attributes(model, updated, inputs)

    other = replace(trial, state={name: nudge(weight) for name, weight in trial.state.items()})
    pairs = zip(run(trial), run(other), strict=True)
    return [relative_error([first], [second]) > MOST_ROUNDING for first, second in pairs]


def is_chaotic(small: Problem, seed: int) -> bool:
    """Whether a result on the problem's own values is noise, as behind batch norms of two like samples."""
    return any(noisy_results(small, own_trial(small, seed)))


@lru_cache(maxsize=16)
def refuses_signed_inputs(small: Problem) -> bool:
    """Found on the CPU, because on a GPU the refusal is an assertion that spoils the context."""
    own = own_trial(small, 0)
    try:
        model, signed = small.model(), replace(varied(own, 0), state=own.state)
        with AsOnGpu():
            run_reference(small, model, signed)
    except InputError:
        return True
    return False
