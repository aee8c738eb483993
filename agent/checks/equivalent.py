"""The `equivalent` check: the program computes the model's function, within tolerance. Nothing is built."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from agent.checks.accuracy import judge_accuracy
from agent.checks.admission import bind_signature, params_of
from agent.checks.verdict import ONLY_ZEROS, Verdict, describe_chosen
from agent.workload import Workload
from kernelbench_tasks.evaluation.compare import describe_mismatch, relative_error
from kernelbench_tasks.evaluation.trials import (
    Trial,
    call,
    fresh_inputs,
    load_state,
    nudged,
    own_trial,
    run_reference,
    varied,
    widened,
    with_integer,
    with_zeros,
)
from kernelbench_tasks.problem import Problem
from ucutlass.errors import InputError, ProgramError, ToleranceError, UcutlassError, is_out_of_memory
from ucutlass.language import ir
from ucutlass.language.ops import COMPARISONS
from ucutlass.language.printer import format_signature
from ucutlass.language.stages import Typed
from ucutlass.planner.nodes import dtype_of
from ucutlass.reference.interpreter import execute

# Both sides run in float64. This leaves room for a constant written to fp32's seven digits.
EQUAL_WITHIN = 1e-6
# A deep network with large weights can magnify float64's own rounding. A trial is ignored if changing the
# last bits of its values moves the model's result by this share of the difference that was found.
OWN_DRIFT = 0.01
# (inputs, weights). The large scales reach any clamp or threshold, and the small one any epsilon.
SCALES = ((1, None), (1, 1), (0.01, 0.1), (8, 1), (30, 30), (1e4, None), (1e6, 1e4))
MOST_INTEGERS = 4


class NotEquivalent(UcutlassError):
    """The program and the model differ."""


class DoesNotRun(NotEquivalent):
    """The program raises where the model does not."""


class PrecisionTooLow(ProgramError, ToleranceError):
    """The program is right, and its rounding would exceed the tolerance."""


def _cause(error: Exception) -> str:
    cause = error.message if isinstance(error, UcutlassError) else str(error).strip().partition("\n")[0]
    return cause[:300]


def _interpret(typed: Typed, model: nn.Module, trial: Trial, inputs: list[Any]) -> list[Tensor]:
    params = params_of(load_state(widened(model), trial), typed.program)
    try:
        return call(functools.partial(execute, typed), (tree_leaves(inputs), params))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        hint = "check the aten statements; sizes in them must be written with dimensions, not numbers"
        raise DoesNotRun(f"the program fails at small sizes: {_cause(error)}", hint) from None


def _run_as_declared(typed: Typed, model: nn.Module, trial: Trial) -> None:
    """In float64, an op whose operands or results have the wrong type runs all the same."""
    inputs, params = tree_leaves(fresh_inputs(trial)), params_of(load_state(model, trial), typed.program)
    try:
        call(functools.partial(execute, typed), (inputs, params, lambda _: "eager"))
    except NotImplementedError:
        # The CPU lacks some ops in half types, which says nothing of the program.
        return
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        hint = "declare each result of an aten op with the type that torch gives it, and convert with a map"
        raise DoesNotRun(f"the program fails in its declared types: {_cause(error)}", hint) from None


def _tensors(inputs: list[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def compare_with_model(
    typed: Typed, problem: Problem, models: tuple[nn.Module, nn.Module], trial: Trial
) -> bool:
    """Raises if the two differ on this trial. Says whether the trial could have told them apart.

    `models` are two instances: a forward may update buffers or inputs, and the program must update its own
    alike.
    """
    theirs, ours = (fresh_inputs(trial, exact=True) for _ in models)
    expected = run_reference(problem, models[0], trial, exact=True, inputs=theirs)
    results = _interpret(typed, models[1], trial, ours)
    if mismatch := describe_mismatch(results, expected, dtypes=False):
        raise NotEquivalent(f"at small sizes the program {mismatch}", "check what it returns")
    floor = 1e-6 * trial.scale
    error = relative_error([*results, *models[1].buffers()], [*expected, *models[0].buffers()], floor)
    if not error <= EQUAL_WITHIN:
        if trial.fragile:
            again = run_reference(problem, models[0], nudged(trial), exact=True)
            if relative_error(again, expected, floor) >= OWN_DRIFT * min(error, 1):
                return False
        raise NotEquivalent(
            f"the program differs from the model by {error:.2g} (relative, in float64) on {trial.name}",
            "compare each op and constant with forward; write a constant that depends on a size with its "
            "dimension, as in 1 / sqrt(K)",
        )
    if not relative_error(_tensors(ours), _tensors(theirs), floor) <= EQUAL_WITHIN:
        raise NotEquivalent(
            "after a call, the program's inputs differ from the model's",
            "keep each in-place op that forward applies to an argument, and add none",
        )
    return any(tensor.nan_to_num(0).any() for tensor in expected)


def _check_types(typed: Typed, workload: Workload) -> None:
    returned = [str(typed.types[name.name].dtype) for name in typed.program.returns]
    outputs = tree_leaves(workload.graph.graph.output_node().args)
    wanted = [dtype_of(node) for node in outputs]
    if returned != wanted:
        message = f"the program returns {', '.join(returned)}, and the model {', '.join(map(str, wanted))}"
        raise ProgramError(message, "check with_output, and what is returned", typed.program.returns[0].span)


def _edge_trials(signed: Trial, programs: Iterable[ir.Program]) -> list[Trial]:
    steps = tuple(step.value for program in programs for stage in program.stages for step in stage.steps)
    tests = (node for node in ir.walk(steps) if isinstance(node, ir.Call) and node.op in COMPARISONS)
    numbers = {arg.value for test in tests for arg in test.args if isinstance(arg, ir.Number)}
    has_integers = any(tensor.dtype in (torch.int32, torch.int64) for tensor in _tensors(signed.inputs))
    wholes = sorted(int(n) for n in numbers if has_integers and 0 < abs(n) < 2**31 and n == int(n))
    return [with_zeros(signed), *(with_integer(signed, number) for number in wholes[:MOST_INTEGERS])]


def _remembers(problem: Problem, used: nn.Module, trial: Trial) -> bool:
    """Whether a model that has been called differs from a new one with the same parameters and buffers."""
    old, new = (run_reference(problem, model, trial, exact=True) for model in (used, problem.model()))
    return bool(describe_mismatch(old, new)) or not relative_error(old, new) <= EQUAL_WITHIN


def _compare_all(
    typed: Typed, problem: Problem, models: tuple[nn.Module, nn.Module], trials: list[Trial]
) -> bool:
    """Says whether any trial could have told the two apart. The model may refuse all values but its own."""
    informative = False
    for trial in trials:
        try:
            informative |= compare_with_model(typed, problem, models, trial)
        except InputError:
            if trial.own:
                raise
        except NotEquivalent:
            if not _remembers(problem, models[0], trial):
                raise
            raise NotEquivalent(
                "forward remembers earlier calls, outside its parameters and buffers",
                "keep a counter or a cache in a registered buffer, or pass it as an argument",
            ) from None
    return informative


def _too_inexact(verdict: Verdict, typed: Typed, workload: Workload, times: float) -> PrecisionTooLow:
    misses = f"would miss the tolerance ({workload.tolerance}) by {times:.2g} times"
    if chosen := verdict.chosen_types:
        first = next(
            r for statement in typed.program.statements for r in statement.results if r.name in chosen
        )
        hint = (
            "store it in a wider type (f16 has 3 bits more than bf16), or allow more with --rtol and --atol"
        )
        return PrecisionTooLow(f"{describe_chosen(chosen)}, and {misses}", hint, first.span)
    hint = "use a more exact precision (bf16x3 with promotion, or fp32), or allow more with --rtol and --atol"
    span = typed.multiplying[0].node.where("precision", "promotion")
    return PrecisionTooLow(f"{verdict.precision} {misses}", hint, span)


def check(verdict: Verdict, workload: Workload) -> Verdict:
    assert verdict.lowered
    typed, small, seed = verdict.lowered.typed, workload.small, workload.settings.seed
    _check_types(typed, workload)
    own, models = own_trial(small, seed, bounded=workload.bounded), (small.model(), small.model())
    try:
        bind_signature(typed.program, models[0], own.inputs)
    except ProgramError as error:
        message = f"the signature holds at full size only; when the problem shrinks, {error.message}"
        signature = format_signature(workload.draft)
        hint = f"name each size, and share a name only where sizes must agree:\n{signature}"
        raise ProgramError(message.replace(", in the problem,", ","), hint, error.span) from None

    trials = [own, *(varied(own, seed + number, *scales) for number, scales in enumerate(SCALES))]
    trials += _edge_trials(trials[1], (typed.program, workload.draft))
    try:
        informative = _compare_all(typed, small, models, trials)
    except NotEquivalent as error:
        coded = [name for name, dtype in verdict.chosen_types.items() if dtype not in ir.KERNEL_DTYPES]
        if isinstance(error, DoesNotRun) or not coded:
            raise
        hint = f"store {', '.join(coded)} as f16 or bf16: 8 bits quantise a value, which is another function"
        raise NotEquivalent(error.message, hint) from None
    if (typed.torch_ops or typed.weight_ops) and not workload.is_planned(typed.program):
        _run_as_declared(typed, small.model(), own)
    accuracy = judge_accuracy(verdict.lowered, workload)
    if accuracy.tolerance_used > 1:
        raise _too_inexact(verdict, typed, workload, accuracy.tolerance_used)
    warnings = [*accuracy.warnings, *workload.plan.warnings]
    if workload.bounded:
        warnings.append("the model refuses signed inputs, so it was tried only on values like its own")
    if not informative:
        warnings.append(ONLY_ZEROS)
    return replace(verdict.warn(*warnings), tolerance_used=accuracy.tolerance_used)
