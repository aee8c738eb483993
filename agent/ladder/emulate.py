"""The `emulate` check: runs the compiled kernels on the emulator, in a worker, and compares their results."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from agent.checks import sizing
from agent.checks.admission import bind_signature, params_of
from agent.checks.float_inputs import with_float_inputs
from agent.checks.uniform import all_sizes
from agent.checks.verdict import AGAINST_EAGER, ONLY_ZEROS, Verdict
from agent.export import export_source, temporary_model
from agent.ladder import compile
from agent.ladder.emulate_alone import by_regions, full_size_paths, run_missed_paths, without_problem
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
from kernelbench_tasks.evaluation.evaluate import run_trials
from kernelbench_tasks.evaluation.full_size import InexactResult, WrongResult
from kernelbench_tasks.evaluation.references import Distance
from kernelbench_tasks.evaluation.trials import (
    Trial,
    attributes,
    both_references,
    call,
    fresh_inputs,
    is_chaotic,
    load_state,
    noisy_results,
    own_trial,
)
from kernelbench_tasks.problem import Problem
from kernelbench_tasks.process.worker import run_in_worker
from kernelbench_tasks.shrinking.shrink import VERY_DEEP, shrink
from ucutlass.compiler.lowering import Lowered
from ucutlass.errors import InputError
from ucutlass.language import ir
from ucutlass.language.kinds.conv import ConvStage
from ucutlass.language.precisions import PRECISIONS
from ucutlass.planner.nodes import is_round_trip
from ucutlass.reference.blocks import is_real
from ucutlass.reference.interpreter import simulate
from ucutlass.runtime.devices import EmulatedDevice, open_device
from ucutlass.transforms.regions import split

_EMULATING = {"UCUTLASS_EMULATE": "1", "CUDA_VISIBLE_DEVICES": ""}


class _Outcome(NamedTuple):
    """A trial's results: the kernels', the simulation's, and the model's in eager and in float64."""

    trial: Trial
    results: list[Tensor]
    predicted: list[Tensor]
    eager: list[Tensor]
    exact: list[Tensor]

    def distances(self, tolerance: compare.Tolerance) -> list[Distance]:
        sides = zip(self.results, self.predicted, self.eager, self.exact, strict=True)
        return [references.held_to_best(*each, tolerance) for each in sides]

    def is_all_nan(self, number: int) -> bool:
        truth = self.exact[number]
        return is_real(truth) and truth.numel() > 0 and bool(truth.double().isnan().all())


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


def _has_tf32_conv(lowered: Lowered) -> bool:
    return any(conv.precision == "tf32" for conv in lowered.typed.of_kind(ConvStage).values())


def _run_whole(lowered: Lowered, workload: Workload, small: Problem) -> tuple[str, list[_Outcome]]:
    """Returns the text of the `model.py` that was run, and each trial's outcome."""
    program, seed = lowered.program, workload.settings.seed
    trials = trials_from(own_trial(small, seed, bounded=workload.bounded), lowered, seed)
    with_floats = with_float_inputs(lowered, workload, lambda v, cast: check(compile.check(v, cast), cast))
    source, updated = export_source(with_floats, workload, small), updated_by(lowered)
    with temporary_model(source) as model_file:
        job = (program.target, small, model_file, trials, updated)
        computed = run_in_worker(
            run_trials_on, *job, time_limit_s=time_limit(lowered), may_fork=True, environment=_EMULATING
        )
    outcomes = []
    for trial, results in zip(trials, computed, strict=True):
        model = load_state(small.model(), trial)
        inputs = tree_leaves(fresh_inputs(trial))
        predicted = call(simulate, (lowered, inputs, params_of(model, program)))
        predicted += attributes(model, updated, inputs)
        require_same_types(results, predicted)
        eager, exact = both_references(small, trial, updated, _has_tf32_conv(lowered))
        outcomes.append(_Outcome(trial, results, predicted, eager, exact))
    return source, outcomes


