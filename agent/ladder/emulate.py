"""The `emulate` check: runs the compiled kernels on the emulator, in a worker, and compares their results."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from agent.checks import sizing
from agent.checks.admission import bind_signature, params_of
from agent.checks.float_inputs import with_float_inputs
from agent.checks.uniform import all_sizes, given_dims, small_sizes, uniform_trial
from agent.checks.verdict import AGAINST_EAGER, ONLY_ZEROS, Verdict
from agent.export import export_source, temporary_model
from agent.ladder import compile
from agent.workload import Workload
from kernelbench_tasks.evaluation import compare, references
from kernelbench_tasks.evaluation.evaluate import run_trials
from kernelbench_tasks.evaluation.full_size import InexactResult, WrongResult
from kernelbench_tasks.evaluation.references import Distance
from kernelbench_tasks.evaluation.trials import (
    Trial,
    Updated,
    attributes,
    both_references,
    call,
    fresh_inputs,
    is_chaotic,
    load_state,
    own_trial,
    varied,
)
from kernelbench_tasks.problem import Problem
from kernelbench_tasks.process.worker import run_in_worker
from kernelbench_tasks.shrinking.shrink import VERY_DEEP, shrink
from ucutlass.codegen.template import EMULATED_SMS
from ucutlass.compiler.lowering import Lowered, headers, lower
from ucutlass.emulator import Emulator
from ucutlass.errors import InputError, ProgramError
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.precisions import PRECISIONS
from ucutlass.planner.nodes import is_round_trip
from ucutlass.reference.interpreter import execute, simulate
from ucutlass.runtime.devices import EmulatedDevice, open_device
from ucutlass.runtime.executor import Executor
from ucutlass.runtime.plan import code_lines
from ucutlass.transforms.regions import repeats, split

# A worker's time grows with its launches, each of which has a limit of its own in the emulator.
TIME_LIMIT_S, TIME_PER_LAUNCH_S = 300, 10
MOST_NAMED = 3
MOST_FURTHER_RUNS = 2
IS_NOISE = "PyTorch's own result changes with the last bits of the weights"
_EMULATING = {"UCUTLASS_EMULATE": "1", "CUDA_VISIBLE_DEVICES": ""}


def _time_limit(lowered: Lowered) -> float:
    return TIME_LIMIT_S + TIME_PER_LAUNCH_S * (lowered.launches - 1)


def _trials(own: Trial, lowered: Lowered, seed: int) -> list[Trial]:
    """The last trial's values exceed the largest constant, which may be a clamp, but still fit in fp16."""
    steps = tuple(step.value for stage in lowered.program.stages for step in stage.steps)
    constants = [abs(n.value) for n in ir.walk(steps) if isinstance(n, ir.Number) and math.isfinite(n.value)]
    scale = min(max(16, 4 * max(constants, default=0)), 1000)
    return [own, varied(own, seed), varied(own, seed + 1, scale, 1)]


def _updated(lowered: Lowered) -> Updated:
    """The attributes and inputs that the kernels overwrite. They are judged like results."""
    typed = lowered.typed
    names = {typed.roots.get(name, name) for stage in typed.stages.values() for name in stage.updates}
    inputs = (number for number, item in enumerate(typed.program.inputs) if item.name in names)
    return [*(param.attribute for param in typed.program.params if param.name in names), *inputs]


def _require_passing(trial: Trial, distances: Sequence[Distance]) -> Distance:
    found = references.worst(distances)
    if not found.passes:
        raise WrongResult(
            f"on {trial.name} the kernel's relative error is {found.error:.2g} against {found.reference}; "
            f"its precision explains {found.expected:.2g}"
        )
    return found


def _require_same_types(results: Sequence[Tensor], predicted: Sequence[Tensor]) -> None:
    if mismatch := compare.describe_mismatch(results, predicted):
        raise WrongResult(f"the kernel {mismatch}")


def _sizes_of(lowered: Lowered, small: Problem) -> dict[str, int]:
    given = bind_signature(lowered.program, small.model("meta"), small.inputs("meta"))
    return all_sizes(lowered, given) or {}


def _shrunken(lowered: Lowered, workload: Workload, wanted: Mapping[str, int]) -> Problem:
    """Shrinks the problem towards the wanted sizes, if its constants set them and it stays cheap to run."""
    names = workload.own_names(lowered.program)
    requested = {
        (names[tensor.name], axis): size
        for tensor in lowered.program.tensors
        for axis, dim in enumerate(tensor.type.shape)
        if (size := wanted.get(str(dim), 0)) >= sizing.SMALLEST
    }
    with contextlib.suppress(InputError):
        small = shrink(workload.problem, requested)
        # It runs three trials, and a run of the program alone only one.
        if (sizes := _sizes_of(lowered, small)) and sizing.cost(lowered, sizes) <= sizing.MOST_COST / 3:
            return small
    return workload.small


