"""Emulates a program or its regions without the model, and compares the kernels with the interpreter."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from agent.checks import sizing
from agent.checks.uniform import all_sizes, given_dims, small_sizes, uniform_trial
from agent.checks.verdict import Verdict
from agent.export import export_source
from agent.ladder.emulated_trials import (
    require_passing,
    require_same_types,
    time_limit,
    trials_from,
    updated_by,
    with_missed_paths,
)
from agent.workload import Workload
from kernelbench_tasks.evaluation import compare, references
from kernelbench_tasks.evaluation.full_size import WrongResult
from kernelbench_tasks.evaluation.references import Distance
from kernelbench_tasks.evaluation.trials import Trial, Updated, call, fresh_inputs
from kernelbench_tasks.process.worker import run_in_worker
from ucutlass.codegen.template import EMULATED_SMS
from ucutlass.compiler.lowering import Lowered, headers, lower
from ucutlass.emulator import Emulator
from ucutlass.errors import InputError, ProgramError
from ucutlass.language import ir
from ucutlass.reference.blocks import is_real
from ucutlass.reference.interpreter import execute, simulate
from ucutlass.runtime.devices import EmulatedDevice
from ucutlass.runtime.executor import Executor
from ucutlass.runtime.plan import code_lines
from ucutlass.transforms.regions import Region, split

MOST_FURTHER_RUNS = 2
IS_NOISE = "PyTorch's own result changes with the last bits of the weights"
_REFUSALS = (RuntimeError, IndexError, ValueError, InputError)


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
    return [_run_on_copies(run, trial, updated_by(lowered)) for run in runs]


def _against_interpreter(lowered: Lowered, trials: Sequence[Trial], wanted: Sequence[Any]) -> list[Distance]:
    """Compares the kernels with the simulation of their rounding. Returns each trial's worst distance."""
    job = (
        Executor(lowered.plan, lowered.builds, headers()),
        lowered.program.target,
        trials,
        updated_by(lowered),
    )
    outcomes = run_in_worker(run_program, *job, time_limit_s=time_limit(lowered), may_fork=True)
    found = []
    for trial, results, (predicted, exact) in zip(trials, outcomes, wanted, strict=True):
        require_same_types(results, predicted)
        sides = zip(results, predicted, exact, strict=True)
        found.append(require_passing(trial, [references.held_to_simulation(*each) for each in sides]))
    return found


def _has_nan(results: Sequence[Tensor]) -> bool:
    return any(is_real(result) and result.float().isnan().any() for result in results)


def _run_at(
    lowered: Lowered, workload: Workload, sizes: Mapping[str, int], with_large: bool = False
) -> Distance | None:
    """Runs a program without its problem. None if it needs the problem's own values.

    An op left to PyTorch may refuse others. Or they give NaN, which a sum spreads until it hides any fault.
    """
    runs = []
    try:
        positive, signed, large = trials_from(uniform_trial(lowered, sizes), lowered, workload.settings.seed)
        for trial in (positive,) if workload.bounded else (signed, positive):
            runs.append((trial, wanted := _interpreted(lowered, trial)))
            if is_telling := not _has_nan(wanted[1]):
                break
    except _REFUSALS:
        return None
    if with_large and not workload.bounded:
        with contextlib.suppress(*_REFUSALS):
            predicted, exact = wanted = _interpreted(lowered, large)
            # Large values may make noise of the region itself.
            if compare.relative_error(predicted, exact) <= references.MOST_ROUNDING:
                runs.insert(0, (large, wanted))
    found = _against_interpreter(lowered, *zip(*runs, strict=True))
    return found[-1] if is_telling else None


def _run_alone(lowered: Lowered, workload: Workload, left: list[sizing.Path]) -> Iterator[Mapping[str, int]]:
    """Runs a program at sizes that take the paths `left`, and yields those of each run."""
    for _ in range(MOST_FURTHER_RUNS):
        sizes = left and sizing.sizes_for(lowered, left)
        if not sizes or (rest := sizing.missed(left, sizes)) == left or not _run_at(lowered, workload, sizes):
            return
        left = rest
        yield sizes


def _regions(lowered: Lowered) -> Iterator[tuple[Lowered, set[str], list[sizing.Path]]]:
    """Each distinct region that can stand alone, with its kernels and the paths that they take at full size.

    The kernels have the whole program's names, or their own after a dot if it lacks them.
    """
    regions = split(lowered.typed)
    kernels = {tuple(code_lines(code)): name for name, code in lowered.sources.items()}
    distinct: dict[object, Region] = {}
    for region in regions:
        # Equal regions have different kernels if their options differ.
        distinct.setdefault((region.key, *(stage.options for stage in region.program.stages)), region)
    for region in distinct.values():
        try:
            part = lower(region.program) if len(regions) > 1 else lowered
        except ProgramError:
            continue
        names = {own: kernels.get(tuple(code_lines(code)), f".{own}") for own, code in part.sources.items()}
        paths = [path._replace(kernel=names[path.kernel]) for path in full_size_paths(part) or ()]
        yield part, set(names.values()), paths


def run_missed_paths(lowered: Lowered, workload: Workload, left: list[sizing.Path]) -> list[sizing.Path]:
    """Returns the paths that are still missed.

    A long program runs region by region: as a whole it is costly, and magnifies a last bit beyond any limit.
    """
    budget = MOST_FURTHER_RUNS * sizing.MOST_COST
    for part, _, paths in _regions(lowered) if left else ():
        wanted = {path.in_kernel for path in left}
        for sizes in _run_alone(part, workload, [path for path in paths if path.in_kernel in wanted]):
            left = sizing.missed(left, sizes, paths)
            budget -= sizing.cost(part, sizes)
        if budget <= 0 or not left:
            break
    return left


def by_regions(verdict: Verdict, lowered: Lowered, workload: Workload, left: list[sizing.Path]) -> Verdict:
    """For a model whose result is noise. Each kernel must meet a tight limit in some region."""
    unchecked, found = {each.kernel for each in lowered.scheduled}, []
    for part, kernels, paths in _regions(lowered):
        sizes = sizing.sizes_for(part, paths)
        if sizes and (distance := _run_at(part, workload, sizes, True)) and distance.is_tight:
            unchecked -= kernels
            found.append(distance)
            left = sizing.missed(left, sizes, paths)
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
    return with_missed_paths(verdict.warn(note), left)


def full_size_paths(lowered: Lowered) -> list[sizing.Path] | None:
    """None if the program does not run on shapes alone."""
    full = dict(lowered.program.dims)
    sizes = all_sizes(lowered, {dim: full[dim] for dim in given_dims(lowered)})
    return sizing.paths_of(lowered, sizes) if sizes else None


def without_problem(verdict: Verdict, lowered: Lowered, needed: list[sizing.Path]) -> Verdict:
    sizes = sizing.sizes_for(lowered, needed) or small_sizes(lowered, {})
    trials = trials_from(uniform_trial(lowered, sizes), lowered, 0)
    signed = _against_interpreter(lowered, trials, [_interpreted(lowered, trial) for trial in trials])[1]
    verdict = replace(verdict, relative_error=signed.error, reference=signed.reference)
    return with_missed_paths(verdict, sizing.missed(needed, sizes))