def _against_problem(verdict: Verdict, workload: Workload, source: str, outcomes: list[_Outcome]) -> Verdict:
    assert verdict.lowered
    program, tolerance, tf32 = verdict.lowered.program, workload.tolerance, _has_tf32_conv(verdict.lowered)
    found: list[list[Distance]] = []
    for outcome in outcomes:
        found.append(outcome.distances(tolerance))
        require_passing(outcome.trial, found[-1])
        if outcome.trial.own:
            sides = outcome.results, outcome.eager, outcome.exact
            returned = [side[: len(program.returns)] for side in sides]
            allclose = compare.tolerance_used(returned[0], returned[1], tolerance) <= 1
            _require_agreement(returned, workload, tf32)

    # Each result is bounded by the trial that bounds it best. One that makes it all NaN bounds nothing.
    best = list(found[0])
    for outcome, distances in zip(outcomes, found, strict=True):
        for number, each in enumerate(distances):
            if each.limit < best[number].limit and not outcome.is_all_nan(number):
                best[number] = each
    all_nan = [number for number in range(len(best)) if outcomes[1].is_all_nan(number)]
    signed = references.worst([*found[1], *(found[0][number] for number in all_nan)])
    loosest = max(best, key=lambda distance: distance.limit)
    if loosest.limit >= 1 and not allclose:
        raise WrongResult(
            f"rounding alone moves a result by {loosest.expected:.2g} on every trial, so no check bounds it",
            "use a more exact precision or a wider type",
        )
    warnings = list(verdict.warnings)
    if all_nan:
        warnings.append(
            "signed inputs make a result all NaN, so its error is that on the problem's own inputs"
        )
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


def _require_only_noise(lowered: Lowered, workload: Workload, small: Problem, outcome: _Outcome) -> None:
    """Noise excuses no NaN on the problem's own values, and no error in a result that is free of it."""
    trial, found = outcome.trial, outcome.distances(workload.tolerance)
    if references.worst(found).passes:
        return
    for each, is_noise in zip(found, noisy_results(small, trial, updated_by(lowered)), strict=True):
        is_steady = each.reference == references.FLOAT64 and each.is_tight and not is_noise
        if is_steady or (trial.own and math.isinf(each.error)):
            require_passing(trial, [each])


def check(verdict: Verdict, workload: Workload | None) -> Verdict:
    assert verdict.lowered
    lowered = verdict.lowered
    if workload is None and lowered.typed.torch_ops:
        message = "a program that leaves ops to PyTorch runs only beside its problem"
        raise InputError(message, "give --problem")
    if (paths := full_size_paths(lowered)) is None and workload:
        return _against_problem(verdict, workload, *_run_whole(lowered, workload, workload.small)).warn(
            "the program does not run on shapes alone, so the emulator's sizes may miss paths of its kernels"
        )
    needed = paths or []
    if workload is None:
        return without_problem(verdict, lowered, needed)
    # A very deep model shrinks in one way only, whatever sizes are wanted.
    is_deep = len(lowered.typed.multiplying) > VERY_DEEP
    small = workload.small if is_deep else _shrunken(lowered, workload, sizing.sizes_for(lowered, needed))
    for tried in itertools.chain([small], _with_longer_sums(lowered, workload, small)):
        source, outcomes = _run_whole(lowered, workload, tried)
        try:
            verdict, small = _against_problem(verdict, workload, source, outcomes), tried
            break
        except WrongResult as error:
            if len(split(lowered.typed)) > 1 and is_chaotic(tried, workload.settings.seed):
                for outcome in outcomes:
                    _require_only_noise(lowered, workload, tried, outcome)
                return by_regions(verdict, lowered, workload, needed)
            if not isinstance(error, InexactResult):
                raise
            inexact = error
    else:
        raise inexact
    left = sizing.missed(needed, sizes) if (sizes := _sizes_of(lowered, small)) else needed
    return with_missed_paths(verdict, run_missed_paths(lowered, workload, left))