def _with_longer_sums(lowered: Lowered, workload: Workload, small: Problem) -> Iterator[Problem]:
    """Short sums may fail the tolerance on rounded operands where the true ones pass.

    The errors average out along K, and a norm over a few channels magnifies them. So K grows, and then the
    weights' other dimensions.
    """
    full, sizes, typed = dict(lowered.program.dims), _sizes_of(lowered, small), lowered.typed
    rounding = (s for s in typed.multiplying if s.dtype == "f32" and PRECISIONS[s.precision or ""].lost_bits)
    ks = sizes.keys() & {dim for stage in rounding for dim in stage.reduced_dims}
    channels = sizes.keys() & {dim for param in typed.program.params for dim in param.type.shape} - ks
    short_k = {k: min(sizes[k], 4 * sizing.SMALLEST) for k in ks}
    for dims, start in ((ks, sizes), (channels, sizes | short_k)) if ks else ():
        for factor in (16, 8, 4, 3, 2):
            longer = _shrunken(lowered, workload, start | {d: min(full[d], factor * sizes[d]) for d in dims})
            if any(_sizes_of(lowered, longer).get(dim, 0) > sizes[dim] for dim in dims):
                yield longer
                break


def run_trials_on(card: ir.Target, *arguments: Any) -> list[list[Tensor]]:
    """Runs in a worker. `model.py` knows only its architecture, so the emulator is told the exact card."""
    device = open_device(torch.device("cpu"), card.arch)
    assert isinstance(device, EmulatedDevice)
    device.emulator.gpu = card
    return run_trials(*arguments)


def _require_agreement(sides: Sequence[Sequence[Tensor]], workload: Workload, tf32: bool) -> None:
    """Applies the tolerance on the problem's own values. With `tf32`, eager is as inexact as the kernel."""
    (results, eager, exact), tolerance = sides, workload.tolerance
    # In float64 a cast there and back does nothing, though the model may compute nothing else.
    if any(map(is_round_trip, workload.graph.graph.nodes)):
        pairs = zip(eager, exact, strict=True)
        exact = [own if compare.relative_error([truth], [own]) > 0.5 else truth for own, truth in pairs]
    if references.agrees(results, eager, exact, tolerance):
        return
    if not (tf32 and compare.excused(results, eager, exact, tolerance) <= 1):
        raise InexactResult(
            f"the result differs from eager by {compare.tolerance_used(results, eager, tolerance):.3g} "
            f"times the tolerance ({tolerance}), and is not closer to the exact value",
            "use a more exact precision, and round a half value that feeds a decision with to_f16 or to_bf16",
        )


def _against_problem(verdict: Verdict, lowered: Lowered, workload: Workload, small: Problem) -> Verdict:
    program, seed, tolerance = lowered.program, workload.settings.seed, workload.tolerance
    trials = _trials(own_trial(small, seed, bounded=workload.bounded), lowered, seed)
    with_floats = with_float_inputs(lowered, workload, lambda v, cast: check(compile.check(v, cast), cast))
    source, updated = export_source(with_floats, workload, small), _updated(lowered)
    tf32 = any(conv.precision == "tf32" for conv in lowered.typed.of_kind(ConvStage).values())
    with temporary_model(source) as model_file:
        job = (program.target, small, model_file, trials, updated)
        outcomes = run_in_worker(
            run_trials_on, *job, time_limit_s=_time_limit(lowered), may_fork=True, environment=_EMULATING
        )
    found: list[list[Distance]] = []
    for trial, results in zip(trials, outcomes, strict=True):
        model = load_state(small.model(), trial)
        inputs = tree_leaves(fresh_inputs(trial))
        predicted = call(simulate, (lowered, inputs, params_of(model, program)))
        predicted += attributes(model, updated, inputs)
        _require_same_types(results, predicted)
        eager, exact = both_references(small, trial, updated, tf32)
        sides = zip(results, predicted, eager, exact, strict=True)
        found.append([references.held_to_best(*each, tolerance) for each in sides])
        _require_passing(trial, found[-1])
        if trial.own:
            returned = [side[: len(program.returns)] for side in (results, eager, exact)]
            allclose = compare.tolerance_used(returned[0], returned[1], tolerance) <= 1
            _require_agreement(returned, workload, tf32)

    # Each result is bounded by the trial that bounds it best.
    best = (min(each, key=lambda distance: distance.limit) for each in zip(*found, strict=True))
    loosest, signed = max(best, key=lambda distance: distance.limit), references.worst(found[1])
    if loosest.limit >= 1 and not allclose:
        raise WrongResult(
            f"rounding alone moves a result by {loosest.expected:.2g} on every trial, so no check bounds it",
            "use a more exact precision or a wider type",
        )
    warnings = list(verdict.warnings)
    if signed.reference == references.EAGER:
        # It was in float64 that the model gave only zeros.
        warnings = [*(each for each in warnings if each != ONLY_ZEROS), AGAINST_EAGER]
    if not loosest.is_tight:
        warnings.append(f"rounding alone moves a result by {loosest.expected:.2g}, so its check is loose")
    return replace(
        verdict,
        model_source=source,
        relative_error=signed.error,
        reference=signed.reference,
        allclose=allclose,
        warnings=tuple(warnings),
    )


def _run_on_copies(run: Callable[..., Any], trial: Trial, updated: Updated) -> list[Tensor]:
    """The results of `run(inputs, params)`, and then the params and inputs that it has updated."""
    params = {name: tensor.clone() for name, tensor in trial.state.items()}
    results = call(run, (inputs := fresh_inputs(trial), params))
    return [*results, *(inputs[each] if isinstance(each, int) else params[each] for each in updated)]


def run_program(
    executor: Executor, card: ir.Target, trials: Sequence[Trial], updated: Updated
) -> list[list[Tensor]]:
    device = EmulatedDevice(Emulator(EMULATED_SMS, gpu=card))
    return [_run_on_copies(lambda x, params: executor.run(x, params, {}, device), t, updated) for t in trials]


def _interpreted(lowered: Lowered, trial: Trial) -> list[list[Tensor]]:
    """The program's results with its kernels' roundings, and without."""
    runs = (functools.partial(simulate, lowered), functools.partial(execute, lowered.typed))
    return [_run_on_copies(run, trial, _updated(lowered)) for run in runs]


def _against_interpreter(lowered: Lowered, trials: Sequence[Trial], wanted: Sequence[Any]) -> list[Distance]:
    """Compares the kernels with the simulation of their rounding. Returns each trial's worst distance."""
    job = (
        Executor(lowered.plan, lowered.builds, headers()),
        lowered.program.target,
        trials,
        _updated(lowered),
    )
    outcomes = run_in_worker(run_program, *job, time_limit_s=_time_limit(lowered), may_fork=True)
    found = []
    for trial, results, (predicted, exact) in zip(trials, outcomes, wanted, strict=True):
        _require_same_types(results, predicted)
        sides = zip(results, predicted, exact, strict=True)
        found.append(_require_passing(trial, [references.held_to_simulation(*each) for each in sides]))
    return found


def _run_at(lowered: Lowered, workload: Workload, sizes: Mapping[str, int]) -> Distance | None:
    """Runs a program without its problem. None if an op left to PyTorch needs the problem's own values."""
    try:
        trial = uniform_trial(lowered, sizes)
        trial = trial if workload.bounded else varied(trial, workload.settings.seed)
        wanted = _interpreted(lowered, trial)
    except (RuntimeError, IndexError, ValueError, InputError):
        return None
    return _against_interpreter(lowered, [trial], [wanted])[0]


def _run_alone(lowered: Lowered, workload: Workload, left: list[sizing.Path]) -> Iterator[Mapping[str, int]]:
    """Runs a program at sizes that take the paths `left`, and yields those of each run."""
    for _ in range(MOST_FURTHER_RUNS):
        sizes = left and sizing.sizes_for(lowered, left)
        if not sizes or (rest := sizing.missed(left, sizes)) == left or not _run_at(lowered, workload, sizes):
            return
        left = rest
        yield sizes


def _regions(lowered: Lowered) -> Iterator[tuple[Lowered, dict[str, str]]]:
    """Each distinct region that can stand alone, and the whole program's names for its kernels.

    A kernel that the whole program lacks gets an empty name.
    """
    regions = split(lowered.typed)
    kernels = {tuple(code_lines(code)): name for name, code in lowered.sources.items()}
    for region, *_ in repeats(regions):
        try:
            part = lower(region.program) if len(regions) > 1 else lowered
        except ProgramError:
            continue
        yield part, {own: kernels.get(tuple(code_lines(code)), "") for own, code in part.sources.items()}


def _run_missed_paths(lowered: Lowered, workload: Workload, left: list[sizing.Path]) -> list[sizing.Path]:
    """Returns the paths that are still missed.

    A long program runs region by region: as a whole it is costly, and magnifies a last bit beyond any limit.
    """
    budget = MOST_FURTHER_RUNS * sizing.MOST_COST
    for part, names in _regions(lowered) if left else ():
        paths = [path._replace(kernel=names[path.kernel]) for path in _full_size_paths(part) or ()]
        wanted = {path.in_kernel for path in left}
        for sizes in _run_alone(part, workload, [path for path in paths if path.in_kernel in wanted]):
            taken = {path.in_kernel for path in paths if path.is_taken(sizes)}
            left = [path for path in left if path.in_kernel not in taken]
            budget -= sizing.cost(part, sizes)
        if budget <= 0 or not left:
            break
    return left


def _by_regions(verdict: Verdict, lowered: Lowered, workload: Workload) -> Verdict:
    """For a model whose result is noise. Each kernel must meet a tight limit in some region."""
    unchecked, found, left = {each.kernel for each in lowered.scheduled}, [], []
    for part, names in _regions(lowered):
        paths = _full_size_paths(part) or []
        sizes = sizing.sizes_for(part, paths)
        if sizes and (distance := _run_at(part, workload, sizes)) and distance.is_tight:
            unchecked -= set(names.values())
            found.append(distance)
            left += sizing.missed(paths, sizes)
    if unchecked:
        raise WrongResult(f"{IS_NOISE}, and no region bounds the error of {', '.join(sorted(unchecked))}")
    worst = references.worst(found)
    source = export_source(lowered, workload)
    verdict = replace(
        verdict, model_source=source, relative_error=worst.error, reference=worst.reference, allclose=False
    )
    note = (
        f"{IS_NOISE}, so the kernels were compared with the program region by region, and not with the model"
    )
    return _with_note(verdict.warn(note), left)


def _full_size_paths(lowered: Lowered) -> list[sizing.Path] | None:
    """None if the program does not run on shapes alone."""
    full = dict(lowered.program.dims)
    sizes = all_sizes(lowered, {dim: full[dim] for dim in given_dims(lowered)})
    return sizing.paths_of(lowered, sizes) if sizes else None


def _with_note(verdict: Verdict, left: Sequence[sizing.Path]) -> Verdict:
    if not (names := list(dict.fromkeys(f"{path.name} in {path.stage}" for path in left))):
        return verdict
    more = f", and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return verdict.warn(f"the emulator's sizes did not reach {', '.join(names[:MOST_NAMED])}{more}")


def check(verdict: Verdict, workload: Workload | None) -> Verdict:
    assert verdict.lowered
    lowered = verdict.lowered
    if workload is None and lowered.typed.torch_ops:
        message = "a program that leaves ops to PyTorch runs only beside its problem"
        raise InputError(message, "give --problem")
    if (paths := _full_size_paths(lowered)) is None and workload:
        return _against_problem(verdict, lowered, workload, workload.small).warn(
            "the program does not run on shapes alone, so the emulator's sizes may miss paths of its kernels"
        )
    needed = paths or []
    if workload is None:
        sizes = sizing.sizes_for(lowered, needed) or small_sizes(lowered, {})
        trials = _trials(uniform_trial(lowered, sizes), lowered, 0)
        signed = _against_interpreter(lowered, trials, [_interpreted(lowered, trial) for trial in trials])[1]
        verdict = replace(verdict, relative_error=signed.error, reference=signed.reference)
        return _with_note(verdict, sizing.missed(needed, sizes))
    # A very deep model shrinks in one way only, whatever sizes are wanted.
    is_deep = len(lowered.typed.multiplying) > VERY_DEEP
    small = workload.small if is_deep else _shrunken(lowered, workload, sizing.sizes_for(lowered, needed))
    for tried in itertools.chain([small], _with_longer_sums(lowered, workload, small)):
        try:
            verdict, small = _against_problem(verdict, lowered, workload, tried), tried
            break
        except WrongResult as error:
            if len(split(lowered.typed)) > 1 and is_chaotic(tried, workload.settings.seed):
                return _by_regions(verdict, lowered, workload)
            if not isinstance(error, InexactResult):
                raise
            inexact = error
    else:
        raise inexact
    left = sizing.missed(needed, sizes) if (sizes := _sizes_of(lowered, small)) else needed
    return _with_note(verdict, _run_missed_paths(lowered, workload, left))
